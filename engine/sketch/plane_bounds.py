"""A query as planes see it, and the bound that they give.

With the query at u from a run's origin and the row at n times a direction, their squared length is
‖u‖² + n² − 2 n (u · direction). After some planes that product is at most

    û · decoded direction + ε + w e + t_u t

where û is the query's own code, ε its error, t_u the length of u on the axes not yet coded, and w the
weight of the row's error e (see `planes.py`) plus ε. So a row within a reach R has a *margin* of at least 0:

    margin = (R² − ‖u‖²) / 2n − n / 2 + that bound

`_ROUNDING` is given up from each of the three squares, which covers every float32 operation.

*Boldness* shrinks the terms that stand for what is not known, toward what is likely. Nothing is then proven.
"""

import math

from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import (
    LANES,
    Lanes,
    absolute,
    greatest,
    load,
    maximum,
    multiply_add,
    rounded,
    splat,
    square_root,
    store,
    total,
)
from engine.kernels.nibbles import bit_field
from engine.kernels.scalars import greater, lesser
from engine.kernels.spans import Floats, Ints, as_bytes, as_floats, subspan
from engine.sketch.planes import (
    ERROR_BITS,
    ERROR_UNIT,
    MIDDLE_CODE,
    STEP_BITS,
    STEP_UNIT,
    TAIL_BITS,
    TAIL_UNIT,
    Planes,
)

# A probe's words: these, then a record for each plane, then a byte for each axis.
# The code's error and the weights are negated.
THRESHOLD, CODE_ERROR, SQUARED_REACH, SQUARED_OFFSET, ORIGIN, MEMBER, ROWS_SCANNED = range(7)
RECORD_WORDS = 8
# In a record. The last two words are the scanner's.
FIRST_SUM, STEP, TAIL_WEIGHT, ERROR_WEIGHT, TAIL, HEAD, RUNS_READ = range(7)
NO_ORIGIN = -1

_ROUNDING = 2.0**-14
_UNDERFLOW = 2.0**-55  # The most that a length can lose because its squares do.
_GREATEST_CODE = 127.0
_FARTHEST_REACH = 2.0**60  # Its square is a float32.
# However bold, a neighbour's uncoded axes are taken to have at least this cosine with the query's.
_LEAST_TAIL_COSINE = 0.2
# Errors point every way, so their product with a query is far below the bound.
_ERROR_SHRINKING = 4.0


def probe_words(planes: int, axes: int) -> int:
    return RECORD_WORDS * (1 + planes) + axes // 4


@inline
def record_of(plane: int) -> int:
    return RECORD_WORDS * (1 + plane)


@inline
def codes_at(planes: Planes, first_axis: int) -> int:
    return record_of(len(planes)) + (first_axis >> 2)


@inline
def _offset_at(point: Floats, origin: Floats, axis: int) -> Lanes:
    return load(point, axis) - load(origin, axis) if len(origin) else load(point, axis)


@kernel
def write_probe_from(planes: Planes, point: Floats, origin: Floats, probe: Ints) -> None:
    """Code the query's offset from an origin, of which an empty one is zero. `set_reach` must follow."""
    terms, widths, own, errors = as_floats(probe), len(planes), splat(0.0), splat(0.0)
    codes = as_bytes(subspan(probe, codes_at(planes, 0), len(probe) - codes_at(planes, 0)))
    while planes[widths - 1].is_residual:
        widths -= 1
    for axis in range(planes[widths - 1].first_axis + planes[widths - 1].axes, len(point), LANES):
        own = multiply_add(_offset_at(point, origin, axis), _offset_at(point, origin, axis), own)
    squares = total(own)
    for number in range(widths - 1, -1, -1):  # backward, so that each plane's tail is known
        start, end, at = (
            planes[number].first_axis,
            planes[number].first_axis + planes[number].axes,
            record_of(number),
        )
        largest, own, sums = splat(_UNDERFLOW), splat(0.0), splat(0.0)
        for axis in range(start, end, LANES):
            offset = _offset_at(point, origin, axis)
            largest, own = maximum(largest, absolute(offset)), multiply_add(offset, offset, own)
        step = greatest(largest) / _GREATEST_CODE
        for axis in range(start, end, LANES):
            code = rounded(_offset_at(point, origin, axis) * splat(1.0 / step))
            store(codes, axis, code)
            error = multiply_add(code, splat(-step), _offset_at(point, origin, axis))
            sums, errors = sums + code, multiply_add(error, error, errors)
        probe[at + FIRST_SUM] = math.ceil(-MIDDLE_CODE * total(sums))
        terms[at + STEP], terms[at + TAIL], terms[at + HEAD] = (
            step * STEP_UNIT,
            math.sqrt(squares) + _UNDERFLOW,
            total(own),
        )
        squares += total(own)
    head = 0.0
    for number in range(len(planes)):
        at, first_pass = record_of(number), record_of(number - widths)
        if number < widths:
            head += terms[at + HEAD]
        else:
            probe[at + FIRST_SUM], terms[at + STEP] = probe[first_pass + FIRST_SUM], terms[first_pass + STEP]
            terms[at + TAIL] = terms[record_of(widths - 1) + TAIL]
        terms[at + HEAD] = math.sqrt(head) + _UNDERFLOW
    terms[CODE_ERROR], terms[SQUARED_OFFSET] = -math.sqrt(total(errors)) - _UNDERFLOW, squares


