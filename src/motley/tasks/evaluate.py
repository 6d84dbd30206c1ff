"""Score a run on held-out data."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import cycle

import numpy as np

from motley.data.conversation import AUDIO, IMAGE
from motley.data.index.reader import Index
from motley.data.problems import BadSample
from motley.data.sample import Item, Sample
from motley.data.text.chat import Chat
from motley.engine.evaluation import evaluation_loss
from motley.engine.inference import Model, Run, RunLike
from motley.engine.input.datasets import build_indexes, data_files
from motley.engine.input.items import read_item
from motley.engine.logging.reporter import Reporter
from motley.errors import MotleyError
from motley.models.assembly import Assembly
from motley.tasks.words import word_error_rate

SLACK = 4  # tokens: the same text may be generated in more tokens than the tokenizer gives it


@dataclass(frozen=True)
class Scores:
    samples: int
    loss: float
    exact_match: float | None  # the share whose last answer is generated to the letter, but for outer white space
    shuffled_exact_match: float | None  # the same, when each sample is shown another one's media
    word_error_rate: float | None = None  # over the samples with audio
    shuffled_word_error_rate: float | None = None


def evaluate(
    run: RunLike, overrides: Iterable[str] = (), *, limit: int | None = None, reporter: Reporter | None = None
) -> Scores:
    """On `data.eval`, or its first `limit` samples."""
    opened, reporter = Run(run, overrides, reporter), reporter or Reporter()
    recipe, chat = opened.assembly.recipe, opened.builder.chat
    if not recipe.data.eval:
        raise MotleyError(
            f"data.eval: {opened.folder} was trained without held-out data; add data.eval=FILE to the command"
        )
    if limit is not None and limit < 1:
        raise MotleyError(f"--limit: must be at least 1, not {limit}")
    index = build_indexes(opened.assembly, opened.builder, data_files(recipe, ["eval"]), reporter)["eval"]
    count, room = min(limit or len(index), len(index)), recipe.train.micro_tokens

    with opened.loaded() as model:
        loss = evaluation_loss(model.rank, index, reporter, count)
        samples = list(_answerable(index, count, opened.assembly))
        shuffled = _with_others_media(samples, recipe.train.seed, opened.assembly.llm.longest)
        matched, errors = _scores(model, chat, samples, room)
        shuffled_matched, shuffled_errors = _scores(model, chat, shuffled, room)
        return Scores(count, loss, matched, shuffled_matched, errors, shuffled_errors)


def _answerable(index: Index, count: int, assembly: Assembly) -> Iterator[Sample]:
    """Chats whose last answer is whole, and whose media the loss did not have to skip."""
    encoders = [tower.encoder for tower in assembly.towers.values()]
    for sample in map(index.sample, range(count)):
        try:
            for item in sample.items if assembly.recipe.data.on_bad_sample == "skip" else ():
                read_item(item, encoders[item.encoder])
        except BadSample:
            continue
        if not sample.truncated and not sample.plain:
            yield sample


def _with_others_media(samples: list[Sample], seed: int, longest: int | None) -> list[Sample]:
    """For each kind, the samples that have it stand in a random ring and take their neighbour's, if any has one."""
    own, rng = [sample.media() for sample in samples], np.random.default_rng(seed)
    taken: list[list[list[Item]]] = [list(media) for media in own]
    for kind in (IMAGE, AUDIO):
        given = [[items for items in media if items[0].kind == kind] for media in own]
        ring = rng.permutation([at for at, media in enumerate(given) if media]).tolist()
        for taker, giver in zip(ring, ring[1:] + ring[:1], strict=True):
            others = cycle(given[giver])
            taken[taker] = [next(others) if items[0].kind == kind else items for items in taken[taker]]
    shuffled = map(Sample.with_media, samples, taken) if taken != own else iter(())
    return [sample for sample in shuffled if longest is None or len(sample.ids) <= longest]


def _scores(model: Model, chat: Chat, samples: list[Sample], room: int) -> tuple[float | None, float | None]:
    """Exact match, and the word error rate."""
    stop, matches, transcripts = chat.stop_ids(), 0, []
    for batch in _batches(samples, room):
        answers = [sample.ids[slice(*sample.answers[-1])] for sample in batch]
        heard = [any(item.kind == AUDIO for item in sample.items) for sample in batch]
        limits = [len(answer) * (1 + hears) + SLACK for answer, hears in zip(answers, heard, strict=True)]
        generated = model.generate([sample.cut(sample.answers[-1][0]) for sample in batch], max(limits), stop)
        for answer, own, limit, hears in zip(answers, generated, limits, heard, strict=True):
            pair = chat.answer(answer), chat.answer(own[:limit])
            matches += pair[0] == pair[1]
            transcripts += [pair] * hears
    return matches / len(samples) if samples else None, word_error_rate(transcripts)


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
