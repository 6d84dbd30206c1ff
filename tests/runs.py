"""Training a run in a test, and comparing two runs."""

import torch

import motley
from motley.engine.inference import Run
from motley.engine.logging.reporter import Silent
from tests.oracle import error


def weights_of(run):
    with Run(run, ["train.device=cpu"]).loaded() as model:
        return {name: torch.cat([w.value().flatten() for w in part.weights]) for name, part in model.rank.parts.items()}


def assert_same_weights(run, other, within=1e-5):
    expected = weights_of(other)
    for name, weights in weights_of(run).items():
        assert error(weights, expected[name]) <= within, name


def train(recipe, *overrides, **options):
    return motley.train(recipe, overrides, reporter=Silent(), **options)
