"""Principal sketches: a point's head, coded twice.

The *coarse* sketch is short, on one step for all axes so that distances are integer products, and
lies in tiles that queries sweep. The *fine* sketch is longer, has a step per axis, and lies row by
row, to be fetched for the few rows that survive. Either way

    distance >= ‖query's head − decoded head‖ − the code's error

A row whose coarse error or norm is above the model's is *loose*: its bias lets it always survive.
A fine sketch ends in its own error: code c stands for c² × `fine_error_step`, and 255 for any.
"""

import math

from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import (
    LANES,
    Lanes,
    WideLanes,
    absolute,
    greatest,
    load,
    load_codes,
    load_wide,
    maximum,
    minimum,
    multiply_add,
    only,
    rounded,
    splat,
    splat_wide,
    square_root,
    store,
    total,
)
from engine.kernels.scalars import greater, lesser, low_ones, nearest_whole, quotient
from engine.kernels.spans import Bytes, Doubles, Floats, Ints, as_bytes, subspan
from engine.kernels.structs import Struct
from engine.kernels.tiles import PROBE_HEADER, SHIFT, STRETCH_WORDS, sums_stretches
from engine.sketch.model import Model, Shape
from engine.sketch.space import Point, coarse_head_of, head_of

ANY_ERROR = 255
_LOOSE = 1 << 30  # Above every threshold, whatever product is added.
_THRESHOLD_RANGE = float(1 << 29)
_MAX_SHIFT = 30  # The scan shifts 32-bit biases by it.
# A stretch holds the 2¹⁶ values up to its greatest possible sum. Up to 32,767 that is all of them;
# up to this, it leaves out only those of rows that point right away from the query, which are rare.
_GREATEST_STRETCH = 49151


class ProbeTerms(Struct):
    """What turns a reach into a probe's threshold. The query's head is u, its code q, in coarse steps."""

    scale: float
    """2^shift: u is near scale × q."""
    error: float
    head_squares: float
    code_squares: float
    offset: float
    """What the scan's sum holds beyond q·x."""


@inline
def _clipped(lanes: WideLanes, low: float, high: float) -> WideLanes:
    return minimum(maximum(rounded(lanes), splat_wide(low)), splat_wide(high))


@kernel
def encode_coarse(model: Model, point: Point, out: Ints) -> None:
    """Write a row's bias and then its codes, offset by 128. `out` has room for whole lanes."""
    shape = model.shape
    head = coarse_head_of(model, point)
    codes = as_bytes(subspan(out, 1, len(out) - 1))
    errors = squares = splat_wide(0.0)
    for axis in range(0, len(head), LANES):
        steps = (load_wide(head, axis) - load_wide(model.coarse_centre, axis)) * splat_wide(
            1.0 / shape.coarse_step
        )
        code = _clipped(steps, -127.0, 127.0)
        store(codes, axis, code + splat_wide(128.0))
        errors, squares = multiply_add(steps - code, steps - code, errors), multiply_add(code, code, squares)
    is_tight = (
        math.sqrt(total(errors)) <= shape.coarse_error and math.sqrt(total(squares)) <= shape.coarse_norm
    )
    out[0] = -(int(total(squares)) >> 1) if is_tight else _LOOSE


@kernel
def encode_fine(model: Model, point: Point, out: Bytes) -> None:
    shape = model.shape
    head = head_of(shape, point, shape.fine_axes, shape.fine_bytes)
    errors = splat_wide(0.0)
    for axis in range(0, len(head), LANES):
        offsets = load_wide(head, axis) - load_wide(model.fine_lows, axis)
        steps = load_wide(model.fine_steps, axis)
        code = _clipped(offsets / maximum(steps, splat_wide(1e-300)), 0.0, 255.0)
        store(out, axis, code)
        errors = multiply_add(offsets - code * steps, offsets - code * steps, errors)
    # One step more pays for decoding in float32, which is off by under 2⁻²² of the ranges.
    error_code = math.sqrt(math.sqrt(total(errors)) / shape.fine_error_step + 1.0) + 1.0
    out[shape.fine_bytes - 1] = int(lesser(error_code, float(ANY_ERROR)))


@inline
def _write_starts(shape: Shape, probe: Ints, terms: ProbeTerms) -> bool:
    """Start each 16-bit sum so that it cannot wrap downward. False if the codes are too large for that."""
    words, fits = shape.coarse_bytes >> 2, True
    for first in range(0, words, STRETCH_WORDS):
        starts = 0
        for half in range(2):  # one sum takes each word's low two bytes, and another its high two
            code_sum = sizes = squares = 0
            for word in range(first, lesser(first + STRETCH_WORDS, words)):
                pair = probe[PROBE_HEADER + word] >> 16 * half
                low, high = pair << 56 >> 56, pair << 48 >> 56
                code_sum, sizes = code_sum + low + high, sizes + abs(low) + abs(high)
                squares += low * low + high * high
            # Neither product is exceeded by q·x for any row that is not loose.
            most = int(lesser(127.0 * sizes, shape.coarse_norm * math.sqrt(squares))) + 1
            fits &= most <= _GREATEST_STRETCH
            start = 32767 - most - 128 * code_sum
            starts |= (start & 0xFFFF) << 16 * half
            terms.offset += start
        probe[PROBE_HEADER + words + quotient(first, STRETCH_WORDS)] = starts
    return fits


