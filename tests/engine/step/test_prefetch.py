import multiprocessing

import pytest

import motley
from motley.engine.logging.reporter import Silent
from motley.engine.step.encoding import Encoding
from tests import tiny
from tests.oracle import trainer_of

FROZEN = "encoders.image.train=frozen"


@pytest.fixture
def images(tmp_path):
    return f"data.train={tiny.ragged(tmp_path, [2, 1, 3, 1, 1, 2] * 4)}"


@pytest.mark.parametrize(
    ("depth", "wave", "queued"),
    [(1, 1, [1, 1, 1, 0]), (3, 1, [3, 3, 3, 0]), (3, 6, [3, 2, 1, 0])],  # in the last, a whole step is one wave
)
def test_the_queue_reaches_into_later_steps_and_each_wave_is_encoded_once(
    depth, wave, queued, recipe, images, monkeypatch
):
    encoded, waiting, run = [], [], Encoding._run_encoder

    def watched(encoding, items):
        encoded.append(items)
        waiting.append(len(encoding.prefetcher.queue))
        return run(encoding, items)

    monkeypatch.setattr(Encoding, "_run_encoder", watched)
    settings = f"encoders.image.prefetch={depth}", f"train.wave={wave}"
    with trainer_of(recipe, images, FROZEN, *settings) as trainer, trainer.feed() as feed:
        waves, ahead = [], []
        for inputs in feed:
            trainer.step(inputs, feed)
            waves += inputs.items["image"].values()
            ahead.append(len(encoded) - len(waves))
    assert list(map(id, encoded)) == list(map(id, waves))
    assert ahead == queued
    assert max(waiting) == depth - 1


@pytest.mark.parametrize("ranks", [1, 3])
def test_prefetch_changes_nothing_across_evaluations_checkpoints_and_resuming(ranks, recipe, images, shelf, tmp_path):
    shared = [
        images,
        FROZEN,
        f"data.eval={shelf.data}",
        "train.eval_every=2",
        "train.save_every=1",
        "train.decay=constant",
    ]
    shared += [
        "train.warmup=0",
        *["encoders.image.layout={ranks: 0-1, replicate: 1}", "llm.layout.ranks=[2]"] * (ranks > 1),
    ]
    plain = motley.train(recipe, [*shared, "train.steps=6"], nproc=ranks, reporter=Silent())
    for steps in (4, 6):
        overrides = [*shared, "encoders.image.prefetch=2", f"output={tmp_path / 'ahead'}", f"train.steps={steps}"]
        ahead = motley.train(recipe, overrides, nproc=ranks, reporter=Silent())
    for key in ("loss", "grad_norm", "eval_loss"):
        assert [line.get(key) for line in ahead.metrics] == [line.get(key) for line in plain.metrics]


def test_an_error_in_a_prefetched_encode_ends_the_run_and_its_workers(recipe, images, monkeypatch):
    run = Encoding._run_encoder
    monkeypatch.setattr(Encoding, "_run_encoder", lambda own, items: 1 / 0 if own.prefetcher.queue else run(own, items))
    with pytest.raises(ZeroDivisionError):
        motley.train(recipe, [images, FROZEN, "encoders.image.prefetch=2", "data.workers=2"], reporter=Silent())
    assert multiprocessing.active_children() == []
