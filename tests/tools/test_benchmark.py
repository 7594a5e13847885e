import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import haversine_distances

from tools import datasets
from tools.benchmark import command, peers, race, report
from tools.benchmark.results import Results, Row, Target
from tools.benchmark.run import Run
from tools.benchmark.sections import SECTIONS
from tools.benchmark.truth import BruteForce, Space
from tools.benchmark.workload import WrongAnswerError


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("NEARPAGE_DATA", str(tmp_path))
    monkeypatch.setattr(race, "RACE_SECONDS", 0)
    return Run(tmp_path, tmp_path, Results(tmp_path / "results"), quick=True, only=(), threads=(1,))


def workload(run, metric="euclidean"):
    data = datasets.clustered(640, 16)
    if metric in ("hamming", "jaccard"):
        data = np.packbits(data > 0, axis=1)
    if metric == "periodic":
        data = data * 40 % 100
    return run.workload(data[:, :2].astype(float) * 10 if metric == "haversine" else data, metric)


def all_distances(work):
    rows, queries = work.rows.astype(float), work.queries.astype(float)
    if work.metric == "haversine":
        return 6371.0088 * haversine_distances(np.radians(queries), np.radians(rows))
    if work.metric == "hamming":
        return np.bitwise_count(work.queries[:, None] ^ work.rows).sum(axis=2, dtype=float)
    if work.metric == "jaccard":
        return cdist(*(np.unpackbits(each, axis=1) for each in (work.queries, work.rows)), "jaccard")
    if work.metric == "periodic":
        return np.linalg.norm((queries[:, None] - rows + 50) % 100 - 50, axis=2)
    if work.metric == "inner_product":
        return -queries @ rows.T
    options = {
        "seuclidean": {"V": rows.var(axis=0)},
        "mahalanobis": {"VI": np.linalg.inv(np.cov(rows.T))},
        "minkowski": {"p": 3},
    }.get(work.metric, {})
    return cdist(queries, rows, work.metric.replace("manhattan", "cityblock"), **options)


@pytest.mark.parametrize("metric", [*command.engine.METRICS, "periodic"])
def test_the_truth_agrees_with_scipy_and_every_peer_finds_it(run, metric):
    work = workload(run, metric)
    distances = all_distances(work)
    least = np.sort(distances)[:, :10]
    np.testing.assert_allclose(work.nearest(10), least, rtol=1e-9)
    for peer in peers.nearest(run, work, threads=1):
        found = np.take_along_axis(distances, peer.call(work.queries)[1].astype(int), axis=1)
        np.testing.assert_allclose(
            found, least, rtol=1e-3, atol=0.1 * (metric == "haversine"), err_msg=peer.name
        )


def test_the_brute_force_takes_chunks_and_counts(run):
    work = workload(run)
    distances, streamed = all_distances(work), BruteForce(Space("euclidean"), work.queries, 3, radius=1.5)
    for chunk in np.array_split(work.rows, 7):
        streamed.add(chunk)
    np.testing.assert_allclose(streamed.distances, np.sort(distances)[:, :3])
    assert streamed.counts.tolist() == (distances <= 1.5).sum(axis=1).tolist()
    assert streamed.counts.any()


@pytest.mark.parametrize("fault", ["distance", "id", "repeat", "padding", "eleventh"])
def test_a_wrong_answer_is_caught(run, fault):
    work = workload(run)
    order, ascending = np.argsort(all_distances(work)), np.sort(all_distances(work))
    work.check_nearest([(ascending[:, :10], order[:, :10])])
    distances, ids = ascending[:, :10].copy(), order[:, :10].copy()
    if fault == "distance":
        distances[5, 9] *= 1 + 1e-7
    else:
        ids[5, 9] = {"repeat": ids[5, 8], "padding": -1}.get(fault, order[5, 10])
    if fault == "eleventh":
        distances[5, 9] = ascending[5, 10]
    with pytest.raises(WrongAnswerError):
        work.check_nearest([(distances, ids)])


