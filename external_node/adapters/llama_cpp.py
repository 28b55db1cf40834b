"""The adapter for llama.cpp's `llama-server`, through `/completion`.

Its stream leaves out each *partial* token, one that ends in the middle of a character, and only the token count shows
the gap. That position is sampled again, from among the tokens that could have been left out, which keeps the
distribution. More partial tokens tend to follow, so the next few are requested without streaming.
"""

import logging
import os
import re
import subprocess
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from itertools import accumulate, count
from typing import Any

from llguidance import LLTokenizer

from baton_common.errors import SetupError, first_line
from baton_common.protocol.messages import CAPABILITIES, Logprobs
from baton_common.settings import EXTERNAL_CONTEXT_TOKENS, EngineKind
from external_node.adapters import interface
from external_node.adapters.interface import EngineCommandLine, ExternalEngineInfo, ExternalLaunchConfig, to_flags
from external_node.engine_client import ExternalEngineClient, ExternalEngineError, ExternalKvFullError
from external_node.upstream_request import ExternalPrefillStart, ExternalRequest, ExternalToken, sum_biases, to_logprobs

logger = logging.getLogger(__name__)

# The samplers in the order in which Baton applies them, with the engine's other ones for `backend_options`.
_SAMPLERS = ["penalties", "dry", "top_n_sigma", "temperature", "top_k", "typ_p", "top_p", "min_p", "xtc"]
_RESPONSE_FIELDS = ["tokens", "tokens_predicted", "completion_probabilities", "timings/cache_n"]
# Some builds parse each answer as a chat message, and fail on one that begins in the middle of a character.
_NO_PARSER = '{"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0}'
_PARTIAL_CHARACTER = re.compile(rb"([\xc0-\xdf]|[\xe0-\xef].?|[\xf0-\xf7].?.?)\Z", re.DOTALL)
_KV_IS_FULL = "Context size has been exceeded"
_UNSTREAMED_TOKENS = 8
_MAX_CANDIDATES = 1024

_DEVICE = re.compile(r"^\s+\S+: .*\((\d+) MiB, (\d+) MiB free\)$", re.MULTILINE)
_LISTING_TIMEOUT_S = 120.0
_RUNTIME_BYTES = 384 << 20  # on each GPU, for the libraries and a step's activations
_BATCH_TOKENS = 512  # the engine sets aside logits for this many tokens
_MAX_STATE_BYTES = 1 << 30  # of a recurrent model, in all its slots


