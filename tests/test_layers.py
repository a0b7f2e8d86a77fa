"""The import rules of docs/architecture.md. Imports inside functions count too."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# A package may import from the layers before its own.
LAYERS = [
    {"_core"},
    {"_tracing"},
    {"_backend"},
    {"_linalg"},
    {"_solver"},
    {"_image"},
    {"gpu", "losses"},
    {"batching", "linear", "mrf", "nonlinear", "selection", "variational"},
    {"appearance", "geometry", "interpolate", "mixture"},
    {"consensus", "segmentation", "voting"},
    {"plot"},
]
# A method of a model imports, when it is called, the function that takes the model.
ALLOWED_CYCLE_EDGES = {
    ("jaxfit.appearance.model", "jaxfit.appearance.storage"),
    ("jaxfit.geometry.model", "jaxfit.geometry.fitting"),
    ("jaxfit.geometry.model", "jaxfit.geometry.refinement"),
}
# Attributes and functions that give the platform or JAX's version.
PLATFORM_NAMES = {
    "__version__",
    "__version_info__",
    "default_backend",
    "device_kind",
    "get_backend",
    "platform",
    "platform_dependent",
}
JAX_INTERNAL_PACKAGES = {"_src", "experimental", "extend", "interpreters"}
SYNTAX_TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text(encoding="utf-8")
    )
    for path in ROOT.glob("jaxfit/**/*.py")
}


def get_imported_names(tree):
    """Return the dotted name of everything that `tree` imports."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"relative import of {node.module}"
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return names


def get_imported_modules(module):
    """Return the modules of jaxfit that `module` imports."""
    names = get_imported_names(SYNTAX_TREES[module])
    modules = {name if name in SYNTAX_TREES else name.rpartition(".")[0] for name in names}
    return modules & SYNTAX_TREES.keys()


def get_referenced_names(tree):
    """Return the dotted names that `tree` imports, and its attribute expressions."""
    attributes = {ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    return get_imported_names(tree) | attributes


def get_package(module):
    return module.partition(".")[2].partition(".")[0]


def is_platform_query(name):
    return name.rpartition(".")[2] in PLATFORM_NAMES


def is_jax_internal(name):
    root, _, remainder = name.partition(".")
    return root == "jax" and remainder.partition(".")[0] in JAX_INTERNAL_PACKAGES


def find_references(predicate, allowed_packages):
    return [
        (module, name)
        for module, tree in SYNTAX_TREES.items()
        if get_package(module) not in allowed_packages
        for name in get_referenced_names(tree)
        if predicate(name)
    ]


def test_package_imports_only_from_earlier_layers():
    depth = {name: index for index, layer in enumerate(LAYERS) for name in layer}
    depth |= {"": len(LAYERS), "__main__": len(LAYERS) + 1}
    assert set(map(get_package, SYNTAX_TREES)) == depth.keys()
    violations = [
        (module, imported)
        for module in SYNTAX_TREES
        for imported in get_imported_modules(module)
        if get_package(imported) != get_package(module)
        and depth[get_package(imported)] >= depth[get_package(module)]
    ]
    assert violations == []


def test_imports_have_no_cycle():
    graph = {
        module: {m for m in get_imported_modules(module) if (module, m) not in ALLOWED_CYCLE_EDGES}
        for module in SYNTAX_TREES
    }
    graphlib.TopologicalSorter(graph).prepare()  # Raises `CycleError`, which lists the cycle.


def test_only_backend_reads_the_platform_or_the_jax_version():
    assert find_references(is_platform_query, {"_backend"}) == []


def test_only_tracing_and_backend_use_jax_internals():
    assert find_references(is_jax_internal, {"_backend", "_tracing"}) == []


@pytest.mark.parametrize(
    ("source", "predicate"),
    [
        ("jax.default_backend()", is_platform_query),
        ("jax.devices()[0].platform", is_platform_query),
        ("from jax import __version_info__", is_platform_query),
        ("from jax.extend import core", is_jax_internal),
        ("from jax import experimental", is_jax_internal),
        ("jax.interpreters.ad.Zero", is_jax_internal),
    ],
)
def test_rules_detect_violations(source, predicate):
    assert any(map(predicate, get_referenced_names(ast.parse(source))))
