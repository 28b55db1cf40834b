"""What compiled code needs in order to share work between threads: atomic words, a clock, and ways to wait."""

import time
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from model_engine.backends.cpu.kernels.jit import Emitter, intrinsic
from model_engine.backends.cpu.kernels.vectors import INT32, INT64, call
from model_engine.backends.cpu.target import INSTRUCTION_SET

_ADDRESS = ir.IntType(8).as_pointer()
_KERNEL = ir.FunctionType(ir.VoidType(), [_ADDRESS, _ADDRESS, INT64, INT64])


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