class LlamaCppAdapter(interface.ExternalEngineAdapter):
    backend, program, owned_by, reads_gguf = EngineKind.LLAMA_CPP, "llama-server", "llamacpp", True
    install_hint = "`brew install llama.cpp` or `conda install -c conda-forge llama.cpp`"
    settings = frozenset({"kv_tokens", "n_gpu_layers"})

    def __init__(self, client: ExternalEngineClient, vocabulary: LLTokenizer | None) -> None:
        super().__init__(client, vocabulary)
        self._salts: dict[int, str] = {}  # the cache salt of each slot's KV, since the engine itself has no salts
        self._partial_ids = _partial_character_ids(vocabulary)

    @staticmethod
    def command(launch: ExternalLaunchConfig) -> EngineCommandLine:
        node, footprint = launch.node, GgufFootprint(**launch.checkpoint.gguf_footprint)
        kv_tokens, slots = _pool_tokens(launch), footprint.limit_slots(node.max_num_seqs)
        options = {
            "--model": launch.model,
            "--host": "127.0.0.1",
            "--port": launch.port,
            "--ctx-size": kv_tokens,
            "--parallel": slots,
            "--kv-unified": True,
            "--cache-ram": 0,
            "--no-context-shift": True,
            "--no-webui": True,
            "--chat-template": "chatml",  # unused, but a model's template that it cannot parse would stop it
            "--threads": node.threads,
            "--batch-size": node.chunk_tokens,
            "--device": "none" if "cpu" in launch.devices else None,
            "--n-gpu-layers": gpu_layers(launch, footprint, kv_tokens, slots),
        }
        environment = {"LLAMA_API_KEY": launch.api_key, **launch.visible_gpus_env}
        return EngineCommandLine([str(launch.program), *to_flags(options)], environment)

    async def capabilities(self, launch: ExternalLaunchConfig | None) -> ExternalEngineInfo:
        props = await self.client.json("/props")
        tokens, slots = props["default_generation_settings"]["n_ctx"], props["total_slots"]
        found = ExternalEngineInfo(
            props["build_info"], CAPABILITIES - {"prompt_logprobs", "media"}, tokens, tokens, slots
        )
        if launch is None:  # the engine does not say whether each slot has that many tokens, or all share them
            return replace(found, kv_tokens=slots * tokens, min_kv_tokens=tokens)
        is_capped = tokens >= launch.checkpoint.raw_config["max_position_embeddings"]
        return replace(found, kv_tokens=max(tokens, _pool_tokens(launch))) if is_capped else found

    async def tokenize(self, text: str) -> list[int]:
        return list((await self.client.json("/tokenize", {"content": text}))["tokens"])

    async def generate(self, request: ExternalRequest) -> AsyncGenerator[ExternalPrefillStart | ExternalToken]:
        streams = request.max_tokens > 1 and self._partial_ids.isdisjoint(request.output_ids[-_UNSTREAMED_TOKENS:])
        try:
            async with aclosing(self._stream(request) if streams else self._unstreamed(request)) as items:
                async for item in items:
                    self._salts[request.slot] = request.cache_salt
                    yield item
        except ExternalEngineError as error:
            if _KV_IS_FULL in str(error):
                raise ExternalKvFullError(str(error)) from None
            raise

    async def _stream(self, request: ExternalRequest) -> AsyncGenerator[ExternalPrefillStart | ExternalToken]:
        seen: list[int] = []
        async with aclosing(self.client.events("/completion", self._body(request, stream=True))) as events:
            async for event in events:
                if progress := event.get("prompt_progress"):
                    yield ExternalPrefillStart(progress["cache"])
                elif event["tokens_predicted"] > len(seen) + len(event["tokens"]):
                    break
                elif event["tokens"]:
                    seen += event["tokens"]
                    yield ExternalToken(seen[-1], _logprobs(event, request.sampling.top_logprobs))
            else:
                return
        again = replace(request, output_ids=(*request.output_ids, *seen), max_tokens=1)
        unfiltered = replace(request.sampling, seed=request.sampling.seed ^ 1, top_k=0, top_p=1, min_p=0)
        allowed_ids, sampling = await self._candidates(again), request.sampling if request.is_greedy else unfiltered
        async for item in self._unstreamed(replace(again, sampling=sampling, allowed_ids=allowed_ids)):
            yield item

    async def _candidates(self, request: ExternalRequest) -> list[int]:
        """The tokens that the stream may have left out: the partial ones that pass top-k, top-p and min-p."""
        sampling = request.sampling
        if request.is_greedy or (sampling.top_k, sampling.top_p, sampling.min_p) == (0, 1, 0):
            return [*self._partial_ids]
        body = self._body(replace(request, sampling=replace(sampling, seed=sampling.seed ^ 2)), stream=False)
        reply = await self.client.json("/completion", body | {"post_sampling_probs": True, "n_probs": _MAX_CANDIDATES})
        if "completion_probabilities" not in reply:  # the engine has sampled a partial token again
            return list(reply["tokens"])
        passing = (each["id"] for each in reply["completion_probabilities"][0]["top_probs"] if each["prob"])
        return [*(self._partial_ids.intersection(passing) or self._partial_ids)]

    async def _unstreamed(self, request: ExternalRequest) -> AsyncGenerator[ExternalPrefillStart | ExternalToken]:
        top_count = request.sampling.top_logprobs
        request = replace(request, max_tokens=min(request.max_tokens, _UNSTREAMED_TOKENS if top_count is None else 1))
        reply = await self.client.json("/completion", self._body(request, stream=False))
        yield ExternalPrefillStart(reply["timings/cache_n"])
        has_logprobs = top_count is None or "completion_probabilities" in reply
        for token_id in reply["tokens"]:
            logprobs = _logprobs(reply, top_count) if has_logprobs else await self._fetch_logprobs(request, token_id)
            yield ExternalToken(token_id, logprobs)

    async def _fetch_logprobs(self, request: ExternalRequest, token_id: int) -> Logprobs:
        """The engine gives no logprobs for a partial token, but lists it among the alternatives to a whole one."""
        whole = next(other for other in count() if other not in self._partial_ids)
        for listed in (64, 4096, 1 << 30):
            sampling = replace(request.sampling, top_logprobs=listed)
            other = replace(request, sampling=sampling, allowed_ids=[whole], banned_ids=())
            logprobs = _logprobs(await self.client.json("/completion", self._body(other, stream=False)), listed)
            if logprobs and token_id in (top := dict(logprobs.top)):
                return Logprobs(top[token_id], logprobs.top[: request.sampling.top_logprobs])
        raise ExternalEngineError("the engine gave no logprob for a token that it sampled")

    def _body(self, request: ExternalRequest, *, stream: bool) -> dict[str, Any]:
        sampling, token_ids = request.sampling, request.token_ids
        is_penalized = sampling.repetition_penalty != 1 or any(request.penalty_fields().values())
        body = {
            "prompt": token_ids,
            "n_predict": request.max_tokens,
            "stream": stream,
            "return_tokens": True,
            "return_progress": True,
            "response_fields": _RESPONSE_FIELDS,
            "chat_parser": _NO_PARSER,
            "id_slot": request.slot,
            "cache_prompt": self._salts.get(request.slot) == request.cache_salt,
            "seed": sampling.seed,
            "samplers": _SAMPLERS,
            **request.sampling_fields(),
            **request.penalty_fields(),
            "repeat_penalty": _repeat_penalty(request),
            "repeat_last_n": len(token_ids) + request.max_tokens if is_penalized else 0,
            "logit_bias": [*_biases(request).items(), *((token_id, False) for token_id in request.banned_ids)],
            "n_probs": 0 if sampling.top_logprobs is None else max(1, sampling.top_logprobs),
        }
        if not body["cache_prompt"]:  # until the engine answers, the slot may hold the old salt's KV or the new one's
            self._salts.pop(request.slot, None)
        return request.with_options(body)


