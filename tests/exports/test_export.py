import json
import re
from functools import partial
from pathlib import Path

import PIL.Image
import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import processors

import motley
from motley import MotleyError
from motley.engine.checkpoint.stored import StoredPart
from motley.engine.logging.reporter import Silent
from motley.engine.runtime import launch
from motley.exports import weights as export_weights
from tests import tiny
from tests.data.text.templates import ENDS, PARTS_ONLY
from tests.oracle import error, first_step, trainer_of

BRISK = ["train.steps=2", "train.lr=2e-3", "train.warmup=0"]


def trained(recipe, *overrides):
    return motley.train(recipe, [*BRISK, *overrides], reporter=Silent())


def reloaded(loader, folder):
    model, report = loader.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def stock_loss(folder, data):
    """The sample's loss by the exported processor and model alone. Only a line break follows its answer."""
    row, model = json.loads(data.read_text()), reloaded(transformers.AutoModelForImageTextToText, folder)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    images = [PIL.Image.open(data.parent / name) for name in row["images"]]
    whole, prompt = (
        processor(
            text=processor.apply_chat_template(messages, add_generation_prompt=asks), images=images, return_tensors="pt"
        )
        for messages, asks in ((row["messages"], False), (row["messages"][:1], True))
    )
    answer = slice(prompt["input_ids"].shape[1], -1)
    logits = model(**whole).logits[0].roll(1, 0)[answer, : tiny.VOCABULARY]
    return torch.nn.functional.cross_entropy(logits, whole["input_ids"][0, answer]).item()


@pytest.fixture
def probe(tmp_path):
    images = [tiny.noise(tmp_path / f"{seed}.png", seed) for seed in (1, 2)]
    tiny.write_rows(tmp_path / "probe.jsonl", [tiny.chat("<image>what is<image> this", "a red cat", images=images)])
    return tmp_path / "probe.jsonl"


@pytest.mark.parametrize(
    ("llm", "changes", "encoder", "overrides", "stock"),
    [
        ("llama", {"tie_word_embeddings": True}, "siglip", ["encoders.image.image_size=24"], "Llava"),
        (
            "qwen2",
            {},
            "clip",
            ["llm.train=lora", "encoders.image.train=lora", "encoders.image.feature_layer=-2"],
            "Llava",
        ),
        ("qwen3", {}, "dinov2", ["encoders.image.projector={merge: 2, width: 20}", "llm.train=frozen"], "AyaVision"),
        ("mistral", {"sliding_window": 9}, "vit", ["llm.init=random", "llm.train=lora"], "Llava"),
        ("llama", {}, "swiglu", ["encoders.image.projector.merge=4", "llm.train=lora"], "AyaVision"),
        ("nemotron_h", {}, "radio", ["llm.train=lora", "encoders.image.projector.merge=2"], "AyaVision"),
        ("qwen3_moe", {}, "radio", [], "Llava"),
        ("gpt2", {}, "siglip", ["llm.train=lora"], "Llava"),
    ],
)
def test_the_export_is_a_stock_class_that_computes_and_answers_the_same(
    llm, changes, encoder, overrides, stock, shelf, probe, tmp_path
):
    tower = shelf.encoder("dinov2", use_swiglu_ffn=True) if encoder == "swiglu" else shelf.encoder(encoder)
    run = trained(
        tiny.recipe(shelf.llm(llm, **changes), tower, shelf.data, tmp_path / "run"), *overrides, f"data.eval={probe}"
    )
    exported = motley.export(run, tmp_path / "export")
    assert exported.classes == (f"{stock}ForConditionalGeneration",)
    assert stock_loss(exported.folder, probe) == pytest.approx(run.metrics[-1]["eval_loss"], rel=1e-5)

    content = [{"type": "image", "image": str(tmp_path / "1.png")}, {"type": "text", "text": "what is this"}]
    pipeline = transformers.pipeline("image-text-to-text", str(exported.folder), device="cpu")
    (answer,) = pipeline(text=[{"role": "user", "content": content}], max_new_tokens=8, return_full_text=False)
    mine = motley.generate(run, "what is this", tmp_path / "1.png", max_new_tokens=8, overrides=["train.device=cpu"])
    assert mine and answer["generated_text"].strip() == mine


@pytest.mark.parametrize("merge", [1, 2])
def test_training_starts_from_an_export_where_the_run_ended(merge, recipe, probe, tmp_path, monkeypatch):
    monkeypatch.setattr(export_weights, "SHARD_BYTES", 100_000)
    run = trained(recipe, f"encoders.image.projector.merge={merge}", f"data.eval={probe}")
    folder = motley.export(run, tmp_path / "export").folder
    assert (folder / "model.safetensors.index.json").exists()
    again = trained(tiny.recipe(str(folder), None, str(probe), tmp_path / "again"))
    # The image token has a logit now, which takes its small share.
    assert again.metrics[0]["loss"] == pytest.approx(run.metrics[-1]["eval_loss"], abs=1 / tiny.VOCABULARY)
    assert motley.export(again, tmp_path / "second").difference <= 1e-5


