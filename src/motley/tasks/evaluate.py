"""Score a run on held-out data."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from motley.data.chat import Chat
from motley.data.images import read_image
from motley.data.index import Index
from motley.data.problems import BadSample
from motley.data.sample import Sample
from motley.engine.evaluation import evaluation_loss
from motley.engine.report import Reporter
from motley.errors import MotleyError
from motley.tasks.prepare import build_indexes, data_files
from motley.tasks.trained import Model, Run, RunLike

SLACK = 4  # tokens: the same text may be generated in more tokens than the tokenizer gives it


@dataclass(frozen=True)
class Scores:
    samples: int
    loss: float
    exact_match: float | None  # the share whose last answer is generated to the letter, but for outer white space
    shuffled_exact_match: float | None  # the same, when each sample is shown another one's images


def evaluate(
    run: RunLike, overrides: Iterable[str] = (), *, limit: int | None = None, reporter: Reporter | None = None
) -> Scores:
    """On `data.eval`, or its first `limit` samples."""
    opened, reporter = Run(run, overrides, reporter), reporter or Reporter()
    recipe, chat = opened.assembly.recipe, opened.sampler.chat
    if not recipe.data.eval:
        raise MotleyError(
            f"data.eval: {opened.folder} was trained without held-out data; add data.eval=FILE to the command"
        )
    if limit is not None and limit < 1:
        raise MotleyError(f"--limit: must be at least 1, not {limit}")
    index = build_indexes(opened.assembly, opened.sampler, data_files(recipe, ["eval"]), reporter)["eval"]
    count, room = min(limit or len(index), len(index)), recipe.train.micro_tokens

    with opened.loaded() as model:
        loss = evaluation_loss(model.rank, index, reporter, count)
        samples = list(_answerable(index, count, check_images=recipe.data.on_bad_sample == "skip"))
        matched = _exact_match(model, chat, samples, room)
        shuffled = _with_others_images(samples, recipe.train.seed)
        return Scores(count, loss, matched, _exact_match(model, chat, shuffled, room))


def _answerable(index: Index, count: int, check_images: bool) -> Iterator[Sample]:
    """Those whose last answer is whole, and whose images the loss did not have to skip."""
    for sample in map(index.sample, range(count)):
        try:
            for item in sample.items if check_images else ():
                read_image(item.location)
        except BadSample:
            continue
        if not sample.truncated:
            yield sample


def _with_others_images(samples: list[Sample], seed: int) -> list[Sample]:
    """Samples with images stand in a random ring, and each takes its neighbour's. None, if there is no neighbour."""
    ring = np.random.default_rng(seed).permutation([at for at, sample in enumerate(samples) if sample.items]).tolist()
    if len(ring) < 2:
        return []
    shuffled = list(samples)
    for taker, giver in zip(ring, ring[1:] + ring[:1], strict=True):
        given = samples[giver].items
        items = [
            item._replace(location=given[at % len(given)].location) for at, item in enumerate(samples[taker].items)
        ]
        shuffled[taker] = replace(samples[taker], items=items)
    return shuffled


def _exact_match(model: Model, chat: Chat, samples: list[Sample], room: int) -> float | None:
    stop, matches = chat.stop_ids(), 0
    for batch in _batches(samples, room):
        answers = [sample.ids[slice(*sample.answers[-1])] for sample in batch]
        prompts = [sample.cut(sample.answers[-1][0]) for sample in batch]
        for answer, generated in zip(
            answers, model.generate(prompts, max(map(len, answers)) + SLACK, stop), strict=True
        ):
            matches += chat.answer(generated) == chat.answer(answer)
    return matches / len(samples) if samples else None


def _batches(samples: list[Sample], room: int) -> Iterator[list[Sample]]:
    """Of like lengths, since the cache is as long as a batch's longest."""
    batch: list[Sample] = []
    for sample in sorted(samples, key=lambda sample: len(sample.ids)):
        if batch and (len(batch) + 1) * len(sample.ids) > room:
            yield batch
            batch = []
        batch.append(sample)
    if batch:
        yield batch
