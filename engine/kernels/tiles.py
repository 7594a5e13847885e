"""The innermost loop of a search in many dimensions: byte products of 64 rows with a few queries.

A *tile* is int32 words: 64 biases, then for each four code bytes, 64 words, one per row. A *probe*
is a query's side: a threshold, a shift, then its code words. Row r survives a probe when

    max(bias[r] >> shift, bias[r]) + Σ row bytes (unsigned) × probe bytes (signed) >= threshold

so a large positive bias always survives. For Hamming the sum is minus the bits that differ.

AVX2 has no byte dot product, and widening each pair of products would take as long as making it.
So it sums a *stretch* of ten words in 16 bits, modulo 2¹⁶, from a *start* that follows the probe's
codes; the starts count as part of the sum. `engine/sketch/principal.py` chooses them so that a
stretch can wrap only upward, which lets a row survive needlessly but never drops one.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from engine.kernels.compiler import I8, I16, I32, I64, Emitter, Value, instruction
from engine.kernels.lanes import LANES, bits_of, broadcast, padded, shuffle, vector
from engine.kernels.spans import Ints, address_of, prefetch_at

TILE_ROWS = 64
THRESHOLD, SHIFT, PROBE_HEADER = 0, 1, 2
STRETCH_WORDS = 10
WORDS_AHEAD = 1536
"""How far to prefetch. The CPU's own prefetcher stops at the end of each page of memory."""

_GROUPS = TILE_ROWS // LANES
_WORDS, _SHORTS = vector(I32), vector(I16, 2 * LANES)

Step = Callable[[Emitter, Value, Value, Value], Value]


class FourMasks(tuple[int, int, int, int]):
    numba_type = types.UniTuple(types.int64, 4)


def probe_words(code_bytes: int) -> int:
    """Room for a probe, whose codes are written sixteen at a time."""
    return PROBE_HEADER + padded(code_bytes) // 4 + code_bytes // 4 // STRETCH_WORDS + 1


def _has_byte_dot(emit: Emitter) -> bool:
    return emit.has("avx512vnni") or emit.has("avxvnni")


def _sums_stretches(emit: Emitter) -> bool:
    return emit.has("avx2") and not _has_byte_dot(emit)


@instruction(bool)
def sums_stretches(emit: Emitter) -> Value:
    """Whether this CPU needs a probe's starts."""
    return ir.IntType(1)(_sums_stretches(emit))


