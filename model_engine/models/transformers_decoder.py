"""Runs a decoder that Baton has no file for through its class in `transformers`, with Baton's paged attention.

A step's rows go in as one long sequence with their own positions. That is right as long as attention is the only place
where tokens meet, and it is replaced through the library's attention interface. A config cannot prove that, so at the
start a few sequences are run in chunks, side by side, and compared with what the class computes by itself.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import functional

from baton_common.checkpoint import Checkpoint
from baton_common.checkpoint.context import trained_context
from baton_common.errors import SetupError, first_line
from baton_common.settings import Dtype
from model_engine.backends.batch import Batch
from model_engine.backends.interface import AttentionOptions, Backend, Layer
from model_engine.cache.state import LayerCacheSpec
from model_engine.models.interface import EmbeddingAndHead, Model
from model_engine.weights import WeightSpec

_ATTENTION = "baton"
_SAMPLE_LENGTHS, _FIRST_CHUNK = (13, 9), 5
_TOLERANCES = {2: 0.1, 4: 0.01}  # by the bytes of a weight: a row's mean error in the logits, relative to their spread


class _Mask(NamedTuple):
    """Stands in for an attention mask, which is always causal."""

    window: int | None


class _TrunkDone(Exception):
    """Ends a forward pass before the LM head, which is later run on only the rows that need logits."""


transformers.AttentionInterface.register(
    _ATTENTION, lambda module, *args, **kwargs: module.paged_attention(*args, **kwargs)
)
transformers.AttentionMaskInterface.register(_ATTENTION, lambda local_size=None, **_: _Mask(local_size))


def _auto_class(config: Any) -> Any:
    """A model that also takes images is served as its text model."""
    autos = transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText
    return next((auto for auto in autos if type(config) in auto._model_mapping), None)


def obstacle(checkpoint: Checkpoint) -> str | None:
    """Why the class cannot serve this checkpoint, as far as its config shows."""
    config, text = checkpoint.config, checkpoint.config.get_text_config()
    if (auto := _auto_class(config)) is None or config.is_encoder_decoder:
        return "it is no decoder that transformers has a class for"
    if kinds := set(getattr(text, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has layers of the kind {min(kinds)}"
    if not auto._model_mapping[type(config)]._can_set_attn_implementation():
        return "its class does not use the attention interface of transformers"
    if (short := checkpoint.short_context) and short < checkpoint.max_model_len:
        return f"its LongRoPE would depend on the other requests, unless you give --max-model-len {short}"
    return None


class TransformersDecoder:
    """The whole model as one layer, whose input is the token ids. Its attention calls are told apart by their order."""

    def __init__(self, checkpoint: Checkpoint, backend: Backend, dtype: Dtype) -> None:
        self.state: list[LayerCacheSpec] = []
        self._backend = backend
        self._name = checkpoint.name
        self._context = trained_context(checkpoint.config.get_text_config())
        self._attention: list[Layer] = []
        self._values_of = backend.callback(lambda x: x)
        self._on_progress: Callable[[], None] = lambda: None
        self._module = _load(checkpoint, dtype, backend.device)
        self._samples = [
            np.random.default_rng(0).integers(0, checkpoint.vocab_size, length) for length in _SAMPLE_LENGTHS
        ]
        try:
            with torch.no_grad():
                inputs = [torch.tensor(ids[None], device=backend.device) for ids in self._samples]
                self._expected = [self._module(input_ids=ids, use_cache=False).logits[0].float() for ids in inputs]
            for part in self._module.modules():
                part.paged_attention = self._attend
            self._module.set_attn_implementation(_ATTENTION)
            self._batch: Batch | None = None
            self._hidden_states(inputs[0][0], torch.arange(len(inputs[0][0]), device=backend.device))
        except Exception as error:  # the classes raise many unrelated types
            raise self._refusal(f"its class fails with Baton's attention ({first_line(error)})") from error
        if not self.state:
            raise self._refusal("its class never calls the attention interface")

    @property
    def model(self) -> Model:
        ends = EmbeddingAndHead(
            lambda batch: self._backend.from_numpy(batch.token_ids[:, None].astype(np.float32)), self._logits
        )
        weight_bytes = sum(each.nbytes for each in self._module.parameters())
        return Model([self], range(len(self.state)), ends, own_bytes=weight_bytes, listen=self._listen)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        self._batch = batch
        return self._hidden_states(x[:, 0].long(), torch.as_tensor(batch.positions, device=x.device))

    def check(self) -> None:
        """Compares the samples' logits. The backend must have loaded its weights."""
        backend, page_size = self._backend, self._backend.page_size
        pages = np.arange(2 * -(-max(_SAMPLE_LENGTHS) // page_size)).reshape(1, 2, -1).repeat(2, axis=0)
        stores, stack = {spec: backend.store(spec, pages[0].size) for spec in self.state}, backend.layer_stack([self])
        for part in (slice(0, _FIRST_CHUNK), slice(_FIRST_CHUNK, None)):
            token_ids = [ids[part] for ids in self._samples]
            expected = torch.cat([each[part] for each in self._expected])
            batch = Batch.of_text([part.start] * 2, list(map(len, token_ids)), pages, page_size, np.arange(2), stores)
            x = backend.from_numpy(np.concatenate(token_ids)[:, None].astype(np.float32))
            try:
                errors = (self._logits(stack(x, batch, lambda: None)) - expected).abs().mean(dim=1) / expected.std()
            except Exception as failure:
                raise self._refusal(f"its class fails on a batch ({first_line(failure)})") from failure
            # The median, since rounding may change the experts of a row or two.
            if not errors.median() <= _TOLERANCES[self._module.dtype.itemsize]:
                raise self._refusal("its class gives other logits in a batch, or in chunks, than alone")

    def _listen(self, on_progress: Callable[[], None]) -> None:
        self._on_progress = on_progress

    def _refusal(self, reason: str) -> SetupError:
        return SetupError(f"Baton's own engine cannot run {self._name}: {reason}. Name another engine with --backend.")

    @torch.no_grad()
    def _hidden_states(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        def stop(module: Any, inputs: Any, output: Any) -> None:
            self._output = output
            raise _TrunkDone

        self._calls = 0
        with self._module.get_decoder().register_forward_hook(stop), suppress(_TrunkDone):
            self._module(input_ids=token_ids[None], position_ids=positions[None], use_cache=False)
        hidden_states: Tensor = self._output.last_hidden_state[0].float()
        return hidden_states

    @torch.no_grad()
    def _logits(self, x: Tensor) -> Tensor:
        """Runs the class with a trunk that only returns these rows, so that its own scaling and capping apply."""
        output = replace(self._output, last_hidden_state=x[None].to(self._output.last_hidden_state.dtype))
        trunk, token_ids = self._module.get_decoder(), torch.zeros((1, len(x)), dtype=torch.long, device=x.device)
        trunk.forward = lambda *_, **__: output
        logits: Tensor = self._module(input_ids=token_ids, use_cache=False).logits[0].float()
        del trunk.forward
        return logits

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, attention_mask: _Mask | None = None, **options: Any
    ) -> tuple[Tensor, None]:
        """The inputs are `[1, heads, rows, features]`. Keys and values of unequal sizes are padded with zeros."""
        (_, heads, rows, depth), width = query.shape, value.shape[3]
        size, self._calls = max(depth, width), self._calls + 1
        if self._batch is None:
            window = attention_mask and attention_mask.window
            spec = LayerCacheSpec.attention(f"attention {self._calls}", key.shape[1], size)
            self.state.append(spec._replace(window=window if window and window < self._context else None))
            scoring = AttentionOptions(
                options.get("scaling") or depth**-0.5, options.get("softcap"), self._sinks(options.get("s_aux"))
            )
            self._attention.append(self._backend.attention(self.state[-1], heads, scoring))
            return value.new_zeros((1, rows, heads, width)), None
        parts = [
            functional.pad(each[0], (0, size - each.shape[3])).transpose(0, 1).flatten(1)
            for each in (query, key, value)
        ]
        attended = self._values_of(self._attention[self._calls - 1](torch.cat(parts, dim=1).float(), self._batch))
        self._on_progress()
        return attended.view(1, rows, heads, size)[..., :width].to(value.dtype).contiguous(), None

    def _sinks(self, sinks: Tensor | None) -> WeightSpec | None:
        names = [name for name, parameter in self._module.named_parameters() if parameter is sinks]
        return None if sinks is None else WeightSpec(names[0], tuple(sinks.shape))


def _load(checkpoint: Checkpoint, dtype: Dtype, device: str) -> Any:
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        module, report = _auto_class(checkpoint.config).from_pretrained(
            checkpoint.weight_files[0].parent, dtype=dtype.value, attn_implementation="eager", output_loading_info=True
        )
        module.to(device).eval()
    except Exception as error:
        raise SetupError(f"transformers cannot load {checkpoint.name}: {first_line(error)}.") from error
    if report["missing_keys"]:  # the library has filled them with random numbers
        raise SetupError(f"The checkpoint has no tensor {min(report['missing_keys'])}.")
    return module
