"""Gemma 3 takes a picture as one square, whatever its proportions, and a video as such pictures with their times."""

from PIL import Image

from baton_common.checkpoint import Checkpoint
from baton_common.settings import MasterSettings
from pd_master.media.attachment import Attachment, Kind, ProcessedMedia, TokenText
from pd_master.media.audio_video import load_video
from pd_master.media.images import load_image
from pd_master.media.pixels import PixelFormat, clock_time, image_options


class Gemma3Processor:
    kinds: tuple[Kind, ...] = "image", "video"
    part_type = "image"

    def __init__(self, checkpoint: Checkpoint, settings: MasterSettings, spell: TokenText) -> None:
        config, self._pixels = checkpoint.config, PixelFormat(image_options(checkpoint), Image.Resampling.BILINEAR)
        self.placeholder_id: int = config.image_token_index
        self.placeholder = spell(config.boi_token_index)
        self._tokens: int = config.mm_tokens_per_image
        self._text = (
            f"\n\n{self.placeholder}{spell(self.placeholder_id) * self._tokens}{spell(config.eoi_token_index)}\n\n"
        )
        self._size = config.vision_config.image_size, config.vision_config.image_size
        self._video_frames = settings.video_frames

    def __call__(self, attachment: Attachment, data: bytes) -> ProcessedMedia:
        if attachment.kind == "video":
            frames, _ = load_video(data, self._video_frames, lambda *_: self._size, self._pixels.filter)
            text = "".join(clock_time(time_s) + self._text for time_s, _ in frames)
            images = [image for _, image in frames]
        else:
            text, images = self._text, [load_image(data).resize(self._size, self._pixels.filter)]
        return ProcessedMedia.of(text, list(map(self._pixels.tile, images)), self._tokens, bidirectional=True)
