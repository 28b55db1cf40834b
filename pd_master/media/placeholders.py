"""Puts files into a prompt.

A conversation stays plain text on its way to the chat template, with a mark where each file stands. The template turns
each mark into one placeholder, which here becomes the file's own text. A placeholder that a client has merely spelled
out is hidden from that, and gets no latents.
"""

import secrets
from collections.abc import Sequence
from typing import Any

from baton_common.protocol.messages import MediaItem
from pd_master.errors import invalid
from pd_master.media.attachment import Attachment, MediaProcessor, ProcessedMedia
from pd_master.serving.prompt import Prompt
from pd_master.text.tokenizer import Tokenizer

MARK, _HIDDEN = (f"\ufdd0{secrets.token_hex(16)}\ufdd0" for _ in range(2))


class PlaceholderInserter:
    def __init__(self, processor: MediaProcessor, tokenizer: Tokenizer, attachments: Sequence[Attachment]) -> None:
        self.media: list[ProcessedMedia] = [attachment.medium for attachment in attachments if attachment.medium]
        assert len(self.media) == len(attachments)
        self.placeholder: str = tokenizer.backend.id_to_token(processor.placeholder_id) or ""
        self._processor = processor
        self._tokenizer = tokenizer

    def parts_of(self, content: str) -> str | list[dict[str, Any]]:
        """A turn's content as the template takes it."""
        first, *rest = content.replace(self.placeholder, _HIDDEN).split(MARK)
        parts: list[dict[str, Any]] = [{"type": "text", "text": first}]
        for text in rest:
            parts += [{"type": self._processor.part_type}, {"type": "text", "text": text}]
        return [part for part in parts if part.get("text") != ""] if rest else first

    def prompt(self, text: str, field: str, *, add_special_tokens: bool) -> Prompt:
        """The text has one placeholder for each file."""
        between = text.split(self.placeholder) if self.placeholder else [text]
        if len(between) != len(self.media) + 1:
            problem = f"the prompt has {len(between) - 1} {self.placeholder} placeholders for {len(self.media)} files"
            raise invalid(field, problem, "invalid_media")
        whole = "".join(before + medium.text for before, medium in zip(between, self.media, strict=False)) + between[-1]
        whole = whole.replace(_HIDDEN, self.placeholder)
        token_ids = self._tokenizer.encode(whole, field, add_special_tokens=add_special_tokens)
        places = [at for at, token_id in enumerate(token_ids) if token_id == self._processor.placeholder_id]
        if len(places) != text.count(_HIDDEN) + sum(medium.tokens for medium in self.media):
            raise invalid(field, f"this model's tokenizer does not keep {self.placeholder} whole", "invalid_media")
        media_items, passed = [], 0
        for before, medium in zip(between, self.media, strict=False):
            passed += before.count(_HIDDEN)
            starts = places[passed : passed + medium.tokens : medium.input_tokens]
            media_items.append(MediaItem(medium.digest, tuple(starts), medium.input_tokens))
            passed += medium.tokens
        return Prompt(token_ids, media_items=tuple(media_items), media=tuple(self.media))
