"""How the kernels are compiled and launched, and what they need to know of the GPU."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from inspect import signature
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_ONE_AT_A_TIME = threading.Lock() if INTERPRETED else nullcontext()  # the interpreter keeps its state in globals
# Triton compiles a kernel again for an integer that is 1 or a multiple of 16. These vary from step to step.
_VARYING = "rows", "has_residual", "tile_width", "entries"


class GpuLimits(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # for one program
    is_hopper: bool  # or later


@cache
def gpu_limits() -> GpuLimits:
    if INTERPRETED:
        return GpuLimits(2, 1 << 30, False)
    driver = triton.runtime.driver.active
    properties = driver.utils.get_device_properties(driver.get_current_device())
    return GpuLimits(properties["multiprocessor_count"], properties["max_shared_mem"], cuda_capability_geq(9))


def jit(function: Callable[..., Any]) -> Any:
    return triton.jit(function, do_not_specialize=[name for name in signature(function).parameters if name in _VARYING])


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """The kernel must call `await_inputs`. Whether a product joins a sum as an FMA is not left to the compiler."""
    with _ONE_AT_A_TIME:
        kernel[grid](*arguments, enable_fp_fusion=False, launch_pdl=gpu_limits().is_hopper, **options)


@jit
def await_inputs() -> None:
    """From Hopper on, a kernel starts while the one before it still runs (programmatic dependent launch).

    It may touch no memory until it has called this.
    """
    if not INTERPRETED and cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()


@jit
def dot(left: tl.tensor, right: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """The interpreter cannot multiply bfloat16, and NumPy orders a sum by its shapes, which float64 rounds away."""
    if INTERPRETED:
        wide = tl.dot(left.to(tl.float32).to(tl.float64), right.to(tl.float32).to(tl.float64), out_dtype=tl.float64)
        sums = (sums.to(tl.float64) + wide).to(tl.float32)
    else:
        sums = tl.dot(left, right, sums, input_precision="ieee")
    return sums


@jit
def rounded(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Converts float32 to the nearest. The interpreter would cut bfloat16 off."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = values.to(tl.uint32, bitcast=True)
        values = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.uint16).to(dtype, bitcast=True)
    return values.to(dtype)


@jit
def store(at: tl.tensor, values: tl.tensor, live: tl.tensor) -> None:
    tl.store(at, rounded(values, at.dtype.element_ty), live)


def block_for(size: int) -> int:
    """The block size that holds `size` values: a power of two, and at least the 16 that `tl.dot` needs."""
    return max(16, 1 << (size - 1).bit_length())


def ceil_div(size: int, block: int) -> int:
    return -(-size // block)


def new_rows(like: torch.Tensor, width: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty((like.shape[0], width), dtype=dtype, device=like.device)
