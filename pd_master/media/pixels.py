"""What the processors of pictures share: a checkpoint's options for them, and pixels as an encoder's input."""

import json
from collections.abc import Sequence
from typing import Any, TypeAlias

from PIL import Image

from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError, first_line
from baton_common.protocol import encoder_inputs
from pd_master.media.attachment import MediaError

Size: TypeAlias = tuple[int, int]  # width and height

MAX_VIDEO_TOKENS = 12_288  # where frames may have any size; it is what Qwen publishes


class PixelFormat:
    """How a preprocessor config resizes and normalizes. The other arguments are the family's defaults."""

    def __init__(
        self, options: dict[str, Any], resample: Image.Resampling, mean: float = 0.5, std: float = 0.5
    ) -> None:
        self.filter = Image.Resampling(options.get("resample", resample))
        scale = options.get("rescale_factor", 1 / 255) if options.get("do_rescale", True) else 1
        means, stds = options.get("image_mean") or [mean] * 3, options.get("image_std") or [std] * 3
        if not options.get("do_normalize", True):
            means, stds = [0] * 3, [1] * 3
        self._gains = [scale / each for each in stds]
        self._offsets = [-each / spread for each, spread in zip(means, stds, strict=True)]

    def tile(self, image: Image.Image) -> bytes:
        return encoder_inputs.write_tile(image.tobytes(), self._gains, self._offsets)

    def frames(self, images: Sequence[Image.Image]) -> bytes:
        pixels = b"".join(image.tobytes() for image in images)
        return encoder_inputs.write_frames(pixels, images[0].height, images[0].width, self._gains, self._offsets)


def image_options(checkpoint: Checkpoint) -> dict[str, Any]:
    if getattr(checkpoint.config, "vision_config", None) is None:
        raise MediaError("its config has no vision_config")
    if not (options := checkpoint.processor_config("image_processor")):
        raise MediaError("it has no preprocessor_config.json")
    return options


def video_options(checkpoint: Checkpoint) -> dict[str, Any]:
    """Older checkpoints have a file for them, and some have only the options for pictures."""
    if not (file := checkpoint.folder / "video_preprocessor_config.json").is_file():
        return checkpoint.processor_config("video_processor") or image_options(checkpoint)
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise SetupError(f"Cannot read {file}: {first_line(error)}.") from error


def clock_time(time_s: float) -> str:
    return f"{int(time_s) // 60:02}:{int(time_s) % 60:02}"
