"""How Python functions become machine code.

- An *entry point* is called from Python. It is compiled on first use, cached on disk, and runs
  without the GIL.
- A *kernel* is called only from compiled code. Numba would optimise and assemble each one, and then
  again inside every caller; here a kernel stays LLVM IR until its entry point is compiled.
- An *instruction* emits a few lines of LLVM IR in place.

Nothing compiled allocates memory or counts references: callers own every buffer.
"""

import functools
import gc
import hashlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from llvmlite import binding, ir
from numba import config, types
from numba.core import caching, cgutils, codegen, compiler, compiler_machinery, typed_passes, untyped_passes
from numba.core.compiler_lock import global_compiler_lock
from numba.core.imputils import lower_builtin
from numba.core.registry import cpu_target
from numba.core.typing import templates

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

Value = Any
"""An LLVM value."""

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()

_COMPILED_PACKAGES = (
    "trees",
    "kernels",
    "pager",
    "sketch",
    "ctree",
    "vptree",
    "segment",
    "search",
    "attributes",
)
_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean, type(None): types.none}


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
        return self.call(cgutils.get_or_insert_function(self.module, signature, name), arguments)

    def has(self, feature: str) -> bool:
        """Whether the CPU being compiled for has this feature. Using one that it lacks is fatal."""
        return f"+{feature}" in self.context.codegen().magic_tuple()[2].split(",")


def _register(function: Callable[..., Any], typer: Callable[..., Any], lowerer: Callable[..., Any]) -> None:
    """Let compiled code call `function`. Scalar arguments are converted as their annotations say."""

    def generic(_: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        declared = [each for name, each in function.__annotations__.items() if name != "return"]
        pairs = zip(declared[len(declared) - len(arguments) :], arguments, strict=True)
        converted = tuple(numba_type(wanted) or types.unliteral(given) for wanted, given in pairs)
        return typer(converted)(*converted)

    template = type(function.__name__, (templates.AbstractTemplate,), {"key": function, "generic": generic})
    templates.infer_global(function, types.Function(template))
    lower_builtin(function, types.VarArg(types.Any))(lowerer)


def _instruction(emit: Callable[..., Value], result: Callable[[tuple[Any, ...]], Any]) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
        value = emit(Emitter(context, builder, signature.args), *arguments)
        return context.get_dummy_value() if value is None else value

    _register(emit, result, lower)
    return emit


def instruction(result: type[R]) -> Callable[[Callable[Concatenate[Emitter, P], Value]], Callable[P, R]]:
    """Define an instruction that gives a `result`. Compiled code calls it without the emitter."""

    def define(emit: Callable[Concatenate[Emitter, P], Value]) -> Callable[P, R]:
        defined: Callable[P, R] = _instruction(emit, lambda _: numba_type(result))
        return defined

    return define


def effect(emit: Callable[Concatenate[Emitter, P], None]) -> Callable[P, None]:
    """Define an instruction that gives nothing."""
    defined: Callable[P, None] = _instruction(emit, lambda _: types.none)
    return defined


def same_type(emit: Callable[Concatenate[Emitter, R, P], Value]) -> Callable[Concatenate[R, P], R]:
    """Define an instruction whose result has the type of its first argument."""
    defined: Callable[Concatenate[R, P], R] = _instruction(emit, lambda arguments: arguments[0])
    return defined


def _new_library(name: str, is_entry_point: bool) -> Any:
    """A Numba code library that keeps a kernel as IR, or optimises an entry point and its kernels once."""
    generator = cpu_target.target_context.codegen()
    library = codegen.JITCodeLibrary(generator, name)

    def mark_finalized() -> None:
        library._finalized = True

    def optimise() -> None:
        # Kernels are vectors already, and their loops short: unrolling would only add branches.
        tuning = binding.create_pipeline_tuning_options(speed_level=3)
        tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
        passes = binding.create_pass_builder(generator._tm, tuning)
        passes.getModulePassManager().run(library._final_module, passes)

    library._optimize_functions = lambda module: setattr(module, "data_layout", generator._data_layout)
    if is_entry_point:
        library._optimize_final_module = optimise
        library.enable_object_caching()
    else:
        library.finalize = mark_finalized
    return library


class _Pipeline(compiler.CompilerBase):  # type: ignore[misc]
    """Numba's passes, less those for closures, arrays and objects, which kernels do not have."""

    def define_pipelines(self) -> list[Any]:
        passes = compiler_machinery.PassManager("kernel")
        for each in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            untyped_passes.IRProcessing,
            untyped_passes.GenericRewrites,
            untyped_passes.ReconstructSSA,
            typed_passes.NopythonTypeInference,
            typed_passes.PreLowerStripPhis,
            typed_passes.IRLegalization,
            typed_passes.NativeLowering,
            typed_passes.NoPythonBackend,
        ):
            passes.add_pass(each)
        passes.finalize()
        return [passes]


