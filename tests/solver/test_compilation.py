"""`compile_solver` applies the same precision and size check to sharded and unsharded problems."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxfit as jf

parametrize_axis_types = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])


def make_sharded_type(shape, axis_type):
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("rows",), (axis_type,)), jax.P("rows"))
    return jax.ShapeDtypeStruct(shape, np.float32, sharding=sharding)


@parametrize_axis_types
def test_sharded_problem_uses_highest_matmul_precision(axis_type):
    types = (make_sharded_type(shape, axis_type) for shape in [(40_000, 50), (40_000,)])
    program = jax.jit(jf.linear.lstsq).trace(*types).lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in program.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line] == []


@parametrize_axis_types
def test_sharded_problem_raises_on_oversized_working_array(axis_type):
    def minimize_outer_product(data):
        def compute_cost(x, data):
            return jnp.sum(jnp.full((10**5, 10**5), x[0])) * jnp.sum(data)

        return jf.minimize(compute_cost, [1.0], args=(data,))

    with pytest.raises(ValueError, match="limit"):
        jax.eval_shape(minimize_outer_product, make_sharded_type((8,), axis_type))
