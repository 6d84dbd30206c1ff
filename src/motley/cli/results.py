"""What the commands print when they are done."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from motley.data.conversation import NOUNS
from motley.errors import counted, printable

if TYPE_CHECKING:
    from motley.engine.input.summary import Distribution, Summary
    from motley.tasks.demo import Demo
    from motley.tasks.evaluate import Scores
    from motley.tasks.export import Exported
    from motley.tasks.inspect import Segment, View
    from motley.verification.comparison import Comparison, Difference

STYLES = {"context": "", "supervised": "bold green", "image": "cyan", "audio": "magenta"}


def plain_console(aside: bool = False) -> Console:
    console = Console(stderr=aside, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 160
    return console


def _segment_text(segment: "Segment") -> Text:
    """Special tokens are underlined. Text that only spells one stands in ‹ ›."""
    if segment.kind in NOUNS:
        return Text(f"<{segment.kind}: {counted(segment.tokens, 'token')}>", STYLES[segment.kind])
    text, done = Text(style=STYLES[segment.kind]), 0
    for start, stop in sorted(segment.special + segment.spelled):
        text.append(printable(segment.text[done:start]))
        mark = printable(segment.text[start:stop])
        text.append(Text(f"‹{mark}›") if (start, stop) in segment.spelled else Text(mark, "underline"))
        done = stop
    return text.append(printable(segment.text[done:]))


def show_view(view: "View") -> None:
    console, text = plain_console(), Text()
    for segment in view.segments:
        bracketed = segment.kind == "supervised" and not console.color_system
        text.append("⟦" * bracketed)
        text.append(_segment_text(segment))
        text.append("⟧" * bracketed)
    total = sum(segment.tokens for segment in view.segments)
    legend = "; ‹ › stands around text that only looks like a special token" if view.spelled else ""
    heading = Text(f"\n{printable(view.place)}: {counted(total, 'token')}{legend}", "dim")
    console.print(heading, text, sep="\n", soft_wrap=True)


def show_summary(summary: "Summary", aside: bool) -> None:
    def spread(own: "Distribution") -> str:
        return f"least {own.least:,}, median {own.median:,}, 95% up to {own.p95:,}, most {own.most:,}"

    lines = [("samples", f"{summary.samples:,}")]
    lines += [("  drawn", f"{share:.1%} from {printable(path)}") for path, share in summary.mixture]
    lines += [("tokens", f"{summary.lengths.total:,}, of which {summary.supervised:,} supervised")]
    lines += [("  in a sample", spread(summary.lengths))]
    for name, (kind, rows) in summary.items.items():
        lines += [(f"encoders.{name}", counted(rows.count, NOUNS[kind]))]
        lines += [("  tokens of one", spread(rows))] * bool(rows.count)
    lines += [("truncated", f"{summary.truncated:,}"), ("skipped", f"{sum(summary.skipped.values()):,}")]
    lines += [(f"  {reason}", f"{count:,}") for reason, count in summary.skipped.items()]
    lines += [(label, printable(text)) for label, text in summary.omissions.lines()]
    packs = f"{summary.packs_a_step:.1f} a step on one replica, {summary.pack_fill:.0%} full"
    table = Table(box=None, show_header=False, padding=(0, 2, 0, 0))
    for line in [*lines, ("packs", f"{packs} (train.micro_tokens {summary.micro_tokens:,})")]:
        table.add_row(*map(Text, line))
    plain_console(aside).print("", table, sep="")


def show_scores(scores: "Scores") -> None:
    print(f"Held out: {counted(scores.samples, 'sample')}, loss {scores.loss:.4f}")
    shares = [("exact match", scores.exact_match), ("  with media shuffled", scores.shuffled_exact_match)]
    shares += [("word error rate", scores.word_error_rate), ("  with media shuffled", scores.shuffled_word_error_rate)]
    for label, share in shares:
        if share is not None:
            print(f"  {label:<22}{share:7.1%}")


def show_export(exported: "Exported") -> None:
    classes = ", ".join(exported.classes)
    cut = f" with the LLM's first {counted(exported.checked_layers, 'layer')}" if exported.checked_layers else ""
    print(f"Exported {classes} to {exported.folder}; reloaded{cut}, its outputs differ by {exported.difference:.1e}")
    if reason := exported.needs_motley:
        print(f"No stock class fits ({reason}). transformers' Auto classes load it after `import motley`.")
    else:
        print("Stock transformers loads it, without Motley.")


def _short(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def show_demo(demo: "Demo") -> None:
    from motley.tasks.demo import QUESTION

    show_export(demo.exported)
    print()
    show_scores(demo.scores)
    command = ["motley", "generate", _short(demo.run), "--image", _short(demo.example), "--prompt", QUESTION]
    print(f"\nThe recipe is {_short(demo.recipe)}. Ask the model yourself:\n  {shlex.join(command)}")


def show_comparison(comparison: "Comparison") -> None:
    from motley.verification.comparison import Kind

    def judged(difference: "Difference") -> Text:
        return Text(f"{difference.size:.1e} {'✓' if difference.ok else '✗'}", "green" if difference.ok else "bold red")

    steps = Table("step", "loss, one process", "loss, layout", "difference", "gradient norm", box=box.SIMPLE_HEAD)
    by_step = zip(comparison.losses, comparison.of(Kind.LOSS), comparison.of(Kind.NORM), strict=True)
    for (one, other), loss, norm in by_step:
        steps.add_row(str(loss.step), f"{one:.7f}", f"{other:.7f}", judged(loss), judged(norm))
    parts = Table("module", "raw gradients", "updates", "furthest off", box=box.SIMPLE_HEAD)
    for part, gradient in comparison.gradients.items():
        update = comparison.updates[part]
        worst = max(gradient, update, key=lambda difference: difference.excess)
        where = f"{worst.weight.removeprefix(f'{part}.')}, step {worst.step}" if worst.size else "-"
        parts.add_row(part, judged(gradient), judged(update), where)

    if comparison.ok:
        verdict = "✓ The layout gives the result of one process", "bold green"
    else:
        verdict = "✗ The layout differs from one process", "bold red"
    worst = comparison.worst
    what = f"the {worst.kind} of {worst.weight}" if worst.weight else f"the {worst.kind}"
    figures = f"at worst, {what} differs by {worst.size:.1e} in step {worst.step}, and {worst.limit:.1e} is allowed"
    console = plain_console()
    console.print(steps, parts)
    console.print(Text.assemble(verdict, f": {figures}."))
    if worst.rounding is not None:
        console.print(f"  Changing the weights in their last bit moves that gradient by {worst.rounding:.1e}.")
