"""Everything that an operator can set. Each field is a command-line flag and a `BATON_*` variable."""

import os
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, TypeVar

from baton_common.scheduling.slo import SloLimits

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_URL = "http://127.0.0.1:8000"
GPU_UTILIZATION = 0.9
CPU_CHUNK_TOKENS, AMX_CHUNK_TOKENS, GPU_CHUNK_TOKENS = 96, 512, 1024

EXTERNAL_CONTEXT_TOKENS = 8192  # leaves an 8 GB GPU room for the weights
MAX_MODEL_LEN_HELP = f"Context length. Default: the model's, or {EXTERNAL_CONTEXT_TOKENS} with an external engine."

T = TypeVar("T")


def setting(default: T, description: str, **flag: Any) -> T:
    """A field with its help text, and whatever else its flag needs (`min`, `max`, `metavar`, `hidden`).

    A flag that is repeated overrides itself, unless it is `several` (a list), `joined` (with commas) or taken `once`.
    """
    return field(default=default, metadata={"help": description, **flag})


def secret(description: str, **flag: Any) -> Any:
    """A field that is never printed, and reaches a child process through its environment."""
    return field(default=None, repr=False, metadata={"help": description, "secret": True, "metavar": "SECRET", **flag})


class HandoffMode(StrEnum):
    DECODE_FIRST = "decode-first"
    PREFILL_FIRST = "prefill-first"


class LocalPrefillMode(StrEnum):
    AUTO = "auto"
    NEVER = "never"


class RoutingPolicyName(StrEnum):
    CACHE_AWARE = "cache-aware"
    LEAST_LOAD = "least-load"
    ROUND_ROBIN = "round-robin"
    RANDOM = "random"


class TransportChoice(StrEnum):
    AUTO = "auto"
    SHM = "shm"
    TCP = "tcp"
    NIXL = "nixl"


class EngineKind(StrEnum):
    AUTO = "auto"
    BATON = "baton"
    LLAMA_CPP = "llama-cpp"
    VLLM = "vllm"
    SGLANG = "sglang"


