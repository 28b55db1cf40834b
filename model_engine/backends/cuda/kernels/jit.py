"""Triton's decorator, with types."""

from collections.abc import Callable
from typing import Any

import triton


def jit(function: Callable[..., Any]) -> Any:
    return triton.jit(function)


def block_for(size: int) -> int:
    """A block's side is a power of two, and a product needs at least sixteen."""
    return max(16, 1 << (size - 1).bit_length())
