"""A speed profile: one node's capacity and step costs, and its JSON file."""

from pathlib import Path
from typing import Annotated, Any, Final, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from baton.terminal.files import name_of, parse_object, read_text
from baton_common.errors import SetupError
from baton_common.scheduling.slo import PRIOR_SPREAD
from baton_common.scheduling.step_costs import StepCosts
from baton_common.settings import CPU_CHUNK_TOKENS, NodeSettings

FORMAT_VERSION: Final = 1

_Seconds = Annotated[float, Field(gt=0, le=1e4)]
_ExtraSeconds = Annotated[float, Field(ge=0, le=1e4)]
_MAX_PAGES = 5_000_000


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
    nodes_per_host: int = Field(default=1, ge=1, le=1024)  # that share its cores or its GPU
    shared_slowdown: float = Field(default=1.0, ge=1, le=4)
    draft_acceptance: float = Field(default=0.0, ge=0, le=1)
    draft_token_s: _ExtraSeconds = 0.0

    kv_tokens: int = Field(ge=2)
    page_size: int = Field(default=NodeSettings.page_size, ge=1, le=4096)
    max_num_seqs: int = Field(default=NodeSettings.max_num_seqs, ge=1, le=65536)
    chunk_tokens: int = Field(default=CPU_CHUNK_TOKENS, ge=1)

    @property
    def costs(self) -> StepCosts:
        return StepCosts(*(getattr(self, name) for name in StepCosts._fields))

    @property
    def has_steady_steps(self) -> bool:
        """Whether a step's tokens and time follow from its batch alone."""
        return not self.draft_acceptance and self.shared_slowdown == 1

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
