"""llama.cpp's `llama-server`, through `/completion`.

Its stream leaves out each token that ends in the middle of a character, and only the count shows that there was one.
Such a token is drawn again by itself, from among those that could have been left out, which keeps the distribution.
More tend to follow, so the next few are asked for whole, and not as a stream.
"""

import re
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from itertools import count
from typing import Any

from llguidance import LLTokenizer

from baton_common.protocol.messages import ABILITIES, Logprobs
from baton_common.settings import EXTERNAL_CONTEXT_TOKENS, BackendName
from external_node.adapters.gpu_offload import GgufFootprint, gpu_layers
from external_node.adapters.interface import EngineAdapter, EngineCapabilities
from external_node.adapters.launch import EngineCommand, LaunchConfig, flags
from external_node.engine_client import EngineClient, EngineError, EngineKvFull
from external_node.upstream_request import UpstreamRequest, UpstreamStarted, UpstreamToken, score_of, summed

# Baton's order, with the engine's other samplers for `backend_options`.
_SAMPLERS = ["penalties", "dry", "top_n_sigma", "temperature", "top_k", "typ_p", "top_p", "min_p", "xtc"]
_RESPONSE_FIELDS = ["tokens", "tokens_predicted", "completion_probabilities", "timings/cache_n"]
# Some builds parse each answer as a chat message, and fail on one that begins in the middle of a character.
_NO_PARSER = '{"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0}'
_CUT_SHORT = re.compile(rb"([\xc0-\xdf]|[\xe0-\xef].?|[\xf0-\xf7].?.?)\Z", re.DOTALL)
_KV_IS_FULL = "Context size has been exceeded"
_WARY_TOKENS = 8
_MOST_SUSPECTS = 1024


