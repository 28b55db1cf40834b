"""What compiled code needs in order to share work between threads: atomic words, a clock, and ways to wait.

How threads share a program's work.

The leader runs the instructions in order. It cuts each one's units into a lot for each thread, and posts them on a
board. A thread takes from the front of its own lot, which keeps its reads in sequence, and then from the others'. So
the leader waits only for units that somebody has begun, never for a helper to turn up, and a slow or busy core just
does less. Who computes a unit changes none of its bits.
"""

import time
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from model_engine.backends.cpu.kernels.jit import Emitter, Pointer, entry, intrinsic, routine
from model_engine.backends.cpu.kernels.vectors import INT32, INT64, address, advance, call
from model_engine.backends.cpu.target import INSTRUCTION_SET
from model_engine.cache.state import Indices

_ADDRESS = ir.IntType(8).as_pointer()
_KERNEL = ir.FunctionType(ir.VoidType(), [_ADDRESS, _ADDRESS, INT64, INT64])
# The columns of a program's table.
FUNCTION, OPERANDS, UNITS, UNITS_PER_ROW, SPENT_NS = range(5)

# The board's words. Those that threads write apart lie a pair of cache lines apart.
_APART = 16
_FUNCTION, _OPERANDS, _STEP, _UNITS, _THREADS = range(5)
_DONE, _FIRST_LOT = _APART, 2 * _APART

_SPIN_NS = 20_000  # after that, the thread that is waited for may be waiting for this very core
_PATIENCE_NS = 3_000_000  # then it sleeps; this bridges the Python between two steps


@intrinsic
def acquire(_: Any, word: Any) -> Emitter:
    """Reads the word, and with it whatever was written before its `release`."""
    return types.int64(word), lambda _, builder, __, args: builder.load_atomic(args[0], "acquire", 8)


@intrinsic
def release(_: Any, word: Any, value: Any) -> Emitter:
    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> None:
        builder.store_atomic(args[1], args[0], "release", 8)

    return types.void(word, types.int64), emit


@intrinsic
def increase(_: Any, word: Any, amount: Any) -> Emitter:
    return types.int64(word, types.int64), lambda _, builder, __, args: builder.atomic_rmw("add", *args, "acq_rel")


@intrinsic
def exchange(_: Any, word: Any, old: Any, new: Any) -> Emitter:
    """Writes `new` if the word still is `old`, and says whether it was."""

    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> Any:
        return builder.extract_value(builder.cmpxchg(*args, "acq_rel", "acquire"), 1)

    return types.boolean(word, types.int64, types.int64), emit


@intrinsic
def call_kernel(_: Any, function: Any, operands: Any, step: Any, first: Any, end: Any) -> Emitter:
    """The first three are addresses."""

    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> None:
        records = [builder.inttoptr(address, _ADDRESS) for address in args[1:3]]
        builder.call(builder.inttoptr(args[0], _KERNEL.as_pointer()), [*records, *args[3:]])

    return types.void(*[types.int64] * 5), emit


@intrinsic
def clock_ns(_: Any) -> Emitter:
    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> Any:
        moment = cgutils.alloca_once(builder, ir.ArrayType(INT64, 2))
        call(builder, "clock_gettime", INT32, INT32(time.CLOCK_MONOTONIC), moment)
        seconds, nanoseconds = cgutils.unpack_tuple(builder, builder.load(moment), 2)
        return builder.add(builder.mul(seconds, INT64(10**9)), nanoseconds)

    return types.int64(), emit


@intrinsic
def pause(_: Any) -> Emitter:
    """Tells the core that this thread only waits."""

    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> None:
        if INSTRUCTION_SET != "neon":
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), emit


@intrinsic
def give_way(_: Any) -> Emitter:
    """Lets another thread have this core, if one wants it."""
    return types.int32(), lambda _, builder, __, args: call(builder, "sched_yield", INT32)


@intrinsic
def sleep_us(_: Any, microseconds: Any) -> Emitter:
    return types.int32(types.int32), lambda _, builder, __, args: call(builder, "usleep", INT32, *args)


def board_words(threads: int) -> int:
    return _FIRST_LOT + threads * _APART


@routine
def _work(board: Pointer, thread: int, threads: int) -> bool:
    """Says whether it found any."""
    found = False
    for turn in range(threads):
        lot = (thread + turn) % threads
        left_in_lot = advance(board, _FIRST_LOT + lot * _APART)
        left = acquire(left_in_lot)
        while left > 0:
            taken = max(1, left // 3)
            if exchange(left_in_lot, left, left - taken):  # now the posted work cannot change until these are done
                first = board[_UNITS] * (lot + 1) // board[_THREADS] - left
                call_kernel(board[_FUNCTION], board[_OPERANDS], board[_STEP], first, first + taken)
                increase(advance(board, _DONE), taken)
                found = True
            left = acquire(left_in_lot)
    return found


@routine
def _wait(waited_ns: int) -> None:
    if waited_ns < _SPIN_NS:
        pause()
    elif waited_ns < _PATIENCE_NS:
        give_way()
    else:
        sleep_us(20)


@routine
def _share(board: Pointer, function: int, operands: int, step: int, units: int, threads: int) -> None:
    board[_FUNCTION], board[_OPERANDS], board[_STEP], board[_UNITS], board[_DONE] = function, operands, step, units, 0
    for lot in range(threads):
        release(advance(board, _FIRST_LOT + lot * _APART), units * (lot + 1) // threads - units * lot // threads)
    _work(board, 0, threads)
    since_ns = clock_ns()
    while acquire(advance(board, _DONE)) < units:
        _wait(clock_ns() - since_ns)


@entry("i8(i8[::1], i8[:, ::1], i8, i8, i8, i8, i8)")
def lead(board: Indices, table: Indices, start: int, step: int, rows: int, threads: int, slice_ns: int) -> int:
    """Runs instructions from `start` on until the time is up, and returns the next one."""
    release(address(board, _THREADS), threads)
    began_ns = now_ns = clock_ns()
    index = start
    while index < len(table) and (index == start or now_ns - began_ns < slice_ns):
        units = table[index, UNITS] + rows * table[index, UNITS_PER_ROW]
        if min(units, threads) == 1:
            call_kernel(table[index, FUNCTION], table[index, OPERANDS], step, 0, units)
        else:
            _share(address(board, 0), table[index, FUNCTION], table[index, OPERANDS], step, units, threads)
        before_ns, now_ns = now_ns, clock_ns()
        table[index, SPENT_NS] += now_ns - before_ns
        index += 1
    release(address(board, _THREADS), 0)
    return index


@entry("void(i8[::1], i8)")
def assist(board: Indices, thread: int) -> None:
    """Returns once the leader has had no use for this thread for a while."""
    worked_ns = wanted_ns = clock_ns()
    while clock_ns() - wanted_ns < _PATIENCE_NS:
        threads = acquire(address(board, _THREADS))
        if thread < threads and _work(address(board, 0), thread, threads):
            worked_ns = clock_ns()
        else:
            _wait(clock_ns() - worked_ns)
        if thread < acquire(address(board, _THREADS)):
            wanted_ns = clock_ns()
