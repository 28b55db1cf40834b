"""Qwen3-VL and Qwen3.5 take a picture at about its own size, and a video as pairs of frames, each after its time."""

import math
from statistics import fmean
from typing import Any

from PIL import Image

from baton_common.checkpoint import Checkpoint
from baton_common.protocol.encoder_inputs import QWEN_MAX_TOKENS
from baton_common.settings import MasterSettings
from pd_master.media.attachment import Attachment, Kind, MediaError, ProcessedMedia, TokenText
from pd_master.media.audio_video import load_video
from pd_master.media.images import load_image
from pd_master.media.pixels import MAX_VIDEO_TOKENS, PixelFormat, Size, image_options, video_options

_LOW_DETAIL_TOKENS = 256
_MAX_FRAME_TOKENS = 768  # as in training
_MAX_RATIO = 200


class QwenVlProcessor:
    kinds: tuple[Kind, ...] = "image", "video"
    part_type = "image"

    def __init__(self, checkpoint: Checkpoint, settings: MasterSettings, spell: TokenText) -> None:
        config, options = checkpoint.config, (image_options(checkpoint), video_options(checkpoint))
        self.placeholder_id: int = config.image_token_id
        ids = config.vision_start_token_id, self.placeholder_id, config.vision_end_token_id
        self._start, self._token, self._end = map(spell, ids)
        self.placeholder = self._run(1)
        self._side: int = config.vision_config.patch_size * config.vision_config.spatial_merge_size  # of a token
        self._group: int = config.vision_config.temporal_patch_size  # the frames that are encoded together
        self._image_pixels, self._video_pixels = (PixelFormat(each, Image.Resampling.BICUBIC) for each in options)
        self._image_area, self._video_area = map(_area_limits, options)
        self._video_frames = settings.video_frames

    def __call__(self, attachment: Attachment, data: bytes) -> ProcessedMedia:
        if attachment.kind == "video":
            return self._video(data)
        image, tokens = load_image(data), _LOW_DETAIL_TOKENS if attachment.low_detail else QWEN_MAX_TOKENS
        image = image.resize(self._fit(image.size, *self._image_area, tokens), self._image_pixels.filter)
        return self._processed([""], [self._image_pixels.frames([image])], image.size)

    def _video(self, data: bytes) -> ProcessedMedia:
        frames, _ = load_video(data, self._video_frames, self._fit_frames, self._video_pixels.filter)
        frames += frames[-1:] * (-len(frames) % self._group)
        groups = [frames[at : at + self._group] for at in range(0, len(frames), self._group)]
        times = [f"<{fmean([group[0][0], group[-1][0]]):.1f} seconds>" for group in groups]
        inputs = [self._video_pixels.frames([image for _, image in group]) for group in groups]
        return self._processed(times, inputs, frames[0][1].size)

    def _fit_frames(self, size: Size, count: int) -> Size:
        """A video's limits are on the pixels of all its frames together."""
        groups, growth = -(-count // self._group), max(1, self._side / min(size))
        least, most = (area / (groups * self._group) for area in self._video_area)
        tokens = min(_MAX_FRAME_TOKENS, MAX_VIDEO_TOKENS // groups)
        return self._fit((int(size[0] * growth), int(size[1] * growth)), least, most, tokens)

    def _fit(self, size: Size, least: float, most: float, max_tokens: int) -> Size:
        """The nearest size in whole tokens, scaled to have from `least` to `most` pixels. It rounds as in training."""
        (width, height), side = size, self._side
        if max(size) > _MAX_RATIO * min(size):
            raise MediaError(f"it has {width} x {height} pixels, and no side may be over {_MAX_RATIO} times the other")
        # Scaling up rounds up, which must not pass the limit either.
        least, most = min(least, max_tokens * side**2 / 2), min(most, max_tokens * side**2)
        columns, rows = (round(length / side) for length in size)
        if columns * rows * side**2 > most:
            shrink = math.sqrt(width * height / most)
            columns, rows = (math.floor(length / shrink / side) for length in size)
        elif columns * rows * side**2 < least:
            growth = math.sqrt(least / (width * height))
            columns, rows = (math.ceil(length * growth / side) for length in size)
        return max(1, columns) * side, max(1, rows) * side

    def _processed(self, captions: list[str], inputs: list[bytes], size: Size) -> ProcessedMedia:
        columns, rows = (length // self._side for length in size)
        text = "".join(caption + self._run(rows * columns) for caption in captions)
        return ProcessedMedia.of(text, inputs, rows * columns, columns)

    def _run(self, tokens: int) -> str:
        return self._start + self._token * tokens + self._end


def _area_limits(options: dict[str, Any]) -> tuple[float, float]:
    """The fewest and the most pixels. `size` calls them edges, and the older names take precedence."""
    size = options.get("size") or {}
    least = options.get("min_pixels") or size.get("shortest_edge") or 1
    return least, options.get("max_pixels") or size.get("longest_edge") or math.inf
