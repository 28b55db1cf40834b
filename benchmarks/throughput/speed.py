"""Throughput beside the servers in `PEER`, and as a share of the host's peaks: `make bench-speed`.

`MODEL` and `ARGS` are Baton's model and flags, and the peers should have that model in the same width of weights.
`LOADS` chooses among prefill, one, many and long, with spaces between.

The shares count the work that the model needs, whatever a server really does: the same arithmetic for all, and the
bytes of Baton's weights and KV.
"""

import asyncio
import re
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from baton.bench.runner import BenchRun
from baton.bench.summary import Summary
from baton.bench.target import BenchTarget
from baton.bench.workload import BenchRequest
from baton.transformers_import import import_transformers_without_torch
from baton_common.checkpoint import Checkpoint
from baton_common.scheduling.slo import SloLimits
from baton_common.settings import ModelSettings
from baton_common.system.host import usable_cores
from benchmarks.cluster import baton_target, chosen, given_flags, given_model, peers, weight_bytes
from model_engine.weights import WeightPrecision

CLUSTERS = {"unified": ["--unified=1"], "1+1": []}


class ThroughputBenchLoad(NamedTuple):
    streams: int
    prompt_tokens: int
    output_tokens: int
    rounds: int

    def prefill_speed(self, summary: Summary) -> float:
        return float(self.prompt_tokens / summary["ttft_s"]["p50"])

    def within(self, context_tokens: int) -> "ThroughputBenchLoad":
        return self._replace(prompt_tokens=min(self.prompt_tokens, context_tokens - self.output_tokens))


LOADS = {
    "prefill": ThroughputBenchLoad(1, 512, 1, 7),
    "one": ThroughputBenchLoad(1, 32, 64, 7),
    "many": ThroughputBenchLoad(16, 16, 64, 5),
    "long": ThroughputBenchLoad(1, 8192 - 64, 64, 1),
}


class Column(NamedTuple):
    """Each server's tokens a second, and the request, or the part of one, that they were taken on."""

    title: str
    rates: list[float]
    prompt_tokens: int
    output_tokens: int
    counted_tokens: int | None  # the tokens of a request that the rate counts; None for a stream, which memory bounds


class ModelWork(NamedTuple):
    """What the tokens of a model with Llama's or Mixtral's blocks cost."""

    layer_weights: int  # in the matmuls of all layers
    head_weights: int
    query_features: int  # of a token, in all layers
    weight_bytes: float  # that a step reads
    kv_bytes: int  # of a token

    @classmethod
    def of(cls, config: Any, stored_bytes: int, kv_value_bytes: int) -> "ModelWork":
        hidden, layers = config.hidden_size, config.num_hidden_layers
        head_dim = getattr(config, "head_dim", None) or hidden // config.num_attention_heads
        queries, keys = config.num_attention_heads * head_dim, config.num_key_value_heads * head_dim
        chosen, experts = (getattr(config, name, 1) for name in ("num_experts_per_tok", "num_local_experts"))
        mlp = 3 * layers * hidden * getattr(config, "moe_intermediate_size", config.intermediate_size)
        body = layers * hidden * (2 * queries + 2 * keys) + chosen * mlp
        head = config.vocab_size * hidden
        unread = 0 if config.tie_word_embeddings else head  # of an embedding that is not the head, a step reads a row
        read_bytes = stored_bytes * (body + head) / (body + head + unread + (experts - chosen) * mlp)
        return cls(body, head, layers * queries, read_bytes, 2 * layers * keys * kv_value_bytes)

    def request_flops(self, prompt_tokens: int, output_tokens: int) -> int:
        """Every token but the last goes through the layers, and the head runs once for each token of output."""
        tokens = prompt_tokens + output_tokens - 1
        attention = 2 * self.query_features * tokens * (tokens + 1) // 2  # by keys and by values, up to each token
        return 2 * (self.layer_weights * tokens + self.head_weights * output_tokens + attention)

    def step_bytes(self, prompt_tokens: int, output_tokens: int) -> float:
        """The mean over the decoding steps of one stream."""
        return self.weight_bytes + self.kv_bytes * (prompt_tokens + output_tokens / 2)


def measure(targets: list[BenchTarget], load: ThroughputBenchLoad) -> list[Summary]:
    benchmark = BenchRun(targets, {None: [BenchRequest(0, load.prompt_tokens, load.output_tokens)] * load.streams})
    asyncio.run(benchmark.run(None, load.rounds, None))
    summaries = benchmark.summaries(SloLimits())
    assert not any(summary["failed"] or summary["short_answers"] for summary in summaries), summaries
    return summaries


