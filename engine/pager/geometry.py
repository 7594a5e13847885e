"""Block sizes, and pageSize = M // S."""

from engine.errors import InvalidInputError

SECTOR = 512
MAX_BLOCK_SIZE = 1 << 26
_LEAST_DEFAULT = 4096


def page_size(block_size: int, row_bytes: int) -> int:
    """The most rows that a leaf holds."""
    return block_size // row_bytes


def blocks_for(size: int, block_size: int) -> int:
    return -(-size // block_size)


def choose_block_size(requested: int | None, row_bytes: int) -> int:
    """The size asked for, checked; or the smallest power of two that wastes under an eighth of a leaf."""
    if requested is None:
        size = _LEAST_DEFAULT
        while size % row_bytes * 8 >= size:
            size *= 2
        return size
    if requested % SECTOR or not SECTOR <= requested <= MAX_BLOCK_SIZE:
        raise InvalidInputError(
            f"block_size must be a multiple of {SECTOR} from {SECTOR} to {MAX_BLOCK_SIZE}, not {requested}"
        )
    if requested < row_bytes:
        raise InvalidInputError(
            f"block_size {requested} is smaller than one row of {row_bytes} bytes: "
            f"use at least {blocks_for(row_bytes, SECTOR) * SECTOR}, or leave it unset"
        )
    return requested