def test_a_join_that_misses_a_pair_is_caught(run):
    work = workload(run)
    work = replace(work, queries=work.rows)
    distances = all_distances(work)
    left, right = np.nonzero(np.triu(distances <= 1, 1))
    work.check_join([[(left, right, distances[left, right])]], 1.0)
    with pytest.raises(WrongAnswerError):
        work.check_join([[(left[1:], right[1:], distances[left, right][1:])]], 1.0)


def test_a_race_checks_every_turn_and_keeps_the_fastest_peer(monkeypatch):
    clock, calls, checks = [0.0], [], []
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def taking(name, seconds, **options):
        def call(queries):
            calls.append((name, len(queries)))
            clock[0] += seconds * len(queries)

        return race.Contender(name, call, **options)

    ours, rivals = taking("ours", 0.001, check=checks.append), [taking("slow", 0.1), taking("fast", 0.004)]
    row = race.race([ours], rivals, np.zeros((1000, 2)), threads=1).row("case")
    assert row.value == pytest.approx(4) and row.beside.startswith("fast")
    assert calls[-4:] == [("ours", 1000), ("fast", 1000)] * 2
    assert ("slow", 1000) not in calls
    warm_up = 1
    assert len(checks) == sum(name == "ours" for name, _ in calls) - warm_up


def test_a_failed_case_loses_no_other_and_the_page_shows_the_worst(run):
    with run.results.section("size", "a machine", whole=True):
        run.add(Row("small", "", "", 1.1, Target(1.35, 1.15, at_most=True)))
        with run.case("broken"):
            raise RuntimeError("no luck")
        run.add(Row("large", "", "", 2.7, Target(1.35, 1.15, at_most=True)))
    with run.results.section("size", "a machine", whole=False):
        run.add(Row("small", "", "", 1.2, Target(1.35, 1.15, at_most=True)))
    assert [row.verdict for row in run.results.rows("size")] == ["met", "**failed**", "**missed**"]
    page = run.cache / "page.md"
    summary = report.publish(
        run.results, "A\n<!-- size -->old<!-- /size -->\n<!-- cold -->kept<!-- /cold -->", page
    )
    assert summary.index("| large |") < summary.index("| small |") and "50%" in summary
    text = page.read_text()
    assert "no luck" in text and "kept" in text and "-->old" not in text


def test_the_page_has_a_place_for_every_section():
    text = command.PAGE.read_text(encoding="utf-8")
    assert [name for name in (*SECTIONS, "machine", "worst") if f"<!-- /{name} -->" not in text] == []


def test_a_quick_run_measures_and_leaves_the_docs_alone(run, monkeypatch):
    monkeypatch.setattr(command.engine, "warmup", lambda: None)
    before = command.PAGE.read_bytes()
    assert command.main(["warm", "retrieval", "--quick", "--only", "noise", "--threads", "1"]) == 0
    folder = run.cache / "benchmark-quick"
    assert "| noise, single, 1 thread |" in (folder / "benchmarks.md").read_text(encoding="utf-8")
    assert (folder / "figures/benchmark-ratios.png").exists()
    assert not list(folder.glob("scratch-*"))
    assert command.PAGE.read_bytes() == before


def test_the_mixture_draws_fresh_rows_like_those_it_was_fitted_to():
    rows = datasets.clustered(5000, 6)
    drawn = datasets.Mixture.fit(rows, 8).draw(datasets.CHUNK_ROWS + 5, seed=0)
    np.testing.assert_allclose(drawn.mean(axis=0), rows.mean(axis=0), atol=0.03)
    np.testing.assert_allclose(np.cov(drawn.T), np.cov(rows.T), atol=0.03)
    assert len(np.unique(drawn, axis=0)) == len(drawn)


def test_el_nino_is_read_from_the_named_file_and_then_cached(run, monkeypatch):
    file = Path(run.cache, "table.dat")
    file.write_text("".join(f"{n} {' '.join([str(n * n)] * 10)} {last}\n" for n, last in enumerate("1.3")))
    monkeypatch.setenv("NEARPAGE_ELNINO", str(file))
    assert datasets.load("elnino")[:, -1].tolist() == [-1, 0, 1]
    file.unlink()
    assert datasets.load("elnino").shape == (3, 10)
