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
    "napf": "napf",
    "chromadb": "chromadb",
    "lancedb": "lancedb",
    "sqlite_vec": "sqlite-vec",
}
# Enough independent sums to hide the instruction's latency.
_CHAINS = 12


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


def _vector_bytes() -> int:
    """The width of the byte product that nearpage would use here, or 0 for any but the two measured."""
    has = get_host_cpu_features().get
    return 64 if has("avx512vnni") else 32 if has("avx2") and not (has("avxvnni") or has("avx512bw")) else 0


def _define_byte_products(_: Any, steps: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        width = _vector_bytes()
        words, codes = ir.VectorType(ir.IntType(32), width // 4), ir.VectorType(ir.IntType(8), width)
        factor = codes([3] * width)

        def call(name: str, result: Any, *operands: Any) -> Any:
            kind = ir.FunctionType(result, [each.type for each in operands])
            return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)

        def step(sums: Any) -> Any:
            if width == 64:
                return call("llvm.x86.avx512.vpdpbusd.512", words, sums, factor, factor)
            shorts = ir.VectorType(ir.IntType(16), width // 2)
            products = call("llvm.x86.avx2.pmadd.ub.sw", shorts, builder.bitcast(sums, codes), factor)
            return builder.bitcast(products, words)

        cells = [
            cgutils.alloca_once_value(builder, words([chain + 1] * words.count)) for chain in range(_CHAINS)
        ]
        with cgutils.for_range(builder, arguments[0]):
            for cell in cells:
                builder.store(step(builder.load(cell)), cell)
        total = words([0] * words.count)
        for cell in cells:
            total = builder.add(total, builder.load(cell))
        return builder.extract_element(total, ir.IntType(32)(0))

    return types.int32(types.int64), emit


_byte_products = intrinsic(_define_byte_products)


@compiled
def _multiply(steps: int) -> Any:
    return _byte_products(steps)


def byte_product_rate(threads: int) -> float | None:
    """Byte multiply-adds a second, on registers alone. None unless by AVX-512 VNNI or plain AVX2."""
    if not (width := _vector_bytes()):
        return None
    steps = 20_000_000
    return threads * steps * _CHAINS * width / _best_on_threads(_multiply, [steps] * threads)
