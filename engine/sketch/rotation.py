"""Turning points onto a model's axes, in float64. Several at once share each load of the weights."""

from engine.kernels.compiler import inline, kernel
from engine.kernels.lanes import LANES, has_many_registers, load_wide, multiply_add, splat_wide, store
from engine.kernels.spans import Doubles, Floats, subspan
from engine.sketch.model import ROTATION_STEP


@inline
def _rotate_step(
    a_weights: Floats, a: Doubles, b_weights: Floats, b: Doubles, a_out: Doubles, b_out: Doubles
) -> None:
    """Add two products of weights and coordinates to their outputs, which may be the same."""
    is_whole = has_many_registers()
    for half in range(0, ROTATION_STEP, ROTATION_STEP if is_whole else LANES):
        a_low = a_high = b_low = b_high = splat_wide(0.0)
        for j in range(len(a)):
            at, from_a, from_b = j * ROTATION_STEP + half, splat_wide(a[j]), splat_wide(b[j])
            a_low = multiply_add(load_wide(a_weights, at), from_a, a_low)
            b_low = multiply_add(load_wide(b_weights, at), from_b, b_low)
            if is_whole:
                a_high = multiply_add(load_wide(a_weights, at + LANES), from_a, a_high)
                b_high = multiply_add(load_wide(b_weights, at + LANES), from_b, b_high)
        store(a_out, half, load_wide(a_out, half) + a_low)
        store(b_out, half, load_wide(b_out, half) + b_low)
        if is_whole:
            store(a_out, LANES, load_wide(a_out, LANES) + a_high)
            store(b_out, LANES, load_wide(b_out, LANES) + b_high)


@kernel
def rotate(
    rotation: Floats, axes: int, dimensions: int, points: Doubles, out: Doubles, stride: int, count: int
) -> None:
    """`count` points of an even number of dimensions. They lie `stride` apart, and so do their results."""
    half = dimensions >> 1
    for first in range(0, axes, ROTATION_STEP):
        weights = subspan(rotation, first * dimensions, ROTATION_STEP * dimensions)
        for at in range(first, first + count * stride, stride):
            store(out, at, splat_wide(0.0))
            store(out, at + LANES, splat_wide(0.0))
        # Always in two halves, so that a point has the same bits alone as among others.
        low, high = (
            subspan(weights, 0, ROTATION_STEP * half),
            subspan(weights, ROTATION_STEP * half, ROTATION_STEP * half),
        )
        for start in range(0, dimensions, half):
            some = high if start else low
            for at in range(0, (count & -2) * stride, 2 * stride):
                a, b = subspan(points, at + start, half), subspan(points, at + stride + start, half)
                a_out, b_out = (
                    subspan(out, at + first, ROTATION_STEP),
                    subspan(out, at + stride + first, ROTATION_STEP),
                )
                _rotate_step(some, a, some, b, a_out, b_out)
        if count & 1:
            at = (count - 1) * stride
            own = subspan(out, at + first, ROTATION_STEP)
            _rotate_step(low, subspan(points, at, half), high, subspan(points, at + half, half), own, own)
