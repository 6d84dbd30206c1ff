"""Whisper's encoder. It hears every window padded with silence, and only the features of the sound itself are kept."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, WhisperFeatureExtractor

from motley.errors import MotleyError
from motley.models.blueprint import Fill, Shape
from motley.models.encoders.audio import AudioBlueprint
from motley.models.encoders.layered import EncoderFamily, Layered, mark_built_in
from motley.models.source import Source
from motley.recipe import Encoder
from motley.schedule.sizes import ragged_range

POSITIONS = "embed_positions.weight"
FAMILY = EncoderFamily(
    anchor="conv1.weight", unused="$", by_outputs=r"\.([qkv]_proj|fc1)$", by_inputs=r"\.(out_proj|fc2)$"
)
mark_built_in("whisper", FAMILY)


class WhisperTower(Layered):
    def __init__(self, model: PreTrainedModel, blueprint: "WhisperBlueprint") -> None:
        super().__init__(model, blueprint.taps)
        self.normed = blueprint.normed

    def forward(self, spectra: Tensor, kept: Tensor) -> Tensor:
        """`spectra` is [windows, bands, 2 × frames]; `kept` counts through all windows' frames."""
        model = self.model
        hidden = F.gelu(model.conv2(F.gelu(model.conv1(spectra.to(model.conv1.weight.dtype))))).mT
        hidden = self.tapped(hidden + model.embed_positions.weight[: hidden.shape[1]], None)
        features = hidden.flatten(0, 1).index_select(0, kept)
        return model.layer_norm(features) if self.normed else features


class WhisperBlueprint(AudioBlueprint):
    version = 1
    final_norm = "layer_norm"

    def __init__(self, source: Source, config: PreTrainedConfig, settings: Encoder) -> None:
        super().__init__(FAMILY, source, config, settings, WhisperFeatureExtractor(config.num_mel_bins))
        self.extractor.dither = 0.0
        self.stride, longest = 2 * self.extractor.hop_length, config.max_source_positions
        frames = round(settings.window * self.rate / self.stride) if settings.window else longest
        if frames > longest:
            seconds = longest * self.stride / self.rate
            raise MotleyError(f"{source.key}.window: {source.name} hears at most {seconds:g} s at once")
        self.window = frames * self.stride

    def frames(self, samples: int) -> int:
        return -(-samples // self.stride)

    def sequences(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return super().sequences(features)[0], np.full_like(features, self.frames(self.window))

    def prepare(self, clips: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        windows = self.windows(clips)
        padded = (self.extractor(own, sampling_rate=self.rate, max_length=self.window) for own in windows)
        spectra = [own.input_features for own in padded]
        counts = np.array([self.frames(len(own)) for own in windows])
        kept = np.repeat(np.arange(len(windows)) * self.frames(self.window), counts) + ragged_range(counts)
        return {"spectra": np.concatenate(spectra, dtype=np.float32), "kept": kept}

    def model_class(self) -> Any:
        from transformers.models.whisper.modeling_whisper import WhisperEncoder  # slow to import

        return WhisperEncoder

    def build(self) -> WhisperTower:
        return WhisperTower(self.model(), self)

    def trains(self, name: str) -> bool:
        return name != POSITIONS and super().trains(name)

    def fresh(self, name: str, shape: Shape, seed: int) -> Fill:
        from transformers.models.whisper.modeling_whisper import sinusoids

        return (lambda box: sinusoids(*shape)[box]) if name == POSITIONS else super().fresh(name, shape, seed)
