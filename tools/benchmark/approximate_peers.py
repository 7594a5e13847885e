"""The approximate peers. Each is built once and kept on disk, with the time that it took."""

import json
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from tools.benchmark.peers import faiss_index, optional
from tools.benchmark.race import timed
from tools.benchmark.workload import Workload
from tools.datasets import appearing

GRAPH_OF_CODES = "SymphonyQG"
_LEAST_SETTING, _GREATEST_SETTING = 1, 8192


class Kind(NamedTuple):
    """`search` takes an index, queries and a setting, and gives ten ids for each, on one thread."""

    name: str
    setting: str
    version: str
    build: Callable[[np.ndarray, int], Any]
    save: Callable[[Any, str], None]
    load: Callable[[str], Any]
    search: Callable[[Any, np.ndarray, int], np.ndarray]


def _search_hnsw(index: Any, queries: np.ndarray, setting: int) -> np.ndarray:
    index.hnsw.efSearch = setting
    return np.asarray(index.search(queries, 10)[1])


def _filled(index: Any, rows: np.ndarray, threads: int) -> Any:
    index.add(rows, num_threads=threads)
    return index


def _kinds() -> Iterator[Kind]:
    if faiss := optional("faiss"):
        building = lambda rows, _: faiss_index(rows, "HNSW32")  # noqa: E731
        yield Kind(
            "HNSW32",
            "efSearch",
            faiss.__version__,
            building,
            faiss.write_index,
            faiss.read_index,
            _search_hnsw,
        )
    if not (rabitq := optional("rabitqlib")):
        return

    def inverted(bits: int, rows: np.ndarray, threads: int) -> Any:
        cells = min(round(4 * math.sqrt(len(rows))), len(rows) // 40)
        return _filled(rabitq.IvfIndex(rows.shape[1], cells, nbits=bits, seed=0), rows, threads)

    def graph(rows: np.ndarray, threads: int) -> Any:
        return _filled(rabitq.SymqgIndex(rows.shape[1], seed=0), rows, threads)

    def kind(
        name: str, setting: str, build: Callable[[np.ndarray, int], Any], load: Callable[[str], Any]
    ) -> Kind:
        def search(index: Any, queries: np.ndarray, setting: int) -> np.ndarray:
            return np.asarray(index.search(queries, 10, setting)[0])

        return Kind(
            name, setting, rabitq.__version__, build, lambda index, file: index.save(file), load, search
        )

    # Its default codes cannot reach every recall, so it also runs with the rows themselves to rank by.
    yield kind("IVF-RaBitQ", "nprobe", partial(inverted, 7), rabitq.IvfIndex.load)
    yield kind("IVF-RaBitQ with rows", "nprobe", partial(inverted, 32), rabitq.IvfIndex.load)
    yield kind(GRAPH_OF_CODES, "ef_search", graph, rabitq.SymqgIndex.load)


class ApproximatePeer:
    def __init__(self, kind: Kind, work: Workload, threads: int) -> None:
        self.kind, self.name = kind, kind.name
        self.path: Path = work.cache / "peers" / f"{work.key}-{kind.name}-{kind.version}-{threads}.index"
        note = self.path.with_suffix(".json")
        if not note.exists():
            with threadpool_limits(threads), appearing(self.path) as unfinished:
                seconds, index = timed(partial(kind.build, work.rows, threads))
                kind.save(index, str(unfinished))
            del index
            note.write_text(json.dumps({"seconds": seconds}))
        self.build_seconds: float = json.loads(note.read_text())["seconds"]

    def open(self) -> Callable[..., np.ndarray]:
        return partial(self.kind.search, self.kind.load(str(self.path)))


def approximate_peers(work: Workload, threads: int) -> list[ApproximatePeer]:
    return [ApproximatePeer(kind, work, threads) for kind in _kinds()]


def least_setting(recall_at: Callable[[int], float], recall: float) -> int | None:
    """Within 3%. None if the recall is out of reach."""
    low, high = 0, _LEAST_SETTING
    while recall_at(high) < recall:
        # Codes that are too coarse level off below the recall.
        if high >= _GREATEST_SETTING or (high >= 256 and recall_at(high) <= recall_at(high // 4)):
            return None
        low, high = high, 2 * high
    while high - low > max(1, 0.03 * high):
        middle = (low + high) // 2
        low, high = (low, middle) if recall_at(middle) >= recall else (middle, high)
    return high
