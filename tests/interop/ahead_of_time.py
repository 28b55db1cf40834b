"""Compiles each kernel in place of launching it, and prints the sizes: `python -m tests.interop.ahead_of_time 80`."""

import json
import sys
from collections import defaultdict
from itertools import product

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from baton_common.protocol.sampling_params import SamplingParams
from model_engine.backends.cuda import kernels
from model_engine.backends.cuda.check import STEPS, GroupedMatmulSelfTest, KernelSelfTest
from model_engine.backends.interface import AttentionOptions
from model_engine.sampling.sampler import SampleSpec

TARGET = GPUTarget("cuda", int(sys.argv[1]), 32)
report = defaultdict(list)


def compile_instead(kernel, *values, grid, warmup, **options):
    """Compiles the kernel, with its arguments bound as a launch would bind them."""
    backend = make_backend(TARGET)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    _, types, constants, attributes = kernel._pack_args(backend, options, *bind(*values, **options))
    compiled = triton.compile(ASTSource(kernel, types, constants, attributes), TARGET, options)
    report[kernel.__name__].append(
        {"cubin_bytes": len(compiled.asm["cubin"]), "shared_bytes": compiled.metadata.shared}
    )


JITFunction.run = compile_instead
shapes = (15, 5, 64), (32, 8, 128), (8, 2, 256), (12, 12, 72), (16, 2, 512)
checks = [
    KernelSelfTest("attend", ((heads + 2 * kv) * size,), (2, kv, size), (), (heads, None, AttentionOptions()))
    for heads, kv, size in shapes
]
capped = AttentionOptions(soft_cap=50.0, bidirectional=True)
checks += [
    KernelSelfTest("attend", (80 * 64,), (2, 8, 64), ((64,),), (64, 128, capped)),
    KernelSelfTest("attend", (17 * 576,), (2, 1, 288), (), (16, None, AttentionOptions(latent=True))),
    KernelSelfTest("convolve", (6144,), (3, 6144), ((4, 6144),)),
    KernelSelfTest("delta_rule", (6144, 32), (16, 128, 128), ((16,), (16,))),
]
for check, chunks in product(checks, STEPS):
    check.passes_step(chunks, torch.device("cpu"), 32)
for dtype in (torch.bfloat16, torch.float32):
    GroupedMatmulSelfTest(1024, 2880, dtype, is_biased=True).passes(torch.device("cpu"), 32)
kernels.sample(torch.zeros(1, 248_320), [SampleSpec(SamplingParams(), 0)])
print(json.dumps(report))
