"""Single queries through a bounded cache of an eighth of the index."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import engine
from tools.benchmark import machine
from tools.benchmark.disk_peers import evict
from tools.benchmark.race import timed
from tools.benchmark.results import Row, Target, amount, duration
from tools.benchmark.run import Run, in_new_process

# Each query is asked once, or the cache would hold its very rows. The first ones fill the cache.
FILLING, TIMED = 0.5, 0.4


class _Pass(NamedTuple):
    seconds: float
    misses: float
    answers: list[tuple[np.ndarray, ...]]


def _one_by_one(index: engine.Index, queries: np.ndarray) -> _Pass:
    seconds, results = timed(lambda: [index.search(query) for query in queries])
    misses = float(np.mean([result.io.cache_misses for result in results]))
    return _Pass(seconds / len(queries), misses, [tuple(result) for result in results])


def _bounded(path: Path, cache: int, shares: list[np.ndarray]) -> tuple[list[_Pass], int]:
    """In a process of its own. Gives a pass for each share of the queries, and the growth of its memory."""
    engine.warmup()
    before = machine.process_figure("status", "VmRSS")
    with engine.open(path, cache=cache) as index:
        passes = [_one_by_one(index, queries) for queries in shares[:2]]
        evict(path)
        passes.append(_one_by_one(index, shares[2]))
    return passes, 1024 * (machine.process_figure("status", "VmHWM") - before)


def bounded_cache(run: Run) -> None:
    for name in run.chosen("sift", "phrases"):
        with run.case(name), run.temporary() as folder:
            work = run.data(name)
            cuts = np.cumsum([int(share * len(work.queries)) for share in (FILLING, TIMED)])
            shares = np.split(work.queries, cuts)
            with engine.build(folder / "index", work.rows) as index:
                cache, warm = index.info.bytes // 8, [_one_by_one(index, shares[1]) for _ in range(2)][1]
            passes, growth = in_new_process(partial(_bounded, index.path, cache, shares))
            work.check_nearest([answer for each in passes for answer in each.answers])
            is_judged = name == "phrases"
            for source, each in (("the system's cache", passes[1]), ("the device", passes[2])):
                ours = f"{duration(each.seconds)}, {each.misses:,.0f} misses"
                target = Target(5, 1.5, True) if is_judged and each is passes[1] else Target()
                case = f"{name}: time over warm, with misses from {source}"
                run.add(Row(case, ours, duration(warm.seconds), each.seconds / warm.seconds, target))
            case, target = f"{name}: growth of resident memory", Target(1.25, at_most=True)
            run.add(Row(case, amount(growth), f"cache {amount(cache)}", growth / cache, target))
