import ast
import re
from pathlib import Path

import pytest

import engine
from engine.settings import CLUSTERINGS, TREES
from engine.trees.dispatch import BY_CLUSTERING, BY_NAME

ROOT = Path(engine.__file__).parent
MAY_KNOW = ("__init__.py", "trees/dispatch.py", "ctree/", "vptree/")
A_TREE = re.compile("|".join(TREES), re.IGNORECASE)


def questions(source):
    """The lines that import from a tree, or compare or look up by one. A default or a message is neither."""
    lines = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom | ast.Compare | ast.Dict | ast.MatchValue):
            text = ast.unparse(node)
            if A_TREE.search(text) or (isinstance(node, ast.Compare) and re.search(r"\.tree\b", text)):
                lines.add(node.lineno)
    return sorted(lines)


@pytest.mark.parametrize(
    "source",
    [
        "shape.tree == 0",
        "name != 'vptree'",
        "{'ctree': 19}[name]",
        "from engine.ctree.bounds import stretch",
        "from engine.trees.nodes import CTREE",
    ],
)
def test_a_question_is_noticed(source):
    assert questions(source) == [1]


def test_only_the_dispatch_asks_which_tree_it_has():
    names = [path.relative_to(ROOT).as_posix() for path in ROOT.rglob("*.py")]
    found = {
        name: questions((ROOT / name).read_text("utf-8")) for name in names if not name.startswith(MAY_KNOW)
    }
    assert {name: lines for name, lines in found.items() if lines} == {}


def test_every_tree_that_a_user_can_name_is_there():
    assert tuple(BY_NAME) == TREES
    assert set(BY_CLUSTERING) < set(CLUSTERINGS)