class KernelBackendName(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"
    REFERENCE = "reference"


class CpuIsa(StrEnum):
    AUTO = "auto"
    AMX = "amx"
    AVX512_BF16 = "avx512-bf16"
    AVX512_VNNI = "avx512-vnni"
    AVX_VNNI = "avx-vnni"
    AVX2 = "avx2"
    I8MM = "i8mm"
    DOTPROD = "dotprod"
    BASELINE = "baseline"


class Dtype(StrEnum):
    AUTO = "auto"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"


class KvCacheDtype(StrEnum):
    FLOAT16 = "float16"
    INT8 = "int8"


class Quantization(StrEnum):
    NONE = "none"
    INT8 = "int8"
    INT4 = "int4"


class SpeculativeMethod(StrEnum):
    NONE = "none"
    NGRAM = "ngram"
    MTP = "mtp"


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


@dataclass(frozen=True)
class LogSettings:
    log_level: LogLevel = setting(LogLevel.INFO, "How much to log.")
    log_format: LogFormat = setting(LogFormat.TEXT, "json writes one object on each line, for log collectors.")


@dataclass(frozen=True)
class ModelSettings:
    """Settings of every process that reads the model's files."""

    model: str = setting(
        DEFAULT_MODEL,
        "A Hugging Face model name, a folder, a GGUF file, or OWNER/REPOSITORY:Q4_K_M for one on the hub.",
        positional=True,
    )
    revision: str | None = setting(None, "Branch, tag or commit of the model.")
    tokenizer: str | None = setting(None, "Name or folder of the tokenizer, if it is not the model's.")
    trust_remote_code: bool = setting(False, "Let the model's own Python code define its config and tokenizer.")
    lora_modules: list[str] | None = setting(
        None,
        "A LoRA adapter in PEFT's format, which requests choose as their model. Repeat for several.",
        metavar="NAME=PATH",
        several=True,
    )
    max_model_len: int | None = setting(None, MAX_MODEL_LEN_HELP, min=2)
    cache_dir: Path | None = setting(None, "For compiled kernels and converted models. Default: ~/.cache/baton.")

    @property
    def cache_folder(self) -> Path:
        return self.cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "baton"


@dataclass(frozen=True)
class SecuritySettings:
    """Settings that every process takes."""

    cluster_token: str | None = secret("The secret that all of a cluster's processes share.")
    insecure: bool = setting(False, "Listen beyond loopback even without a cluster token.")
    tls_ca: Path | None = setting(None, "Certificates to trust for https URLs, in PEM. Default: the system's.")


@dataclass(frozen=True)
class TlsSettings:
    """Settings of a process that serves HTTP."""

    tls_cert: Path | None = setting(None, "Serve https with this certificate chain, in PEM.")
    tls_key: Path | None = setting(None, "The certificate's private key, if it is in a file of its own.")


@dataclass(frozen=True)
class DiscoverySettings:
    config_server: str | None = setting(None, "Where masters register and nodes find them.", metavar="URL", once=True)


@dataclass(frozen=True)
class ConfigServerSettings:
    host: str = setting("127.0.0.1", "Address to listen on.")
    port: int = setting(8500, "Port to listen on; 0 takes a free one.", min=0, max=65535)


@dataclass(frozen=True)
class SloSettings:
    ttft_slo: float = setting(SloLimits.ttft_s, "SLO for the time to first token (TTFT), in seconds.", min=0.001)
    itl_slo: float = setting(
        SloLimits.itl_s, "SLO for inter-token latency (ITL), in seconds: the mean of a request's worst 10%.", min=0.001
    )

    @property
    def limits(self) -> SloLimits:
        return SloLimits(self.ttft_slo, self.itl_slo)


@dataclass(frozen=True)
class RoutingSettings(SloSettings):
    handoff: HandoffMode = setting(HandoffMode.DECODE_FIRST, "Reserve the decoder's KV before or after prefill.")
    selector: RoutingPolicyName = setting(RoutingPolicyName.CACHE_AWARE, "The policy that routes requests to nodes.")
    local_prefill: LocalPrefillMode = setting(
        LocalPrefillMode.AUTO, "auto lets any node do either job under load. never keeps the strict split."
    )
    auto_balance: bool = setting(False, "Switch nodes between prefill and decode as the load changes.")


@dataclass(frozen=True)
class MasterSettings(RoutingSettings):
    host: str = setting("127.0.0.1", "Address to listen on.")
    port: int = setting(8000, "Port to listen on; 0 takes a free one.", min=0, max=65535)
    api_key: list[str] | None = secret("The bearer token that clients must send. Repeat for several.", several=True)
    api_key_file: Path | None = setting(None, "A TOML file of named API keys with limits. Changes apply at once.")
    announce_url: str | None = setting(None, "This master's URL on the config server. Default: where it listens.")
    served_model_name: list[str] | None = setting(
        None, "The model's name in the API. Repeat for several. Default: MODEL.", metavar="NAME", several=True
    )
    chat_template: str | None = setting(None, "A Jinja file, or its text, to use in place of the model's template.")
    allowed_origins: str | None = setting(None, "Comma-separated web origins that CORS allows, or *.", joined=True)
    allowed_media_domains: str | None = setting(None, "Comma-separated hosts to fetch media URLs from.", joined=True)
    allowed_backend_options: str | None = setting(
        None, "Comma-separated fields of an external engine that a request's backend_options may set.", joined=True
    )
    video_frames: int = setting(16, "Most frames that are taken from a video, at one a second.", min=1, max=256)
    node_timeout: float = setting(10.0, "Seconds of silence after which a node counts as dead.", min=0.1)
    handoff_timeout: float = setting(30.0, "Seconds of silence after which a KV transfer is given up.", min=0.1)
    failover_timeout: float | None = setting(
        None, "Seconds that a stream waits when no node is left. Default: 30, and more for a slow engine start.", min=0
    )
    no_kv_replication: bool = setting(False, "Do not copy long streams' KV to a second node ahead of a failover.")
    shutdown_timeout: float = setting(30.0, "Seconds that running requests have to finish after SIGTERM.", min=0)
    max_queued_requests: int = setting(4096, "Requests that may wait to start; more get 429.", min=1)
    stream_keep_alive: float = setting(15.0, "Most seconds that a stream goes without an event.", min=0.01)
    no_stream_ids: bool = setting(False, "Send events without id lines, for clients that cannot skip them.")
    otlp_traces_endpoint: str | None = setting(
        None, "Send each request's spans to this OpenTelemetry collector, over HTTP.", metavar="URL"
    )
    response_store: Path | None = setting(None, "A folder for stored responses. Default: memory.", metavar="FOLDER")
    response_store_mb: int = setting(128, "Megabytes of stored responses for each key; 0 stores none.", min=0)

    @property
    def needs_key(self) -> bool:
        return bool(self.api_key or self.api_key_file)


@dataclass(frozen=True)
class ExternalEngineSettings:
    """Which engine a unified node has."""

    backend: str = setting("auto", "The inference engine. auto prefers Baton's own.", metavar="|".join(EngineKind))
    backend_program: str | None = setting(None, "The engine's program, if it is not on the PATH.", metavar="FILE")
    backend_url: str | None = setting(None, "Use a running engine, and do not start one.", metavar="URL", once=True)
    backend_api_key: str | None = secret("The API key of the engine at --backend-url.")
    backend_args: list[str] | None = setting(None, "What follows -- on the command line.", hidden=True)
    n_gpu_layers: str | None = setting(
        None, "Layers that llama.cpp keeps on the GPU. Default: auto, as many as fit.", metavar="N|auto|all"
    )


@dataclass(frozen=True)
class NodeSettings:
    threads: int | None = setting(None, "Compute threads of each node. Default: the busy nodes share the cores.", min=1)
    cores: int | None = setting(None, "Cores that the nodes of a host share. Default: all that it may use.", min=1)
    numa: str = setting(
        "auto",
        "NUMA domains to pin CPU nodes and ranks to, in turn. auto pins them if they divide evenly, else interleaves.",
        metavar="auto|off|N[,N...]",
    )
    device: str = setting("auto", "A torch device. auto is cuda if torch can use such a GPU, and otherwise cpu.")
    tp: int = setting(1, "Tensor parallel size: ranks that share each layer of a node.", min=1, max=256)
    pp: int = setting(1, "Pipeline parallel size: stages among which a node's layers are divided.", min=1, max=256)
    devices: str | None = setting(None, "Comma-separated devices for the ranks. Default: --device.", joined=True)
    tp_master_addr: str | None = setting(
        None, "Where a node's ranks meet, on the host of rank 0. Default: a free port there.", metavar="HOST[:PORT]"
    )
    kernels: KernelBackendName = setting(
        KernelBackendName.AUTO, "Tuned CPU or CUDA kernels, or plain torch for any device."
    )
    cpu_isa: CpuIsa = setting(CpuIsa.AUTO, "The CPU's matrix or dot-product instructions. auto takes the fastest.")
    dtype: Dtype = setting(Dtype.AUTO, "Precision of the weights. auto keeps the checkpoint's.")
    quantization: Quantization = setting(Quantization.NONE, "Quantize the weights, for speed and memory.")
    kv_cache_dtype: KvCacheDtype = setting(KvCacheDtype.FLOAT16, "Precision of the KV cache. int8 is for CPUs.")
    speculative: SpeculativeMethod = setting(
        SpeculativeMethod.NGRAM, "Speculative decoding by prompt lookup, or also by the MTP head. No output changes."
    )
    speculative_model: str | None = setting(
        None, "A small model with the same vocabulary, which drafts tokens. No output changes.", metavar="MODEL"
    )
    page_size: int = setting(32, "Tokens in a page (block) of the KV cache.", min=1, max=4096)
    kv_tokens: int | None = setting(None, "Tokens in each node's KV cache. Default: from free memory.", min=2)
    kv_memory_fraction: float = setting(
        0.5, "Share of free memory for the KV cache without --kv-tokens; serve divides it among nodes.", min=0, max=1
    )
    gpu_memory_utilization: float | None = setting(
        None,
        f"Share of a GPU's memory to use; serve divides it among nodes. Default: {GPU_UTILIZATION}, of which a node "
        "that is started alone takes half if that is ample.",
        min=0,
        max=1,
    )
    weight_sharers: int = setting(
        1, "Nodes whose shares of the GPU each cover a part of the weights.", min=1, hidden=True
    )
    max_cache_gb: float = setting(
        20.0, "Gigabytes of packed weights to keep in --cache-dir. Those in use stay even beyond it.", min=0, max=1e9
    )
    latent_tokens: int | None = setting(
        None, "Image and audio tokens in each node's encoder cache. Default: two contexts, up to 2 GiB.", min=1
    )
    max_num_seqs: int = setting(64, "Most sequences that a node holds at once.", min=1, max=65536)
    chunk_tokens: int | None = setting(
        None,
        f"Chunked prefill: most prompt tokens in one step. Default: {CPU_CHUNK_TOKENS}; {AMX_CHUNK_TOKENS} with AMX, "
        f"up to that with experts, and {GPU_CHUNK_TOKENS} on a GPU.",
        min=1,
    )
    no_prefix_cache: bool = setting(False, "Turn off prefix caching: reuse no KV across requests.")
    kv_cache_dir: Path | None = setting(None, "Keep the prefix cache on disk too, across restarts.", metavar="FOLDER")
    kv_cache_gb: float = setting(
        50.0, "Gigabytes that --kv-cache-dir may take, for all nodes together.", min=0, max=1e9
    )
    kv_host_gb: float = setting(0.0, "Gigabytes of host memory that extend each node's prefix cache.", min=0, max=1e9)
    kv_transport: TransportChoice = setting(
        TransportChoice.AUTO, "For KV transfer. auto is CUDA IPC or shm on one host, else tcp."
    )
    no_kv_encryption: bool = setting(False, "Send KV to other hosts in clear, which is faster. Tokens stay encrypted.")
    advertise: str = setting("127.0.0.1", "Where other nodes reach this one to send KV.", metavar="HOST[:PORT]")
    kv_listen: str | None = setting(None, "Where to listen for KV. Default: --advertise.", metavar="HOST[:PORT]")
    weights_version: int = setting(0, "Raise it with new weights, to replace nodes while others have the old.", min=0)
    drain_timeout: float = setting(30.0, "Seconds after which a draining node exits, whatever it still has.", min=0)

    @property
    def gpu_share(self) -> float:
        return GPU_UTILIZATION if self.gpu_memory_utilization is None else self.gpu_memory_utilization

    @property
    def has_kv_tiers(self) -> bool:
        return bool(self.kv_host_gb or self.kv_cache_dir)

    @property
    def ranks(self) -> int:
        return self.tp * self.pp
