"""What `motley eval` measures: one model's answers to held-out samples, and its scores."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import NamedTuple

import jiwer
import numpy as np

from motley.data.index.reader import Index
from motley.data.media.modalities import MODALITIES
from motley.data.media.modality import AUDIO
from motley.data.problems import BadSample, caught
from motley.data.sample import Sample
from motley.data.text.chat import Chat
from motley.engine.answering import Answer, Answerer, Question
from motley.engine.evaluation import LOSS, evaluation_means
from motley.engine.inference import Model
from motley.engine.input.items import read_lazily
from motley.engine.input.processed import model_inputs
from motley.engine.logging.reporter import Reporter
from motley.errors import MotleyError
from motley.models.assembly import Assembly
from motley.models.llm.sampling import Sampling
from motley.objectives import CrossEntropy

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
    before: "Scores | None" = None  # those of the model before training, if they were asked for


class _Scored(NamedTuple):
    expected: str
    generated: str
    has_audio: bool


class Scorer:
    """The first `count` samples of an index, which any number of models can be scored on."""

    def __init__(
        self, index: Index, count: int, assembly: Assembly, chat: Chat, sampling: Sampling | None, limit: int | None
    ) -> None:
        """`limit` is the most new tokens of an answer. Without it, that goes by the expected answer's length."""
        self.index = index
        self.count = count
        self.chat = chat
        self.sampling = sampling
        self.limit = limit
        self.samples: dict[int, Sample] = {}  # those that are answered, by their numbers
        self.unanswered: dict[int, str] = {}  # why the others are not
        for number in range(count):
            sample = index.sample(number)
            if reason := _why_unanswerable(sample, assembly):
                self.unanswered[number] = reason
            else:
                self.samples[number] = sample
        seed = assembly.recipe.train.seed
        self.shuffled = _with_shuffled_media(list(self.samples.values()), seed, assembly.llm.longest)
        if assembly.inline_encoder:  # its processor may lay a medium out otherwise in another sample
            self.shuffled = [sample for sample in self.shuffled if not _media_fault(sample, assembly)]

    def score(self, model: Model, reporter: Reporter, shown_tokens: int = 0) -> tuple[Scores, dict[int, Answer]]:
        """The scores, and each sample's answer. That may run on to `shown_tokens`, which changes no score."""
        try:
            progress = partial(reporter.progress, "Loss", total=self.count)
            loss = evaluation_means(model.rank, self.index, reporter, self.count, progress, CrossEntropy())[LOSS]
            samples = list(self.samples.values())
            answers = self._answers(model, samples, shown_tokens, "Answering", reporter)
            shuffled_answers = self._answers(model, self.shuffled, 0, "With media shuffled", reporter)
        finally:
            reporter.finish()
        scored = list(map(self._scored, samples, answers))
        shuffled = list(map(self._scored, self.shuffled, shuffled_answers))
        scores = Scores(
            samples=self.count,
            loss=loss,
            exact_match=_exact_match(scored),
            shuffled_exact_match=_exact_match(shuffled),
            word_error_rate=word_error_rate(_transcripts(scored)),
            shuffled_word_error_rate=word_error_rate(_transcripts(shuffled)),
        )
        return scores, dict(zip(self.samples, answers, strict=True))

    def expected(self, sample: Sample) -> str:
        return self.chat.answer(_last_answer(sample))

    def _answers(
        self, model: Model, samples: list[Sample], shown_tokens: int, label: str, reporter: Reporter
    ) -> list[Answer]:
        """Generates each sample's last answer from all that stands before it."""
        questions = (Question(prompt_of(sample), max(self._limit_of(sample), shown_tokens)) for sample in samples)
        answers = []
        for answer in Answerer(model, self.chat, self.sampling).answers(questions, len(samples), label, reporter):
            if isinstance(answer, BadSample):  # the loss has only just read it
                raise MotleyError(f"data.eval: a medium has changed during the evaluation: {answer}")
            answers.append(answer)
        return answers

    def _scored(self, sample: Sample, answer: Answer) -> _Scored:
        generated = self.chat.answer(answer.ids[: self._limit_of(sample)])
        return _Scored(self.expected(sample), generated, _has_audio(sample))

    def _limit_of(self, sample: Sample) -> int:
        """An answer that is too long is wrong anyway. A transcript may run on, so that its extra words are errors."""
        factor = 2 if _has_audio(sample) else 1
        return self.limit or factor * len(_last_answer(sample)) + EXTRA_TOKENS


def prompt_of(sample: Sample) -> Sample:
    return sample.cut(sample.answers[-1][0])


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


def _exact_match(answers: list[_Scored]) -> float | None:
    return sum(answer.expected == answer.generated for answer in answers) / len(answers) if answers else None


def _transcripts(answers: list[_Scored]) -> list[tuple[str, str]]:
    return [(answer.expected, answer.generated) for answer in answers if answer.has_audio]


def _why_unanswerable(sample: Sample, assembly: Assembly) -> str | None:
    """Only a chat whose last answer is whole is answered, and only if the loss does not have to skip its media."""
    if sample.plain:
        return "plain text has no question"
    if sample.truncated:
        return "truncated to data.max_length"
    return _media_fault(sample, assembly) if assembly.recipe.data.on_bad_sample == "skip" else None


def _media_fault(sample: Sample, assembly: Assembly) -> str | None:
    fault = caught(_decode_media, sample, assembly)
    return None if fault is None else str(fault)


def _decode_media(sample: Sample, assembly: Assembly) -> None:
    if assembly.inline_encoder:
        model_inputs(sample.ids, sample.items, assembly.inline_encoder)
    for number, tower in enumerate(assembly.scheduled_towers().values()):
        for _piece in read_lazily([item for item in sample.items if item.encoder == number], tower.encoder):
            pass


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


def _last_answer(sample: Sample) -> list[int]:
    start, stop = sample.answers[-1]
    return sample.ids[start:stop]


def _has_audio(sample: Sample) -> bool:
    return any(item.kind == AUDIO for item in sample.items)
