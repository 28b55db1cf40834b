"""Decorators for the kinds of compiled function, and their types. None uses fastmath, which would reorder sums."""

import struct
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar, cast, get_type_hints

import numba
import numpy as np
from numba import extending, types
from numpy.typing import NDArray

Function = TypeVar("Function", bound=Callable[..., Any])

Floats: TypeAlias = NDArray[np.float32]
# These exist only inside compiled code.
Pointer: TypeAlias = Any
Vector: TypeAlias = Any
Rows: TypeAlias = tuple[Pointer, int]  # a matrix: its first row, and the stride between rows
Emitter: TypeAlias = tuple[Any, Callable[[Any, Any, Any, list[Any]], Any]]
# Fields of a kernel's arguments that Python fills with an array, and that the kernel sees as a pointer.
FloatsAt: TypeAlias = Annotated[Any, types.float32]
BytesAt: TypeAlias = Annotated[Any, types.uint8]
IndicesAt: TypeAlias = Annotated[Any, types.int64]
KeysAt: TypeAlias = Annotated[Any, types.uint64]


class KernelStepArgs(NamedTuple):
    """The arguments that change from one step to the next. Every kernel gets them beside its own."""

    rows: int
    # A kernel's rows may be only some of a tensor's: those of one expert. See `workspace.row_of`.
    first_row: int = 0
    tokens: int = 0
    workspace: FloatsAt = 0
    # These are as in `Batch`.
    positions: IndicesAt = 0
    rope_positions: IndicesAt = 0
    ends: IndicesAt = 0
    adapters: IndicesAt = 0
    cells: IndicesAt = 0
    pages: IndicesAt = 0  # the block tables
    tables: IndicesAt = 0  # for each kind of layer and each row, where its block table begins in `pages`
    slots: IndicesAt = 0  # for each row, its sequence's state slot


class KernelArgsStruct:
    """A named tuple, packed as the C struct that a kernel reads. It keeps the tuple's arrays alive."""

    def __init__(self, values: tuple[Any, ...]) -> None:
        self.values = values
        words = [value.ctypes.data if isinstance(value, np.ndarray) else value for value in values]
        layout = "".join("d" if isinstance(word, float) else "q" for word in words)
        self._memory = np.frombuffer(struct.pack(layout, *words), np.int64)
        self.address: int = self._memory.ctypes.data


def kernel(operands: type) -> Callable[[Callable[..., None]], Any]:
    """A kernel `(operands, step, first, end)` does that range of units of work. It is compiled or loaded at import."""
    signature = types.void(_pointer_to(operands), _pointer_to(KernelStepArgs), types.int64, types.int64)
    return cast(Callable[..., Any], numba.cfunc(signature, cache=True, error_model="numpy"))


def entry(signature: str) -> Callable[[Function], Function]:
    """A function for Python to call. It is compiled or loaded at import, and releases the GIL."""
    return cast(Callable[[Function], Function], numba.njit(signature, nogil=True, cache=True, error_model="numpy"))


def routine(function: Function) -> Function:
    """A function that only compiled code calls. It is compiled with its callers."""
    return cast(Function, numba.njit(function, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True))


def jitable(function: Function) -> Function:
    """A function that both Python and compiled code call."""
    return cast(Function, extending.register_jitable(function))


def intrinsic(function: Callable[..., Emitter]) -> Callable[..., Any]:
    """An operation in LLVM IR. The function gets the arguments' types, and returns a signature and an emitter."""
    return cast(Callable[..., Any], extending.intrinsic(prefer_literal=True)(function))


def _pointer_to(record: type) -> Any:
    numbers = {int: types.int64, float: types.float64}
    hints = get_type_hints(record, include_extras=True).values()
    fields = [numbers.get(hint) or types.CPointer(hint.__metadata__[0]) for hint in hints]
    return types.CPointer(types.BaseTuple.from_types(fields, record))
