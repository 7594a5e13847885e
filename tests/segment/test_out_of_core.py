"""Builds whose rows do not fit in their memory budget."""

import os
import threading
import tracemalloc

import numpy as np
import pytest

import engine
from engine.segment import grow, writer
from engine.sketch import encode
from engine.system import files
from tests.checks import Audit
from tests.samples import clusters


def arranged(order, random, count, columns):
    rows = clusters(random, count, columns)
    match order:
        case "sorted":
            rows = rows[np.argsort(rows[:, 0])]
        case "drifting":
            rows += np.linspace(0, 200, count)[:, None]
        case "skewed":
            rows[: count * 97 // 100] *= 1e-3
        case "identical":
            rows[:] = rows[0]
    return rows.astype(np.float32)


def through_one_buffer(rows, step=997):
    buffer = np.empty_like(rows[:step])
    for start in range(0, len(rows), step):
        chunk = buffer[: len(rows[start : start + step])]
        chunk[:] = rows[start : start + step]
        yield chunk


@pytest.fixture
def created(monkeypatch):
    """The paths of the files that get written."""
    paths, create = [], files.OutputFile.__init__
    monkeypatch.setattr(
        files.OutputFile, "__init__", lambda file, path: paths.append(path) or create(file, path)
    )
    return paths


@pytest.mark.parametrize(("count", "columns"), [(40_000, 3), (9000, 40)])
@pytest.mark.parametrize("order", ["sorted", "drifting", "skewed", "identical"])
def test_any_order_of_input(build, created, rng, tree, order, count, columns):
    rows = arranged(order, rng, count, columns)
    index = build(through_one_buffer(rows), tree=tree, memory="1MB")
    spools = [path for path in created if path.name.startswith("spool")]
    assert len(spools) > 2 and not any(path.exists() for path in spools)
    assert index.get(np.arange(count)).tobytes() == rows.tobytes()
    audit = Audit(index, rows)
    audit.nearest()
    audit.radius()
    assert engine.verify(index.path).problems == []
    if order != "identical":
        queries = rows[::200]
        in_memory = build(rows, tree=tree).search(queries).io.pages.mean()
        assert index.search(queries).io.pages.mean() < 2.5 * in_memory


@pytest.mark.parametrize("order", ["drifting", "skewed", "identical"])
def test_memory_does_not_grow_with_the_input(build, rng, order):
    """Every buffer is a NumPy array, which tracemalloc sees. The rows take 51 MB."""
    rows = arranged(order, rng, 400_000, 32)
    build(rows[:2000])  # imports and compiles
    tracemalloc.start()
    try:
        index = build(through_one_buffer(rows), memory="8MB", threads=2)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8e6 + 24e6  # the budget, and buffers of fixed size
    assert len(index) == len(rows)


@pytest.mark.parametrize(
    ("count", "columns", "options"),
    [
        (600_000, 2, {}),
        (1300, 8192, {"metric": "manhattan"}),
        (160, 65_536, {}),
        (160, 65_536, {"metric": "chebyshev", "tree": "vptree"}),
        (160, 65_536, {"sketches": False, "clustering": "kmeans"}),
    ],
)
def test_a_build_keeps_to_its_memory_at_any_width(build, rng, count, columns, options):
    rows = rng.random((count, columns), np.float32) * rng.random((count, 1), np.float32)
    build(rows[:200, :40], memory="1MB", **options)  # imports and compiles
    tracemalloc.start()
    try:
        index = build(rows, memory="32MB", threads=2, **options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 32e6
    query = rows[7] * 0.9
    norm = {"manhattan": 1, "chebyshev": np.inf}.get(options.get("metric"), 2)
    lengths = np.linalg.norm(rows.astype(np.float64) - query, norm, axis=1)
    assert index.search(query, k=3).ids.ravel().tolist() == np.argsort(lengths)[:3].tolist()


@pytest.mark.parametrize(("module", "name"), [(encode, "_encode"), (grow, "_grow")])
def test_an_interrupt_stops_other_threads_at_their_next_step(build, rng, monkeypatch, module, name):
    """The first share is interrupted while the second is being grown, in steps of a row or a node."""
    steps, under_way, step = [], threading.Event(), getattr(module, name)
    grow_share, second = writer.grow_share, threading.local()

    def grow_or_interrupt(model, nodes, seed, heed, share):
        if share is heed.__self__._shares[0]:
            under_way.wait(30)
            raise KeyboardInterrupt
        second.builder = heed.__self__
        return grow_share(model, nodes, seed, heed, share)

    def step_when_stopping(*arguments):
        if hasattr(second, "builder"):
            under_way.set()
            steps.append(second.builder._stopping.wait(30))
        return step(*arguments)

    monkeypatch.setattr(module, "_WORK_AT_ONCE", 1)
    monkeypatch.setattr(module, name, step_when_stopping)
    monkeypatch.setattr(writer, "grow_share", grow_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        build(rng.random((20_000, 3)), clustering="kmeans", threads=2)
    assert steps == [True]


@pytest.mark.parametrize("memory", ["1MB", "1GB"])
@pytest.mark.parametrize("repeats", [1, 59_000])
def test_a_repeated_id_is_named_and_nothing_is_left(tmp_path, rng, memory, repeats):
    ids = rng.permutation(60_000) * 7
    ids[-repeats:] = ids[5]
    with pytest.raises(engine.InvalidInputError, match=rf"\b{ids[5]}\b"):
        engine.build(tmp_path / "rows.idx", rng.normal(size=(60_000, 2)), ids=ids, memory=memory)
    assert not list(tmp_path.iterdir())


def test_scattered_ids_are_sorted_on_disk(build, rng):
    rows, ids = rng.normal(size=(60_000, 2)), rng.choice(2**62, 60_000, replace=False)
    assert build(rows, ids=ids, memory="1MB").get(ids).tobytes() == rows.tobytes()


def test_a_memory_map_and_a_file(build, rng, tmp_path):
    rows = clusters(rng, 20_000, 8)
    np.save(tmp_path / "rows.npy", rows)
    for source in (np.load(tmp_path / "rows.npy", mmap_mode="r"), tmp_path / "rows.npy"):
        assert build(source, memory="1MB").get(np.arange(20_000)).tobytes() == rows.tobytes()


@pytest.mark.parametrize(("columns", "memory"), [(3, "1GB"), (40, "1GB"), (40, "2MB")])
def test_the_file_does_not_depend_on_threads(build, rng, tree, columns, memory):
    rows = clusters(rng, 12_000, columns)
    one, many = (build(rows, tree=tree, memory=memory, threads=threads) for threads in (1, 4))
    assert one.snapshot.parts[0].segment.path.read_bytes() == many.snapshot.parts[0].segment.path.read_bytes()


def test_progress_reaches_every_row(build, rng):
    reached = {}
    build(
        clusters(rng, 30_000, 4),
        memory="1MB",
        progress=lambda stage, *counts: reached.update({stage: counts}),
    )
    assert reached["reading"][0] == 30_000 and reached["writing"] == (30_000, 30_000)


@pytest.mark.parametrize("order", ["sorted", "skewed", "identical"])
def test_two_levels_are_dealt_in_one_pass_through_few_files(build, rng, tree, order):
    rows, dealt, descriptors = arranged(order, rng, 60_000, 20), {}, []

    def note(stage, done, _):
        dealt[stage] = done
        descriptors.append(len(os.listdir("/dev/fd")))

    index = build(rows, tree=tree, memory="2MB", progress=note)
    assert 16 < max(descriptors) - min(descriptors) <= 130
    if order == "sorted":  # the others put nearly every row in one cluster, which has only sixteen slots
        assert dealt["partitioning"] < 1.5 * len(rows)
    Audit(index, rows).nearest()
    assert engine.verify(index.path).problems == []
