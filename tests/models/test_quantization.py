"""`llm.quantize: nf4` trains the model whose matrices bitsandbytes has rounded, under any layout."""

import shutil
from pathlib import Path

import bitsandbytes.functional as bnb
import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file, save_file

import motley
from motley import MotleyError
from motley.engine.logging.reporter import Silent
from motley.models.blueprint import normal
from tests import tiny
from tests.oracle import error, first_step, trainer_of

LORA = ["llm.train=lora"]
NF4 = [*LORA, "llm.quantize=nf4"]
WITH_EXPERTS = ["llm.lora.targets=[attention, experts]"]
SIZES = {  # rows of whole blocks, also on each of two tensor ranks
    "qwen2": {"intermediate_size": 128, "head_dim": 16, "num_hidden_layers": 2},
    "qwen3_moe": {"moe_intermediate_size": 64, "head_dim": 16, "num_hidden_layers": 2},
    "qwen3_5_text": {"intermediate_size": 128, "linear_value_head_dim": 8},
    "gemma2": {"intermediate_size": 128, "num_hidden_layers": 2},
}
KEPT_EXACT = ("embed_tokens", "lm_head", "mlp.gate.weight", "in_proj_a", "in_proj_b")


def recipe_for(shelf, kind, folder, **train):
    return tiny.recipe(shelf.llm(kind, **SIZES[kind]), None, shelf.text, folder / "run", **train)


def rounded_copy(model, folder):
    shutil.copytree(model, folder)
    tensors = load_file(folder / "model.safetensors")
    for key, tensor in tensors.items():
        if tensor.dim() == 2 and not any(part in key for part in KEPT_EXACT):
            tensors[key] = bnb.dequantize_4bit(*bnb.quantize_4bit(tensor.bfloat16(), quant_type="nf4")).float()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("kind", SIZES)
def test_loss_and_gradients_are_those_of_the_model_that_bitsandbytes_rounds(kind, shelf, tmp_path, monkeypatch):
    monkeypatch.setattr("motley.models.part_spec.fresh_adapter", lambda _, shape, seed: normal(shape, 0.05, seed))
    recipe = recipe_for(shelf, kind, tmp_path)
    targets = WITH_EXPERTS if kind == "qwen3_moe" else []
    with trainer_of(
        recipe, *LORA, *targets, f"llm.model={rounded_copy(recipe['llm']['model'], tmp_path / 'a')}"
    ) as one:
        expected_metrics, expected = first_step(one)
    with trainer_of(recipe, *NF4, *targets) as trainer:
        metrics, gradients = first_step(trainer)
        matrices = [weight for weight in trainer.rank.parts["llm"].network.parameters() if weight.dim() == 2]
    assert sum(weight.dtype == torch.uint8 for weight in matrices) >= 14
    assert metrics["loss"] == pytest.approx(expected_metrics["loss"], rel=1e-6)
    assert max(error(gradients[name], wanted) for name, wanted in expected.items()) <= 1e-5


@pytest.mark.parametrize(
    ("kind", "layout", "ranks", "more"),
    [
        ("qwen2", "{tp: 2, dp: 2}", 4, ["llm.offload=true"]),
        ("qwen2", "{dp: 3}", 3, ["llm.lora.targets=attention"]),
        ("qwen3_moe", "{pp: 2, ep: 2}", 4, [*WITH_EXPERTS, "llm.offload=true"]),
    ],
)
def test_a_layout_gives_the_result_of_one_process(kind, layout, ranks, more, shelf, tmp_path):
    overrides = [*NF4, f"llm.layout={layout}", *more]
    assert motley.verify(
        recipe_for(shelf, kind, tmp_path), overrides, nproc=ranks, tolerance=1e-5, reporter=Silent()
    ).ok


@pytest.mark.parametrize(
    ("kind", "sizes", "overrides", "message"),
    [
        ("qwen2", {}, [], r"multiples of 64 values, but those of llm.layers.0.mlp.down.weight have 70"),
        ("qwen2", SIZES["qwen2"], ["llm.layout.tp=4"], "llm.layout.tp: 4 does not divide the 2 blocks .* use 1 or 2"),
        ("qwen2", SIZES["qwen2"], ["llm.train=full"], "llm.quantize: is for frozen weights"),
        ("qwen2", SIZES["qwen2"], ["train.precision=fp8"], "llm.quantize: cannot be set together"),
        ("gpt2", {}, [], "llm.quantize: .* lies transposed"),
        ("mixtral", {}, [], "llm.quantize: cannot reach the experts of mixtral"),
    ],
)
def test_what_cannot_be_quantized_alike_is_refused(kind, sizes, overrides, message, shelf, tmp_path):
    recipe = tiny.recipe(shelf.llm(kind, **sizes), None, shelf.text, tmp_path / "run")
    with pytest.raises(MotleyError, match=message):
        motley.train(recipe, [*NF4, *overrides], nproc=4 if "tp=4" in str(overrides) else 1, reporter=Silent())


@pytest.mark.parametrize("init", ["pretrained", "random"])
def test_a_resumed_run_goes_on_as_if_it_had_not_stopped(init, shelf, tmp_path):
    recipe = recipe_for(shelf, "qwen2", tmp_path, steps=3, save_every=1)
    overrides = [*NF4, f"llm.init={init}"]
    whole = motley.train(recipe, overrides, reporter=Silent()).metrics
    for step in (2, 3):
        shutil.rmtree(tmp_path / "run" / "checkpoints" / f"step-{step:08}")
    with pytest.raises(MotleyError, match=r"llm\.quantize: nf4 → none"):
        motley.train(recipe, [*overrides, "llm.quantize=none"], reporter=Silent())
    resumed = motley.train(recipe, overrides, reporter=Silent()).metrics
    assert [step["loss"] for step in resumed] == [step["loss"] for step in whole]


@pytest.fixture(scope="module")
def run(shelf, tmp_path_factory):
    recipe = recipe_for(shelf, "qwen2", tmp_path_factory.mktemp("nf4"), lr=1e-2)
    return motley.train(recipe, NF4, reporter=Silent())


def test_an_export_merges_into_the_4_bit_values_unless_it_is_told_otherwise(run, shelf, tmp_path):
    source = Path(shelf.llm("qwen2", **SIZES["qwen2"]))
    adapter = motley.export(run, tmp_path / "adapter", adapter=True)
    bases = {"nf4": rounded_copy(source, tmp_path / "rounded"), "none": source}
    for quantize, base in bases.items():
        overrides = ["llm.quantize=none"] if quantize == "none" else []
        exported = load_file(motley.export(run, tmp_path / quantize, overrides=overrides).folder / "model.safetensors")
        with_adapter = PeftModel.from_pretrained(
            transformers.AutoModelForCausalLM.from_pretrained(base), adapter.folder
        )
        for key, expected in with_adapter.merge_and_unload().state_dict().items():
            assert error(exported[key], expected) <= 1e-6, key


def test_it_generates_what_its_export_does(run, tmp_path):
    assert motley.export(run, tmp_path / "narrow", dtype="bf16").rounding > 0
    folder = motley.export(run, tmp_path / "model").folder
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        tiny.chat("what")["messages"], add_generation_prompt=True, return_tensors="pt"
    )
    ids = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(**prompt, max_new_tokens=8)
    expected = tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    assert motley.generate(run, "what", max_new_tokens=8) == expected.strip()
