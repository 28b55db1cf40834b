import mmap

import numpy as np
import pytest

from baton_common.errors import SetupError
from baton_common.settings import KernelBackendName, NodeSettings
from model_engine.backends.interface import DeviceMemory
from model_engine.cache.state import LayerCacheSpec
from model_engine.execution.pool_sizing import pool_size
from tests.support.engines import Probe
from tests.support.models import KV_BYTES_PER_TOKEN, random_prompt

STATE = [LayerCacheSpec.attention("layer", kv_heads=2, head_dim=125)]  # 1,000 bytes a token


@pytest.mark.parametrize(
    ("positions", "elsewhere"),
    [(range(7, 50), range(11, 54)), (range(32, 96), range(36, 100)), (range(32, 96), range(64))],
    ids=["one odd tile", "tiles across pages", "whole pages"],
)
def test_the_portable_form_is_the_same_for_every_back_end_and_page_size(positions, elsewhere, tiny_model, cache_dir):
    def read(table, positions, state):
        size_bytes = len(positions) * sum(spec.size_bytes for spec in state)
        aligned, askew = (memoryview(mmap.mmap(-1, size_bytes + offset))[offset:] for offset in (0, 2))
        for into in (aligned, askew):
            pool.read_positions(list(state), table, positions, into)
        assert aligned == askew
        return bytearray(aligned)

    exported = []
    for settings in ({"page_size": 5}, {"page_size": 32}, {"page_size": 3, "kernels": KernelBackendName.REFERENCE}):
        probe = Probe(tiny_model, cache_dir, no_prefix_cache=True, **settings)
        probe.generate([random_prompt(100)], 1)
        pool, table = probe.engine.pool, probe.engine.scheduler.allocate(100, [])  # the pages just given back
        exported.append(np.frombuffer(read(table, positions, pool.stores), np.float16))

        other = probe.engine.scheduler.allocate(110, [])
        for head in (range(1), range(1, 2)):  # as from two ranks
            state = [spec.narrowed(head) for spec in pool.stores]
            pool.write_positions(state, other, elsewhere, memoryview(read(table, positions, state)))
        assert read(other, elsewhere, pool.stores) == exported[-1].tobytes()

    assert exported[0].nbytes == len(positions) * KV_BYTES_PER_TOKEN
    assert exported[0].std() > 0.5
    assert exported[0].tobytes() == exported[1].tobytes()
    np.testing.assert_allclose(exported[0], exported[2], atol=0.02)


@pytest.mark.parametrize(
    ("settings", "pages"),
    [({}, 400), ({"kv_memory_fraction": 0.25}, 200), ({"max_num_seqs": 2}, 100), ({"kv_tokens": 101}, 11)],
)
def test_the_pool_takes_a_share_of_what_the_weights_leave_but_no_more_than_could_be_used(settings, pages):
    settings = NodeSettings(page_size=10, **settings)
    assert pool_size(settings, STATE, 500, 2_000_000, DeviceMemory(10_000_000)).pages == pages


@pytest.mark.parametrize(
    ("kv_tokens", "weight_bytes", "advice"), [(9000, 2_000_000, "--kv-tokens"), (None, 11_000_000, "smaller model")]
)
def test_too_little_memory_is_refused_with_the_numbers(kv_tokens, weight_bytes, advice):
    with pytest.raises(SetupError, match=rf"10\.0 MB is free.*{advice}"):
        pool_size(NodeSettings(kv_tokens=kv_tokens), STATE, 500, weight_bytes, DeviceMemory(10_000_000))


GB = 1 << 30
QWEN3_5 = [
    LayerCacheSpec.attention("six layers", 12, 256),
    LayerCacheSpec("eighteen layers", "slot", (5_050_368,), "float32"),
]


@pytest.mark.parametrize("utilization", [None, 0.45], ids=["by hand", "by serve"])
def test_two_nodes_share_a_card_of_8_gb(utilization):
    settings, free_bytes, weight_bytes = NodeSettings(gpu_memory_utilization=utilization), 7.6 * GB, 1_510_000_000
    for _ in range(2):
        free_bytes -= GB // 2  # the driver's
        pages, slots, _ = pool_size(settings, QWEN3_5, 262_144, weight_bytes, DeviceMemory(int(free_bytes), 8 * GB))
        assert (32 * pages > 50_000, slots > 30) == (True, True)
        free_bytes -= weight_bytes + 32 * pages * QWEN3_5[0].size_bytes + slots * QWEN3_5[1].size_bytes + GB // 2
    assert free_bytes > 0


def test_nodes_that_share_their_weights_divide_what_one_copy_leaves():
    settings, card = (
        NodeSettings(gpu_memory_utilization=0.45, weight_sharers=2),
        DeviceMemory(79 * GB, 80 * GB, 16 * GB),
    )
    pool_bytes = 32_000 * pool_size(settings, STATE, 10**9, 16 * GB, card).pages
    assert 2 * (pool_bytes + GB) + 16 * GB == pytest.approx(0.9 * 80 * GB, rel=1e-3)
    alone = pool_size(settings, STATE, 10**9, 16 * GB, card._replace(shareable_bytes=0))  # as under WSL
    assert 32_000 * alone.pages == pytest.approx(pool_bytes - 8 * GB, rel=1e-3)


def test_a_node_that_is_started_alone_takes_the_whole_card_if_half_is_too_little():
    card = DeviceMemory(23 * GB, 24 * GB)
    assert pool_size(NodeSettings(), QWEN3_5, 8192, 15 * GB, card).pages * 32 > 300_000
    with pytest.raises(SetupError, match="raise --gpu-memory-utilization"):
        pool_size(NodeSettings(gpu_memory_utilization=0.45), QWEN3_5, 8192, 15 * GB, card)
