"""Qwen2-Audio takes audio as Whisper's log-mel spectrogram, with a token for every four frames."""

from typing import Any

from baton_common.checkpoint import Checkpoint
from baton_common.errors import SetupError
from baton_common.protocol import encoder_inputs
from baton_common.settings import MasterSettings
from pd_master.media.attachment import Attachment, Kind, MediaError, ProcessedMedia, TokenText
from pd_master.media.audio_video import load_audio

_EXTRACTOR_OPTIONS = "sampling_rate", "hop_length", "chunk_length", "n_fft"
_LOOKAHEAD_FRAMES = 2  # how far the convolutions look beyond the last frame


class Qwen2AudioProcessor:
    kinds: tuple[Kind, ...] = ("audio",)
    part_type = "audio"

    def __init__(self, checkpoint: Checkpoint, settings: MasterSettings, spell: TokenText) -> None:
        from transformers.models.whisper.feature_extraction_whisper import WhisperFeatureExtractor

        audio, given = checkpoint.config.audio_config, checkpoint.processor_config("feature_extractor")
        options = {name: given[name] for name in _EXTRACTOR_OPTIONS if name in given}
        extractor: Any = WhisperFeatureExtractor
        self._extractor = extractor(feature_size=audio.num_mel_bins, **options)
        self.placeholder_id: int = checkpoint.config.audio_token_index
        self.placeholder = spell(self.placeholder_id)
        if self._extractor.nb_max_frames != 2 * audio.max_source_positions:
            raise SetupError(f"The chunk_length of {checkpoint.name} does not fit its max_source_positions.")

    def __call__(self, attachment: Attachment, data: bytes) -> ProcessedMedia:
        extractor = self._extractor
        samples = load_audio(data, extractor.sampling_rate, extractor.chunk_length)
        num_frames = min(-(-len(samples) // extractor.hop_length), extractor.nb_max_frames)
        if not (tokens := (num_frames + 1) // 4):
            raise MediaError("it is too short to be heard")
        (features,) = extractor(samples, sampling_rate=extractor.sampling_rate, return_tensors="np")["input_features"]
        spectrogram = encoder_inputs.write_spectrogram(features.T[: num_frames + _LOOKAHEAD_FRAMES], num_frames)
        return ProcessedMedia.of("<|AUDIO|>" * tokens, [spectrogram], tokens)
