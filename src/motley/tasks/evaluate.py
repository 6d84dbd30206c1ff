"""Score a run, or a recipe's model before training, on held-out data."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError

from motley.data.index.fingerprint import Fingerprint
from motley.data.index.reader import Index
from motley.data.sample import Sample
from motley.engine import run_folder
from motley.engine.answering import DEFAULT_NEW_TOKENS, Answer, check_new_tokens, read_sampling
from motley.engine.eval_scores import Scorer, Scores, prompt_of
from motley.engine.inference import Model, Run, RunLike, Untrained, before_training, open_model
from motley.engine.input.datasets import build_indexes, data_files
from motley.engine.logging.reporter import Reporter, Silent
from motley.engine.logging.scores import write_scores
from motley.engine.prediction_file import PredictionFile
from motley.engine.predictions import Line, Wording, rows_in_order, skipped_line
from motley.errors import MotleyError, counted
from motley.objectives import CrossEntropy
from motley.recipe import RecipeLike

Answers = dict[int, Answer]  # by a sample's number


def evaluate(
    run: RunLike | RecipeLike,
    overrides: Iterable[str] = (),
    *,
    limit: int | None = None,
    output: str | os.PathLike[str] | None = None,
    compare: bool = False,
    max_new_tokens: int | None = None,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    reporter: Reporter | None = None,
) -> Scores:
    """Scores a run on `data.eval`, or on its first `limit` samples. A recipe stands for its model before training.

    `output` gets a line for each row, with the expected and the given answer. With `compare`, the result's `before`
    has the scores that the run began with. A run keeps its scores and a few samples, for its report and its exports.
    """
    reporter = reporter or Reporter()
    overrides = list(overrides)
    if limit is not None and limit < 1:
        raise MotleyError(f"--limit: must be at least 1, not {limit}")
    check_new_tokens(max_new_tokens)
    sampling = read_sampling(temperature, top_k, top_p, seed, reporter)
    opened = open_model(run, overrides, reporter)
    if compare and not isinstance(opened, Run):
        raise MotleyError("--compare: needs a run; a recipe has only its model before training")
    index = _held_out_index(opened, reporter)
    file = None if output is None else PredictionFile(output, index)
    count = min(limit or len(index), len(index))
    scorer = Scorer(index, count, opened.assembly, opened.builder.chat, sampling, max_new_tokens)
    shown_tokens = DEFAULT_NEW_TOKENS if file and not max_new_tokens else 0

    def score(loading: AbstractContextManager[Model]) -> tuple[Scores, Answers]:
        with loading as model:
            return scorer.score(model, reporter, shown_tokens)

    scores_before, answers_before = None, None
    if compare:
        reporter.note("Before training:")
        scores_before, answers_before = score(before_training(opened.assembly, reporter))
        reporter.note("After training:")
    scores, answers = score(opened.loaded())
    scores = replace(scores, before=scores_before)

    lines = list(_lines(scorer, answers, answers_before))
    if file:
        file.write(line for line, _ in lines)
    if isinstance(opened, Run):
        answered = [(line, prompt) for line, prompt in lines if prompt]
        _keep_in_run(opened, scores, list(_conditions(opened, scorer, overrides)), answered, reporter)
    return scores


def _held_out_index(opened: Run | Untrained, reporter: Reporter) -> Index:
    recipe = opened.assembly.recipe
    if not recipe.data.eval:
        lack = f"{opened.folder} was trained without" if isinstance(opened, Run) else "the recipe has no"
        raise MotleyError(f"data.eval: {lack} held-out data; add data.eval=FILE to the command")
    files = data_files(recipe, ["eval"], CrossEntropy())
    indexes = build_indexes(opened.assembly, opened.builder, files, reporter)
    if recipe.data.eval_share and isinstance(opened, Run):
        trained = indexes
        if (files_as_trained := data_files(recipe, ["eval"])) != files:
            trained = build_indexes(opened.assembly, opened.builder, files_as_trained, Silent())
        _check_still_held_out(opened.folder, trained["train"], trained["eval"])
    return indexes["eval"]


def _check_still_held_out(run: Path, training: Index, held_out: Index) -> None:
    """After an edit of the data, the share or the seed, other rows are held out than during training."""
    with suppress(OSError, SafetensorError, TypeError):  # without a fingerprint there is no telling
        trained = Fingerprint.from_bytes((run / run_folder.FINGERPRINT).read_bytes()).samples
        # A row that the data has twice may have been on both sides all along.
        newly_held_out = np.setdiff1d(held_out.digests(), training.digests())
        if count := int(np.isin(newly_held_out, trained).sum()):
            raise MotleyError(
                f"data.eval: {run} trained on {counted(count, 'sample')} that this share now holds out, so data.train, "
                "the share or its seed has changed. Put that back, or add data.eval=FILE to the command"
            )


def _lines(scorer: Scorer, answers: Answers, before: Answers | None) -> Iterator[tuple[Line, Sample | None]]:
    """Each row's line, with its prompt if it was answered."""
    wording = Wording(scorer.chat)
    for row in rows_in_order(scorer.index, scorer.count):
        numbers = [number for number in row.samples if number in answers]
        if not numbers:
            reason = scorer.unanswered[row.samples[0]] if row.samples else row.fault
            yield {"prediction": None, "expected": None} | skipped_line(row.place, reason), None
            continue
        first = numbers[0]
        expected, *alternatives = (scorer.expected(scorer.samples[number]) for number in numbers)
        is_correct = scorer.chat.answer(answers[first].ids) in (expected, *alternatives)
        further: Line = {"expected": expected, "correct": is_correct}
        if alternatives:  # a row with several captions
            further["alternatives"] = alternatives
        if before is not None:
            further["before"] = scorer.chat.answer(before[first].ids)
        prompt = prompt_of(scorer.samples[first])
        yield wording.line(row.place, prompt, answers[first], **further), prompt


def _conditions(opened: Run, scorer: Scorer, overrides: Sequence[str]) -> Iterator[str]:
    """What the scores were measured on, and how. A model card shows this, so files have only their names."""
    data = opened.assembly.recipe.data
    names = [entry.path if entry.on_hub else Path(entry.path).name for entry in data.eval_sets]
    source = ", ".join(names) or f"a share of {data.eval_share} of the training data"
    first = "the first " if scorer.count < len(scorer.index) else ""
    yield f"{first}{counted(scorer.count, 'sample')} of {source}"
    if scorer.sampling is None:
        yield "greedy decoding"
    else:
        yield from (f"{name} {value}" for name, value in asdict(scorer.sampling).items() if value is not None)
    if scorer.limit:
        yield f"at most {counted(scorer.limit, 'new token')}"
    keys = {text.partition("=")[0].strip() for text in overrides} - {"data.eval", "plugins"}
    if keys:
        yield f"with {', '.join(sorted(keys))} overridden"


def _keep_in_run(
    run: Run, scores: Scores, conditions: list[str], answered: list[tuple[Line, Sample]], reporter: Reporter
) -> None:
    try:
        write_scores(run.folder, run.checkpoint.progress.step, asdict(scores), conditions, answered)
    except OSError as error:
        reporter.warn(f"cannot write to {run.folder}: {error.strerror}; its report and exports will lack these scores")