def _compile(function: Callable[..., Any], arguments: tuple[Any, ...], role: str) -> Any:
    flags = compiler.Flags()
    flags.error_model, flags.no_cfunc_wrapper, flags.forceinline = "numpy", True, role == "inline"
    flags.no_compile = flags.no_cpython_wrapper = role != "entry point"
    flags.release_gil = role == "entry point"
    library = _new_library(function.__name__, role == "entry point")
    result = numba_type(function.__annotations__["return"])
    contexts = cpu_target.typing_context, cpu_target.target_context
    return compiler.compile_extra(*contexts, function, arguments, result, flags, {}, library, _Pipeline)


def _define_kernel(function: F, role: str) -> F:
    compiled = functools.cache(lambda arguments: _compile(function, arguments, role))

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
        callee = compiled(signature.args)
        context.add_linking_libs([callee.library, *callee.library._linking_libraries])
        return context.call_internal(builder, callee.fndesc, signature, arguments)

    _register(function, lambda arguments: compiled(arguments).signature.return_type, lower)
    return function


def kernel(function: F) -> F:
    """Define a function that only compiled code calls."""
    return _define_kernel(function, "kernel")


def inline(function: F) -> F:
    """Define a kernel that becomes part of each caller."""
    return _define_kernel(function, "inline")


@functools.cache
def _source_digest() -> str:
    root = Path(__file__).parent.parent
    digest = hashlib.sha256()
    for package in _COMPILED_PACKAGES:
        for file in sorted((root / package).glob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def _disk_cache(function: Callable[..., Any]) -> Any:
    """Numba's cache, keyed on every kernel's source: by itself it watches one file."""
    try:
        cache = caching.FunctionCache(function)
    except RuntimeError:  # no folder can be written: compile in each process
        return caching.NullCache()
    # Numba writes its index before the code, and reuses file names. With everything in the name, a
    # save that races or is cut short cannot pair the index with another version's or CPU's code.
    target = repr((cpu_target.target_context.codegen().magic_tuple(), config.BOUNDSCHECK))
    name = (
        f"{cache._impl.filename_base}-{_source_digest()}-{hashlib.sha256(target.encode()).hexdigest()[:16]}"
    )
    cache._cache_file = caching.IndexDataCacheFile(cache.cache_path, name, _source_digest())
    # The public method first imports all of Numba's NumPy support, which these kernels do not use.
    cache.load_overload = cache._load_overload
    return cache


def _remove_stale(cache: Any, function: Callable[..., Any]) -> None:
    """Of this function's cached code, keep only what the present source made."""
    if cache.cache_path is not None:
        module = function.__module__.rpartition(".")[2]
        for file in Path(cache.cache_path).glob(f"{module}.{function.__name__}-*.nb[ci]"):
            if _source_digest() not in file.name:
                file.unlink(missing_ok=True)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Compiling makes millions of objects that all stay alive, and the collector would keep visiting them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class EntryPoint:
    """A compiled function that Python calls, with structs and contiguous arrays as its annotations say.

    An array is taken as raw memory, whatever its dtype. Safe to call from several threads.
    """

    defined: list["EntryPoint"] = []  # noqa: RUF012
    _announced = False

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.__doc__ = function.__doc__
        EntryPoint.defined.append(self)

    @functools.cached_property
    def compiled(self) -> Callable[..., Any]:
        """The machine code, to call with no dispatch on types."""
        parameters = inspect.signature(self._function).parameters.values()
        signature = tuple(numba_type(parameter.annotation) for parameter in parameters)
        with global_compiler_lock:
            cache = _disk_cache(self._function)
            self._result = cache.load_overload(signature, cpu_target.target_context)
            if self._result is None:
                self._announce()
                with _collector_paused():
                    self._result = _compile(self._function, signature, "entry point")
                with suppress(OSError):  # a full disk costs the next process a compilation, no more
                    cache.save_overload(signature, self._result)
                    _remove_stale(cache, self._function)
        code: Callable[..., Any] = self._result.entry_point
        return code

    @staticmethod
    def _announce() -> None:
        if not EntryPoint._announced and sys.stderr is not None and sys.stderr.isatty():
            print("nearpage: compiling kernels for this CPU, once per installation", file=sys.stderr)
        EntryPoint._announced = True

    def __call__(self, *arguments: Any) -> Any:
        return self.compiled(*arguments)
