"""Measures a speed profile on a live cluster, whose nodes fit a cost model to their own steps."""

import asyncio
import random
from contextlib import aclosing
from statistics import median
from time import perf_counter
from typing import Any

from baton import AsyncLLM, BatonError
from baton.client.api_client import ApiClient
from baton.plan.profile import FORMAT_VERSION, SpeedProfile

_TOKEN_IDS = range(3, 256)  # every vocabulary has these ids
_OUTPUT_TOKENS = 24
_PROMPT_CHUNKS = 0.5, 2, 24, 0.5, 2, 8
_SLOWDOWN_ROUNDS, _MAX_SLOWDOWN = 7, 4.0


async def profile_of_traffic(server: ApiClient) -> SpeedProfile:
    """From what the nodes have served. Their costs already include how much they have slowed each other."""
    cluster, slots = await _cluster(server), (await server.get("/cluster/activity"))["slots"]
    tokens, accepted = (sum(slot[name] for slot in slots) for name in ("tokens", "accepted_tokens"))
    drafted, drafting_s = (sum(node[name] for node in cluster["nodes"]) for name in ("tokens_drafted", "drafting_s"))
    drafts = (
        {"draft_acceptance": accepted / tokens, "draft_token_s": drafting_s / drafted} if accepted and drafted else {}
    )
    return _profile(cluster, drafts)


async def profile_under_load(server: ApiClient, llm: AsyncLLM) -> SpeedProfile:
    """Sends short and long prompts, and small and large decode batches. How drafts fare on those says nothing.

    The streams of one batch share a prompt, to save time. Another prompt is prefilled meanwhile, since the nodes of a
    host slow each other. If they share cores, that depends much on the load, so it is measured apart. Sizes come twice,
    since the first steps show only how poor the first estimate was.
    """
    nodes = (await _cluster(server))["nodes"]
    max_length, shares_cores = min(node["max_tokens"] for node in nodes) // 2, _nodes_per_host(nodes) > 1
    chunk_tokens, sequences = nodes[0]["chunk_tokens"], nodes[0]["max_num_seqs"]

    def random_prompt(length: int) -> list[int]:
        return random.choices(_TOKEN_IDS, k=max(1, min(length, max_length)))

    for prompt in (random_prompt(round(chunks * chunk_tokens) + 1) for chunks in _PROMPT_CHUNKS):
        await llm.generate(prompt, max_tokens=min(2, max_length))
        for streams in (1, sequences // 8 + 1, sequences // 2 + 1):
            batch = llm.generate_batch([prompt] * streams, max_tokens=min(_OUTPUT_TOKENS, max_length), ignore_eos=True)
            decoding = asyncio.ensure_future(batch)
            if shares_cores:
                await decoding
            beside = llm.generate(random_prompt(3 * chunk_tokens), max_tokens=min(2, max_length), priority=1)
            await asyncio.gather(decoding, beside)
    cluster = await _cluster(server)
    if not shares_cores:
        return _profile(cluster, {})
    prompts = [[random_prompt(2 * chunk_tokens) for _ in range(2)] for _ in range(_SLOWDOWN_ROUNDS)]
    slowdown = median([await _slowdown(llm, alone, beside, max_length) for alone, beside in prompts])
    return _profile(cluster, {"shared_slowdown": min(max(1.0, slowdown), _MAX_SLOWDOWN)})


async def _slowdown(llm: AsyncLLM, alone: list[int], beside: list[int], stream_tokens: int) -> float:
    """How many times longer a prefill takes while another node decodes."""

    async def prefill_s(prompt: list[int]) -> float:
        began_at = perf_counter()
        await llm.generate(prompt, max_tokens=1)
        return perf_counter() - began_at

    alone_s = await prefill_s(alone)
    async with aclosing(llm.stream(alone[:1], max_tokens=stream_tokens, ignore_eos=True)) as stream:
        await anext(stream)
        return await prefill_s(beside) / alone_s


def _profile(cluster: Any, measured: dict[str, float]) -> SpeedProfile:
    """Builds it from the busiest nodes: prefill costs from a prefill node, and the rest from a decoder."""
    nodes = sorted(cluster["nodes"], key=lambda node: -node["tokens_computed"])
    if not nodes[0]["tokens_computed"]:
        raise BatonError("No node has computed anything yet, so none knows its speed; leave out --no-load.")
    prefiller = next((node for node in nodes if node["role"] == "prefill"), nodes[0])
    decoder = next((node for node in nodes if node["role"] != "prefill"), nodes[0])
    prefill, decode = prefiller["speed"], decoder["speed"]
    # Adjust the cost of a token so that a full chunk takes as long as on the prefiller, whose step cost differs.
    token_s = prefill["prompt_token_s"] + (prefill["step_s"] - decode["step_s"]) / prefiller["chunk_tokens"]
    figures = decode | {"prompt_token_s": max(token_s, prefill["prompt_token_s"] / 2)}
    figures |= {name: prefill[name] for name in ("prompt_pair_s", "spread")} | measured
    figures = {name: float(f"{figure:.4g}") for name, figure in figures.items()}
    return SpeedProfile(
        version=FORMAT_VERSION,
        description=f"{cluster['model']} on {decoder['host']}",
        nodes_per_host=_nodes_per_host(nodes),
        kv_tokens=decoder["pages"]["total"] * decoder["page_size"],
        page_size=decoder["page_size"],
        max_num_seqs=decoder["max_num_seqs"],
        chunk_tokens=prefiller["chunk_tokens"],
        **figures,
    )


def _nodes_per_host(nodes: list[Any]) -> int:
    groups = [node["core_group"] for node in nodes if node["core_group"]]
    return max(map(groups.count, groups), default=1)


async def _cluster(server: ApiClient) -> Any:
    await server.get("/health")
    cluster = await server.get("/cluster")
    if not cluster.get("nodes") or not {"speed", "core_group"} <= cluster["nodes"][0].keys():
        raise BatonError(f"The server at {server.url} does not report its nodes' speed, as this version of Baton does.")
    return cluster
