"""Each Triton kernel against the reference: in the interpreter, or on the GPU under `make test-gpu`."""

import numpy as np
import pytest
import torch

from baton_common.protocol.sampling_params import SamplingParams
from model_engine.backends.interface import ActivationKind, AttentionOptions, Routing
from model_engine.backends.reference import activated
from model_engine.backends.reference.routing import route
from model_engine.cache.state import LayerCacheSpec
from model_engine.sampling import sampler
from model_engine.sampling.logits_processors import LogitsEdits, TokenAmounts
from model_engine.weights import WeightPrecision
from tests.support.devices import CUDA_DEVICE

pytest.importorskip("triton")
from model_engine.backends.cuda.check import (
    AttentionCheck,
    ExpertsCheck,
    KvCopyCheck,
    MatmulCheck,
    RandomMatrix,
    RecurrenceCheck,
)
from model_engine.backends.cuda.formats import MatrixFormat
from model_engine.backends.cuda.kernels import experts, kv_copy, rowwise, sampling
from model_engine.backends.cuda.kernels import logits as logits_kernels
from model_engine.backends.cuda.tiles import MatmulShape

DEVICE = torch.device(CUDA_DEVICE)
FORMATS = {str(each): MatrixFormat(each) for each in WeightPrecision}
FORMATS["fp8"] = MatrixFormat(WeightPrecision.FLOAT16, is_fp8=True)


def attention(heads, kv_heads, size, page_size, window=None, sinks=False, biases=False, **options):
    state = LayerCacheSpec.attention("", kv_heads, size)._replace(window=window)
    return AttentionCheck(state, heads, AttentionOptions(**options), sinks, biases, page_size)


def mixture(form, kind, total, top_k, biased=False):
    inputs, outputs = RandomMatrix(FORMATS[form], 88, 96, biased), RandomMatrix(FORMATS[form], 70, 160, biased)
    return ExpertsCheck(inputs, outputs, (kind, 1.5), Routing(top_k), total)


CHECKS = {
    "uneven heads": attention(6, 2, 10, 7),
    "a head for each key": attention(2, 2, 64, 32),
    "a window": attention(3, 1, 24, 16, window=21),
    "wide heads": attention(2, 1, 256, 1, window=70),
    "sinks and a cap": attention(2, 1, 16, 16, sinks=True, scale=0.4, soft_cap=2.0),
    "an image, on another layer's KV": attention(2, 1, 16, 16, window=21, bidirectional=True, stores_kv=False),
    "distance biases": attention(2, 2, 16, 16, biases=True, bidirectional=True),
    "latents, for more heads than a tile holds": attention(18, 1, 130, 16, window=30, latent=True),
    "experts": mixture("bfloat16", ActivationKind.CLAMPED_SWIGLU, 7, 3, biased=True),
    "quantized experts": mixture("mxfp4", ActivationKind.SILU, 2, 1),
    "convolution": RecurrenceCheck("convolve", (300,), (3, 300), ((4, 300),)),
    "short convolution": RecurrenceCheck("convolve", (20,), (1, 20), ((2, 20),)),
    "delta rule": RecurrenceCheck("delta_rule", (2 * 20 + 2 * 40, 4), (2, 20, 40), ((2,), (2,))),
    "KV copies": KvCopyCheck(),
}


def random(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape, np.float32)).to(DEVICE)


@pytest.mark.parametrize("case", CHECKS)
def test_a_kernel_follows_the_reference_and_not_the_batch(case):
    assert CHECKS[case].fault(DEVICE) is None


@pytest.mark.parametrize("name", FORMATS)
def test_every_tile_multiplies_each_format_to_the_same_right_bits(name):
    form = FORMATS[name]
    depth = 256 if form.precision.is_k_quant or form.precision.is_rotated else 160
    first, *others = MatmulShape(4096, form.padded(depth), getattr(torch, form.dtype), form.bits > 0).all_tiles()
    gate = ActivationKind.GELU_TANH if form.bits % 2 else None
    for tile in others if not form.bits else others[-1:]:
        assert MatmulCheck(RandomMatrix(form, 70, depth, is_biased=True), gate, (tile, first)).fault(DEVICE) is None


@pytest.mark.parametrize("kind", ActivationKind)
def test_each_activation_follows_the_reference_and_keeps_a_nan(kind):
    x, times = 4 * random(2, 1100), 2 * random(2, 1100, seed=1)
    x[0, :3] = torch.tensor([torch.nan, -200, 200])
    out = rowwise.activate(x, times, rowwise.KernelActivation.of(kind, 1.5), torch.float32)
    torch.testing.assert_close(out, activated(kind, 1.5, x, times), atol=1e-4, rtol=1e-4, equal_nan=True)


def test_a_norm_joins_a_sum_and_the_norm_after_it():
    x, residual, (scale, bias) = 3 + random(3, 700), random(3, 700, seed=1), random(2, 700, seed=2)
    total, normed = rowwise.add_normalized(
        x, rowwise.Norm(scale, bias, 0.5), residual, rowwise.Norm(scale, None, 0.1), torch.bfloat16
    )
    expected = residual + torch.nn.functional.layer_norm(x, [700], scale, bias, 0.5)
    torch.testing.assert_close(total, expected)
    torch.testing.assert_close(normed, torch.nn.functional.rms_norm(expected, [700], scale, 0.1).bfloat16())


