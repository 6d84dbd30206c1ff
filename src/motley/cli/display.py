"""Progress on a terminal."""

import math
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

REDRAW_SECONDS = 0.1  # between two drawings of the indexing bar


class StderrReporter(Reporter):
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
    """Draws progress bars, one at a time: for indexing, then for training or answering."""

    def __init__(self, to_stderr: bool = False) -> None:
        self._to_stderr = to_stderr
        self._live: tuple[Live, Progress] | None = None
        self._last_drawn = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        """A rank's process gets a new reporter, since a console cannot be pickled."""
        return LiveReporter, (self._to_stderr,)

    @cached_property
    def _console(self) -> Console:
        stream = sys.stderr if self._to_stderr else sys.stdout
        return Console(file=cast(IO[str], _Terminal(stream)), markup=False, highlight=False, emoji=False)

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
        live, bar = self._live or self._start_indexing_bar()
        bar.update(bar.task_ids[0], completed=share, description=counted(rows, "row"))
        now = time.monotonic()
        if now - self._last_drawn > REDRAW_SECONDS:
            self._last_drawn = now
            live.refresh()

    def progress(self, label: str, done: int, total: int) -> None:
        live, bar = self._live or self._start_counting_bar(label, total)
        bar.update(bar.task_ids[0], completed=done)
        live.refresh()
        if done == total:
            self.finish()

    def step(self, metrics: Mapping[str, Any], steps: int) -> None:
        live, bar = self._live or self._start_training_bar(metrics["step"], steps)
        bar.update(bar.task_ids[0], completed=metrics["step"])
        live.update(Group(bar, Text(describe(metrics))))
        if "eval_loss" in metrics:
            self.note(f"step {metrics['step']}: eval loss {metrics['eval_loss']:.4f}")

    def finish(self) -> None:
        if self._live:
            live, _ = self._live
            live.stop()
        self._live = None
        self._console.show_cursor()  # the first rank, which hid it, may have been ended before it could show it

    def _start_indexing_bar(self) -> tuple[Live, Progress]:
        columns = ("Indexing", BarColumn(), TaskProgressColumn(), "{task.description}", TimeRemainingColumn())
        bar = Progress(*columns, console=self._console)
        bar.add_task("", total=1)
        # Indexing forks, so this bar must not refresh itself from a thread.
        live = Live(bar, console=self._console, auto_refresh=False, transient=True)
        self._live = live, bar
        live.start()
        return self._live

    def _start_counting_bar(self, label: str, total: int) -> tuple[Live, Progress]:
        columns = (label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "left", TimeRemainingColumn())
        bar = Progress(*columns, console=self._console, speed_estimate_period=math.inf)  # a batch may take minutes
        bar.add_task("", total=total)
        live = Live(bar, console=self._console, auto_refresh=False)  # data workers may be forked meanwhile
        self._live = live, bar
        live.start()
        return self._live

    def _start_training_bar(self, step: int, steps: int) -> tuple[Live, Progress]:
        columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "left", TimeRemainingColumn())
        bar = Progress(*columns, console=self._console)
        bar.add_task("", total=steps, completed=step)
        live = Live(console=self._console)
        self._live = live, bar
        live.start()
        return self._live


def terminal_reporter(to_stderr: bool) -> Reporter:
    """Progress bars on a terminal, and plain lines anywhere else."""
    if to_stderr:
        return LiveReporter(to_stderr) if sys.stderr.isatty() else StderrReporter()
    return LiveReporter() if sys.stdout.isatty() else Reporter()
