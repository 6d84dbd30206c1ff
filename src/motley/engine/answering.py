"""Answering many prompts: in batches of similar lengths, with results in the prompts' order."""

import hashlib
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from motley.data.media.locations import portable
from motley.data.problems import BadSample, caught
from motley.data.sample import Sample
from motley.data.text.chat import Chat
from motley.engine.inference import Model
from motley.engine.logging.reporter import Reporter
from motley.errors import MotleyError
from motley.models.llm.sampling import Sampler, Sampling

DEFAULT_NEW_TOKENS = 128
WINDOW = 2048  # prompts that are sorted into batches together
MOST_PROMPTS = 256  # in a batch; each has a row of logits, and a recurrent model's state
CACHE_FACTOR = 4  # a batch's padded KV cache may have this many times `train.micro_tokens`
LEAST_TEMPERATURE = 1e-6


class Question(NamedTuple):
    prompt: Sample
    limit: int  # the most new tokens


class Answer(NamedTuple):
    ids: list[int]  # without the token that ended it
    is_cut: bool  # it has reached its limit, and not its end


def read_sampling(
    temperature: float, top_k: int | None, top_p: float | None, seed: int | None, reporter: Reporter
) -> Sampling | None:
    """Checks a command's flags. None stands for greedy decoding."""
    if not 0 <= temperature < math.inf:
        raise MotleyError(f"--temperature: must be 0, for greedy decoding, or a number above it, not {temperature}")
    if top_k is not None and top_k < 1:
        raise MotleyError(f"--top-k: must be at least 1, not {top_k}")
    if top_p is not None and not 0 < top_p <= 1:
        raise MotleyError(f"--top-p: must be above 0 and at most 1, not {top_p}")
    if temperature:
        return Sampling(max(temperature, LEAST_TEMPERATURE), top_k, top_p, seed or 0)
    for flag, value in (("--top-k", top_k), ("--top-p", top_p), ("--seed", seed)):
        if value is not None:
            reporter.warn(f"{flag} has no effect: decoding is greedy unless --temperature is above 0")
    return None


def check_new_tokens(max_new_tokens: int | None) -> None:
    if max_new_tokens is not None and max_new_tokens < 1:
        raise MotleyError(f"--max-new-tokens: must be at least 1, not {max_new_tokens}")


class Answerer:
    """One pass of a model over some questions."""

    def __init__(self, model: Model, chat: Chat, sampling: Sampling | None) -> None:
        self.model = model
        self.sampling = sampling
        self.stop_ids = chat.stop_ids()
        self.micro_tokens = model.rank.job.recipe.train.micro_tokens
        self.longest = model.rank.job.assembly.llm.longest
        self._times_asked = Counter[bytes]()  # by a prompt's digest

    def answer(self, question: Question) -> Answer:
        """Raises `BadSample` if a medium does not decode."""
        (answer,) = self._answer_batch([question], [self._seed_of(question.prompt)])
        return answer

    def answers(
        self, questions: Iterable[Question], count: int, label: str, reporter: Reporter, first: int = 0
    ) -> Iterator[Answer | BadSample]:
        """An answer to each of `count` questions, or the fault of its media. `label` is that of the progress bar.

        Those before the `first` get none, but the others have the seeds and batches that they would have had anyway.
        """
        waiting = iter(questions)
        done = 0
        while window := list(islice(waiting, WINDOW)):
            seeds = [self._seed_of(question.prompt) for question in window]
            wanted = range(max(first - done, 0), len(window))
            if not wanted:
                done += len(window)
                continue
            reporter.progress(label, done, count)
            results: dict[int, Answer | BadSample] = {}
            for batch in self._batches(window):
                answers = self._answers_or_faults([window[at] for at in batch], [seeds[at] for at in batch])
                results.update(zip(batch, answers, strict=True))
                done += len(batch)
                reporter.progress(label, done, count)
            yield from (results[at] for at in wanted)

    def _batches(self, questions: list[Question]) -> Iterator[list[int]]:
        """Places among the questions. The longest come first, so that a lack of memory shows at once."""
        sizes = [len(question.prompt.ids) + question.limit for question in questions]
        batch: list[int] = []
        prompt_tokens = longest_prompt = highest_limit = 0
        for at in sorted(range(len(questions)), key=lambda at: -sizes[at]):
            length, limit = len(questions[at].prompt.ids), questions[at].limit
            cached_tokens = (len(batch) + 1) * (max(longest_prompt, length) + max(highest_limit, limit))
            fits = prompt_tokens + length <= self.micro_tokens and cached_tokens <= CACHE_FACTOR * self.micro_tokens
            if batch and (not fits or len(batch) == MOST_PROMPTS):
                yield batch
                batch = []
                prompt_tokens = longest_prompt = highest_limit = 0
            batch.append(at)
            prompt_tokens += length
            longest_prompt = max(longest_prompt, length)
            highest_limit = max(highest_limit, limit)
        yield batch

    def _answers_or_faults(self, questions: list[Question], seeds: list[int]) -> list[Answer | BadSample]:
        """A batch that has a bad medium is halved until that stands alone."""
        answers = caught(self._answer_batch, questions, seeds)
        if not isinstance(answers, BadSample):
            return list(answers)
        if len(questions) == 1:
            return [answers]
        half = len(questions) // 2
        first = self._answers_or_faults(questions[:half], seeds[:half])
        return first + self._answers_or_faults(questions[half:], seeds[half:])

    def _answer_batch(self, questions: list[Question], seeds: list[int]) -> list[Answer]:
        limits = [self._limit_of(question) for question in questions]
        sampler = Sampler(self.sampling, seeds) if self.sampling else None
        self.model.rank.world.watchdog.note("generating")
        generated = self.model.generate(
            [question.prompt for question in questions], max(limits), self.stop_ids, sampler
        )
        return [Answer(ids[:limit], is_cut=len(ids) >= limit) for ids, limit in zip(generated, limits, strict=True)]

    def _limit_of(self, question: Question) -> int:
        if self.longest is None:
            return question.limit
        return max(min(question.limit, self.longest - len(question.prompt.ids)), 1)

    def _seed_of(self, prompt: Sample) -> int:
        """It follows from the prompt and not from its place, so a prompt is answered as it would be alone.

        A prompt that is asked again gets another seed, so that repeating a row gives further samples.
        """
        if self.sampling is None:
            return 0
        media = [os.path.basename(portable(items[0].location, "")) for items in prompt.media()]
        digest = hashlib.blake2b(ascii((prompt.ids, media)).encode(), digest_size=16).digest()
        self._times_asked[digest] += 1
        described = ascii((self.sampling.seed, digest, self._times_asked[digest]))
        return int.from_bytes(hashlib.blake2b(described.encode(), digest_size=8).digest())
