from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from torch.distributed import HashStore

from model_engine.parallel import shared_exchange
from model_engine.parallel.communicator import RankLost
from model_engine.parallel.shared_exchange import SharedExchange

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
