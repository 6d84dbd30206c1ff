"""Progress on a terminal."""

import sys
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import IO, Any, TextIO, cast

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskProgressColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.table import Table
from rich.text import Text

from motley.engine.logging.reporter import Reporter, describe, say
from motley.errors import counted, printable
from motley.lifetime import stop_if_closed

REDRAWN = 0.1  # seconds between two drawings of the indexing bar


class Aside(Reporter):
    """Keeps standard output free for a result that programs read."""

    def note(self, text: str) -> None:
        say(text, sys.stderr)


class _Terminal:
    """A terminal that may be closed while Motley draws on it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with stop_if_closed(self._stream):
            self._stream.write(text)
            self._stream.flush()
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class LiveReporter(Reporter):
    def __init__(self) -> None:
        self._live: tuple[Live, Progress] | None = None
        self._drawn = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return LiveReporter, ()

    @cached_property
    def _console(self) -> Console:
        return Console(file=cast(IO[str], _Terminal(sys.stdout)), markup=False, highlight=False, emoji=False)

    def note(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True)

    def warn(self, text: str) -> None:
        self._console.print(Text.assemble(("warning: ", "yellow"), printable(text)), soft_wrap=True)

    def table(self, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        table = Table(*header, box=box.SIMPLE_HEAD)
        for row in rows:
            table.add_row(*map(printable, row))
        self._console.print(table)

    def indexing(self, share: float, rows: int) -> None:
        if self._live is None:  # without a thread of its own, since indexing forks
            columns = ("Indexing", BarColumn(), TaskProgressColumn(), "{task.description}", TimeRemainingColumn())
            bar = Progress(*columns, console=self._console)
            self._live = Live(bar, console=self._console, auto_refresh=False, transient=True), bar
            bar.add_task("", total=1)
            self._live[0].start()
        live, bar = self._live
        bar.update(bar.task_ids[0], completed=share, description=counted(rows, "row"))
        if (now := time.monotonic()) - self._drawn > REDRAWN:
            self._drawn = now
            live.refresh()

    def step(self, metrics: Mapping[str, Any], steps: int) -> None:
        if self._live is None:
            columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "left", TimeRemainingColumn())
            self._live = Live(console=self._console), Progress(*columns, console=self._console)
            self._live[1].add_task("", total=steps, completed=metrics["step"])
            self._live[0].start()
        live, bar = self._live
        bar.update(bar.task_ids[0], completed=metrics["step"])
        live.update(Group(bar, Text(describe(metrics))))
        if "eval_loss" in metrics:
            self.note(f"step {metrics['step']}: eval loss {metrics['eval_loss']:.4f}")

    def finish(self) -> None:
        if self._live:
            self._live[0].stop()
        self._live = None
        self._console.show_cursor()  # the first rank, which hid it, may have been ended before it could


def terminal_reporter(aside: bool) -> Reporter:
    return Aside() if aside else LiveReporter() if sys.stdout.isatty() else Reporter()
