import gc
import math
import weakref
from functools import partial

import pytest
import torch
import transformers

import motley
from motley import MotleyError
from motley import recipe as recipes
from motley.engine.checkpoint.format import Checkpoint
from motley.engine.logging.metrics import read_metrics
from motley.engine.logging.reporter import Silent
from motley.engine.model.part import Part
from motley.engine.prepare import prepare
from motley.engine.runtime import launch
from motley.engine.runtime.world import join
from motley.engine.trainer import Trainer
from motley.optim.lr_schedule import lr_factor
from motley.recipe import Train
from tests.oracle import Stock, error, trainer_of


def test_three_updates_equal_torchs_adamw_on_transformers(recipe, tmp_path):
    """With clipping, decay on matrices only, and a rate for each module. The second step has no image, so torch
    leaves the encoder and projector without gradients, and passes them over. A large eps keeps Adam from
    turning a gradient that is only rounding into a full step.
    """
    overrides = ["llm.lr=2e-3", "encoders.image.projector.lr=5e-3", "train.weight_decay=0.5", "train.max_grad_norm=0.5"]
    with trainer_of(
        recipe, *overrides, "train.eps=1e-4", "train.decay=linear", "train.decay_to=0", "train.warmup=0"
    ) as trainer:
        stock, groups = Stock(trainer), []
        start = stock.by_motley_name(lambda p: p, tmp_path)
        for name, parameter in stock.model.named_parameters():
            lr = 5e-3 if "projector" in name else 1e-3 if "vision_tower" in name else 2e-3
            groups.append({"params": [parameter], "lr": lr, "weight_decay": 0.5 * (parameter.ndim > 1)})
        optimizer = torch.optim.AdamW(groups, eps=1e-4)
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, 3)
        with trainer.feed() as feed:
            for step, inputs in enumerate(feed):
                metrics, loss = trainer.step(inputs), stock.loss(stock.rows[6 * step :][:6])
                loss.backward()
                norm = torch.nn.utils.clip_grad_norm_(stock.model.parameters(), 0.5).item()
                optimizer.step(), schedule.step(), optimizer.zero_grad()
                assert norm > 0.5
                expected = (loss.item(), norm, 2e-3 * (1 - step / 3))
                assert (metrics["loss"], metrics["grad_norm"], metrics["lr"]) == pytest.approx(expected, rel=1e-5)
        end = stock.by_motley_name(lambda p: p, tmp_path)
        for weight in trainer.optimizer.weights():
            assert trainer.optimizer.state(weight).scalars["adam_updates"] == (
                3 if weight.name.startswith("llm") else 2
            )
            assert error(weight.value(), end[weight.name]) <= 1e-5, weight.name
            assert error(start[weight.name], end[weight.name]) > 1e-4 or "k_proj.bias" in weight.name


@pytest.mark.parametrize("decay", ["cosine", "linear", "constant"])
def test_after_the_warm_up_the_rate_decays_as_in_transformers(decay):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    theirs = transformers.get_scheduler(decay, optimizer, num_warmup_steps=4, num_training_steps=20).lr_lambdas[0]
    mine = [lr_factor(Train(warmup=0.2, decay=decay, decay_to=0.0), update, 20) for update in range(20)]
    assert mine == pytest.approx([0.25, 0.5, 0.75, 1.0, *map(theirs, range(4, 20))])
    assert lr_factor(Train(decay=decay, decay_to=0.1), 20, 20) == pytest.approx(1.0 if decay == "constant" else 0.1)


def test_small_updates_survive_in_bf16(recipe):
    with (
        trainer_of(recipe, "train.precision=bf16", "train.lr=1e-6", "train.warmup=0") as trainer,
        trainer.feed() as feed,
    ):
        weight = next(weight for weight in trainer.rank.parts["llm"].trained if weight.name == "llm.norm.weight")
        before = weight.value().clone()
        trainer.step(next(feed))
    assert weight.parameter.dtype == torch.bfloat16
    assert (weight.value() - before).abs().mean().item() == pytest.approx(1e-6, rel=0.1)
    assert torch.equal(weight.parameter, weight.value().bfloat16())


def test_a_finished_bf16_run_frees_its_weights(recipe):
    with trainer_of(recipe, "train.precision=bf16") as trainer:
        master = weakref.ref(trainer.rank.parts["llm"].trained[0].value())
    del trainer
    gc.collect()
    assert master() is None


def poisoned(job, rank, steps, launch_info):
    """One element of one gradient on one rank is infinite in these steps, after all sums are done."""
    with join(job.recipe.train, launch_info) as world:
        trainer, history = Trainer(job, world, Silent()), []
        weights = [weight for part in trainer.optimizer.parts for weight in part.trained]

        def poison():
            if world.rank == rank and trainer.progress.step + 1 in steps:
                weights[-1].gradient().view(-1)[0] = math.inf

        with trainer.feed() as feed:
            for inputs in feed:
                before = [weight.value().clone() for weight in weights]
                lr = trainer.step(inputs, feed, poison)["lr"]
                history.append((lr, any(not torch.equal(w.value(), b) for w, b in zip(weights, before, strict=True))))
        return world.gather(
            (
                history,
                trainer.progress,
                {trainer.optimizer.state(w).scalars["adam_updates"].item() for w in weights},
            )
        )


@pytest.mark.parametrize("rank", [1, 3])
def test_a_gradient_that_is_not_finite_on_one_rank_makes_all_skip(rank, recipe):
    overrides = [
        "encoders.image.layout.ranks=0-1",
        "llm.layout={ranks: 2-3, pp: 2}",
        "train.batch_size=14",
        "train.steps=3",
    ]
    job, _ = prepare(recipes.load(recipe, [*overrides, "train.warmup=4"]), 4, Silent())
    for history, progress, counts in launch.launch(partial(poisoned, job, rank, {2}), 4):
        assert history == [(0.25e-3, True), (0.5e-3, False), (0.5e-3, True)]
        assert (progress.step, progress.samples, progress.updates, counts) == (3, 42, 2, {2})


def test_skips_in_a_row_end_the_run_and_keep_the_last_good_weights(recipe, tmp_path, monkeypatch):
    finish, calls = Part.finish_gradients, []

    def failing(part):
        finish(part)
        calls.extend([part] * (part.spec.name == "llm"))
        if len(calls) > 1:
            part.trained[0].gradient().fill_(math.nan)

    monkeypatch.setattr(Part, "finish_gradients", failing)
    with pytest.raises(MotleyError, match=r"train.max_skips: .* not finite in 3 steps in a row, up to step 4"):
        motley.train(recipe, ["train.steps=9", "train.max_skips=3"], reporter=Silent())
    metrics, checkpoint = read_metrics(tmp_path / "run"), Checkpoint.latest(tmp_path / "run")
    assert [(line["updated"], line["grad_norm"] is None) for line in metrics] == [(True, False), *[(False, True)] * 3]
    assert all(piece.isfinite().all() for _, piece in checkpoint.weights.each("llm.embed"))
    assert checkpoint.progress.updates == 1
