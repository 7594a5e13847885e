"""The innermost loop of a search in many dimensions: byte products of 64 rows with a few queries.

A *tile* is int32 words: 64 biases, then for each four code bytes, 64 words, one per row. A *probe*
is a query's side: a threshold, a shift, then its code words. Row r survives a probe when

    max(bias[r] >> shift, bias[r]) + Σ row bytes (unsigned) × probe bytes (signed) >= threshold

so a large positive bias always survives.

AVX2 has no byte dot product, and widening each pair of products would take as long as making it.
So it sums a *stretch* of ten words in 16 bits, modulo 2¹⁶, from a *start* that follows the probe's
codes; the starts count as part of the sum. `engine/sketch/principal.py` chooses them so that a
stretch can wrap only upward, which lets a row survive needlessly but never drops one.

Arm multiplies unsigned by signed bytes only with i8mm. Its plain dot product takes rows less 128, as
signed bytes, and the sums start from 128 times the sum of the probe's bytes to make up for that.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from engine.kernels.compiler import I8, I16, I32, I64, Emitter, Value, instruction
from engine.kernels.lanes import LANES, broadcast, padded, shuffle, vector
from engine.kernels.spans import Ints, address_of, prefetch_at

TILE_ROWS = 64
THRESHOLD, SHIFT, PROBE_HEADER = 0, 1, 2
STRETCH_WORDS = 10
WORDS_AHEAD = 1536
"""How far to prefetch. The CPU's own prefetcher stops at the end of each page of memory."""

_GROUPS = TILE_ROWS // LANES
_WORDS, _SHORTS = vector(I32), vector(I16, 2 * LANES)
_NEON_WORDS = 4

Step = Callable[[Emitter, Value, Value, Value], Value]


class FourMasks(tuple[int, int, int, int]):
    numba_type = types.UniTuple(types.int64, 4)


def probe_words(code_bytes: int) -> int:
    """Room for a probe, whose codes are written sixteen at a time."""
    return PROBE_HEADER + padded(code_bytes) // 4 + code_bytes // 4 // STRETCH_WORDS + 1


def _read(emit: Emitter, span: Value, index: Value, count: int) -> Value:
    return emit.load(address_of(emit, Ints.numba_type, span, index, I64(count), vector(I32, count)), align=1)


def _joined(emit: Emitter, parts: list[Value]) -> Value:
    """One vector from a power of two of them."""
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [shuffle(emit, a, range(2 * a.type.count), b) for a, b in pairs]
    return parts[0]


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
    return _joined(emit, halves)


def _as_bytes(emit: Emitter, *words: Value) -> list[Value]:
    return [emit.bitcast(each, vector(I8, 4 * each.type.count)) for each in words]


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


def _neon(emit: Emitter, name: str, sums: Value, rows: Value, probe: Value) -> Value:
    """A 128-bit dot product on each quarter."""
    quarters = []
    for first in range(0, LANES, _NEON_WORDS):
        total, *factors = (shuffle(emit, a, range(first, first + _NEON_WORDS)) for a in (sums, rows, probe))
        quarters.append(_neon_dot(emit, name, total, *factors))
    return _joined(emit, quarters)


def _neon_dot(emit: Emitter, name: str, sums: Value, *factors: Value) -> Value:
    return emit.call_named(
        f"llvm.aarch64.neon.{name}.v4i32.v16i8", sums.type, sums, *_as_bytes(emit, *factors)
    )


def _dot_mixed(emit: Emitter, sums: Value, rows: Value, probe: Value) -> Value:
    return _neon(emit, "usdot", sums, rows, probe)


def _dot_signed(emit: Emitter, sums: Value, rows: Value, probe: Value) -> Value:
    return _neon(emit, "sdot", sums, emit.xor(rows, broadcast(emit, I32(0x80808080))), probe)


def _signed_start(emit: Emitter, probes: Value, start: Value, words: Value) -> Value:
    """What `_dot_signed` leaves out of every row's sum."""
    kind = vector(I32, _NEON_WORDS)
    sums = emit.variable(kind(None))
    with emit.loop(I64(0), words, _NEON_WORDS) as index:
        left = broadcast(emit, emit.trunc(emit.sub(words, index), I32), _NEON_WORDS)
        is_code = emit.icmp_signed("<", kind(list(range(_NEON_WORDS))), left)
        ones = emit.select(is_code, kind([0x01010101] * _NEON_WORDS), kind(None))
        codes = _read(emit, probes, emit.add(start, emit.add(index, I64(PROBE_HEADER))), _NEON_WORDS)
        emit.store(_neon_dot(emit, "sdot", emit.load(sums), codes, ones), sums)
    return emit.mul(emit.call_named("llvm.vector.reduce.add.v4i32", I32, emit.load(sums)), I32(128))


def _dot_portable(emit: Emitter, sums: Value, rows: Value, probe: Value) -> Value:
    eight = broadcast(emit, I16(8), 2 * LANES)
    rows, probe = emit.bitcast(rows, _SHORTS), emit.bitcast(probe, _SHORTS)
    for row_half, probe_half in ((emit.shl(rows, eight), emit.shl(probe, eight)), (rows, probe)):
        factors = (emit.lshr(row_half, eight), emit.ashr(probe_half, eight))
        products = emit.mul(*(emit.sext(each, vector(I32, 2 * LANES)) for each in factors))
        even, odd = (shuffle(emit, products, range(first, 2 * LANES, 2)) for first in (0, 1))
        sums = emit.add(sums, emit.add(even, odd))
    return sums


