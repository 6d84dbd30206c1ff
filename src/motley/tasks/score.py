"""Write the log-probability of each supervised token of a data set, under any layout."""

import os
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice

import numpy as np

from motley.data.index.reader import Index
from motley.data.teacher import SAMPLES, VOCABULARY, content_names, vocabulary_digest
from motley.engine.evaluation import batches_of
from motley.engine.inference import RunLike, Weights, index_of, open_model
from motley.engine.input.bad_samples import report_left_out
from motley.engine.job import Job
from motley.engine.kept_lines import kept_lines
from motley.engine.logging.reporter import Reporter, Silent
from motley.engine.prediction_file import Kept, PredictionFile
from motley.engine.predictions import Line, rows_in_order
from motley.engine.rank import Rank
from motley.engine.runtime.start import Start
from motley.engine.runtime.world import LaunchInfo, device_type, join
from motley.engine.token_scores import Scored, scored_batches
from motley.errors import MotleyError
from motley.objectives.scoring import LOGPROBS, TOKENS
from motley.parallel.sharding import check_layouts
from motley.recipe import RecipeLike
from motley.schedule.topology import arrange

SIGNATURE = f'{{"{VOCABULARY}": "'  # each line begins so
DECIMALS = 7  # about as many as fp32 has


def score(
    run: RunLike | RecipeLike,
    overrides: Iterable[str] = (),
    *,
    data: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    top_k: int | None = None,
    nproc: int | None = None,
    reporter: Reporter | None = None,
) -> list[Line] | None:
    """Scores each row of `data` with a run, or with a recipe's model before training.

    A row's line has its supervised `tokens` and their `logprobs`, and with `top_k` also `top_ids` and `top_logprobs`.
    The lines are written to `output`, or else returned. Several ranks, from `nproc` or torchrun, use the layout.
    """
    start = Start.of(nproc, reporter)
    reporter = start.reporter
    with start.preparing():
        opened = open_model(run, overrides, reporter, start.ranks)
        assembly = opened.assembly
        if top_k is not None and not 1 <= top_k <= assembly.llm.vocabulary:
            raise MotleyError(f"--top-k: must be from 1 to the model's {assembly.llm.vocabulary:,} tokens, not {top_k}")
        device_type(assembly.recipe.train, start.local_size)  # refuses a device that is not there
        job = Job(assembly, arrange(assembly.recipe, start.ranks))
        check_layouts(assembly, job.topology)
        index = index_of(data, opened, reporter, as_prompts=False)
    is_first = start.launch_info is None or start.launch_info.rank == 0
    file = PredictionFile(output, index, SIGNATURE) if output is not None and is_first else None
    vocabulary = vocabulary_digest(opened.builder.chat)
    work = partial(_score, job, opened.weights, index, top_k or 0, vocabulary, file, output is None, reporter)
    try:
        return start.run(work, assembly.recipe.plugins)
    finally:
        reporter.finish()


def _score(
    job: Job,
    weights: Weights,
    index: Index,
    top_k: int,
    vocabulary: str,
    file: PredictionFile | None,
    returns_lines: bool,
    reporter: Reporter,
    launch_info: LaunchInfo,
) -> list[Line] | None:
    """The work of one rank."""
    if launch_info.rank != 0:
        reporter = Silent()
    skips = job.recipe.data.on_bad_sample == "skip"
    with join(job.recipe.train, launch_info) as world:
        sources = weights(world)
        rank = Rank(job, world, sources.saved)
        kept = Kept() if returns_lines else kept_lines(file, index, rank, sources, (top_k, vocabulary), reporter)
        scores = _reported(_scores_from(kept.samples, rank, index, top_k), index, skips, reporter)
        lines = _lines(scores, index, kept.rows, vocabulary)
        if returns_lines:
            return list(lines)
        if file and world.rank == 0:
            file.write(lines)
        else:
            for _ in scores:
                pass  # every rank takes part in each pass
    return None


def _scores_from(first: int, rank: Rank, index: Index, top_k: int) -> Iterator[Scored]:
    """Batches are cut from the start of the data, so that a stop changes no pack, and with it no rounding."""
    batches = [batch for batch in batches_of(rank, index, np.arange(len(index))) if batch[-1] >= first]
    for batch in scored_batches(rank, index, batches, top_k):
        yield from (scored for scored in batch if scored.number >= first)


def _reported(scores: Iterator[Scored], index: Index, skips: bool, reporter: Reporter) -> Iterator[Scored]:
    for scored in scores:
        if scored.fault:
            report_left_out({scored.number: scored.fault}, index, skips, reporter)
        reporter.progress("Scoring", scored.number + 1, len(index))
        yield scored


def _lines(scores: Iterator[Scored], index: Index, first_row: int, vocabulary: str) -> Iterator[Line]:
    """A row that gives several samples, as a long text does, has their tokens one after the other."""
    names = content_names(index)
    for row in islice(rows_in_order(index, len(index)), first_row, None):
        samples = [next(scores) for _ in row.samples]
        fault = next((scored.fault for scored in samples if scored.fault), row.fault)
        if fault:
            yield {VOCABULARY: vocabulary, LOGPROBS: None, "skipped": fault, "place": row.place}
            continue
        values = {name: np.concatenate([scored.values[name] for scored in samples]) for name in samples[0].values}
        yield {
            VOCABULARY: vocabulary,
            TOKENS: [token for number in row.samples for token in index.sample(number).supervised_ids()],
            **{name: _as_list(array) for name, array in values.items()},
            SAMPLES: [[names[number], int(index.supervised[number])] for number in row.samples],
            "place": row.place,
        }
    next(scores, None)  # so that it comes to its end, and ends its workers


def _as_list(array: np.ndarray) -> list[object]:
    return (array.astype(np.float64).round(DECIMALS) if array.dtype.kind == "f" else array).tolist()
