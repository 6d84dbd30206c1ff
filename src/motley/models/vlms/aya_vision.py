"""AyaVision: LLaVA with a projector that merges neighbouring features, normalises them, and is gated."""

import transformers
from transformers import PreTrainedConfig

from motley.models.connectors.projector import ProjectorBlueprint
from motley.models.source import Source
from motley.models.tower import Tower
from motley.models.vlms.llava import Llava, common_config, feature_width


class AyaVision(Llava):
    def projector(self, source: Source) -> ProjectorBlueprint:
        config = source.config
        llm_width = config.text_config.hidden_size
        return ProjectorBlueprint(
            inputs=feature_width(config),
            inner=getattr(config, "alignment_intermediate_size", llm_width) // 2,
            outputs=llm_width,
            merge=config.downsample_factor,
            gated=True,
            eps=config.adapter_layer_norm_eps,
            source=source,
        )

    def fits(self, projector: ProjectorBlueprint) -> bool:
        return projector.gated

    def config(self, text: PreTrainedConfig, tower: Tower, image_id: int) -> PreTrainedConfig:
        text.logit_scale = 1.0  # newer versions of the class read it from any text config
        return transformers.AyaVisionConfig(
            downsample_factor=tower.projector.merge,
            adapter_layer_norm_eps=tower.projector.eps,
            alignment_intermediate_size=2 * tower.projector.inner,
            architectures=["AyaVisionForConditionalGeneration"],
            **common_config(text, tower, image_id),
        )