@pytest.mark.parametrize(("layers", "strategy"), [(-2, "default"), ([-2, -1], "full")])
def test_an_existing_llava_is_fine_tuned_as_it_is(layers, strategy, tmp_path):
    """As LLaVA 1.5: CLIP's last layer but one, a template for parts without an end mark, and an added start token."""
    tokenizer = tiny.tokenizer(None, ("<image>", *ENDS), bos_token="<s>", unk_token="<unk>", pad_token="<unk>")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 2)])
    vision = transformers.CLIPVisionConfig(**tiny.VISION, intermediate_size=42)
    text = transformers.LlamaConfig(**tiny.TEXT)
    choice = {"vision_feature_select_strategy": strategy}
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text, image_token_index=0, vision_feature_layer=layers, **choice
    )
    (model := tiny.shaken(transformers.LlavaForConditionalGeneration(config))).save_pretrained(tmp_path / "llava")
    processor = transformers.LlavaProcessor(
        tiny.image_processor("clip"), tokenizer, 4, chat_template=PARTS_ONLY, num_additional_image_tokens=1, **choice
    )
    processor.save_pretrained(tmp_path / "llava")
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "llava")
    image = tiny.noise(tmp_path / "a.png")
    data = tiny.write_rows(tmp_path / "data.jsonl", [tiny.chat("<image>\nwhat", "cat", image=image)])

    inputs = processor(text="USER:<image>\nwhat ASSISTANT:cat</s>", images=PIL.Image.open(image), return_tensors="pt")
    labels = inputs["input_ids"].clone()
    labels[:, : -len(tokenizer.encode("cat</s>", add_special_tokens=False))] = -100
    (loss := model(**inputs, labels=labels).loss).backward()
    recipe = tiny.recipe(str(tmp_path / "llava"), None, data, tmp_path / "run")
    with trainer_of(recipe) as trainer:
        metrics, gradients = first_step(trainer)
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-6)
    expected = model.model.multi_modal_projector.linear_1.weight.grad
    assert error(gradients["image.projector.linear_1.weight"], expected) <= 1e-5
    assert motley.export(trained(recipe), tmp_path / "export").difference <= 1e-5


@pytest.mark.parametrize(
    ("kind", "stock"), [("qwen3", "Qwen3ForCausalLM"), ("mamba2", "Mamba2ForCausalLM"), ("gpt2", "GPT2LMHeadModel")]
)
def test_a_text_model_is_exported_as_its_own_class(kind, stock, shelf, tmp_path):
    run = trained(tiny.recipe(shelf.llm(kind), None, shelf.text, tmp_path / "run"), "llm.train=lora")
    exported = motley.export(run, tmp_path / "export")
    assert type(reloaded(transformers.AutoModelForCausalLM, exported.folder)).__name__ == stock
    pipeline = transformers.pipeline("text-generation", str(exported.folder), device="cpu")
    (answer,) = pipeline([{"role": "user", "content": "why"}], max_new_tokens=8, do_sample=False)
    assert answer["generated_text"][-1]["content"].strip() == motley.generate(run, "why", max_new_tokens=8)


def test_a_model_that_fits_no_stock_class_is_warned_of_and_exported_whole_or_in_parts(recipe, shelf, tmp_path, capsys):
    recipe["encoders"]["detail"] = {"modality": "image", "model": shelf.encoder("dinov2"), "projector": {"merge": 2}}
    run = motley.train(recipe, BRISK)
    assert "no stock transformers class will fit this model (it has several encoders)" in capsys.readouterr().err
    assert motley.export(run, tmp_path / "whole").needs_motley == "it has several encoders"
    exported = motley.export(run, tmp_path / "export", parts=True)
    assert exported.classes == ("LlamaForCausalLM", "SiglipVisionModel", "Dinov2Model")
    assert load_file(exported.folder / "detail/projector/model.safetensors")["linear_1.weight"].shape == (128, 128)


def test_an_export_that_computes_something_else_is_not_kept(recipe, tmp_path, monkeypatch):
    run = trained(recipe, "llm.train=lora")
    monkeypatch.setattr(StoredPart, "adapters", lambda part, name: [])
    with pytest.raises(MotleyError, match="its outputs differ"):
        motley.export(run, tmp_path / "export")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    with pytest.raises(MotleyError, match="is not empty"):
        motley.export(run, tmp_path / "run")


@pytest.mark.parametrize(("kind", "layers"), [("gpt2", 1), ("qwen3", 1), ("nemotron_h", 4)])
def test_a_large_model_is_checked_on_its_first_layers(kind, layers, recipe, shelf, tmp_path, monkeypatch):
    monkeypatch.setattr(export_weights, "SHARD_BYTES", 100_000)
    run = trained(recipe, f"llm.model={shelf.llm(kind)}", "llm.train=lora")
    assert motley.export(run, tmp_path / "parts", parts=True).checked_layers == layers
    assert motley.export(run, tmp_path / "some").checked_layers == layers
    assert motley.export(run, tmp_path / "all", full_check=True).checked_layers is None
    monkeypatch.setattr(StoredPart, "adapters", lambda part, name: [])
    with pytest.raises(MotleyError, match="outputs differ"):
        motley.export(run, tmp_path / "wrong")


def exporting(run, folder, launch_info):
    """The growth of this process's peak memory, in bytes."""

    def status(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    if launch_info.rank == 0:
        export_weights.SHARD_BYTES = 2**24
        motley.export(run[0], folder / "warm-up")
        Path("/proc/self/clear_refs").write_text("5")
        before = status("VmRSS")
        motley.export(run[1], folder / "export")
        return status("VmHWM") - before


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="reads Linux's memory counters")
def test_an_export_needs_the_memory_of_a_few_shards_and_not_of_the_model(shelf, tmp_path):
    sizes = "llm.config={hidden_size: 256, intermediate_size: 4096, num_hidden_layers: 24}"  # 300 MB
    small, large = (tiny.recipe(shelf.llm(), None, shelf.text, tmp_path / name, steps=0) for name in "ab")
    runs = [motley.train(small, reporter=Silent()), motley.train(large, [sizes, "llm.init=random"], reporter=Silent())]
    assert launch.launch(partial(exporting, runs, tmp_path), 2) < 5 * 2**24
