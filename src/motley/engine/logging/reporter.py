"""Where a task says what it is doing."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TextIO

from motley.errors import counted, printable
from motley.lifetime import stop_if_closed

QUIET = 10  # seconds between two lines on indexing


def say(text: str, stream: TextIO) -> None:
    """Write one line, which may quote users' data."""
    with stop_if_closed(stream):
        print(printable(text), file=stream, flush=True)


class Reporter:
    """Plain lines. A reporter is copied to the first rank's process, so it must pickle until it is first used."""

    _said: float | None = None  # when indexing began, or was last reported

    def note(self, text: str) -> None:
        say(text, sys.stdout)

    def warn(self, text: str) -> None:
        say(f"warning: {text}", sys.stderr)

    def table(self, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        for row in (header, *rows):
            self.note("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())

    def indexing(self, share: float, rows: int) -> None:
        """`finish` is called at the end."""
        now = time.monotonic()
        if self._said is None:
            self._said = now
        elif now - self._said > QUIET:
            self._said = now
            self.note(f"Indexing: {share:.0%}, {counted(rows, 'row')}")

    def step(self, metrics: Mapping[str, Any], steps: int) -> None:
        self.note(f"step {metrics['step']}/{steps}  {describe(metrics)}")

    def finish(self) -> None:
        """No more steps or rows will come."""


class Silent(Reporter):
    def note(self, text: str) -> None:
        pass

    def warn(self, text: str) -> None:
        pass


class Deferring(Reporter):
    """Keeps another reporter's first exception for later, and is silent from then on, so that a run can save first."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self.failure: Exception | None = None

    def note(self, text: str) -> None:
        self._pass_on(self._reporter.note, text)

    def warn(self, text: str) -> None:
        self._pass_on(self._reporter.warn, text)

    def step(self, metrics: Mapping[str, Any], steps: int) -> None:
        self._pass_on(self._reporter.step, metrics, steps)

    def finish(self) -> None:
        self._pass_on(self._reporter.finish)

    def _pass_on(self, method: Callable[..., None], *arguments: Any) -> None:
        if self.failure is None:
            try:
                method(*arguments)
            except Exception as error:
                self.failure = error


def describe(metrics: Mapping[str, Any]) -> str:
    shown = {
        "loss": "loss {:.4f}",
        "grad_norm": "grad norm {:.3g}",
        "lr": "lr {:.2e}",
        "tokens_per_s": "{:,.0f} tokens/s",
        "eval_loss": "eval loss {:.4f}",
    }
    return "  ".join(form.format(metrics[name]) for name, form in shown.items() if name in metrics)
