"""`PyTreeNode`, the pytree behind models, losses and results."""

import itertools

import jax
import pytest

import jaxfit as jf

NODES_WITH_EQUAL_FIELDS = [
    [jf.geometry.Rigid(), jf.geometry.Similarity(), jf.geometry.Affine()],
    [jf.losses.Huber(1.0), jf.losses.Cauchy(1.0), jf.losses.Tukey(1.0)],
]


@pytest.mark.parametrize("nodes", NODES_WITH_EQUAL_FIELDS)
def test_classes_with_equal_fields_never_share_a_compiled_program(nodes):
    """`jit` looks programs up by equality of structures, and by only a few bits of their hash."""
    for first, second in itertools.combinations(map(jax.tree.structure, nodes), 2):
        assert first != second


def test_static_fields_survive_and_leaves_have_names():
    model = jax.tree.map(lambda leaf: leaf, jf.geometry.Affine(dimension=3))
    assert (type(model), model.dimension) == (jf.geometry.Affine, 3)
    [(path, leaf)] = jax.tree.leaves_with_path(jf.losses.Huber(2.0))
    assert (jax.tree_util.keystr(path), leaf) == (".scale", 2.0)
