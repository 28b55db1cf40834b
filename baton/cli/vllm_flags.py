"""What each flag of `vllm serve` means to `baton serve`.

A flag is translated if Baton has its meaning. It is dropped, with a note, if Baton does the same unasked or if only
speed depends on it. One that would change answers or loosen a limit is refused with what to do, and so is any flag that
is in no table here. The names are those of vLLM 0.32, and the older ones that model cards still have.
"""

import json
import os
import re
from collections.abc import Callable
from decimal import Decimal
from enum import Enum, auto
from typing import Any, NamedTuple

from baton.flags import variable_name
from baton.terminal.files import parse_object
from baton_common.settings import GPU_CHUNK_TOKENS, Quantization

ON, OFF = "true", "false"  # the value of a switch, and of its --no- form


class Arity(Enum):
    SWITCH = auto()
    ONE = auto()
    SEVERAL = auto()  # as in `--api-key a b`; each value is translated by itself


class FlagTranslation(NamedTuple):
    argument: str | None = None  # for `baton serve`
    note: str | None = None  # follows the flag's name in the log
    tunes_engine: bool = False  # it would have an effect on vLLM as an external engine


class VllmFlag(NamedTuple):
    arity: Arity
    translate: Callable[[str], FlagTranslation]  # raises a `ValueError` that says what to change


def _each(names: str, translate: Callable[[str], FlagTranslation]) -> dict[str, VllmFlag]:
    """In `names`, a flag that takes a value ends in `=`, and one that takes several in `+`."""
    arities = {"=": Arity.ONE, "+": Arity.SEVERAL}
    return {
        f"--{name.rstrip('=+')}": VllmFlag(arities.get(name[-1], Arity.SWITCH), translate) for name in names.split()
    }


def _becomes(name: str, flag: str, convert: Callable[[str], object] = str) -> dict[str, VllmFlag]:
    return _each(name, lambda value: FlagTranslation(f"{flag}={convert(value)}"))


def _not_needed(names: str, reason: str) -> dict[str, VllmFlag]:
    return _each(names, lambda _: FlagTranslation(note=f"is not needed: {reason}"))


def _ignored(names: str, reason: str, *, tunes_engine: bool = False) -> dict[str, VllmFlag]:
    return _each(names, lambda _: FlagTranslation(note=f"is ignored: {reason}", tunes_engine=tunes_engine))


def _refused(
    names: str, advice: str, *, unless: str = "", reason: str = "Baton does that anyway"
) -> dict[str, VllmFlag]:
    """`unless` lists the values that ask for nothing but what Baton does, and `reason` is the note for those."""

    def translate(value: str) -> FlagTranslation:
        if "".join(value.split()) in (OFF, "{}", *unless.split()):
            return FlagTranslation(note=f"is not needed: {reason}")
        raise ValueError(advice)

    return _each(names, translate)


