"""Answer one prompt."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from motley.data.conversation import Turn, conversation_of
from motley.data.problems import BadSample
from motley.errors import MotleyError
from motley.tasks.trained import Run, RunLike

ImageFile = str | os.PathLike[str]


def generate(
    run: RunLike,
    prompt: str,
    image: ImageFile | Sequence[ImageFile] = (),
    *,
    system: str | None = None,
    max_new_tokens: int = 128,
    overrides: Iterable[str] = (),
) -> str:
    """The greedy answer. Images go where the prompt says `<image>`, or else before it."""
    if max_new_tokens < 1:
        raise MotleyError(f"--max-new-tokens: must be at least 1, not {max_new_tokens}")
    opened = Run(run, overrides)
    files = [image] if isinstance(image, str | os.PathLike) else image
    turns = [*([Turn("system", (system,))] if system else []), Turn("user", (prompt,))]
    chat = opened.sampler.chat
    try:
        sample = opened.sampler.sample(conversation_of(turns, [os.fspath(f) for f in files]), Path.cwd(), prompt=True)
        if len(sample.ids) >= (longest := opened.assembly.llm.longest or len(sample.ids) + 1):
            raise MotleyError(f"--prompt: has {len(sample.ids)} tokens, but the model takes fewer than {longest}")
        with opened.loaded() as model:
            return chat.answer(model.generate([sample], max_new_tokens, chat.stop_ids())[0])
    except BadSample as bad:
        raise MotleyError(f"{'--image' if files else '--prompt'}: {bad}") from None
