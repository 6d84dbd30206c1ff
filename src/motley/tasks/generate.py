"""Answer one prompt."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from motley.data.conversation import AUDIO, IMAGE, Media, Turn, conversation_of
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
    system: str | None = None,
    max_new_tokens: int = 128,
    overrides: Iterable[str] = (),
) -> str:
    """The greedy answer. Media go where the prompt says `<image>` or `<audio>`, or else before it.

    Without a prompt, it is the one that captions and transcripts were trained with.
    """
    given = {IMAGE: _listed(image), AUDIO: _listed(audio)}
    media = [Media(os.fspath(file), kind) for kind, files in given.items() for file in files]
    if max_new_tokens < 1:
        raise MotleyError(f"--max-new-tokens: must be at least 1, not {max_new_tokens}")
    if prompt is None and not media:
        raise MotleyError("--prompt: is required without --image or --audio")
    opened = Run(run, overrides)
    prompt = _trained_prompt(opened.assembly.recipe.data) if prompt is None else prompt
    turns = [*([Turn("system", (system,))] if system else []), Turn("user", (prompt,))]
    chat = opened.builder.chat
    try:
        sample = opened.builder.sample(conversation_of(turns, media), Path.cwd(), prompt=True)
        if (longest := opened.assembly.llm.longest) and len(sample.ids) >= longest:
            raise MotleyError(f"--prompt: has {len(sample.ids)} tokens, but the model takes fewer than {longest}")
        with opened.loaded() as model:
            return chat.answer(model.generate([sample], max_new_tokens, chat.stop_ids())[0])
    except BadSample as bad:
        flags = " or ".join(f"--{kind}" for kind, files in given.items() if files)
        raise MotleyError(f"{flags or '--prompt'}: {bad}") from None


def _listed(files: File | Sequence[File]) -> Sequence[File]:
    return [files] if isinstance(files, str | os.PathLike) else files


def _trained_prompt(data: Data) -> str:
    if len(prompts := {entry.prompt or data.prompt or "" for entry in data.train}) > 1:
        raise MotleyError("--prompt: is required, since the run's data sets have different prompts")
    return prompts.pop()
