"""The byte product alone: exact on this CPU, and made of the right instructions on others."""

import re

import numpy as np
import pytest
from llvmlite import binding, ir

from engine.kernels import target
from engine.kernels.compiler import I64, Emitter, EntryPoint
from engine.kernels.lanes import store
from engine.kernels.nibbles import products_of_four, products_of_one
from engine.kernels.spans import SPAN, Floats, Ints
from engine.kernels.target import Target

ARM_LINUX, ARM_MAC, X86 = "aarch64-unknown-linux-gnu", "arm64-apple-darwin23.0.0", "x86_64-unknown-linux-gnu"


@EntryPoint
def multiply(rows: Ints, words: Ints, each: int, out: Floats) -> None:
    four = products_of_four(rows, words, 1, 0, 0, each, 2 * each, 3 * each)
    for query in range(4):
        store(out, 16 * query, four[query])
        store(out, 64 + 16 * query, products_of_one(rows, words, 1, 0, query * each))


@pytest.mark.parametrize("kind", ["random", "extreme"])
@pytest.mark.parametrize("blocks", [1, 2, 3, 20])
def test_each_row_gets_its_own_sum(blocks, kind):
    random = np.random.default_rng(blocks)
    rows = random.integers(0, 16, (16, 32 * blocks)).astype(np.uint8)
    codes = random.integers(-127, 128, (4, 32 * blocks)).astype(np.int8)
    if kind == "extreme":
        rows[:2], codes[:2] = [[0], [15]], [[-127], [127]]
    firsts = random.integers(-(2**20), 2**20, (4, 1)).astype(np.int32)
    halves = rows.reshape(16, blocks, 2, 16)
    lines = (
        np.ascontiguousarray(halves[:, :, 0] | halves[:, :, 1] << 4).view(np.int32).reshape(16, -1).T.copy()
    )
    words, out = np.hstack([firsts, codes.view(np.int32)]), np.zeros((2, 4, 16), np.float32)
    multiply(lines, words, words.shape[1], out)
    assert (out == firsts + codes.astype(np.int64) @ rows.T).all()


def assembly_for(cpu, monkeypatch):
    monkeypatch.setattr(target, "current", lambda: cpu)
    module, lanes = ir.Module(), ir.VectorType(ir.FloatType(), 16)
    function = ir.Function(module, ir.FunctionType(lanes, [SPAN, SPAN, I64, I64, I64]), "scan")
    emit = Emitter(None, ir.IRBuilder(function.append_basic_block()))
    emit.ret(products_of_one(emit, *function.args))
    module.triple = cpu.triple
    parsed, machine = binding.parse_assembly(str(module)), cpu.machine()
    tuning = binding.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(parsed, passes)
    return machine.emit_assembly(parsed)


@pytest.mark.parametrize(
    ("cpu", "products", "has_crc"),
    [
        (Target(ARM_LINUX, "generic", "+neon"), set(), False),
        (Target(ARM_LINUX, "generic", "+neon,+crc,+dotprod"), {"sdot"}, True),
        (Target(ARM_LINUX, "cortex-a72", "+neon,+crc"), set(), True),
        (Target(ARM_LINUX, "neoverse-n1", "+neon,+crc,+lse"), {"sdot"}, True),
        (Target(ARM_LINUX, "neoverse-n1", "+neon,-dotprod"), set(), True),
        (Target(ARM_LINUX, "neoverse-v1", "+neon,+crc,+lse,+sve"), {"sdot"}, True),
        (Target(ARM_MAC, "apple-m1", ""), {"sdot"}, True),
        (Target(ARM_MAC, "apple-m2", ""), {"sdot"}, True),
        (Target(X86, "haswell", "+avx2"), {"vpmaddubsw"}, False),
        (Target(X86, "alderlake", "+avx2,+avxvnni"), {"vpdpbusd"}, False),
        (Target(X86, "cascadelake", "+avx2,+avx512f,+avx512bw,+avx512vnni"), {"vpdpbusd"}, False),
    ],
    ids=lambda value: value.cpu + value.features if isinstance(value, Target) else "",
)
def test_each_cpu_gets_its_own_instructions(cpu, products, has_crc, monkeypatch):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        cpu.machine()
    except RuntimeError:
        pytest.skip("this LLVM cannot compile for that CPU")
    assembly = assembly_for(cpu, monkeypatch)
    assert set(re.findall(r"\b(u?sdot|vpmaddubsw|vpdpbusd)\b", assembly)) == products
    assert cpu.has("crc") == has_crc
