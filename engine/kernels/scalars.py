"""Single instructions on numbers. Numba's own `min`, `//` and so on add branches and compile slowly."""

from llvmlite import ir

from engine.kernels.compiler import F32, F64, I32, I64, Emitter, Value, inline, instruction, same_type


def _pick(emit: Emitter, comparison: str, a: Value, b: Value) -> Value:
    compare = emit.icmp_signed if a.type == I64 else emit.fcmp_ordered
    return emit.select(compare(comparison, a, b), a, b)


@same_type
def lesser[N: (int, float)](emit: Emitter, a: N, b: N) -> Value:
    return _pick(emit, "<", a, b)


@same_type
def greater[N: (int, float)](emit: Emitter, a: N, b: N) -> Value:
    return _pick(emit, ">", a, b)


@instruction(int)
def quotient(emit: Emitter, dividend: int, divisor: int) -> Value:
    """`dividend // divisor`, for a dividend that is not negative."""
    return emit.udiv(dividend, divisor)


@instruction(int)
def count_ones(emit: Emitter, bits: int) -> Value:
    return emit.ctpop(bits)


@instruction(int)
def lowest_one(emit: Emitter, bits: int) -> Value:
    """The index of the lowest set bit, of which there must be one."""
    return emit.cttz(bits, ir.IntType(1)(1))


@instruction(int)
def low_ones(emit: Emitter, count: int) -> Value:
    """A word whose lowest `count` bits are set. `count` may be below 0 or above 64."""
    some = emit.sub(emit.shl(I64(1), _pick(emit, ">", count, I64(0))), I64(1))
    return emit.select(emit.icmp_signed(">=", count, I64(64)), I64(-1), some)


@instruction(float)
def nearest_whole(emit: Emitter, value: float) -> Value:
    return emit.call_named("llvm.rint.f64", F64, value)


@instruction(float)
def power_of_two_below(emit: Emitter, value: float) -> Value:
    """The greatest power of two that is at most `value`, and at least 2⁻¹⁰²²."""
    exponent = emit.and_(emit.bitcast(value, I64), I64(0x7FF << 52))
    return emit.bitcast(_pick(emit, ">", exponent, I64(1 << 52)), F64)


@instruction(int)
def ranked(emit: Emitter, rank: float, payload: int) -> Value:
    """One integer that sorts by `rank`, as a float32, and then by a 32-bit payload."""
    bits = emit.bitcast(emit.fptrunc(rank, F32), I32)
    ordered = emit.xor(bits, emit.lshr(emit.ashr(bits, I32(31)), I32(1)))
    return emit.or_(emit.shl(emit.zext(ordered, I64), I64(32)), payload)


@instruction(float)
def rank_of(emit: Emitter, packed: int) -> Value:
    """The rank back, if it was not negative."""
    return emit.fpext(emit.bitcast(emit.trunc(emit.lshr(packed, I64(32)), I32), F32), F64)


@inline
def payload_of(packed: int) -> int:
    return packed & 0xFFFFFFFF


@inline
def scramble(state: int) -> int:
    """A pseudo-random integer below 2³¹, the same for the same state."""
    state = (state ^ (state >> 29)) * 0x2545F4914F6CDD1D
    return ((state ^ (state >> 32)) * 0x2545F4914F6CDD1D >> 33) & 0x7FFFFFFF
