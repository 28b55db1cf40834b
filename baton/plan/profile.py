"""A speed profile (one node's capacity and step costs), read from its JSON file or measured on a live cluster."""

import asyncio
import random
from pathlib import Path
from typing import Annotated, Any, Final, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from baton import AsyncLLM, BatonError
from baton.client.api_client import ApiClient
from baton.terminal.files import name_of, parse_object, read_text
from baton_common.errors import SetupError
from baton_common.scheduling.slo import PRIOR_SPREAD
from baton_common.scheduling.step_costs import StepCosts
from baton_common.settings import CPU_CHUNK_TOKENS, NodeSettings

FORMAT_VERSION: Final = 1

_Seconds = Annotated[float, Field(gt=0, le=1e4)]
_ExtraSeconds = Annotated[float, Field(ge=0, le=1e4)]
_MAX_PAGES = 5_000_000
_TOKEN_IDS = range(3, 256)  # every vocabulary has these ids
_OUTPUT_TOKENS = 24
_PROMPT_CHUNKS = 0.5, 2, 24, 0.5, 2, 8


class SpeedProfile(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    version: Literal[1]
    baton_version: str = ""
    time: str = ""
    description: str = ""

    step_s: _Seconds
    prompt_token_s: _Seconds
    stream_s: _Seconds
    prompt_pair_s: _ExtraSeconds = 0.0
    stream_position_s: _ExtraSeconds = 0.0
    transfer_token_s: _ExtraSeconds = 0.0
    spread: float = Field(default=PRIOR_SPREAD, ge=1, le=5)

    kv_tokens: int = Field(ge=2)
    page_size: int = Field(default=NodeSettings.page_size, ge=1, le=4096)
    max_num_seqs: int = Field(default=NodeSettings.max_num_seqs, ge=1, le=65536)
    chunk_tokens: int = Field(default=CPU_CHUNK_TOKENS, ge=1)

    @property
    def costs(self) -> StepCosts:
        return StepCosts(*(getattr(self, name) for name in StepCosts._fields))

    @property
    def pages(self) -> int:
        return -(-self.kv_tokens // self.page_size)


def read_profile(path: Path) -> SpeedProfile:
    try:
        return _checked(parse_object(read_text(path)))
    except ValidationError as error:
        problem = error.errors()[0]
        raise SetupError(f"Cannot use {name_of(path)}: {problem['loc'][0]}: {problem['msg']}.") from error
    except ValueError as error:
        raise SetupError(f"Cannot use {name_of(path)}: {error}.") from error


def _checked(fields: dict[str, Any]) -> SpeedProfile:
    if isinstance(version := fields.get("version"), int) and version > FORMAT_VERSION:
        raise ValueError(f"it has version {version}, which needs a newer Baton")
    profile = SpeedProfile.model_validate(fields)
    if profile.pages > _MAX_PAGES:
        raise ValueError(f"kv_tokens makes more than {_MAX_PAGES:,} pages; raise page_size")
    return profile


async def send_profiling_load(server: ApiClient, llm: AsyncLLM) -> None:
    """Gives the nodes, which time their own steps, short and long prompts and small and large decode batches.

    The streams of one batch share a prompt, to save time. Another prompt is prefilled meanwhile, since nodes that share
    a host slow each other. Sizes come twice, since the first steps show only how poor the first estimate was.
    """
    nodes = (await _cluster(server))["nodes"]
    max_length = min(node["max_tokens"] for node in nodes) // 2
    chunk_tokens, sequences = nodes[0]["chunk_tokens"], nodes[0]["max_num_seqs"]

    def random_prompt(length: int) -> list[int]:
        return random.choices(_TOKEN_IDS, k=max(1, min(length, max_length)))

    for prompt in (random_prompt(round(chunks * chunk_tokens) + 1) for chunks in _PROMPT_CHUNKS):
        await llm.generate(prompt, max_tokens=min(2, max_length))
        for streams in (1, sequences // 16 + 1, sequences // 6 + 1):
            await asyncio.gather(
                llm.generate_batch([prompt] * streams, max_tokens=min(_OUTPUT_TOKENS, max_length), ignore_eos=True),
                llm.generate(random_prompt(3 * chunk_tokens), max_tokens=min(2, max_length), priority=1),
            )


async def measure_profile(server: ApiClient) -> SpeedProfile:
    """Builds a profile from the busiest nodes: prefill costs from a prefill node, and the rest from a decoder."""
    cluster = await _cluster(server)
    nodes = sorted(cluster["nodes"], key=lambda node: -node["tokens_computed"])
    if not nodes[0]["tokens_computed"]:
        raise BatonError("No node has computed anything yet, so none knows its speed; leave out --no-load.")
    prefiller = next((node for node in nodes if node["role"] == "prefill"), nodes[0])
    decoder = next((node for node in nodes if node["role"] != "prefill"), nodes[0])
    prefill, decode = prefiller["speed"], decoder["speed"]
    # Adjust the cost of a token so that a full chunk takes as long as on the prefiller, whose step cost differs.
    token_s = prefill["prompt_token_s"] + (prefill["step_s"] - decode["step_s"]) / prefiller["chunk_tokens"]
    costs = decode | {"prompt_token_s": max(token_s, prefill["prompt_token_s"] / 2)}
    costs |= {name: prefill[name] for name in ("prompt_pair_s", "spread")}
    costs = {name: float(f"{cost:.4g}") for name, cost in costs.items()}
    return SpeedProfile(
        version=FORMAT_VERSION,
        description=f"{cluster['model']} on {decoder['host']}",
        kv_tokens=decoder["pages"]["total"] * decoder["page_size"],
        page_size=decoder["page_size"],
        max_num_seqs=decoder["max_num_seqs"],
        chunk_tokens=prefiller["chunk_tokens"],
        **costs,
    )


async def _cluster(server: ApiClient) -> Any:
    await server.get("/health")
    cluster = await server.get("/cluster")
    if not cluster.get("nodes") or "speed" not in cluster["nodes"][0]:
        raise BatonError(f"The server at {server.url} does not report its nodes' speed.")
    return cluster
