"""A small program that uses each part of the language. Tests copy it, edit it and run it in new processes."""

import math
import mmap

import numpy as np

from engine import settings
from engine.kernels.compiler import I64, Emitter, EntryPoint, Value, inline, instruction, kernel
from engine.kernels.lanes import load, splat, total
from engine.kernels.scalars import lesser
from engine.kernels.spans import Floats, Longs
from engine.kernels.structs import Struct

OFFSET = 100
UNUSED = 1


class RefusedError(Exception):
    pass


class Inner(Struct):
    factor: float
    calls: int


class Outer(Struct):
    values: Floats
    inner: Inner


def _step():
    return I64(7)


@instruction(int)
def _stepped(emit: Emitter, value: int) -> Value:
    return emit.add(value, _step())


@inline
def _scaled(outer: Outer, extra: float) -> float:
    outer.inner.calls += 1
    return total(load(outer.values, 0) * splat(outer.inner.factor)) + math.sqrt(extra)


@kernel
def _checked(count: int) -> tuple[int, int]:
    if count < 3:
        raise RefusedError
    return lesser(count, 3), OFFSET


@EntryPoint
def fill(outer: Outer, out: Longs) -> float:
    count, offset = _checked(len(out))
    out[0], out[1], out[count - 1] = _stepped(offset), mmap.PAGESIZE, settings.MAX_DIMENSIONS
    return _scaled(outer, 4)


def answer():
    outer, out = Outer(values=np.arange(16, dtype=np.float32), inner=Inner(factor=0.5)), np.zeros(3, np.int64)
    try:
        fill(outer, out[:2])
    except RefusedError:
        return [fill(outer, out), outer.inner.calls, *out.tolist()]


ANSWER = [62.0, 1, 107, mmap.PAGESIZE, settings.MAX_DIMENSIONS]
