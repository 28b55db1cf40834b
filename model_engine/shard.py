"""One rank's part of a model, loaded on its device. A node of one rank has it all."""

import logging
from dataclasses import dataclass

from common.checkpoint import Checkpoint
from common.messages import Fingerprint
from common.settings import NodeSettings
from model_engine.backends import create_backend
from model_engine.build import build_digest
from model_engine.cache.pool import Pool
from model_engine.cache.state import StateSpec
from model_engine.models import model_family
from model_engine.models.scope import Scope
from model_engine.parallel.crew import Crew
from model_engine.sizing import PoolSize, pool_size
from model_engine.stage import Stage
from model_engine.weights import Weights

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Summary:
    fingerprint: Fingerprint
    numerics: str
    device: str
    chunk_tokens: int
    layers: tuple[int, int]  # from, and up to
    weight_bytes: int
    state: tuple[StateSpec, ...]
    room: PoolSize  # the largest pool that it could have


class Shard:
    def __init__(self, checkpoint: Checkpoint, settings: NodeSettings, crew: Crew) -> None:
        family, place, context = model_family(checkpoint), crew.place, checkpoint.max_model_len
        name = f"-tp{place.tp}-pp{place.pp}-rank{place.rank}" if place.ranks > 1 else ""
        weights = Weights(checkpoint, settings.dtype, settings.quantization, name)
        self._checkpoint, self._crew = checkpoint, crew
        self._backend = backend = create_backend(settings, weights, checkpoint.settings.cache_folder, place.rank)
        self.model = model = family.build(checkpoint.config, Scope(backend, weights.names, crew), context)
        room = pool_size(settings, model.state, context, backend.weight_bytes, backend.memory())
        unused = [name for name in weights.unused if not name.startswith(model.skipped)]
        if unused and place.leads and place.pp == 1:
            log.warning("the config leaves %d tensors unused, such as %s; answers may be wrong", len(unused), unused[0])
        backend.load_weights()

        layers = place.layers(checkpoint.config.get_text_config().num_hidden_layers)
        self.summary = Summary(
            Fingerprint(checkpoint.config_digest, checkpoint.tokenizer_digest, weights.digest, weights.precision),
            f"{backend.numerics}/{build_digest()}",
            backend.device,
            backend.chunk_tokens,
            (layers.start, layers.stop),
            backend.weight_bytes,
            tuple(model.state),
            room,
        )

    def with_pool(self, size: PoolSize) -> Stage:
        backend, counts = self._backend, {"pages": size.pages, "slot": size.slots}
        pool = Pool({spec: backend.store(spec, counts[spec.kind]) for spec in self.model.state}, backend.page_size)
        hidden = self._checkpoint.config.get_text_config().hidden_size
        return Stage(self.model, backend, pool, self._crew, hidden, self._checkpoint.vocab_size)
