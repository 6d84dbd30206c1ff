"""transformers' own language model, with Motley's encoders and projectors in front of it."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    PreTrainedModel,
)

from motley.exports.hf_classes.config import MotleyConfig
from motley.exports.hf_classes.folder import (
    loaded,
    local_folder,
    read_descriptions,
    refuse_upload,
    save_network,
    towers_in,
    write_descriptions,
)
from motley.models.llm.fallback import with_prompt_embeddings
from motley.models.tower import Tower, TowerModel
from motley.recipe.schema import LLM

Media = dict[str, dict[str, Any]]  # by encoder: `inputs`, and each item's `grids` and `rows`


class MotleyForConditionalGeneration(PreTrainedModel):
    config_class = MotleyConfig
    _supports_sdpa = True

    blueprints: dict[str, Tower]
    descriptions: dict[Path, bytes]

    def __init__(self, config: MotleyConfig, language_model: Any, towers: dict[str, nn.Module]) -> None:
        super().__init__(config)
        self.language_model = language_model
        self.towers = nn.ModuleDict(towers)
        self.generation_config = language_model.generation_config

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], *, config: Any = None, **options: Any) -> Any:
        """Options such as `dtype` and `device_map` go to the language model, and the encoders follow its embeddings."""
        folder = local_folder(name, options)
        config = config or MotleyConfig.from_pretrained(folder)
        wants_report = options.pop("output_loading_info", False)
        # These come from the Auto classes, and are about the outer folder.
        options = {key: value for key, value in options.items() if not key.startswith("_") and key != "adapter_kwargs"}
        if "llm_config" in options:
            options["config"] = options.pop("llm_config")
        llm, report = AutoModelForCausalLM.from_pretrained(folder / LLM, output_loading_info=True, **options)
        embedding = llm.get_input_embeddings().weight
        towers: dict[str, nn.Module] = {}
        blueprints = towers_in(folder, config)
        for tower_name, tower in blueprints.items():
            encoder = loaded(tower.encoder, tower.encoder.source, embedding.dtype)
            projector = loaded(tower.projector, tower.projector.source, embedding.dtype)
            towers[tower_name] = TowerModel(encoder, projector).to(embedding.device)
        model = cls(config, llm, towers).eval()
        model.blueprints = blueprints
        model.descriptions = read_descriptions(folder, config)
        return (model, report) if wants_report else model

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        **options: Any,
    ) -> None:
        """Writes the folders that `motley export` does. Options such as `max_shard_size` go to the language model."""
        refuse_upload(options)
        folder = Path(save_directory)
        weights = self.state_dict() if state_dict is None else state_dict
        llm_weights = _under("language_model.", weights)
        self.language_model.save_pretrained(folder / LLM, is_main_process, llm_weights, **options)
        if not is_main_process:
            return
        for name, tower in self.blueprints.items():
            save_network(folder / name / "encoder", tower.encoder, _under(f"towers.{name}.encoder.", weights))
            save_network(folder / name / "projector", tower.projector, _under(f"towers.{name}.projector.", weights))
        write_descriptions(folder, self.descriptions)
        self.config.save_pretrained(folder)

    @classmethod
    def can_generate(cls) -> bool:
        return True

    def get_input_embeddings(self) -> nn.Module:
        return self.language_model.get_input_embeddings()

    def forward(
        self, input_ids: Tensor, media: Media | None = None, labels: Tensor | None = None, **others: Any
    ) -> Any:
        """As the language model's. `media` comes from the processor, and its places are never supervised."""
        if labels is not None:
            others["labels"] = labels.masked_fill(self._is_placeholder(input_ids), -100)
        with with_prompt_embeddings(self.language_model, self._embedded(input_ids, media)):
            return self.language_model(input_ids=input_ids.masked_fill(self._is_placeholder(input_ids), 0), **others)

    @torch.no_grad()
    def generate(self, input_ids: Tensor, media: Media | None = None, **others: Any) -> Any:
        length = input_ids.shape[1]
        features = with_prompt_embeddings(self.language_model, self._embedded(input_ids, media)) if media else None
        with features or nullcontext():
            result = self.language_model.generate(input_ids.masked_fill(self._is_placeholder(input_ids), 0), **others)
        sequences = result if isinstance(result, Tensor) else result.sequences
        sequences[:, :length] = input_ids.repeat_interleave(len(sequences) // len(input_ids), dim=0)
        return result

    def _is_placeholder(self, input_ids: Tensor) -> Tensor:
        """The placeholders need no rows in the vocabulary, so they must not be looked up there."""
        return torch.isin(input_ids, input_ids.new_tensor(list(self.config.placeholder_ids.values())))

    def _embedded(self, input_ids: Tensor, media: Media | None) -> Tensor:
        embedded = self.get_input_embeddings()(input_ids.masked_fill(self._is_placeholder(input_ids), 0))
        for kind, token in self.config.placeholder_ids.items():
            names = [encoder["name"] for encoder in self.config.encoders if encoder["modality"] == kind]
            by_encoder = [self._rows(name, media[name], embedded.device) for name in names if media and name in media]
            rows = [run for item in zip(*by_encoder, strict=True) for run in item]  # each item's, encoder by encoder
            is_placeholder = input_ids == token
            wanted, given = int(is_placeholder.sum()), sum(map(len, rows))
            if wanted != given:
                raise ValueError(f"the text has room for {wanted} {kind} tokens, but there are {given}")
            if rows:
                embedded = embedded.masked_scatter(is_placeholder[..., None], torch.cat(rows))
        return embedded

    def _rows(self, name: str, items: dict[str, Any], device: torch.device) -> tuple[Tensor, ...]:
        """Each item's rows from one encoder."""
        return self.towers[name](items["inputs"], items["grids"], device).split(items["rows"])


def _under(prefix: str, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}


for auto in (AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForMultimodalLM):
    auto.register(MotleyConfig, MotleyForConditionalGeneration, exist_ok=True)
