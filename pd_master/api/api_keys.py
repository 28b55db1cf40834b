"""The API keys of `--api-key` and `--api-key-file`, and the tenant that each stands for."""

import hashlib
import logging
import tomllib
from collections.abc import Sequence
from pathlib import Path
from time import monotonic
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from baton_common.errors import SetupError, first_line
from pd_master.serving.tenants import OPERATOR, Tenant, TenantPolicy

logger = logging.getLogger(__name__)

_RELOAD_S = 1.0


class _Entry(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    key: str = Field(pattern=r"^[!-~]+$")
    cache: str | None = None
    best_priority: int = Field(default=0, ge=-(2**31), lt=2**31)
    max_concurrent_requests: PositiveInt | None = None
    tokens_per_minute: PositiveInt | None = None
    admin: bool = False


class _KeyFile(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    version: Literal[1]
    keys: dict[Annotated[str, Field(pattern=r"^[\w.@-]{1,64}$")], _Entry] = {}


class ApiKeys:
    """Keys are looked up by their digests, so the time that this takes tells nothing about a key."""

    def __init__(self, operator_keys: Sequence[str], path: Path | None) -> None:
        self._operator = {_digest(key.encode()): OPERATOR for key in operator_keys}
        self._path = path
        self._named: dict[bytes, Tenant] = {}
        self._text: str | None = None
        self._problem = ""
        self._read_at = monotonic()
        self._read()

    def tenant_of(self, key: bytes) -> Tenant | None:
        if monotonic() > self._read_at + _RELOAD_S:
            self._reload()
        digest = _digest(key)
        return self._named.get(digest) or self._operator.get(digest)

    def _reload(self) -> None:
        self._read_at = monotonic()
        try:
            self._read()
            self._problem = ""
        except SetupError as error:
            if self._problem != str(error):
                logger.warning("%s The keys that were read last stay in force.", error)
            self._problem = str(error)

    def _read(self) -> None:
        """A tenant that keeps its name keeps its usage too. No error quotes a value, which could be a key."""
        if self._path is None:
            return
        try:
            if (text := self._path.read_text("utf-8-sig")) == self._text:
                return
            entries = _KeyFile.model_validate(tomllib.loads(text)).keys
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise SetupError(f"--api-key-file {self._path} is wrong at {place!r}: {first['msg']}.") from None
        except (OSError, ValueError) as error:
            raise SetupError(
                f"Cannot read --api-key-file {self._path} as TOML in UTF-8: {first_line(error)}."
            ) from None
        names: dict[bytes, str] = {}
        for name, entry in entries.items():
            if (other := names.setdefault(_digest(entry.key.encode()), name)) != name:
                raise SetupError(f"--api-key-file {self._path} gives {other} and {name} the same key.")
        known = {tenant.name: tenant for tenant in self._named.values()}
        self._named = {digest: known.get(name) or Tenant(name, TenantPolicy()) for digest, name in names.items()}
        for tenant in self._named.values():
            tenant.policy = TenantPolicy(**entries[tenant.name].model_dump(exclude={"key"}))
        self._text = text
        logger.info("read %d API keys from %s", len(entries), self._path)


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