def _x86(emit: Emitter, whole: str, half: str, is_whole: bool, result: Any, *operands: Value) -> Value:
    """One 512-bit instruction, or its 256-bit form on each half."""
    if is_whole:
        return emit.call_named(f"llvm.x86.{whole}", result, *operands)
    halves = []
    for number in (0, 1):
        sizes = [each.type.count // 2 for each in operands]
        parts = (
            shuffle(emit, a, range(number * n, (number + 1) * n))
            for a, n in zip(operands, sizes, strict=True)
        )
        halves.append(emit.call_named(f"llvm.x86.{half}", vector(result.element, result.count // 2), *parts))
    return shuffle(emit, halves[0], range(result.count), halves[1])


def _as_bytes(emit: Emitter, *words: Value) -> list[Value]:
    return [emit.bitcast(each, vector(I8, 4 * LANES)) for each in words]


def _dot_vnni(emit: Emitter, sums: Value, rows: Value, probe: Value) -> Value:
    names = "avx512.vpdpbusd.512", "avx512.vpdpbusd.256"
    # LLVM 20 takes the bytes as words, and later versions still accept that.
    return _x86(emit, *names, emit.has("avx512vnni"), _WORDS, sums, rows, probe)


def _dot_in_shorts(emit: Emitter, sums: Value, rows: Value, probe: Value) -> Value:
    names = "avx512.pmaddubs.w.512", "avx2.pmadd.ub.sw"
    return emit.add(sums, _x86(emit, *names, emit.has("avx512bw"), _SHORTS, *_as_bytes(emit, rows, probe)))


def _pairs_added(emit: Emitter, shorts: Value) -> Value:
    names, ones = ("avx512.pmaddw.d.512", "avx2.pmadd.wd"), broadcast(emit, I16(1), 2 * LANES)
    return _x86(emit, *names, emit.has("avx512bw"), _WORDS, shorts, ones)


def _dot_portable(emit: Emitter, sums: Value, rows: Value, probe: Value) -> Value:
    eight = broadcast(emit, I16(8), 2 * LANES)
    rows, probe = emit.bitcast(rows, _SHORTS), emit.bitcast(probe, _SHORTS)
    for row_half, probe_half in ((emit.shl(rows, eight), emit.shl(probe, eight)), (rows, probe)):
        factors = (emit.lshr(row_half, eight), emit.ashr(probe_half, eight))
        products = emit.mul(*(emit.sext(each, vector(I32, 2 * LANES)) for each in factors))
        even, odd = (shuffle(emit, products, range(first, 2 * LANES, 2)) for first in (0, 1))
        sums = emit.add(sums, emit.add(even, odd))
    return sums


def _differing_bits(emit: Emitter, sums: Value, rows: Value, probe: Value) -> Value:
    return emit.sub(sums, emit.call_named("llvm.ctpop.v16i32", _WORDS, emit.xor(rows, probe)))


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

    def add_products(cells: dict[tuple[int, int], Value], first_word: Value, end_word: Value) -> None:
        with emit.loop(first_word, end_word) as index:
            rows = {group: rows_of(emit.add(index, I64(1)), group) for group in groups}
            if len(starts) == 1:
                # A lone query waits for memory. Asking for it in one burst would stall the arithmetic.
                for group in groups:
                    ahead = emit.add(
                        emit.mul(index, I64(TILE_ROWS)), I64(WORDS_AHEAD + (_GROUPS + group) * LANES)
                    )
                    prefetch_at(emit, Ints.numba_type, tile, ahead)
            codes = [probe_word(start, emit.add(index, I64(PROBE_HEADER))) for start in starts]
            for (group, probe), cell in cells.items():
                emit.store(step(emit, emit.load(cell), rows[group], codes[probe]), cell)

    def add_stretches(cells: dict[tuple[int, int], Value]) -> None:
        stretches = emit.udiv(emit.add(words, I64(STRETCH_WORDS - 1)), I64(STRETCH_WORDS))
        with emit.loop(I64(0), stretches) as index:
            at = emit.add(emit.add(words, I64(PROBE_HEADER)), index)
            initial = [emit.bitcast(probe_word(start, at), _SHORTS) for start in starts]
            shorts = {key: emit.variable(initial[key[1]]) for key in cells}
            first_word = emit.mul(index, I64(STRETCH_WORDS))
            end_word = emit.call_named("llvm.smin.i64", I64, emit.add(first_word, I64(STRETCH_WORDS)), words)
            add_products(shorts, first_word, end_word)
            for key, cell in cells.items():
                emit.store(emit.add(emit.load(cell), _pairs_added(emit, emit.load(shorts[key]))), cell)

    masks = [I64(0)] * len(starts)
    for first in range(0, _GROUPS, together):
        groups = range(first, first + together)
        sums = {}
        for group in groups:
            bias = rows_of(I64(0), group)
            for probe, start in enumerate(starts):
                shifted = emit.ashr(bias, probe_word(start, I64(SHIFT)))
                initial = emit.select(emit.icmp_signed(">", bias, shifted), bias, shifted)
                sums[group, probe] = emit.variable(initial)
        if step is _dot_in_shorts:
            add_stretches(sums)
        else:
            add_products(sums, I64(0), words)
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
    masks = emit.variable(ir.ArrayType(I64, len(starts))(None))
    dot = _dot_in_shorts if _sums_stretches(emit) else _dot_vnni if _has_byte_dot(emit) else _dot_portable
    with emit.if_else(hamming, likely=False) as branches:
        for branch, step in zip(branches, (_differing_bits, dot), strict=True):
            with branch:
                for probe, mask in enumerate(_survivors(emit, step, tile, probes, starts)):
                    emit.store(mask, emit.gep(masks, [I64(0), I64(probe)]))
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
