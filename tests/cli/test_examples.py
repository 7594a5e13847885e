"""The manual's shell examples, the demo, and the pictures."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import engine
from engine import plots
from engine.comparing import scans
from tests.systems import posix_only

MANUAL = Path(__file__).parents[2] / "docs" / "command-line.md"


@posix_only
def test_the_shell_examples_run_and_print_what_the_manual_shows(run):
    blocks = re.findall(r"```(sh|csv)\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    assert {language for language, _ in blocks} == {"sh", "csv"}
    printed = ""
    for language, text in blocks:
        if language == "csv":
            assert printed == text
        elif text.startswith("nearpage"):
            printed = "".join(run(line.removeprefix("nearpage")).out for line in text.splitlines())
        else:
            subprocess.run(["sh", "-ec", text], check=True)
    assert Path("query.png").read_bytes()[:4] == Path("index.png").read_bytes()[:4] == b"\x89PNG"


def test_the_demo_agrees_with_brute_force_and_notices_if_not(run, monkeypatch):
    assert "All 500 answers match brute force" in run("demo --rows 3000").out
    search = scans.ProductScan.search
    monkeypatch.setattr(scans.ProductScan, "search", lambda *arguments: 0.99 * search(*arguments))
    assert "missed a row that the scan found" in run("demo --rows 300", 1).err


def test_the_guide_draws_both_papers_systems_from_a_csv_file(run, points):
    np.savetxt("rows.csv", points[:500], delimiter=",", header="x,y,z", comments="")
    (line,) = re.findall(
        r"^nearpage (compare .*)", MANUAL.with_name("guide.md").read_text("utf-8"), re.MULTILINE
    )
    printed = run(line).out
    assert printed.count("ctree") == printed.count("vptree") == 5 and "failed" not in printed
    assert Path("blocks.png").read_bytes()[:4] == b"\x89PNG"


def test_the_picture_of_a_query_shows_its_counts(points):
    with engine.build("x.idx", points, block_size=512) as index:
        found = index.explain(points[0], k=3)
    funnel, _ = plots.draw_explanation(found).axes
    widths = [bar.get_width() for bar in funnel.patches]
    assert (widths[0], widths[-1]) == (2000, 3)
    for level in found.levels:
        assert not level.pages_stored or plots.touched_stripes(found, level.name, 7).sum() == level.pages_read


def test_the_later_planes_get_the_credit_for_the_rows_that_they_remove(build, rng):
    rows = rng.normal(size=(3001, 160)).astype(np.float32)
    levels = {level.name: level for level in build(rows[1:]).explain(rows[0]).levels}
    assert levels["fine sketches"].rows_removed > 1500 > levels["sketches"].rows_removed


def test_pages_are_drawn_emptier_after_a_deletion(plain):
    with engine.open("plain.idx", writable=True) as index:
        per_page = index.info.page_size
        pages, share = plots.page_use(index)["leaves"]
        assert pages == -(-2000 // per_page) and share == pytest.approx(2000 * 12 / pages / 4096)
        index.delete(range(200))
        assert plots.page_use(index)["leaves"][1] == pytest.approx(0.9 * share)
        assert len(plots.draw_index(index).axes[0].collections[0].get_offsets()) == 1800


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 5), {}),
        ((900, 1), {"sketches": False, "clustering": "kmeans", "block_size": 512}),
        ((900, 2), {"metric": "haversine", "tree": "vptree"}),
        ((900, 8), {"metric": "hamming", "dtype": "uint8"}),
        ((900, 40), {"metric": "cosine"}),
    ],
)
def test_every_row_is_drawn_in_a_cluster(shape, options):
    with engine.build("x.idx", np.random.default_rng(0).integers(1, 80, shape), **options) as index:
        scatter, sizes, _ = plots.draw_index(index).axes
    assert len(scatter.collections[0].get_offsets()) == shape[0]
    assert sum(bar.get_height() for bar in sizes.patches) == shape[0]
