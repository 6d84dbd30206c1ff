"""A model that is one source goes back to that source's class, keys and dtypes."""

import json
import re
import shutil
from itertools import product
from pathlib import Path

import PIL.Image
import pytest
import torch
import transformers

import motley
from motley import MotleyError
from motley.engine.checkpoint.stored import StoredPart
from motley.exports import weights as export_weights
from tests import tiny, tiny_vlms
from tests.exports.sources import (
    BRISK,
    KINDS,
    VLMS,
    assert_same_bits,
    in_bf16,
    recipe_for,
    rewritten,
    source_of,
    tensors_in,
)
from tests.runs import train
from tests.vlm_oracle import StockVlm

UNLOADED = {"mtp.layers.0.proj.weight": torch.arange(6.0).view(2, 3).half(), "mtp.count": torch.tensor(3)}


def json_in(folder, name):
    return json.loads((folder / name).read_text())


def without_errors(loader, folder):
    model, report = loader.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


IN_FULL = ("nemotron_h", "mixtral", "qwen3_vl_moe", "qwen3_5_moe", "llava", "gemma3")  # read from the checkpoint


@pytest.mark.parametrize(("kind", "training"), [*product(KINDS, ["lora"]), *product(IN_FULL, ["full"])])
def test_without_a_step_every_tensor_is_the_sources(kind, training, shelf, tmp_path, capsys):
    source = in_bf16(source_of(kind, shelf), tmp_path / "source", **UNLOADED)
    tower = [f"encoders.image.train={training}"] if kind in VLMS else []
    run = motley.train(recipe_for(source, shelf, tmp_path), ["train.steps=0", f"llm.train={training}", *tower])
    assert "stock transformers class" not in capsys.readouterr().err
    exported = motley.export(run, tmp_path / "export")
    assert_same_bits(tensors_in(exported), tensors_in(source))
    assert (exported.dtype, exported.rounding) == ("bf16", 0)
    config, expected = (json_in(folder, "config.json") for folder in (exported.folder, source))
    assert list(exported.classes) == config["architectures"] == expected["architectures"]
    assert config.keys() == expected.keys() and config["dtype"] == "bfloat16"


@pytest.mark.parametrize("kind", tiny_vlms.MAKERS)
def test_a_trained_vlm_has_its_runs_loss_in_transformers(kind, shelf, tmp_path):
    source = source_of(kind, shelf)
    data = tiny.ragged(tmp_path / "held-out", [2, 0])
    run = train(
        recipe_for(source, shelf, tmp_path), *BRISK, "llm.train=lora", "encoders.image.train=full", f"data.eval={data}"
    )
    exported = motley.export(run, tmp_path / "export")
    assert tensors_in(exported).keys() >= tensors_in(source).keys()
    without_errors(transformers.AutoModelForImageTextToText, exported.folder)
    stock = StockVlm(exported.folder, data)
    assert stock.loss(stock.rows).item() == pytest.approx(run.metrics[-1]["eval_loss"], rel=1e-5)


@pytest.mark.parametrize("kind", ["qwen3_vl_moe", "mixtral", "gpt2", "nemotron_h"])
def test_a_bf16_export_is_the_fp32_one_rounded_and_is_checked_as_tightly(kind, shelf, tmp_path, monkeypatch):
    source = in_bf16(source_of(kind, shelf), tmp_path / "source")
    run = train(recipe_for(source, shelf, tmp_path), *BRISK, "llm.train=lora")
    narrow = motley.export(run, tmp_path / "narrow")
    wide = motley.export(run, tmp_path / "wide", dtype="fp32")
    assert narrow.difference < 1e-5 and narrow.rounding > 1e-4 and wide.rounding == 0
    assert json_in(wide.folder, "config.json")["dtype"] == "float32"
    assert {tensor.dtype for tensor in tensors_in(wide).values()} == {torch.float32}
    dtypes = {key: tensor.dtype for key, tensor in tensors_in(source).items()}
    assert_same_bits(tensors_in(narrow), {key: tensor.to(dtypes[key]) for key, tensor in tensors_in(wide).items()})

    adapters = StoredPart.adapters  # one layer's are forgotten
    monkeypatch.setattr(StoredPart, "adapters", lambda part, name: [] if ".1." in name else adapters(part, name))
    with pytest.raises(MotleyError, match="its outputs differ"):
        motley.export(run, tmp_path / "wrong")


def test_a_dtype_is_taken_by_any_of_its_names_or_refused(shelf, tmp_path):
    run = train(recipe_for(source_of("llama", shelf), shelf, tmp_path), "train.steps=0")
    for number, name in enumerate(["fp16", "float16", torch.float16]):
        exported = motley.export(run, tmp_path / str(number), dtype=name)
        assert transformers.AutoModelForCausalLM.from_pretrained(exported.folder).dtype == torch.float16
    with pytest.raises(MotleyError, match="--dtype: must be fp32, bf16 or fp16, got 'int8'"):
        motley.export(run, tmp_path / "export", dtype="int8")


