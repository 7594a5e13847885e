"""CRC32C, by the CPU's instruction where there is one."""

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from engine.kernels.compiler import I32, I64, Emitter, EntryPoint, Value, instruction, kernel
from engine.kernels.spans import Bytes, Ints, as_longs, part, prefetch

_POLYNOMIAL = 0x82F63B78
_WORDS_AHEAD = 256


def _byte_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [(value >> 1) ^ (_POLYNOMIAL if value & 1 else 0) for value in table]
    return table


@instruction(int)
def _absorb(emit: Emitter, state: int, word: int) -> Value:
    """The state after eight more bytes."""
    if emit.has("crc32"):
        return emit.call_named("llvm.x86.sse42.crc32.64.64", I64, state, word)
    if emit.has("crc"):
        return emit.zext(emit.call_named("llvm.aarch64.crc32cx", I32, emit.trunc(state, I32), word), I64)
    table = cgutils.global_constant(
        emit.builder, "crc32c", ir.Constant(ir.ArrayType(I64, 256), _byte_table())
    )
    mixed = emit.xor(state, word)
    for _ in range(8):
        entry = emit.load(emit.gep(table, [I64(0), emit.and_(mixed, I64(255))]))
        mixed = emit.xor(emit.lshr(mixed, I64(8)), entry)
    return mixed


@kernel
def crc32c(data: Bytes) -> int:
    """Of a whole number of 8-byte words."""
    words = as_longs(data)
    state = 0xFFFFFFFF
    for index in range(len(words)):
        prefetch(words, index + _WORDS_AHEAD)
        state = _absorb(state, words[index])
    return state ^ 0xFFFFFFFF


@EntryPoint
def _fill_checksums(data: Bytes, block_size: int, out: Ints) -> None:
    for block in range(len(out)):
        out[block] = crc32c(part(data, block * block_size, block_size))


def block_checksums(data: np.ndarray, block_size: int) -> np.ndarray:
    """One uint32 for each whole block of a contiguous array."""
    out = np.empty(data.nbytes // block_size, "<u4")
    _fill_checksums(data, block_size, out)
    return out
