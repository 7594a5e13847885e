import tempfile

import numpy as np
import pytest
from numpy.testing import assert_allclose

import engine
from engine import plots
from engine.comparing import rows as reading
from engine.comparing import scans, trials
from engine.comparing.table import Comparison
from engine.settings import METRIC_CODES
from tests import oracle
from tests.samples import clusters, layout_for, metric_options, rows_of

COUNTS = ("index_bytes", "pages", "bytes", "retrieval_percentage", "measured_recall")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Every test also shows that no temporary index is left."""
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(trials, "_PASSES", 1)
    yield
    assert not list(folder.iterdir())


@pytest.fixture
def rows(rng):
    return clusters(rng, 3000, 24).astype(np.float32)


def test_counts_are_those_of_the_same_builds_and_queries_by_hand(build, rows, monkeypatch):
    builds = []
    monkeypatch.setattr(
        trials, "build", lambda *given, **named: builds.append(1) or engine.build(*given, **named)
    )
    settings = {"strategy": ["auto", "ods"], "tree": ["ctree", "vptree"], "block_size": ["1KiB", 4096]}
    table = engine.compare(rows[50:], rows[:50], 5, **settings)
    assert table.column_names == [
        "tree",
        "strategy",
        "block_size",
        "build_seconds",
        "index_bytes",
        "seconds",
        *COUNTS[1:],
    ]
    *indexes, scan = table.to_pylist()
    assert (len(indexes), len(builds)) == (8, 4)
    for row in indexes:
        index = build(rows[50:], tree=row["tree"], block_size=row["block_size"])
        io = index.search(rows[:50], 5, strategy=row["strategy"]).io
        by_hand = index.info.bytes, io.pages.mean(), io.bytes.mean(), io.retrieval_percentage.mean(), 1
        assert tuple(row[name] for name in COUNTS) == by_hand
        assert row["seconds"] > 0 < row["build_seconds"]
    size = rows[50:].nbytes
    assert [scan[name] for name in ("tree", *COUNTS)] == ["scan", size, -(-size // 1024), size, 100, 1]


def test_rows_are_held_out_as_documented_with_their_labels(build, rows):
    is_held = np.isin(np.arange(len(rows)), np.random.default_rng(0).choice(len(rows), 200, replace=False))
    labels, keys = (rows[:, 0] > 0).astype(int), np.char.add("row ", np.arange(len(rows)).astype(str))
    table = engine.compare(rows, clustering=[labels, None], keys=keys)
    assert table["clustering"].to_pylist() == ["labels", "none", None]
    index = build(rows[~is_held], clustering=labels[~is_held], keys=keys[~is_held])
    assert table["pages"][0].as_py() == index.search(rows[is_held]).io.pages.mean()
    assert engine.compare(rows, clustering=labels.tolist(), keys=keys)["pages"][0] == table["pages"][0]


def test_a_budget_has_its_true_recall(build, rows):
    table = engine.compare(rows[100:], rows[:100], max_pages=25)
    (measured, _) = table["measured_recall"].to_pylist()
    assert plots.draw_comparison(table).axes[2].lines[0].get_ydata() == [100 * measured]
    found, truth = (
        build(rows[100:]).search(rows[:100], max_pages=25),
        oracle.Ranking.of(rows[:100], rows[100:]),
    )
    assert 0 < measured == np.mean(list(map(np.isin, found.ids, truth.nearest(10)[1], strict=True))) < 1


def test_what_cannot_work_says_why_and_the_rest_runs(rows):
    table = engine.compare(rows, metric=["haversine", "cosine"], strategy=["mds", "sideways"], k=[1, 5000])
    found = table.to_pylist()
    assert ["two columns" in row["error"] for row in found[:4]] == [True] * 4
    assert ["sideways" in row["error"] for row in found[6:8]] == [True] * 2
    worked = [
        (row["tree"], row["metric"], row["k"], row["measured_recall"]) for row in found if not row["error"]
    ]
    assert worked == [("ctree", "cosine", 1, 1), ("ctree", "cosine", 5000, 1), ("scan", "cosine", 1, 1)]
    assert len(plots.draw_comparison(table).axes[0].lines) == 2


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"tree": "oak"}, "tree must be"),
        ({"k": 0}, "k must be"),
        ({"trees": ["ctree"]}, "no setting 'trees'"),
        ({"block_size": []}, "empty list"),
        ({"clustering": [1, 2]}, "2 labels"),
        ({"sample": 0}, "sample must be"),
        ({"queries": np.ones((0, 24))}, "one query"),
        ({"queries": np.ones((3, 5))}, "24"),
    ],
)
def test_bad_arguments(rows, settings, complaint):
    with pytest.raises(engine.InvalidInputError, match=complaint):
        engine.compare(rows[:300], **settings)


def test_an_interruption_leaves_nothing(rows):
    def interrupt(stage, done, _):
        if (stage, done) == ("comparing", 1):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        engine.compare(rows, tree=["ctree", "vptree"], progress=interrupt)


def test_a_wrong_answer_is_noticed(rows, monkeypatch):
    monkeypatch.setattr(trials, "build", lambda path, rows, **named: engine.build(path, rows[::2], **named))
    ours, scan = engine.compare(rows).to_pylist()
    assert (ours["error"], scan["error"]) == (trials.WRONG, None) and 0.3 < ours["measured_recall"] < 0.7


@pytest.mark.parametrize("kind", ["clusters", "ties", "offset", "huge", "tiny"])
@pytest.mark.parametrize("metric", METRIC_CODES)
def test_every_scan_finds_the_oracles_distances(build, rng, metric, kind):
    rows = rows_of(kind, rng, 1530, *layout_for(metric, 11, "float64"), metric)
    options = metric_options(metric, rows, rng) | {
        "scales": np.arange(1, 12) if metric == "seuclidean" else None
    }
    settings = build(rows[:0], **options).snapshot.settings
    truth = oracle.distances(
        settings.metric, rows[:30], rows[30:], settings.scales, options.get("metric_params")
    )
    found = scans.scan_for(rows[30:], settings)(rows[:30], 6, 2)
    assert_allclose(found, np.sort(truth)[:, :6], rtol=1e-9, atol=scans.absolute_error(rows[:30], metric))


def test_each_row_is_set_beside_a_scan_of_its_own_metric_and_threads(rows):
    table = engine.compare(rows[:600], tree="vptree", metric=["cosine", oracle.root_of_gaps], threads=[1, 2])
    assert table["tree"].to_pylist() == ["vptree"] * 4 + ["scan"] and "error" not in table.column_names
    comparison = Comparison.of(table)
    beside = [(scan["metric"], scan["threads"]) for scan in map(comparison.scan_beside, comparison.rows)]
    assert beside == [("cosine", 1), ("cosine", 2), ("root_of_gaps", 1), ("root_of_gaps", 2)]


@pytest.mark.parametrize(("most_read", "how"), [(1 << 30, "at random"), (1000, "stretches")])
def test_a_sample_covers_the_whole_input_and_says_so(tmp_path, monkeypatch, most_read, how):
    monkeypatch.setattr(reading, "_MOST_BYTES_READ", most_read)
    np.save(tmp_path / "rows.npy", np.arange(40_000.0).reshape(-1, 2))
    work = reading.read_workload(tmp_path / "rows.npy", None, 800, {"chunk_bytes": 9000}, None)
    assert (len(work.rows.vectors), len(work.queries), work.input_rows) == (800, 200, 20_000)
    assert (work.rows.vectors[:, 0] == 2 * work.rows.row_numbers).all()
    assert np.histogram(work.rows.row_numbers, 4, (0, 20_000))[0].min() > 150
    assert any("1,000 of the 20,000" in note and how in note for note in work.notes)


def test_rows_beyond_memory_are_sampled_with_a_warning(rows, monkeypatch):
    monkeypatch.setattr(reading, "memory_limit", lambda: 1_000_000)
    with pytest.warns(RuntimeWarning, match="sample of"):
        assert engine.compare(rows)["bytes"][-1].as_py() < 125_000


def test_the_picture_has_each_tree_and_the_scan_against_block_size(rows):
    table = engine.compare(rows, tree=["ctree", "vptree"], block_size=["4KiB", 512])
    ctree, vptree, scan = plots.draw_comparison(table).axes[0].lines
    pages = table["pages"].to_pylist()
    assert ctree.get_xydata().tolist() == [[512, pages[1]], [4096, pages[0]]]
    assert vptree.get_xydata().tolist() == [[512, pages[3]], [4096, pages[2]]]
    assert scan.get_xydata().tolist() == [[512, 2800 * 96 / 512], [4096, pages[4]]]
