import json
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from motley import MotleyError
from motley import recipe as recipes
from motley.engine.checkpoint.format import Checkpoint
from motley.engine.logging.metrics import read_log
from tests import tiny
from tests.oracle import Stock, trainer_of
from tests.runs import assert_same_weights, train


def test_a_run_leaves_its_recipe_metrics_board_and_checkpoints(recipe, shelf):
    run = train(recipe, "train.tensorboard=true", "train.save_every=2", "data.workers=2", f"data.eval={shelf.data}")
    assert recipes.load(run.output / "recipe.yaml").llm.model == recipe["llm"]["model"]
    assert [folder.name for folder in sorted((run.output / "checkpoints").iterdir())] == [
        "step-00000002",
        "step-00000003",
    ]
    assert {file.suffix for file in run.output.glob("checkpoints/*/*")} == {".json", ".safetensors"}
    assert [(line["step"], line["samples"], "eval_loss" in line) for line in run.metrics] == [
        (1, 6, False),
        (2, 6, False),
        (3, 2, True),
    ]
    assert {"loss", "grad_norm", "lr", "tokens", "supervised_tokens", "tokens_per_s"} <= run.metrics[0].keys()
    events = EventAccumulator(str(run.output / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx([line["loss"] for line in run.metrics])


@pytest.mark.parametrize("layout", [[], ["llm.layout={pp: 2, cp: 2}", "encoders.image.layout.tp=2"]])
def test_the_evaluation_loss_is_transformers_token_mean(layout, recipe, shelf):
    with trainer_of(recipe) as trainer, torch.no_grad():
        stock = Stock(trainer)
        expected = stock.loss(stock.rows).item()
    run = train(
        recipe,
        *layout,
        "train.lr=0",
        "train.steps=2",
        "train.eval_every=1",
        f"data.eval={shelf.data}",
        nproc=4 if layout else 1,
    )
    assert [line["eval_loss"] for line in run.metrics] == pytest.approx([expected] * 2, rel=1e-6)


def test_zero_steps_still_give_a_checkpoint_without_copies_of_frozen_weights(recipe):
    run = train(recipe, "train.steps=0", "llm.train=lora", "encoders.image.train=frozen")
    tensors = Checkpoint.latest(run.output).weights
    assert tensors.fill("image.projector.linear_1.weight") and tensors.fill("llm.layers.0.mlp.up.lora_a")
    assert not tensors.fill("llm.layers.0.mlp.up.weight")


def test_an_output_that_is_taken_is_left_alone(recipe, tmp_path):
    (tmp_path / "recipe.yaml").write_text("# mine")
    with pytest.raises(MotleyError, match="would be overwritten"):
        train(recipe, f"output={tmp_path}")
    with FileLock(tmp_path / "run" / ".lock"), pytest.raises(MotleyError, match="another job"):
        train(recipe, nproc=2)


@pytest.fixture
def half_a_jpeg(tmp_path):
    """Twelve samples, of which the eighth has an image whose header is whole."""
    rows = [json.loads(line) for line in Path(tiny.ragged(tmp_path, [1] * 12)).read_text().splitlines()]
    file = Path(tiny.noise(tmp_path / "half.jpg", size=(64, 64)))
    file.write_bytes(file.read_bytes()[:1500])
    rows[7]["images"] = [file.name]
    tiny.write_rows(tmp_path / "clean.jsonl", rows[:7] + rows[8:])
    return f"data.train={tiny.write_rows(tmp_path / 'broken.jsonl', rows)}"


DISJOINT = [
    "encoders.image.train=frozen",
    "encoders.image.prefetch=2",
    "encoders.image.layout.ranks=0-1",
    "llm.layout={ranks: 2-3, pp: 2}",
]


def test_an_image_that_fails_to_decode_stops_all_ranks_and_keeps_the_steps_before(recipe, half_a_jpeg, tmp_path):
    with pytest.raises(MotleyError, match=r"broken\.jsonl, line 8: unreadable image: .*half\.jpg"):
        train(recipe, half_a_jpeg, *DISJOINT, nproc=4)
    assert Checkpoint.latest(tmp_path / "run").progress.step == 1
    tiny.noise(tmp_path / "half.jpg", size=(64, 64))
    assert [line["samples"] for line in train(recipe, half_a_jpeg, DISJOINT[0]).metrics] == [6, 6]


@pytest.mark.parametrize(
    "layout",
    [
        DISJOINT,
        ["encoders.image.train=full", "encoders.image.layout.tp=2", "llm.layout={tp: 2, cp: 2}"],
        [
            "encoders.image.train=full",
            "encoders.image.layout.ranks=0-2",
            "llm.layout.ranks=2-3",
            "train.micro_tokens=60",
        ],
    ],
    ids=["disjoint", "shared", "partly shared"],
)
def test_a_skipped_image_leaves_the_step_as_if_its_sample_were_not_there(layout, recipe, half_a_jpeg, tmp_path):
    skipping = [half_a_jpeg, "data.on_bad_sample=skip", half_a_jpeg.replace("train", "eval", 1)]
    run = train(recipe, *skipping, *layout, "train.eps=1e-5", nproc=4)
    files = [f"data.{split}={tmp_path / 'clean.jsonl'}" for split in ("train", "eval")]
    clean = train(recipe, *files, layout[0], "train.eps=1e-5", f"output={tmp_path / 'clean'}")
    assert [line["bad_samples"] for line in run.metrics] == [0, 1]
    assert run.metrics[-1]["eval_loss"] == pytest.approx(clean.metrics[-1]["eval_loss"], rel=1e-5)
    assert_same_weights(run, clean)
    [listed] = read_log(run.output / "skipped.jsonl")
    assert (listed["step"], listed["place"]) == (2, f"{tmp_path / 'broken.jsonl'}, line 8")
    assert "half.jpg" in listed["reason"]


def test_too_many_bad_samples_end_the_run_whether_indexing_or_a_step_finds_them(recipe, half_a_jpeg, tmp_path):
    skipping = [half_a_jpeg, "data.on_bad_sample=skip", "train.steps=4"]
    with (tmp_path / "broken.jsonl").open("a") as file:
        file.write("{not JSON}\n" * 3)
    with pytest.raises(MotleyError, match=r"data\.max_bad_share: 20\.0% .* 15\.0% are allowed"):
        train(recipe, *skipping, "data.max_bad_share=0.15")
    assert not (tmp_path / "run").exists()
    with pytest.raises(MotleyError, match=r"26\.7% .*skipped\.jsonl"):
        train(recipe, *skipping, "data.max_bad_share=0.25", nproc=2)
    assert Checkpoint.latest(tmp_path / "run").progress.step == 2
    run = train(recipe, *skipping, "data.max_bad_share=0.3")
    assert [line["step"] for line in read_log(run.output / "skipped.jsonl")] == [0, 0, 0, 2, 4]


def test_a_step_that_loses_all_its_samples_makes_no_update(recipe, half_a_jpeg):
    run = train(recipe, half_a_jpeg, "data.on_bad_sample=skip", "train.batch_size=1")
    assert [line["updated"] for line in run.metrics] == [at != 7 for at in range(12)]


def test_a_bad_held_out_image_loses_neither_the_step_nor_its_metrics(recipe, half_a_jpeg, tmp_path):
    with pytest.raises(MotleyError, match="line 8: unreadable image"):
        train(recipe, half_a_jpeg.replace("train", "eval", 1), "train.eval_every=1")
    assert Checkpoint.latest(tmp_path / "run").progress.step == 1
    assert [line["step"] for line in train(recipe).metrics] == [1, 2, 3]


def test_a_run_that_would_not_fit_takes_leaner_settings_for_the_same_losses(recipe, tmp_path):
    expected = train(recipe).metrics
    (tmp_path / "small.yaml").write_text("like: cpu\nmemory_gib: 0.01\n")
    overrides = [f"train.hardware={tmp_path / 'small.yaml'}", "train.micro_tokens=null", f"output={tmp_path / 'lean'}"]
    lean = train(recipe, *overrides)
    stored = recipes.load(lean.output / "recipe.yaml")
    assert (stored.train.micro_tokens, stored.llm.recompute, stored.llm.offload) == (512, "blocks", True)
    assert [step["loss"] for step in lean.metrics] == pytest.approx([step["loss"] for step in expected], rel=1e-5)
