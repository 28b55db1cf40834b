"""The adapter for SGLang, through `/generate`."""

import json
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from baton_common.protocol.messages import CAPABILITIES, Logprobs
from baton_common.protocol.prefix_hash import prefix_hash
from baton_common.settings import EngineKind
from external_node.adapters import interface
from external_node.adapters.interface import EngineCommandLine, ExternalEngineInfo, ExternalLaunchConfig, to_flags
from external_node.engine_client import ExternalEngineError, ExternalEngineRefusal
from external_node.upstream_request import ExternalPrefillStart, ExternalRequest, ExternalToken, sum_biases, to_logprobs

_STATIC_FRACTION = 0.88  # its fraction covers weights and KV, and activations come on top


class SGLangAdapter(interface.ExternalEngineAdapter):
    backend, program, owned_by = EngineKind.SGLANG, "sglang", "sglang"
    install_hint = "`pip install sglang`, best in an environment of its own"
    settings = frozenset({"tp", "pp", "dtype", "kv_tokens"})
    supports_cpu = False
    health_path = "/model_info"  # its /health generates a token, which takes a second

    @staticmethod
    def command(launch: ExternalLaunchConfig) -> EngineCommandLine:
        node, checkpoint = launch.node, launch.checkpoint
        secret = launch.folder / "key.yaml"  # no environment variable sets the key, and a command line is public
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
            "--mem-fraction-static": round(_STATIC_FRACTION * launch.utilization, 3),
            "--max-total-tokens": node.kv_tokens,
            "--max-running-requests": node.max_num_seqs,
            "--chunked-prefill-size": node.chunk_tokens,
            "--tp-size": node.tp,
            "--pp-size": node.pp,
            "--incremental-streaming-output": True,
        }
        environment = {"SGLANG_RETURN_ORIGINAL_LOGPROB": "1", **launch.visible_gpus_env}  # not scaled by temperature
        return EngineCommandLine([str(launch.program), "serve", *to_flags(options)], environment)

    async def capabilities(self, launch: ExternalLaunchConfig | None) -> ExternalEngineInfo:
        info = await self.client.json("/server_info")
        is_seeded = info["enable_deterministic_inference"] or not (
            info["version"].startswith("0.") or info["speculative_algorithm"]
        )
        capabilities = CAPABILITIES - {"media"} - (set() if is_seeded else {"seeds"})
        # The input limit bounds the whole token log, since a continued request sends its output as part of the prompt.
        return ExternalEngineInfo(
            info["version"], capabilities, info["max_req_input_len"], info["max_total_num_tokens"]
        )

    async def tokenize(self, text: str) -> list[int]:
        return list((await self.client.json("/tokenize", {"prompt": text, "add_special_tokens": False}))["tokens"])

    async def generate(self, request: ExternalRequest) -> AsyncGenerator[ExternalPrefillStart | ExternalToken]:
        sampling, top_count = request.sampling, request.sampling.top_logprobs
        forced = [(token_id, request.forcing_bias) for token_id in request.allowed_ids]
        banned = [(token_id, -request.forcing_bias) for token_id in request.banned_ids]
        parameters = {
            "max_new_tokens": request.max_tokens,
            "n": 1,
            "ignore_eos": not request.stop_ids,  # it makes the engine ignore `stop_token_ids` too
            "stop_token_ids": sorted(request.stop_ids),
            "sampling_seed": sampling.seed,
            **request.sampling_fields(),
            **request.penalty_fields(),
            "repetition_penalty": sampling.repetition_penalty,
            "logit_bias": sum_biases(sampling.logit_bias, request.penalty_biases().items(), forced, banned) or None,
        }
        body = _body(request.token_ids, top_count, request.cache_salt, request.with_options(parameters))
        seen = 0
        async with aclosing(self.client.events("/generate", body | {"stream": True})) as events:
            async for event in events:
                meta = _raise_if_aborted(event["meta_info"])
                if not seen:
                    yield ExternalPrefillStart(meta["cached_tokens"])
                # Each list ends with what is new, whether or not the server repeats what went before.
                for index in range(seen - meta["completion_tokens"], 0):
                    logprobs = None if top_count is None else _logprobs(meta, "output", index, top_count)
                    yield ExternalToken(event["output_ids"][index], logprobs)
                seen = meta["completion_tokens"]

    async def prompt_logprobs(self, prompt: Sequence[int], top_count: int, cache_salt: str) -> list[Logprobs]:
        body = _body(prompt, top_count, cache_salt, {"max_new_tokens": 0}) | {"logprob_start_len": 0}
        meta = _raise_if_aborted((await self.client.json("/generate", body))["meta_info"])
        return [_logprobs(meta, "input", index, top_count) for index in range(1, len(prompt))]


def _body(token_ids: Sequence[int], top_count: int | None, salt: str, parameters: dict[str, Any]) -> dict[str, Any]:
    return {
        "input_ids": token_ids,
        "sampling_params": parameters,
        "return_logprob": top_count is not None,
        "top_logprobs_num": top_count or 0,
        "extra_key": prefix_hash((), salt) if salt else None,
    }


def _raise_if_aborted(meta: dict[str, Any]) -> dict[str, Any]:
    if (ending := meta["finish_reason"]) and ending["type"] == "abort":
        raise (ExternalEngineRefusal if ending.get("status_code") == 400 else ExternalEngineError)(
            str(ending.get("message"))
        )
    return meta


def _logprobs(meta: dict[str, Any], side: str, index: int, top_count: int) -> Logprobs:
    top = meta[f"{side}_top_logprobs"][index] if top_count else ()
    return to_logprobs(meta[f"{side}_token_logprobs"][index][0], ((each[1], each[0]) for each in top), top_count)
