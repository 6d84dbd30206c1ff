"""Where a task says what it is doing."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TextIO

from motley.errors import counted, printable
from motley.lifetime import stop_if_closed

PROGRESS_INTERVAL = 10  # seconds between two lines on indexing or answering
SHOWN_METRICS = {
    "loss": "loss {:.4f}",
    "margin": "margin {:.3g}",
    "accuracy": "accuracy {:.0%}",
    "grad_norm": "grad norm {:.3g}",
    "lr": "lr {:.2e}",
    "tokens_per_s": "{:,.0f} tokens/s",
    "eval_loss": "eval loss {:.4f}",
    "eval_accuracy": "eval accuracy {:.1%}",
}


def say(text: str, stream: TextIO) -> None:
    """Writes one line. It may quote users' data, so what a terminal would act on is escaped."""
    with stop_if_closed(stream):
        print(printable(text), file=stream, flush=True)


class Reporter:
    """Tells the user of a task's progress, in plain lines. Subclasses show it in other ways.

    A reporter is copied to the first rank's process, so it must pickle until it is first used.
    """

    _progress_reported: float | None = None  # when such work began, or was last reported

    def note(self, text: str) -> None:
        say(text, sys.stdout)

    def warn(self, text: str) -> None:
        say(f"warning: {text}", sys.stderr)

    def table(self, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        for row in (header, *rows):
            self.note("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())

    def indexing(self, share: float, rows: int) -> None:
        """Indexing has read this share of a file, and so many rows. `finish` is called at its end."""
        self._now_and_then(f"Indexing: {share:.0%}, {counted(rows, 'row')}")

    def progress(self, label: str, done: int, total: int) -> None:
        """A pass over some samples, which `label` names, has done so many. It ends with all done, or with `finish`."""
        if done < total:
            self._now_and_then(f"{label}: {done:,}/{total:,}")
        else:
            self._progress_reported = None
            self.note(f"{label}: {done:,}/{total:,}")

    def _now_and_then(self, text: str) -> None:
        now = time.monotonic()
        if self._progress_reported is None:
            self._progress_reported = now
        elif now - self._progress_reported > PROGRESS_INTERVAL:
            self._progress_reported = now
            self.note(text)

    def step(self, metrics: Mapping[str, Any], steps: int) -> None:
        """A step is done, of `steps` in all."""
        self.note(f"step {metrics['step']}/{steps}  {describe(metrics)}")

    def finish(self) -> None:
        """No more steps or rows will come."""


class Silent(Reporter):
    """Says nothing. All ranks but the first have one."""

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

    def progress(self, label: str, done: int, total: int) -> None:
        self._pass_on(self._reporter.progress, label, done, total)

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
    """A step's main metrics, for one line of the terminal."""
    return "  ".join(form.format(metrics[name]) for name, form in SHOWN_METRICS.items() if name in metrics)
