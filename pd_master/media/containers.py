"""Opens videos and sounds with PyAV, which is an extra."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import Any

from baton_common.errors import first_line
from pd_master.media.attachment import Kind, MediaError

# FFmpeg's names for them. Some of its other formats are lists of further files and URLs to open.
_FORMATS: dict[Kind, tuple[str, str]] = {
    "video": ("mov,matroska,avi", "an MP4, MOV, WebM, MKV or AVI"),
    "audio": ("wav,mp3,flac,ogg,mov,matroska", "a WAV, MP3, FLAC, Ogg, M4A or WebM"),
}
MAX_FRAME_PIXELS = 4096 * 2304


@contextmanager
def first_stream(data: bytes, kind: Kind) -> Iterator[Any]:
    try:
        import av
    except ModuleNotFoundError:
        raise MediaError(f"this server lacks PyAV, which `pip install 'baton-serve[{kind}]'` adds") from None
    formats, description = _FORMATS[kind]
    limits = {"max_pixels": str(MAX_FRAME_PIXELS)}
    try:
        guards = {"format_whitelist": formats, "protocol_whitelist": "none"}
        container = av.open(BytesIO(data), "r", options=limits, container_options=guards, metadata_errors="replace")
    except Exception as error:  # FFmpeg's errors come as many of Python's
        raise MediaError(f"it is not {description} file, or it is damaged") from error
    with container:
        stream = next(iter(getattr(container.streams, kind)), None)
        if stream is None or stream.codec_context is None:
            raise MediaError(f"it has no {kind} that can be decoded")
        stream.codec_context.options = limits
        try:
            yield stream
        except MediaError:
            raise
        except Exception as error:
            raise MediaError(f"it is damaged ({getattr(error, 'strerror', None) or first_line(error):.200})") from error
