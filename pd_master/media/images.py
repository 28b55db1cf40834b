"""Decodes an image as a viewer would show it: upright, in RGB, and on white where it is transparent."""

from contextlib import suppress
from io import BytesIO

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from baton_common.errors import first_line
from pd_master.media.attachment import MediaError

MAX_PIXELS = 64_000_000
MAX_WEBP_PIXELS = 25_000_000  # its decoder keeps several copies
MAX_SIDE = 32_768
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")

Image.MAX_IMAGE_PIXELS = None  # `MAX_PIXELS` is stricter than Pillow's limit, and has a clearer error
PngImagePlugin.MAX_TEXT_CHUNK = 16 << 20  # image editors leave megabytes of metadata


class _ReadLimitedFile(BytesIO):
    """Limits the number of reads: Pillow skips filler in Python, a byte at a time, which could take many seconds."""

    reads_left = 200_000

    def read(self, size: int | None = -1, /) -> bytes:
        self.reads_left -= 1
        if self.reads_left < 0:
            raise MediaError("it is damaged (it is mostly filler)")
        return super().read(size)


def load_image(data: bytes) -> Image.Image:
    """Checks the size before it decodes anything. An animation gives its first frame."""
    try:
        image = Image.open(_ReadLimitedFile(data), formats=_FORMATS)
        max_pixels = MAX_WEBP_PIXELS if image.format == "WEBP" else MAX_PIXELS
        if image.width * image.height > max_pixels or max(image.size) > MAX_SIDE:
            limits = f"{max_pixels:,} in all and {MAX_SIDE:,} on a side"
            raise MediaError(f"it has {image.width} x {image.height} pixels, and the limits are {limits}")
        image.load()
        with suppress(Exception):  # unreadable EXIF data is ignored
            ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(image)
    except UnidentifiedImageError:
        raise MediaError("it is not a PNG, JPEG, WebP or GIF file") from None
    except MediaError:
        raise
    except Exception as error:  # each format's parser raises whatever its input trips over
        raise MediaError(f"it is damaged ({first_line(error):.200})") from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # sixteen bits of grey, which Pillow would clip and not scale
        levels = np.asarray(image)
        greys = np.where(levels == image.info.get("transparency", -1), 255, levels >> 8)
        image = Image.fromarray(greys.astype(np.uint8))
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    background = Image.new("RGB", image.size, "white")
    background.paste(image, mask=image)
    return background
