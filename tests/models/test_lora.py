"""`lora.targets` chooses layers."""

import re

import pytest

import motley
from motley import MotleyError
from motley import recipe as recipes
from motley.engine.logging.reporter import Silent
from motley.models.assembly import assemble
from tests import tiny


def adapted_layers(values, module, targets):
    """The paths of the linear layers with adapters, within their layers."""
    key = "llm" if module == "llm" else f"encoders.{module}"
    chosen = [] if targets is None else [f"{key}.lora.targets={targets}"]
    spec = assemble(recipes.load(values, [f"{key}.train=lora", *chosen])).parts()[
        "llm" if module == "llm" else f"{module}.encoder"
    ]
    names = (name for name in spec.adapter_names if name.endswith(".lora_a"))
    return {re.sub(r".*?\.\d+\.", "", name, count=1).removesuffix(".lora_a") for name in names}


@pytest.mark.parametrize(
    ("module", "kind", "mlp"),
    [
        ("llm", "llama", {"mlp.gate", "mlp.up", "mlp.down"}),
        ("llm", "nemotron_h", {"mlp.up", "mlp.down", "moe.shared.up", "moe.shared.down"}),
        ("llm", "gpt2", {"mlp.c_fc", "mlp.c_proj"}),
        ("llm", "opt", {"fc1", "fc2"}),
        ("image", "siglip", {"mlp.fc1", "mlp.fc2"}),
        ("image", "vit", {"intermediate.dense", "output.dense"}),
        ("image", "qwen2_5_vl", {"gate", "up", "down"}),
        ("audio", "whisper", {"fc1", "fc2"}),
        ("audio", "wav2vec2", {"feed_forward.intermediate_dense", "feed_forward.output_dense"}),
    ],
)
def test_the_two_targets_share_all_linear_layers_out(module, kind, mlp, shelf, tmp_path):
    values = tiny.recipe(shelf.llm(kind if module == "llm" else "llama"), None, shelf.text, tmp_path)
    if kind == "qwen2_5_vl":
        values["llm"]["model"] = shelf.vlm(kind)
    elif module != "llm":
        values["encoders"] = {module: {"model": shelf.encoder(kind)}}
    every_layer = adapted_layers(values, module, None)
    assert adapted_layers(values, module, "mlp") == mlp
    assert adapted_layers(values, module, "[attention]") == every_layer - mlp != set()
    assert adapted_layers(values, module, "[attention, mlp]") == every_layer


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ("[]", "chooses no layer"),
        ("[q_proj]", "must be attention, mlp or experts"),
        ("mlp", "finds no such linear layer"),
    ],
)
def test_targets_that_choose_nothing_are_refused(targets, message, shelf, tmp_path):
    values = tiny.recipe(shelf.llm("qwen3_moe"), None, shelf.text, tmp_path)
    with pytest.raises(MotleyError, match=f"llm.lora.targets.*{message}"):
        motley.train(values, ["llm.train=lora", f"llm.lora.targets={targets}"], reporter=Silent())


@pytest.mark.parametrize("layout", ["{pp: 2, stages: [1, 5]}", "{dp: 2}"])
def test_layers_and_stages_without_adapters_train_as_in_one_process(layout, shelf, tmp_path):
    values = tiny.recipe(shelf.llm("nemotron_h"), None, shelf.text, tmp_path)
    overrides = ["llm.train=lora", "llm.lora.targets=mlp", f"llm.layout={layout}"]
    assert motley.verify(values, overrides, nproc=2, tolerance=1e-5, reporter=Silent()).ok
