import re

import pytest

import motley
from tests import tiny
from tests.data.text.templates import TRL_TEMPLATES


@pytest.fixture
def seen(both, tmp_path):
    """Each sample as `user: … | assistant: ⟦…⟧`."""
    tiny.noise(tmp_path / "a.png"), tiny.noise(tmp_path / "b.png", 1), tiny.hiss(tmp_path / "a.wav", seconds=0.8)

    def shown(view):
        pieces = {
            "context": "{text}",
            "supervised": "⟦{text}⟧",
            "image": "{text}",
            "video": "<video {tokens}>",
            "audio": "<audio {tokens}>",
        }
        text = "".join(pieces[segment.kind].format(**segment._asdict()) for segment in view.segments)
        turns = text.replace("<|im_end|>⟧", "⟧<|im_end|>").removesuffix("<|im_end|>\n").split("<|im_end|>\n")
        return " | ".join(re.sub(r"^<\|im_start\|>(\w+)\n", r"\1: ", turn) for turn in turns)

    def seen(data, *overrides):
        path = tiny.write_rows(tmp_path / "data.jsonl", data) if isinstance(data, list) else data
        return [shown(view) for view in motley.inspect(both, [f"data.train={path}", *overrides])]

    return seen


@pytest.fixture
def qwen_template():
    """The override for a template that renders tools."""
    return f"data.chat_template={TRL_TEMPLATES / 'qwen2_5.jinja'}"
