"""CRC32C, by the CPU's instruction where there is one."""

import numpy as np
from llvmlite import ir

from engine.kernels.compiler import I32, I64, Emitter, EntryPoint, Value, inline, instruction, kernel
from engine.kernels.scalars import lesser
from engine.kernels.spans import Bytes, Ints, as_longs, prefetch, subspan

_POLYNOMIAL = 0x82F63B78
_WORDS_AHEAD = 64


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
    table = ir.GlobalVariable(emit.module, ir.ArrayType(I64, 256), emit.module.get_unique_name("crc32c"))
    table.linkage, table.global_constant, table.unnamed_addr = "internal", True, True
    table.initializer = table.value_type(_byte_table())
    mixed = emit.xor(state, word)
    for _ in range(8):
        entry = emit.load(emit.gep(table, [I64(0), emit.and_(mixed, I64(255))]))
        mixed = emit.xor(emit.lshr(mixed, I64(8)), entry)
    return mixed


@inline
def _crc32c_of_three(a: Bytes, b: Bytes, c: Bytes) -> tuple[int, int, int]:
    """Of equal, whole numbers of 8-byte words. Each step waits for the last, so three cost what one does."""
    words_a, words_b, words_c = as_longs(a), as_longs(b), as_longs(c)
    state_a = state_b = state_c = 0xFFFFFFFF
    for index in range(len(words_a)):
        if index & 7 == 0:
            prefetch(words_a, index + _WORDS_AHEAD)
            prefetch(words_b, index + _WORDS_AHEAD)
            prefetch(words_c, index + _WORDS_AHEAD)
        state_a, state_b = _absorb(state_a, words_a[index]), _absorb(state_b, words_b[index])
        state_c = _absorb(state_c, words_c[index])
    return state_a ^ 0xFFFFFFFF, state_b ^ 0xFFFFFFFF, state_c ^ 0xFFFFFFFF


@kernel
def three_checksums(data: Bytes, size: int, first: int, last: int) -> tuple[int, int, int]:
    """Of the blocks from `first`, with `last` standing in for any beyond it."""
    second, third = lesser(first + 1, last), lesser(first + 2, last)
    return _crc32c_of_three(
        subspan(data, first * size, size),
        subspan(data, second * size, size),
        subspan(data, third * size, size),
    )


@EntryPoint
def _fill_checksums(data: Bytes, block_size: int, out: Ints) -> None:
    for first in range(0, len(out), 3):
        checksums = three_checksums(data, block_size, first, len(out) - 1)
        for number in range(lesser(3, len(out) - first)):
            out[first + number] = checksums[number]


def block_checksums(data: np.ndarray, block_size: int) -> np.ndarray:
    """One uint32 for each whole block of a contiguous array."""
    out = np.empty(data.nbytes // block_size, "<u4")
    _fill_checksums(data, block_size, out)
    return out
