"""Planes: a row's offset from an origin, coded a few axes at a time, so a query reads only what it needs.

The offset is its length n times a direction. A plane has 4-bit codes for some axes of the direction, and a
word of three *terms*: the codes' step, the error e of all the planes so far, and the length t of the axes
that none of them has coded. A first pass goes through the axes in order. *Residual* planes may follow, each
of which codes what a plane of the first pass left over.

In the first pass a step is long enough that the error does not point along the direction. A query at u from
the origin, within R of the row, then has a product of at most R e with the error, as well as at most ‖u‖ e.
"""

import ctypes
import math
from collections.abc import Callable

import numpy as np

from engine.kernels.compiler import EntryPoint, inline, kernel
from engine.kernels.lanes import (
    LANES,
    Lanes,
    absolute,
    greatest,
    load,
    load_wide,
    maximum,
    minimum,
    multiply_add,
    rounded,
    splat,
    splat_wide,
    store,
    total,
)
from engine.kernels.nibbles import BLOCK_AXES, BLOCK_LINES
from engine.kernels.points import Points, point_at
from engine.kernels.scalars import greater, lesser, quotient
from engine.kernels.spans import Bytes, Floats, Ints, Span, SpanType, as_bytes, as_floats, as_ints, subspan
from engine.kernels.structs import Struct
from engine.sketch.model import Shape

MOST_WIDTHS = 8
"""Planes in a pass. The header has a byte for each."""
MOST_PLANE_AXES = 640
"""With more, the error of a direction along one axis could exceed GREATEST_ERROR."""
MIDDLE_CODE = 7.5
ORIGIN_WORD = 0
FIRST_GROUP_WORDS = (2 + BLOCK_LINES) * LANES
"""The first plane is always one block wide."""

# A word of terms, from its lowest bit. The step and the error are kept as their square roots.
STEP_BITS, ERROR_BITS, TAIL_BITS = 12, 10, 10
GREATEST_ERROR = 4.0
STEP_UNIT = 1.0 / ((1 << STEP_BITS) - 1) ** 2
ERROR_UNIT = GREATEST_ERROR / ((1 << ERROR_BITS) - 1) ** 2
TAIL_UNIT = 1.001 / ((1 << TAIL_BITS) - 1)

_LEAST_LENGTH = 2.0**-60  # Its square is within every reach's slack, and its inverse is finite.
_LEAST_CODED = 2.0**-30  # Of a direction. Its square is a normal float32.
# The largest coordinate is put at each of these many steps from the middle, and the best fit is kept.
_FIRST_SPAN, _SPAN_GROWTH, _SPANS_TRIED = 7.6, 1.09, 4


class Plane(Struct):
    """Sizes in words. The first plane starts a run with its origin's number, and a group with its lengths."""

    first_axis: int
    axes: int
    is_residual: int
    offset: int
    """Of run 0, in bytes."""
    run_words: int
    group_words: int
    terms: int
    """Where the terms of a run's first group start. Its codes follow them."""
    words_before: int
    """Of one run, in the earlier planes."""


class Planes(Span[Plane]):
    numba_type = SpanType(Plane.numba_type, ctypes.sizeof(Plane))


def plane_widths(shape: Shape) -> list[int]:
    """Of the first pass, in axes."""
    return [BLOCK_AXES * blocks for blocks in shape.plane_blocks.to_bytes(MOST_WIDTHS, "little") if blocks]


