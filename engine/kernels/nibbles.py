"""The innermost loop of a search in many dimensions: sixteen rows of 4-bit codes times a few queries' bytes.

Rows come in *blocks* of 32 axes: four lines of sixteen words, a word for each row. Byte j of line w holds
axis 4 w + j in its low half, and axis 16 + 4 w + j in its high half. A query has a signed byte for each axis.

A code is under 16, so it may be read as signed or unsigned, and a block's sums fit in 16 bits. Each CPU's
byte product is therefore one step of the same loop.
"""

from collections.abc import Callable
from typing import Any

from numba import types

from engine.kernels.compiler import F32, I8, I16, I32, I64, Emitter, Value, instruction
from engine.kernels.lanes import LANES, Lanes, broadcast, joined, shuffle, vector, words_at
from engine.kernels.spans import Ints

BLOCK_AXES = 32
BLOCK_LINES = 4

_WORDS, _SHORTS = vector(I32), vector(I16, 2 * LANES)
_NEON_WORDS = 4

Step = Callable[[Emitter, Value, Value, Value], Value]


class FourLanes(tuple[Lanes, Lanes, Lanes, Lanes]):
    numba_type = types.UniTuple(Lanes.numba_type, 4)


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
    return joined(emit, halves)


def _as_bytes(emit: Emitter, *words: Value) -> list[Value]:
    return [emit.bitcast(each, vector(I8, 4 * each.type.count)) for each in words]


def _dot_vnni(emit: Emitter, sums: Value, rows: Value, query: Value) -> Value:
    names = "avx512.vpdpbusd.512", "avx512.vpdpbusd.256"
    # LLVM 20 takes the bytes as words, and later versions still accept that.
    return _x86(emit, *names, emit.has("avx512vnni"), _WORDS, sums, rows, query)


def _dot_neon(emit: Emitter, sums: Value, rows: Value, query: Value) -> Value:
    quarters = []
    for first in range(0, LANES, _NEON_WORDS):
        total, *factors = (shuffle(emit, a, range(first, first + _NEON_WORDS)) for a in (sums, rows, query))
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        quarters.append(emit.call_named(name, total.type, total, *_as_bytes(emit, *factors)))
    return joined(emit, quarters)


def _pairs_avx2(emit: Emitter, sums: Value, rows: Value, query: Value) -> Value:
    names = "avx512.pmaddubs.w.512", "avx2.pmadd.ub.sw"
    return emit.add(sums, _x86(emit, *names, emit.has("avx512bw"), _SHORTS, *_as_bytes(emit, rows, query)))


def _pairs_portable(emit: Emitter, sums: Value, rows: Value, query: Value) -> Value:
    eight = broadcast(emit, I16(8), 2 * LANES)
    rows, query = emit.bitcast(rows, _SHORTS), emit.bitcast(query, _SHORTS)
    for row_half, query_half in ((emit.shl(rows, eight), emit.shl(query, eight)), (rows, query)):
        sums = emit.add(sums, emit.mul(emit.lshr(row_half, eight), emit.ashr(query_half, eight)))
    return sums


def _pairs_added(emit: Emitter, shorts: Value) -> Value:
    if emit.has("avx2"):
        names, ones = ("avx512.pmaddw.d.512", "avx2.pmadd.wd"), broadcast(emit, I16(1), 2 * LANES)
        return _x86(emit, *names, emit.has("avx512bw"), _WORDS, shorts, ones)
    words, sixteen = emit.bitcast(shorts, _WORDS), broadcast(emit, I32(16))
    return emit.add(emit.ashr(emit.shl(words, sixteen), sixteen), emit.ashr(words, sixteen))


def _byte_product(emit: Emitter) -> tuple[Step, bool]:
    """The best that the CPU has, and whether it sums pairs of products in 16 bits, not fours in 32."""
    if emit.has("avx512vnni") or emit.has("avxvnni"):
        return _dot_vnni, False
    if emit.has("dotprod"):
        return _dot_neon, False
    return _pairs_avx2 if emit.has("avx2") else _pairs_portable, True