@inline
def _write_codes(head: Doubles, shift: int, limit: float, probe: Ints, terms: ProbeTerms) -> None:
    probe[SHIFT], terms.scale = shift, 1 << shift
    codes = as_bytes(subspan(probe, PROBE_HEADER, len(probe) - PROBE_HEADER))
    errors = head_squares = code_squares = code_sum = splat_wide(0.0)
    for axis in range(0, len(head), LANES):
        steps = load_wide(head, axis)
        code = _clipped(steps * splat_wide(1.0 / terms.scale), -limit, limit)
        store(codes, axis, code)
        error = steps - code * splat_wide(terms.scale)
        errors, head_squares = multiply_add(error, error, errors), multiply_add(steps, steps, head_squares)
        code_squares, code_sum = multiply_add(code, code, code_squares), code_sum + code
    terms.error, terms.head_squares = math.sqrt(total(errors)), total(head_squares)
    terms.code_squares, terms.offset = total(code_squares), 128.0 * total(code_sum)


@kernel
def prepare_probe(model: Model, point: Point, probe: Ints, terms: ProbeTerms, fine_query: Floats) -> None:
    """Code a query for both sketches. One far outside the rows' range gets a coarser scale, not clipped."""
    shape = model.shape
    head = coarse_head_of(model, point)
    largest = splat_wide(0.0)
    for axis in range(0, len(head), LANES):
        steps = (load_wide(head, axis) - load_wide(model.coarse_centre, axis)) * splat_wide(
            1.0 / shape.coarse_step
        )
        store(head, axis, steps)
        largest = maximum(largest, absolute(steps))
    # AVX2 adds two products in 16 bits, which 255 × 64 × 2 just fits.
    limit, shift = 63.0 if sums_stretches() else 127.0, 0
    while shift < _MAX_SHIFT and greatest(largest) > (limit + 0.5) * (1 << shift):
        shift += 1
    while True:
        _write_codes(head, shift, limit, probe, terms)
        if not sums_stretches() or _write_starts(shape, probe, terms):
            break
        shift, limit = (shift + 1, limit) if shift < _MAX_SHIFT else (shift, nearest_whole(limit / 2))
    if shape.fine_bytes:
        head = head_of(shape, point, shape.fine_axes, shape.fine_bytes)
        for axis in range(0, len(head), LANES):
            offsets = load_wide(model.fine_lows, axis) - load_wide(head, axis)
            store(fine_query, axis, only(offsets, low_ones(shape.fine_bytes - 1 - axis), splat_wide(0.0)))


@inline
def coarse_threshold(shape: Shape, terms: ProbeTerms, reach: float) -> int:
    """The least `q·(x + 128) − ‖x‖² / (2 scale)` that the code x of a row within reach can have.

    The query's own error is allowed for in two ways, and the better is taken: by the triangle
    inequality, and, for far queries, by Cauchy-Schwarz against the greatest code.
    """
    radius = reach / shape.coarse_step + shape.coarse_error
    by_triangle = terms.scale * terms.scale * terms.code_squares - (radius + terms.error) * (
        radius + terms.error
    )
    by_product = terms.head_squares - radius * radius - 2.0 * terms.error * shape.coarse_norm
    rounding = terms.head_squares * 2.0**-40
    threshold = (greater(by_triangle, by_product) - rounding) / (2.0 * terms.scale) + terms.offset
    # Less one for the bias's shift and one for the conversion, which both round.
    return int(lesser(greater(threshold, -_THRESHOLD_RANGE), _THRESHOLD_RANGE)) - 2


@inline
def write_coarse_query(shape: Shape, probe: Ints, terms: ProbeTerms, out: Floats) -> None:
    """What to add to a row's codes to get their gaps from the probe's."""
    codes = as_bytes(subspan(probe, PROBE_HEADER, shape.coarse_bytes >> 2))
    for axis in range(shape.coarse_bytes):
        out[axis] = -128.0 - terms.scale * (codes[axis] << 56 >> 56)


@inline
def coarse_lower_bound(shape: Shape, bias: int, codes: Bytes, query: Floats, terms: ProbeTerms) -> float:
    """For one row, by the triangle inequality. Lanes past the codes may hold anything."""
    squares = splat(0.0)
    for axis in range(0, len(codes), LANES):
        gaps = load_codes(codes, axis) + load(query, axis)
        if axis + LANES > shape.coarse_bytes:
            gaps = only(gaps, low_ones(shape.coarse_bytes - axis), splat(0.0))
        squares = multiply_add(gaps, gaps, squares)
    steps = math.sqrt(total(squares)) * (1.0 - 2.0**-12) - terms.error - shape.coarse_error
    return greater(steps, 0.0) * shape.coarse_step if bias <= 0 else 0.0


@inline
def fine_squares(model: Model, sketch: Bytes, fine_query: Floats) -> float:
    """The squared length from the query's head to the decoded head."""
    squares = splat(0.0)
    for axis in range(0, len(sketch), LANES):
        gap = multiply_add(load_codes(sketch, axis), load(model.fine_steps, axis), load(fine_query, axis))
        squares = multiply_add(gap, gap, squares)
    return total(squares)


@inline
def fine_error(shape: Shape, sketch: Bytes) -> float:
    code = sketch[len(sketch) - 1]
    return math.inf if code == ANY_ERROR else code * code * shape.fine_error_step


@inline
def fine_lower_bounds(shape: Shape, squares: Lanes, errors: Lanes) -> Lanes:
    """Of sixteen rows. The second slack pays for rounding the errors and the difference to float32."""
    lengths = square_root(squares) * splat(1.0 - shape.relative_slack - 2.0**-21)
    return maximum(lengths - errors, splat(0.0))
