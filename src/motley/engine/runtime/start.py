"""Where a task's ranks come from: torchrun, new processes, or this one alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from motley.engine.logging.reporter import Reporter, Silent
from motley.engine.runtime import launch
from motley.engine.runtime.launch_info import LaunchInfo
from motley.errors import MotleyError
from motley.lifetime import end_with_torchrun

Result = TypeVar("Result")


@dataclass(frozen=True)
class Start:
    ranks: int
    launch_info: LaunchInfo | None  # under torchrun
    reporter: Reporter  # silent on all of its ranks but the first

    @staticmethod
    def of(nproc: int | None, reporter: Reporter | None, default: int = 1) -> "Start":
        """New processes begin their imports at once."""
        end_with_torchrun()
        launch_info = LaunchInfo.from_torchrun()
        if launch_info and nproc is not None:
            raise MotleyError("--nproc: torchrun has started the ranks already; leave it out")
        if nproc is not None and nproc < 1:
            raise MotleyError(f"--nproc: must be at least 1, not {nproc}")
        if (ranks := launch_info.size if launch_info else nproc or default) > 1 and not launch_info:
            launch.warm_up()
        return Start(ranks, launch_info, Silent() if launch_info and launch_info.rank else reporter or Reporter())

    @property
    def local_size(self) -> int:
        return self.launch_info.local_size if self.launch_info else self.ranks

    def run(self, work: Callable[[LaunchInfo], Result]) -> Result:
        return work(self.launch_info) if self.launch_info else launch.launch(work, self.ranks)
