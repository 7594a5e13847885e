"""What the folders promise: imports point one way, and only the pager touches a file's map."""

import ast
import graphlib
from pathlib import Path

import pytest

import engine

ROOT = Path(engine.__path__[0])
SOURCES = {
    ".".join(("engine", *path.relative_to(ROOT).with_suffix("").parts)).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}
# The pager's own view of a file, and the ways to map one.
MAP_FIELDS = {"mapped", "mapped_in_bulk", "maps", "checked", "announced"}
MAPPERS = {"mmap", "memmap", "memory_map", "map_whole", "map_in_huge_pages"}


def imports(source):
    """Wherever they stand, inside functions too, unless they are only for the type checker."""
    waiting = [ast.parse(source)]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            waiting += node.orelse
            continue
        waiting += ast.iter_child_nodes(node)
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield name if (name := f"{node.module}.{alias.name}") in SOURCES else node.module


def map_uses(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and node.attr in MAP_FIELDS | MAPPERS:
            is_call_of_ours = node.attr == "checked" and "file" not in ast.unparse(node.value)
            if not is_call_of_ours:
                yield node.attr
        elif isinstance(node, ast.Constant) and node.value in MAP_FIELDS:
            yield node.value
        elif isinstance(node, ast.alias | ast.keyword) and (
            getattr(node, "name", None) or node.arg
        ) in MAPPERS | {"maps", "mmap_mode"}:
            yield ast.unparse(node)


def package_of(module):
    return ".".join(module.split(".")[:2])


def test_modules_import_no_cycle():
    graph = {name: set(imports(path.read_text("utf-8"))) & SOURCES.keys() for name, path in SOURCES.items()}
    assert "engine.pager.reading" in graph["engine.search.measuring"]
    graphlib.TopologicalSorter(graph).prepare()


def test_packages_import_no_cycle():
    # The trees fill in the interface of `trees`, which then picks one of them.
    alias = {"engine.ctree": "engine.trees", "engine.vptree": "engine.trees"}
    graph = {}
    for name, path in SOURCES.items():
        ours, *theirs = (
            alias.get(package_of(each), package_of(each))
            for each in (name, *(set(imports(path.read_text("utf-8"))) & SOURCES.keys()))
        )
        graph.setdefault(ours, set()).update(set(theirs) - {ours})
    graphlib.TopologicalSorter(graph).prepare()


def test_only_the_pager_touches_a_map():
    # The last two read the user's own files, which are no part of an index.
    exempt = ("engine.pager", "engine.system", "engine.formats", "engine.distributed.inputs")
    uses = {
        name: found
        for name, path in SOURCES.items()
        if not name.startswith(exempt) and (found := list(map_uses(path.read_text("utf-8"))))
    }
    assert uses == {}


@pytest.mark.parametrize(
    "source",
    [
        "part(segment.file.mapped, 0, 8)",
        "segment.file.checked[0]",
        "pages.view.array('mapped')",
        "np.memmap(path)",
        "np.load(path, mmap_mode='r')",
        "from engine.system import maps",
    ],
)
def test_a_use_of_a_map_would_be_seen(source):
    assert list(map_uses(source))
