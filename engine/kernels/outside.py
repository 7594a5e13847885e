"""Instructions that reach outside one thread's own work: memory that threads share, and C functions."""

from llvmlite import ir

from engine.kernels.compiler import F64, I32, I64, Emitter, Value, effect, instruction
from engine.kernels.spans import ADDRESS, Bytes, Doubles, Longs, address_of


def _word(emit: Emitter, words: Value, index: Value) -> Value:
    return address_of(emit, Longs.numba_type, words, index, I64(1), I64)


@instruction(int)
def load_in_order(emit: Emitter, words: Longs, index: int) -> Value:
    """A word that another thread writes, read after every earlier load and before every later one."""
    emit.fence("acquire")
    return emit.load_atomic(_word(emit, words, index), "acquire", 8)


@instruction(bool)
def replace_atomically(emit: Emitter, words: Longs, index: int, expected: int, new: int) -> Value:
    """False if the word was not as expected. No other access moves across this one."""
    outcome = emit.cmpxchg(_word(emit, words, index), expected, new, "seq_cst", "seq_cst")
    emit.fence("release")
    return emit.extract_value(outcome, 1)


@effect
def set_atomically(emit: Emitter, words: Longs, index: int, bits: int) -> None:
    emit.atomic_rmw("or", _word(emit, words, index), bits, "monotonic")


@instruction(int)
def address_in(emit: Emitter, span: Bytes) -> Value:
    return emit.ptrtoint(emit.extract_value(span, 0), I64)


@instruction(int)
def call_at(emit: Emitter, function: int, a: int, b: int, c: int, d: int) -> Value:
    """Call a C function of up to four integers or pointers. If it returns an `int`, use only the low half."""
    return emit.call(emit.inttoptr(function, ir.FunctionType(I64, [I64] * 4).as_pointer()), [a, b, c, d])


@instruction(float)
def call_on_rows(emit: Emitter, function: int, a: Doubles, b: Doubles) -> Value:
    """Call a C function of two pointers that returns a double."""
    callee = emit.inttoptr(function, ir.FunctionType(F64, [ADDRESS] * 2).as_pointer())
    return emit.call(callee, [emit.extract_value(row, 0) for row in (a, b)])


@instruction(bool)
def signal_handler_raises(emit: Emitter, error: Longs) -> Value:
    """Let Python handle waiting signals. What a handler raises moves to `error`, as by `PyErr_Fetch`."""
    state = emit.call_named("PyGILState_Ensure", I32)
    raised = emit.icmp_signed("!=", emit.call_named("PyErr_CheckSignals", I32), I32(0))
    with emit.if_then(raised, likely=False):
        fields = (emit.bitcast(_word(emit, error, I64(n)), ADDRESS.as_pointer()) for n in range(3))
        emit.call_named("PyErr_Fetch", ir.VoidType(), *fields)
    emit.call_named("PyGILState_Release", ir.VoidType(), state)
    return raised
