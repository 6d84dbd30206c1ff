"""Nemotron's omni model, for images: RADIO at each image's size, pixel shuffle, a squared-ReLU MLP, and Nemotron-H.

Its weights for audio and video are not loaded, and an export carries them over.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from PIL.Image import Image
from torch import Tensor, nn
from transformers import PreTrainedModel

from motley.kernels.mlp.activations import squared_relu
from motley.models.blocks import RmsNorm
from motley.models.connectors.connector import Connector, pixel_shuffle
from motley.models.encoders import radio
from motley.models.encoders.native import NativeBlueprint
from motley.models.encoders.protocol import EncoderBlueprint
from motley.models.linear import Linear
from motley.models.source import Source, edited
from motley.models.vlms.family import VlmFamily
from motley.models.vlms.published import PublishedConnector, as_tensor, read_processor, refuse_settings, resized
from motley.recipe import Encoder
from motley.schedule.media_layout import IMAGE, MediaLayout, MediaSize, MediaTokens, Patches, Piece

EPS = 1e-5  # of the connector's RMS norm
PUBLISHED_NAMES = (
    (r"^mlp1\.0\.", "layer_norm."),
    (r"^mlp1\.1\.", "linear_1."),
    (r"^mlp1\.3\.", "linear_2."),
    (r"^(multi_modal|vision)_projector\.", ""),
)


def _leave_normalising_to_the_processor(model: PreTrainedModel) -> None:
    model.make_preprocessor_external()


RADIO = replace(
    radio.FAMILY,
    normaliser=None,
    adjust=_leave_normalising_to_the_processor,
    optional=rf"{radio.FAMILY.optional}|summary_idxs",
)


class OmniEncoder(NativeBlueprint):
    version = 1

    def __init__(self, source: Source, settings: Encoder, whole: Source | None) -> None:
        assert whole is not None
        refuse_settings(source, settings, "feature_layer", "fps", "max_frames")
        super().__init__(RADIO, source, edited(source.config.vision_config, settings.config, source.key), settings)
        self.processor = read_processor(whole)
        self.media_tokens = {IMAGE: MediaTokens(self.processor.image_token)}
        self.merge = round(1 / source.config.downsample_ratio)
        images = self.processor.image_processor
        if settings.max_tokens:
            images.max_num_patches = settings.max_tokens * self.merge**2
            images.min_num_patches = min(images.min_num_patches, images.max_num_patches)
        if settings.min_tokens:
            images.min_num_patches = settings.min_tokens * self.merge**2

    def code_version(self) -> str:
        return f"nemotron_h_omni/{self.version}"

    def kinds(self) -> tuple[str, ...]:
        return (IMAGE,)

    def patches(self, width: int, height: int) -> Patches:
        from transformers.models.nemotron_h_omni import image_processing_nemotron_h_omni as sizing

        images = self.processor.image_processor
        least = images.min_num_patches
        most = sizing.get_num_patches_budget(1, self.merge, least, images.max_num_patches, images.max_model_len)
        try:
            rows, columns = sizing.get_patch_grid_size(height, width, images.patch_size, self.merge, least, most)
        except ZeroDivisionError:
            rows = columns = 0
        if not rows or not columns:
            raise ValueError("it is too long and thin")
        return rows, columns

    def layout(self, size: MediaSize) -> MediaLayout:
        patches = self.patches(size.width, size.height)
        return MediaLayout((self.processor.image_start_token, Piece(patches), self.processor.image_end_token))

    def _resized(self, image: Image) -> np.ndarray:
        """In floats, as the processor resizes."""
        height, width = (patches * self.config.patch_size for patches in self.patches(*image.size))
        return resized(self.processor.image_processor, as_tensor(image).float(), height, width).permute(1, 2, 0).numpy()


class OmniConnector(Connector):
    def __init__(self, width: int, inner: int, outputs: int, factor: int, final_norm_eps: float | None) -> None:
        super().__init__()
        self.width = width
        self.factor = factor
        self.vision_final_layernorm = nn.LayerNorm(width, final_norm_eps, device="meta") if final_norm_eps else None
        self.layer_norm = RmsNorm(width * factor**2, EPS)
        self.linear_1 = Linear.sized(width * factor**2, inner, bias=False)
        self.linear_2 = Linear.sized(inner, outputs, bias=False)

    def merge(self, features: Tensor, grids: Sequence[Patches]) -> Tensor:
        return pixel_shuffle(features, grids, self.factor)

    def forward(self, merged: Tensor) -> Tensor:
        if self.vision_final_layernorm is not None:
            merged = self.vision_final_layernorm(merged.unflatten(1, (-1, self.width))).flatten(1)
        return self.linear_2(squared_relu(self.linear_1(self.layer_norm(merged))))


class NemotronOmni(VlmFamily):
    def encoder(self, source: Source, settings: Encoder, whole: Source | None) -> OmniEncoder:
        return OmniEncoder(source, settings, whole)

    def connector(self, source: Source, encoder: EncoderBlueprint) -> PublishedConnector:
        assert isinstance(encoder, OmniEncoder)
        config = source.config
        outputs = config.text_config.hidden_size
        has_final_norm = config.text_config.num_nextn_predict_layers > 0
        eps = config.vision_config.layer_norm_eps if has_final_norm else None
        make = partial(OmniConnector, encoder.width, config.projector_hidden_size, outputs, encoder.merge, eps)
        markers = ["mlp1.1.weight", "multi_modal_projector.linear_1.weight"]
        return PublishedConnector(make, outputs, encoder.merge, source, markers, PUBLISHED_NAMES)
