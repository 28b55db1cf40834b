from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from torch.distributed import HashStore

from model_engine.backends.batch import Batch
from model_engine.parallel import shared_exchange
from model_engine.parallel.communicator import RankLost
from model_engine.parallel.shared_exchange import SharedExchange
from tests.support.engines import Probe

RANKS = range(2, 5)


def on_each_rank(function):
    with ThreadPoolExecutor(len(RANKS)) as threads:
        return list(threads.map(function, range(len(RANKS))))


def exchanges():
    store = HashStore()
    return on_each_rank(lambda index: SharedExchange.among(RANKS, RANKS[index], store))


@pytest.mark.parametrize(
    ("rows", "widths"), [(1, (3, 1, 2)), (50, (100_000, 99_999, 5))], ids=["small", "several buffers"]
)
def test_every_rank_gets_the_rows_of_all(rows, widths):
    rng, ranks = np.random.default_rng(0), exchanges()
    rounds = [[rng.random((rows, width), np.float32) for width in widths] for _ in range(3)]

    def gather(index):
        return [
            np.vstack([np.hstack(parts) for _, parts in ranks[index].all_gather(xs[index], widths)]) for xs in rounds
        ]

    for gathered in on_each_rank(gather):
        assert np.array_equal(gathered, list(map(np.hstack, rounds)))


@pytest.fixture
def kernel_sum(tiny_model, cache_dir):
    backend = Probe(tiny_model, cache_dir).backend

    def kernel_sum(exchange, x):
        all_reduce = backend.all_reduce(SimpleNamespace(exchange_memory=exchange.memory))
        batch = Batch.for_encoder(len(x), 32, {})
        threads = type(backend._threads)(backend._cores.sibling())  # ranks are threads here, and may not share a pool
        out = type(backend.layer_stack([]))([lambda x, _: all_reduce(x)], threads)(x, batch, lambda: None)
        exchange.take_kernel_s()
        return out

    return kernel_sum


@pytest.mark.parametrize("shape", [(1, 5), (30, 100_003)], ids=["small", "several buffers"])
def test_the_cpu_kernel_adds_in_the_ranks_order_beside_a_rank_that_uses_python(shape, kernel_sum):
    ranks, rounds = exchanges(), np.random.default_rng(0).normal(size=(3, 3, *shape)).astype(np.float32)

    def add_up(index):
        if index != 1:
            return [kernel_sum(ranks[index], xs[index]) for xs in rounds]
        gather = partial(ranks[1].all_gather, widths=(shape[1],) * 3)
        return [np.vstack([a + b + c for _, (a, b, c) in gather(xs[1])]) for xs in rounds]

    for sums in on_each_rank(add_up):
        assert np.array_equal(sums, [a + b + c for a, b, c in rounds])


@pytest.mark.parametrize("has_ended", [True, False])
def test_the_cpu_kernel_gives_up_on_a_rank_that_ends_or_falls_silent(has_ended, kernel_sum):
    ranks = exchanges()[: 1 if has_ended else 3]
    if not has_ended:
        ranks[0].memory = ranks[0].memory._replace(patience_ns=10**6)
    with pytest.raises(RankLost):
        kernel_sum(ranks[0], np.zeros((1, 1), np.float32))


def test_a_rank_that_ends_is_noticed_at_once():
    survivor = exchanges()[0]
    with pytest.raises(RankLost):
        list(survivor.all_gather(np.zeros((1, 1), np.float32), (1, 1, 1)))


def test_no_rank_uses_shared_memory_if_one_cannot_open_another(monkeypatch):
    outcomes, open_memory = iter([False, *[True] * 5]), shared_exchange.open_shared_memory
    monkeypatch.setattr(
        shared_exchange, "open_shared_memory", lambda *given: open_memory(*given) if next(outcomes) else None
    )
    assert exchanges() == [None] * 3