def _pool_tokens(launch: ExternalLaunchConfig) -> int:
    return launch.node.kv_tokens or max(launch.context_tokens, EXTERNAL_CONTEXT_TOKENS)


def _biases(request: ExternalRequest) -> dict[int, float]:
    """The engine's frequency penalty counts the prompt, which a bias refunds. Its repeat penalty divides biases too."""
    frequency, seen, penalty = request.sampling.frequency_penalty, set(request.token_ids), _repeat_penalty(request)
    refunds = ((each, frequency * times) for each, times in Counter(request.prompt if frequency else ()).items())
    forced = ((each, request.forcing_bias / min(1, penalty)) for each in request.allowed_ids)
    scaled = ((each, bias * (penalty if each in seen else 1)) for each, bias in sum_biases(refunds, forced).items())
    return sum_biases(request.sampling.logit_bias, scaled)


def _repeat_penalty(request: ExternalRequest) -> float:
    """Clamped so that float32 does not overflow. The bounds are far beyond what changes an output."""
    return min(max(request.sampling.repetition_penalty, 1e-6), 1e6)


def _logprobs(reply: dict[str, Any], top_count: int | None) -> Logprobs | None:
    if top_count is None:
        return None
    (entry,) = reply["completion_probabilities"]
    return to_logprobs(entry["logprob"], ((each["id"], each["logprob"]) for each in entry["top_logprobs"]), top_count)


def _partial_character_ids(vocabulary: LLTokenizer | None) -> frozenset[int]:
    tokens = (vocabulary.decode_bytes([each]) for each in range(vocabulary.vocab_size)) if vocabulary else ()
    return frozenset(token_id for token_id, token in enumerate(tokens) if _PARTIAL_CHARACTER.search(token))


@dataclass(frozen=True)
class GgufFootprint:
    """The model's memory needs, from `baton_common.checkpoint.gguf_file.footprint`. The lists go by layer."""

    weight_bytes: Sequence[int]
    token_bytes: Sequence[int]  # the KV of one token
    state_bytes: Sequence[int]  # the recurrent state of one slot
    output_bytes: int
    vocab_size: int

    def limit_slots(self, wanted: int) -> int:
        slots = max(1, min(wanted, _MAX_STATE_BYTES // (sum(self.state_bytes) or 1)))
        if slots < wanted:
            logger.warning("the model's recurrent state limits this node to %d sequences at once", slots)
        return slots

    def layers_within(self, budget_bytes: int, kv_tokens: int, slots: int) -> int:
        """The engine counts the output as a layer, and fills the GPU from there backwards."""
        layers = zip(self.weight_bytes, self.token_bytes, self.state_bytes, strict=True)
        sizes = [weights + kv_tokens * token + slots * state for weights, token, state in layers]
        sizes.append(self.output_bytes + _BATCH_TOKENS * self.vocab_size * 4)
        return sum(total <= budget_bytes for total in accumulate(reversed(sizes)))


def gpu_layers(launch: ExternalLaunchConfig, footprint: GgufFootprint, kv_tokens: int, slots: int) -> int:
    layers = len(footprint.weight_bytes) + 1
    if (requested := launch.backend.n_gpu_layers or "auto") != "auto":
        return layers if requested in ("all", "-1") else int(requested)
    if "cpu" in launch.devices or not (devices := _devices(launch)):
        return 0
    usable = (min(int(launch.requested_utilization * total), free) - _RUNTIME_BYTES for total, free in devices)
    budget_bytes = sum(max(0, size) for size in usable)
    fitting = footprint.layers_within(budget_bytes, kv_tokens, slots)
    level = logging.INFO if fitting == layers else logging.WARNING
    logger.log(level, "%d of %d layers fit into %.1f GB of GPU memory", fitting, layers, budget_bytes / 1e9)
    return fitting


def _devices(launch: ExternalLaunchConfig) -> list[tuple[int, int]]:
    """The total and the free bytes of each GPU. The engine is asked, since it also knows Metal's and Vulkan's."""
    command, environment = [str(launch.program), "--list-devices"], {**os.environ, **launch.visible_gpus_env}
    try:
        listing = subprocess.run(
            command, env=environment, capture_output=True, text=True, errors="replace", timeout=_LISTING_TIMEOUT_S
        )
    except (OSError, subprocess.SubprocessError) as error:
        raise SetupError(f"Cannot run {launch.program}: {first_line(error)}.") from error
    return [(int(total) << 20, int(free) << 20) for total, free in _DEVICE.findall(listing.stdout) if int(total)]
