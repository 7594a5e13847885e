"""The innermost loop of a search in many dimensions: byte products of 64 rows with a few queries.

A *tile* is int32 words: 64 biases, then for each four code bytes, 64 words, one per row. A *probe*
is a query's side: a threshold, a shift, then its code words. Row r survives a probe when

    max(bias[r] >> shift, bias[r]) + Σ row bytes (unsigned) × probe bytes (signed) >= threshold

so a large positive bias always survives. For Hamming the sum is minus the bits that differ.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from engine.kernels.compiler import I8, I16, I32, I64, Emitter, Value, instruction
from engine.kernels.lanes import LANES, bits_of, broadcast, shuffle, vector
from engine.kernels.spans import Ints, address_of

TILE_ROWS = 64
THRESHOLD, SHIFT, PROBE_HEADER = 0, 1, 2

_GROUPS = TILE_ROWS // LANES
_WORDS = vector(I32)

Step = Callable[[Emitter, Value, Value, Value], Value]


class FourMasks(tuple[int, int, int, int]):
    numba_type = types.UniTuple(types.int64, 4)


def _has_byte_dot(emit: Emitter) -> bool:
    return emit.has("avx512vnni") or emit.has("avxvnni")


def _by_halves(emit: Emitter, operation: Callable[..., Value], *operands: Value) -> Value:
    halves = [operation(*(shuffle(emit, each, range(at, at + 8)) for each in operands)) for at in (0, 8)]
    return shuffle(emit, halves[0], range(LANES), halves[1])


def _dot_avx_vnni(emit: Emitter, sums: Value, rows: Value, probe: Value) -> Value:
    count = sums.type.count
    operands = (emit.bitcast(each, vector(I8, 4 * count)) for each in (rows, probe))
    return emit.call_named(f"llvm.x86.avx512.vpdpbusd.{32 * count}", sums.type, sums, *operands)


def _dot_avx2(emit: Emitter, sums: Value, rows: Value, probe: Value) -> Value:
    count = sums.type.count
    names = (
        ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
        if count == 8
        else ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512")
    )
    operands = (emit.bitcast(each, vector(I8, 4 * count)) for each in (rows, probe))
    pairs = emit.call_named(f"llvm.x86.{names[0]}", vector(I16, 2 * count), *operands)
    return emit.add(
        sums, emit.call_named(f"llvm.x86.{names[1]}", sums.type, pairs, broadcast(emit, I16(1), 2 * count))
    )


def _dot_portable(emit: Emitter, sums: Value, rows: Value, probe: Value) -> Value:
    shorts, eight = vector(I16, 2 * LANES), broadcast(emit, I16(8), 2 * LANES)
    rows, probe = emit.bitcast(rows, shorts), emit.bitcast(probe, shorts)
    for row_half, probe_half in ((emit.shl(rows, eight), emit.shl(probe, eight)), (rows, probe)):
        factors = (emit.lshr(row_half, eight), emit.ashr(probe_half, eight))
        products = emit.mul(*(emit.sext(each, vector(I32, 2 * LANES)) for each in factors))
        even, odd = (shuffle(emit, products, range(first, 2 * LANES, 2)) for first in (0, 1))
        sums = emit.add(sums, emit.add(even, odd))
    return sums


def _dot(emit: Emitter, sums: Value, rows: Value, probe: Value) -> Value:
    if not emit.has("avx2"):
        return _dot_portable(emit, sums, rows, probe)
    step = _dot_avx_vnni if _has_byte_dot(emit) else _dot_avx2
    if emit.has("avx512vnni" if _has_byte_dot(emit) else "avx512bw"):
        return step(emit, sums, rows, probe)
    return _by_halves(emit, lambda *halves: step(emit, *halves), sums, rows, probe)


def _differing_bits(emit: Emitter, sums: Value, rows: Value, probe: Value) -> Value:
    return emit.sub(sums, emit.call_named("llvm.ctpop.v16i32", _WORDS, emit.xor(rows, probe)))


@instruction(int)
def greatest_probe_code(emit: Emitter) -> Value:
    """AVX2 adds two products in 16 bits, which 255 × 64 × 2 just fits."""
    return I64(63 if emit.has("avx2") and not _has_byte_dot(emit) else 127)


def _survivors(emit: Emitter, step: Step, tile: Value, probes: Value, starts: list[Value]) -> list[Value]:
    """A 64-bit mask per probe. As many groups go at once as the CPU has registers for their sums."""
    words = emit.sub(emit.udiv(emit.extract_value(tile, 1), I64(TILE_ROWS)), I64(1))
    together = _GROUPS if emit.has("avx512f") else _GROUPS // len(starts)

    def read(span: Value, index: Value, kind: Any, count: int) -> Value:
        return emit.load(address_of(emit, Ints.numba_type, span, index, I64(count), kind), align=1)

    def rows_of(line: Value, group: int) -> Value:
        return read(tile, emit.add(emit.mul(line, I64(TILE_ROWS)), I64(group * LANES)), _WORDS, LANES)

    def probe_word(start: Value, index: Value) -> Value:
        return broadcast(emit, read(probes, emit.add(start, index), I32, 1))

    masks = [I64(0)] * len(starts)
    for first in range(0, _GROUPS, together):
        groups = range(first, first + together)
        sums = {}
        for group in groups:
            bias = rows_of(I64(0), group)
            for probe, start in enumerate(starts):
                shifted = emit.ashr(bias, probe_word(start, I64(SHIFT)))
                initial = emit.select(emit.icmp_signed(">", bias, shifted), bias, shifted)
                sums[group, probe] = cgutils.alloca_once_value(emit.builder, initial)
        with cgutils.for_range(emit.builder, words) as loop:
            rows = {group: rows_of(emit.add(loop.index, I64(1)), group) for group in groups}
            codes = [probe_word(start, emit.add(loop.index, I64(PROBE_HEADER))) for start in starts]
            for (group, probe), cell in sums.items():
                emit.store(step(emit, emit.load(cell), rows[group], codes[probe]), cell)
        for probe, start in enumerate(starts):
            flags = [
                emit.icmp_signed(">=", emit.load(sums[g, probe]), probe_word(start, I64(THRESHOLD)))
                for g in groups
            ]
            if together == 1:
                masks[probe] = emit.or_(masks[probe], emit.shl(bits_of(emit, flags[0]), I64(first * LANES)))
            else:
                low, high = (shuffle(emit, flags[at], range(2 * LANES), flags[at + 1]) for at in (0, 2))
                masks[probe] = emit.bitcast(shuffle(emit, low, range(TILE_ROWS), high), I64)
    return masks


def _either_survivors(
    emit: Emitter, hamming: Value, tile: Value, probes: Value, starts: list[Value]
) -> Value:
    masks = cgutils.alloca_once(emit.builder, ir.ArrayType(I64, len(starts)))
    with emit.if_else(hamming, likely=False) as branches:
        for branch, step in zip(branches, (_differing_bits, _dot), strict=True):
            with branch:
                emit.store(
                    cgutils.pack_array(emit.builder, _survivors(emit, step, tile, probes, starts)), masks
                )
    return emit.load(masks)


@instruction(int)
def survivors_of_one(emit: Emitter, hamming: bool, tile: Ints, probes: Ints, start: int) -> Value:
    """A bit for each row that survives the probe at `start`."""
    return emit.extract_value(_either_survivors(emit, hamming, tile, probes, [start]), 0)


@instruction(FourMasks)
def survivors_of_four(
    emit: Emitter, hamming: bool, tile: Ints, probes: Ints, a: int, b: int, c: int, d: int
) -> Value:
    """The same for four probes, which share each load of the tile."""
    return _either_survivors(emit, hamming, tile, probes, [a, b, c, d])
