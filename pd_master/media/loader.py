"""Loads a request's files, within limits, and keeps them for as long as a node may ask for their encoder inputs."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from baton_common.checkpoint import Checkpoint
from baton_common.settings import MasterSettings
from pd_master.errors import RequestError, invalid
from pd_master.media.attachment import Attachment, Attachments, MediaError, MediaProcessor, ProcessedMedia, TokenText
from pd_master.media.fetcher import MediaFetcher
from pd_master.media.gemma3 import Gemma3Processor
from pd_master.media.gemma4 import Gemma4Processor
from pd_master.media.qwen2_audio import Qwen2AudioProcessor
from pd_master.media.qwen_vl import QwenVlProcessor
from pd_master.media.smolvlm import SmolVlmProcessor

logger = logging.getLogger(__name__)

MAX_FILES = 32
_MAX_HELD_BYTES = 2 << 30  # by all requests together
_THREADS = 2  # a large image takes most of a gigabyte while it is decoded

# The media processors, by the config's `model_type`.
_PROCESSORS: dict[str, Callable[[Checkpoint, MasterSettings, TokenText], MediaProcessor]] = {
    "gemma3": Gemma3Processor,
    **dict.fromkeys(["gemma4", "gemma4_unified"], Gemma4Processor),
    "idefics3": SmolVlmProcessor,
    "smolvlm": SmolVlmProcessor,
    "qwen2_audio": Qwen2AudioProcessor,
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"], QwenVlProcessor),
}


class MediaLoader:
    def __init__(
        self, checkpoint: Checkpoint, settings: MasterSettings, id_to_token: Callable[[int], str | None]
    ) -> None:
        def spell(token_id: int) -> str:
            if not (token := id_to_token(token_id)):
                raise MediaError(f"its tokenizer lacks the token {token_id}")
            return token

        create = _PROCESSORS.get(str(checkpoint.raw_config.get("model_type")))
        self.processor: MediaProcessor | None = None
        self._why_only_text = ""
        try:
            self.processor = create(checkpoint, settings, spell) if create else None
        except MediaError as error:  # a fine-tune for text may keep the config, and nothing else that media need
            self._why_only_text = f", since {error}"
            logger.warning("%s takes only text, since %s", checkpoint.name, error)
        self._fetcher = MediaFetcher(settings.allowed_media_domains)
        self._max_tokens = checkpoint.max_model_len
        self._threads = ThreadPoolExecutor(_THREADS, "media")
        self._held_bytes = 0

    @asynccontextmanager
    async def load(self, attachments: Attachments) -> AsyncIterator[None]:
        """Sets each attachment's `processed`. Its encoder inputs are freed when the block ends."""
        self._check(attachments)
        media, held_bytes = list[ProcessedMedia](), 0
        try:
            for field, attachment in attachments:
                media.append(processed := await self._load_one(field, attachment))
                attachment.url, attachment.processed = "", processed
                held_bytes += (size_bytes := sum(map(len, processed.inputs)))
                self._held_bytes += size_bytes
                if sum(each.tokens for each in media) > self._max_tokens:
                    problem = f"the files alone pass the maximum context length of {self._max_tokens} tokens"
                    raise invalid(field, problem, "context_length_exceeded")
            yield
        finally:
            self._held_bytes -= held_bytes
            for processed in media:
                processed.inputs.clear()

    def _check(self, attachments: Attachments) -> None:
        kinds = self.processor.kinds if self.processor else ()
        for number, (field, attachment) in enumerate(attachments):
            if attachment.kind not in kinds:
                taken = ", ".join(["text", *kinds]) + self._why_only_text
                raise invalid(field, f"this model takes no {attachment.kind}, only {taken}", "unsupported_media")
            if number == MAX_FILES:
                raise invalid(field, f"a request may have at most {MAX_FILES} files", "invalid_media")

    async def _load_one(self, field: str, attachment: Attachment) -> ProcessedMedia:
        try:
            self._require_room()
            data = await self._fetcher.read(attachment.url)
            return await asyncio.get_running_loop().run_in_executor(self._threads, self._process, attachment, data)
        except MediaError as error:
            raise invalid(field, f"cannot use this {attachment.kind}: {error}", "invalid_media") from error

    def _process(self, attachment: Attachment, data: bytes) -> ProcessedMedia:
        assert self.processor is not None
        self._require_room()  # checked again, since a burst of requests queues for these threads
        return self.processor(attachment, data)

    def _require_room(self) -> None:
        if self._held_bytes > _MAX_HELD_BYTES:
            raise RequestError(429, "queue_full", "Too many media files are waiting; try again shortly.")
