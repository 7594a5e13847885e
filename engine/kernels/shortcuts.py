"""The only use of Numba's private names. Where these have changed, `compiler` does without, more slowly.

Numba optimises and assembles each function, and then again inside every caller. Here a kernel stays LLVM
IR until its entry point is compiled. And before Numba loads cached code it imports all of its support for
NumPy, which no kernel uses.
"""

import functools
import pickle
from collections.abc import Callable
from typing import Any

from llvmlite import binding
from numba.core import codegen, compiler, compiler_machinery, serialize, typed_passes, untyped_passes
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.typing.templates import AttributeTemplate, infer_getattr

LOCK = global_compiler_lock


@functools.cache
def declare_fields(owner: type) -> None:
    """Let `owner.field` give the type of any attribute. The public way compiles a function for each."""
    members = {"key": owner, "generic_resolve": lambda _, kind, name: kind.field(name)}
    infer_getattr(type("Fields", (AttributeTemplate,), members))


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


def _compile(function: Callable[..., Any], arguments: tuple[Any, ...], result: Any, role: str) -> Any:
    flags = compiler.Flags()
    flags.error_model, flags.no_cfunc_wrapper, flags.forceinline = "numpy", True, role == "inline"
    flags.no_compile = flags.no_cpython_wrapper = role != "entry point"
    flags.release_gil = role == "entry point"
    library = _new_library(function.__name__, role == "entry point")
    contexts = cpu_target.typing_context, cpu_target.target_context
    return compiler.compile_extra(*contexts, function, arguments, result, flags, {}, library, _Pipeline)


def compile_kernel(
    function: Callable[..., Any], arguments: tuple[Any, ...], result: Any, is_inline: bool
) -> tuple[Any, Callable[..., Any]]:
    """The type of its result, and a function that emits a call to it."""
    callee = _compile(function, arguments, result, "inline" if is_inline else "kernel")

    def call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        context.add_linking_libs([callee.library, *callee.library._linking_libraries])
        return context.call_internal(builder, callee.fndesc, signature, values)

    return callee.signature.return_type, call


def compile_entry_point(
    function: Callable[..., Any], arguments: tuple[Any, ...], result: Any
) -> tuple[Callable[..., Any], bytes]:
    """What Python calls, and the same for `load`."""
    compiled = _compile(function, arguments, result, "entry point")
    (name, form, (machine_code, _)), *rest = compiled._reduce()
    # Numba keeps the IR too, for callers to inline. There are none, and loading needs only one name from it.
    stub = binding.parse_assembly(
        f'define void @"{compiled.fndesc.llvm_cpython_wrapper_name}"() {{ ret void }}'
    )
    return compiled.entry_point, serialize.dumps(((name, form, (machine_code, stub.as_bitcode())), *rest))


def load(code: bytes) -> Callable[..., Any]:
    loaded = compiler.CompileResult._rebuild(cpu_target.target_context, *pickle.loads(code))
    entry_point: Callable[..., Any] = loaded.entry_point
    return entry_point
