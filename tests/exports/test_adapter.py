"""`--adapter`. The oracle is PEFT on the source, against the loss that the run itself has."""

import json
import warnings
from itertools import product

import pytest
import torch
import transformers
from peft import PeftModel

import motley
from motley import MotleyError
from tests import tiny
from tests.exports.sources import BRISK, recipe_for, source_of, tensors_in
from tests.oracle import error
from tests.runs import train
from tests.vlm_oracle import StockVlm

LORA = (*BRISK, "llm.train=lora", "llm.lora={rank: 4, alpha: 6}")


def adapted(model, folder):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # that is how PEFT reports a missing key
        return PeftModel.from_pretrained(model, folder).eval()


def config_of(exported):
    return json.loads((exported.folder / "adapter_config.json").read_text())


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "mamba2", "nemotron_h", "gpt2", "mixtral"])
def test_peft_gives_the_logits_of_the_merged_export(kind, shelf, tmp_path):
    source = source_of(kind, shelf)
    run = train(recipe_for(source, shelf, tmp_path), *LORA)
    exported = motley.export(run, tmp_path / "adapter", adapter=True)
    assert exported.adapter_for == config_of(exported)["base_model_name_or_path"] == str(source)
    ids = torch.arange(5, 45)[None]
    base = transformers.AutoModelForCausalLM.from_pretrained(source)
    before = base(ids).logits
    merged = transformers.AutoModelForCausalLM.from_pretrained(motley.export(run, tmp_path / "merged").folder)
    assert error(adapted(base, exported.folder)(ids).logits, merged(ids).logits) <= 1e-5
    assert error(before, merged(ids).logits) > 1e-2
    if kind == "nemotron_h":
        assert config_of(exported)["rank_pattern"]["model.layers.0.mixer.in_proj"] == 5 * 4
        assert "model.layers.0.mixer.out_proj" in config_of(exported)["modules_to_save"]


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("qwen3_moe", "experts"),
        ("nemotron_h", "[mlp, experts]"),
        ("qwen3_vl_moe", "[attention, experts]"),
        ("qwen3_5_moe_text", "[attention, mlp, experts]"),
    ],
)
def test_adapters_on_routed_experts_give_the_same_logits_through_peft_and_merged(kind, targets, shelf, tmp_path):
    source = source_of(kind, shelf)
    recipe = recipe_for(source, shelf, tmp_path)
    run = train(recipe, *LORA, f"llm.lora.targets={targets}")
    loader = transformers.AutoModelForImageTextToText if "vl" in kind else transformers.AutoModelForCausalLM
    base = loader.from_pretrained(source)
    merged = loader.from_pretrained(motley.export(run, tmp_path / "merged").folder)  # which checks it against the run
    for name, weight in base.named_parameters():
        if ".experts." in name:
            assert error(weight, merged.get_parameter(name)) > 1e-3, name
    exported = motley.export(run, tmp_path / "adapter", adapter=True)
    ids = torch.arange(5, 45)[None]
    assert error(adapted(base, exported.folder)(ids).logits, merged(ids).logits) <= 1e-5
    if kind == "qwen3_moe":  # this one is checked against a run that merges and rounds its own weights
        motley.export(run, tmp_path / "rounded", dtype="bf16")


@pytest.mark.parametrize(
    ("kind", "tower"),
    [
        *product(["idefics3", "qwen3_vl_moe", "qwen2_5_vl", "nemotron_h_omni", "aya_vision", "qwen3_5"], ["lora"]),
        *product(["smolvlm", "qwen3_vl", "nemotron_h_omni", "llava", "gemma3", "internvl"], ["full"]),
    ],
)
def test_peft_gives_a_vlms_loss_with_its_trained_tower_and_connector(kind, tower, shelf, tmp_path):
    source = source_of(kind, shelf)
    data = tiny.ragged(tmp_path / "held-out", [2, 0])
    seeing = f"encoders.image={{train: {tower}}}"
    run = train(recipe_for(source, shelf, tmp_path), *LORA, seeing, f"data.eval={data}")
    exported = motley.export(run, tmp_path / "adapter", adapter=True)
    assert config_of(exported)["modules_to_save"]
    stock = StockVlm(source, data)
    stock.processor = transformers.AutoProcessor.from_pretrained(exported.folder)
    adapted(stock.model, exported.folder)  # in place
    assert stock.loss(stock.rows).item() == pytest.approx(run.metrics[-1]["eval_loss"], rel=1e-5)


def test_with_a_frozen_connector_it_holds_only_lora_in_the_dtype_asked_for(shelf, tmp_path):
    frozen = "encoders.image.projector.train=frozen"
    run = train(recipe_for(source_of("qwen3_vl", shelf), shelf, tmp_path), *LORA, frozen, "llm.lora.targets=mlp")
    exported = motley.export(run, tmp_path / "adapter", adapter=True, dtype="bf16")
    config = config_of(exported)
    assert (config["r"], config["lora_alpha"], config["modules_to_save"], config["rank_pattern"]) == (4, 6, None, {})
    paths = {f"model.language_model.layers.{n}.mlp.{name}_proj" for n in range(4) for name in ("gate", "up", "down")}
    assert set(config["target_modules"]) == paths
    tensors = tensors_in(exported)
    assert set(tensors) == {f"base_model.model.{path}.lora_{half}.weight" for path in paths for half in "AB"}
    assert {tensor.dtype for tensor in tensors.values()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("kind", "overrides", "message"),
    [
        ("llama", ["llm.train=full"], "llm.train is full"),
        ("llama", ["llm.init=random"], "llm.init is random"),
        ("llama", ["llm.config.num_hidden_layers=1"], r"edit of the base's config \(llm.config\)"),
        ("llava", ["encoders.image.feature_layer=2"], "encoders.image.feature_layer"),
        ("llava", ["encoders.image.image_size=24"], "would have no base"),
        ("smolvlm", ["llm.train=frozen"], "no module of this run has `train: lora`"),
        ("nemotron_h", ["llm.router_bias_rate=0.1"], "cannot hold llm.layers.1.moe.router.selection_bias"),
    ],
)
def test_what_an_adapter_cannot_hold_is_refused_by_name(kind, overrides, message, shelf, tmp_path):
    run = train(recipe_for(source_of(kind, shelf), shelf, tmp_path), "train.steps=1", "llm.train=lora", *overrides)
    with pytest.raises(MotleyError, match=f"--adapter: .*{message}"):
        motley.export(run, tmp_path / "adapter", adapter=True)
    assert not (tmp_path / "adapter").exists()


def test_a_run_on_merged_weights_or_on_parts_has_no_base(recipe, shelf, tmp_path):
    with pytest.raises(MotleyError, match="would have no base"):
        motley.export(train(recipe, "train.steps=0", "llm.train=lora"), tmp_path / "adapter", adapter=True)
    text = recipe_for(source_of("llama", shelf), shelf, tmp_path / "first")
    first = train(text, *BRISK)
    second = train(text, *LORA, f"start_from={first.output}", f"output={tmp_path / 'second'}")
    with pytest.raises(MotleyError, match=r"cannot hold llm\..*start_from"):
        motley.export(second, tmp_path / "adapter", adapter=True)
