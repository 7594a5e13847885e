"""What the machine is, and the most that it can do."""

import os
import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from llvmlite.binding import get_host_cpu_features, get_host_cpu_name
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from threadpoolctl import threadpool_info

from tools.benchmark.peers import optional
from tools.benchmark.race import timed
from tools.benchmark.results import amount
from tools.benchmark.truth import compiled

LIBRARIES = {
    "numba": "numba",
    "numpy": "numpy",
    "scipy": "scipy",
    "sklearn": "scikit-learn",
    "faiss": "faiss-cpu",
    "pykdtree": "pykdtree",
    "lancedb": "lancedb",
    "sqlite_vec": "sqlite-vec",
}
# Enough independent sums to hide the instruction's latency.
_CHAINS, _VECTOR_BYTES = 16, 64


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def process_figure(file: str, name: str) -> int:
    """A number from one of Linux's files about this process."""
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


def kernels() -> str:
    """The BLAS kernels that threadpoolctl reports, and the instructions that Faiss chose."""
    faiss = optional("faiss")
    optional("pykdtree.kdtree")  # a library's threads can be limited only once it is loaded
    pools = [pool for pool in threadpool_info() if pool["user_api"] == "blas"]
    found = sorted(f"{pool['prefix']} {pool['version']} on {pool.get('architecture')}" for pool in pools)
    return ", ".join(found + ([f"Faiss on {faiss.SIMDConfig.get_level_name()}"] if faiss else []))


def description() -> str:
    libraries = [
        f"{name} {version(name) if find_spec(module) else 'not installed'}"
        for module, name in LIBRARIES.items()
    ]
    hardware = f"{os.cpu_count()} cores ({get_host_cpu_name()}), {amount(memory_bytes())} of memory"
    system = f"{platform.system()}, Python {platform.python_version()}"
    return f"{hardware}, {system}; {', '.join(libraries)}. Kernels: {kernels()}."


def _best_on_threads(job: Callable[[Any], Any], parts: list[Any]) -> float:
    with ThreadPoolExecutor(len(parts)) as pool:
        return min(timed(lambda: list(pool.map(job, parts)))[0] for _ in range(4))


@compiled
def _total(words: np.ndarray) -> int:
    total = 0
    for place in range(len(words)):
        total += words[place]
    return total


def read_bandwidth(size: int, threads: int) -> float:
    """Bytes a second, summing an array of that size."""
    words = np.ones(size // 8, np.int64)
    return words.nbytes / _best_on_threads(_total, np.array_split(words, threads))


def _define_byte_products(_: Any, steps: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words, codes = ir.VectorType(ir.IntType(32), 16), ir.VectorType(ir.IntType(8), _VECTOR_BYTES)
        dot = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(words, [words, codes, codes]), "llvm.x86.avx512.vpdpbusd.512"
        )
        cells = [cgutils.alloca_once_value(builder, words([chain] * 16)) for chain in range(_CHAINS)]
        factor = codes([3] * _VECTOR_BYTES)
        with cgutils.for_range(builder, arguments[0]):
            for cell in cells:
                builder.store(builder.call(dot, [builder.load(cell), factor, factor]), cell)
        total = words([0] * 16)
        for cell in cells:
            total = builder.add(total, builder.load(cell))
        return builder.extract_element(total, ir.IntType(32)(0))

    return types.int32(types.int64), emit


_byte_products = intrinsic(_define_byte_products)


@compiled
def _multiply(steps: int) -> Any:
    return _byte_products(steps)


def byte_product_rate(threads: int) -> float | None:
    """Byte multiply-adds a second, on registers alone. None without AVX-512 VNNI."""
    if not get_host_cpu_features().get("avx512vnni"):
        return None
    steps = 20_000_000
    return threads * steps * _CHAINS * _VECTOR_BYTES / _best_on_threads(_multiply, [steps] * threads)
