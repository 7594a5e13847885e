"""How a build spends its `memory`. Nothing here depends on `threads`, so neither does the file."""

from dataclasses import dataclass

from engine.kernels.lanes import LANES, padded
from engine.segment.spool import ID_BYTES
from engine.sketch.model import NO_SKETCH, Shape, plane_stride
from engine.trees.nodes import NodeShape

LEAST_MEMORY = 32_000_000
"""Below this, buffers shrink no further: smaller ones would cost much time and save little."""

# Fractions of the budget. The spool lies beside the fit of the model, and later beside the work.
_SPOOLED = 0.45
_SAMPLE = 0.1  # The fit holds five times its sample.
_WORKING, _WORKING_IF_SPILLED = 0.4, 0.75
_PAIRS = 0.05
_BUFFER, _BUFFER_IF_SPILLED = 1 / 60, 1 / 8
_SPARE = 1 / 16  # Overheads beyond this are paid for out of all the others.

_FIXED_BYTES = 10 << 20  # The source's chunk, the regions' buffers, and what the allocator keeps.
# A rotation has at least 32 float32 weights for each dimension, and is copied once.
_MODEL_BYTES_PER_DIMENSION = 256
# More rows fit no better. The cap on bytes keeps each step of the fit under a second, for Ctrl-C.
_SAMPLE_ROWS, _MOST_SAMPLE_BYTES = 8192, 200 << 20
LEAST_SAMPLE_ROWS = 64
_CHUNK_BYTES = 4 << 20  # It stays in the CPU's cache.
_LEAST_CHUNK_ROWS = 4  # Fewer cannot be dealt.
_COPIES_OF_A_CHUNK = 8  # With its points, its order and its piles.
_SHARES_AT_ONCE = 3  # One is written while two are grown.
_LEAST_SHARE_RUNS = 4  # A share's last run is short, yet takes a whole sketch.
_MOST_SHARE_BYTES = 512 << 20  # One node over more rows would take longer than Ctrl-C may wait.


@dataclass(frozen=True)
class Budget:
    """Sizes in bytes, unless they are named rows. `shape` is the plain one, before any fit."""

    memory: int
    shape: Shape

    @property
    def ample(self) -> int:
        """What buffers are sized by."""
        return max(self.memory, LEAST_MEMORY)

    @property
    def _free(self) -> float:
        overhead = _FIXED_BYTES + _MODEL_BYTES_PER_DIMENSION * self.shape.dimensions
        return max(self.memory - max(overhead - _SPARE * self.ample, 0), min(self.memory, LEAST_MEMORY / 4))

    @property
    def spooled(self) -> int:
        return int(_SPOOLED * self._free)

    @property
    def pairs(self) -> int:
        return int(_PAIRS * self._free)

    @property
    def sorting(self) -> int:
        return int(_WORKING * self._free)

    @property
    def buffer(self) -> int:
        return min(int(_BUFFER * self.ample), _CHUNK_BYTES)

    def _working(self, has_spilled: bool) -> float:
        return self._free * (_WORKING_IF_SPILLED if has_spilled else _WORKING)

    def reading_rows(self) -> int:
        """They may be widened to float64."""
        widened = int(_SPARE * self.ample) // (8 * self.shape.columns)
        return max(1, min(_CHUNK_BYTES // (ID_BYTES + self.shape.row_bytes), widened))

    def sample_rows(self) -> int:
        def rows_in(memory: float) -> int:
            return int(min(_SAMPLE * memory, _MOST_SAMPLE_BYTES)) // (
                8 * max(self.shape.dimensions, self.shape.columns)
            )

        return min(max(rows_in(self._free), min(rows_in(self.ample), LEAST_SAMPLE_ROWS), 2), _SAMPLE_ROWS)

    def share_rows(self, shape: Shape, nodes: NodeShape, has_spilled: bool) -> int:
        """The most rows that are grown into one subtree."""
        working, cost = self._working(has_spilled), _bytes_per_row_grown(shape, nodes)
        alone = int(max(working, _WORKING * LEAST_MEMORY / _SHARES_AT_ONCE) / cost)
        usual = int(min(working / _SHARES_AT_ONCE, _MOST_SHARE_BYTES) / cost)
        return max(usual, min(_LEAST_SHARE_RUNS * shape.run_rows, alone), _LEAST_CHUNK_ROWS)

    def shares_at_once(self, shape: Shape, nodes: NodeShape, has_spilled: bool, rows: int) -> int:
        """How many of so many rows can be grown, beside one that is being written."""
        return max(1, int(self._working(has_spilled) / _bytes_per_row_grown(shape, nodes) / rows) - 1)

    def chunks(self, has_spilled: bool, may_be_long: bool) -> tuple[int, int]:
        """The rows that are dealt at once, and how many such chunks may be under way."""
        size = self.buffer
        if has_spilled:
            size = min(int(_BUFFER_IF_SPILLED * Budget(self.ample, self.shape)._free), _CHUNK_BYTES)
        if may_be_long:  # a chunk may go to a hundred files, and short writes are slow
            size *= min(max(self.memory >> 28, 1), 4)
        row = max(ID_BYTES + self.shape.row_bytes, 4 * max(self.shape.dimensions, LANES))
        rows = max(size // row, min(2 * size // row, LANES), _LEAST_CHUNK_ROWS)
        return rows, max(2, int(self._working(has_spilled) / size / _COPIES_OF_A_CHUNK))


def _bytes_per_row_grown(shape: Shape, nodes: NodeShape) -> float:
    """Its record and points, copies of its sketches, a quarter of a node a run, and its order and pair."""
    sketches = 0 if shape.sketch == NO_SKETCH else 3 * shape.run_bytes / shape.run_rows
    node_bytes = 4 * nodes.words / shape.run_rows / 4
    return (
        ID_BYTES
        + shape.row_bytes
        + 4 * (padded(shape.tree_axes) + plane_stride(shape))
        + sketches
        + node_bytes
        + 40
    )
