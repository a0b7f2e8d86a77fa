"""`jf.mrf` against PyMaxflow, gco and pydensecrf.

Every contender starts from the same NumPy arrays, so its time includes building its graph.
"""

import gco
import jax
import maxflow
import numpy as np

import jaxfit as jf
from benchmarks import peers
from benchmarks.harness import Contender, data_folder
from tests.mrf import energies

mrf = jf.mrf
SMOOTHNESS = mrf.TruncatedLinear(20, 2)
# What comes within 0.1% of gco's final energy: steps of `trws`, and single moves of gco. The other
# contenders run alike on all four. Each row prints how close it came.
ENOUGH = {"tsukuba": (24, 26), "venus": (34, 29), "teddy": (58, 99), "cones": (42, 108)}


def _for_each(names):
    """Make a list of cases from a function of a name."""

    def expand(build):
        def named(name):
            def case():
                return build(name)

            case.__name__, case.__doc__ = f"{build.__name__}_{name}", build.__doc__.format(name)
            return case

        return [named(name) for name in names]

    return expand


def _grid_edges(shape):
    nodes = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    return np.append(nodes[:, :-1], nodes[:-1]), np.append(nodes[:, 1:], nodes[1:])


def _cut(unary, weights):
    return mrf.graph_cut(mrf.Grid(unary, mrf.Potts(1), edge_weights=weights)).value


