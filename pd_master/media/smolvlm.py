"""SmolVLM reads a picture as a grid of square tiles and then the whole as one more, and a video as a tile a frame."""

import math
from datetime import timedelta

from PIL import Image

from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError
from baton_common.protocol import encoder_inputs
from baton_common.settings import MasterSettings
from pd_master.media.attachment import Attachment, Kind, ProcessedMedia
from pd_master.media.images import open_picture
from pd_master.media.videos import open_video

_EDGE = "<fake_token_around_image>"


class SmolVlmProcessor:
    kinds: tuple[Kind, ...] = "image", "video"
    part_type = "image"

    def __init__(self, checkpoint: Checkpoint, settings: MasterSettings) -> None:
        config, options = checkpoint.config, checkpoint.processor_config("image_processor")
        self.placeholder_id: int = config.image_token_id
        self._side: int = config.vision_config.image_size
        self._tokens: int = (self._side // config.vision_config.patch_size // config.scale_factor) ** 2
        self._whole = f"{_EDGE}<global-img>{'<image>' * self._tokens}{_EDGE}"
        self._video_frames = settings.video_frames
        if options.get("max_image_size", {}).get("longest_edge", self._side) != self._side:
            raise SetupError(f"{checkpoint.name} uses a max_image_size apart from its image_size, which Baton cannot.")

        self._splits = options.get("do_image_splitting", True)
        self._longest = options.get("size", {}).get("longest_edge", 4 * self._side) * options.get("do_resize", True)
        self._filter = Image.Resampling(options.get("resample", Image.Resampling.LANCZOS))
        scale = options.get("rescale_factor", 1 / 255) if options.get("do_rescale", True) else 1
        means, spreads = (options.get(name, [0.5] * 3) for name in ("image_mean", "image_std"))
        if not options.get("do_normalize", True):
            means, spreads = [0] * 3, [1] * 3
        self._gains = [scale / spread for spread in spreads]
        self._offsets = [-mean / spread for mean, spread in zip(means, spreads, strict=True)]

    def __call__(self, attachment: Attachment, data: bytes) -> ProcessedMedia:
        text, tiles = self._video(data) if attachment.kind == "video" else self._picture(data, attachment.coarse)
        return ProcessedMedia.of(
            text, [encoder_inputs.write_tile(t.tobytes(), self._gains, self._offsets) for t in tiles], self._tokens
        )

    def _picture(self, data: bytes, coarse: bool) -> tuple[str, list[Image.Image]]:
        picture, side = open_picture(data), self._side
        if self._longest:
            width, height = _with_longest(picture.size, self._longest)
            picture = picture.resize((max(1, width + width % 2), max(1, height + height % 2)), self._filter)
        longest = math.ceil(max(picture.size) / side) * side
        columns, rows = (max(1, math.ceil(length / side)) for length in _with_longest(picture.size, longest))
        if coarse or not self._splits or rows == columns == 1:
            return self._whole, [picture.resize((side, side), self._filter)]
        picture = picture.resize((columns * side, rows * side), self._filter)
        text, tiles = "", []
        for row in range(rows):
            for column in range(columns):
                text += f"{_EDGE}<row_{row + 1}_col_{column + 1}>{'<image>' * self._tokens}"
                tiles.append(picture.crop((column * side, row * side, (column + 1) * side, (row + 1) * side)))
            text += "\n"
        return f"{text}\n{self._whole}", [*tiles, picture.resize((side, side), self._filter)]

    def _video(self, data: bytes) -> tuple[str, list[Image.Image]]:
        """In the words that SmolVLM2 was trained with."""
        frames, duration_s = open_video(data, self._video_frames, self._side)
        length = timedelta(seconds=min(int(duration_s), 10**9))
        text = f"You are provided the following series of {len(frames)} frames from a {length} [H:MM:SS] video.\n"
        for time_s, _ in frames:
            text += f"\nFrame from {int(time_s) // 60:02}:{int(time_s) % 60:02}:{self._whole}"
        return f"{text}\n\n", [frame for _, frame in frames]


def _with_longest(size: tuple[int, int], longest: int) -> tuple[int, int]:
    """Rounded as in training, since a pixel more can be a row of tiles more."""
    ratio = size[0] / size[1]
    return (longest, int(longest / ratio)) if ratio >= 1 else (int(longest * ratio), longest)
