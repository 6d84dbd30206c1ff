"""Which checkpoints a run keeps, when the rolling one is due, and how much of the disk they take.

A rolling checkpoint is written by the clock, or for its held-out loss. It is removed once a newer one is whole, unless
it is the best. All others are lasting.
"""

import shutil
import time
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from motley import durable
from motley.engine.checkpoint.best import best_folder
from motley.engine.checkpoint.format import Checkpoint, Damaged, newest_first
from motley.engine.step.optimizer import update_rule
from motley.errors import MotleyError, counted, in_bytes
from motley.models.assembly import Assembly
from motley.models.blueprint import whole
from motley.models.part_spec import PartSpec
from motley.recipe import Train

TIME_MARGIN = 0.9  # of `train.save_minutes`, since the length of the first save is not known beforehand
WEIGHT_BYTES = 4  # weights are stored in fp32


class RollingTimer:
    """Says when a checkpoint must begin, if the last one is never to be older than `train.save_minutes`."""

    def __init__(self, minutes: float) -> None:
        self.limit = 60 * minutes  # seconds; 0 means never
        self._save_began = time.monotonic()
        self._last_asked = self._save_began
        self._save_seconds = 0.0  # how long the last save took
        self._saving = False

    def save_begins(self) -> None:
        self._save_began = time.monotonic()
        self._saving = True

    def save_ends(self) -> None:
        self._save_seconds = time.monotonic() - self._save_began
        self._saving = False

    def due(self) -> bool:
        """Whether to save now. It is asked once a step, and learns the length of a step from that."""
        now = time.monotonic()
        step_seconds = now - self._last_asked
        self._last_asked = now
        if not self.limit or self._saving:
            return False
        age = now - self._save_began
        if age < 2 * self._save_seconds:  # a disk too slow for the limit still leaves half of the time to training
            return False
        # The device may still be at work on this step, so the next chance is up to two steps away.
        return age + 2 * step_seconds + self._save_seconds >= TIME_MARGIN * self.limit


def prune(run: Path, keep: int | None) -> None:
    """Removes outdated rolling checkpoints, and all but the last `keep` others. The best on held-out data stays."""
    folders = newest_first(run)
    lasting = [folder for folder in folders if not _is_rolling(folder)]
    kept = {*folders[:1], *lasting[:keep], best_folder(run)}
    for folder in folders:
        if folder not in kept:
            renamed = folder.rename(durable.draft_of(folder))  # so that half a checkpoint never has a real name
            shutil.rmtree(renamed, ignore_errors=True)


def _is_rolling(folder: Path) -> bool:
    try:
        return Checkpoint(folder).rolling
    except Damaged:
        return False


def checkpoint_bytes(assembly: Assembly) -> int:
    """The most that one checkpoint takes, apart from headers and scalars. Frozen pretrained weights are not stored."""
    total = 0
    for part in assembly.parts().values():
        parameters = dict(part.skeleton().named_parameters())
        trained = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        stores_frozen = part.train == "full" or not part.pretrained
        stored = parameters if stores_frozen else trained
        total += WEIGHT_BYTES * sum(parameter.numel() for parameter in stored.values())
        total += _rule_state_bytes(part, trained, assembly.recipe.train)
    return total


class _MetaWeight:
    """A whole weight that has a shape and takes no memory."""

    def __init__(self, name: str, shape: torch.Size) -> None:
        self.name = name
        self.shape = tuple(shape)
        self.box = whole(shape)

    def value(self) -> Tensor:
        return torch.empty(self.shape, device="meta")

    def gradient_as_held(self) -> Tensor:
        return self.value()

    def rounded(self) -> None:
        return None


def _rule_state_bytes(part: PartSpec, parameters: Mapping[str, Tensor], settings: Train) -> int:
    """The size of the state that the recipe's update rule would keep for these parameters, whatever that state is."""
    weights = [
        _MetaWeight(f"{part.name}.{part.blueprint.stable_name(name)}", parameter.shape)
        for name, parameter in parameters.items()
    ]
    rule = update_rule(part, weights, settings)
    return sum(tensor.nbytes for weight in weights for tensor in rule.state(weight).sharded.values())


def further_checkpoints(run: Path, settings: Train, done: int, steps: int, evaluates: bool) -> int:
    """How many more checkpoints than now will be on the disk at the fullest moment, while the last is written."""
    present = newest_first(run)
    if present and done >= steps:
        return 0
    lasting = sum(not _is_rolling(folder) for folder in present)
    if settings.save_every:  # those that are still to come before the last step
        lasting += max(steps - 1, 0) // settings.save_every - done // settings.save_every
    if settings.keep_checkpoints:
        lasting = min(lasting, settings.keep_checkpoints)

    at_fullest = lasting + 1  # with the last
    has_rolling = settings.save_minutes > 0 and settings.save_every != 1 and steps - done > 1
    if has_rolling:
        at_fullest += 1
    evaluates_on_the_way = evaluates and 0 < settings.eval_every < steps
    saves_all_evaluated = settings.save_every and settings.eval_every % settings.save_every == 0
    if evaluates_on_the_way and (settings.keep_checkpoints or not saves_all_evaluated):
        at_fullest += 1  # the best may be one that would otherwise be gone
    return max(at_fullest - len(present), 1)


def check_room(run: Path, each: int, count: int) -> str:
    """Refuses a disk without room for `count` more checkpoints of `each` bytes. Returns the figures in words."""
    free = shutil.disk_usage(run).free
    figures = f"A checkpoint takes {in_bytes(each)}, and the run needs room for {counted(count, 'more checkpoint')}"
    if count * each <= free:
        return f"{figures}; {in_bytes(free)} are free"
    fewer = ", or keep fewer with train.keep_checkpoints, train.save_every and train.save_minutes" if count > 1 else ""
    raise MotleyError(
        f"output: the disk that holds {run} is too small. {figures}, {in_bytes(count * each)} in all, but only "
        f"{in_bytes(free)} are free. Free some space or choose another output{fewer}"
    )
