"""Where a task's ranks come from: torchrun, new processes, or this one alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from motley.engine import launch
from motley.engine.report import Reporter, Silent
from motley.engine.seating import Seating
from motley.errors import MotleyError
from motley.lifetime import end_with_torchrun

Result = TypeVar("Result")


@dataclass(frozen=True)
class Start:
    ranks: int
    seating: Seating | None  # under torchrun
    reporter: Reporter  # silent on all of its ranks but the first

    @staticmethod
    def of(nproc: int | None, reporter: Reporter | None, default: int = 1) -> "Start":
        """New processes begin their imports at once."""
        end_with_torchrun()
        seating = Seating.from_torchrun()
        if seating and nproc is not None:
            raise MotleyError("--nproc: torchrun has started the ranks already; leave it out")
        if nproc is not None and nproc < 1:
            raise MotleyError(f"--nproc: must be at least 1, not {nproc}")
        if (ranks := seating.size if seating else nproc or default) > 1 and not seating:
            launch.warm_up()
        return Start(ranks, seating, Silent() if seating and seating.rank else reporter or Reporter())

    @property
    def local_size(self) -> int:
        return self.seating.local_size if self.seating else self.ranks

    def run(self, work: Callable[[Seating], Result]) -> Result:
        return work(self.seating) if self.seating else launch.launch(work, self.ranks)
