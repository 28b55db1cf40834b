"""Puts the placeholder tokens for a request's files into its prompt.

A conversation stays plain text on its way to the chat template, with `MEDIA_MARK` where each file stands. The template
turns each mark into one placeholder, which is expanded here to the file's own text. A placeholder that a client has
merely spelled out is escaped meanwhile, so it gets no encoder output.
"""

import secrets
from typing import Any

from baton_common.protocol.messages import MediaItem
from pd_master.errors import invalid
from pd_master.media.attachment import Attachments, MediaProcessor
from pd_master.text.tokenizer import TokenizedPrompt, Tokenizer

MEDIA_MARK, _ESCAPED = (f"\ufdd0{secrets.token_hex(16)}\ufdd0" for _ in range(2))


class PlaceholderInserter:
    def __init__(self, processor: MediaProcessor, tokenizer: Tokenizer, attachments: Attachments) -> None:
        self.media = [attachment.processed for _, attachment in attachments if attachment.processed]
        assert len(self.media) == len(attachments)
        self.placeholder = processor.placeholder
        self._token: str = tokenizer.backend.id_to_token(processor.placeholder_id) or ""
        self._processor = processor
        self._tokenizer = tokenizer

    def parts_of(self, content: str) -> str | list[dict[str, Any]]:
        """Splits a turn's content at its marks, into the list of parts that the chat template takes."""
        first, *rest = content.replace(self.placeholder, _ESCAPED).split(MEDIA_MARK)
        parts: list[dict[str, Any]] = [{"type": "text", "text": first}]
        for text in rest:
            parts += [{"type": self._processor.part_type}, {"type": "text", "text": text}]
        return [part for part in parts if part.get("text") != ""] if rest else first

    def encode(self, text: str, field: str, *, add_special_tokens: bool) -> TokenizedPrompt:
        """Expands and tokenizes a text that has one placeholder for each file, and locates the media items in it."""
        between = text.split(self.placeholder)
        if len(between) != len(self.media) + 1:
            problem = f"the prompt has {len(between) - 1} {self.placeholder} placeholders for {len(self.media)} files"
            raise invalid(field, problem, "invalid_media")
        full = "".join(before + file.text for before, file in zip(between, self.media, strict=False)) + between[-1]
        full = full.replace(_ESCAPED, self.placeholder)
        token_ids = self._tokenizer.encode(full, field, add_special_tokens=add_special_tokens)
        positions = [at for at, token_id in enumerate(token_ids) if token_id == self._processor.placeholder_id]
        spelled = [part.replace(_ESCAPED, self.placeholder).count(self._token) for part in between]
        if len(positions) != sum(spelled) + sum(file.tokens for file in self.media):
            raise invalid(field, f"this model's tokenizer does not keep {self._token} whole", "invalid_media")
        media_items, consumed = [], 0
        for spelled_before, file in zip(spelled, self.media, strict=False):
            consumed += spelled_before
            starts = positions[consumed : consumed + file.tokens : file.input_tokens]
            media_items.append(
                MediaItem(file.digest, tuple(starts), file.input_tokens, file.columns, file.bidirectional)
            )
            consumed += file.tokens
        return TokenizedPrompt(token_ids, media_items=tuple(media_items), media=tuple(self.media))