def lay_out_planes(shape: Shape, count: int, runs: int, start: int, unit: int) -> tuple[np.ndarray, int]:
    """`count` planes of so many runs, from byte `start`, each padded to `unit` bytes; and their end."""
    widths, planes = plane_widths(shape), np.zeros(count, np.dtype(Plane))
    for number in range(count):
        index, extra = number % len(widths), LANES * (number == 0)
        group_words = extra + LANES + 2 * widths[index]
        run_words = extra + shape.run_rows // LANES * group_words
        first_axis, is_residual = sum(widths[:index]), number >= len(widths)
        planes[number] = (
            first_axis,
            widths[index],
            is_residual,
            start,
            run_words,
            group_words,
            2 * extra,
            planes["run_words"].sum(),
        )
        start += -(-4 * run_words * runs // unit) * unit
    return planes, start


@inline
def terms_of(plane: Plane, run: Ints, group: int) -> Ints:
    return subspan(run, plane.terms + group * plane.group_words, LANES)


@inline
def codes_of(plane: Plane, run: Ints, group: int) -> Ints:
    return subspan(run, plane.terms + group * plane.group_words + LANES, 2 * plane.axes)


@inline
def lengths_of(first_plane: Plane, run: Ints, group: int) -> Floats:
    return as_floats(subspan(run, LANES + group * first_plane.group_words, LANES))


class Coder(Struct):
    """Room to code one row."""

    direction: Floats
    """What the planes so far have left of it."""
    tails: Floats
    """For each plane of the first pass, the squared length after it."""
    errors: Floats
    """The same, of its error."""
    block: Ints


@inline
def _codes(coordinates: Lanes, per_step: float) -> Lanes:
    """From −7.5 to 7.5."""
    nearest = rounded(multiply_add(coordinates, splat(per_step), splat(MIDDLE_CODE)))
    return minimum(maximum(nearest, splat(0.0)), splat(2 * MIDDLE_CODE)) - splat(MIDDLE_CODE)


@inline
def _fit(coordinates: Floats, is_residual: int) -> tuple[float, float]:
    """What to multiply by for the codes, and the step to decode them with."""
    largest = squares = splat(0.0)
    for axis in range(0, len(coordinates), LANES):
        lanes = load(coordinates, axis)
        largest, squares = maximum(largest, absolute(lanes)), multiply_add(lanes, lanes, squares)
    if greatest(largest) < _LEAST_CODED:
        return 0.0, 0.0
    trial, per_step, step, best = _FIRST_SPAN / greatest(largest), 0.0, 0.0, 0.0
    for _ in range(_SPANS_TRIED):
        products = code_squares = splat(0.0)
        for axis in range(0, len(coordinates), LANES):
            codes = _codes(load(coordinates, axis), trial)
            products = multiply_add(codes, load(coordinates, axis), products)
            code_squares = multiply_add(codes, codes, code_squares)
        product, least_squares = total(products), total(products) / total(code_squares)
        if product * least_squares > best:
            best, per_step = product * least_squares, trial
            step = least_squares if is_residual else total(squares) / product
        trial *= _SPAN_GROWTH
    return per_step, step


@inline
def _code_plane(coder: Coder, plane: Plane, codes: Ints, row: int) -> tuple[int, float]:
    """Write a row's codes, and take them from its direction. Returns the step's bits and error²."""
    coordinates = subspan(coder.direction, plane.first_axis, plane.axes)
    per_step, step = _fit(coordinates, plane.is_residual)
    step_bits = lesser(math.ceil(math.sqrt(step / STEP_UNIT)), (1 << STEP_BITS) - 1)
    back, errors = splat(-STEP_UNIT * step_bits * step_bits), splat(0.0)
    for axis in range(0, plane.axes, BLOCK_AXES):
        low, high = (
            _codes(load(coordinates, axis), per_step),
            _codes(load(coordinates, axis + LANES), per_step),
        )
        store(as_bytes(coder.block), 0, multiply_add(high, splat(16.0), low + splat(17 * MIDDLE_CODE)))
        for line in range(BLOCK_LINES):
            codes[2 * axis + line * LANES + row] = coder.block[line]
        low = multiply_add(low, back, load(coordinates, axis))
        high = multiply_add(high, back, load(coordinates, axis + LANES))
        store(coordinates, axis, low)
        store(coordinates, axis + LANES, high)
        errors = multiply_add(low, low, multiply_add(high, high, errors))
    return step_bits, total(errors)


@inline
def _write_direction(point: Floats, origin: Floats, out: Floats) -> float:
    """Returns the length, as it is stored."""
    squares = splat_wide(0.0)
    for axis in range(0, len(point), LANES):
        offset = load_wide(point, axis) - load_wide(origin, axis)
        squares = multiply_add(offset, offset, squares)
    out[0] = greater(math.sqrt(total(squares)), _LEAST_LENGTH)
    length = out[0]
    for axis in range(0, len(point), LANES):
        store(out, axis, (load_wide(point, axis) - load_wide(origin, axis)) * splat_wide(1.0 / length))
    return length


@inline
def _run_in(out: Bytes, plane: Plane, run: int) -> Ints:
    return as_ints(subspan(out, plane.offset + 4 * run * plane.run_words, 4 * plane.run_words))


@kernel
def _code_row(coder: Coder, planes: Planes, out: Bytes, run: int, row: int) -> None:
    """All but its length."""
    direction, squares, end = coder.direction, splat(0.0), len(coder.direction)
    for number in range(len(coder.tails) - 1, -1, -1):
        start = planes[number].first_axis + planes[number].axes
        for axis in range(start, end, LANES):
            squares = multiply_add(load(direction, axis), load(direction, axis), squares)
        coder.tails[number], coder.errors[number], end = total(squares), 0.0, start
    for number in range(len(planes)):
        plane, words, last = planes[number], _run_in(out, planes[number], run), len(coder.tails) - 1
        own = number - plane.is_residual * len(coder.tails)
        step_bits, coder.errors[own] = _code_plane(coder, plane, codes_of(plane, words, row >> 4), row & 15)
        error = 0.0
        for earlier in range(len(coder.errors)):
            error += coder.errors[earlier]
        error_bits = int(math.sqrt(math.sqrt(error) / ERROR_UNIT)) + 1
        tail_bits = math.ceil(math.sqrt(coder.tails[lesser(number, last)]) / TAIL_UNIT)
        terms = step_bits | error_bits << STEP_BITS | tail_bits << (STEP_BITS + ERROR_BITS)
        terms_of(plane, words, row >> 4)[row & 15] = terms


@EntryPoint
def _encode_runs(
    coder: Coder,
    planes: Planes,
    points: Points,
    origins: Floats,
    numbers: Ints,
    run_rows: int,
    first: int,
    end: int,
    out: Bytes,
) -> None:
    for index in range(first * run_rows, end * run_rows):
        run = quotient(index, run_rows)
        row, words, length = index - run * run_rows, _run_in(out, planes[0], run), 1.0
        if index < len(points.order):
            origin = subspan(origins, numbers[run] * points.stride, points.stride)
            length = _write_direction(point_at(points, index), origin, coder.direction)
            _code_row(coder, planes, out, run, row)
        words[ORIGIN_WORD], lengths_of(planes[0], words, row >> 4)[row & 15] = numbers[run], length


def encode_planes(
    shape: Shape,
    count: int,
    points: Points,
    origins: np.ndarray,
    numbers: np.ndarray,
    heed: Callable[[], None],
) -> list[np.ndarray]:
    """The first `count` planes of the points in their order, each as a row of words for each run.

    Run r is coded from `origins[numbers[r]]`.
    """
    runs, widths = len(numbers), min(len(plane_widths(shape)), count)
    planes, size = lay_out_planes(shape, count, runs, 0, 4)
    out = np.zeros(size, np.uint8)
    coder = Coder(
        direction=np.zeros(points.stride, np.float32),
        tails=np.zeros(widths, np.float32),
        errors=np.zeros(widths, np.float32),
        block=np.zeros(BLOCK_LINES, np.int32),
    )
    step = max(1, (1 << 24) // (shape.run_rows * points.stride))  # a twentieth of a second, for Ctrl-C
    for first in range(0, runs, step):
        heed()
        _encode_runs(
            coder, planes, points, origins, numbers, shape.run_rows, first, min(first + step, runs), out
        )
    return [each.view("<i4").reshape(runs, -1) for each in np.split(out, planes["offset"][1:])]
