"""The package's imports go one way. They are read from the sources, so those inside functions count too."""

import ast
import graphlib
from pathlib import Path

import pytest

import exattn

pytestmark = pytest.mark.unguarded


def lineage(module):
    """The module and the packages above it."""
    words = module.split(".")
    return {".".join(words[:count]) for count in range(1, len(words) + 1)}


def imported_by(path, package, modules):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = ".".join(filter(None, (node.level and package.rsplit(".", node.level - 1)[0], node.module)))
            yield from (name if (name := f"{source}.{alias.name}") in modules else source for alias in node.names)


def import_graph(folder):
    """For each module, those that it runs. The packages above it have begun to run, so they count only if named."""
    paths = {
        ".".join(path.relative_to(folder.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in folder.rglob("*")
        if path.suffix in (".py", ".pyi")
    }
    graph = {}
    for module, path in paths.items():
        named = set(imported_by(path, ".".join(path.parent.relative_to(folder.parent).parts), paths))
        graph[module] = named.union(*(lineage(name) - lineage(module) for name in named)) & paths.keys()
    return graph


def cycle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return []


@pytest.fixture(scope="module")
def graph():
    return import_graph(Path(exattn.__file__).parent)


def test_there_is_no_cycle(graph):
    assert "exattn._frameworks.pytorch.framework" in graph["exattn._frameworks.registry"]
    assert not cycle_in(graph)


def test_frameworks_know_nothing_of_the_registry_or_the_public_functions(graph):
    frameworks = {name for name in graph if name.startswith("exattn._frameworks")} - {"exattn._frameworks.registry"}
    reached = set().union(*(graph[name] for name in frameworks))
    assert reached - frameworks <= {"exattn._native", "exattn._operators", "exattn._options"}


@pytest.mark.parametrize(
    "closing",
    [
        "def f():\n    from top import a",
        "import top.a as a",
        "from top.a import x",
        "from .. import a",
        "from top import x",
    ],
)
def test_each_way_to_close_a_cycle_is_found(tmp_path, closing):
    top = tmp_path / "top"
    (top / "sub").mkdir(parents=True)
    for name, text in {"__init__": "from top.a import x", "a": "import top.sub.b", "sub/b": ""}.items():
        (top / f"{name}.py").write_text(text)
    assert not cycle_in(import_graph(top))
    (top / "sub" / "__init__.py").write_text(closing)
    assert {"top.a", "top.sub"} <= set(cycle_in(import_graph(top)))
