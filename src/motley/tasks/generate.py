"""Answer one prompt."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from motley.data.conversation import Conversation, Media, Turn, conversation_of
from motley.data.media.modality import AUDIO, IMAGE, VIDEO
from motley.data.problems import BadSample
from motley.engine.inference import Run, RunLike
from motley.errors import MotleyError
from motley.recipe import Data

File = str | os.PathLike[str]


def generate(
    run: RunLike,
    prompt: str | None = None,
    image: File | Sequence[File] = (),
    audio: File | Sequence[File] = (),
    *,
    video: File | Sequence[File] = (),
    system: str | None = None,
    max_new_tokens: int = 128,
    overrides: Iterable[str] = (),
) -> str:
    """Returns the run's greedy answer.

    Media go where the prompt says `<image>`, `<video>` or `<audio>`, or else before it. The default prompt is the one
    that captions and transcripts were trained with.
    """
    files_by_kind = {IMAGE: _as_list(image), VIDEO: _as_list(video), AUDIO: _as_list(audio)}
    media = [Media(os.fspath(file), kind) for kind, files in files_by_kind.items() for file in files]
    if max_new_tokens < 1:
        raise MotleyError(f"--max-new-tokens: must be at least 1, not {max_new_tokens}")
    if prompt is None and not media:
        raise MotleyError("--prompt: is required without --image, --video or --audio")
    opened = Run(run, overrides)
    if prompt is None:
        prompt = _trained_prompt(opened.assembly.recipe.data)
    turns = [Turn("system", (system,))] if system else []
    turns.append(Turn("user", (prompt,)))
    try:
        return _answer(opened, conversation_of(turns, media), max_new_tokens)
    except BadSample as bad:
        flags = " or ".join(f"--{kind}" for kind, files in files_by_kind.items() if files)
        raise MotleyError(f"{flags or '--prompt'}: {bad}") from None


def _answer(run: Run, conversation: Conversation, max_new_tokens: int) -> str:
    sample = run.builder.sample(conversation, Path.cwd(), prompt=True)
    longest = run.assembly.llm.longest
    if longest and len(sample.ids) >= longest:
        raise MotleyError(f"--prompt: has {len(sample.ids)} tokens, but the model takes fewer than {longest}")
    chat = run.builder.chat
    with run.loaded() as model:
        (generated,) = model.generate([sample], max_new_tokens, chat.stop_ids())
    return chat.answer(generated)


def _as_list(files: File | Sequence[File]) -> Sequence[File]:
    return [files] if isinstance(files, str | os.PathLike) else files


def _trained_prompt(data: Data) -> str:
    prompts = {entry.prompt or data.prompt or "" for entry in data.train}
    if len(prompts) > 1:
        raise MotleyError("--prompt: is required, since the run's data sets have different prompts")
    return prompts.pop()