class LlamaCppAdapter(EngineAdapter):
    backend, program, owner, reads_gguf = BackendName.LLAMA_CPP, "llama-server", "llamacpp", True
    advice = "`brew install llama.cpp` or `conda install -c conda-forge llama.cpp`"
    settings = frozenset({"kv_tokens", "n_gpu_layers"})

    def __init__(self, connection: EngineClient, vocabulary: LLTokenizer | None) -> None:
        super().__init__(connection, vocabulary)
        self._salts: dict[int, str] = {}  # whose tokens each slot holds. The engine knows no salts.
        self._splitting = _splitting_tokens(vocabulary)

    @staticmethod
    def command(launch: LaunchConfig) -> EngineCommand:
        node, footprint = launch.node, GgufFootprint(**launch.checkpoint.gguf_footprint)
        kv_tokens, slots = _pool_tokens(launch), footprint.affordable_slots(node.max_num_seqs)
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
            "--chat-template": "chatml",  # unused, but it does not start with one that it cannot parse
            "--threads": node.threads,
            "--batch-size": node.chunk_tokens,
            "--device": "none" if "cpu" in launch.devices else None,
            "--n-gpu-layers": gpu_layers(launch, footprint, kv_tokens, slots),
        }
        return EngineCommand(
            [str(launch.program), *flags(options)], {"LLAMA_API_KEY": launch.api_key, **launch.visible_cards}
        )

    async def traits(self, launch: LaunchConfig | None) -> EngineCapabilities:
        props = await self.connection.json("/props")
        tokens, slots = props["default_generation_settings"]["n_ctx"], props["total_slots"]
        traits = EngineCapabilities(
            props["build_info"], ABILITIES - {"prompt_logprobs", "media"}, tokens, tokens, slots
        )
        if launch is None:  # it does not say whether each slot has that many, or all share them
            return replace(traits, kv_tokens=slots * tokens, least_kv_tokens=tokens)
        is_capped = tokens >= launch.checkpoint.raw_config["max_position_embeddings"]
        return replace(traits, kv_tokens=max(tokens, _pool_tokens(launch))) if is_capped else traits

    async def tokenize(self, text: str) -> list[int]:
        return list((await self.connection.json("/tokenize", {"content": text}))["tokens"])

    async def draws(self, leg: UpstreamRequest) -> AsyncGenerator[UpstreamStarted | UpstreamToken]:
        streams = leg.count > 1 and self._splitting.isdisjoint(leg.answer[-_WARY_TOKENS:])
        try:
            async with aclosing(self._stream(leg) if streams else self._whole(leg)) as items:
                async for item in items:
                    self._salts[leg.seat] = leg.cache_salt
                    yield item
        except EngineError as error:
            if _KV_IS_FULL in str(error):
                raise EngineKvFull(str(error)) from None
            raise

    async def _stream(self, leg: UpstreamRequest) -> AsyncGenerator[UpstreamStarted | UpstreamToken]:
        seen: list[int] = []
        async with aclosing(self.connection.events("/completion", self._body(leg, stream=True))) as events:
            async for event in events:
                if progress := event.get("prompt_progress"):
                    yield UpstreamStarted(progress["cache"])
                elif event["tokens_predicted"] > len(seen) + len(event["tokens"]):
                    break
                elif event["tokens"]:
                    seen += event["tokens"]
                    yield UpstreamToken(seen[-1], _score(event, leg.sampling.top_logprobs))
            else:
                return
        again = replace(leg, answer=(*leg.answer, *seen), count=1)
        unfiltered = replace(leg.sampling, seed=leg.sampling.seed ^ 1, top_k=0, top_p=1, min_p=0)
        only = await self._suspects(again)
        async for item in self._whole(
            replace(again, sampling=leg.sampling if leg.is_greedy else unfiltered, only=only)
        ):
            yield item

    async def _suspects(self, leg: UpstreamRequest) -> list[int]:
        """What the stream may have left out: the tokens that split a character, and pass the request's filters."""
        sampling = leg.sampling
        if leg.is_greedy or (sampling.top_k, sampling.top_p, sampling.min_p) == (0, 1, 0):
            return [*self._splitting]
        body = self._body(replace(leg, sampling=replace(sampling, seed=sampling.seed ^ 2)), stream=False)
        reply = await self.connection.json(
            "/completion", body | {"post_sampling_probs": True, "n_probs": _MOST_SUSPECTS}
        )
        if "completion_probabilities" not in reply:  # it has drawn such a token again
            return list(reply["tokens"])
        passing = (each["id"] for each in reply["completion_probabilities"][0]["top_probs"] if each["prob"])
        return [*(self._splitting.intersection(passing) or self._splitting)]

    async def _whole(self, leg: UpstreamRequest) -> AsyncGenerator[UpstreamStarted | UpstreamToken]:
        top_count = leg.sampling.top_logprobs
        leg = replace(leg, count=min(leg.count, _WARY_TOKENS if top_count is None else 1))
        reply = await self.connection.json("/completion", self._body(leg, stream=False))
        yield UpstreamStarted(reply["timings/cache_n"])
        is_scored = top_count is None or "completion_probabilities" in reply
        for token_id in reply["tokens"]:
            yield UpstreamToken(
                token_id, _score(reply, top_count) if is_scored else await self._score_apart(leg, token_id)
            )

    async def _score_apart(self, leg: UpstreamRequest, token_id: int) -> Logprobs:
        """It scores no token that splits a character, but lists it among the alternatives to another."""
        whole = next(other for other in count() if other not in self._splitting)
        for listed in (64, 4096, 1 << 30):
            other = replace(leg, sampling=replace(leg.sampling, top_logprobs=listed), only=[whole], banned=())
            logprobs = _score(await self.connection.json("/completion", self._body(other, stream=False)), listed)
            if logprobs and token_id in (top := dict(logprobs.top)):
                return Logprobs(top[token_id], logprobs.top[: leg.sampling.top_logprobs])
        raise EngineError("the engine does not score its token")

    def _body(self, leg: UpstreamRequest, *, stream: bool) -> dict[str, Any]:
        sampling, token_ids = leg.sampling, leg.token_ids
        is_penalized = sampling.repetition_penalty != 1 or any(leg.count_penalties().values())
        body = {
            "prompt": token_ids,
            "n_predict": leg.count,
            "stream": stream,
            "return_tokens": True,
            "return_progress": True,
            "response_fields": _RESPONSE_FIELDS,
            "chat_parser": _NO_PARSER,
            "id_slot": leg.seat,
            "cache_prompt": self._salts.get(leg.seat) == leg.cache_salt,
            "seed": sampling.seed,
            "samplers": _SAMPLERS,
            **leg.filters(),
            **leg.count_penalties(),
            "repeat_penalty": _repeat_penalty(leg),
            "repeat_last_n": len(token_ids) + leg.count if is_penalized else 0,
            "logit_bias": [*_biases(leg).items(), *((token_id, False) for token_id in leg.banned)],
            "n_probs": 0 if sampling.top_logprobs is None else max(1, sampling.top_logprobs),
        }
        if not body["cache_prompt"]:  # until the engine answers, the slot may hold either's
            self._salts.pop(leg.seat, None)
        return leg.with_options(body)


def _pool_tokens(launch: LaunchConfig) -> int:
    return launch.node.kv_tokens or max(launch.context_tokens, EXTERNAL_CONTEXT_TOKENS)


def _biases(leg: UpstreamRequest) -> dict[int, float]:
    """Its frequency penalty counts the prompt too, which a bias takes back. Its repeat penalty then divides biases."""
    frequency, seen, penalty = leg.sampling.frequency_penalty, set(leg.token_ids), _repeat_penalty(leg)
    refunds = ((token_id, frequency * times) for token_id, times in Counter(leg.prompt if frequency else ()).items())
    ours = summed(refunds, ((token_id, leg.lift / min(1, penalty)) for token_id in leg.only)).items()
    return summed(leg.sampling.logit_bias, ((each, amount * (penalty if each in seen else 1)) for each, amount in ours))


def _repeat_penalty(leg: UpstreamRequest) -> float:
    """Within what float32 bears, and far beyond what changes an answer."""
    return min(max(leg.sampling.repetition_penalty, 1e-6), 1e6)


def _score(reply: dict[str, Any], top_count: int | None) -> Logprobs | None:
    if top_count is None:
        return None
    (entry,) = reply["completion_probabilities"]
    return score_of(entry["logprob"], ((each["id"], each["logprob"]) for each in entry["top_logprobs"]), top_count)


def _splitting_tokens(vocabulary: LLTokenizer | None) -> frozenset[int]:
    size = vocabulary.vocab_size if vocabulary else 0
    return frozenset(each for each in range(size) if vocabulary and _CUT_SHORT.search(vocabulary.decode_bytes([each])))
