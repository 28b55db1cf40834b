"""Helpers for the Triton kernels: a `jit` that mypy accepts, and block sizes."""

from collections.abc import Callable
from typing import Any

import triton


def jit(function: Callable[..., Any]) -> Any:
    return triton.jit(function)


def block_for(size: int) -> int:
    """The block size that holds `size` values: a power of two, and at least the 16 that `tl.dot` needs."""
    return max(16, 1 << (size - 1).bit_length())
