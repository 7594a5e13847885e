"""How Python functions become machine code.

- An *entry point* is called from Python. It is compiled on first use, cached on disk, and runs
  without the GIL.
- A *kernel* is called only from compiled code.
- An *instruction* emits a few lines of LLVM IR in place.

Nothing compiled allocates memory or counts references: callers own every buffer.
"""

import functools
import gc
import inspect
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FunctionType
from typing import Any, Concatenate, cast

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, overload_attribute, type_callable

from engine.kernels import target
from engine.kernels.cache import CacheFile
from engine.kernels.fingerprint import fingerprint
from engine.system import process

try:
    from engine.kernels import shortcuts

    _lock, _takes_shortcuts = shortcuts.LOCK, True
except ImportError, AttributeError:
    _lock, _takes_shortcuts = threading.RLock(), False

# A fork waits for a compilation to end. The child would inherit LLVM halfway, and a lock with no owner.
process.at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


Value = Any
"""An LLVM value."""

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()

_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean, type(None): types.none}
_undeclared: list[Callable[[], None]] = []


def numba_type(annotation: Any) -> Any:
    """The Numba type that an annotation stands for, or None if it allows several."""
    return _SCALARS.get(annotation) or getattr(annotation, "numba_type", None)


class Emitter:
    """An LLVM IR builder, with the Numba context and argument types of the call being lowered."""

    def __init__(self, context: Any, builder: Any, argument_types: tuple[Any, ...] = ()) -> None:
        self.context, self.builder, self.types = context, builder, argument_types

    def __getattr__(self, name: str) -> Any:
        return getattr(self.builder, name)

    def call_named(self, name: str, result: Any, *arguments: Value) -> Value:
        """Call an LLVM intrinsic or a C function. By name, because an address cannot be cached."""
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.call(
            self.module.globals.get(name) or ir.Function(self.module, signature, name), arguments
        )

    def has(self, feature: str) -> bool:
        """Whether the CPU being compiled for has this feature. Using one that it lacks is fatal."""
        return target.current().has(feature)

    def variable(self, initial: Value) -> Value:
        """The address of a new local variable, which LLVM keeps in a register if it can."""
        with self.goto_entry_block():
            address = self.alloca(initial.type)
        self.store(initial, address)
        return address

    @contextmanager
    def loop(self, start: Value, end: Value, step: int = 1, is_unrolled: bool = True) -> Iterator[Value]:
        """Repeat what is emitted inside, with each index in range(start, end, step)."""
        before = self.block
        test, body, after = (self.append_basic_block(name) for name in ("test", "body", "after"))
        self.branch(test)
        self.position_at_end(test)
        index = self.phi(start.type)
        self.cbranch(self.icmp_signed("<", index, end), body, after)
        self.position_at_end(body)
        yield index
        index.add_incoming(start, before)
        index.add_incoming(self.add(index, start.type(step), flags=["nsw"]), self.block)
        back = self.branch(test)
        if not is_unrolled:
            # A loop's metadata names itself first.
            hints = self.module.add_metadata(
                [self.module.add_metadata(["llvm.loop.unroll.disable"]), self.block.name]
            )
            hints.operands = hints, hints.operands[0]
            back.set_metadata("llvm.loop", hints)
        self.position_at_end(after)

    def copy_bytes(self, source: Value, destination: Value, size: Value) -> None:
        """Between two addresses of bytes, which must not overlap."""
        self.call_named("llvm.memcpy.p0.p0.i64", ir.VoidType(), destination, source, size, ir.IntType(1)(0))


def declare(
    function: Any, patterns: list[Any], typer: Callable[..., Any], lowerer: Callable[..., Any]
) -> None:
    """Let compiled code call `function`, with an argument whose type fits each pattern.

    `typer` gives the signature for some types, or None. Numba is told only if something must be compiled.
    """

    def tell_numba() -> None:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter(f"argument{number}", kind) for number in range(len(patterns))]
        typer.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        type_callable(function)(lambda context: typer)
        lower_builtin(function, *patterns)(lowerer)

    _undeclared.append(tell_numba)


