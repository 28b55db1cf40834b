import numpy as np
import pytest

from common.errors import SetupError
from common.settings import Kernels, NodeSettings
from model_engine.cache.state import StateSpec
from model_engine.sizing import pool_pages
from tests.support.engines import Probe
from tests.support.models import KV_BYTES_PER_TOKEN, random_prompt

STATE = [StateSpec.attention("layer", kv_heads=2, head_dim=125)]  # 1,000 bytes a token


def test_the_portable_form_is_the_same_for_every_back_end_and_page_size(tiny_model, cache_dir):
    exported = []
    for settings in ({"page_size": 5}, {"page_size": 32}, {"page_size": 3, "kernels": Kernels.REFERENCE}):
        probe = Probe(tiny_model, cache_dir, no_prefix_cache=True, **settings)
        probe.generate([random_prompt(50)], 1)
        table = probe.engine.scheduler.allocate(50, [])  # the pages that were just given back
        exported.append(np.frombuffer(probe.engine.pool.read_positions(table, 7, 50), np.float16))

        elsewhere = probe.engine.scheduler.allocate(60, [])
        probe.engine.pool.write_positions(elsewhere, 11, 54, memoryview(exported[0].tobytes()))
        assert probe.engine.pool.read_positions(elsewhere, 11, 54) == exported[0].tobytes()

    assert exported[0].nbytes == 43 * KV_BYTES_PER_TOKEN
    assert exported[0].std() > 0.5
    assert exported[0].tobytes() == exported[1].tobytes()
    np.testing.assert_allclose(exported[0], exported[2], atol=0.02)


@pytest.mark.parametrize(
    ("settings", "pages"),
    [({}, 400), ({"kv_memory_fraction": 0.25}, 200), ({"max_num_seqs": 2}, 100), ({"kv_tokens": 101}, 11)],
)
def test_the_pool_takes_a_share_of_what_the_weights_leave_but_no_more_than_could_be_used(settings, pages):
    settings = NodeSettings(page_size=10, **settings)
    assert pool_pages(settings, STATE, 500, weight_bytes=2_000_000, free_bytes=10_000_000) == pages


@pytest.mark.parametrize(
    ("kv_tokens", "weight_bytes", "advice"), [(9000, 2_000_000, "--kv-tokens"), (None, 11_000_000, "smaller model")]
)
def test_too_little_memory_is_refused_with_the_numbers(kv_tokens, weight_bytes, advice):
    with pytest.raises(SetupError, match=rf"10\.0 MB is free.*{advice}"):
        pool_pages(NodeSettings(kv_tokens=kv_tokens), STATE, 500, weight_bytes, free_bytes=10_000_000)