def pymaxflow(unary, weights):
    """With integer capacities, and room reserved for every node and edge."""
    graph = maxflow.Graph[int](unary.size // 2, unary.size)
    nodes = graph.add_grid_nodes(unary.shape[:2])
    ends = (nodes[:, :-1], nodes[:, 1:]), (nodes[:-1], nodes[1:])
    for (tails, heads), weight in zip(ends, weights, strict=True):
        graph.add_edges(tails, heads, weight, weight)
    graph.add_grid_tedges(nodes, unary[..., 1], unary[..., 0])
    graph.maxflow()
    return graph.get_grid_segments(nodes)


def _energy(unary, weights, labels, cap=1):
    labels = np.asarray(labels, np.int64).reshape(unary.shape[:2])
    jumps = (np.minimum(np.abs(np.diff(labels, axis=axis)), cap) for axis in (1, 0))
    edges = sum(np.sum(weight * jump) for weight, jump in zip(weights, jumps, strict=True))
    return edges + np.take_along_axis(unary, labels[..., None], -1).sum(dtype=np.int64)


@_for_each(energies.SEGMENTATIONS)
def cut(name):
    """The binary segmentation energy of {}"""
    problem = energies.segmentation(data_folder(), name)

    def quality(labels):
        return f"the minimum {_energy(*problem, labels) - energies.SEGMENTATIONS[name]:+d}"

    return [
        Contender("jaxfit", lambda: _cut(*problem), quality),
        Contender("PyMaxflow", lambda: pymaxflow(*problem), quality),
    ]


def long_paths():
    """The llama with its strokes but no colour costs, so that flow has to cross the image"""
    unary, weights = energies.segmentation(data_folder(), "llama")
    unary[unary < unary.max()] = 0

    def quality(labels):
        return f"energy {_energy(unary, weights, labels)}"

    return [
        Contender("jaxfit", lambda: _cut(unary, weights), quality),
        Contender("PyMaxflow", lambda: pymaxflow(unary, weights), quality),
    ]


def edge_list():
    """The llama as a `Graph`"""
    unary, weights = energies.segmentation(data_folder(), "llama")
    edges, flat = np.stack(_grid_edges(unary.shape[:2]), 1), np.concatenate(weights, None)

    def ours():
        field = mrf.Graph(unary.reshape(-1, 2), edges, mrf.Potts(1), edge_weights=flat)
        return mrf.graph_cut(field).value

    def quality(labels):
        return f"energy {_energy(unary, weights, labels)}"

    return [
        Contender("jaxfit", ours, quality),
        Contender("PyMaxflow", lambda: pymaxflow(unary, weights), quality),
    ]


def cut_batch():
    """The middle 256 x 256 pixels of the five segmentations; times are a cut"""

    def crop(unary, weights, size=256):
        y, x = (np.array(unary.shape[:2]) - size) // 2
        unary, across, down = (part[y : y + size, x : x + size] for part in (unary, *weights))
        return unary.copy(), (across[:, :-1].copy(), down[:-1].copy())

    crops = [crop(*energies.segmentation(data_folder(), n)) for n in energies.SEGMENTATIONS]
    stacked, count = jax.tree.map(lambda *parts: np.stack(parts), *crops), len(crops)
    vmapped, single, batched = jax.jit(jax.vmap(_cut)), jax.jit(_cut), jf.batch(_cut)

    def quality(labels):
        return f"energies sum to {sum(_energy(*p, x) for p, x in zip(crops, labels, strict=True))}"

    return [
        Contender("jaxfit, vmap", lambda: vmapped(*stacked), quality, count),
        Contender("jaxfit, a loop", lambda: [single(*p) for p in crops], quality, count),
        Contender("jaxfit, jf.batch", lambda: batched(*stacked), quality, count),
        Contender("PyMaxflow", lambda: [pymaxflow(*p) for p in crops], quality, count),
    ]


def _gco(unary, moves=None):
    """Expansion to convergence, or stopped after some `moves`, in mid-cycle if that is enough."""
    *shape, count = unary.shape
    tails, heads = _grid_edges(shape)
    table = 20 * np.minimum(np.abs(np.arange(count)[:, None] - np.arange(count)), 2)
    graph = gco.GCO()
    graph.create_general_graph(unary.size // count, count)
    graph.set_data_cost(unary.reshape(-1, count))
    graph.set_all_neighbors(tails, heads, np.ones_like(tails))
    graph.set_smooth_cost(table.astype(np.int32))
    cycles, rest = (-1, 0) if moves is None else divmod(moves, count)
    graph.expansion(cycles)
    for alpha in range(rest):
        graph.expansion_on_alpha(alpha)
    labels = graph.get_labels()
    graph.destroy_graph()
    return labels


def _stereo_problem(name):
    unary, (final, bound) = energies.matching_costs(data_folder(), name), energies.STEREO[name]

    def solve(solver, **options):
        return lambda: solver(mrf.Grid(unary, SMOOTHNESS), **options).value

    def quality(labels):
        energy = _energy(unary, (20, 20), labels, cap=2)
        return f"{energy}: the bound {energy / bound - 1:+.3%}, gco {energy / final - 1:+.3%}"

    return unary, solve, quality


@_for_each(energies.STEREO)
def race(name):
    """Time to come within 0.1% of gco's final energy on {}"""
    (unary, solve, quality), (steps, moves) = _stereo_problem(name), ENOUGH[name]

    def both(field):
        return mrf.alpha_expansion(field, start=mrf.trws(field, max_steps=5).value, max_steps=1)

    return [
        Contender("jaxfit trws 5, expansion 1", solve(both), quality),
        Contender("jaxfit expansion, 2 steps", solve(mrf.alpha_expansion, max_steps=2), quality),
        Contender(f"jaxfit trws, {steps} steps", solve(mrf.trws, max_steps=steps), quality),
        Contender(f"gco, {moves} moves", lambda: _gco(unary, moves), quality),
    ]


@_for_each(energies.STEREO)
def stereo(name):
    """The stereo energy of {}, with default options"""
    unary, solve, quality = _stereo_problem(name)
    return [
        Contender("jaxfit trws", solve(mrf.trws), quality),
        Contender("jaxfit alpha_expansion", solve(mrf.alpha_expansion), quality),
        Contender("gco expansion", lambda: _gco(unary), quality),
    ]


@_for_each((1, 2, 3))
def dense(number):
    """Five steps of a dense CRF on Krähenbühl and Koltun's example {}"""
    unary, image, expected = energies.annotated(data_folder(), number)
    image = np.ascontiguousarray(image)

    def quality(labels):
        return f"{np.mean(np.asarray(labels) == expected):.2%} of pydensecrf's labels"

    contenders = [
        Contender("jaxfit", lambda: mrf.dense_crf(unary, image, color_scale=13).value, quality)
    ]
    if peers.is_available():
        run_peer = peers.prepare_call("prepare_dense_crf", unary, image)
        contenders.append(Contender("pydensecrf", run_peer, quality))
    return contenders


CASES = [*cut, long_paths, edge_list, cut_batch, *race, *stereo, *dense]
