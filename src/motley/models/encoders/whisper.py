"""Whisper's encoder. Every window is padded with silence, and only the features of the sound itself are kept."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, WhisperFeatureExtractor

from motley.errors import MotleyError
from motley.models.blueprint import Fill, Shape
from motley.models.encoders.audio import AudioBlueprint
from motley.models.encoders.layered import EncoderFamily, LayeredEncoder, mark_built_in
from motley.models.source import Source
from motley.recipe import Encoder
from motley.schedule.sizes import ragged_range

POSITION_TABLE = "embed_positions.weight"
FAMILY = EncoderFamily(
    marker_weight="conv1.weight",
    unused="$",  # matches no weight
    column_parallel=r"\.([qkv]_proj|fc1)$",
    row_parallel=r"\.(out_proj|fc2)$",
)
mark_built_in("whisper", FAMILY)


class WhisperTower(LayeredEncoder):
    def __init__(self, model: PreTrainedModel, blueprint: "WhisperBlueprint") -> None:
        super().__init__(model, blueprint.feature_layers)
        self.uses_final_norm = blueprint.uses_final_norm

    def forward(self, spectra: Tensor, kept: Tensor) -> Tensor:
        """`spectra` is [windows, mel bins, 2 × frames]. `kept` indexes the frames with sound, among all windows'."""
        model = self.model
        hidden = F.gelu(model.conv1(spectra.to(model.conv1.weight.dtype)))
        hidden = F.gelu(model.conv2(hidden)).mT  # [windows, frames, width]
        positions = model.embed_positions.weight[: hidden.shape[1]]
        attention_mask = None
        hidden = self.run_layers(hidden + positions, attention_mask)
        features = hidden.flatten(0, 1).index_select(0, kept)
        return model.layer_norm(features) if self.uses_final_norm else features


class WhisperBlueprint(AudioBlueprint):
    version = 1
    final_norm = "layer_norm"

    def __init__(self, source: Source, config: PreTrainedConfig, settings: Encoder) -> None:
        super().__init__(FAMILY, source, config, settings, WhisperFeatureExtractor(config.num_mel_bins))
        self.extractor.dither = 0.0
        self.stride = 2 * self.extractor.hop_length  # of a frame, in samples
        max_frames = config.max_source_positions
        frames = round(settings.window * self.rate / self.stride) if settings.window else max_frames
        if frames > max_frames:
            seconds = max_frames * self.stride / self.rate
            raise MotleyError(f"{source.key}.window: {source.name} hears at most {seconds:g} s at once")
        self.window = frames * self.stride

    def frames(self, samples: int) -> int:
        return -(-samples // self.stride)

    def sequences(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        windows, _ = super().sequences(features)
        return windows, np.full_like(features, self.frames(self.window))

    def prepare(self, clips: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        windows = self.windows(clips)
        extracted = (self.extractor(window, sampling_rate=self.rate, max_length=self.window) for window in windows)
        spectra = [batch.input_features for batch in extracted]
        frames_with_sound = np.array([self.frames(len(window)) for window in windows])
        window_starts = np.arange(len(windows)) * self.frames(self.window)
        kept = np.repeat(window_starts, frames_with_sound) + ragged_range(frames_with_sound)
        return {"spectra": np.concatenate(spectra, dtype=np.float32), "kept": kept}

    def model_class(self) -> Any:
        from transformers.models.whisper.modeling_whisper import WhisperEncoder  # slow to import

        return WhisperEncoder

    def build(self) -> WhisperTower:
        return WhisperTower(self.model(), self)

    def trains(self, name: str) -> bool:
        return name != POSITION_TABLE and super().trains(name)

    def fresh(self, name: str, shape: Shape, seed: int) -> Fill:
        from transformers.models.whisper.modeling_whisper import sinusoids

        if name == POSITION_TABLE:
            return lambda box: sinusoids(*shape)[box]
        return super().fresh(name, shape, seed)
