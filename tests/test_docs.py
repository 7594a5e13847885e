"""The manual's Python examples run: in order within a page, in an empty folder."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def script_of(text, blocks=BLOCK):
    """The page with all but its examples blanked, so that a traceback gives the page's line numbers."""
    script = ""
    for block in blocks.finditer(text):
        script += "\n" * (text.count("\n", 0, block.start(1)) - script.count("\n")) + block[1]
    return script


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda page: page.name
)
def test_examples(page, tmp_path):
    assert_runs(script_of(page.read_text("utf-8")), tmp_path)


@pytest.mark.skipif(not all(map(find_spec, ("umap", "scanpy"))), reason="needs the extra recipes")
def test_the_recipe_for_umap_and_scanpy(tmp_path):
    """Its block is marked `py`, which keeps it out of the page's own run: it compiles for a minute."""
    section = (ROOT / "docs/guide.md").read_text("utf-8").split("### A neighbour graph")[1].split("\n### ")[0]
    script = script_of(section, re.compile(BLOCK.pattern.replace("python", "py(?:thon)?"), BLOCK.flags))
    assert "umap.UMAP" in script
    assert_runs(script, tmp_path)


def assert_runs(script, tmp_path):
    command = [sys.executable, "-c", script]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "MPLBACKEND": "agg"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