def _byte_product(emit: Emitter) -> Step:
    """The best that the CPU has."""
    if emit.has("avx512vnni") or emit.has("avxvnni"):
        return _dot_vnni
    if emit.has("avx2"):
        return _dot_in_shorts
    if emit.has("i8mm"):
        return _dot_mixed
    return _dot_signed if emit.has("dotprod") else _dot_portable


@instruction(bool)
def sums_stretches(emit: Emitter) -> Value:
    """Whether this CPU needs a probe's starts."""
    return ir.IntType(1)(_byte_product(emit) is _dot_in_shorts)


def _survivors(emit: Emitter, step: Step, tile: Value, probes: Value, starts: list[Value]) -> list[Value]:
    """A 64-bit mask per probe. As many groups go at once as the CPU has registers for their sums."""
    words = emit.sub(emit.udiv(emit.extract_value(tile, 1), I64(TILE_ROWS)), I64(1))
    together = _GROUPS if emit.has("avx512f") else _GROUPS // len(starts)
    if step is _dot_signed:  # the shifted rows need registers too
        together = min(together, 2)

    def rows_of(line: Value, group: int) -> Value:
        return _read(emit, tile, emit.add(emit.mul(line, I64(TILE_ROWS)), I64(group * LANES)), LANES)

    def probe_word(start: Value, index: Value) -> Value:
        return broadcast(emit, emit.extract_element(_read(emit, probes, emit.add(start, index), 1), I32(0)))

    def add_products(cells: dict[tuple[int, int], Value], first: Value, end: Value, at_once: int = 1) -> None:
        with emit.loop(first, end, at_once) as index:
            at = emit.add(index, I64(PROBE_HEADER))
            codes = [_read(emit, probes, emit.add(start, at), at_once) for start in starts]
            for word in range(at_once):
                rows = {group: rows_of(emit.add(index, I64(1 + word)), group) for group in groups}
                if len(starts) == 1:
                    ask_ahead(index)
                for (group, probe), cell in cells.items():
                    code = broadcast(emit, emit.extract_element(codes[probe], I32(word)))
                    emit.store(step(emit, emit.load(cell), rows[group], code), cell)

    def ask_ahead(word: Value) -> None:
        """A lone query waits for memory. Asking for it in one burst would stall the arithmetic."""
        for group in groups:
            ahead = emit.add(emit.mul(word, I64(TILE_ROWS)), I64(WORDS_AHEAD + (_GROUPS + group) * LANES))
            prefetch_at(emit, Ints.numba_type, tile, ahead)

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
    owed = [_signed_start(emit, probes, start, words) if step is _dot_signed else I32(0) for start in starts]
    for first in range(0, _GROUPS, together):
        groups = range(first, first + together)
        sums = {}
        for group in groups:
            bias = rows_of(I64(0), group)
            for probe, start in enumerate(starts):
                shifted = emit.ashr(bias, probe_word(start, I64(SHIFT)))
                initial = emit.select(emit.icmp_signed(">", bias, shifted), bias, shifted)
                sums[group, probe] = emit.variable(emit.add(initial, broadcast(emit, owed[probe])))
        if step is _dot_in_shorts:
            add_stretches(sums)
        elif step in (_dot_mixed, _dot_signed) and len(starts) > 1:
            # These pick a probe's word out of a register for nothing. A broadcast would cost an instruction.
            whole = emit.and_(words, I64(-_NEON_WORDS))
            add_products(sums, I64(0), whole, _NEON_WORDS)
            add_products(sums, whole, words)
        else:
            add_products(sums, I64(0), words)
        for probe, start in enumerate(starts):
            flags = [
                emit.icmp_signed(">=", emit.load(sums[g, probe]), probe_word(start, I64(THRESHOLD)))
                for g in groups
            ]
            bits = emit.zext(emit.bitcast(_joined(emit, flags), ir.IntType(together * LANES)), I64)
            masks[probe] = emit.or_(masks[probe], emit.shl(bits, I64(first * LANES)))
    return masks


@instruction(int)
def survivors_of_one(emit: Emitter, tile: Ints, probes: Ints, start: int) -> Value:
    """A bit for each row that survives the probe at `start`."""
    return _survivors(emit, _byte_product(emit), tile, probes, [start])[0]


def four_masks(emit: Emitter, masks: list[Value]) -> Value:
    together = ir.ArrayType(I64, 4)(None)
    for probe, mask in enumerate(masks):
        together = emit.insert_value(together, mask, probe)
    return together


@instruction(FourMasks)
def survivors_of_four(emit: Emitter, tile: Ints, probes: Ints, a: int, b: int, c: int, d: int) -> Value:
    """The same for four probes, which share each load of the tile."""
    return four_masks(emit, _survivors(emit, _byte_product(emit), tile, probes, [a, b, c, d]))
