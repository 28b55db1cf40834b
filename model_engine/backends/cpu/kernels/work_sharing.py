"""Work stealing: how threads share a program's kernel calls, with the atomics and the waits that this needs.

The calling thread runs the calls in order. It posts each as the job, an array of words that all threads see, with its
units cut into a queue for each thread. A thread takes from the front of its own queue, which keeps its reads in
sequence, and then steals from the others. So the caller waits only for units that some thread has begun, never for a
worker to wake, and a slow or busy core just does less. Which thread computes a unit changes none of its bits.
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
# The columns of a table of kernel calls.
FUNCTION, OPERANDS, UNITS, UNITS_PER_ROW, SPENT_NS = range(5)

# The words of the job. Those that different threads write lie two cache lines apart, against false sharing.
_SPACING = 16
_FUNCTION, _OPERANDS, _STEP, _UNITS, _THREADS = range(5)
_DONE, _FIRST_QUEUE = _SPACING, 2 * _SPACING

_SPIN_NS = 20_000  # a waiting thread then yields, since the thread that it waits for may need this very core
_YIELD_NS = 3_000_000  # it sleeps only after this long, which bridges the Python between two steps


@intrinsic
def load_acquire(_: Any, word: Any) -> Emitter:
    """Reads the word, and makes visible whatever was written before its `store_release`."""
    return types.int64(word), lambda _, builder, __, args: builder.load_atomic(args[0], "acquire", 8)


@intrinsic
def store_release(_: Any, word: Any, value: Any) -> Emitter:
    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> None:
        builder.store_atomic(args[1], args[0], "release", 8)

    return types.void(word, types.int64), emit


@intrinsic
def atomic_add(_: Any, word: Any, amount: Any) -> Emitter:
    return types.int64(word, types.int64), lambda _, builder, __, args: builder.atomic_rmw("add", *args, "acq_rel")


@intrinsic
def compare_and_swap(_: Any, word: Any, old: Any, new: Any) -> Emitter:
    """Writes `new` if the word still is `old`, and returns whether it was."""

    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> Any:
        return builder.extract_value(builder.cmpxchg(*args, "acq_rel", "acquire"), 1)

    return types.boolean(word, types.int64, types.int64), emit


@intrinsic
def call_kernel(_: Any, function: Any, operands: Any, step: Any, first: Any, end: Any) -> Emitter:
    """Calls the kernel at address `function`. `operands` and `step` are the addresses of its two structs."""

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
    """Tells the core that this thread is spinning."""

    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> None:
        if INSTRUCTION_SET == "neon":  # `yield` does nothing on a core with one thread, but `isb` waits a little
            call(builder, "llvm.aarch64.isb", ir.VoidType(), INT32(15))
        else:
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), emit


@intrinsic
def sched_yield(_: Any) -> Emitter:
    return types.int32(), lambda _, builder, __, args: call(builder, "sched_yield", INT32)


@intrinsic
def sleep_us(_: Any, microseconds: Any) -> Emitter:
    return types.int32(types.int32), lambda _, builder, __, args: call(builder, "usleep", INT32, *args)


def job_words(threads: int) -> int:
    return _FIRST_QUEUE + threads * _SPACING


@routine
def _work(job: Pointer, thread: int, threads: int) -> bool:
    """Runs units from this thread's queue and then from the others, and returns whether it found any."""
    found = False
    for turn in range(threads):
        queue = (thread + turn) % threads
        counter = advance(job, _FIRST_QUEUE + queue * _SPACING)
        left = load_acquire(counter)
        while left > 0:
            taken = max(1, left // 3)
            if compare_and_swap(counter, left, left - taken):  # the job cannot change until these units are done
                first = job[_UNITS] * (queue + 1) // job[_THREADS] - left
                call_kernel(job[_FUNCTION], job[_OPERANDS], job[_STEP], first, first + taken)
                atomic_add(advance(job, _DONE), taken)
                found = True
            left = load_acquire(counter)
    return found


@routine
def _wait(waited_ns: int) -> None:
    if waited_ns < _SPIN_NS:
        pause()
    elif waited_ns < _YIELD_NS:
        sched_yield()
    else:
        sleep_us(20)


@routine
def _run_job(job: Pointer, function: int, operands: int, step: int, units: int, threads: int) -> None:
    job[_FUNCTION], job[_OPERANDS], job[_STEP], job[_UNITS], job[_DONE] = function, operands, step, units, 0
    for queue in range(threads):
        count = units * (queue + 1) // threads - units * queue // threads
        store_release(advance(job, _FIRST_QUEUE + queue * _SPACING), count)
    _work(job, 0, threads)
    since_ns = clock_ns()
    while load_acquire(advance(job, _DONE)) < units:
        _wait(clock_ns() - since_ns)


@entry("i8(i8[::1], i8[:, ::1], i8, i8, i8, i8, i8)")
def run_calls(job: Indices, table: Indices, start: int, step: int, rows: int, threads: int, slice_ns: int) -> int:
    """Runs the table's calls from `start` on until `slice_ns` has passed, and returns the index of the next call."""
    store_release(address(job, _THREADS), threads)
    began_ns = now_ns = clock_ns()
    index = start
    while index < len(table) and (index == start or now_ns - began_ns < slice_ns):
        units = table[index, UNITS] + rows * table[index, UNITS_PER_ROW]
        if min(units, threads) == 1:
            call_kernel(table[index, FUNCTION], table[index, OPERANDS], step, 0, units)
        else:
            _run_job(address(job, 0), table[index, FUNCTION], table[index, OPERANDS], step, units, threads)
        before_ns, now_ns = now_ns, clock_ns()
        table[index, SPENT_NS] += now_ns - before_ns
        index += 1
    store_release(address(job, _THREADS), 0)
    return index


@entry("void(i8[::1], i8)")
def run_worker(job: Indices, thread: int) -> None:
    """Works on jobs, and returns once the caller has had no use for this thread for `_YIELD_NS`."""
    worked_ns = wanted_ns = clock_ns()
    while clock_ns() - wanted_ns < _YIELD_NS:
        threads = load_acquire(address(job, _THREADS))
        if thread < threads and _work(address(job, 0), thread, threads):
            worked_ns = clock_ns()
        else:
            _wait(clock_ns() - worked_ns)
        if thread < load_acquire(address(job, _THREADS)):
            wanted_ns = clock_ns()
