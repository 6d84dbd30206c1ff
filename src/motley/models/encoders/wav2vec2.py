"""wav2vec2. Its convolutions run on each window alone, since their norms would otherwise see padding."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, Wav2Vec2FeatureExtractor

from motley.kernels.documents import Documents
from motley.models.encoders.audio import AudioBlueprint
from motley.models.encoders.layered import EncoderFamily, Layered, mark_built_in
from motley.models.encoders.packed import NormAfterLayer, NormBeforeLayer
from motley.models.source import Source
from motley.recipe import Encoder

WINDOW = 30.0  # seconds
FAMILY = EncoderFamily(
    anchor="feature_projection.projection.weight",
    unused="masked_spec_embed",
    by_outputs=r"\.([qkv]_proj|intermediate_dense)$",
    by_inputs=r"\.(out_proj|output_dense)$",
    names=((r"parametrizations\.weight\.original0", "weight_g"), (r"parametrizations\.weight\.original1", "weight_v")),
)
mark_built_in("wav2vec2", FAMILY)


class WaveTower(Layered):
    def __init__(self, model: PreTrainedModel, blueprint: "WaveBlueprint") -> None:
        self.norm_first = not model.config.do_stable_layer_norm
        super().__init__(model, blueprint.taps, NormAfterLayer if self.norm_first else NormBeforeLayer)
        self.normed = blueprint.normed

    def compute_in(self, dtype: torch.dtype) -> set[str]:
        """Seven convolutions on a raw wave round their gradients badly in bf16."""
        return {name for name, _ in self.named_parameters() if ".feature_extractor." in name}

    def forward(self, samples: Tensor, lengths: Sequence[int]) -> Tensor:
        """`samples` holds one window after the other."""
        model, windows = self.model, []
        dtype = model.feature_projection.projection.weight.dtype
        for window in samples.to(next(model.feature_extractor.parameters()).dtype).split(list(lengths)):
            hidden, _ = model.feature_projection(model.feature_extractor(window[None]).mT.to(dtype))
            windows.append((hidden + model.encoder.pos_conv_embed(hidden))[0])
        hidden = model.encoder.layer_norm(torch.cat(windows)) if self.norm_first else torch.cat(windows)
        hidden = self.tapped(hidden, Documents.of(list(map(len, windows)), hidden.device))
        return model.encoder.layer_norm(hidden) if self.normed else hidden


class WaveBlueprint(AudioBlueprint):
    version = 1

    def __init__(self, source: Source, config: PreTrainedConfig, settings: Encoder) -> None:
        super().__init__(FAMILY, source, config, settings, Wav2Vec2FeatureExtractor())
        if config.add_adapter or config.adapter_attn_dim:
            raise source.error("has adapter layers, which are not supported")
        self.final_norm = "encoder.layer_norm" if config.do_stable_layer_norm else None
        self.window = round((settings.window or WINDOW) * self.rate)
        self.reach, self.stride = 1, 1  # of a frame, in samples
        for kernel, stride in zip(config.conv_kernel, config.conv_stride, strict=True):
            self.reach, self.stride = self.reach + (kernel - 1) * self.stride, self.stride * stride

    def frames(self, samples: int) -> int:
        return max(samples - self.reach, 0) // self.stride + 1

    def prepare(self, clips: Sequence[np.ndarray]) -> dict[str, Any]:
        windows = [np.pad(own, (0, max(self.reach - len(own), 0))) for own in self.windows(clips)]
        samples = [self.extractor(own, sampling_rate=self.rate).input_values[0] for own in windows]
        return {"samples": np.concatenate(samples, dtype=np.float32), "lengths": list(map(len, windows))}

    def build(self) -> WaveTower:
        return WaveTower(self.model(), self)
