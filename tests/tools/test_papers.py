import pytest

from tools.papers import ctree_experiments, data, vpti_experiments
from tools.papers.__main__ import main
from tools.papers.experiments import EXPERIMENTS, Cache, Sweep
from tools.papers.report import table

SWEEPS = {
    "ctree-p": Sweep("Small", [ctree_experiments.Case("blobs", 2000, 6, (2, 5))], "p"),
    "vpti-small": Sweep("Small", [vpti_experiments.Case(60)], "rows"),
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(data, "elnino", lambda rows: data.blobs(rows, 4))
    for name, sweep in SWEEPS.items():
        monkeypatch.setitem(EXPERIMENTS, name, [sweep])
    return lambda *words: main([*words, "--cache", str(tmp_path), "--page", str(tmp_path / "page.md")])


def test_command_keeps_the_prose_and_resumes(run, tmp_path, capsys):
    page = tmp_path / "page.md"
    page.write_text("Before.\n\n<!-- ctree-p -->\nstale\n<!-- /ctree-p -->\n\nAfter.\n")
    run(*SWEEPS, "--side", "baselines")
    text = page.read_text(encoding="utf-8")
    assert text.startswith("Before.") and "After." in text and "stale" not in text
    assert all(f"| {method} |" in text for method in ("SR-tree", "DBIN", "LSH", "ISSCE"))
    assert (tmp_path / "figures/ctree-p.png").read_bytes().startswith(b"\x89PNG")
    assert "ctree-blobs" in capsys.readouterr().err

    run("ctree-p", "--side", "baselines")
    assert page.read_text(encoding="utf-8") == text
    assert "ctree-blobs" not in capsys.readouterr().err
    assert len(Cache(tmp_path).records(SWEEPS["ctree-p"])) == 4


def test_an_imperfect_answer_never_shows_as_perfect():
    records = [
        {"method": "DBIN", "p": 2, "retrieval": 1.234, "pages": 1500, "accuracy": 99.99},
        {"method": "SR-tree", "p": 5, "retrieval": 20, "pages": 8, "accuracy": 100.0},
    ]
    lines = table(SWEEPS["ctree-p"], records).splitlines()
    assert lines[-2:] == ["| SR-tree | not run | 20 / 8 |", "| DBIN | 1.23 / 1,500 (99.9%) | not run |"]


def test_the_engine_is_exact_and_best_first_reads_the_optimal_leaves(run, tmp_path):
    run(*SWEEPS, "--side", "engine")
    records = Cache(tmp_path).records(SWEEPS["ctree-p"])
    assert {record["accuracy"] for record in records} == {100}
    read = {record["method"]: record["retrieval"] for record in records if record["p"] == 5}
    assert read["plain best-first"] == pytest.approx(read["optimal"])
    assert all(read["optimal"] <= read[f"plain {name}"] + 1e-9 < 100 for name in ("MDS", "ADS", "ODS"))
    rates = {record["method"]: record["rate"] for record in Cache(tmp_path).records(SWEEPS["vpti-small"])}
    assert rates == {"SC-VPTI": 100, "default VP-tree": 100}


def test_retiming_keeps_the_tuning_and_every_figure_but_the_time(run, tmp_path, monkeypatch):
    run("vpti-small", "--side", "baselines")
    before = Cache(tmp_path).records(SWEEPS["vpti-small"])
    for name in ("tune_lsh", "tune_issce"):
        monkeypatch.setattr(vpti_experiments, name, lambda *_: pytest.fail("tuned again"))
    monkeypatch.setattr(vpti_experiments.timeit, "repeat", lambda *_, **__: [data.QUERIES])
    run("vpti-small", "--side", "baselines", "--retime")
    after = Cache(tmp_path).records(SWEEPS["vpti-small"])
    assert after == [record | {"microseconds": 1e6} for record in before]
