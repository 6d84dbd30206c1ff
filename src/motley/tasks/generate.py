"""Answer one prompt, or each row of a data set."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from motley.data.conversation import Media, Turn, conversation_of
from motley.data.index.reader import Index
from motley.data.media.modality import AUDIO, IMAGE, VIDEO
from motley.data.problems import BadSample
from motley.engine.answering import DEFAULT_NEW_TOKENS, Answerer, Question, check_new_tokens, read_sampling
from motley.engine.inference import Run, RunLike, Untrained, index_of, open_model, trained_prompt
from motley.engine.input.bad_samples import report_left_out
from motley.engine.kept_lines import kept_lines
from motley.engine.logging.reporter import Reporter
from motley.engine.prediction_file import Kept, PredictionFile
from motley.engine.predictions import Line, Wording, rows_in_order, skipped_line
from motley.errors import MotleyError
from motley.models.llm.sampling import Sampling
from motley.recipe import RecipeLike

File = str | os.PathLike[str]


def generate(
    run: RunLike | RecipeLike,
    prompt: str | None = None,
    image: File | Sequence[File] = (),
    audio: File | Sequence[File] = (),
    *,
    video: File | Sequence[File] = (),
    system: str | None = None,
    data: File | None = None,
    output: File | None = None,
    max_new_tokens: int = DEFAULT_NEW_TOKENS,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    overrides: Iterable[str] = (),
    reporter: Reporter | None = None,
) -> str | list[Line]:
    """Returns the answer of a run, or of a recipe's model before training. It is greedy unless `temperature` is set.

    Media go where the prompt says `<image>`, `<video>` or `<audio>`, or else before it. The default prompt is the one
    that captions and transcripts were trained with.

    With `data`, it returns a dictionary for each row, whose `prediction` is the answer, and writes them to `output`.
    """
    reporter = reporter or Reporter()
    files_by_kind = {IMAGE: _as_list(image), VIDEO: _as_list(video), AUDIO: _as_list(audio)}
    media = [Media(os.fspath(file), kind) for kind, files in files_by_kind.items() for file in files]
    media_flags = [f"--{kind}" for kind, files in files_by_kind.items() if files]
    check_new_tokens(max_new_tokens)
    sampling = read_sampling(temperature, top_k, top_p, seed, reporter)

    if data is not None:
        text_flags = [flag for flag, text in (("--prompt", prompt), ("--system", system)) if text is not None]
        if flags := text_flags + media_flags:
            raise MotleyError(f"{flags[0]}: cannot be given together with --data, whose rows are the prompts")
        return _answer_rows(open_model(run, overrides, reporter), data, output, max_new_tokens, sampling, reporter)

    if output is not None:
        raise MotleyError("--output: is for the answers to --data; a single answer is printed")
    if prompt is None and not media:
        raise MotleyError("--prompt: is required without --image, --video, --audio or --data")
    opened = open_model(run, overrides, reporter)
    try:
        return _answer_prompt(opened, prompt, system, media, max_new_tokens, sampling)
    except BadSample as bad:
        raise MotleyError(f"{' or '.join(media_flags) or '--prompt'}: {bad}") from None


def _answer_prompt(
    opened: Run | Untrained,
    prompt: str | None,
    system: str | None,
    media: list[Media],
    max_new_tokens: int,
    sampling: Sampling | None,
) -> str:
    if prompt is None:
        prompt = trained_prompt(opened.assembly.recipe.data)
    if prompt is None:
        raise MotleyError("--prompt: is required, since the run's data sets have different prompts")
    turns = [Turn("system", (system,))] if system else []
    turns.append(Turn("user", (prompt,)))
    sample = opened.builder.sample(conversation_of(turns, media), Path.cwd(), prompt=True)
    longest = opened.assembly.llm.longest
    if longest and len(sample.ids) >= longest:
        raise MotleyError(f"--prompt: has {len(sample.ids)} tokens, but the model takes fewer than {longest}")
    chat = opened.builder.chat
    with opened.loaded() as model:
        answer = Answerer(model, chat, sampling).answer(Question(sample, max_new_tokens))
    return chat.answer(answer.ids)


def _answer_rows(
    opened: Run | Untrained,
    data: File,
    output: File | None,
    max_new_tokens: int,
    sampling: Sampling | None,
    reporter: Reporter,
) -> list[Line]:
    index = index_of(data, opened, reporter, as_prompts=True)
    file = None if output is None else PredictionFile(output, index)
    chat = opened.builder.chat
    with opened.loaded() as model:
        kept = Kept()
        if file:
            assert model.sources is not None
            settings = (max_new_tokens, sampling, chat.template)
            kept = kept_lines(file, index, model.rank, model.sources, settings, reporter)
        lines = _lines(Answerer(model, chat, sampling), opened, index, kept, max_new_tokens, reporter)
        try:
            if file is None:
                return list(lines)
            file.write(lines)
            return file.read()
        finally:
            reporter.finish()


def _lines(
    answerer: Answerer, opened: Run | Untrained, index: Index, kept: Kept, max_new_tokens: int, reporter: Reporter
) -> Iterator[Line]:
    questions = (Question(index.sample(number), max_new_tokens) for number in range(len(index)))
    answers = answerer.answers(questions, len(index), "Answering", reporter, first=kept.samples)
    wording = Wording(opened.builder.chat)
    skips = opened.assembly.recipe.data.on_bad_sample == "skip"
    for row in islice(rows_in_order(index, len(index)), kept.rows, None):
        if not row.samples:
            yield skipped_line(row.place, row.fault)
            continue
        (number,) = row.samples
        answer = next(answers)
        if isinstance(answer, BadSample):
            report_left_out({number: str(answer)}, index, skips, reporter)
            yield skipped_line(row.place, str(answer))
        else:
            yield wording.line(row.place, index.sample(number), answer)


def _as_list(files: File | Sequence[File]) -> Sequence[File]:
    return [files] if isinstance(files, str | os.PathLike) else files
