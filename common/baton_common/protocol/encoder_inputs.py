"""What an encoder reads in one go, as bytes. Only the master opens a user's file, so every node gets the same ones."""

import struct

import numpy as np
from numpy.typing import NDArray

_COLOURS = struct.Struct("<6f")  # what to multiply each by, and what to add then
_HEARD = struct.Struct("<I")


def write_tile(pixels: bytes, gains: list[float], offsets: list[float]) -> bytes:
    return _COLOURS.pack(*gains, *offsets) + pixels


def read_tile(piece: bytes) -> NDArray[np.float32]:
    """`[pixels, 3]`, row by row."""
    gains, offsets = np.array(_COLOURS.unpack_from(piece), np.float32).reshape(2, 3)
    values: NDArray[np.float32] = np.frombuffer(piece, np.uint8, offset=_COLOURS.size).reshape(-1, 3) * gains + offsets
    return values


def write_spectrogram(spectra: NDArray[np.float32], heard: int) -> bytes:
    """`[time, bands]`. The spectra after the first `heard` are of the silence that follows."""
    return _HEARD.pack(heard) + spectra.astype("<f4").tobytes()


def read_spectrogram(piece: bytes, bands: int) -> tuple[NDArray[np.float32], int]:
    return np.frombuffer(piece, "<f4", offset=_HEARD.size).reshape(-1, bands), _HEARD.unpack_from(piece)[0]
