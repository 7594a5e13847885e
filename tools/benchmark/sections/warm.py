"""Exact 10-NN from a warm index: speed, pages, size, threads, and how near the machine's limits it is."""

from functools import partial

import numpy as np
from llvmlite.binding import get_host_cpu_features

import engine
from engine.index import Index
from engine.sketch.planes import plane_widths
from tools.benchmark import machine, peers
from tools.benchmark.race import Contender, race
from tools.benchmark.results import NO_SLOWER, NO_TARGET, Row, Target, amount, duration, figure
from tools.benchmark.run import BATCHES, REAL_DATA, Run, in_new_process, on_threads, searcher
from tools.benchmark.workload import require

SPEED = {
    "elnino": {"batch": Target(4, 8), "single": Target(2, 4)},
    "cities": {"batch": Target(1.2, 2.5), "single": Target(1, 2)},
    "fmnist": {"batch": Target(3, 6), "single": Target(6, 12)},
    "sift": {"batch": Target(8, 14), "single": Target(10, 20)},
    "glosses": {"batch": Target(5, 8), "single": Target(10, 16)},
    "phrases": {"batch": Target(7, 12), "single": Target(9, 16)},
    "mpnet": {"batch": Target(5, 8), "single": Target(10, 16)},
    "gpt2": {"batch": Target(3, 5), "single": Target(8, 12)},
    "noise": {"batch": Target(1, 2), "single": Target(1.5, 3)},
}
RETRIEVAL = {"elnino": Target(3, 1, True), "sift": Target(1, 0.2, True), "glosses": Target(1, 0.2, True)}
TIGHT_RADIUS = 0.3
BYTE_DATA = ("fmnist", "sift")
WIDE_DATA = ("fmnist", "sift", "glosses", "phrases", "mpnet", "gpt2", "noise")


def least_speed(dimensions: int, call: str) -> Target:
    """For data with no target of its own."""
    if dimensions <= 3 and call == "single":
        return Target(0.6)
    return Target(1.5) if dimensions >= 16 else NO_SLOWER


def nearest(run: Run) -> None:
    for name in run.chosen(*SPEED):
        with run.case(name):
            stored = {name: run.data(name)}
            if name in BYTE_DATA:
                stored[f"{name}, uint8"] = run.data(name, "uint8")
            for threads in run.threads:
                ours = [
                    searcher(run.index(work), work, threads, name=label) for label, work in stored.items()
                ]
                theirs = peers.nearest(run, stored[name], threads)
                for call, batch in BATCHES.items():
                    outcome = race(ours, theirs, stored[name].queries, threads, batch)
                    for label in stored:
                        row = outcome.row(f"{label}, {call}, {on_threads(threads)}", SPEED[name][call], label)
                        row.details |= {"data": label, "call": call, "threads": threads}
                        run.add(row)


def retrieval(run: Run) -> None:
    for name in run.chosen(*SPEED):
        with run.case(name):
            work = run.data(name)
            index = run.index(work)
            singles = [index.search(query) for query in work.queries[:200]]
            for call, results in (("batch", [index.search(work.queries)]), ("single", singles)):
                work.check_nearest(results)
                percentage, pages = (
                    float(sum(getattr(each.io, column).mean() for each in results)) / len(results)
                    for column in ("retrieval_percentage", "pages")
                )
                read = pages * index.info.block_size
                ours = f"{figure(pages)} pages, {amount(read)}"
                beside = f"{read / work.rows.nbytes:.2%} of the rows' {amount(work.rows.nbytes)}"
                run.add(Row(f"{name}, {call}", ours, beside, percentage, RETRIEVAL.get(name, NO_TARGET), "%"))


def size(run: Run) -> None:
    for name in run.chosen(*SPEED):
        with run.case(name):
            work = run.data(name)
            stored = sum(file.stat().st_size for file in run.index(work).path.rglob("*"))
            target = Target(1.3, 1.15, True) if name in WIDE_DATA else NO_TARGET
            run.add(
                Row(
                    name,
                    amount(stored),
                    f"rows {amount(work.rows.nbytes)}",
                    stored / work.rows.nbytes,
                    target,
                )
            )


def threads_over_one(run: Run) -> None:
    for name in run.chosen(*SPEED):
        with run.case(name):
            work = run.data(name)
            one, two = (searcher(run.index(work), work, count, name=on_threads(count)) for count in (1, 2))
            run.add(race([two], [one], work.queries, 2).row(name, Target(1.7, 1.95)))


