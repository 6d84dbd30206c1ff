"""The learning rate's schedule: a linear warm-up, then a decay."""

import math

from motley.recipe import Train


def lr_factor(settings: Train, update: int, steps: int) -> float:
    """The share of the peak learning rate for the update with this number, counted from 0."""
    warmup = _warmup_steps(settings.warmup, steps)
    if update < warmup:
        return (update + 1) / warmup
    progress = min((update - warmup) / max(steps - warmup, 1), 1.0)
    return settings.decay_to + (1 - settings.decay_to) * _decayed(settings.decay, progress)


def _warmup_steps(warmup: float, steps: int) -> int:
    """`train.warmup` is a share of the run if it is below 1, and else a number of steps."""
    if warmup >= 1:
        return int(warmup)
    return math.ceil(round(warmup * steps, 6))  # rounded first, since 0.07 * 100 is a little over 7


def _decayed(decay: str, progress: float) -> float:
    """Falls from 1 to 0 as `progress` goes from 0 to 1, unless the rate is constant."""
    if decay == "cosine":
        return (1 + math.cos(math.pi * progress)) / 2
    if decay == "linear":
        return 1 - progress
    return 1.0