def test_weights_that_overflow_the_dtype_are_not_kept(shelf, tmp_path):
    def with_huge_norm(tensors):
        return tensors | {"model.norm.weight": tensors["model.norm.weight"] * 1e6}

    source = rewritten(source_of("llama", shelf), tmp_path / "source", with_huge_norm)
    run = train(recipe_for(source, shelf, tmp_path), "train.steps=0")
    with pytest.raises(MotleyError, match="too large for this dtype"):
        motley.export(run, tmp_path / "export", dtype="fp16")


@pytest.mark.parametrize(
    ("kind", "embedding"), [("qwen3_vl", "model.language_model.embed_tokens"), ("gpt2", "transformer.wte")]
)
def test_a_stored_tied_head_follows_its_embedding(kind, embedding, shelf, tmp_path):
    def with_head(tensors):
        return tensors | {"lm_head.weight": tensors[f"{embedding}.weight"].clone()}

    source = rewritten(source_of(kind, shelf), tmp_path / "source", with_head)
    tensors = tensors_in(motley.export(train(recipe_for(source, shelf, tmp_path), *BRISK), tmp_path / "export"))
    assert torch.equal(tensors["lm_head.weight"], tensors[f"{embedding}.weight"])
    assert not torch.equal(tensors["lm_head.weight"], tensors_in(source)["lm_head.weight"])


def as_gpt2_is_published(tensors):
    """Without the prefix, and with each layer's causal mask."""
    bare = {key.removeprefix("transformer."): tensor for key, tensor in tensors.items()}
    return bare | {f"h.{layer}.attn.bias": torch.ones(1, 1, 8, 8).tril() for layer in range(2)}


def as_llava_is_published(tensors):
    return {key.replace("vision_tower.", "vision_tower.vision_model."): tensor for key, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("kind", "changes", "respell"),
    [
        ("gpt2", None, as_gpt2_is_published),
        ("llava", {}, as_llava_is_published),
        ("llava", {"model_type": "mixtral", "num_local_experts": 4, "intermediate_size": 32}, as_llava_is_published),
        ("aya_vision", {"model_type": "cohere2"}, as_llava_is_published),
    ],
)
def test_keys_keep_the_spelling_of_older_files(kind, changes, respell, shelf, tmp_path):
    saved = source_of(kind, shelf) if changes is None else Path(shelf.vlm(kind, **changes))
    source = rewritten(saved, tmp_path / "source", respell)
    run = train(recipe_for(source, shelf, tmp_path), "train.steps=0")
    assert_same_bits(tensors_in(motley.export(run, tmp_path / "export")), tensors_in(source))


@pytest.mark.parametrize("kind", ["qwen3_vl_moe", "mixtral"])
def test_without_its_base_an_export_keeps_keys_and_dtypes_and_names_what_it_lacks(kind, shelf, tmp_path, capsys):
    source = in_bf16(source_of(kind, shelf), tmp_path / "source", **UNLOADED)
    expected = {key: tensor for key, tensor in tensors_in(source).items() if key not in UNLOADED}
    tower = ["encoders.image.train=full"] if kind in VLMS else []
    run = train(recipe_for(source, shelf, tmp_path), "train.steps=0", *tower)
    shutil.rmtree(source)
    exported = motley.export(run, tmp_path / "export")
    assert_same_bits(tensors_in(exported), expected)
    assert set(exported.left_out) == set(UNLOADED)
    assert "the export lacks 2 tensors that the run never loaded, such as mtp." in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["idefics3", "mixtral"])
def test_layers_that_the_recipe_cuts_are_not_carried_over(kind, shelf, tmp_path):
    source = in_bf16(source_of(kind, shelf), tmp_path / "source", **UNLOADED)
    run = train(recipe_for(source, shelf, tmp_path), "train.steps=0", "llm.config.num_hidden_layers=1")
    exported = motley.export(run, tmp_path / "export")
    cut = re.compile(r"model\.(text_model\.)?layers\.[1-9]")
    assert_same_bits(
        tensors_in(exported), {key: value for key, value in tensors_in(source).items() if not cut.match(key)}
    )
    assert transformers.AutoConfig.from_pretrained(exported.folder).get_text_config().num_hidden_layers == 1


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "qwen3_vl_moe", "smolvlm", "nemotron_h_omni", "aya_vision"])
def test_a_model_with_random_weights_is_written_as_transformers_saves_it(kind, shelf, tmp_path):
    source = in_bf16(source_of(kind, shelf), tmp_path / "source")
    keys = tensors_in(source).keys()
    (source / "model.safetensors").unlink()
    run = train(recipe_for(source, shelf, tmp_path), "train.steps=1", "llm.init=random", "llm.config.vocab_size=408")
    exported = motley.export(run, tmp_path / "export")
    assert tensors_in(exported).keys() == keys and exported.dtype == "bf16"


