"""Decodes audio and video files with PyAV, which is an optional dependency."""

import struct
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from baton_common.errors import first_line
from pd_master.media.attachment import Kind, MediaError
from pd_master.media.pixels import Size

# The allowed containers by FFmpeg's names, and as errors list them. Some others would open further files and URLs.
_FORMATS: dict[Kind, tuple[str, str]] = {
    "video": ("mov,matroska,avi", "an MP4, MOV, WebM, MKV or AVI"),
    "audio": ("wav,mp3,flac,ogg,mov,matroska", "a WAV, MP3, FLAC, Ogg, M4A or WebM"),
}
_MAX_FRAME_PIXELS = 4096 * 2304
_SAMPLE_RATES = range(4000, 384_001)
_PADDING_S = 0.3  # how much silence a codec may add
_MAX_PACKETS = 50_000
_MAX_FRAMES = 250_000
_MAX_DECODED_PIXELS = 5_000_000_000  # this takes one core a few seconds
_MIN_FRAMES = 4  # so that even a short video shows what changes


@contextmanager
def _open_stream(data: bytes, kind: Kind) -> Iterator[Any]:
    try:
        import av
    except ModuleNotFoundError:
        raise MediaError(f"this server lacks PyAV, which `pip install 'baton-serve[{kind}]'` adds") from None
    formats, description = _FORMATS[kind]
    limits = {"max_pixels": str(_MAX_FRAME_PIXELS)}
    try:
        whitelists = {"format_whitelist": formats, "protocol_whitelist": "none"}
        container = av.open(BytesIO(data), "r", options=limits, container_options=whitelists, metadata_errors="replace")
    except Exception as error:  # PyAV maps FFmpeg's errors to many unrelated exception types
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


def load_audio(data: bytes, rate: int, max_s: float) -> NDArray[np.float32]:
    """Returns mono samples at the given rate. Concatenated files may change their format midway."""
    with _open_stream(data, "audio") as stream:
        from av import AudioResampler

        mono = [np.zeros(0, np.float32)]
        for _, frames in groupby(_audio_frames(stream, max_s), lambda f: (f.sample_rate, f.layout.name, f.format.name)):
            resampler = AudioResampler("flt", rate=rate)
            blocks = [block for frame in (*frames, None) for block in resampler.resample(frame)]
            mono += [block.to_ndarray().reshape(block.samples, -1).mean(axis=1) for block in blocks]
    samples: NDArray[np.float32] = np.concatenate(mono)
    if not (np.abs(samples) < 1e6).all():
        raise MediaError("its samples are out of range")
    return samples


def _audio_frames(stream: Any, max_s: float) -> Iterator[Any]:
    """Skips packets that cannot be decoded, as a player does. They are mostly tags or padding."""
    from av import InvalidDataError

    duration_s, packets = 0.0, stream.container.demux(stream)
    for packet in islice(packets, _MAX_PACKETS):
        with suppress(InvalidDataError):
            for frame in packet.decode():
                if frame.sample_rate not in _SAMPLE_RATES:
                    raise MediaError(
                        f"its rate must be from {_SAMPLE_RATES[0]:,} to {_SAMPLE_RATES[-1]:,} samples a second"
                    )
                if (duration_s := duration_s + frame.samples / frame.sample_rate) > max_s + _PADDING_S:
                    raise MediaError(f"it is longer than the {max_s:g} seconds that this model hears at once")
                yield frame
    if next(packets, None) is not None:
        raise MediaError(f"it has more than {_MAX_PACKETS:,} packets")


class Video(NamedTuple):
    frames: list[tuple[float, Image.Image]]  # each with its time in seconds
    duration_s: float


def load_video(
    data: bytes,
    max_frames: int,
    fit: Callable[[Size, int], Size],
    resample: Image.Resampling = Image.Resampling.LANCZOS,
) -> Video:
    """Takes about one frame a second, evenly spaced in time, each upright.

    All get the size that `fit` makes of the first one's and of their number, since a video may change its size midway.
    """
    with _open_stream(data, "video") as stream:
        if stream.width * stream.height > _MAX_FRAME_PIXELS:
            raise MediaError(f"its frames have more than {_MAX_FRAME_PIXELS:,} pixels")
        packets = islice(stream.container.demux(stream), _MAX_FRAMES + 2)
        index = sorted((_time_of(each), each.is_keyframe) for each in packets if each.size and not each.is_discard)
        if not 0 < len(index) <= _MAX_FRAMES:
            raise MediaError(f"it must have from 1 to {_MAX_FRAMES:,} frames")
        start, tick_s = index[0][0], float(stream.time_base)
        # The last frame lasts as its predecessor.
        duration = 2 * index[-1][0] - index[max(0, len(index) - 2)][0] - start
        duration_s = duration * tick_s
        count = min(max_frames, max(_MIN_FRAMES, round(duration_s)))
        times = (start + (2 * part + 1) * duration // (2 * count) for part in range(count))
        chosen = sorted({bisect_right(index, (time, True)) - 1 for time in times})
        frames: list[tuple[float, Image.Image]] = []
        for at, image in zip(chosen, map(_upright, _video_frames_at(stream, index, chosen)), strict=True):
            size = frames[0][1].size if frames else fit(image.size, len(chosen))
            frames.append(((index[at][0] - start) * tick_s, image.resize(size, resample)))
        return Video(frames, duration_s)


def _time_of(packet_or_frame: Any) -> int:
    return int(packet_or_frame.dts or 0 if packet_or_frame.pts is None else packet_or_frame.pts)


def _video_frames_at(stream: Any, index: list[tuple[int, bool]], chosen: list[int]) -> Iterator[Any]:
    """Yields the chosen frames of the index, decoding only from the key frame before each."""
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


def _upright(frame: Any) -> Image.Image:
    image: Image.Image = frame.to_image()
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
        image = ImageOps.flip(image) if a * d < b * c else image  # a mirror image
    return image.rotate(frame.rotation, expand=True)
