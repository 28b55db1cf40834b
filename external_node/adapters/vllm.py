"""The adapter for vLLM, through `/v1/completions` with token ids in and out."""

import os
import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from itertools import islice
from pathlib import Path
from typing import Any

from baton_common.protocol.messages import CAPABILITIES, Logprobs
from baton_common.protocol.prefix_hash import prefix_hash
from baton_common.settings import EngineKind
from baton_common.system.host import free_memory_bytes
from external_node.adapters import interface
from external_node.adapters.interface import EngineCommandLine, ExternalEngineInfo, ExternalLaunchConfig, to_flags
from external_node.engine_client import ExternalEngineRefusal
from external_node.upstream_request import ExternalPrefillStart, ExternalRequest, ExternalToken, sum_biases, to_logprobs

_MAX_LISTED_IDS = 1024  # in `logit_bias` or `allowed_token_ids`; with more, vLLM's worker raises
_MAX_STOP_IDS = 64
_BAN_BIAS = -100.0  # the lowest bias that vLLM accepts
_CPU_KV_GIB = 4  # without a limit, its CPU build takes nine tenths of all memory


class VllmAdapter(interface.ExternalEngineAdapter):
    backend, program, owned_by = EngineKind.VLLM, "vllm", "vllm"
    install_hint = "`pip install vllm`, best in an environment of its own"
    settings = frozenset({"tp", "pp", "dtype"})
    max_allowed_ids = _MAX_LISTED_IDS
    _model = ""  # the name that it serves

    @staticmethod
    def command(launch: ExternalLaunchConfig) -> EngineCommandLine:
        node, checkpoint = launch.node, launch.checkpoint
        options = {
            "--revision": checkpoint.commit,
            "--tokenizer": checkpoint.settings.tokenizer,
            "--trust-remote-code": checkpoint.settings.trust_remote_code,
            "--host": "127.0.0.1",
            "--port": launch.port,
            "--dtype": node.dtype,
            "--max-model-len": launch.context_tokens,
            "--gpu-memory-utilization": launch.utilization,
            "--max-num-seqs": node.max_num_seqs,
            "--max-num-batched-tokens": node.chunk_tokens,
            "--tensor-parallel-size": node.tp,
            "--pipeline-parallel-size": node.pp,
            "--generation-config": "vllm",
            "--middleware": "baton_vllm_guard.VllmApiKeyMiddleware",
        }
        kv_gib = max(1, min(_CPU_KV_GIB, int(free_memory_bytes() * node.kv_memory_fraction) >> 30))
        defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_CPU_KVCACHE_SPACE": str(kv_gib)}
        search_path = filter(None, [str(Path(__file__).with_name("vllm_path")), os.environ.get("PYTHONPATH")])
        own = {"VLLM_API_KEY": launch.api_key, "PYTHONPATH": os.pathsep.join(search_path), **launch.visible_gpus_env}
        environment = {**defaults, **os.environ, **own}
        return EngineCommandLine([*_server_argv(launch.program), launch.model, *to_flags(options)], environment)

    async def capabilities(self, launch: ExternalLaunchConfig | None) -> ExternalEngineInfo:
        model = (await self.client.json("/v1/models"))["data"][0]
        self._model, tokens = model["id"], model["max_model_len"]
        cache = "".join(re.findall(r"^vllm:cache_config_info.*", await self.client.text("/metrics"), re.MULTILINE))
        labels = dict(re.findall(r'(\w+)="(\d+)"', cache))
        kv_tokens = int(labels.get("num_gpu_blocks", 0)) * int(labels.get("block_size", 0))
        version = (await self.client.json("/version"))["version"]
        return ExternalEngineInfo(version, CAPABILITIES - {"media"}, tokens, max(tokens, kv_tokens))

    async def tokenize(self, text: str) -> list[int]:
        body = {"model": self._model, "prompt": text, "add_special_tokens": False}
        return list((await self.client.json("/tokenize", body))["tokens"])

    async def generate(self, request: ExternalRequest) -> AsyncGenerator[ExternalPrefillStart | ExternalToken]:
        sampling, top_count = request.sampling, request.sampling.top_logprobs
        body = {
            **self._base_body(request.token_ids, top_count, request.cache_salt),
            "max_tokens": request.max_tokens,
            "stream": True,
            "ignore_eos": True,
            "stop_token_ids": sorted(request.stop_ids)[:_MAX_STOP_IDS],
            "seed": sampling.seed,
            **request.sampling_fields(),
            **request.penalty_fields(),
            "repetition_penalty": sampling.repetition_penalty,
            "logit_bias": _biases(request) or None,
            "allowed_token_ids": request.allowed_ids or None,
        }
        async with aclosing(self.client.events("/v1/completions", request.with_options(body))) as events:
            async for event in events:
                for choice in event["choices"]:
                    for index, token_id in enumerate(choice["token_ids"]):
                        logprobs = None if top_count is None else _logprobs(choice, index, top_count)
                        yield ExternalToken(token_id, logprobs)

    async def prompt_logprobs(self, prompt: Sequence[int], top_count: int, cache_salt: str) -> list[Logprobs]:
        body = {**self._base_body(prompt, top_count, cache_salt), "echo": True, "max_tokens": 0}
        (choice,) = (await self.client.json("/v1/completions", body))["choices"]
        return [_logprobs(choice, index, top_count) for index in range(1, len(prompt))]

    def _base_body(self, token_ids: Sequence[int], top_count: int | None, cache_salt: str) -> dict[str, Any]:
        return {
            "model": self._model,
            "prompt": token_ids,
            "n": 1,
            "logprobs": top_count,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "cache_salt": prefix_hash((), cache_salt) if cache_salt else None,  # vLLM refuses some characters
        }


def _server_argv(program: Path) -> list[str]:
    """In the vllm-cpu package the `vllm` command fails, as it looks for its version under the name vllm."""
    folder = program.resolve().parent
    if any(folder.parent.glob("lib/python*/site-packages/vllm_cpu-*.dist-info")):
        return [str(folder / "python"), "-m", "vllm.entrypoints.openai.api_server", "--model"]
    return [str(program), "serve"]


def _biases(request: ExternalRequest) -> dict[int, float]:
    own = request.sampling.logit_bias
    if (room := _MAX_LISTED_IDS - len(own) - len(request.banned_ids)) < 0:
        raise ExternalEngineRefusal(f"vLLM takes a logit_bias for at most {_MAX_LISTED_IDS} tokens")
    penalties = islice(request.penalty_biases().items(), room)
    return sum_biases(own, penalties) | dict.fromkeys(request.banned_ids, _BAN_BIAS)


def _logprobs(choice: dict[str, Any], index: int, top_count: int) -> Logprobs:
    top = choice["logprobs"]["top_logprobs"][index].items()
    others = ((int(name.removeprefix("token_id:")), logprob) for name, logprob in top)
    return to_logprobs(choice["logprobs"]["token_logprobs"][index], others, top_count)
