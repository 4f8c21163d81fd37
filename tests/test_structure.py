"""Structural rules for the repository that import-linter's contracts do not cover."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parents[1]
PACKAGE_DIRECTORY = ROOT / "src/pluton"
MAX_FILES_PER_DIRECTORY = 25


def walk_nodes(paths):
    """Yields every AST node of the files, with the path of its file relative to `ROOT`."""
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text())):
            yield path.relative_to(ROOT), node


def list_names(expression):
    return {
        node.id if isinstance(node, ast.Name) else node.attr
        for node in ast.walk(expression)
        if isinstance(node, ast.Name | ast.Attribute)
    }


@pytest.mark.parametrize("package", ["pluton", "benchmarks", "tests"])
def test_modules_have_no_import_cycle(package):
    """Imports inside functions and under `TYPE_CHECKING` count too."""
    graph = grimp.build_graph(package, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()  # raises CycleError, which lists the cycle


def test_no_directory_exceeds_the_file_limit():
    file_counts = Counter(
        path.parent.relative_to(ROOT)
        for directory in (PACKAGE_DIRECTORY, ROOT / "tests", ROOT / "benchmarks")
        for path in directory.rglob("*")
        if path.is_file() and path.parent.name != "__pycache__"
    )
    assert [item for item in file_counts.items() if item[1] > MAX_FILES_PER_DIRECTORY] == []


def test_only_the_stages_package_checks_for_a_concrete_stage_class():
    stage_paths = set(PACKAGE_DIRECTORY.glob("stages/**/*.py"))
    concrete_classes = {
        node.name
        for path, node in walk_nodes(stage_paths)
        if isinstance(node, ast.ClassDef) and node.name.endswith("Stage") and path.name != "base.py"
    }
    assert "SftStage" in concrete_classes
    locations = []
    for path, node in walk_nodes(set(PACKAGE_DIRECTORY.rglob("*.py")) - stage_paths):
        match node:
            case (
                ast.Call(func=ast.Name(id="isinstance" | "issubclass"), args=[_, classes])
                | ast.MatchClass(cls=classes)
            ) if list_names(classes) & concrete_classes:
                locations.append(f"{path}:{node.lineno}")
    assert locations == []


def test_no_module_imports_a_test_module():
    """Shared test code belongs in tests/helpers/."""
    graph = grimp.build_graph("tests", "benchmarks", cache_dir=None)
    imports = [
        f"{importer} -> {module}"
        for module in graph.modules
        if module.rpartition(".")[2].startswith("test_")
        for importer in graph.find_modules_that_directly_import(module)
    ]
    assert imports == []
