"""Compiles each kernel for a GPU in place of launching it, at real models' sizes, and prints the shared memory of each.

python -m tests.support.ahead_of_time CAPABILITY SHARED_BYTES
"""

import json
import re
import sys
from collections import defaultdict
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from baton_common.protocol.sampling_params import SamplingParams
from model_engine.backends.cuda import check
from model_engine.backends.cuda.formats import MatrixFormat, MatrixSpec
from model_engine.backends.cuda.kernels import experts, heads, logits, matmul, rowwise, sampling
from model_engine.backends.interface import ActivationKind, AttentionOptions, Routing
from model_engine.cache.state import LayerCacheSpec
from model_engine.sampling.logits_processors import LogitsEdits
from model_engine.sampling.sampler import SampleSpec
from model_engine.weights import WeightPrecision, WeightSpec

CPU = torch.device("cpu")


def pretend(capability, shared_bytes, on_compiled):
    def compile_instead(kernel, *values, grid, warmup, **options):
        """With its arguments bound as a launch would bind them."""
        backend = make_backend(target)
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        _, types, constants, attributes = kernel._pack_args(backend, options, *bind(*values, **options))
        on_compiled(kernel.__name__, triton.compile(ASTSource(kernel, types, constants, attributes), target, options))

    target, properties = (
        GPUTarget("cuda", capability, 32),
        {"multiprocessor_count": 132, "max_shared_mem": shared_bytes},
    )
    utils = SimpleNamespace(get_device_properties=lambda _: properties)
    gpu = SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, utils=utils)
    triton.runtime.driver.set_active(gpu)
    JITFunction.run = compile_instead


def attention(count, kv_heads, size, window=None, sinks=False, biases=False, **options):
    state = LayerCacheSpec.attention("", kv_heads, size)._replace(window=window)
    return check.AttentionCheck(state, count, AttentionOptions(**options), sinks, biases, 32)


def matmuls(form, width, depth, gate=None):
    return check.MatmulCheck.of(MatrixSpec((WeightSpec("", (width, depth)),), form), gate)


def real_checks():
    formats = {str(each): MatrixFormat(each) for each in WeightPrecision}
    yield from matmuls(formats["bfloat16"], 4096, 4096)
    yield from matmuls(formats["bfloat16"], 28672, 4096, ActivationKind.SILU)
    for form in (
        *map(formats.get, ["float32", "int8", "int5", "q4_k", "q6_k"]),
        MatrixFormat(WeightPrecision.FLOAT16, True),
    ):
        yield from matmuls(form, 4096, 4096)
    yield from (attention(*shape) for shape in [(32, 8, 128), (8, 2, 256), (12, 12, 72), (16, 2, 512)])
    yield attention(64, 8, 64, window=48, sinks=True, soft_cap=50.0, bidirectional=True)
    yield attention(12, 12, 64, biases=True, bidirectional=True)
    yield attention(128, 1, 288, latent=True)
    for form, routing in (("mxfp4", Routing(4)), ("bfloat16", Routing(8, sigmoid=True, groups=8, top_groups=4))):
        matrix = check.RandomMatrix(formats[form], 256, 2880, is_biased=True)
        yield check.ExpertsCheck(matrix, matrix, (ActivationKind.CLAMPED_SWIGLU, 7.0), routing, 256)
    yield check.RecurrenceCheck("convolve", (6144,), (3, 6144), ((4, 6144),))
    yield check.RecurrenceCheck("delta_rule", (6144, 32), (16, 128, 128), ((16,), (16,)))
    yield check.KvCopyCheck()


def launch_the_rest():
    x, vector, indices = torch.zeros(2, 8192), torch.zeros(8192), torch.zeros(6, dtype=torch.int32)
    norm = rowwise.Norm(vector, vector, 1e-6)
    rowwise.add_normalized(x, norm, x, norm._replace(bias=None), torch.bfloat16)
    for kind in ActivationKind:
        rowwise.activate(x, x, rowwise.KernelActivation.of(kind, 7.0), torch.bfloat16)
    changes = 128, [heads.HeadNorm(vector[:128], 1e-6, range(40))], heads.Rope(vector, indices, 64, 64, 40, indices)
    heads.change_heads(x, *changes)
    heads.store_kv(x, *changes, 32, 0.1, x.half(), indices)
    experts.add_up(x, experts.choose(x[:, :128], Routing(8), vector, vector, range(128)), x)
    table, _ = check.RandomMatrix(MatrixFormat(WeightPrecision.Q6_K), 16, 4096).create(CPU)
    matmul.look_up(table, indices.long(), 4096)
    row = torch.zeros(1, 248_320)
    token_ids = sampling.sample(logits.edited(row, {0: LogitsEdits()}), [SampleSpec(SamplingParams(), 0)])
    logits.logprobs(row, token_ids.on_device, {0: 5})


def note(name, compiled):
    """A kernel that may start early must touch no memory before it has waited for the one before it."""
    first = re.search(r"griddepcontrol\.wait|(ld|st|atom|red)\.[\w.:]*global|cp\.async", compiled.asm["ptx"])[0]
    assert (first == "griddepcontrol.wait") == compiled.metadata.launch_pdl, name
    report[name].append(compiled.metadata.shared)


if __name__ == "__main__":
    report = defaultdict(list)
    pretend(*map(int, sys.argv[1:]), note)
    launch_the_rest()
    for each in real_checks():
        each.fault(CPU)
    print(json.dumps(report))
