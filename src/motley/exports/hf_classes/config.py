"""The `config.json` at the top of an export in Motley's own class."""

from importlib import import_module
from typing import Any

from transformers.configuration_utils import PreTrainedConfig
from transformers.models.auto.configuration_auto import AutoConfig


class MotleyConfig(PreTrainedConfig):
    model_type = "motley"

    def __init__(
        self, encoders: list[dict[str, Any]] | None = None, placeholder_ids: dict[str, int] | None = None, **others: Any
    ) -> None:
        """`encoders` holds each one's name and its settings in the recipe, in the order of their tokens."""
        super().__init__(**others)
        self.encoders = encoders or []
        self.placeholder_ids = placeholder_ids or {}
        if self.encoders:
            for module in ("model", "processor"):
                import_module(f"motley.exports.hf_classes.{module}")  # they register themselves


AutoConfig.register(MotleyConfig.model_type, MotleyConfig, exist_ok=True)
