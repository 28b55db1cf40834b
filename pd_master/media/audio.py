"""Opens a sound as one channel at the model's rate."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pd_master.media.attachment import MediaError
from pd_master.media.containers import first_stream

_RATES = range(4000, 384_001)
_PADDING_S = 0.3  # that a codec may add
_MAX_PACKETS = 50_000


def open_sound(data: bytes, rate: int, max_s: float) -> NDArray[np.float32]:
    """Files that were joined may change their format on the way."""
    with first_stream(data, "audio") as stream:
        from av import AudioResampler

        mono = [np.zeros(0, np.float32)]
        for _, frames in groupby(_frames(stream, max_s), lambda f: (f.sample_rate, f.layout.name, f.format.name)):
            resampler = AudioResampler("flt", rate=rate)
            blocks = [block for frame in (*frames, None) for block in resampler.resample(frame)]
            mono += [block.to_ndarray().reshape(block.samples, -1).mean(axis=1) for block in blocks]
    samples: NDArray[np.float32] = np.concatenate(mono)
    if not (np.abs(samples) < 1e6).all():
        raise MediaError("its samples are out of range")
    return samples


def _frames(stream: Any, max_s: float) -> Iterator[Any]:
    """As a player does, it skips what cannot be decoded, which is mostly a tag or padding."""
    from av import InvalidDataError

    heard_s, packets = 0.0, stream.container.demux(stream)
    for packet in islice(packets, _MAX_PACKETS):
        with suppress(InvalidDataError):
            for frame in packet.decode():
                if frame.sample_rate not in _RATES:
                    raise MediaError(f"its rate must be from {_RATES[0]:,} to {_RATES[-1]:,} samples a second")
                if (heard_s := heard_s + frame.samples / frame.sample_rate) > max_s + _PADDING_S:
                    raise MediaError(f"it is longer than the {max_s:g} seconds that this model hears at once")
                yield frame
    if next(packets, None) is not None:
        raise MediaError(f"it has more than {_MAX_PACKETS:,} packets")
