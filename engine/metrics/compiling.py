"""A user's function of two rows, as machine code that kernels call by its address."""

import ctypes
import inspect
import math
import threading
import time
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types

from engine.errors import InvalidInputError
from engine.kernels.compiler import EntryPoint, inline
from engine.kernels.outside import call_on_rows
from engine.kernels.spans import Doubles, Longs, subspan

_GREATEST_DISTANCE = 1e300
_SECONDS_AT_ONCE, _FIRST_CALLS = 0.05, 16  # Then Ctrl-C is heeded.

_failure = threading.local()


class FunctionError(InvalidInputError):
    """Raised by compiled code, after a call that failed has left the reason with its thread."""

    def __init__(self, message: str | None = None) -> None:
        super().__init__(message or getattr(_failure, "reason", "The metric function failed"))


@inline
def call_function(address: int, a: Doubles, b: Doubles) -> float:
    distance = call_on_rows(address, a, b)
    if distance < 0.0:
        raise FunctionError  # Numba would make an instance while it compiles, and keep that message
    return distance


@EntryPoint
def _measure_pairs(address: int, columns: int, rows: Doubles, pairs: Longs, out: Doubles) -> None:
    for at in range(len(out)):
        a, b = pairs[2 * at] * columns, pairs[2 * at + 1] * columns
        out[at] = call_function(address, subspan(rows, a, columns), subspan(rows, b, columns))


def _on_doubles(function: Any, stored: np.dtype) -> Any:
    """The function, on rows of float64 that it cannot change. One that will not take those gets copies."""
    if inspect.isfunction(function):
        function = numba.njit(function, boundscheck=True)

    def on_copies(dtype: np.dtype) -> Callable[[Any, Any], Any]:
        is_whole = dtype.kind != "f"

        def call(a: Any, b: Any) -> Any:
            first, second = a.astype(dtype), b.astype(dtype)
            for j in range(len(a)):
                if is_whole and (first[j] != a[j] or second[j] != b[j]):
                    raise ValueError("it takes only values of the stored type")
            return function(first, second)

        return call

    row, errors = types.Array(types.float64, 1, "C", readonly=True), []
    for call in (lambda a, b: function(a, b), *map(on_copies, dict.fromkeys([np.dtype(float), stored]))):
        try:
            return numba.njit(types.float64(row, row))(call)
        except Exception as error:  # Numba's have no common base
            errors.append(error)
    raise InvalidInputError(
        "Numba cannot compile the metric function. It must take two 1-d arrays and return a number, and "
        f"any function that it calls needs @numba.njit. Numba says: {errors[0]}"
    ) from errors[0]


class Compiled:
    """For rows of one width. The address is good while this lives. Safe to share between threads."""

    def __init__(self, function: Any, columns: int, stored: np.dtype) -> None:
        measure, self._columns = _on_doubles(function, stored), columns
        self.seconds = 0.0
        """What a call has lately taken."""

        def explain(*addresses: int) -> None:
            a, b = (np.frombuffer(ctypes.string_at(each, 8 * columns)) for each in addresses)
            try:
                outcome = f"returned {measure(a, b)}, which is no distance,"
            except Exception as error:
                outcome = f"raised {error!r}"
            with np.printoptions(threshold=12):
                _failure.reason = f"The metric function {outcome} for the rows {a} and {b}"

        report = self._report = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(explain)

        def call(a: Any, b: Any) -> float:
            try:
                distance = measure(numba.carray(a, columns, np.float64), numba.carray(b, columns, np.float64))
            except Exception:
                distance = math.nan
            if 0.0 <= distance <= _GREATEST_DISTANCE:
                return abs(distance)  # type: ignore[no-any-return]
            report(a, b)
            return -1.0

        self._code = numba.cfunc(types.float64(types.voidptr, types.voidptr))(call)
        self.address: int = self._code.address

    def between(self, rows: np.ndarray, first: Any, second: Any) -> np.ndarray:
        """The distances between the rows with these numbers, which broadcast."""
        rows, pairs = np.ascontiguousarray(rows, np.float64), np.stack(np.broadcast_arrays(first, second), -1)
        distances = np.empty(pairs.shape[:-1])
        flat, out = np.ascontiguousarray(pairs, np.int64).reshape(-1, 2), distances.reshape(-1)
        measure_pairs, start = _measure_pairs.compiled, 0
        while start < len(out):
            at = slice(
                start, start + (int(_SECONDS_AT_ONCE / self.seconds) + 1 if self.seconds else _FIRST_CALLS)
            )
            began = time.perf_counter()
            measure_pairs(self.address, self._columns, rows, flat[at], out[at])
            self.seconds, start = (time.perf_counter() - began) / len(out[at]), at.stop
        return distances


class Function:
    """What a user gave as `metric`. Numba fixes the globals that it reads, so each handle compiles it."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self._compiled: dict[tuple[int, str], Compiled] = {}

    def compiled(self, columns: int, dtype: str) -> Compiled:
        return self._compiled.get((columns, dtype)) or self._compiled.setdefault(
            (columns, dtype), Compiled(self.source, columns, np.dtype(dtype))
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Function, (self.source,)


def function_of(metric: Any) -> Function | None:
    """From an argument that is a function or None."""
    if isinstance(metric, Function | None):
        return metric
    if not callable(metric):
        raise InvalidInputError(f"Here metric= takes only the function that the build had, not {metric!r}")
    return Function(metric)
