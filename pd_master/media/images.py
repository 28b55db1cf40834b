"""Opens a picture as a viewer would show it: upright, in RGB, and on white where it is transparent."""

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

Image.MAX_IMAGE_PIXELS = None  # the limit above is stricter, and says why
PngImagePlugin.MAX_TEXT_CHUNK = 16 << 20  # editors leave megabytes of their own notes


class _File(BytesIO):
    """Pillow skips filler in Python, a byte at a time, which could take many seconds."""

    reads_left = 200_000

    def read(self, size: int | None = -1, /) -> bytes:
        self.reads_left -= 1
        if self.reads_left < 0:
            raise MediaError("it is damaged (it is mostly filler)")
        return super().read(size)


def open_picture(data: bytes) -> Image.Image:
    """Of an animation, the first frame. Its size is checked before anything is decoded."""
    try:
        picture = Image.open(_File(data), formats=_FORMATS)
        most = MAX_WEBP_PIXELS if picture.format == "WEBP" else MAX_PIXELS
        if picture.width * picture.height > most or max(picture.size) > MAX_SIDE:
            limits = f"{most:,} in all and {MAX_SIDE:,} on a side"
            raise MediaError(f"it has {picture.width} x {picture.height} pixels, and the limits are {limits}")
        picture.load()
        with suppress(Exception):  # EXIF that cannot be read says nothing
            ImageOps.exif_transpose(picture, in_place=True)
        return _in_rgb(picture)
    except UnidentifiedImageError:
        raise MediaError("it is not a PNG, JPEG, WebP or GIF file") from None
    except MediaError:
        raise
    except Exception as error:  # each format's parser raises whatever its input trips over
        raise MediaError(f"it is damaged ({first_line(error):.200})") from error


def _in_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):  # sixteen bits of grey, which Pillow would clip and not scale
        levels = np.asarray(picture)
        greys = np.where(levels == picture.info.get("transparency", -1), 255, levels >> 8)
        picture = Image.fromarray(greys.astype(np.uint8))
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    picture = picture if picture.mode == "RGBA" else picture.convert("RGBA")
    paper = Image.new("RGB", picture.size, "white")
    paper.paste(picture, mask=picture)
    return paper