def _products(
    emit: Emitter, rows: Value, words: Value, queries: list[Value], codes: Value, first: Value
) -> Any:
    """For each query q, whose words start at q: words[q + first] + rows × the bytes from words[q + codes]."""
    step, sums_pairs = _byte_product(emit)
    # A sum for each half of a byte, where there are registers: a step need not then wait for the last.
    chains = 2 if not sums_pairs and (emit.has("avx512f") or len(queries) == 1) else 1
    low_halves, four = broadcast(emit, I32(0x0F0F0F0F)), broadcast(emit, I32(4))

    def word_of(query: Value, index: Value) -> Value:
        return broadcast(emit, emit.extract_element(words_at(emit, words, emit.add(query, index), 1), I32(0)))

    cells = [
        [
            emit.variable(_WORDS(None) if chain or sums_pairs else word_of(query, first))
            for chain in range(chains)
        ]
        for query in queries
    ]

    def add_line(sums: list[list[Value]], line: Value, at: Value) -> None:
        packed = words_at(emit, rows, line)
        for half, shifted in enumerate((packed, emit.lshr(packed, four))):
            nibbles, word = emit.and_(shifted, low_halves), emit.add(at, I64(BLOCK_LINES * half))
            for query, own in zip(queries, sums, strict=True):
                cell = own[half % chains]
                emit.store(step(emit, emit.load(cell), nibbles, word_of(query, word)), cell)

    with emit.loop(I64(0), emit.extract_value(rows, 1), BLOCK_LINES * LANES) as block:
        block_codes = emit.add(codes, emit.lshr(block, I64(3)))
        if sums_pairs:
            shorts = [[emit.variable(_SHORTS(None))] for _ in queries]
            # Unrolled, the additions would be reordered until their terms no longer fit in registers.
            with emit.loop(I64(0), I64(BLOCK_LINES), is_unrolled=len(queries) == 1) as line:
                add_line(shorts, emit.add(block, emit.mul(line, I64(LANES))), emit.add(block_codes, line))
            for (cell,), (own,) in zip(cells, shorts, strict=True):
                emit.store(emit.add(emit.load(cell), _pairs_added(emit, emit.load(own))), cell)
        else:
            for line in range(BLOCK_LINES):
                add_line(cells, emit.add(block, I64(line * LANES)), emit.add(block_codes, I64(line)))
    totals = [emit.add(*map(emit.load, each)) if chains > 1 else emit.load(each[0]) for each in cells]
    if sums_pairs:  # added last, it needs no register meanwhile
        totals = [
            emit.add(total, word_of(query, first)) for total, query in zip(totals, queries, strict=True)
        ]
    return [emit.sitofp(total, vector(F32)) for total in totals]


@instruction(Lanes)
def products_of_one(emit: Emitter, rows: Ints, words: Ints, codes: int, first: int, query: int) -> Value:
    """Each row times the bytes from `words[query + codes]` on, plus `words[query + first]`."""
    return _products(emit, rows, words, [query], codes, first)[0]


@instruction(FourLanes)
def products_of_four(
    emit: Emitter, rows: Ints, words: Ints, codes: int, first: int, a: int, b: int, c: int, d: int
) -> Value:
    """The same for four queries, which share the loading and unpacking of the rows."""
    products = _products(emit, rows, words, [a, b, c, d], codes, first)
    return emit.context.make_tuple(emit.builder, FourLanes.numba_type, products)


@instruction(Lanes)
def bit_field(emit: Emitter, words: Ints, index: int, shift: int, bits: int) -> Value:
    """Of sixteen words, the unsigned number in `bits` bits from bit `shift` up."""
    mask = emit.trunc(emit.sub(emit.shl(I64(1), bits), I64(1)), I32)
    shifted = emit.lshr(words_at(emit, words, index), broadcast(emit, emit.trunc(shift, I32)))
    return emit.sitofp(emit.and_(shifted, broadcast(emit, mask)), vector(F32))
