"""The package's layering, checked on the syntax tree: imports inside functions and for type checking count too."""

import ast
from pathlib import Path

import pytest

import tinychess
from tinychess.models.registry import list_family_names

PACKAGE_DIRECTORY = Path(tinychess.__file__).parent
LAYERS = [
    "errors",
    "utils",
    "rules",
    "games",
    "labels",
    "tokenizers",
    "arena",
    "kernels",
    "inference",
    "models",
    "artifacts",
    "training",
    "evaluation",
    "play",
    "analysis",
    "serve",
    "reports",
    "submission",
    "sweep",
    "scaling",
    "comparison",
    "api",
    "cli",
]


def list_imports(source, package_parts):
    """Return each imported name in full, as a tuple of its parts."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [tuple(alias.name.split(".")) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package_parts[: len(package_parts) - node.level + 1] if node.level else ()
            module = node.module.split(".") if node.module else ()
            names += [(*base, *module, alias.name) for alias in node.names]
    return names


@pytest.fixture(scope="module")
def internal_imports():
    """Pairs of an importing module and an imported name, as parts below `tinychess`."""
    pairs = []
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        module = path.relative_to(PACKAGE_DIRECTORY).with_suffix("").parts
        if module[0] not in ("__init__", "__main__"):
            names = list_imports(path.read_bytes(), ("tinychess", *module[:-1]))
            pairs += [(module, name[1:] or ("__init__",)) for name in names if name[0] == "tinychess"]
    assert len(pairs) > 500
    return pairs


def test_list_imports_finds_nested_and_relative_imports():
    source = "import a.b\ndef run():\n    from ..cli import output\n    from . import runs\n"
    assert list_imports(source, ("tinychess", "artifacts")) == [
        ("a", "b"),
        ("tinychess", "cli", "output"),
        ("tinychess", "artifacts", "runs"),
    ]


def test_every_package_has_a_layer():
    names = {path.relative_to(PACKAGE_DIRECTORY).with_suffix("").parts[0] for path in PACKAGE_DIRECTORY.rglob("*.py")}
    assert names - {"__init__", "__main__"} == set(LAYERS)


def test_packages_import_only_earlier_layers(internal_imports):
    violations = [
        f"{'.'.join(module)} imports {'.'.join(name)}"
        for module, name in internal_imports
        if name[0] not in LAYERS[: LAYERS.index(module[0]) + 1]
    ]
    assert violations == []


def test_family_is_imported_only_from_its_own_directory(internal_imports):
    family_packages = {("models", name) for name in list_family_names()}
    violations = [
        f"{'.'.join(module)} imports {'.'.join(name)}"
        for module, name in internal_imports
        if name[:2] in family_packages and module[:2] != name[:2]
    ]
    assert violations == []
