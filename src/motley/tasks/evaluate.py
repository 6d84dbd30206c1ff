"""Score a run on held-out data."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

import jiwer
import numpy as np

from motley.data.index.reader import Index
from motley.data.media.modalities import MODALITIES
from motley.data.media.modality import AUDIO
from motley.data.problems import BadSample
from motley.data.sample import Sample
from motley.data.text.chat import Chat
from motley.engine.evaluation import evaluation_loss
from motley.engine.inference import Model, Run, RunLike
from motley.engine.input.datasets import build_indexes, data_files
from motley.engine.input.items import read_lazily
from motley.engine.input.processed import model_inputs
from motley.engine.logging.reporter import Reporter
from motley.errors import MotleyError
from motley.models.assembly import Assembly

EXTRA_TOKENS = 4  # the same text may be generated in more tokens than the tokenizer gives it


@dataclass(frozen=True)
class Scores:
    """The result of `motley.evaluate`. A score is None if no sample counts for it."""

    samples: int
    loss: float
    exact_match: float | None  # the share whose last answer is generated to the letter, but for outer white space
    shuffled_exact_match: float | None  # the same, when each sample is shown another one's media
    word_error_rate: float | None = None  # over the samples with audio
    shuffled_word_error_rate: float | None = None


class _Answer(NamedTuple):
    expected: str
    generated: str
    has_audio: bool


def evaluate(
    run: RunLike, overrides: Iterable[str] = (), *, limit: int | None = None, reporter: Reporter | None = None
) -> Scores:
    """Scores a run on `data.eval`, or on its first `limit` samples."""
    reporter = reporter or Reporter()
    opened = Run(run, overrides, reporter)
    assembly = opened.assembly
    recipe = assembly.recipe
    if not recipe.data.eval:
        raise MotleyError(
            f"data.eval: {opened.folder} was trained without held-out data; add data.eval=FILE to the command"
        )
    if limit is not None and limit < 1:
        raise MotleyError(f"--limit: must be at least 1, not {limit}")
    index = build_indexes(assembly, opened.builder, data_files(recipe, ["eval"]), reporter)["eval"]
    count = min(limit or len(index), len(index))

    with opened.loaded() as model:
        loss = evaluation_loss(model.rank, index, reporter, count)
        samples = list(_answerable(index, count, assembly))
        shuffled = _with_shuffled_media(samples, recipe.train.seed, assembly.llm.longest)
        if assembly.inline_encoder:  # its processor may lay a medium out otherwise in another sample
            shuffled = [sample for sample in shuffled if _media_are_readable(sample, assembly)]
        answers = list(_answers(model, opened.builder.chat, samples, recipe.train.micro_tokens))
        shuffled_answers = list(_answers(model, opened.builder.chat, shuffled, recipe.train.micro_tokens))
    return Scores(
        samples=count,
        loss=loss,
        exact_match=_exact_match(answers),
        shuffled_exact_match=_exact_match(shuffled_answers),
        word_error_rate=word_error_rate(_transcripts(answers)),
        shuffled_word_error_rate=word_error_rate(_transcripts(shuffled_answers)),
    )


def word_error_rate(pairs: Sequence[tuple[str, str]]) -> float | None:
    """The rate over all pairs of a reference and a hypothesis, or None if the references hold no word."""
    references = [_normalised(reference) for reference, _ in pairs]
    hypotheses = [_normalised(hypothesis) for _, hypothesis in pairs]
    return jiwer.wer(references, hypotheses) if any(references) else None


def _normalised(text: str) -> str:
    """The text in lower case. Punctuation separates words, except for apostrophes, which are dropped."""
    folded = unicodedata.normalize("NFKC", text).casefold().replace("'", "").replace("’", "")
    spaced = "".join(" " if unicodedata.category(letter).startswith("P") else letter for letter in folded)
    return " ".join(spaced.split())


def _exact_match(answers: list[_Answer]) -> float | None:
    return sum(answer.expected == answer.generated for answer in answers) / len(answers) if answers else None


def _transcripts(answers: list[_Answer]) -> list[tuple[str, str]]:
    return [(answer.expected, answer.generated) for answer in answers if answer.has_audio]


def _answerable(index: Index, count: int, assembly: Assembly) -> Iterator[Sample]:
    """The chats whose last answer is whole, and whose media the loss did not have to skip."""
    may_have_skipped = assembly.recipe.data.on_bad_sample == "skip"
    for sample in map(index.sample, range(count)):
        if sample.truncated or sample.plain:
            continue
        if not may_have_skipped or _media_are_readable(sample, assembly):
            yield sample


def _media_are_readable(sample: Sample, assembly: Assembly) -> bool:
    encoders = [tower.encoder for tower in assembly.scheduled_towers().values()]
    try:
        if assembly.inline_encoder:
            model_inputs(sample.ids, sample.items, assembly.inline_encoder)
        for number, encoder in enumerate(encoders):
            for _piece in read_lazily([item for item in sample.items if item.encoder == number], encoder):
                pass
    except BadSample:
        return False
    return True


def _with_shuffled_media(samples: list[Sample], seed: int, longest: int | None) -> list[Sample]:
    """The samples with each other's media, or none if that changes nothing.

    For each modality, the samples that have it stand in a random ring, and each takes its neighbour's.
    """
    rng = np.random.default_rng(seed)
    original = [sample.extracted_media() for sample in samples]
    swapped = [list(media) for media in original]
    for kind in MODALITIES:
        of_kind = [[medium for medium in media if medium.kind == kind] for media in original]
        ring = rng.permutation([number for number, media in enumerate(of_kind) if media]).tolist()
        for taker, giver in zip(ring, ring[1:] + ring[:1], strict=True):
            replacements = cycle(of_kind[giver])
            swapped[taker] = [next(replacements) if medium.kind == kind else medium for medium in swapped[taker]]
    if swapped == original:
        return []
    shuffled = map(Sample.with_media, samples, swapped)
    return [sample for sample in shuffled if longest is None or len(sample.ids) <= longest]


def _answers(model: Model, chat: Chat, samples: list[Sample], batch_tokens: int) -> Iterator[_Answer]:
    """Generates each sample's last answer from all that stands before it."""
    stop_ids = chat.stop_ids()
    for batch in _batches(samples, batch_tokens):
        prompts = [sample.cut(sample.answers[-1][0]) for sample in batch]
        generated = model.generate(prompts, max(map(_max_new_tokens, batch)), stop_ids)
        for sample, ids in zip(batch, generated, strict=True):
            expected = chat.answer(_last_answer(sample))
            yield _Answer(expected, chat.answer(ids[: _max_new_tokens(sample)]), _has_audio(sample))


def _last_answer(sample: Sample) -> list[int]:
    start, stop = sample.answers[-1]
    return sample.ids[start:stop]


def _has_audio(sample: Sample) -> bool:
    return any(item.kind == AUDIO for item in sample.items)


def _max_new_tokens(sample: Sample) -> int:
    """An answer that is too long is wrong anyway. A transcript may run on, so that its extra words count as errors."""
    factor = 2 if _has_audio(sample) else 1
    return factor * len(_last_answer(sample)) + EXTRA_TOKENS


def _batches(samples: list[Sample], batch_tokens: int) -> Iterator[list[Sample]]:
    """Batches of similar lengths, since the KV cache is padded to a batch's longest sample."""
    batch: list[Sample] = []
    for sample in sorted(samples, key=lambda sample: len(sample.ids)):
        if batch and (len(batch) + 1) * len(sample.ids) > batch_tokens:
            yield batch
            batch = []
        batch.append(sample)
    if batch:
        yield batch
