"""One query on files that are not in the OS's cache."""

import shutil
from pathlib import Path

import numpy as np

import engine
from tools.benchmark import machine
from tools.benchmark.disk_peers import DiskPeer, Search, disk_peers, evict
from tools.benchmark.race import timed
from tools.benchmark.results import NO_SLOWER, Row, Target, amount, duration
from tools.benchmark.run import Run
from tools.benchmark.workload import Workload, require

Cost = tuple[float, float]
"""Seconds, and bytes read from the device."""

ROUNDS, OUR_QUERIES_A_ROUND = 3, 5
DEVICE_BYTES = {"sift": Target(6, 3, True), "glosses": Target(9, 5, True)}


def our_cold_cost(path: Path, query: np.ndarray) -> tuple[Cost, engine.SearchResult]:
    """Through a new handle, which has checked no page yet. No other handle may have the index open."""
    with engine.open(path) as index:
        index.evict()
        index.io.reset()
        seconds, result = timed(lambda: index.search(query))
        return (seconds, index.io.device_bytes or 0), result


def _peer_cost(peer: DiskPeer, query: np.ndarray) -> Cost:
    search = peer.open(peer.path)
    evict(peer.path)
    before = machine.process_figure("io", "read_bytes")
    seconds = timed(lambda: search(query))[0]
    return seconds, machine.process_figure("io", "read_bytes") - before


def _open_sequential(path: Path) -> Search:
    buffer = bytearray(4 << 20)

    def read_through(_: np.ndarray) -> None:
        with path.open("rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass

    return read_through


def _compare(run: Run, name: str, work: Workload, folder: Path) -> None:
    path = Path(shutil.copytree(run.index(work).path, folder / "index"))
    evict(path)
    work.rows.tofile(folder / "rows")
    sequential = DiskPeer("a sequential read", folder / "rows", _open_sequential)
    rivals: dict[DiskPeer, list[Cost]] = {peer: [] for peer in (sequential, *disk_peers(work))}
    trials = []
    for queries in work.queries[: ROUNDS * OUR_QUERIES_A_ROUND].reshape(ROUNDS, OUR_QUERIES_A_ROUND, -1):
        trials += [our_cold_cost(path, query) for query in queries]
        for peer, costs in rivals.items():
            costs.append(_peer_cost(peer, queries[0]))
    work.check_nearest([result for _, result in trials])
    seconds, read = map(float, np.median([cost for cost, _ in trials], axis=0))
    require(read > 0, "nothing was read from the device, so the index was not evicted")
    share, raw = 100 * read / work.rows.nbytes, f"rows {amount(work.rows.nbytes)}"
    run.add(Row(f"{name}: device bytes", amount(read), raw, share, DEVICE_BYTES[name], "%"))
    for peer, costs in rivals.items():
        their_seconds, their_read = map(float, np.median(costs, axis=0))
        beside = f"{duration(their_seconds)}, {amount(their_read)}"
        target = Target(4, 10) if peer is sequential else NO_SLOWER
        run.add(
            Row(f"{name}: against {peer.name}", duration(seconds), beside, their_seconds / seconds, target)
        )


def cold_queries(run: Run) -> None:
    for name in run.chosen(*DEVICE_BYTES):
        with run.case(name):
            work = run.data(name)
            run.index(work)  # made outside the temporary folder, for other sections to share
            with run.temporary() as folder:
                _compare(run, name, work, folder)
