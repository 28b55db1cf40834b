"""Takes frames from a video, evenly in time. It decodes only from the key frame before each."""

import struct
from bisect import bisect_right
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from PIL import Image, ImageOps

from pd_master.media.attachment import MediaError
from pd_master.media.containers import MAX_FRAME_PIXELS, first_stream

_MAX_FRAMES = 250_000
_MAX_DECODED_PIXELS = 5_000_000_000  # some seconds of one core
_LEAST_FRAMES = 4  # so that even a short clip shows what changes


class Video(NamedTuple):
    frames: list[tuple[float, Image.Image]]  # each with its time in seconds
    duration_s: float


def open_video(data: bytes, max_frames: int, side: int) -> Video:
    """About one frame a second, each upright and squeezed into a square."""
    with first_stream(data, "video") as stream:
        if stream.width * stream.height > MAX_FRAME_PIXELS:
            raise MediaError(f"its frames have more than {MAX_FRAME_PIXELS:,} pixels")
        packets = islice(stream.container.demux(stream), _MAX_FRAMES + 2)
        index = sorted((_time_of(each), each.is_keyframe) for each in packets if each.size and not each.is_discard)
        if not 0 < len(index) <= _MAX_FRAMES:
            raise MediaError(f"it must have from 1 to {_MAX_FRAMES:,} frames")
        start, tick_s = index[0][0], float(stream.time_base)
        duration = 2 * index[-1][0] - index[max(0, len(index) - 2)][0] - start  # the last lasts as the one before
        duration_s = duration * tick_s
        count = min(max_frames, max(_LEAST_FRAMES, round(duration_s)))
        times = (start + (2 * part + 1) * duration // (2 * count) for part in range(count))
        chosen = sorted({bisect_right(index, (time, True)) - 1 for time in times})
        frames = zip(chosen, _frames_at(stream, index, chosen), strict=True)
        return Video([((index[at][0] - start) * tick_s, _square(frame, side)) for at, frame in frames], duration_s)


def _time_of(packet_or_frame: Any) -> int:
    return int(packet_or_frame.dts or 0 if packet_or_frame.pts is None else packet_or_frame.pts)


def _frames_at(stream: Any, index: list[tuple[int, bool]], chosen: list[int]) -> Iterator[Any]:
    frames: Iterator[Any] = iter(())
    frame, reached, decoded_pixels = None, -1, 0
    for target in chosen:
        key = next((at for at in range(target, reached, -1) if index[at][1]), None)
        if key is not None or frame is None:
            stream.container.seek(index[key or 0][0], stream=stream)
            frames = stream.container.decode(stream)
        for frame in frames:
            if (decoded_pixels := decoded_pixels + frame.width * frame.height) > _MAX_DECODED_PIXELS:
                raise MediaError("it is too long for so few key frames; send a shorter or smaller one")
            if _time_of(frame) >= index[target][0]:
                break
        if frame is None:
            raise MediaError("none of its frames can be decoded")
        reached = target
        yield frame


def _square(frame: Any, side: int) -> Image.Image:
    picture: Image.Image = frame.to_image().resize((side, side), Image.Resampling.LANCZOS)
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
        picture = ImageOps.flip(picture) if a * d < b * c else picture  # a mirror image
    return picture.rotate(frame.rotation)
