"""The byte product alone: exact on this CPU, and made of the right instructions on others."""

import re

import numpy as np
import pytest
from llvmlite import binding, ir

from engine.kernels import target
from engine.kernels.compiler import I64, Emitter, EntryPoint
from engine.kernels.spans import SPAN, Ints, Longs
from engine.kernels.target import Target
from engine.kernels.tiles import (
    PROBE_HEADER,
    SHIFT,
    THRESHOLD,
    TILE_ROWS,
    probe_words,
    sums_stretches,
    survivors_of_four,
    survivors_of_one,
)

ARM_LINUX, ARM_MAC, X86 = "aarch64-unknown-linux-gnu", "arm64-apple-darwin23.0.0", "x86_64-unknown-linux-gnu"


@EntryPoint
def needs_starts() -> bool:
    return sums_stretches()


@EntryPoint
def scan(tile: Ints, probes: Ints, each: int, masks: Longs) -> None:
    masks[0], masks[1], masks[2], masks[3] = survivors_of_four(tile, probes, 0, each, 2 * each, 3 * each)
    for probe in range(4):
        masks[4 + probe] = survivors_of_one(tile, probes, probe * each)


@pytest.mark.parametrize("kind", ["random", "extreme"])
@pytest.mark.parametrize("words", [1, 2, 3, 4, 5, 8, 11, 43, 256])
def test_each_row_survives_up_to_its_own_sum(words, kind):
    random = np.random.default_rng(words)
    # These tests write no starts, so a stretch must fit in 16 bits.
    low, high = (-6, 6) if needs_starts() else (-128, 127)
    rows = random.integers(0, 256, (TILE_ROWS, 4 * words)).astype(np.uint8)
    codes = random.integers(low, high + 1, (4, 4 * words)).astype(np.int8)
    if kind == "extreme":
        rows[:3], codes[:2] = [[0], [255], [128]], [[low], [high]]
    biases = random.integers(-(2**20), 2**20, TILE_ROWS).astype(np.int32)
    tile = np.vstack([biases, rows.view(np.int32).T]).ravel()
    probes = np.full((4, probe_words(4 * words)), 0 if needs_starts() else 0x7F3C91E5, np.int32)
    probes[:, SHIFT], probes[:, PROBE_HEADER : PROBE_HEADER + words] = range(4), codes.view(np.int32)
    products = codes.astype(np.int64) @ rows.T
    sums = np.maximum(biases >> np.arange(4)[:, None], biases) + products
    masks = np.zeros(8, np.uint64)
    for thresholds in np.hstack([sums, sums + 1]).T:
        probes[:, THRESHOLD] = thresholds
        scan(tile, probes, probes.shape[1], masks)
        expected = np.packbits(sums >= thresholds[:, None], axis=1, bitorder="little").view("<u8").ravel()
        assert masks.tolist() == 2 * expected.tolist()


def assembly_for(cpu, monkeypatch, emitter=survivors_of_four):
    monkeypatch.setattr(target, "current", lambda: cpu)
    module = ir.Module()
    starts = [I64] * (4 if emitter is survivors_of_four else 1)
    result = ir.ArrayType(I64, 4) if emitter is survivors_of_four else I64
    function = ir.Function(module, ir.FunctionType(result, [SPAN, SPAN, *starts]), "scan")
    emit = Emitter(None, ir.IRBuilder(function.append_basic_block()))
    emit.ret(emitter(emit, *function.args))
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
        (Target(ARM_LINUX, "neoverse-v1", "+neon,+crc,+lse,+sve"), {"usdot"}, True),
        (Target(ARM_MAC, "apple-m1", ""), {"sdot"}, True),
        (Target(ARM_MAC, "apple-m2", ""), {"usdot"}, True),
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
