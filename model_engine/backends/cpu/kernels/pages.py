"""Copies whole pages between the pool and a chunk that travels.

A strip is the same part of every page of one array: its address in page 0, the distance between pages, and its size.
All three are in bytes, and multiples of a cache line. A chunk has the first strip of each page, then the second, and
so on.
"""

from typing import Any

from llvmlite import ir
from numba import types

from model_engine.backends.cpu.kernels.jit import Emitter, entry, intrinsic
from model_engine.backends.cpu.kernels.vectors import INT32, INT64, call
from model_engine.cache.state import Indices

LINE_BYTES = 64
_LINE = ir.VectorType(INT64, LINE_BYTES // 8).as_pointer()
_SIGNATURE = "void(int64[:, ::1], int64[::1], int64)"


@intrinsic
def _stream_line(_: Any, target: Any, source: Any) -> Emitter:
    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> None:
        to, from_ = (builder.inttoptr(address, _LINE) for address in args)
        store = builder.store(builder.load(from_, align=1), to, LINE_BYTES)
        store.set_metadata("nontemporal", builder.module.add_metadata([INT32(1)]))

    return types.void(types.int64, types.int64), emit


@intrinsic
def _copy(_: Any, target: Any, source: Any, size: Any) -> Emitter:
    return types.int64(*[types.int64] * 3), lambda _, builder, __, args: call(builder, "memcpy", INT64, *args)


@intrinsic
def _fence(_: Any) -> Emitter:
    def emit(context: Any, builder: Any, signature: Any, args: list[Any]) -> None:
        builder.fence("seq_cst")

    return types.void(), emit


@entry(_SIGNATURE)
def read_pages(strips: Indices, pages: Indices, chunk: int) -> None:
    for start, stride, size in strips:
        for page in pages:
            _copy(chunk, start + page * stride, size)
            chunk += size


@entry(_SIGNATURE)
def write_pages(strips: Indices, pages: Indices, chunk: int) -> None:
    """Past the cache, since an ordinary store first fetches the line that it overwrites."""
    for start, stride, size in strips:
        for page in pages:
            for at in range(0, size, LINE_BYTES):
                _stream_line(start + page * stride + at, chunk + at)
            chunk += size
    _fence()  # or other cores need not see such stores
