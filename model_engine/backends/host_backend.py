"""What the backends share that compute as they are called, and leave penalties, masks and logprobs to NumPy."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from baton_common.protocol.messages import Logprobs
from model_engine.backends.interface import Tensor
from model_engine.cache.kv_pool import KvStorage
from model_engine.cache.state import Indices, LayerCacheSpec, LayerCacheStore
from model_engine.sampling.logits_processors import LogitsEdits
from model_engine.sampling.sampler import logprobs_of


class HostBackend(ABC):
    page_size: int
    is_asynchronous = False
    gpu_id: str | None = None

    @abstractmethod
    def from_numpy(self, x: NDArray[np.float32]) -> Tensor: ...

    @abstractmethod
    def to_numpy(self, x: Tensor) -> NDArray[np.float32]: ...

    def kv_storage(self, stores: Mapping[LayerCacheSpec, LayerCacheStore]) -> KvStorage:
        return KvStorage(stores, self.page_size)

    def edited(self, logits: Tensor, edits: Mapping[int, LogitsEdits]) -> Tensor:
        rows = self.to_numpy(logits).copy()
        for row, each in edits.items():
            each.apply(rows[row])
        return self.from_numpy(rows)

    def take_tokens(self, token_ids: Sequence[int | None], rows: Sequence[int]) -> Indices:
        return np.array([token_ids[row] or 0 for row in rows])

    def logprobs(
        self, logits: Tensor, token_ids: Sequence[int | None], top_counts: Mapping[int, int]
    ) -> Sequence[Logprobs | None]:
        rows = self.to_numpy(logits)
        return [
            None if (token_id := token_ids[row]) is None else logprobs_of(rows[row], token_id, count)
            for row, count in top_counts.items()
        ]
