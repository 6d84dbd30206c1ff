"""Exported keys against what vLLM 0.36 takes.

vLLM renames a key by the first of its class's prefixes that fits, and then refuses any that none of its modules owns.
The prefixes and modules here were read from its `model_executor/models/`.
"""

import json
import re

import pytest

import motley
from tests import tiny
from tests.exports.sources import recipe_for, source_of, tensors_in
from tests.models.llm.fallback_models import MIXTRAL
from tests.runs import train

DECODER = r"(embed_tokens\.weight|norm\.weight|layers\.\d+\.(self_attn|mlp|block_sparse_moe|\w+_layernorm)\..+)"
LANGUAGE_MODEL = rf"language_model\.(model\.{DECODER}|lm_head\.weight)"
CLIP = r"(embeddings|pre_layrnorm|encoder\.layers\.\d+|post_layernorm|head)\..+"
NEWER_NAMES = {"lm_head.": "language_model.lm_head.", "model.language_model.": "language_model.model."}
QWEN = (
    {**NEWER_NAMES, "model.visual.": "visual."},
    (LANGUAGE_MODEL, r"visual\.(patch_embed|pos_embed|blocks|merger|deepstack_merger_list)\..+"),
)
IDEFICS = (
    {},
    (
        rf"model\.text_model\.{DECODER}",
        rf"model\.vision_model\.{CLIP}",
        r"model\.connector\.modality_projection\.proj\.weight",
        r"lm_head\.weight",
    ),
)
VLLM = {
    "LlavaForConditionalGeneration": (
        {
            **NEWER_NAMES,
            "model.vision_tower.": "vision_tower.",
            "model.multi_modal_projector.": "multi_modal_projector.",
        },
        (LANGUAGE_MODEL, rf"vision_tower\.vision_model\.{CLIP}", r"multi_modal_projector\.linear_[12]\.(weight|bias)"),
    ),
    "Qwen3VLForConditionalGeneration": QWEN,
    "Qwen3VLMoeForConditionalGeneration": QWEN,
    "Qwen2_5_VLForConditionalGeneration": ({**QWEN[0], "model.": "language_model.model."}, QWEN[1]),
    "Idefics3ForConditionalGeneration": IDEFICS,
    "SmolVLMForConditionalGeneration": IDEFICS,
    "NemotronH_Omni_Reasoning_V3": (
        {},
        (
            r"language_model\.(backbone|lm_head)\..+",
            r"mlp1\.[013]\.weight",
            r"vision_model\..+",
            r"vision_projector\.vision_final_layernorm\..+",
        ),
    ),
    "MixtralForCausalLM": ({}, (rf"model\.{DECODER}", r"lm_head\.weight")),
}


def assert_served(folder):
    config = json.loads((folder / "config.json").read_text())
    (architecture,) = config["architectures"]
    prefixes, modules = VLLM[architecture]
    keys = list(tensors_in(folder))
    assert len(keys) > 20
    for key in keys:
        prefix = next((prefix for prefix in prefixes if key.startswith(prefix)), "")
        name = prefixes.get(prefix, "") + key.removeprefix(prefix)
        assert any(re.fullmatch(module, name) for module in modules), key
    if "mixtral" in json.dumps(config):
        assert any(key.endswith("layers.0.block_sparse_moe.experts.3.w2.weight") for key in keys)
        assert not any(".layers.0.mlp." in key and "vision" not in key for key in keys)
    if architecture == "LlavaForConditionalGeneration":
        assert config["vision_config"]["model_type"] in ("clip_vision_model", "siglip_vision_model")
        assert isinstance(config["vision_feature_layer"], int)  # its projector takes one layer's width
        assert config["text_config"]["architectures"][0].endswith("ForCausalLM")


@pytest.mark.parametrize(
    "kind", ["idefics3", "smolvlm", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "nemotron_h_omni", "mixtral", "llava"]
)
def test_vllm_takes_the_keys_that_an_export_chooses_when_no_file_shows_them(kind, shelf, tmp_path):
    run = train(recipe_for(source_of(kind, shelf), shelf, tmp_path), "train.steps=0", "llm.init=random")
    assert_served(motley.export(run, tmp_path / "export").folder)


@pytest.mark.parametrize(("llm", "changes", "encoder"), [("qwen3_moe", {}, "clip"), ("mixtral", MIXTRAL, "siglip")])
def test_vllm_takes_a_llava_that_was_built_from_parts(llm, changes, encoder, shelf, tmp_path):
    run = train(tiny.recipe(shelf.llm(llm, **changes), shelf.encoder(encoder), shelf.data, tmp_path / "run", steps=1))
    assert_served(motley.export(run, tmp_path / "export", dtype="bf16").folder)


def test_vllm_takes_the_model_of_the_recipe_that_init_writes(shelf, tmp_path):
    models = [f"llm.model={shelf.llm(tie_word_embeddings=True)}", f"encoders.image.model={shelf.encoder('siglip')}"]
    run = train(
        motley.init(tmp_path),
        *models,
        f"data.train={shelf.data}",
        "data.workers=0",
        "train.steps=0",
        "train.device=cpu",
    )
    assert_served(motley.export(run, tmp_path / "export").folder)
