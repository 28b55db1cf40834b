"""SmolVLM takes an image as a grid of square tiles plus one tile of the whole, and a video as one tile per frame."""

import math
from datetime import timedelta

from PIL import Image

from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError
from baton_common.settings import MasterSettings
from pd_master.media.attachment import Attachment, Kind, ProcessedMedia, TokenText
from pd_master.media.audio_video import load_video
from pd_master.media.images import load_image
from pd_master.media.pixels import PixelFormat, clock_time

_BOUNDARY = "<fake_token_around_image>"


class SmolVlmProcessor:
    kinds: tuple[Kind, ...] = "image", "video"
    part_type = "image"

    def __init__(self, checkpoint: Checkpoint, settings: MasterSettings, spell: TokenText) -> None:
        config, options = checkpoint.config, checkpoint.processor_config("image_processor")
        self.placeholder_id: int = config.image_token_id
        self.placeholder = spell(self.placeholder_id)
        self._side: int = config.vision_config.image_size
        self._tokens: int = (self._side // config.vision_config.patch_size // config.scale_factor) ** 2
        self._global_tile = f"{_BOUNDARY}<global-img>{'<image>' * self._tokens}{_BOUNDARY}"
        self._video_frames = settings.video_frames
        if options.get("max_image_size", {}).get("longest_edge", self._side) != self._side:
            raise SetupError(f"Baton cannot serve {checkpoint.name}: its max_image_size and image_size differ.")

        self._splits = options.get("do_image_splitting", True)
        self._longest = options.get("size", {}).get("longest_edge", 4 * self._side) * options.get("do_resize", True)
        self._pixels = PixelFormat(options, Image.Resampling.LANCZOS)
        self._filter = self._pixels.filter

    def __call__(self, attachment: Attachment, data: bytes) -> ProcessedMedia:
        text, tiles = self._video(data) if attachment.kind == "video" else self._image(data, attachment.low_detail)
        return ProcessedMedia.of(text, list(map(self._pixels.tile, tiles)), self._tokens)

    def _image(self, data: bytes, low_detail: bool) -> tuple[str, list[Image.Image]]:
        image, side = load_image(data), self._side
        if self._longest:
            width, height = _scale_longest_edge(image.size, self._longest)
            image = image.resize((max(1, width + width % 2), max(1, height + height % 2)), self._filter)
        longest = math.ceil(max(image.size) / side) * side
        columns, rows = (max(1, math.ceil(length / side)) for length in _scale_longest_edge(image.size, longest))
        if low_detail or not self._splits or rows == columns == 1:
            return self._global_tile, [image.resize((side, side), self._filter)]
        image = image.resize((columns * side, rows * side), self._filter)
        text, tiles = "", []
        for row in range(rows):
            for column in range(columns):
                text += f"{_BOUNDARY}<row_{row + 1}_col_{column + 1}>{'<image>' * self._tokens}"
                tiles.append(image.crop((column * side, row * side, (column + 1) * side, (row + 1) * side)))
            text += "\n"
        return f"{text}\n{self._global_tile}", [*tiles, image.resize((side, side), self._filter)]

    def _video(self, data: bytes) -> tuple[str, list[Image.Image]]:
        """The text around the frames is the wording that SmolVLM2 was trained with."""
        frames, duration_s = load_video(data, self._video_frames, lambda *_: (self._side, self._side))
        length = timedelta(seconds=min(int(duration_s), 10**9))
        text = f"You are provided the following series of {len(frames)} frames from a {length} [H:MM:SS] video.\n"
        for time_s, _ in frames:
            text += f"\nFrame from {clock_time(time_s)}:{self._global_tile}"
        return f"{text}\n\n", [frame for _, frame in frames]


def _scale_longest_edge(size: tuple[int, int], longest: int) -> tuple[int, int]:
    """Rounds as in training, since one more pixel can mean another row of tiles."""
    ratio = size[0] / size[1]
    return (longest, int(longest / ratio)) if ratio >= 1 else (int(longest * ratio), longest)
