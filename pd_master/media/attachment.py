"""A file in a request, and what becomes of it."""

import base64
import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

Kind: TypeAlias = Literal["image", "video", "audio"]


class MediaError(Exception):
    """What is wrong with a file, in words for whoever sent it."""


@dataclass(frozen=True)
class ProcessedMedia:
    """A file as the model takes it."""

    text: str  # which stands for it in the prompt, with a run of placeholders for each piece
    digest: str
    pieces: list[str]  # in base 64
    input_tokens: int

    @classmethod
    def of(cls, text: str, pieces: list[bytes], input_tokens: int) -> "ProcessedMedia":
        digest = hashlib.sha256(b"".join(hashlib.sha256(piece).digest() for piece in pieces)).hexdigest()[:32]
        return cls(text, digest, [base64.b64encode(piece).decode() for piece in pieces], input_tokens)

    @property
    def tokens(self) -> int:
        return len(self.pieces) * self.input_tokens


@dataclass(eq=False)
class Attachment:
    kind: Kind
    url: str
    coarse: bool = False  # the client asked for low detail
    medium: ProcessedMedia | None = None  # once it is loaded

    @classmethod
    def of_base64(cls, kind: Kind, data: str) -> "Attachment":
        return cls(kind, data if data.startswith("data:") else f"data:;base64,{data}")


class MediaProcessor(Protocol):
    """One family's way with files."""

    @property
    def kinds(self) -> Collection[Kind]: ...

    @property
    def part_type(self) -> str:
        """Of the part for which the chat template writes one placeholder."""

    @property
    def placeholder_id(self) -> int: ...

    def __call__(self, attachment: Attachment, data: bytes) -> ProcessedMedia:
        """Slow, and safe on any thread."""