def declare_fields(owner: type, names: Iterable[str], getter: Callable[..., Value]) -> None:
    """Let compiled code name these attributes of a type whose method `field` gives their types."""

    def tell_numba() -> None:
        if _takes_shortcuts:
            shortcuts.declare_fields(owner)
        else:
            for name in names:
                _overload_field(owner, name, getter)

    _undeclared.append(tell_numba)


@functools.cache
def _overload_field(owner: type, name: str, getter: Callable[..., Value]) -> None:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Value:
        return getter(context, builder, signature.args[0], values[0], name)

    read = intrinsic(lambda typing_context, kind: (kind.field(name)(kind), lower))
    overload_attribute(owner, name)(lambda struct: struct.field(name) and (lambda struct: read(struct)))


def _declare_annotated(
    function: Any, arity: int, result: Callable[[tuple[Any, ...]], Any], lowerer: Callable[..., Any]
) -> None:
    """Scalars among the last `arity` parameters are converted as their annotations say."""

    def typer(*given: Any) -> Any:
        declared = [each for name, each in function.__annotations__.items() if name != "return"]
        pairs = zip(declared[len(declared) - arity :], given, strict=True)
        converted = tuple(numba_type(wanted) or types.unliteral(kind) for wanted, kind in pairs)
        return result(converted)(*converted)

    declare(function, [types.Any] * arity, typer, lowerer)


def _instruction(emit: Callable[..., Value], result: Callable[[tuple[Any, ...]], Any]) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
        value = emit(Emitter(context, builder, signature.args), *arguments)
        return context.get_dummy_value() if value is None else value

    _declare_annotated(emit, emit.__code__.co_argcount - 1, result, lower)
    return emit


def instruction[R, **P](
    result: type[R],
) -> Callable[[Callable[Concatenate[Emitter, P], Value]], Callable[P, R]]:
    """Define an instruction that gives a `result`. Compiled code calls it without the emitter."""

    def define(emit: Callable[Concatenate[Emitter, P], Value]) -> Callable[P, R]:
        emit.__annotations__["return"] = result  # for the fingerprint
        defined: Callable[P, R] = _instruction(emit, lambda _: numba_type(result))
        return defined

    return define


def effect[**P](emit: Callable[Concatenate[Emitter, P], None]) -> Callable[P, None]:
    """Define an instruction that gives nothing."""
    defined: Callable[P, None] = _instruction(emit, lambda _: types.none)
    return defined


def same_type[R, **P](emit: Callable[Concatenate[Emitter, R, P], Value]) -> Callable[Concatenate[R, P], R]:
    """Define an instruction whose result has the type of its first argument."""
    defined: Callable[Concatenate[R, P], R] = _instruction(emit, lambda arguments: arguments[0])
    return defined


