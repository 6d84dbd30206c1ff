"""Checks of a whole run on the GPU."""

import pytest
import torch

from tests.oracle import error, first_step, trainer_of

GPU = "train.device=cuda"


def assert_agrees_with_the_cpu(recipe, overrides, loss_within, gradients_within):
    with trainer_of(recipe, *(o for o in overrides if "precision" not in o)) as trainer:
        expected_metrics, expected = first_step(trainer)
    with trainer_of(recipe, GPU, *overrides) as trainer:
        metrics, gradients = first_step(trainer)
    assert metrics["loss"] == pytest.approx(expected_metrics["loss"], rel=loss_within)
    largest = max(gradient.norm() for gradient in expected.values())
    errors = {
        name: error(gradients[name], wanted) for name, wanted in expected.items() if wanted.norm() > 1e-6 * largest
    }
    print(f"worst of {len(errors)}:", max((size, name) for name, size in errors.items()))
    assert max(errors.values()) <= gradients_within


def assert_steps_run_freely(trainer):
    """After the first step, none compiles or waits for the device, though their sizes differ widely."""
    with trainer.feed() as feed:
        tokens = [trainer.step(next(feed), feed)["tokens"]]
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.compiler.set_stance("fail_on_recompile"):
                tokens += [trainer.step(inputs, feed)["tokens"] for inputs in feed]
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert len(set(tokens)) > 5
    assert max(tokens) > 10 * min(tokens)
