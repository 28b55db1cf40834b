"""A file in a request, before and after preprocessing."""

import base64
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

Kind: TypeAlias = Literal["image", "video", "audio"]
TokenText: TypeAlias = Callable[[int], str]  # how the tokenizer spells a token


class MediaError(Exception):
    """Says what is wrong with a file, in words for the client."""


@dataclass(frozen=True)
class ProcessedMedia:
    """A file after preprocessing: its text in the prompt, and its encoder inputs (such as an image's tiles)."""

    text: str  # has a run of `input_tokens` placeholders for each encoder input
    digest: str
    inputs: list[str]  # the encoder inputs, in base 64
    input_tokens: int
    columns: int | None = None  # see `MediaItem`
    bidirectional: bool = False

    @classmethod
    def of(
        cls,
        text: str,
        inputs: list[bytes],
        input_tokens: int,
        columns: int | None = None,
        *,
        bidirectional: bool = False,
    ) -> "ProcessedMedia":
        digest = hashlib.sha256(b"".join(hashlib.sha256(data).digest() for data in inputs)).hexdigest()[:32]
        return cls(
            text, digest, [base64.b64encode(data).decode() for data in inputs], input_tokens, columns, bidirectional
        )

    @property
    def tokens(self) -> int:
        return len(self.inputs) * self.input_tokens


@dataclass(eq=False)
class Attachment:
    kind: Kind
    url: str
    low_detail: bool = False
    processed: ProcessedMedia | None = None  # set by `MediaLoader.load`

    @classmethod
    def of_base64(cls, kind: Kind, data: str) -> "Attachment":
        return cls(kind, data if data.startswith("data:") else f"data:;base64,{data}")


Attachments: TypeAlias = list[tuple[str, Attachment]]  # each comes with the name of its field, for errors


class MediaProcessor(Protocol):
    """Preprocesses files for one model family."""

    kinds: tuple[Kind, ...]
    part_type: str  # the type of content part for which the chat template writes one placeholder
    placeholder: str  # what it writes, which a file's own text replaces
    placeholder_id: int  # the token whose places the encoder's outputs take

    def __call__(self, attachment: Attachment, data: bytes) -> ProcessedMedia:
        """Decodes and preprocesses a file. It is slow, and safe to call on any thread."""
