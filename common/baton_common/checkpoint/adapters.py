"""The LoRA adapters that `--lora-modules` names, and their files as PEFT saves them."""

import json
import math
import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from baton_common.checkpoint import hub
from baton_common.errors import SetupError, first_line
from baton_common.settings import ModelSettings

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
# Each of these changes the mathematics if it is set.
_REFUSED = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "modules_to_save",
    "target_parameters",
    "layer_replication",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "arrow_config",
)
_KEEP_BASE_WEIGHTS = True, False, "gaussian", "eva", "orthogonal"  # the other initializations change the model itself


class AdapterScaling(BaseModel):
    """The part of an adapter's config that says by how much to multiply each update."""

    lora_alpha: float = 8
    alpha_pattern: dict[re.Pattern[str], float] | None = None  # by the end of a module's name
    use_rslora: bool | None = False

    def factor(self, module: str, rank: int) -> float:
        endings = [module, *(module[at + 1 :] for at, character in enumerate(module) if character == ".")]
        alphas = (
            alpha for pattern, alpha in (self.alpha_pattern or {}).items() if any(map(pattern.fullmatch, endings))
        )
        return next(alphas, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def adapter_paths(settings: ModelSettings) -> dict[str, str]:
    """By name, in the order that gives the adapters their numbers."""
    paths: dict[str, str] = {}
    for entry in settings.lora_modules or ():
        name, _, path = entry.partition("=")
        if not (name and path):
            raise SetupError(f"--lora-modules takes NAME=PATH, not {entry!r}.")
        if paths.setdefault(name, path) != path:
            raise SetupError(f"--lora-modules has two adapters named {name!r}.")
    return dict(sorted(paths.items()))


def open_adapter(path: str) -> tuple[AdapterScaling, Path]:
    """Returns the scaling and the weights' file of an adapter in a folder or on the hub."""
    folder = Path(path).expanduser()
    if not folder.is_dir():
        folder = hub.fetch_small_files(path, None, [CONFIG_FILE, WEIGHTS_FILE])
    if missing := next((name for name in (CONFIG_FILE, WEIGHTS_FILE) if not (folder / name).is_file()), None):
        raise SetupError(f"{path} is not an adapter as PEFT saves it: it has no {missing}.")
    try:
        config = dict(json.loads((folder / CONFIG_FILE).read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise SetupError(f"Cannot read {folder / CONFIG_FILE}: {first_line(error)}.") from error
    allowed: dict[str, tuple[Any, ...]] = {
        "peft_type": ("LORA",),
        "bias": ("none",),
        "init_lora_weights": _KEEP_BASE_WEIGHTS,
    }
    refused = [key for key, values in allowed.items() if config.get(key, values[0]) not in values]
    if refused := refused + [key for key in _REFUSED if config.get(key)]:
        raise SetupError(
            f"The adapter {path} has {refused[0]}={config[refused[0]]}, which Baton does not implement; merge it."
        )
    try:
        return AdapterScaling.model_validate(config), folder / WEIGHTS_FILE
    except ValidationError as error:
        problem = error.errors()[0]
        raise SetupError(f"The adapter {path} has a wrong {problem['loc'][0]}: {problem['msg']}.") from error
