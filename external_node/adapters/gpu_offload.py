"""How many of a GGUF file's layers llama.cpp can keep on the GPUs."""

import logging
import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from baton_common.errors import SetupError, first_line
from external_node.adapters.launch import LaunchConfig

log = logging.getLogger(__name__)

_DEVICE = re.compile(r"^\s+\S+: .*\((\d+) MiB, (\d+) MiB free\)$", re.MULTILINE)
_LISTING_TIMEOUT_S = 120.0
_RUNTIME_BYTES = 384 << 20  # on each card: the libraries' own, and a step's activations
_BATCH_TOKENS = 512  # for which it sets aside logits
_STATES_BYTES = 1 << 30  # of a recurrent model, in all its slots


@dataclass(frozen=True)
class GgufFootprint:
    """As `baton_common.checkpoint.gguf_file.footprint` has measured it. The lists go by layer."""

    weight_bytes: Sequence[int]
    token_bytes: Sequence[int]
    state_bytes: Sequence[int]
    output_bytes: int
    vocab_size: int

    def affordable_slots(self, wanted: int) -> int:
        slots = max(1, min(wanted, _STATES_BYTES // (sum(self.state_bytes) or 1)))
        if slots < wanted:
            log.warning("the model's recurrent state limits this node to %d sequences at once", slots)
        return slots

    def layers_within(self, budget_bytes: int, kv_tokens: int, slots: int) -> int:
        """The engine counts the output as a layer, and fills the GPU from there backwards."""
        layers = zip(self.weight_bytes, self.token_bytes, self.state_bytes, strict=True)
        sizes = [weights + kv_tokens * token + slots * state for weights, token, state in layers]
        sizes.append(self.output_bytes + _BATCH_TOKENS * self.vocab_size * 4)
        return sum(total <= budget_bytes for total in accumulate(reversed(sizes)))


def gpu_layers(launch: LaunchConfig, footprint: GgufFootprint, kv_tokens: int, slots: int) -> int:
    layers = len(footprint.weight_bytes) + 1
    if (wish := launch.backend.n_gpu_layers or "auto") != "auto":
        return layers if wish in ("all", "-1") else int(wish)
    if "cpu" in launch.devices or not (devices := _devices(launch)):
        return 0
    usable = (min(int(launch.asked_utilization * total), free) - _RUNTIME_BYTES for total, free in devices)
    budget_bytes = sum(max(0, size) for size in usable)
    fitting = footprint.layers_within(budget_bytes, kv_tokens, slots)
    level = logging.INFO if fitting == layers else logging.WARNING
    log.log(level, "%d of %d layers fit into %.1f GB of GPU memory", fitting, layers, budget_bytes / 1e9)
    return fitting


def _devices(launch: LaunchConfig) -> list[tuple[int, int]]:
    """The total and the free bytes of each. The engine knows them best, be they CUDA's, Metal's or Vulkan's."""
    command, environment = [str(launch.program), "--list-devices"], {**os.environ, **launch.visible_cards}
    try:
        listing = subprocess.run(
            command, env=environment, capture_output=True, text=True, errors="replace", timeout=_LISTING_TIMEOUT_S
        )
    except (OSError, subprocess.SubprocessError) as error:
        raise SetupError(f"Cannot run {launch.program}: {first_line(error)}.") from error
    return [(int(total) << 20, int(free) << 20) for total, free in _DEVICE.findall(listing.stdout) if int(total)]
