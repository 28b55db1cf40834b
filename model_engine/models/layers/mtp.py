"""A multi-token prediction (MTP) head, as a model of its own with one layer.

From the decoder's last hidden state at one position and the token at the next, it predicts the token after that. It
shares the decoder's embedding and LM head. Its own last hidden state can take the decoder's place, to predict further.
"""

from typing import Any, NamedTuple

import numpy as np

from model_engine.backends.batch import Batch
from model_engine.backends.interface import Map, Tensor
from model_engine.models.interface import EmbeddingAndHead, Model, StatefulLayer
from model_engine.models.layers import Block, decoder_scope, token_tables
from model_engine.models.scope import WeightScope


class NoMtpHead(Exception):
    """The checkpoint has none that Baton can use."""


class MtpLayers(NamedTuple):
    token_norm: Map
    hidden_norm: Map
    merge: Map
    block: StatefulLayer
    last_norm: Map


def mtp_head(config: Any, root: WeightScope, layers: MtpLayers) -> Model:
    """A row of its input has room for a hidden state, which the caller fills, and then a token's embedding."""
    backend, hidden, shape = root.backend, config.hidden_size, (config.vocab_size, config.hidden_size)
    table, outputs = token_tables(decoder_scope(config, root), "embed_tokens", shape, tied=config.tie_word_embeddings)
    embedding, head, twice = backend.embedding(table), backend.linear(outputs), np.tile(np.arange(hidden), 2)
    states, tokens, join = map(backend.select, (range(hidden), range(hidden, 2 * hidden), range(2 * hidden)))

    def merge(x: Tensor, batch: Batch) -> Tensor:
        return layers.merge(join(layers.token_norm(tokens(x)), layers.hidden_norm(states(x))))  # [rows, hidden]

    ends = EmbeddingAndHead(
        lambda batch: embedding(batch.token_ids)[:, twice], lambda x: head(layers.last_norm(x)), layers.last_norm
    )
    return Model([Block([], merge), layers.block], range(1), ends, unused_prefixes=("",))