@pytest.mark.parametrize(
    "routing", [Routing(3, normalized=False), Routing(4, sigmoid=True, scale=1.5, groups=4, top_groups=2)]
)
def test_rows_choose_their_experts_as_in_the_reference(routing):
    logits, (biases, scales) = random(6, 20), random(2, 20, seed=1) / 10
    logits[0], biases[:9], logits[1, 3] = 0, 0, torch.nan  # ties
    choices = experts.choose(logits, routing, biases, scales, range(20))
    chosen, weights = route(logits, routing, biases, scales)
    finite = [0, 2, 3, 4, 5]
    assert choices.experts[finite].tolist() == chosen[finite].tolist()
    torch.testing.assert_close(choices.weights[finite], weights[finite])
    assert choices.counts.tolist() == choices.experts.flatten().bincount(minlength=20).tolist()


@pytest.mark.parametrize("size", [40, pytest.param(20_003, marks=pytest.mark.slow)])
def test_the_sampling_kernel_picks_what_the_definition_does(size):
    numbers = np.random.default_rng(0)
    logits, specs = numbers.normal(0, 3, (30, size)).astype(np.float32), []
    for position in range(len(logits)):
        options = [numbers.choice(each).item() for each in ([0, 0.3, 1, 2], [0, 0, 2, 30, 9000], [1, 0.95, 0.3, 0])]
        params = SamplingParams(*options, seed=2**64 - 1 - position, min_p=position % 3 / 100)
        specs.append(sampler.SampleSpec(params, position))
    logits[0, -5], logits[1, 7], logits[2], logits[3, ::2] = np.nan, np.inf, -np.inf, -np.inf
    logits[4, [-3, 9, 10]], specs[4] = 50, sampler.SampleSpec(SamplingParams(temperature=0), 0)
    logits[5:10], logits[10:14, 3:] = logits[5:10].round(), -np.inf  # ties, and fewer tokens than top-k
    logits[14:20, 5::8192] += 15  # the best tokens share a lane
    specs[14:20] = [sampler.SampleSpec(SamplingParams(50, top_k=2, seed=seed), 0) for seed in range(6)]
    expected = list(map(sampler.sample, logits, specs))
    assert (expected[:3], expected[4]) == ([None] * 3, 9)
    assert list(sampling.sample(torch.from_numpy(logits).to(DEVICE), specs)) == expected


def test_logits_are_edited_to_the_bits_of_the_definition():
    size, numbers = 9001, np.random.default_rng(0)

    def amounts(count, low, high):
        return TokenAmounts(numbers.permutation(size)[:count], numbers.uniform(low, high, count))

    only_stops = np.packbits(np.isin(np.arange(size + 50), [3, 8999]), bitorder="little").tobytes()
    edits = {
        0: LogitsEdits(amounts(3000, -5, 5), amounts(3000, 0.5, 2), amounts(3000, 0, 2), numbers.bytes(size // 8 + 1)),
        2: LogitsEdits(divisors=amounts(size, 1e-300, 2e-300), stop_ids=np.array([3, 8999])),
        3: LogitsEdits(allowed=only_stops, stop_ids=np.array([3, 8999])),
    }
    logits = random(4, size)
    logits[2, :9], logits[0, 10:20] = -torch.inf, torch.nan
    expected = logits.cpu().numpy().copy()
    for row, each in edits.items():
        each.apply(expected[row])
    assert np.isfinite(expected[3]).sum() == 2
    np.testing.assert_array_equal(logits_kernels.edited(logits, edits).cpu().numpy(), expected)


def test_logprobs_follow_the_definition():
    logits, token_ids, counts = (3 * random(6, 9001)).round(), [5, 9000, 7, 1, 2, -1], {0: 4, 1: 0, 2: 3, 4: 1, 5: 1}
    logits[2, 2:], logits[4, 8500] = -torch.inf, torch.nan
    *found, not_finite, unsampled = logits_kernels.logprobs(logits, torch.tensor(token_ids, device=DEVICE), counts)
    assert not_finite is unsampled is None
    for row, (logprob, top) in enumerate(found):
        expected = sampler.logprobs_of(logits[row].cpu().numpy(), token_ids[row], counts[row])
        assert logprob == pytest.approx(expected.logprob, abs=1e-4)
        np.testing.assert_allclose(top, expected.top, atol=1e-4)


def test_the_checksum_notices_a_changed_bit_and_swapped_words():
    chunk = random(20_000).view(torch.uint8)
    changed, swapped = chunk.clone(), chunk.view(torch.int32).roll(1).view(torch.uint8)
    changed[-1] ^= 128
    sums = [kv_copy.checksum(each, DEVICE).item() for each in (chunk, chunk.clone(), changed, swapped)]
    assert sums[0] == sums[1]
    assert len(set(sums)) == 3
