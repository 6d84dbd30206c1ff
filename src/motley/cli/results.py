"""What the commands print when they are done."""

import shlex
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from motley.data.conversation import NOUNS
from motley.errors import counted, printable

if TYPE_CHECKING:
    from motley.engine.eval_scores import Scores
    from motley.engine.input.summary import Distribution, Summary
    from motley.tasks.demo import Demo
    from motley.tasks.export import Exported
    from motley.tasks.inspect import Segment, View
    from motley.verification.comparison import Comparison, Difference

STYLES = {"context": "", "supervised": "bold green", "image": "cyan", "video": "blue", "audio": "magenta"}


def plain_console(to_stderr: bool = False) -> Console:
    """A console that reads no markup into what it prints, since much of that is users' text."""
    console = Console(stderr=to_stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 160
    return console


def view_json(view: "View") -> dict[str, Any]:
    fields: dict[str, Any] = {"text": view.text, "supervised": view.supervised, "media": view.media}
    if view.spelled:
        fields["spelled"] = view.spelled
    return fields


def show_view(view: "View") -> None:
    """Prints a sample. Without colours, supervised text stands in ⟦ ⟧."""
    console = plain_console()
    text = Text()
    for segment in view.segments:
        if segment.kind == "supervised" and not console.color_system:
            text.append(Text.assemble("⟦", _segment_text(segment), "⟧"))
        else:
            text.append(_segment_text(segment))
    total = sum(segment.tokens for segment in view.segments)
    legend = "; ‹ › stands around text that only looks like a special token" if view.spelled else ""
    heading = Text(f"\n{printable(view.place)}: {counted(total, 'token')}{legend}", "dim")
    console.print(heading, text, sep="\n", soft_wrap=True)


def _segment_text(segment: "Segment") -> Text:
    """Special tokens are underlined. Text that only spells one stands in ‹ ›."""
    if segment.kind in NOUNS:
        return Text(f"<{segment.kind}: {counted(segment.tokens, 'token')}>", STYLES[segment.kind])
    text = Text(style=STYLES[segment.kind])
    position = 0
    for start, stop in sorted(segment.special + segment.spelled):
        text.append(printable(segment.text[position:start]))
        token = printable(segment.text[start:stop])
        text.append(Text(f"‹{token}›") if (start, stop) in segment.spelled else Text(token, "underline"))
        position = stop
    return text.append(printable(segment.text[position:]))


def show_summary(summary: "Summary", to_stderr: bool) -> None:
    table = Table(box=None, show_header=False, padding=(0, 2, 0, 0))
    for label, text in _summary_rows(summary):
        table.add_row(Text(label), Text(text))
    plain_console(to_stderr).print("", table, sep="")


def _summary_rows(summary: "Summary") -> Iterator[tuple[str, str]]:
    yield "samples", f"{summary.samples:,}"
    for path, share in summary.mixture:
        yield "  drawn", f"{share:.1%} from {printable(path)}"
    yield "tokens", f"{summary.lengths.total:,}, of which {summary.supervised:,} supervised"
    yield "  in a sample", _quantiles(summary.lengths)
    for name, (kind, item_tokens) in summary.items.items():
        yield f"encoders.{name}", counted(item_tokens.count, NOUNS[kind])
        if item_tokens.count:
            yield "  tokens of one", _quantiles(item_tokens)
    for name, video_tokens in summary.videos.items():
        yield f"encoders.{name}", counted(video_tokens.count, "video")
        yield "  tokens of one", _quantiles(video_tokens)
    yield "truncated", f"{summary.truncated:,}"
    yield "skipped", f"{sum(summary.skipped.values()):,}"
    for reason, count in summary.skipped.items():
        yield f"  {reason}", f"{count:,}"
    for label, text in summary.omissions.lines():
        yield label, printable(text)
    packs = f"{summary.packs_a_step:.1f} a step on one replica, {summary.pack_fill:.0%} full"
    yield "packs", f"{packs} (train.micro_tokens {summary.micro_tokens:,})"


def _quantiles(sizes: "Distribution") -> str:
    return f"least {sizes.least:,}, median {sizes.median:,}, 95% up to {sizes.p95:,}, most {sizes.most:,}"


def scores_json(scores: "Scores") -> dict[str, Any]:
    fields = asdict(scores)
    del fields["before"]
    return fields | {"before": scores_json(scores.before)} if scores.before else fields


def show_scores(scores: "Scores") -> None:
    if scores.before:
        _show_before_and_after(scores)
        return
    print(f"Held out: {counted(scores.samples, 'sample')}, loss {scores.loss:.4f}")
    shares = [
        ("exact match", scores.exact_match),
        ("  with media shuffled", scores.shuffled_exact_match),
        ("word error rate", scores.word_error_rate),
        ("  with media shuffled", scores.shuffled_word_error_rate),
    ]
    for label, share in shares:
        if share is not None:
            print(f"  {label:<22}{share:7.1%}")


def _show_before_and_after(scores: "Scores") -> None:
    from motley.engine.logging.scores import score_table  # it imports the libraries for media

    (_, *columns), rows = score_table(asdict(scores))
    numbers = (Column(name, justify="right") for name in columns)
    table = Table(f"Held out: {counted(scores.samples, 'sample')}", *numbers, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*row)
    plain_console().print(table)


def show_predictions(lines: list[dict[str, Any]], file: Path | None) -> None:
    """Prints the lines, or else what the file that has them holds."""
    from motley.engine.predictions import as_json  # it imports torch

    if file is None:
        print(*map(as_json, lines), sep="\n")
        return
    print(f"Wrote {counted(len(lines), 'line')} to {printable(str(file))}")
    if skipped := sum("skipped" in line for line in lines):
        print(f"  {skipped:,} without an answer; `skipped` says why")
    if cut := sum(line.get("cut", False) for line in lines):
        print(f"  {cut:,} cut off; --max-new-tokens allows longer answers")


def show_export(exported: "Exported") -> None:
    classes = ", ".join(exported.classes)
    cut = f" with the LLM's first {counted(exported.checked_layers, 'layer')}" if exported.checked_layers else ""
    print(f"Exported {classes} to {exported.folder}; reloaded{cut}, its outputs differ by {exported.difference:.1e}")
    if exported.rounding:
        print(f"Rounding to {exported.dtype} moved its logits by {exported.rounding:.1e}; --dtype fp32 avoids that.")
    if exported.quantized and exported.adapter_for:
        print("It trained on a base in nf4, so load the base in nf4 to get the run's model.")
    elif exported.quantized:
        print("LoRA is merged into the 4-bit values that it trained on; llm.quantize=none takes the source's own.")
    if exported.adapter_for:
        print(f"`PeftModel.from_pretrained` loads it onto {exported.adapter_for}, without Motley.")
    elif reason := exported.needs_motley:
        print(f"No stock class fits ({reason}). transformers' Auto classes load it after `import motley`.")
        if exported.plugins:
            print(f"First import the plugins that it needs: {printable(', '.join(exported.plugins))}")
    else:
        print("Stock transformers loads it, without Motley.")


def _short(path: Path) -> str:
    """The path from the working directory, if it lies within that."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def show_demo(demo: "Demo") -> None:
    from motley.tasks.demo import QUESTION

    show_export(demo.exported)
    print()
    show_scores(demo.scores)
    command = ["motley", "generate", _short(demo.run), "--image", _short(demo.example), "--prompt", QUESTION]
    print(f"\nThe recipe is {_short(demo.recipe)}. Ask the model yourself:\n  {shlex.join(command)}")


def show_comparison(comparison: "Comparison") -> None:
    console = plain_console()
    console.print(_steps_table(comparison), _modules_table(comparison))
    if comparison.ok:
        verdict = Text("✓ The layout gives the result of one process", "bold green")
    else:
        verdict = Text("✗ The layout differs from one process", "bold red")
    worst = comparison.worst
    what = f"the {worst.kind} of {worst.weight}" if worst.weight else f"the {worst.kind}"
    figures = f"at worst, {what} differs by {worst.size:.1e} in step {worst.step}, and {worst.limit:.1e} is allowed"
    console.print(Text.assemble(verdict, f": {figures}."))
    if worst.rounding is not None:
        console.print(f"  Changing the weights in their last bit moves that gradient by {worst.rounding:.1e}.")


def _steps_table(comparison: "Comparison") -> Table:
    from motley.verification.comparison import Kind  # it imports torch

    table = Table("step", "loss, one process", "loss, layout", "difference", "gradient norm", box=box.SIMPLE_HEAD)
    by_step = zip(comparison.losses, comparison.of(Kind.LOSS), comparison.of(Kind.NORM), strict=True)
    for (in_one_process, in_layout), loss, norm in by_step:
        table.add_row(str(loss.step), f"{in_one_process:.7f}", f"{in_layout:.7f}", _judged(loss), _judged(norm))
    return table


def _modules_table(comparison: "Comparison") -> Table:
    table = Table("module", "raw gradients", "updates", "furthest off", box=box.SIMPLE_HEAD)
    for part, gradient in comparison.gradients.items():
        update = comparison.updates[part]
        worst = max(gradient, update, key=lambda difference: difference.excess)
        where = f"{worst.weight.removeprefix(f'{part}.')}, step {worst.step}" if worst.size else "-"
        table.add_row(part, _judged(gradient), _judged(update), where)
    return table


def _judged(difference: "Difference") -> Text:
    if difference.ok:
        return Text(f"{difference.size:.1e} ✓", "green")
    return Text(f"{difference.size:.1e} ✗", "bold red")
