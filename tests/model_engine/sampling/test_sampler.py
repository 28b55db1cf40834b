import numpy as np
import pytest

from baton_common.checkpoint import Checkpoint
from baton_common.protocol.sampling_params import SamplingParams
from baton_common.settings import KernelBackendName, ModelSettings, NodeSettings
from model_engine.backends import create_backend
from model_engine.sampling import sampler
from model_engine.sampling.sampler import SampleSpec
from model_engine.weights import WeightLoader

CHANCES = np.array([0.05, 0.4, 0.1, 0.3, 0.15])
LOGITS = np.log(CHANCES).astype(np.float32)


@pytest.fixture(scope="module")
def cpu_sample(tiny_model, cache_dir):
    settings = NodeSettings(kernels=KernelBackendName.CPU)
    checkpoint = Checkpoint(ModelSettings(str(tiny_model), cache_dir=cache_dir))
    backend = create_backend(settings, WeightLoader(checkpoint, settings.dtype, settings.quantization), cache_dir)
    return lambda logits, spec: backend.sample(logits[None], [spec])[0]


@pytest.fixture(params=[pytest.param("definition", marks=pytest.mark.slow), "cpu"])
def sample(request, cpu_sample):
    return sampler.sample if request.param == "definition" else cpu_sample


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"top_k": 3}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_k": 99}, CHANCES),
        ({"top_p": 0.69}, [0, 0.4, 0, 0.3, 0]),
        ({"top_p": 0.71}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_k": 3, "top_p": 0.8}, [0, 0.4, 0, 0.3, 0]),
        ({"min_p": 0.3}, [0, 0.4, 0, 0.3, 0.15]),
        ({"min_p": 0.3, "temperature": 0.5}, [0, 0.16, 0, 0.09, 0]),
        ({"min_p": 1}, [0, 1, 0, 0, 0]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e6, "top_k": 2}, [0, 1, 0, 1, 0]),
        ({"temperature": 1e-40}, [0, 1, 0, 0, 0]),
    ],
    ids=str,
)
def test_samples_follow_the_distribution(sample, options, weights):
    ids = [sample(LOGITS, SampleSpec(SamplingParams(seed=1, **options), position)) for position in range(5000)]
    counts, expected = np.bincount(ids, minlength=5), 5000 * np.array(weights) / np.sum(weights)
    assert not counts[expected == 0].any()
    chi_squared = np.sum((counts - expected)[expected > 0] ** 2 / expected[expected > 0])
    assert chi_squared < 18.5  # the 99.9th percentile at four degrees of freedom


def test_the_kernel_samples_what_the_definition_does(cpu_sample):
    randomness = np.random.default_rng(0)
    for position in range(300):
        logits = randomness.normal(0, 3, 5003).astype(np.float32)
        options = [randomness.choice(values).item() for values in ([0, 0.3, 1, 2], [0, 1, 40, 900], [1, 0.95, 0.5])]
        spec = SampleSpec(SamplingParams(*options, seed=2**64 - 1 - position, min_p=position % 3 / 100), position)
        assert cpu_sample(logits, spec) == sampler.sample(logits, spec)


def test_seed_choice_and_position_each_change_the_sample_and_nothing_else_does(sample):
    flat = np.zeros(50_000, np.float32)
    specs = [
        SampleSpec(SamplingParams(), 0),
        SampleSpec(SamplingParams(seed=1), 0),
        SampleSpec(SamplingParams(), 0, choice=1),
        SampleSpec(SamplingParams(), 1),
    ]
    token_ids = [sample(flat, spec) for spec in specs]
    assert len(set(token_ids)) == 4
    assert [sample(flat, spec) for spec in reversed(specs)] == token_ids[::-1]


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 1}])
def test_a_greedy_tie_goes_to_the_lowest_id(sample, options):
    assert sample(np.array([0, 3, 3, 1], np.float32), SampleSpec(SamplingParams(**options), 0)) == 1


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_describe_no_distribution_give_no_token(sample, temperature):
    spec = SampleSpec(SamplingParams(temperature, top_p=0.9), 0)
    for broken in ([1, np.nan, 2], [1, np.inf, 2], [-np.inf] * 3):
        assert sample(np.array(broken, np.float32), spec) is None
    assert sample(np.array([-np.inf, 0, -np.inf], np.float32), spec) == 1
