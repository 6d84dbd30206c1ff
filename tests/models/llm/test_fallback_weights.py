"""A rank reads its own part of a fallback model's weights, and gets what `from_pretrained` gives."""

import math

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from motley.errors import MotleyError
from motley.models.blueprint import extent
from motley.models.llm.fallback_blueprint import FallbackBlueprint
from motley.models.source import Source, StoredTensor, edited
from tests import tiny
from tests.models.llm.fallback_models import MIXTRAL

TWELVE_EXPERTS = MIXTRAL | {"num_local_experts": 12}  # so that their keys' order as text is not that of their numbers


def blueprint_of(folder, **changes):
    source = Source.find("llm", str(folder), None)
    return FallbackBlueprint(source, edited(source.config, changes, "llm"), pretrained=True)


@pytest.mark.parametrize(("kind", "changes"), [("mixtral", TWELVE_EXPERTS), ("gpt2", {}), ("gemma2", {})])
def test_the_last_quarter_of_each_weight_is_all_that_is_read(kind, changes, shelf, monkeypatch):
    folder = shelf.llm(kind, **changes)
    blueprint, elements_read = blueprint_of(folder), []

    def counted(tensor, box, read=StoredTensor.read):
        elements_read.append(math.prod(extent(box)))
        return read(tensor, box)

    monkeypatch.setattr(StoredTensor, "read", counted)
    for name, weight in AutoModelForCausalLM.from_pretrained(folder).state_dict().items():
        box = (slice(3 * len(weight) // 4, len(weight)), *(slice(0, size) for size in weight.shape[1:]))
        elements_read.clear()
        assert torch.equal(blueprint.pretrained(name, weight.shape)(box), weight[box]), name
        assert sum(elements_read) == weight[box].numel(), name


def test_a_missing_expert_is_no_smaller_model(tmp_path):
    tiny.llm(tmp_path, "mixtral", **MIXTRAL)
    weights = load_file(tmp_path / "model.safetensors")
    kept = {key: weight for key, weight in weights.items() if "layers.0.block_sparse_moe.experts.1." not in key}
    save_file(kept, tmp_path / "model.safetensors")
    shape = (4, 64, 32)
    fill = blueprint_of(tmp_path).pretrained("model.layers.0.mlp.experts.down_proj", shape)
    with pytest.raises(MotleyError, match=r"down_proj of shape \[3, 64, 32\], not \[4, 64, 32\]"):
        fill((slice(0, 1), slice(0, 64), slice(0, 32)))


def test_a_config_that_does_not_fit_is_refused_before_any_weight_is_read(shelf):
    with pytest.raises(MotleyError, match=r"llm.config: does not fit .*up_proj.weight of shape \[70, 64\]"):
        blueprint_of(shelf.llm("gemma2"), intermediate_size=80).pretrained(
            "model.layers.0.mlp.up_proj.weight", (80, 64)
        )
