"""What the feed saves a large job: steps that run twice, and arrays in each worker."""

import json
import multiprocessing
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from motley.data.index.reader import Index
from motley.engine.input.feed import Feed
from motley.engine.step.executor import Executor
from tests import tiny, videos
from tests.oracle import trainer_of
from tests.runs import train

BAD = [3, 4, 8, 9, 10, 11, 16]  # with three samples a step: none of the first, and all of the fourth
SKIPPING = ["data.on_bad_sample=skip", "data.max_bad_share=1", "train.batch_size=3"]


@pytest.fixture
def data(tmp_path):
    """Eighteen samples with an image each, of which the bad ones are cut short after their header."""
    rows = []
    for number in range(18):
        image = Path(tiny.noise(tmp_path / f"{number}.jpg", number, size=(64, 64)))
        if number in BAD:
            image.write_bytes(image.read_bytes()[:1200])
        rows.append(tiny.chat("<image>what is this", tiny.WORDS[number], images=[str(image)]))
    return tiny.write_rows(tmp_path / "data.jsonl", rows)


@pytest.fixture
def ran(monkeypatch):
    """The samples of each pass over a step."""
    passes, run = [], Executor.run

    def counted(executor, step, feed=None):
        passes.append(step.samples.tolist())
        return run(executor, step, feed)

    monkeypatch.setattr(Executor, "run", counted)
    return passes


@pytest.mark.parametrize("workers", [0, 2])
def test_a_step_with_a_bad_image_runs_once_and_gives_what_a_second_pass_would(
    workers, recipe, data, ran, tmp_path, monkeypatch
):
    settings = [f"data.train={data}", f"data.workers={workers}", *SKIPPING]
    ahead = train(recipe, *settings)
    assert ran == [[0, 1, 2], [5], [6, 7], [], [12, 13, 14], [15, 17]]
    assert [line["bad_samples"] for line in ahead.metrics] == [0, 2, 1, 3, 0, 1]

    monkeypatch.setattr(Feed, "failures_ahead", lambda feed: {})
    repeating = train(recipe, *settings, f"output={tmp_path / 'repeating'}")
    assert len(ran) == 6 + 10
    for key in ("loss", "grad_norm", "samples", "updated"):
        assert [line[key] for line in ahead.metrics] == [line[key] for line in repeating.metrics]
    listed = [(run.output / "skipped.jsonl").read_text() for run in (ahead, repeating)]
    assert listed[0] == listed[1]
    assert [json.loads(line)["sample"] for line in listed[0].splitlines()] == BAD


@pytest.mark.parametrize(
    ("cores", "with_video", "workers"), [(1, True, 0), (4, False, 3), (12, False, 8), (12, True, 11), (64, True, 16)]
)
def test_a_rank_with_many_cores_starts_more_workers_for_videos(
    cores, with_video, workers, recipe, tmp_path, monkeypatch
):
    monkeypatch.setattr("motley.engine.runtime.world.cores", lambda: cores)
    del recipe["data"]["workers"]
    recipe["train"]["micro_tokens"] = 400
    rows = [tiny.chat("<image>what is this", "red", images=[tiny.noise(tmp_path / "photo.png")])]
    if with_video:
        rows.append(tiny.chat("<video>what is this", "blue", videos=[videos.write(tmp_path / "clip.mp4")]))
    recipe["data"]["train"] = tiny.write_rows(tmp_path / "data.jsonl", rows)
    with trainer_of(recipe) as trainer:
        others = set(multiprocessing.active_children())
        with trainer.feed():
            assert len(set(multiprocessing.active_children()) - others) == workers


def test_only_the_first_batch_of_an_evaluation_can_run_twice(recipe, data, ran):
    train(recipe, f"data.eval={data}", *SKIPPING, "train.steps=1", "train.micro_tokens=20")
    batches = ran[1:]
    assert len(batches) > 4
    assert [sample for batch in batches for sample in batch] == [number for number in range(18) if number not in BAD]


def test_a_step_that_is_planned_again_leaves_nothing_in_the_prefetch_queue(recipe, data, monkeypatch):
    settings = [f"data.train={data}", *SKIPPING, "encoders.image.train=frozen"]
    with trainer_of(recipe, *settings) as trainer, trainer.feed() as feed:
        expected = [trainer.step(inputs, feed)["loss"] for inputs in feed]
    with trainer_of(recipe, *settings, "encoders.image.prefetch=2") as trainer, trainer.feed() as feed:
        assert [trainer.step(inputs, feed)["loss"] for inputs in feed] == expected
        assert trainer.rank.executor.encodings["image"].prefetcher.queue == []


def test_a_worker_inherits_the_arrays_of_sizes(recipe):
    with trainer_of(recipe) as trainer:
        large = Index(trainer.job.train.files * 2000)
        trainer.rank.collator(large, training=True)
    tracemalloc.start()
    large.sizes(np.arange(6))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(large)
