"""A run that starts from another's weights."""

import shutil

import pytest

import motley
from motley import MotleyError
from motley.engine.checkpoint.format import Checkpoint
from tests.drill import results
from tests.runs import assert_same_weights, train


def test_a_second_stage_trains_as_one_that_starts_from_an_export(recipe, shelf, tmp_path):
    """An export carries no optimizer state, schedule or place in the data, so neither may `start_from`."""
    shared = [f"llm.model={shelf.llm(vocab_size=336)}", "train.eps=1e-5"]  # with a row for <image>, as the export has
    first = train(recipe, *shared, "llm.train=frozen", "encoders.image.train=frozen", "train.lr=1e-2", nproc=2)
    start = [f"start_from={first.output}", f"output={tmp_path / 'second'}", "llm.layout.tp=2"]
    second = train(recipe, *shared, *start, nproc=2)
    models = [f"{key}.model={motley.export(first, tmp_path / key).folder}" for key in ("llm", "encoders.image")]
    expected = train(recipe, *shared, *models, f"output={tmp_path / 'from export'}")
    assert results(second) == [pytest.approx(line, rel=1e-5) for line in results(expected)]
    assert_same_weights(second, expected)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("then", [["llm.train=full"], ["llm.train=frozen"], [], ["llm.lora.rank=4"]], ids=str)
def test_adapters_go_on_or_are_merged_and_the_function_stays(kind, then, recipe, shelf, tmp_path):
    shared = [f"llm.model={shelf.llm(kind)}", "llm.train=lora", f"data.eval={shelf.data}", "train.steps=2"]
    first = train(recipe, *shared, "train.lr=1e-2")
    start = [*shared, *then, "train.lr=0", f"start_from={first.output}", f"output={tmp_path / 'second'}"]
    expected = first.metrics[-1]["eval_loss"]
    second = train(recipe, *start)
    assert bool(Checkpoint.latest(second.output).weights.fill(frozen_weight(kind))) == bool(then)
    shutil.rmtree(first.output)  # a stage stands alone once it has a checkpoint
    assert train(recipe, *start, "train.steps=3").metrics[-1]["eval_loss"] == pytest.approx(expected, rel=1e-6)


def frozen_weight(kind):
    return "llm.layers.0.mlp.up.weight" if kind == "llama" else "llm.transformer.h.0.mlp.c_fc.weight"


def test_a_start_that_does_not_fit_is_refused_or_warned_of(recipe, shelf, tmp_path, capsys):
    first = train(recipe, "train.steps=0", "llm.train=frozen", "encoders.image.train=frozen")
    start = [f"start_from={first.output}", f"output={tmp_path / 'second'}", "train.steps=0"]
    with pytest.raises(MotleyError, match=r"start_from: .*image\.projector\.linear_1\.\w+ of shape"):
        train(recipe, *start, "encoders.image.projector.width=9")
    renamed = {**recipe, "encoders": {"eye": {**recipe["encoders"]["image"], "modality": "image"}}}
    with pytest.raises(MotleyError, match="no place for any weight"):
        train(renamed, *start)
    with pytest.raises(MotleyError, match=r"start_from: .*nowhere: holds no checkpoint"):
        train(recipe, *start, f"start_from={tmp_path / 'nowhere'}")
    motley.train(recipe, [*start, f"llm.model={shelf.llm('qwen2')}"])
    assert capsys.readouterr().err.count("other frozen weights") == 1
