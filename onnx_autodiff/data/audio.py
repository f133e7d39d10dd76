"""Recordings as the log-mel spectrograms that Whisper takes."""

from __future__ import annotations

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from onnx_autodiff.data.encoder import Encoder
from onnx_autodiff.data.extras import importing
from onnx_autodiff.data.model_folders import PREPROCESSOR, ModelFolder
from onnx_autodiff.data.rows import Row, Table
from onnx_autodiff.errors import UsageError
from onnx_autodiff.graph.tensors import Array

FEATURES = "input_features"
_HIGHEST_HERTZ, _DECADES = 8000, 8
_HERTZ_A_MEL, _MELS_AT_KNEE, _GROWTH_A_MEL = 200 / 3, 15, 6.4 ** (1 / 27)  # Slaney's scale is linear up to 1 kHz.


class AudioEncoder(Encoder[Array]):
    """An item holds the samples of one channel, at the model's rate."""

    def __init__(self, model: ModelFolder) -> None:
        settings, self._model = model.settings(PREPROCESSOR), model
        if settings.get("feature_extractor_type") != "WhisperFeatureExtractor":
            raise UsageError(
                f"{model.folder} has no {PREPROCESSOR} of Whisper's kind. Put the model's own there, "
                "or use `grad` and `fit`, with arrays."
            )
        self._rate, self._hop = settings.get("sampling_rate", 16000), settings.get("hop_length", 160)
        self._samples, width = settings.get("chunk_length", 30) * self._rate, settings.get("n_fft", 400)
        self._window = np.hanning(width + 1)[:-1]
        self._filters = _mel_filters(settings.get("feature_size", 80), np.fft.rfftfreq(width, 1 / self._rate))

    def read(self, table: Table, row: Row, columns: Sequence[str]) -> Array:
        with importing("audio", "reading recordings"):
            import soundfile
            import soxr
        source = table.file_in(row, columns[0], "recording")
        try:
            channels, rate = soundfile.read(
                io.BytesIO(source if isinstance(source, bytes) else Path(source).read_bytes()),
                dtype="float32",
                always_2d=True,
            )
        except (OSError, soundfile.SoundFileError) as error:
            cause = getattr(error, "strerror", None) or getattr(error, "error_string", error)
            raise row.fault(
                f"its recording cannot be read: {str(cause).rstrip('.')}. Give a WAV, FLAC, Ogg or MP3 file"
            ) from error
        samples: Array = soxr.resample(channels.mean(1), rate, self._rate) if rate != self._rate else channels.mean(1)
        if not 0 < len(samples) <= self._samples:
            seconds = len(samples) / self._rate
            raise row.fault(f"it lasts {seconds:.1f} seconds. Give recordings of up to {self._samples // self._rate}")
        return samples

    def arrays(self, items: Sequence[Array]) -> dict[str, Array]:
        return {FEATURES: np.stack([self._spectrogram(samples) for samples in items]).astype(np.float32)}

    def files(self) -> dict[str, bytes]:
        return self._model.contents(PREPROCESSOR)

    def _spectrogram(self, samples: Array) -> Array:
        width = len(self._window)
        centred = np.pad(np.pad(samples, (0, self._samples - len(samples))), width // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(centred, width)[:: self._hop][:-1]
        levels = np.log10(np.maximum(self._filters @ np.abs(np.fft.rfft(frames * self._window)).T ** 2, 1e-10))
        return np.asarray(np.maximum(levels, levels.max() - _DECADES) / 4 + 1)


def _mel_filters(count: int, hertz: Array) -> Array:
    """Triangles of equal area."""
    knee = _HERTZ_A_MEL * _MELS_AT_KNEE
    mels = np.linspace(0, _MELS_AT_KNEE + np.log(_HIGHEST_HERTZ / knee) / np.log(_GROWTH_A_MEL), count + 2)
    edges = np.where(mels < _MELS_AT_KNEE, mels * _HERTZ_A_MEL, knee * _GROWTH_A_MEL ** (mels - _MELS_AT_KNEE))
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.array([np.interp(hertz, own, [0, 2 / (own[2] - own[0]), 0]) for own in corners])