def a_million_embeddings(run: Run) -> None:
    """A radius that the first plane settles, and one query on two threads."""
    for name in run.chosen("phrases"):
        work = run.data(name)
        index, check = run.index(work), partial(work.check_within, radius=TIGHT_RADIUS)
        with run.case(case := f"{name}, radius {TIGHT_RADIUS}"):
            ours = Contender("nearpage", partial(index.search_radius, radius=TIGHT_RADIUS, threads=1), check)
            run.add(
                race([ours], peers.within(run, work, 1, TIGHT_RADIUS), work.queries, 1).row(
                    case, Target(50, 100)
                )
            )
            read = float(
                np.mean([index.search_radius(query, TIGHT_RADIUS).io.bytes for query in work.queries[:50]])
            )
            beside = f"rows {amount(work.rows.nbytes)}"
            run.add(
                Row(
                    f"{case}: bytes",
                    amount(read),
                    beside,
                    100 * read / work.rows.nbytes,
                    Target(2, 1, True),
                    "%",
                )
            )
        with run.case(case := f"{name}, one query on two threads over one"):
            one, two = (searcher(index, work, count, name=on_threads(count)) for count in (1, 2))
            run.add(race([two], [one], work.queries, 2, 1).row(case, Target(1.4, 1.8)))


def _sweep_rows(run: Run, name: str, index: Index, threads: int, bandwidth: float) -> None:
    work, shape = run.data(name), index.snapshot.stored[0].segment.header.shape
    ours = searcher(index, work, threads)
    seconds = {
        call: race([ours], [], work.queries, threads, batch).ours[ours.name]
        for call, batch in BATCHES.items()
    }
    # A query's pages hold planes that it did not multiply, so both rates are a little high.
    sketch_bytes = float(np.mean([index.search(query).io.sketch_pages[0] for query in work.queries[:40]]))
    sketch_bytes *= index.info.block_size
    if threads == 1:
        rate = sketch_bytes / seconds["single"]
        achieved = f"{amount(sketch_bytes)} of planes in {duration(seconds['single'])}: {amount(rate)}/s"
        run.add(
            Row(
                f"{name}, single", achieved, f"memory {amount(bandwidth)}/s", 100 * rate / bandwidth, unit="%"
            )
        )
    if limit := run.once(("byte products", threads), partial(machine.byte_product_rate, threads)):
        products = (
            sketch_bytes
            * shape.plane_axes
            * shape.run_rows
            / shape.run_bytes
            * max(shape.planes / len(plane_widths(shape)), 1)
        )
        rate = products / seconds["batch"]
        achieved = f"{figure(products)} products: {figure(rate / 1e9)} G/s"
        beside = f"byte multiply-adds {figure(limit / 1e9)} G/s"
        run.add(Row(f"{name}, batch, {on_threads(threads)}", achieved, beside, 100 * rate / limit, unit="%"))


def limits(run: Run) -> None:
    bandwidth = machine.read_bandwidth(run.size(1 << 30, quick=1 << 26), threads=1)
    for name in run.chosen(*WIDE_DATA):
        with run.case(name):
            for threads in run.threads:
                _sweep_rows(run, name, run.index(run.data(name)), threads, bandwidth)


def _held_to_avx2(run: Run, paths: dict[str, str]) -> list[Row]:
    kernels, threads = machine.kernels(), run.most_threads
    print(kernels, flush=True)
    require("SkylakeX" not in kernels and "AVX512" not in kernels, f"a peer is not held to AVX2: {kernels}")
    for name, path in paths.items():
        with run.case(name), engine.open(path) as index:
            work = run.data(name)
            ours, theirs = [searcher(index, work, threads)], peers.nearest(run, work, threads)
            for call, batch in BATCHES.items():
                target = least_speed(work.rows.shape[1], call)
                run.add(race(ours, theirs, work.queries, threads, batch).row(f"{name}, {call}", target))
    return run.results.fresh


def avx2_alone(run: Run) -> None:
    features = get_host_cpu_features()
    if not features.get("avx2") or not (names := run.chosen(*REAL_DATA, "noise")):
        return
    for feature in features:
        features[feature] &= not feature.startswith(("avx512", "avx10", "avxvnni", "avxifma", "amx", "evex"))
    paths = {name: str(run.index(run.data(name)).path) for name in names}
    rows = in_new_process(
        partial(_held_to_avx2, run.for_child(), paths),
        NUMBA_CPU_NAME="haswell",
        NUMBA_CPU_FEATURES=features.flatten(),
        OPENBLAS_CORETYPE="Haswell",
        FAISS_SIMD_LEVEL="AVX2",
        FAISS_OPT_LEVEL="AVX2",
    )
    for row in rows:
        run.results.keep(row)
