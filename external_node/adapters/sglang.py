"""SGLang, through `/generate`."""

import json
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from baton_common.protocol.messages import ABILITIES, Logprobs
from baton_common.protocol.prefix_hash import prefix_hash
from baton_common.settings import BackendName
from external_node.adapters.interface import EngineAdapter, EngineCapabilities
from external_node.adapters.launch import EngineCommand, LaunchConfig, flags
from external_node.engine_client import EngineError, RequestRefused
from external_node.upstream_request import UpstreamRequest, UpstreamStarted, UpstreamToken, score_of, summed

_STATIC_SHARE = 0.88  # its fraction covers weights and KV, and activations come on top


class SGLangAdapter(EngineAdapter):
    backend, program, owner = BackendName.SGLANG, "sglang", "sglang"
    advice = "`pip install sglang`, best in an environment of its own"
    settings = frozenset({"tp", "pp", "dtype", "kv_tokens"})
    suits_cpus = False
    health_path = "/model_info"  # its /health has a token written, and takes a second

    @staticmethod
    def command(launch: LaunchConfig) -> EngineCommand:
        node, checkpoint = launch.node, launch.checkpoint
        secret = launch.folder / "key.yaml"  # it has no variable for this, and anyone can read a command line
        secret.write_text(json.dumps({"api-key": launch.api_key}))
        options = {
            "--model-path": launch.model,
            "--revision": checkpoint.commit,
            "--tokenizer-path": checkpoint.settings.tokenizer,
            "--trust-remote-code": checkpoint.settings.trust_remote_code,
            "--host": "127.0.0.1",
            "--port": launch.port,
            "--config": secret,
            "--device": "cpu" if "cpu" in launch.devices else None,
            "--dtype": node.dtype,
            "--context-length": launch.context_tokens,
            "--mem-fraction-static": round(_STATIC_SHARE * launch.utilization, 3),
            "--max-total-tokens": node.kv_tokens,
            "--max-running-requests": node.max_num_seqs,
            "--chunked-prefill-size": node.chunk_tokens,
            "--tp-size": node.tp,
            "--pp-size": node.pp,
            "--incremental-streaming-output": True,
        }
        environment = {"SGLANG_RETURN_ORIGINAL_LOGPROB": "1", **launch.visible_cards}  # not scaled by the temperature
        return EngineCommand([str(launch.program), "serve", *flags(options)], environment)

    async def traits(self, launch: LaunchConfig | None) -> EngineCapabilities:
        info = await self.connection.json("/server_info")
        is_seeded = info["enable_deterministic_inference"] or not (
            info["version"].startswith("0.") or info["speculative_algorithm"]
        )
        abilities = ABILITIES - {"media"} - (set() if is_seeded else {"seeds"})
        # Each token of a log may become part of a prompt, when the answer is continued.
        return EngineCapabilities(info["version"], abilities, info["max_req_input_len"], info["max_total_num_tokens"])

    async def tokenize(self, text: str) -> list[int]:
        return list((await self.connection.json("/tokenize", {"prompt": text, "add_special_tokens": False}))["tokens"])

    async def draws(self, leg: UpstreamRequest) -> AsyncGenerator[UpstreamStarted | UpstreamToken]:
        sampling, top_count = leg.sampling, leg.sampling.top_logprobs
        lifts = [(token_id, leg.lift) for token_id in leg.only] + [(token_id, -leg.lift) for token_id in leg.banned]
        parameters = {
            "max_new_tokens": leg.count,
            "n": 1,
            "ignore_eos": not leg.stop_ids,  # which would ignore these too
            "stop_token_ids": sorted(leg.stop_ids),
            "sampling_seed": sampling.seed,
            **leg.filters(),
            **leg.count_penalties(),
            "repetition_penalty": sampling.repetition_penalty,
            "logit_bias": summed(sampling.logit_bias, leg.earned_penalties().items(), lifts) or None,
        }
        body = _request(leg.token_ids, top_count, leg.cache_salt, leg.with_options(parameters)) | {"stream": True}
        seen = 0
        async with aclosing(self.connection.events("/generate", body)) as events:
            async for event in events:
                meta = _checked(event["meta_info"])
                if not seen:
                    yield UpstreamStarted(meta["cached_tokens"])
                # Each list ends with what is new, whether or not the server repeats what went before.
                for index in range(seen - meta["completion_tokens"], 0):
                    logprobs = None if top_count is None else _score(meta, "output", index, top_count)
                    yield UpstreamToken(event["output_ids"][index], logprobs)
                seen = meta["completion_tokens"]

    async def prompt_scores(self, prompt: Sequence[int], top_count: int, cache_salt: str) -> list[Logprobs]:
        body = _request(prompt, top_count, cache_salt, {"max_new_tokens": 0}) | {"logprob_start_len": 0}
        meta = _checked((await self.connection.json("/generate", body))["meta_info"])
        return [_score(meta, "input", index, top_count) for index in range(1, len(prompt))]


def _request(token_ids: Sequence[int], top_count: int | None, salt: str, parameters: dict[str, Any]) -> dict[str, Any]:
    return {
        "input_ids": token_ids,
        "sampling_params": parameters,
        "return_logprob": top_count is not None,
        "top_logprobs_num": top_count or 0,
        "extra_key": prefix_hash((), salt) if salt else None,
    }


def _checked(meta: dict[str, Any]) -> dict[str, Any]:
    if (ending := meta["finish_reason"]) and ending["type"] == "abort":
        raise (RequestRefused if ending.get("status_code") == 400 else EngineError)(str(ending.get("message")))
    return meta


def _score(meta: dict[str, Any], side: str, index: int, top_count: int) -> Logprobs:
    top = meta[f"{side}_top_logprobs"][index] if top_count else ()
    return score_of(meta[f"{side}_token_logprobs"][index][0], ((each[1], each[0]) for each in top), top_count)
