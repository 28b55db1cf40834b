"""The sum over a host's ranks, by the protocol of `model_engine.parallel.shared_exchange`.

A step has two for each layer. In Python each would take about 0.1 ms, since the weights that have just streamed by have
pushed the interpreter out of the cache.
"""

from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils

from model_engine.backends.cpu.kernels.jit import Emitter, FloatsAt, IndicesAt, Pointer, intrinsic, kernel, routine
from model_engine.backends.cpu.kernels.vectors import INT32, INT64, LANES, advance, call, load, store
from model_engine.backends.cpu.kernels.work_sharing import clock_ns, sched_yield
from model_engine.backends.cpu.kernels.workspace import row_of

_POLLIN, _SLEEP_MS = 1, 1000


class AllReduceArgs(NamedTuple):
    """After the tensor come the fields of `ExchangeMemory`."""

    x: int
    width: int
    ranks: int
    buffers: FloatsAt
    distances: IndicesAt
    buffer_floats: int
    incoming: IndicesAt
    outgoing: IndicesAt
    turn: IndicesAt
    spent_ns: IndicesAt
    is_lost: IndicesAt
    spin_ns: int
    patience_ns: int


def _one_byte(function: str) -> Any:
    def operation(_: Any, pipe: Any) -> Emitter:
        def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> Any:
            word = cgutils.alloca_once_value(builder, INT64(0))
            return call(builder, function, INT64, builder.trunc(args[0], INT32), word, INT64(1))

        return types.int64(types.int64), emit

    return intrinsic(operation)


_read_byte, _write_byte = _one_byte("read"), _one_byte("write")


@intrinsic
def _poll(_: Any, request: Any, timeout_ms: Any) -> Emitter:
    """`request` is a `struct pollfd`, as one word."""

    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> Any:
        return call(builder, "poll", INT32, cgutils.alloca_once_value(builder, args[0]), INT64(1), args[1])

    return types.int32(types.int64, types.int32), emit


@routine
def _meet(op: AllReduceArgs) -> bool:
    for other in range(op.ranks - 1):
        if _write_byte(op.outgoing[other]) != 1:
            return False
    began_ns = clock_ns()
    for other in range(op.ranks - 1):
        waited_ns = 0
        while _poll(op.incoming[other] | _POLLIN << 32, _SLEEP_MS * (waited_ns > op.spin_ns)) <= 0:
            waited_ns = clock_ns() - began_ns
            if waited_ns > op.patience_ns:
                return False
            sched_yield()
        if _read_byte(op.incoming[other]) != 1:
            return False
    return True


@kernel(AllReduceArgs)
def all_reduce(operands: Pointer, steps: Pointer, first: int, end: int) -> None:
    """It is one unit of work, and computes in place."""
    op, step, began_ns = operands[0], steps[0], clock_ns()
    at_once = op.buffer_floats // op.width
    for start in range(0, step.rows, at_once):
        op.turn[0] = 1 - op.turn[0]
        rows, own = min(at_once, step.rows - start), advance(op.buffers, op.turn[0] * op.buffer_floats)
        for row in range(rows):
            x, shared = row_of(step, op.x, op.width, start + row), advance(own, row * op.width)
            for at in range(0, op.width, LANES):
                store(advance(shared, at), op.width - at, load(advance(x, at), op.width - at, 0))
        if op.is_lost[0] or not _meet(op):
            op.is_lost[0] = 1
            return
        for row in range(rows):
            x, shared = row_of(step, op.x, op.width, start + row), advance(own, row * op.width)
            for at in range(0, op.width, LANES):
                total = load(advance(shared, op.distances[0] + at), op.width - at, 0)
                for rank in range(1, op.ranks):
                    total = total + load(advance(shared, op.distances[rank] + at), op.width - at, 0)
                store(advance(x, at), op.width - at, total)
    op.spent_ns[0] += clock_ns() - began_ns