@pytest.mark.parametrize(
    ("kind", "most"), [("qwen3_vl", 6), ("qwen2_5_vl", 6), ("smolvlm", 4), ("aya_vision", 4), ("nemotron_h_omni", 4)]
)
def test_the_exported_processor_keeps_the_recipes_bounds(kind, most, shelf, tmp_path):
    source = source_of(kind, shelf)
    video = ", fps: 0.5, max_frames: 2" if kind in tiny_vlms.WITH_VIDEO else ""
    run = train(recipe_for(source, shelf, tmp_path), "train.steps=0", f"encoders.image={{max_tokens: {most}{video}}}")
    folder = motley.export(run, tmp_path / "export").folder
    image_id = transformers.AutoConfig.from_pretrained(folder).image_token_id

    def tokens_of_a_photograph(folder):
        chat = [{"role": "user", "content": [{"type": "image", "image": PIL.Image.new("RGB", (300, 200))}]}]
        (ids,) = transformers.AutoProcessor.from_pretrained(folder).apply_chat_template(chat, tokenize=True)
        return list(ids).count(image_id)

    assert 0 < tokens_of_a_photograph(folder) <= most < tokens_of_a_photograph(source)
    if video:
        videos = transformers.AutoProcessor.from_pretrained(folder).video_processor
        assert (videos.fps, videos.num_frames or videos.max_frames, videos.do_sample_frames) == (0.5, 2, True)


def test_a_bound_wins_over_one_that_the_source_spells_in_pixels(shelf, tmp_path):
    source = rewritten(source_of("qwen2_5_vl", shelf), tmp_path / "source")
    settings = json_in(source, "processor_config.json")
    for name in ("image_processor", "video_processor"):
        settings[name] |= {"min_pixels": 128, "max_pixels": 4096}
    (source / "processor_config.json").write_text(json.dumps(settings))
    run = train(recipe_for(source, shelf, tmp_path), "train.steps=0", "encoders.image.max_tokens=6")
    processor = transformers.AutoProcessor.from_pretrained(motley.export(run, tmp_path / "export").folder)
    assert processor.image_processor.size["longest_edge"] == processor.video_processor.size["longest_edge"] == 6 * 64


@pytest.mark.parametrize(("kind", "layers"), [("qwen3_vl", 4), ("smolvlm", 1), ("nemotron_h_omni", 4)])
def test_a_large_vlm_is_checked_on_its_first_layers(kind, layers, shelf, tmp_path, monkeypatch):
    monkeypatch.setattr(export_weights, "SHARD_BYTES", 100_000)
    source = Path(shelf.vlm(kind, num_hidden_layers=5) if kind == "qwen3_vl" else shelf.vlm(kind))
    run = train(recipe_for(source, shelf, tmp_path), *BRISK, "llm.train=lora")
    assert motley.export(run, tmp_path / "export").checked_layers == layers
    assert motley.export(run, tmp_path / "adapter", adapter=True).checked_layers == layers


def test_parts_are_written_only_where_they_load_apart(shelf, tmp_path):
    run = train(recipe_for(source_of("qwen3_vl", shelf), shelf, tmp_path), "train.steps=0")
    with pytest.raises(MotleyError, match="--parts: transformers loads a published qwen3_vl model only whole"):
        motley.export(run, tmp_path / "export", parts=True)
    run = train(recipe_for(source_of("aya_vision", shelf), shelf, tmp_path / "aya"), "train.steps=0")
    assert motley.export(run, tmp_path / "export", parts=True).classes == ("LlamaForCausalLM", "SiglipVisionModel")


@pytest.mark.parametrize(
    ("setting", "stock"), [("feature_layer=1", "Llava"), ("image_size=24", "Llava"), ("max_tokens=64", "Motley")]
)
def test_a_llava_with_other_images_or_features_is_exported_with_those(setting, stock, shelf, tmp_path):
    run = train(recipe_for(source_of("llava", shelf), shelf, tmp_path), "train.steps=1", f"encoders.image.{setting}")
    assert motley.export(run, tmp_path / "export").classes == (f"{stock}ForConditionalGeneration",)


def test_weights_that_the_source_lacked_are_added_once_they_have_trained(shelf, tmp_path):
    def as_radio_is_published(tensors):
        return {key: tensor for key, tensor in tensors.items() if "layer_scale" not in key}

    saved = source_of("nemotron_h_omni", shelf)
    source = rewritten(saved, tmp_path / "source", as_radio_is_published)
    assert tensors_in(source).keys() < tensors_in(saved).keys()
    for steps, expected in ((0, source), (2, saved)):
        run = train(recipe_for(source, shelf, tmp_path), *BRISK, f"train.steps={steps}", "encoders.image.train=full")
        assert tensors_in(motley.export(run, tmp_path / str(steps))).keys() == tensors_in(expected).keys()