@kernel
def set_reach(planes: Planes, probe: Ints, reach: float, boldness: float) -> None:
    terms = as_floats(probe)
    squares, code_error = terms[SQUARED_OFFSET], -terms[CODE_ERROR]
    terms[THRESHOLD], terms[SQUARED_REACH] = math.inf, 0.0
    if reach < _FARTHEST_REACH:
        terms[THRESHOLD] = (reach * reach * (1.0 + _ROUNDING) - squares * (1.0 - _ROUNDING)) / 2
        # Less than the threshold has, to pay for the rounding when it is taken out again.
        terms[SQUARED_REACH] = reach * reach * (1.0 + _ROUNDING / 2)
    tail_share = error_share = 1.0
    if boldness:
        # A row at the reach needs about the cosine 1 − R² / 2‖u‖², and uncoded axes seldom have more.
        tail_share = greater(
            1.0 - boldness * lesser(reach * reach / (2 * squares + 1e-300), 1.0), _LEAST_TAIL_COSINE
        )
        error_share = 1.0 / (1.0 + _ERROR_SHRINKING * boldness)
    for number in range(len(planes)):
        at = record_of(number)
        weight = terms[at + HEAD] if planes[number].is_residual else lesser(terms[at + HEAD], reach)
        terms[at + ERROR_WEIGHT] = -(weight + code_error) * error_share * ERROR_UNIT
        terms[at + TAIL_WEIGHT] = -terms[at + TAIL] * tail_share * TAIL_UNIT


@inline
def steps_in(terms: Ints) -> Lanes:
    root = bit_field(terms, 0, 0, STEP_BITS)
    return root * root


@inline
def errors_in(terms: Ints) -> Lanes:
    root = bit_field(terms, 0, STEP_BITS, ERROR_BITS)
    return root * root


@inline
def tails_in(terms: Ints) -> Lanes:
    return bit_field(terms, 0, STEP_BITS + ERROR_BITS, TAIL_BITS)


@inline
def length_terms(lengths: Lanes) -> tuple[Lanes, Lanes]:
    return splat(1.0) / lengths, lengths * splat((_ROUNDING - 1.0) / 2)


@inline
def first_sums(probes: Floats, probe: int, inverses: Lanes, halves: Lanes) -> Lanes:
    """The part of the margin that no plane changes."""
    return multiply_add(splat(probes[probe + THRESHOLD]), inverses, halves)


@inline
def with_products(probes: Floats, record: int, sums: Lanes, products: Lanes, steps: Lanes) -> Lanes:
    return multiply_add(products * steps, splat(probes[record + STEP]), sums)


@inline
def least_sums(probes: Floats, probe: int, record: int, errors: Lanes, tails: Lanes) -> Lanes:
    """Those that leave a margin of 0."""
    sums = multiply_add(
        errors, splat(probes[probe + record + ERROR_WEIGHT]), splat(probes[probe + CODE_ERROR])
    )
    return multiply_add(tails, splat(probes[probe + record + TAIL_WEIGHT]), sums)


@inline
def lower_bounds(probes: Floats, probe: int, margins: Lanes, lengths: Lanes) -> Lanes:
    """On the lengths to those rows that are within the reach which the margins were taken at."""
    squares = multiply_add(margins, lengths * splat(-2.0), splat(probes[probe + SQUARED_REACH]))
    return square_root(maximum(squares, splat(0.0)))
