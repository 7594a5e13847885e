"""The bounded cache."""

import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import engine
from engine.system import maps
from tests.checks import Audit, assert_same


def labelled(build, rng, count=6000, columns=40, **options):
    rows, ids = rng.normal(size=(count, columns)).astype(np.float32), rng.permutation(count) * 3
    notes = [f"{at} " * (at % 50 if at != 7 else 40_000) for at in range(count)]
    labels = {"ids": ids, "keys": [f"key {at}" for at in range(count)], "attributes": {"note": notes}}
    return build(rows, **labels, **options), rows, ids


@pytest.mark.parametrize("blocks", [1, 40])
def test_every_kind_of_query_is_exact(audit, blocks):
    with engine.open(audit.index.path, cache=blocks * audit.index.info.block_size) as index:
        bounded = Audit(index, audit.rows)
        for check in (bounded.nearest, bounded.radius, bounded.allowed, bounded.approximate):
            check()
        counts = (
            each.search(audit.queries, 5, strategy="best-first").io.pages for each in (index, audit.index)
        )
        assert_array_equal(*counts)


@pytest.mark.parametrize("cache", [4096, "200kB", "1TB"])
def test_rows_keys_and_attributes_come_back_the_same(build, rng, cache):
    plain, rows, ids = labelled(build, rng)
    with engine.open(plain.path, cache=cache) as index:
        for ask in (
            lambda each: each.search(rows[:40], 5, where="note LIKE '%7 '").to_arrow(),
            lambda each: each.attributes(ids[::-1]),
            lambda each: each.ids_of(["key 7", "key 5999"]).tolist(),
            lambda each: each.get(ids).tobytes(),
            lambda each: [(chunk.vectors.tobytes(), chunk.attributes) for chunk in each.chunks()],
            lambda each: each.knn_graph(2).ids.tolist(),
        ):
            assert ask(index) == ask(plain)
        assert pickle.loads(pickle.dumps(index)).snapshot.parts[0].segment.pages.is_cached


@pytest.mark.parametrize("cache", [None, "100MB"])
def test_a_page_misses_once_if_all_fit(audit, cache):
    with engine.open(audit.index.path, cache=cache) as index:
        for _ in range(2):
            first, second = (index.search(audit.queries[4]).io for _ in range(2))
            assert_array_equal(first.cache_misses, first.pages)
            assert second.cache_misses.tolist() == [0]
            index.evict()
        assert index.io.cache_misses == 2 * first.pages[0]


def test_misses_fall_as_the_cache_grows(build, rng):
    rows = rng.normal(size=(50_000, 4))
    path, misses = build(rows).path, []
    for cache in ("4KiB", "64KiB", "256KiB", "1MiB", "4MiB"):
        with engine.open(path, cache=cache) as index:
            io = index.search(rows[:1000], threads=1).io
            assert (io.cache_misses <= io.pages).all()
            misses.append(io.cache_misses.sum() / io.pages.sum())
    assert misses == sorted(misses, reverse=True)
    assert misses[0] > 0.9 and misses[-1] < 0.05


@pytest.mark.parametrize("options", [{}, {"max_pages": 200}])
def test_it_follows_queries_that_move_on(build, rng, options):
    rows = rng.normal(size=(100_000, 4))
    with engine.open(build(rows).path, writable=True, cache="1MB") as index:
        index.add(rows[:3] + 1)
        index.search(rows[:1000], **options)
        misses = [index.search(rows[-3:], **options).io.cache_misses.sum() for _ in range(8)]
    assert misses[0] > 20 and misses[-1] == 0


def test_sketches_outlast_a_sweep_of_the_leaves(build, rng):
    rows = rng.normal(size=(30_000, 64))
    with engine.open(build(rows).path, cache="4MB") as index:
        before = index.search(rows[0]).io
        assert sum(len(chunk.ids) for chunk in index.chunks()) == len(rows)
        assert index.search(rows[1], len(rows)).io.leaf_pages[0] * index.info.block_size > 3 * 4e6
        after = index.search(rows[0]).io
    assert before.sketch_pages[0] > 400
    assert after.cache_misses[0] < 0.1 * before.pages[0] + after.leaf_pages[0] + after.other_pages[0]


def test_a_scan_longer_than_the_cache_keeps_part_of_itself(build, rng):
    rows = rng.normal(size=(30_000, 64))
    with engine.open(build(rows).path, cache="1MiB") as index:
        counts = [index.search(query).io for query in rows[:6]]
    assert counts[0].sketch_pages[0] > 400
    assert all(io.pages[0] - io.cache_misses[0] > 180 for io in counts[3:])  # of 256 frames


