"""The header of a segment in format 1, as one of format 2.

Its regions follow each other with no directory. Its principal sketches are not read: such a segment has no
planes, so queries take the rows that its nodes cannot rule out straight from the leaves.
"""

import struct

from engine.kernels.lanes import padded
from engine.pager.geometry import blocks_for
from engine.sketch.model import PRINCIPAL, Shape, model_bytes, rotated_room

_HEADER = (
    "magic version block_size rows positions runs tree nodes root height least_id greatest_id table_checksum"
)
_SHAPE = (
    "metric stored_type columns row_bytes dimensions norm sketch run_rows run_bytes tree_axes rotated_axes "
    "coarse_axes tile_bytes is_mixed fine_axes fine_bytes "
    "scale greatest_norm relative_slack position_slack absolute_slack grid_error"
)


def read_format_1(sector: bytes) -> tuple[dict[str, int], Shape, dict[str, int]]:
    """The header's own fields, its shape, and the bytes of the regions that those do not imply."""
    old = dict(zip(f"{_HEADER} {_SHAPE}".split(), struct.unpack_from("<29q6d", sector), strict=True))
    shape = Shape(**{name: old[name] for name in _SHAPE.split() if name in Shape.field_types})
    sizes = {}
    if shape.sketch == PRINCIPAL:
        block_size, coarse, fine = old["block_size"], old["tile_bytes"], old["fine_bytes"]
        shape.retired_bytes = 8 * padded(coarse) + 12 * fine
        sizes["model"] = model_bytes(shape) + 4 * old["is_mixed"] * rotated_room(coarse) * padded(coarse)
        fine_pages = blocks_for(old["positions"], block_size // fine) if fine else 0
        sizes["sketches"] = (blocks_for(old["runs"] * shape.run_bytes, block_size) + fine_pages) * block_size
        shape.rotated_axes, shape.tile_bytes = min(shape.rotated_axes, shape.tree_axes), 0
    return {name: old[name] for name in _HEADER.split()}, shape, sizes
