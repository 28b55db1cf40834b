"""What an answer goes on from."""

from typing import NamedTuple

from common.messages import Clip
from pd_master.media.attachment import Medium
from pd_master.text.tokenizer import Quote


class Prompt(NamedTuple):
    token_ids: tuple[int, ...]
    echo: Quote | None = None  # what each of its answers starts with
    clips: tuple[Clip, ...] = ()
    media: tuple[Medium, ...] = ()  # for each clip
