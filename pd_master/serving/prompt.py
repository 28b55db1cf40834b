"""A tokenized prompt, with its media."""

from typing import NamedTuple

from baton_common.protocol.messages import MediaItem
from pd_master.media.attachment import ProcessedMedia
from pd_master.text.tokenizer import PromptEcho


class Prompt(NamedTuple):
    token_ids: tuple[int, ...]
    echo: PromptEcho | None = None  # what each of its answers starts with
    media_items: tuple[MediaItem, ...] = ()
    media: tuple[ProcessedMedia, ...] = ()  # for each clip