def columns_of(name: str, load: ThroughputBenchLoad, summaries: list[Summary]) -> list[Column]:
    prompt, output = load.prompt_tokens, load.output_tokens
    prefill = Column(f"Prefill of {prompt:,}", [load.prefill_speed(each) for each in summaries], prompt, 1, prompt)
    stream = Column("One stream", [each["stream_tokens_per_second"] for each in summaries], prompt, output, None)
    totals = [each["output_tokens_per_second"] for each in summaries]
    return {
        "prefill": [prefill],
        "one": [stream],
        "many": [Column(f"{load.streams} streams", totals, prompt, output, output)],
        "long": [prefill, stream._replace(title="One stream after it")],
    }[name]


def rate_cells(rates: list[float], peer_names: list[str]) -> list[str]:
    """The peers' rates come first. Each of the others gets its ratio to the best of those."""
    cells = [f"{rate:,.{int(rate < 100)}f}" for rate in rates]
    if peer_names:
        best_rate, best_name = max(zip(rates, peer_names, strict=False))
        for row in range(len(peer_names), len(rates)):
            cells[row] += f" ({rates[row] / best_rate:.2f}x {best_name})"
    return cells


def print_table(corner: str, names: list[str], titles: list[str], cells: Sequence[list[str]]) -> None:
    """`cells` has a list for each column."""
    print(f"\n| {' | '.join([corner, *titles])} |\n|{'---|' * (1 + len(titles))}")
    for row in zip(names, *cells, strict=True):
        print(f"| {' | '.join(row)} |")


def print_shares(names: list[str], columns: list[Column], model: dict[str, Any], numerics: str) -> None:
    """`model` and `numerics` are from a Baton cluster's /model and /cluster."""
    import_transformers_without_torch()
    checkpoint, stored_bytes = Checkpoint(ModelSettings(given_model())), weight_bytes(model)
    if not stored_bytes or any(rank["device"] != "cpu" for rank in model["nodes"][0]["ranks"]):
        print("\nThe shares of the peaks are left out, since the model is not in Baton's own engine on a CPU.")
        return
    is_like_llama = checkpoint.raw_config["model_type"] in ("llama", "mistral", "qwen2", "qwen3")
    if not is_like_llama or getattr(checkpoint.config, "sliding_window", None):
        print("\nThe shares of the peaks are left out, since only Llama's blocks with full attention are counted.")
        return
    from benchmarks.throughput.peaks import cpu_name, measure_peaks  # here, since only a CPU's run needs Numba

    precision = next(part for part in re.split("[/,]|mostly-", numerics) if part in list(WeightPrecision))
    kv_value_bytes = 1 if re.search("--kv-cache-dtype[= ]int8", " ".join(given_flags())) else 2
    work = ModelWork.of(checkpoint.config, stored_bytes, kv_value_bytes)
    peaks = measure_peaks(usable_cores(), precision)
    units = ", ".join(f"{unit} {flops / 1e9:,.0f}" for unit, flops in peaks.flops_by_unit.items())
    print(f"\n{cpu_name()}, {usable_cores()} cores. Memory: {peaks.bytes_per_second / 1e9:.1f} GB/s. GOP/s: {units}.")
    print(
        f"A step reads {work.weight_bytes / 1e6:,.0f} MB of {precision} weights, and {work.kv_bytes:,} bytes a token."
    )

    titles, cells = [], []
    for title, rates, prompt, output, counted_tokens in columns:
        if counted_tokens is None:
            limit, token_s = "memory", work.step_bytes(prompt, output) / peaks.bytes_per_second
        else:
            limit, token_s = peaks.unit, work.request_flops(prompt, output) / counted_tokens / peaks.flops
        titles.append(f"{title} ({limit})")
        cells.append([f"{rate * token_s:.0%}" for rate in rates])
    print_table("Share of the peak", names, titles, cells)


def compare(clusters: dict[str, list[str]]) -> None:
    load_names, others, arguments = chosen("LOADS", LOADS), peers(), [given_model(), *given_flags()]
    with ExitStack() as stack:
        ours = [stack.enter_context(baton_target(name, *arguments, *flags)) for name, flags in clusters.items()]
        context = min(asyncio.run(each.server.get("/v1/models"))["data"][0]["max_model_len"] for each in ours)
        model, cluster = (asyncio.run(ours[0].server.get(path)) for path in ("/model", "/cluster"))
        columns = []
        for name in load_names:
            load = LOADS[name].within(context)
            columns += columns_of(name, load, measure(others + ours, load))
    peer_names, numerics = [peer.name for peer in others], cluster["nodes"][0]["numerics"]
    names, cells = [*peer_names, *clusters], [rate_cells(column.rates, peer_names) for column in columns]
    print(f"{' '.join(arguments)} ({numerics})")
    print_table("Tokens a second", names, [column.title for column in columns], cells)
    print_shares(names, columns, model, numerics)


if __name__ == "__main__":
    compare(CLUSTERS)
