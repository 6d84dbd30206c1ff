"""Runs with a feature cache, and their comparison with runs that have none."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from motley.engine.feature_cache.store import FeatureStore
from motley.engine.input import items
from motley.engine.logging.reporter import Silent
from motley.engine.runtime.world import join
from motley.engine.step.encoding import Encoding
from motley.engine.trainer import Trainer
from tests import tiny
from tests.oracle import error, trainer_of

IMAGES, CLIPS = sum(tiny.IMAGE_COUNTS), sum(tiny.CLIP_COUNTS)
OFF = "encoders.image.cache=null"


def entries(cache):
    return sorted(cache.glob("*/*/*"))


@contextmanager
def spied(owner, name):
    with patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as spy:
        yield spy


def steps_of(trainer):
    """Each step's loss and raw gradients, and what the cache and the encoder did in all."""
    metrics, gradients = [], {}

    def observe():
        trained = (weight for part in trainer.optimizer.parts for weight in part.trained)
        gradients.update({(len(metrics), weight.name): weight.gradient().cpu().numpy().copy() for weight in trained})

    with spied(Encoding, "_run_encoder") as encoded, spied(items, "_read_pieces") as decoded, trainer.feed() as feed:
        for inputs in feed:
            metrics.append(trainer.step(inputs, feed, observe))
    trainer.rank.caches.finish(trainer.reporter)
    counts = tuple(sum(line.get(name, 0) for line in metrics) for name in ("cache_hits", "cache_misses"))
    calls = {"encoded": encoded.call_count, "decoded": decoded.call_count}
    return SimpleNamespace(losses=[line["loss"] for line in metrics], gradients=gradients, counts=counts, **calls)


def run(recipe, *overrides):
    with trainer_of(recipe, *overrides) as trainer:
        return steps_of(trainer)


def assert_same(got, expected, within=1e-5):
    assert got.losses == pytest.approx(expected.losses, rel=within)
    assert got.gradients.keys() == expected.gradients.keys()
    for name, wanted in expected.gradients.items():
        assert error(torch.from_numpy(got.gradients[name]), torch.from_numpy(wanted)) <= within, name


def cold_warm_and_at_odds(job, launch_info):
    """In the last run, each of two ranks is blind to a part of the cache, as if it had looked too early."""
    read = FeatureStore.read

    def patchy(store, key, rows):
        return None if launch_info.rank < 2 and int(key, 16) % 3 == launch_info.rank else read(store, key, rows)

    with join(job.recipe.train, launch_info) as world:
        runs = [steps_of(Trainer(job, world, Silent())) for _ in range(2)]
        with patch.object(FeatureStore, "read", patchy):
            runs.append(steps_of(Trainer(job, world, Silent())))
        return runs