def _token_count(text: str) -> int | str:
    """A small suffix is a power of 1,000, and a capital one of 1,024. Typer judges whatever has no suffix."""
    if (parts := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", text.strip())) is None:
        return text
    number, suffix = parts.groups()
    return int(Decimal(number) * (1024 if suffix.isupper() else 1000) ** (1 + "km".index(suffix.lower())))


def _max_model_len(value: str) -> FlagTranslation:
    if value.lower() in ("auto", "-1"):
        return FlagTranslation(note="is not needed: the context is the model's, or as much as the KV pool holds")
    return FlagTranslation(f"--max-model-len={_token_count(value)}")


def _batched_tokens(value: str) -> FlagTranslation:
    """vLLM measures the memory that such a step needs, whereas Baton sets a fixed amount aside."""
    tokens = str(_token_count(value))
    is_large = tokens.isdecimal() and int(tokens) > GPU_CHUNK_TOKENS
    note = "may need more memory on a GPU than Baton sets aside for a step; if that runs out, remove the flag"
    return FlagTranslation(f"--chunk-tokens={tokens}", note if is_large else None)


def _prefix_caching(value: str) -> FlagTranslation:
    if value == OFF:
        return FlagTranslation("--no-prefix-cache")
    return FlagTranslation(note="is not needed: prefix caching is on by default")


def _trust_remote_code(value: str) -> FlagTranslation:
    if value == OFF and os.environ.get(variable := variable_name("trust_remote_code")):
        raise ValueError(f"unset {variable} instead")
    return FlagTranslation("--trust-remote-code" if value == ON else None)


def _quantization(value: str) -> FlagTranslation:
    if value.lower() in tuple(Quantization):
        return FlagTranslation(f"--quantization={value.lower()}")
    if value.removesuffix("_marlin") in (
        "awq",
        "gptq",
        "compressed-tensors",
        "fbgemm_fp8",
        "gguf",
        "moe_wna16",
        "mxfp4",
    ):
        return FlagTranslation(note="is not needed: a checkpoint's own quantization is read from its files")
    raise ValueError(
        "remove it if the checkpoint is quantized already; to quantize at the start, give --quantization int8 or int4"
    )


def _kv_cache_dtype(value: str) -> FlagTranslation:
    if value in ("auto", "bfloat16"):
        return FlagTranslation(note="is not needed: the KV cache has 16 bits by default, as float16")
    if value not in ("float16", "int8"):
        raise ValueError("remove it for a KV cache in float16, or on a CPU give --kv-cache-dtype int8")
    return FlagTranslation(f"--kv-cache-dtype={value}")


def _speculation(config: dict[str, Any]) -> FlagTranslation:
    method, model = config.get("method"), config.get("model")
    if (method or model) in ("ngram", "ngram_gpu", "[ngram]"):
        return FlagTranslation("--speculative=ngram")
    if str(method).endswith("mtp"):
        return FlagTranslation("--speculative=mtp")
    if model and method in (None, "draft_model"):
        return FlagTranslation(f"--speculative-model={model}")
    note = "is ignored: it changes only speed, and Baton drafts by n-gram lookup, an MTP head or --speculative-model"
    return FlagTranslation(note=note, tunes_engine=True)


def _lora_module(value: str) -> str:
    if not value.lstrip().startswith("{"):
        return value
    match parse_object(value):
        case {"name": str(name), "path": str(path)}:
            return f"{name}={path}"
    raise ValueError('give NAME=PATH, or a JSON object with a "name" and a "path"')


def _origins(value: str) -> str:
    if not value.lstrip().startswith("["):
        return value
    try:
        return ",".join(json.loads(value))
    except (ValueError, TypeError) as error:
        raise ValueError("give a JSON list of texts, or the origins with commas between") from error


_IN_CONFIG = "download the model to a folder and serve that, with"
_TRANSLATED = {
    **_becomes("tensor-parallel-size=", "--tp"),
    **_becomes("pipeline-parallel-size=", "--pp"),
    **_becomes("data-parallel-size=", "--unified"),
    **_each("max-num-batched-tokens=", _batched_tokens),
    **_becomes("max-num-queued-reqs=", "--max-queued-requests", _token_count),
    **_becomes("block-size=", "--page-size"),
    **_becomes("device-memory-utilization=", "--gpu-memory-utilization"),
    **_becomes("ssl-certfile=", "--tls-cert"),
    **_becomes("ssl-keyfile=", "--tls-key"),
    **_each("enable-prefix-caching", _prefix_caching),
    **_each("speculative-config=", lambda value: _speculation(parse_object(value))),
    **_each("spec-method=", lambda value: _speculation({"method": value})),
    # Baton has these under the same name, and vLLM has more ways to write their values.
    **_each("speculative-model=", lambda value: _speculation({"model": value})),
    **_becomes("dtype=", "--dtype", lambda value: {"half": "float16", "float": "float32"}.get(value, value)),
    **_becomes("log-level=", "--log-level", str.lower),
    **_becomes("served-model-name+", "--served-model-name"),
    **_becomes("api-key+", "--api-key"),
    **_becomes("allowed-media-domains+", "--allowed-media-domains"),
    **_becomes("allowed-origins=", "--allowed-origins", _origins),
    **_becomes("lora-modules+", "--lora-modules", _lora_module),
    **_each("max-model-len=", _max_model_len),
    **_each("trust-remote-code", _trust_remote_code),
    **_each("quantization=", _quantization),
    **_each("kv-cache-dtype=", _kv_cache_dtype),
}
_DROPPED = {
    **_not_needed("enable-auto-tool-choice tool-call-parser=", "tool calls are parsed in the chat template's format"),
    **_not_needed("enable-reasoning reasoning-parser=", "reasoning is parsed in the chat template's format"),
    **_not_needed("enable-lora max-loras= max-cpu-loras= max-lora-rank=", "all --lora-modules are loaded, at any rank"),
    **_not_needed("enable-prompt-tokens-details", "the usage always has the cached tokens"),
    **_not_needed("enable-request-id-headers", "every reply has an X-Request-Id"),
    **_not_needed("guided-decoding-backend=", "llguidance enforces every structured output"),
    **_ignored("enable-chunked-prefill", "prefill is always chunked, by --chunk-tokens"),
    **_ignored("scheduling-policy=", "a request's priority always counts"),
    **_ignored("seed=", "give a request its own seed, and it gets the same answer each time"),
    **_ignored("stream-interval=", "each token is sent as it is sampled"),
    **_ignored("enable-expert-parallel", "--tp divides the experts among a node's ranks", tunes_engine=True),
    **_ignored(
        """disable-log-requests enable-log-requests disable-log-stats disable-uvicorn-access-log uvicorn-log-level=
        max-log-len= disable-access-log-for-endpoints=""",
        "--log-level sets how much is logged",
    ),
    **_ignored(
        """enforce-eager async-scheduling compilation-config= optimization-level= performance-mode= kernel-config=
        cudagraph-capture-sizes+ cuda-graph-sizes+ max-cudagraph-capture-size= max-seq-len-to-capture=
        attention-backend= attention-config= moe-backend= linear-backend= mamba-backend= all2all-backend=
        enable-flashinfer-autotune disable-cascade-attn disable-custom-all-reduce enable-eplb eplb-config=
        decode-context-parallel-size= swap-space= mamba-cache-mode= disable-hybrid-kv-cache-manager
        mm-encoder-tp-mode= mm-encoder-attn-backend= mm-processor-cache-gb= mm-processor-cache-type= skip-mm-profiling
        disable-mm-preprocessor-cache disable-chunked-mm-input long-prefill-token-threshold= num-scheduler-steps=
        num-speculative-tokens= spec-tokens= spec-model= ngram-prompt-lookup-max= api-server-count=
        model-loader-extra-config= safetensors-load-strategy= max-parallel-loading-workers= use-v2-block-manager""",
        "it tunes the speed of vLLM's own engine",
        tunes_engine=True,
    ),
}
_REFUSED = {
    # They would change answers.
    # Beside "rope_parameters", a "rope_scaling" would replace them, and so reset the model's rope_theta.
    **_refused(
        "rope-scaling=",
        f'{_IN_CONFIG} these keys in "rope_parameters" or, if it has none, in "rope_scaling" in its config.json',
    ),
    **_refused("rope-theta=", f'{_IN_CONFIG} "rope_theta" set to this value in its config.json'),
    **_refused("hf-overrides= hf-config-path= disable-sliding-window", f"{_IN_CONFIG} this change in its config.json"),
    **_refused(
        "generation-config= override-generation-config=",
        f"send the sampling parameters in each request, or {_IN_CONFIG} them in its generation_config.json",
        unless="auto",
    ),
    **_refused(
        "default-chat-template-kwargs=",
        "send them as chat_template_kwargs in each request, or set them in a --chat-template",
    ),
    **_refused(
        "tokenizer-mode=",
        "remove it, and Baton uses the model's tokenizer.json and chat template, whose prompts may differ",
        unless="auto hf slow",
        reason="the tokenizer is the model's tokenizer.json",
    ),
    **_refused(
        "load-format= config-format=",
        "remove it, and Baton reads config.json and safetensors, PyTorch or GGUF weights",
        unless="auto hf mistral safetensors fastsafetensors instanttensor runai_streamer pt gguf",
        reason="Baton reads Hugging Face's layout, or a GGUF file",
    ),
    **_refused(
        "chat-template-content-format=", "remove it, and a message's texts are joined by newlines", unless="auto string"
    ),
    **_refused("tokenizer-revision= code-revision=", "give --revision for all files, or a folder as --tokenizer"),
    **_refused(
        "runner= task=",
        "remove it, and the model's files decide what it is served for",
        unless="auto generate pooling embed embedding score",
        reason="the model's files decide what it is served for",
    ),
    **_refused(
        "convert= pooler-config= override-pooler-config=", "remove it, and the model's files decide", unless="auto"
    ),
    **_refused("model-impl=", "remove it, or choose the engine with --backend", unless="auto"),
    **_refused("max-logprobs=", "remove it, and a request may ask for up to 20", unless="20"),
    **_refused("logprobs-mode=", "remove it, and logprobs are the model's raw ones", unless="raw_logprobs"),
    **_refused(
        "mm-processor-kwargs= media-io-kwargs=",
        "remove it, and the model's preprocessor config and --video-frames decide how media are scaled",
    ),
    **_refused(
        "tool-parser-plugin= reasoning-parser-plugin=", "remove it, and the formats are taken from the chat template"
    ),
    **_refused("logits-processors+ middleware= tool-server=", "remove it, since Baton runs no plugins or tools"),
    # They guard something.
    **_refused(
        "limit-mm-per-prompt= language-model-only",
        "remove it, and a request may have up to 32 files, of any kind that the model takes",
    ),
    **_refused("allowed-local-media-path=", "remove it and send files as data: URLs, since Baton reads no local media"),
    **_refused(
        "ssl-ca-certs= ssl-cert-reqs= ssl-ciphers= enable-ssl-refresh",
        "remove it and have a proxy do this, since Baton's TLS has only --tls-cert and --tls-key",
        unless="0",
    ),
    **_refused(
        "allow-credentials allowed-methods= allowed-headers=",
        "remove it, since Baton's CORS has only --allowed-origins",
    ),
    **_refused("uds=", "give --host and --port, since Baton listens on no Unix socket"),
    **_refused("root-path=", "remove it, and have the proxy strip that prefix"),
    # Baton does these in another way.
    **_refused("hf-token=", "set HF_TOKEN instead"),
    **_refused("download-dir=", "set HF_HUB_CACHE to that folder instead"),
    **_refused("device-ids=", "name the GPUs as in --devices cuda:0,cuda:1"),
    **_refused("kv-cache-memory-bytes= num-gpu-blocks-override=", "give the pool's size in tokens, as --kv-tokens"),
    **_refused("cpu-offload-gb=", "serve a GGUF file with --backend llama-cpp, which offloads layers", unless="0"),
    **_refused("kv-transfer-config=", "give --prefill N --decode N instead, and Baton moves the KV itself"),
    **_refused("distributed-executor-backend=", "for Ray, give --ray-address auto instead", unless="mp uni"),
    **_refused(
        """nnodes= node-rank= master-addr= master-port= headless data-parallel-size-local= data-parallel-address=
        data-parallel-rpc-port= data-parallel-rank= data-parallel-start-rank= data-parallel-hybrid-lb""",
        "to span hosts, give --ray-address, or start `baton unified --master URL` on each of the others",
    ),
}

VLLM_FLAGS = _TRANSLATED | _DROPPED | _REFUSED
PARALLEL_SIZES = "--tensor-parallel-size", "--pipeline-parallel-size", "--data-parallel-size"
SHORT_NAMES = {
    **dict(zip(("-tp", "-pp", "-dp"), PARALLEL_SIZES, strict=True)),
    **{name.removesuffix("-size"): name for name in PARALLEL_SIZES},  # vLLM takes any prefix, and these are in use
    "-q": "--quantization",
    "-ep": "--enable-expert-parallel",
    "-dcp": "--decode-context-parallel-size",
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
    "-O": "--optimization-level",
}
