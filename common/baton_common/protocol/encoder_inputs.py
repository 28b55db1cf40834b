"""Pictures and audio spectrograms as bytes. Only the master decodes a file, so all nodes get the same input."""

import struct

import numpy as np
from numpy.typing import NDArray

# The most tokens of one picture. The master scales pictures down to them, and a node sizes its scratch KV by them.
QWEN_MAX_TOKENS = 2048  # which holds 1920 x 1080 pixels; attention over the published 16,384 would take minutes
GEMMA4_MAX_TOKENS = 1120  # the most that it was trained with

_SIZE = struct.Struct("<2I")  # height and width
_COLOURS = struct.Struct("<6f")  # a gain for each of the three colours, and then an offset for each
_AUDIO_FRAMES = struct.Struct("<I")


def write_tile(pixels: bytes, gains: list[float], offsets: list[float]) -> bytes:
    return _COLOURS.pack(*gains, *offsets) + pixels


def read_tile(data: bytes) -> NDArray[np.float32]:
    """Returns the normalized pixels as `[pixels, 3]`, row by row."""
    gains, offsets = np.array(_COLOURS.unpack_from(data), np.float32).reshape(2, 3)
    values: NDArray[np.float32] = np.frombuffer(data, np.uint8, offset=_COLOURS.size).reshape(-1, 3) * gains + offsets
    return values


def write_frames(pixels: bytes, height: int, width: int, gains: list[float], offsets: list[float]) -> bytes:
    """For an encoder that takes any size: one picture, or the frames of a video that are encoded together."""
    return _SIZE.pack(height, width) + write_tile(pixels, gains, offsets)


def read_frames(data: bytes) -> NDArray[np.float32]:
    """Returns the normalized pixels as `[frames, height, width, 3]`."""
    return read_tile(data[_SIZE.size :]).reshape(-1, *_SIZE.unpack_from(data), 3)


def write_spectrogram(spectra: NDArray[np.float32], audio_frames: int) -> bytes:
    """`spectra` is `[frames, bands]`. The frames after the first `audio_frames` are the silence that pads the audio."""
    return _AUDIO_FRAMES.pack(audio_frames) + spectra.astype("<f4").tobytes()


def read_spectrogram(data: bytes, bands: int) -> tuple[NDArray[np.float32], int]:
    return np.frombuffer(data, "<f4", offset=_AUDIO_FRAMES.size).reshape(-1, bands), _AUDIO_FRAMES.unpack_from(data)[0]
