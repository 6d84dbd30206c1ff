"""The `motley` command. Tasks are imported inside their commands, so that `--help` does not wait for torch."""

import io
import json
import os
import sys
import time
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import motley
from motley import recipe as recipes
from motley.cli import caches, layouts, results
from motley.errors import MotleyError, RankFailed, Stopped, printable
from motley.lifetime import end_with_torchrun
from motley.recipe.reference import schema_text

if TYPE_CHECKING:
    from motley.engine.logging.reporter import Reporter

app = typer.Typer(
    help="Train multimodal models. A layout changes the speed, never the result.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

RecipeFile = Annotated[Path, Argument(metavar="RECIPE", help="A recipe in YAML.")]
RunFolder = Annotated[Path, Argument(metavar="RUN", help="A run's output folder, a checkpoint of it, or RUN@best.")]
RunOrRecipe = Annotated[
    Path,
    Argument(metavar="RUN", help="A run's folder, a checkpoint, RUN@best; or a recipe, for its model before training."),
]
Temperature = Annotated[float, Option(help="Above 0, answers are sampled; 0 is greedy.")]
TopK = Annotated[int | None, Option(help="Sample among so many of the likeliest tokens.")]
TopP = Annotated[float | None, Option(help="Sample among the likeliest tokens that have this much probability.")]
Seed = Annotated[int | None, Option(help="The seed of the sampling; by default, 0.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Overrides, as in train.lr=1e-4.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
HardwareName = Annotated[str | None, Option(help="a100, h100, h200 or a file; by default, the local GPU, or h100.")]
SAMPLES_SHOWN = 5
WAIT_FOR_FIRST_RANK = 20  # seconds, in which it would meet the same mistake and report it
WAIT_FOR_REPORTING_RANK = 3  # seconds, once the ranks have agreed which of them reports


class Precision(StrEnum):
    FP32 = "fp32"
    BF16 = "bf16"


class CacheKind(StrEnum):
    INDEX = "index"
    FEATURES = "features"


def reporter(to_stderr: bool = False) -> "Reporter":
    from motley.cli.display import terminal_reporter

    return terminal_reporter(to_stderr)


def _load(recipe: Path, overrides: list[str] | None) -> recipes.Recipe:
    """Commands call this before they import their task, so that a mistake in the recipe does not wait for torch."""
    return recipes.load(recipe, overrides or ())


@app.callback(invoke_without_command=True)
def options(version: Annotated[bool, Option("--version", help="Print the version.")] = False) -> None:
    if version:
        print(f"motley {motley.__version__}")
        raise typer.Exit


@app.command()
def demo(output: Annotated[Path, Option(help="Where all its files go.")] = Path("motley-demo")) -> None:
    """Teach a small model to read handwritten digits: write data and a recipe, train, evaluate, export."""
    results.show_demo(motley.demo(output, reporter=reporter()))


@app.command()
def init(path: Annotated[Path, Argument(help="The file to write.")] = Path("recipe.yaml")) -> None:
    """Write a commented recipe."""
    print(f"Wrote {motley.init(path)}. Point data.train at your data, then run `motley train` on it.")


@app.command()
def schema() -> None:
    """Print the recipe's JSON Schema, with which an editor completes and checks it."""
    print(schema_text(), end="")


@app.command()
def train(
    recipe: RecipeFile,
    overrides: Overrides = None,
    nproc: Annotated[int | None, Option(help="Ranks to start on this machine.")] = None,
    allow_changes: Annotated[bool, Option("--allow-changes", help="Resume although the result will change.")] = False,
) -> None:
    """Train, or resume what the recipe's output holds."""
    loaded = _load(recipe, overrides)
    try:
        motley.train(loaded, nproc=nproc, allow_changes=allow_changes, reporter=reporter())
    except Stopped as stopped:
        raise typer.Exit(128 + stopped.signal) from None


@app.command()
def index(recipe: RecipeFile, overrides: Overrides = None) -> None:
    """Build the data's index beforehand."""
    loaded = _load(recipe, overrides)
    motley.index(loaded, reporter=reporter())


@app.command()
def inspect(
    recipe: RecipeFile,
    overrides: Overrides = None,
    as_json: AsJson = False,
    limit: Annotated[int | None, Option(min=0, help="Samples to show: 5, or all with --json.")] = None,
    split: Annotated[str, Option(help="train or eval.")] = "train",
) -> None:
    """Show samples as the model sees them, and a summary of all."""
    loaded = _load(recipe, overrides)
    if limit is None and not as_json:
        limit = SAMPLES_SHOWN
    inspection = motley.inspect(loaded, split=split, limit=limit, reporter=reporter(to_stderr=as_json))
    for view in inspection:
        if as_json:
            print(json.dumps(results.view_json(view)))
        else:
            results.show_view(view)
    results.show_summary(inspection.summary(), to_stderr=as_json)


@app.command()
def verify(
    recipe: RecipeFile,
    nproc: Annotated[int, Option(help="Ranks to start on this machine.")],
    overrides: Overrides = None,
    steps: Annotated[int, Option(help="Steps to compare.")] = 3,
    shrink: Annotated[bool, Option("--shrink", help="Cut depth and experts, to check a large model here.")] = False,
    precision: Annotated[Precision, Option(help="bf16 checks the GPU's fast path, more coarsely.")] = Precision.FP32,
    tolerance: Annotated[float | None, Option(min=0, help="The relative difference to allow.")] = None,
) -> None:
    """Compare the recipe's layout with one process. Exits 1 if they differ."""
    loaded = _load(recipe, overrides)
    comparison = motley.verify(
        loaded,
        nproc=nproc,
        steps=steps,
        shrink=shrink,
        precision=precision.value,
        tolerance=tolerance,
        reporter=reporter(),
    )
    results.show_comparison(comparison)
    raise typer.Exit(0 if comparison.ok else 1)


@app.command()
def plan(
    recipe: RecipeFile,
    gpus: Annotated[int, Option(help="The GPUs of the whole job.")],
    overrides: Overrides = None,
    hardware: HardwareName = None,
    calibrate: Annotated[bool, Option("--calibrate", help="Measure the local device first.")] = False,
    top: Annotated[int, Option(help="Layouts to show, beside the best of each placement.")] = 5,
    trace: Annotated[Path | None, Option(help="A file for the best layout's timeline, which Perfetto opens.")] = None,
    as_json: AsJson = False,
) -> None:
    """Rank the layouts that fit by their predicted speed. It reads no weights and needs no GPU."""
    loaded = _load(recipe, overrides)
    plans = motley.plan(
        loaded,
        gpus=gpus,
        hardware=hardware,
        calibrate=calibrate,
        top=top,
        trace=trace,
        reporter=reporter(to_stderr=as_json),
    )
    if as_json:
        print(json.dumps(list(map(layouts.plan_json, plans)), indent=2))
    else:
        layouts.show_plans(plans)


@app.command()
def bench(
    recipe: RecipeFile,
    overrides: Overrides = None,
    nproc: Annotated[int | None, Option(help="Ranks to start on this machine; by default, one for each GPU.")] = None,
    hardware: HardwareName = None,
    top: Annotated[int, Option(help="Planned layouts to run, beside the recipe's own.")] = 3,
    steps: Annotated[int, Option(help="Steps to time, after three of warm-up.")] = 8,
    as_json: AsJson = False,
) -> None:
    """Run the best layouts for a few steps, and print measured beside predicted speed and memory."""
    loaded = _load(recipe, overrides)
    benched = motley.bench(
        loaded, nproc=nproc, hardware=hardware, top=top, steps=steps, reporter=reporter(to_stderr=as_json)
    )
    if os.environ.get("RANK", "0") != "0":  # under torchrun, only the first rank prints
        return
    if as_json:
        print(json.dumps(list(map(layouts.bench_json, benched)), indent=2))
    else:
        layouts.show_bench(benched)


@app.command()
def report(
    run: RunFolder,
    output: Annotated[Path | None, Option(help="The file to write; by default, report.html in the run.")] = None,
) -> None:
    """Write one HTML page about a run, finished or not: curves, answers, experts, data, ranks and a timeline."""
    print(f"Wrote {printable(str(motley.report(run, output)))}")


@app.command("eval")
def evaluate(
    run: RunOrRecipe,
    overrides: Overrides = None,
    limit: Annotated[int | None, Option(help="Score only the first samples.")] = None,
    output: Annotated[Path | None, Option(help="A file for each row's expected and given answer.")] = None,
    compare: Annotated[bool, Option("--compare", help="Score the model before training too.")] = False,
    max_new_tokens: Annotated[int | None, Option(help="The longest answer; by default, as the expected one.")] = None,
    temperature: Temperature = 0.0,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = None,
    as_json: AsJson = False,
) -> None:
    """Score a run on held-out data: loss, exact match and word error rate, also with the media shuffled."""
    scores = motley.evaluate(
        run,
        overrides or (),
        limit=limit,
        output=output,
        compare=compare,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        reporter=reporter(to_stderr=as_json),
    )
    if as_json:
        print(json.dumps(results.scores_json(scores)))
        return
    results.show_scores(scores)
    if output:
        print(f"Wrote {printable(str(output))}")


@app.command()
def generate(
    run: RunOrRecipe,
    overrides: Overrides = None,
    prompt: Annotated[
        str | None, Option(help="Media go where it says <image>, <video> or <audio>, or else before it.")
    ] = None,
    image: Annotated[list[Path] | None, Option(help="An image file; repeat it for several.")] = None,
    video: Annotated[list[Path] | None, Option(help="A video file; repeat it for several.")] = None,
    audio: Annotated[list[Path] | None, Option(help="An audio file; repeat it for several.")] = None,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    data: Annotated[str | None, Option(metavar="FILE", help="Answer each row of this data set.")] = None,
    output: Annotated[Path | None, Option(help="A file for the answers to --data, which are else printed.")] = None,
    max_new_tokens: Annotated[int, Option(help="The longest answer.")] = 128,
    temperature: Temperature = 0.0,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = None,
) -> None:
    """Answer one prompt, or each row of a data set."""
    result = motley.generate(
        run,
        prompt,
        image or (),
        audio or (),
        video=video or (),
        system=system,
        data=data,
        output=output,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        overrides=overrides or (),
        reporter=reporter(to_stderr=output is None),
    )
    if isinstance(result, str):
        print(printable(result) if sys.stdout.isatty() else result)
    else:
        results.show_predictions(result, output)


@app.command()
def score(
    run: RunOrRecipe,
    data: Annotated[str, Option(help="The rows to score: a file, folder, glob or hub name.")],
    output: Annotated[Path, Option(help="A JSON Lines file, which gets a line for each row.")],
    overrides: Overrides = None,
    top_k: Annotated[int | None, Option(help="Also write so many of the likeliest tokens in each place.")] = None,
    nproc: Annotated[int | None, Option(help="Ranks to start on this machine, in the recipe's layout.")] = None,
) -> None:
    """Write the log-probability of each supervised token."""
    motley.score(run, overrides or (), data=data, output=output, top_k=top_k, nproc=nproc, reporter=reporter())


@app.command()
def export(
    run: RunFolder,
    folder: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")],
    overrides: Overrides = None,
    dtype: Annotated[str | None, Option(metavar="T", help="fp32, bf16 or fp16, in place of the source's.")] = None,
    adapter: Annotated[bool, Option("--adapter", help="Write a PEFT adapter for the source model.")] = False,
    parts: Annotated[bool, Option("--parts", help="Write the LLM, encoders and projectors apart.")] = False,
    full_check: Annotated[bool, Option("--full-check", help="Check all layers of a large model, in memory.")] = False,
) -> None:
    """Write a folder that transformers loads, and check that it gives the same logits."""
    exported = motley.export(
        run, folder, dtype=dtype, adapter=adapter, parts=parts, full_check=full_check, overrides=overrides or ()
    )
    results.show_export(exported)


@app.command()
def cache(
    places: Annotated[
        list[Path] | None, Argument(metavar="[PLACE]...", help="Folders or recipes; by default, the usual folders.")
    ] = None,
    kind: Annotated[CacheKind | None, Option(help="Only this kind.")] = None,
    older_than: Annotated[str | None, Option(metavar="AGE", help="Only those unused for so long, as in 30d.")] = None,
    larger_than: Annotated[str | None, Option(metavar="SIZE", help="Only those over this size, as in 1GB.")] = None,
    keep: Annotated[str | None, Option(metavar="SIZE", help="Spare the last used ones that fit in this size.")] = None,
    remove: Annotated[bool, Option("--remove", help="Remove what is listed.")] = False,
    as_json: AsJson = False,
) -> None:
    """List cached indexes and features by size and age, or remove them. Exits 1 if one cannot be removed."""
    entries = motley.cache(
        *places or (),
        kind=kind.value if kind else None,
        older_than=older_than,
        larger_than=larger_than,
        keep=keep,
        remove=remove,
    )
    if as_json:
        print(json.dumps(list(map(caches.entry_json, entries)), indent=2))
    else:
        caches.show_entries(entries, remove)
    raise typer.Exit(1 if any(entry.problem for entry in entries) else 0)


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a terminal that knows only ASCII
    end_with_torchrun()
    try:
        app(prog_name="motley")
    except (MotleyError, RankFailed) as error:
        _report_once(error)
        sys.exit(2 if isinstance(error, MotleyError) else 1)


def _report_once(error: MotleyError | RankFailed) -> None:
    """Prints the error on one rank only. torchrun ends all ranks when one exits, so the others wait for that one."""
    if error.is_reporter is False:
        time.sleep(WAIT_FOR_REPORTING_RANK)
        return
    if error.is_reporter is None and os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(WAIT_FOR_FIRST_RANK)  # if this rank is still alive afterwards, the mistake is its alone
    print(f"error: {printable(str(error))}", file=sys.stderr, flush=True)