def _define_kernel[F: Callable[..., Any]](function: F, is_inline: bool) -> F:
    @functools.cache
    def compiled(arguments: tuple[Any, ...], takes_shortcuts: bool) -> tuple[Any, Callable[..., Value]]:
        result = numba_type(function.__annotations__["return"])
        if takes_shortcuts:
            return shortcuts.compile_kernel(function, arguments, result, is_inline)
        wanted = result(*arguments) if result else arguments
        jitted = numba.njit(wanted, error_model="numpy", forceinline=is_inline)(function)

        def call(context: Any, builder: Any, signature: Any, values: Any) -> Value:
            return context.get_function(numba.typeof(jitted), signature)(builder, values)

        return jitted.nopython_signatures[0].return_type, call

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Value:
        return compiled(signature.args, _takes_shortcuts)[1](context, builder, signature, values)

    function.__dict__["is_inline"] = is_inline  # for the fingerprint
    arity = function.__code__.co_argcount
    _declare_annotated(function, arity, lambda arguments: compiled(arguments, _takes_shortcuts)[0], lower)
    return function


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Define a function that only compiled code calls."""
    return _define_kernel(function, is_inline=False)


def inline[F: Callable[..., Any]](function: F) -> F:
    """Define a kernel that becomes part of each caller."""
    return _define_kernel(function, is_inline=True)


def switch[**P, R](cases: Sequence[Callable[P, R]]) -> Callable[Concatenate[int, P], R]:
    """Define an instruction that calls one of these kernels, given its number and then its arguments."""
    result = numba_type(cases[0].__annotations__["return"]) or types.none

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Value:
        outcome = Emitter(context, builder).variable(context.get_constant_null(result))
        blocks = {case: builder.append_basic_block() for case in dict.fromkeys(cases)}
        after = builder.append_basic_block()
        table = builder.switch(values[0], blocks[cases[0]])
        for number, case in enumerate(cases):
            table.add_case(I64(number), blocks[case])
        for case, block in blocks.items():
            builder.position_at_end(block)
            callee = context.typing_context.resolve_value_type(case)
            typed = context.typing_context.resolve_function_type(callee, signature.args[1:], {})
            builder.store(context.get_function(callee, typed)(builder, values[1:]), outcome)
            builder.branch(after)
        builder.position_at_end(after)
        return builder.load(outcome)

    def chosen(*_: Any) -> Any:
        return cases  # for the fingerprint

    patterns = [types.Any] * (1 + cases[0].__code__.co_argcount)
    declare(chosen, patterns, lambda *given: result(*map(types.unliteral, given)), lower)
    return cast("Callable[Concatenate[int, P], R]", chosen)


@functools.cache
def _announce() -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        print("nearpage: compiling kernels for this CPU, once per installation", file=sys.stderr)


@contextmanager
def _compiling() -> Iterator[None]:
    while _undeclared:
        _undeclared.pop()()
    # Compiling makes millions of objects that all stay alive, and the collector would keep visiting them.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def _with_shortcuts(function: Any, arguments: tuple[Any, ...], result: Any, key: str) -> Any:
    file = CacheFile(f"{function.__module__}.{function.__name__}", key)
    if (code := file.read()) is not None:
        return shortcuts.load(code)
    _announce()
    logging.getLogger("engine").info("Compiling %s, once for this installation", function.__name__)
    with _compiling():
        entry_point, code = shortcuts.compile_entry_point(function, arguments, result)
    file.write(code)
    return entry_point


def _without_shortcuts(function: Any, arguments: tuple[Any, ...], result: Any, key: str) -> Any:
    """Numba's own cache watches only one file, so the fingerprint goes into the name that it files by."""
    renamed = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    renamed.__qualname__ = f"{function.__name__}_{key}"
    jit = functools.partial(numba.njit, renamed, error_model="numpy", nogil=True)
    signature = result(*arguments) if result else arguments
    with _compiling():
        with suppress(Exception):  # That cache raises if it is read-only or damaged. Other errors recur.
            return jit(cache=True).compile(signature)
        return jit().compile(signature)


def _machine_code(function: Callable[..., Any]) -> Any:
    global _takes_shortcuts
    annotated = {name: numba_type(each) for name, each in function.__annotations__.items()}
    result = annotated.pop("return")
    job = function, tuple(annotated.values()), result, fingerprint(function)
    if not _takes_shortcuts:
        return _without_shortcuts(*job)
    try:
        return _with_shortcuts(*job)
    except MemoryError, numba.TypingError:
        raise
    except Exception as error:
        _takes_shortcuts = False
        code = _without_shortcuts(*job)
        message = f"nearpage starts more slowly with Numba {numba.__version__}, because of {error!r}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return code


class EntryPoint:
    """A compiled function that Python calls, with structs and contiguous arrays as its annotations say.

    An array is taken as raw memory, whatever its dtype. Safe to call from several threads.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self.__doc__ = function, function.__doc__
        self._code: Callable[..., Any] | None = None

    @property
    def compiled(self) -> Callable[..., Any]:
        """The machine code, to call with no dispatch on types."""
        while self._code is None:
            with _lock:
                self._code = self._code or _machine_code(self._function)
        return self._code

    def __call__(self, *arguments: Any) -> Any:
        return (self._code or self.compiled)(*arguments)
