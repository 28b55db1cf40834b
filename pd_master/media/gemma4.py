"""Gemma 4 scales a picture, in its own proportions, to a budget of tokens. A video's frames get a smaller one."""

import math

from PIL import Image

from baton_common.checkpoint import Checkpoint
from baton_common.protocol.encoder_inputs import GEMMA4_MAX_TOKENS
from baton_common.settings import MasterSettings
from pd_master.media.attachment import Attachment, Kind, ProcessedMedia, TokenText
from pd_master.media.audio_video import load_video
from pd_master.media.images import load_image
from pd_master.media.pixels import MAX_VIDEO_TOKENS, PixelFormat, Size, clock_time, image_options, video_options

_USUAL_TOKENS, _FEWEST_TOKENS = 280, 70  # of the budgets that it was trained with


class Gemma4Processor:
    kinds: tuple[Kind, ...] = "image", "video"
    part_type = "image"

    def __init__(self, checkpoint: Checkpoint, settings: MasterSettings, spell: TokenText) -> None:
        config, image, video = checkpoint.config, image_options(checkpoint), video_options(checkpoint)
        self.placeholder_id: int = config.image_token_id
        ids = config.boi_token_id, self.placeholder_id, config.eoi_token_id
        self._start, self.placeholder, self._end = map(spell, ids)
        self._side: int = config.vision_config.patch_size * config.vision_config.pooling_kernel_size  # of a token
        self._bidirectional = config.text_config.use_bidirectional_attention == "vision"
        self._image_pixels, self._video_pixels = (
            PixelFormat(options, Image.Resampling.BICUBIC, mean=0, std=1) for options in (image, video)
        )
        most = GEMMA4_MAX_TOKENS
        if (
            config.model_type == "gemma4_unified"
        ):  # its tokens see all of their picture, and no kernel sees past a window
            most = min(most, config.text_config.sliding_window)
        self._image_tokens: int = min(most, image.get("max_soft_tokens", _USUAL_TOKENS))
        self._frame_tokens: int = min(most, video.get("max_soft_tokens", _FEWEST_TOKENS))
        self._video_frames = settings.video_frames

    def __call__(self, attachment: Attachment, data: bytes) -> ProcessedMedia:
        if attachment.kind == "video":
            frames, _ = load_video(data, self._video_frames, self._fit_frames, self._video_pixels.filter)
            inputs = [self._video_pixels.frames([image]) for _, image in frames]
            return self._processed([f"{clock_time(time_s)} " for time_s, _ in frames], inputs, frames[0][1].size)
        image = load_image(data)
        tokens = min(self._image_tokens, _FEWEST_TOKENS) if attachment.low_detail else self._image_tokens
        image = image.resize(self._fit(image.size, tokens), self._image_pixels.filter)
        return self._processed([""], [self._image_pixels.frames([image])], image.size)

    def _fit_frames(self, size: Size, count: int) -> Size:
        return self._fit(size, min(self._frame_tokens, MAX_VIDEO_TOKENS // count))

    def _fit(self, size: Size, tokens: int) -> Size:
        """The largest size in whole tokens that the budget allows. A thin strip becomes one line of them."""
        growth = math.sqrt(tokens * self._side**2 / math.prod(size))
        columns, rows = (min(tokens, max(1, math.floor(growth * length / self._side))) for length in size)
        return columns * self._side, rows * self._side

    def _processed(self, captions: list[str], inputs: list[bytes], size: Size) -> ProcessedMedia:
        tokens = math.prod(size) // self._side**2
        text = " ".join(caption + self._start + self.placeholder * tokens + self._end for caption in captions)
        return ProcessedMedia.of(text, inputs, tokens, bidirectional=self._bidirectional)