def test_threads_that_evict_each_others_pages(build, rng):
    plain, rows, _ = labelled(build, rng)
    expected = plain.search(rows[:200], 5)
    with engine.open(plain.path, cache="80kB") as index, ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: index.search(rows[:200], 5, strategy="mds", threads=2), range(8)):
            assert_same(result, expected)


def answer_in_child(index, queries, pipe):
    pipe.send(index.search(queries).ids)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_uses_its_copy(build, rng):
    rows, context = rng.normal(size=(5000, 4)), multiprocessing.get_context("fork")
    with engine.open(build(rows).path, cache="64KiB") as index:
        expected, (ours, theirs) = index.search(rows[:50]).ids, context.Pipe()
        child = context.Process(target=answer_in_child, args=(index, rows[:50], theirs))
        child.start()
        assert_array_equal(ours.recv(), expected)
        child.join()


def test_changes_and_a_new_block_size_go_through_it(build, rng):
    rows = rng.normal(size=(9000, 6))
    path = build(rows[:6000]).path
    with engine.open(path, writable=True, cache="100kB") as index:
        for start in (6000, 8500):
            index.add(rows[start : start + 2500])
        index.delete(np.arange(0, 6000, 5))
        live = np.setdiff1d(np.arange(9000), np.arange(0, 6000, 5))
        for _ in range(2):
            Audit(index, rows[live], live).nearest()
            assert all(part.segment.pages.is_cached for part in index.snapshot.stored)
            index.compact()
        engine.build(path, rows, block_size=16384, overwrite=True).close()
        index.refresh()
        Audit(index, rows).nearest()


def test_damage_is_found_at_every_fetch(audits, tmp_path):
    audit = audits("grid", "ctree")
    with engine.open(shutil.copytree(audit.index.path, tmp_path / "copy"), cache=4096) as index:
        touched = index.explain(audit.queries[4]).segments[0].touched
        blocks = np.memmap(index.snapshot.parts[0].segment.path, np.uint8, "r+").reshape(-1, 4096)
        for page in touched:
            blocks[page, 100] ^= 1
            index.evict()
            with pytest.raises(engine.CorruptIndexError, match=f"page {page} "):
                index.search(audit.queries[4])
            blocks[page, 100] ^= 1
        assert_same(index.search(audit.queries, 5), audit.truth.nearest(5))


def test_a_failed_read_is_not_called_damage(build, rng):
    rows = rng.normal(size=(5000, 4))
    with engine.open(build(rows).path, cache="64KiB") as index:
        index.snapshot.parts[0].segment.pages.view.descriptor = 1 << 20
        for ask in (lambda: index.search(rows[0]), lambda: index.get([3])):
            with pytest.raises(OSError, match="failed to read page"):
                ask()


@pytest.mark.parametrize("cache", [0, 4095, -1, "much", 1.5, True])
def test_a_cache_that_cannot_work(build, cache):
    for rows in (np.zeros((0, 2)), np.zeros((500, 2))):
        with pytest.raises(engine.InvalidInputError, match="cache"):
            engine.open(build(rows).path, cache=cache)


RESIDENT = """
import sys, numpy as np, engine
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * 4096
queries = np.random.default_rng(1).normal(size=(40, 64))
with engine.open(sys.argv[1], cache=4096) as index:
    index.search(queries[0], 500)
before = resident()
with engine.open(sys.argv[1], cache=int(sys.argv[2]) or None) as index:
    for query in queries:
        index.search(query, 500)
    print(resident() - before)
"""


@pytest.mark.skipif(sys.platform != "linux" or maps.MEMORY_PAGE != 4096, reason="reads /proc")
def test_the_file_does_not_become_resident(build, rng):
    path = build(rng.normal(size=(60_000, 64))).path
    bounded, unbounded = (
        int(subprocess.check_output([sys.executable, "-c", RESIDENT, path, str(cache)]))
        for cache in (4 << 20, 0)
    )
    assert bounded < unbounded / 3


def test_a_system_that_does_not_tell_what_it_caches(tmp_path, monkeypatch):
    (tmp_path / "file").write_bytes(b"x")
    monkeypatch.delattr(os, "RWF_NOWAIT", raising=False)
    assert maps.count_uncached(tmp_path / "file", [0]) == 0


@pytest.mark.parametrize("cache", [None, "1MB"])
def test_pages_that_the_system_has_dropped_are_announced_again(audits, monkeypatch, cache):
    audit = audits("fine", "ctree")
    with engine.open(audit.index.path, cache=cache) as index:
        index.search(audit.queries[4])
        pages = index.snapshot.parts[0].segment.pages
        for uncached in (0, 8):
            monkeypatch.setattr(maps, "count_uncached", lambda path, offsets, uncached=uncached: uncached)
            pages._next_probe = 0
            pages.notice_losses()
            assert pages.view.array("announced").any() == (not uncached)
