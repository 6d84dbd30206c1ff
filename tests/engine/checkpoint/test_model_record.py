"""A run keeps all that fixes its models' function, and its exports keep what the source had."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHMamba2Mixer

import motley
from motley import MotleyError
from motley.engine.logging.reporter import Reporter
from tests.drill import results
from tests.runs import train


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def base(recipe, tmp_path):
    """Copies of the recipe's models, which a test may edit."""
    recipe["llm"]["model"] = str(shutil.copytree(recipe["llm"]["model"], tmp_path / "base" / "llm"))
    image = recipe["encoders"]["image"]
    image["model"] = str(shutil.copytree(image["model"], tmp_path / "base" / "image"))
    return tmp_path / "base"


EDITS = {
    "llm/config.json": {"rms_norm_eps": 0.1},
    "llm/tokenizer_config.json": {"pad_token": "<|im_start|>"},
    "image/config.json": {"hidden_act": "relu"},
    "image/preprocessor_config.json": {"image_mean": [0.1, 0.2, 0.3]},
}


def files_of(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_of_a_base_model_is_refused_at_resume_and_never_reaches_an_export(name, recipe, base, tmp_path, capsys):
    run = train(recipe, "train.steps=1", "llm.train=lora")
    before = files_of(motley.export(run, tmp_path / "before"))
    edit(base / name, **EDITS[name])
    assert files_of(motley.export(run, tmp_path / "after")) == before
    assert f"{name} has been edited" in capsys.readouterr().err
    with pytest.raises(MotleyError, match=f"{name} has been edited, in {next(iter(EDITS[name]))}"):
        train(recipe, "train.steps=2", "llm.train=lora")
    train(recipe, "train.steps=2", "llm.train=lora", allow_changes=True)
    assert len(train(recipe, "train.steps=3", "llm.train=lora").metrics) == 3


def test_a_config_that_is_only_saved_another_way_is_no_edit(recipe, base):
    train(recipe, "train.steps=1")
    edit(base / "llm" / "config.json", transformers_version="9")
    assert len(train(recipe, "train.steps=2").metrics) == 2


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_fully_trained_model_exports_and_resumes_without_its_base(precision, recipe, base, tmp_path):
    shared = ["encoders.image.feature_layer=1", f"train.precision={precision}"]  # so a whole layer never trains
    source = load_file(base / "image" / "model.safetensors")
    run = train(recipe, *shared, "train.steps=1")
    shutil.rmtree(base)
    exported = load_file(Path(motley.export(run, tmp_path / "export", parts=True)) / "image/encoder/model.safetensors")
    untrained = [name for name in exported if ".layers.1." in name or "post_layernorm" in name]
    assert len(untrained) > 10
    assert all(torch.equal(exported[name], source.get(name, source.get(f"vision_model.{name}"))) for name in untrained)
    motley.generate(run, "why", max_new_tokens=1)
    assert len(train(recipe, *shared, "train.steps=2").metrics) == 2


def test_mamba_keeps_its_function_when_transformers_changes_it(recipe, shelf, tmp_path, monkeypatch):
    hybrid = [f"llm.model={shelf.llm('nemotron_h')}", "train.decay=constant", "train.warmup=0"]
    whole = train(recipe, *hybrid, f"output={tmp_path / 'whole'}")
    train(recipe, *hybrid, "train.steps=1")

    def another_version(mixer, *arguments, build=NemotronHMamba2Mixer.__init__, **options):
        build(mixer, *arguments, **options)
        mixer.time_step_limit = (0.5, float("inf"))

    monkeypatch.setattr(NemotronHMamba2Mixer, "__init__", another_version)
    assert results(train(recipe, *hybrid, f"output={tmp_path / 'new'}")) != results(whole)
    resumed = train(recipe, *hybrid)
    assert results(resumed) == results(whole)
    with pytest.raises(MotleyError, match="computes another Mamba than the run trained with"):
        motley.export(resumed, tmp_path / "export")


def test_other_versions_of_libraries_are_named_at_resume(recipe, capsys):
    file = train(recipe, "train.steps=1").output / "run.json"
    assert json.loads(file.read_text())["libraries"]["transformers"] == transformers.__version__
    file.write_text(file.read_text().replace(f'"{transformers.__version__}"', '"5.0.0"'))
    motley.train(recipe, ["train.steps=2"], reporter=Reporter())
    assert f"transformers 5.0.0 → {transformers.__version__}" in capsys.readouterr().err


@pytest.mark.parametrize("more", [[], ["encoders={}"], ["encoders.image.projector.width=24"]], ids=str)
def test_an_export_keeps_the_generation_settings_and_points_to_no_code(more, recipe, base, shelf, tmp_path):
    sampling = {"do_sample": True, "temperature": 0.7, "top_p": 0.8, "repetition_penalty": 1.05}
    (base / "llm" / "generation_config.json").write_text(json.dumps({**sampling, "eos_token_id": [0, 7]}))
    for file in base.glob("*/*config.json"):
        if file.name != "generation_config.json":
            edit(file, auto_map={"AutoModel": "modeling_own.Own"})
    run = train(recipe, *more, f"data.train={shelf.text}", "train.steps=1")
    folder = Path(motley.export(run, tmp_path / "export"))
    [file] = folder.rglob("generation_config.json")
    settings = transformers.GenerationConfig.from_pretrained(file.parent)
    assert {name: getattr(settings, name) for name in sampling} == sampling
    assert settings.eos_token_id == [2, 0, 7]
    assert not [file for file in folder.rglob("*.json") if "auto_map" in file.read_text()]


def test_a_run_that_never_updates_fails(recipe, base):
    weights = load_file(file := base / "llm" / "model.safetensors")
    save_file({name: weight * torch.nan for name, weight in weights.items()}, file)
    for _ in range(2):
        with pytest.raises(MotleyError, match="none of the run's 3 steps made an update"):
            train(recipe, "train.save_every=1")


def test_a_mistral_tokenizer_loads_though_mistral_common_is_installed(recipe, base, shelf, tmp_path):
    mistral_common = pytest.importorskip("mistral_common")
    folder = shutil.copytree(shelf.llm("mistral"), tmp_path / "mistral")
    shutil.copyfile(next(Path(mistral_common.__file__).parent.glob("data/tekken*.json")), folder / "tekken.json")
    run = train(recipe, f"llm.model={folder}", "encoders={}", f"data.train={shelf.text}", "train.steps=1")
    assert motley.export(run, tmp_path / "export").classes == ("MistralForCausalLM",)
