"""Where a task's ranks come from: torchrun, new processes, or this one alone."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from motley import hub
from motley.engine.logging.reporter import Reporter, Silent
from motley.engine.runtime import launch
from motley.engine.runtime.hub_relay import HubRelay
from motley.engine.runtime.launch_info import LaunchInfo
from motley.errors import MotleyError
from motley.lifetime import end_with_torchrun

Result = TypeVar("Result")


@dataclass(frozen=True)
class Start:
    """How many ranks a task has, and who starts them."""

    ranks: int
    launch_info: LaunchInfo | None  # of this process, if torchrun has started it
    reporter: Reporter  # silent on all of torchrun's ranks but the first

    @staticmethod
    def of(nproc: int | None, reporter: Reporter | None, default: int = 1) -> "Start":
        """Without torchrun there are `nproc` ranks, or else `default`. New processes begin their imports at once."""
        end_with_torchrun()
        reporter = reporter or Reporter()
        launch_info = LaunchInfo.from_torchrun()
        if launch_info:
            if nproc is not None:
                raise MotleyError("--nproc: torchrun has started the ranks already; leave it out")
            return Start(launch_info.size, launch_info, reporter if launch_info.rank == 0 else Silent())
        if nproc is not None and nproc < 1:
            raise MotleyError(f"--nproc: must be at least 1, not {nproc}")
        ranks = nproc or default
        if ranks > 1:
            launch.warm_up()
        return Start(ranks, None, reporter)

    @property
    def local_size(self) -> int:
        """The number of ranks on this machine."""
        return self.launch_info.local_size if self.launch_info else self.ranks

    def preparing(self) -> AbstractContextManager[None]:
        """Each of torchrun's ranks prepares the job for itself, inside this."""
        return hub.relayed(self._hub_relay) if self._hub_relay else nullcontext()

    @cached_property
    def _hub_relay(self) -> HubRelay | None:
        return HubRelay(self.launch_info) if self.launch_info and self.ranks > 1 else None

    def run(self, work: Callable[[LaunchInfo], Result], plugin_names: Sequence[str] | None = None) -> Result:
        """Runs `work` on every rank. New processes first import the plugins, which this one has imported already."""
        if self.launch_info:
            return work(self.launch_info)
        return launch.launch(work, self.ranks, plugin_names)
