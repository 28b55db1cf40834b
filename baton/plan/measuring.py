"""A profile from a live cluster. Its nodes time their own steps, so they need only some of each kind."""

import asyncio
import random
from typing import Any

from baton import AsyncLLM, BatonError
from baton.client.api_client import ApiClient
from baton.plan.profile import FORMAT_VERSION, SpeedProfile

_TOKEN_IDS = range(3, 256)  # that any vocabulary has
_ANSWER_TOKENS = 24


async def exercise(server: ApiClient, llm: AsyncLLM) -> None:
    """Short and long prompts, and few and many streams of each. Those of one length share a prompt, to save time.

    Another prompt is read meanwhile, since nodes that share a host slow each other.
    """
    nodes = (await _cluster(server))["nodes"]
    room = min(node["max_tokens"] for node in nodes) // 2
    chunk_tokens, sequences = nodes[0]["chunk_tokens"], nodes[0]["max_num_seqs"]

    def fresh(length: int) -> list[int]:
        return random.choices(_TOKEN_IDS, k=max(1, min(length, room)))

    for prompt in map(fresh, (chunk_tokens // 2, 2 * chunk_tokens + 1, 8 * chunk_tokens + 1)):
        await llm.generate(prompt, max_tokens=min(2, room))
        for streams in (1, sequences // 16 + 1, sequences // 6 + 1):
            await asyncio.gather(
                llm.generate_batch([prompt] * streams, max_tokens=min(_ANSWER_TOKENS, room), ignore_eos=True),
                llm.generate(fresh(3 * chunk_tokens), max_tokens=min(2, room), priority=1),
            )


async def measure(server: ApiClient) -> SpeedProfile:
    """Of the nodes that have done most: a prefill node's costs for prompts, and a writer's for the rest."""
    cluster = await _cluster(server)
    nodes = sorted(cluster["nodes"], key=lambda node: -node["tokens_computed"])
    if not nodes[0]["tokens_computed"]:
        raise BatonError("No node has computed anything yet, so none knows its speed; leave out --no-load.")
    reader = next((node for node in nodes if node["role"] == "prefill"), nodes[0])
    writer = next((node for node in nodes if node["role"] != "prefill"), nodes[0])
    reading, writing = reader["speed"], writer["speed"]
    # Steps of a full chunk take as long as they did on the reader, whatever it put down to the step itself.
    token_s = reading["prompt_token_s"] + (reading["step_s"] - writing["step_s"]) / reader["chunk_tokens"]
    costs = writing | {"prompt_token_s": max(token_s, reading["prompt_token_s"] / 2)}
    costs["prompt_pair_s"] = reading["prompt_pair_s"]
    costs = {name: float(f"{cost:.4g}") for name, cost in costs.items()}
    return SpeedProfile(
        version=FORMAT_VERSION,
        description=f"{cluster['model']} on {writer['host']}",
        kv_tokens=writer["pages"]["total"] * writer["page_size"],
        page_size=writer["page_size"],
        max_num_seqs=writer["max_num_seqs"],
        chunk_tokens=reader["chunk_tokens"],
        **costs,
    )


async def _cluster(server: ApiClient) -> Any:
    await server.get("/health")
    cluster = await server.get("/cluster")
    if not cluster.get("nodes") or "speed" not in cluster["nodes"][0]:
        raise BatonError(f"The server at {server.url} does not report its nodes' speed.")
    return cluster
