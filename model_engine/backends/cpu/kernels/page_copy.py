"""Copies whole pages between the KV pool and a chunk of a KV transfer.

A strip is the same part of every page of one array: its address in page 0, the distance between pages, and its size.
All three are in bytes, and multiples of a cache line. A chunk has the first strip of each page, then the second, and
so on. The copies also add up the chunk's `block_sums`.

Stores are non-temporal. An ordinary store first fetches the line that it overwrites, and if another process has just
read that line on a core with a cache of its own, this is slower than a socket.
"""

from typing import Any

from llvmlite import ir
from numba import types

from model_engine.backends.cpu.kernels.jit import Emitter, entry, intrinsic
from model_engine.backends.cpu.kernels.vectors import INT32, INT64
from model_engine.cache.state import SUM_BLOCK_BYTES, BlockSums, Indices

LINE_BYTES = 64
_LINE = ir.VectorType(INT64, LINE_BYTES // 8).as_pointer()
_SIGNATURE = "void(int64[:, ::1], int64[::1], int64, uint64[::1])"


@intrinsic
def _copy_line(_: Any, source: Any, target: Any) -> Emitter:
    """Returns the sum of its words."""

    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> Any:
        from_, to = (builder.inttoptr(address, _LINE) for address in args)
        store = builder.store(line := builder.load(from_, align=1), to, LINE_BYTES)
        store.set_metadata("nontemporal", builder.module.add_metadata([INT32(1)]))
        add_up = builder.module.declare_intrinsic(
            "llvm.vector.reduce.add.v8i64", (), ir.FunctionType(INT64, [line.type])
        )
        return builder.call(add_up, [line])

    return types.uint64(types.int64, types.int64), emit


@intrinsic
def _fence(_: Any) -> Emitter:
    """Makes the non-temporal stores visible to other cores."""

    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> None:
        builder.fence("seq_cst")

    return types.void(), emit


@entry(_SIGNATURE)
def read_pages(strips: Indices, pages: Indices, chunk: int, sums: BlockSums) -> None:
    """Copies pages into the chunk at address `chunk`, which must begin at a cache line."""
    done = 0
    for start, stride, size in strips:
        for page in pages:
            for at in range(0, size, LINE_BYTES):
                sums[(done + at) // SUM_BLOCK_BYTES] += _copy_line(start + page * stride + at, chunk + done + at)
            done += size
    _fence()


@entry(_SIGNATURE)
def write_pages(strips: Indices, pages: Indices, chunk: int, sums: BlockSums) -> None:
    done = 0
    for start, stride, size in strips:
        for page in pages:
            for at in range(0, size, LINE_BYTES):
                sums[(done + at) // SUM_BLOCK_BYTES] += _copy_line(chunk + done + at, start + page * stride + at)
            done += size
    _fence()
