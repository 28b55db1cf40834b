"""Image tiles and audio spectrograms as bytes. Only the master decodes a file, so all nodes get the same input."""

import struct

import numpy as np
from numpy.typing import NDArray

_COLOURS = struct.Struct("<6f")  # a gain for each of the three colours, and then an offset for each
_AUDIO_FRAMES = struct.Struct("<I")


def write_tile(pixels: bytes, gains: list[float], offsets: list[float]) -> bytes:
    return _COLOURS.pack(*gains, *offsets) + pixels


def read_tile(data: bytes) -> NDArray[np.float32]:
    """Returns the normalized pixels as `[pixels, 3]`, row by row."""
    gains, offsets = np.array(_COLOURS.unpack_from(data), np.float32).reshape(2, 3)
    values: NDArray[np.float32] = np.frombuffer(data, np.uint8, offset=_COLOURS.size).reshape(-1, 3) * gains + offsets
    return values


def write_spectrogram(spectra: NDArray[np.float32], audio_frames: int) -> bytes:
    """`spectra` is `[frames, bands]`. The frames after the first `audio_frames` are the silence that pads the audio."""
    return _AUDIO_FRAMES.pack(audio_frames) + spectra.astype("<f4").tobytes()


def read_spectrogram(data: bytes, bands: int) -> tuple[NDArray[np.float32], int]:
    return np.frombuffer(data, "<f4", offset=_AUDIO_FRAMES.size).reshape(-1, bands), _AUDIO_FRAMES.unpack_from(data)[0]
