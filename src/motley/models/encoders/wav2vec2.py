"""wav2vec2. Its convolutions run on each window alone, since their norms would otherwise see padding."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, Wav2Vec2FeatureExtractor

from motley.kernels.documents import Documents
from motley.models.encoders.audio import AudioBlueprint
from motley.models.encoders.layered import EncoderFamily, LayeredEncoder, mark_built_in
from motley.models.encoders.packed import PostNormLayer, PreNormLayer
from motley.models.source import Source
from motley.recipe import Encoder

DEFAULT_WINDOW_SECONDS = 30.0
FAMILY = EncoderFamily(
    marker_weight="feature_projection.projection.weight",
    unused="masked_spec_embed",
    column_parallel=r"\.([qkv]_proj|intermediate_dense)$",
    row_parallel=r"\.(out_proj|output_dense)$",
    names=((r"parametrizations\.weight\.original0", "weight_g"), (r"parametrizations\.weight\.original1", "weight_v")),
)
mark_built_in("wav2vec2", FAMILY)


class Wav2Vec2Tower(LayeredEncoder):
    def __init__(self, model: PreTrainedModel, blueprint: "Wav2Vec2Blueprint") -> None:
        is_post_norm = not model.config.do_stable_layer_norm
        super().__init__(model, blueprint.feature_layers, PostNormLayer if is_post_norm else PreNormLayer)
        # The encoder's own norm stands before post-norm layers, and after pre-norm ones.
        self.uses_initial_norm = is_post_norm
        self.uses_final_norm = blueprint.uses_final_norm

    def compute_in(self, dtype: torch.dtype) -> set[str]:
        """The convolutions stay in fp32: on a raw waveform, seven of them round their gradients badly in bf16."""
        return {name for name, _ in self.named_parameters() if ".feature_extractor." in name}

    def forward(self, samples: Tensor, lengths: Sequence[int]) -> Tensor:
        """`samples` holds one window after the other, and `lengths` their numbers of samples."""
        convolution_dtype = next(self.model.feature_extractor.parameters()).dtype
        windows = [self._embed(window) for window in samples.to(convolution_dtype).split(list(lengths))]
        hidden = torch.cat(windows)
        norm = self.model.encoder.layer_norm
        if self.uses_initial_norm:
            hidden = norm(hidden)
        documents = Documents.of([len(window) for window in windows], hidden.device)
        hidden = self.run_layers(hidden, documents)
        return norm(hidden) if self.uses_final_norm else hidden

    def _embed(self, window: Tensor) -> Tensor:
        """From [samples] to [frames, width]."""
        model = self.model
        dtype = model.feature_projection.projection.weight.dtype
        frames = model.feature_extractor(window[None]).mT.to(dtype)
        hidden, _ = model.feature_projection(frames)
        return (hidden + model.encoder.pos_conv_embed(hidden))[0]


class Wav2Vec2Blueprint(AudioBlueprint):
    version = 1

    def __init__(self, source: Source, config: PreTrainedConfig, settings: Encoder) -> None:
        super().__init__(FAMILY, source, config, settings, Wav2Vec2FeatureExtractor())
        if config.add_adapter or config.adapter_attn_dim:
            raise source.error("has adapter layers, which are not supported")
        self.final_norm = "encoder.layer_norm" if config.do_stable_layer_norm else None
        self.window = round((settings.window or DEFAULT_WINDOW_SECONDS) * self.rate)
        self.receptive_field = 1  # of a frame, in samples
        self.stride = 1
        for kernel, stride in zip(config.conv_kernel, config.conv_stride, strict=True):
            self.receptive_field += (kernel - 1) * self.stride
            self.stride *= stride

    def frames(self, samples: int) -> int:
        return max(samples - self.receptive_field, 0) // self.stride + 1

    def prepare(self, clips: Sequence[np.ndarray]) -> dict[str, Any]:
        windows = [self._at_least_one_frame(window) for window in self.windows(clips)]
        normalised = [self.extractor(window, sampling_rate=self.rate).input_values[0] for window in windows]
        return {"samples": np.concatenate(normalised, dtype=np.float32), "lengths": [len(window) for window in windows]}

    def _at_least_one_frame(self, window: np.ndarray) -> np.ndarray:
        return np.pad(window, (0, max(self.receptive_field - len(window), 0)))

    def build(self) -> Wav2Vec2Tower:
        return Wav2Vec2Tower(self.model(), self)
