"""Opens a sound as one channel at the model's rate."""

import numpy as np
from numpy.typing import NDArray

from pd_master.media.attachment import MediaError
from pd_master.media.containers import first_stream

_RATES = range(4000, 384_001)


def open_sound(data: bytes, rate: int, max_s: float) -> NDArray[np.float32]:
    with first_stream(data, "audio") as stream:
        from av import AudioResampler

        resampler, blocks = AudioResampler("flt", rate=rate), []
        heard_s = 0.0
        for frame in stream.container.decode(stream):
            if frame.sample_rate not in _RATES:
                raise MediaError(f"its rate must be from {_RATES[0]:,} to {_RATES[-1]:,} samples a second")
            if (heard_s := heard_s + frame.samples / frame.sample_rate) > max_s + 0.1:  # a codec pads its last block
                raise MediaError(f"it is longer than the {max_s:g} seconds that this model hears at once")
            blocks += resampler.resample(frame)
        blocks += resampler.resample(None)
        mono = [block.to_ndarray().reshape(block.samples, -1).mean(axis=1) for block in blocks]
        samples: NDArray[np.float32] = np.concatenate([np.zeros(0, np.float32), *mono])
    if not (np.abs(samples) < 1e6).all():
        raise MediaError("its samples are out of range")
    return samples
