"""Runs texts through a pooling model, many in one step.

A step's rows are the tokens of its texts, one text after another and with no padding. Attention reads keys and values
from pages, as it does for a decoder. But no later step needs them, so all layers take turns with the same few pages,
which stay in the CPU's cache.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain, pairwise
from time import perf_counter

import numpy as np

from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError
from baton_common.protocol.messages import MAX_POOLED_TEXTS, ModelFingerprint, PoolingText
from baton_common.settings import NodeSettings
from model_engine.backends import create_backend, load_or_fall_back
from model_engine.backends.batch import Batch
from model_engine.execution.build_digest import build_digest
from model_engine.execution.model_shard import warn_of_unused
from model_engine.execution.pool_sizing import pool_size
from model_engine.models import model_family
from model_engine.models.scope import WeightScope
from model_engine.parallel.communicator import Communicator
from model_engine.pooling.head import Floats, PoolingHead
from model_engine.scheduling.step_time_estimator import StepTimeEstimator
from model_engine.weights import WeightLoader

_STEP_TOKENS = 512  # these models are small, so a step needs more tokens than a decoder's to repay its overhead
_WARM_UP_TOKENS = 32
# These are about the KV cache, decoding or ranks. A launcher gives --kv-memory-fraction and --advertise to every node.
_NOT_FOR_POOLING = "tp pp speculative_model kv_tokens kv_cache_dtype latent_tokens kv_transport kv_listen"


def check_pooling_flags(checkpoint: Checkpoint, settings: NodeSettings) -> None:
    plain = NodeSettings()
    changed = [name for name in _NOT_FOR_POOLING.split() if getattr(settings, name) != getattr(plain, name)]
    if changed := changed + ["lora_modules"] * bool(checkpoint.settings.lora_modules):
        flag = f"--{changed[0].replace('_', '-')}"
        raise SetupError(f"{checkpoint.name} is an embedding or reranking model, which does not take {flag}.")


class PoolingEngine:
    def __init__(self, checkpoint: Checkpoint, settings: NodeSettings) -> None:
        load_or_fall_back(partial(self._load, checkpoint), settings)

    def _load(self, checkpoint: Checkpoint, settings: NodeSettings) -> None:
        family, config = model_family(checkpoint), checkpoint.pooling
        assert family is not None
        assert config is not None
        self.max_tokens, self.vocab_size = checkpoint.max_model_len, checkpoint.vocab_size
        weights = WeightLoader(checkpoint, settings.dtype, settings.quantization)
        self._backend = backend = create_backend(settings, weights, checkpoint.settings.cache_folder)
        root = WeightScope(backend, weights.names, Communicator())
        model = family.build(checkpoint.config, root, self.max_tokens)
        self._head = PoolingHead(checkpoint, config, weights, root)
        warn_of_unused(weights, model, has_all_experts=True)
        pool_size(settings, [], self.max_tokens, backend.weight_bytes, backend.memory())  # refuses what cannot fit
        backend.load_weights()

        assert model.ends is not None
        self._embed, self._layers = model.ends.embed, backend.encoder_stack(model.layers)
        self.step_tokens = settings.chunk_tokens or max(backend.chunk_tokens, _STEP_TOKENS)
        self.step_texts = 2 * MAX_POOLED_TEXTS
        # Each text begins a page.
        self.pages = max(self.step_tokens, self.max_tokens) // backend.page_size + self.step_texts
        shared_store = cache(lambda spec: backend.store(spec, self.pages))
        self._stores = {spec: shared_store(spec._replace(name="", window=None)) for spec in model.state}
        self._kinds = 1 + any(spec.window for spec in model.state)

        self.device, self.page_size, self.weight_bytes = backend.device, backend.page_size, backend.weight_bytes
        self.layer_count = len(model.numbers)
        self.numerics = f"{backend.numerics}/{build_digest()}"
        digests = checkpoint.config_digest, checkpoint.tokenizer_digest, weights.digest + self._head.digest
        self.fingerprint = ModelFingerprint(*digests, weights.precision)
        self.step_times = self._warm_up(min(_WARM_UP_TOKENS, self.max_tokens))

    def run(self, texts: Sequence[PoolingText], on_progress: Callable[[], None] = lambda: None) -> Floats:
        """Returns `[texts, dimensions]`. The texts must fit `step_texts`, and `step_tokens` or `max_tokens`."""
        batch, backend = self._batch(texts), self._backend
        with backend.device_lock:
            states = backend.to_numpy(self._layers(self._embed(batch), batch, on_progress))
        bounds = zip(pairwise(batch.row_bounds.tolist()), texts, strict=True)
        with np.errstate(all="ignore"):  # the caller looks for numbers that are not finite
            return np.stack([self._head(states[first:end], text.pooled_from) for (first, end), text in bounds])

    def _batch(self, texts: Sequence[PoolingText]) -> Batch:
        lengths = np.array([len(text.token_ids) for text in texts])
        pages = -(-lengths // self.page_size)
        ends = np.cumsum(pages)
        assert ends[-1] <= self.pages, "the kernels check no bounds"
        tables = np.minimum((ends - pages)[:, None] + np.arange(pages.max()), ends[:, None] - 1)
        zeros = np.zeros_like(lengths)
        batch = Batch.of_text(zeros, lengths, np.stack([tables] * self._kinds), self.page_size, zeros, self._stores)
        second_from = np.array([text.second_from or len(text.token_ids) for text in texts])
        return replace(
            batch,
            token_ids=np.fromiter(chain.from_iterable(text.token_ids for text in texts), np.int64),
            ends=lengths[batch.chunk_ids],
            token_types=(batch.positions >= second_from[batch.chunk_ids]).astype(np.int64),
        )

    def _warm_up(self, tokens: int) -> StepTimeEstimator:
        """Starts the threads and maps the weights, so that the first request does not pay for it, and times steps."""

        def step_s(count: int) -> float:
            began_at = perf_counter()
            self.run([PoolingText((0,) * count)])
            return perf_counter() - began_at

        one_token_s, tokens_s = (min(step_s(count), step_s(count)) for count in (1, tokens))
        return StepTimeEstimator.from_warm_up(one_token_s, tokens, tokens_s)
