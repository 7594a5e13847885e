"""Counting bits: in widened rows, and in tiles of 64 rows against a few queries.

A *tile* is int32 words: 64 counts of ones, then for each four bytes, 64 words, one per row. A *probe* is
a query's side: a float32 offset, a float32 slope, then its words. Row r survives a probe when

    the bits that differ <= offset + slope × count[r]
"""

from numba import types

from engine.kernels.compiler import F32, F64, I32, I64, Emitter, Value, instruction, kernel, same_type
from engine.kernels.lanes import LANES, WideLanes, bits_of, broadcast, load_wide, splat_wide, total, vector
from engine.kernels.spans import Doubles, Ints, address_of, prefetch_at

TILE_ROWS = 64
OFFSET, SLOPE, FIRST_WORD = range(3)
WORDS_AHEAD = 1536
"""How far to prefetch. The CPU's own prefetcher stops at the end of each page of memory."""

_GROUPS, _WORDS = TILE_ROWS // LANES, vector(I32)


class FourMasks(tuple[int, int, int, int]):
    numba_type = types.UniTuple(types.int64, 4)


def _differing(emit: Emitter, a: Value, b: Value) -> Value:
    return emit.call_named("llvm.ctpop.v16i32", _WORDS, emit.xor(a, b))


@same_type
def _differing_in_bytes(emit: Emitter, a: WideLanes, b: WideLanes) -> Value:
    return emit.sitofp(_differing(emit, emit.fptosi(a, _WORDS), emit.fptosi(b, _WORDS)), vector(F64))


@kernel
def ones_that_differ(a: Doubles, b: Doubles) -> float:
    counts = splat_wide(0.0)
    for j in range(0, len(a), LANES):
        counts = counts + _differing_in_bytes(load_wide(a, j), load_wide(b, j))
    return total(counts)


@kernel
def ones_in(row: Doubles) -> float:
    counts = splat_wide(0.0)
    for j in range(0, len(row), LANES):
        counts = counts + _differing_in_bytes(load_wide(row, j), splat_wide(0.0))
    return total(counts)


def _survivors(emit: Emitter, tile: Value, probes: Value, starts: list[Value]) -> list[Value]:
    """A 64-bit mask per probe. As many groups go at once as the CPU has registers for their sums."""
    lines = emit.udiv(emit.extract_value(tile, 1), I64(TILE_ROWS))
    together = _GROUPS if emit.has("avx512f") else _GROUPS // len(starts)

    def place(line: Value, group: int) -> Value:
        return emit.add(emit.mul(line, I64(TILE_ROWS)), I64(group * LANES))

    def rows_of(line: Value, group: int) -> Value:
        return emit.load(
            address_of(emit, Ints.numba_type, tile, place(line, group), I64(LANES), _WORDS), align=1
        )

    def word_of(start: Value, index: Value, kind: Value) -> Value:
        address = address_of(emit, Ints.numba_type, probes, emit.add(start, index), I64(1), kind)
        return broadcast(emit, emit.load(address))

    masks = [I64(0)] * len(starts)
    for first in range(0, _GROUPS, together):
        groups = range(first, first + together)
        sums = {
            (group, probe): emit.variable(_WORDS(None)) for group in groups for probe in range(len(starts))
        }
        with emit.loop(I64(1), lines) as line:
            rows = {group: rows_of(line, group) for group in groups}
            words = [word_of(start, emit.add(line, I64(FIRST_WORD - 1)), I32) for start in starts]
            for group in groups if len(starts) == 1 else ():  # a lone query waits for memory
                prefetch_at(emit, Ints.numba_type, tile, emit.add(place(line, group), I64(WORDS_AHEAD)))
            for (group, probe), cell in sums.items():
                emit.store(emit.add(emit.load(cell), _differing(emit, rows[group], words[probe])), cell)
        for (group, probe), cell in sums.items():
            offset, slope = (word_of(starts[probe], I64(index), F32) for index in (OFFSET, SLOPE))
            most = emit.fadd(offset, emit.fmul(slope, emit.sitofp(rows_of(I64(0), group), vector(F32))))
            bits = bits_of(emit, emit.fcmp_ordered("<=", emit.sitofp(emit.load(cell), vector(F32)), most))
            masks[probe] = emit.or_(masks[probe], emit.shl(bits, I64(group * LANES)))
    return masks


@instruction(int)
def bit_survivors_of_one(emit: Emitter, tile: Ints, probes: Ints, start: int) -> Value:
    """A bit for each row that survives the probe at `start`."""
    return _survivors(emit, tile, probes, [start])[0]


@instruction(FourMasks)
def bit_survivors_of_four(emit: Emitter, tile: Ints, probes: Ints, a: int, b: int, c: int, d: int) -> Value:
    """The same for four probes, which share each load of the tile."""
    return emit.context.make_tuple(
        emit.builder, FourMasks.numba_type, _survivors(emit, tile, probes, [a, b, c, d])
    )
