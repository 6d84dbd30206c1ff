"""Each file of `inputs/` stands for a kind of data that trainers are known to misread."""

import json
import re
from pathlib import Path

import pytest

import motley
from motley import MotleyError

INPUTS = Path(__file__).parent / "inputs"
THINK = f"data.chat_template={INPUTS / 'think.jinja'}"
SUM = "user: 2+2? | assistant: ⟦4⟧"
RED_SQUARE = "user: <image> | assistant: ⟦A red square.⟧"
COLOUR = "user: <image>Colour? | assistant: ⟦Red.⟧"
GRASS = {"grass": "green", "snow": "white", "coal": "black", "blood": "red"}


def row_of(name, number):
    return json.loads((INPUTS / name).read_text().splitlines()[number - 1])


@pytest.mark.parametrize(
    ("name", "settings", "samples"),
    [
        ("part-value.jsonl", [], [SUM] * 2),
        ("turn-masks.jsonl", [], ["user: 2+2? | assistant: 5 | user: Try again. | assistant: ⟦4⟧"] * 5),
        ("reasoning.jsonl", [THINK], ["user: 2+2? | assistant: ⟦<think>\nTwo pairs make four.\n</think>\n\n4⟧"] * 2),
        (
            "think-prefix.jsonl",
            [THINK],
            [f"user: Colour of {thing}? | assistant: ⟦<think>\n\n</think>\n\n{hue}⟧" for thing, hue in GRASS.items()],
        ),
        (
            "media-in-turn.jsonl",
            [],
            [
                COLOUR,
                "user: <audio 50> | assistant: ⟦A hum.⟧",
                COLOUR,
                RED_SQUARE,
                "user: <image><image>Same colour? | assistant: ⟦No.⟧",
            ],
        ),
        ("preference.jsonl", [], [f"user: 1+1? | assistant: 2 | {SUM}"]),
        (
            "clip-times.jsonl",
            ["data.columns={start: start, end: end}"],
            ["user: <audio 13> | assistant: ⟦one word⟧"] * 2,
        ),
        ("common-voice.tsv", [], ["user: <audio 50> | assistant: ⟦Good morning.⟧"]),
        ("prose.txt", [], ["N⟦otes on a long walk.\nWell, answer, he said.\nWe went on, slowly, uphill.\n⟧<|im_end|>"]),
        ("class-label.parquet", ["data.columns={text: label}"], ["user: <image> | assistant: ⟦dog⟧"]),
        ("coco.json", [], [RED_SQUARE]),
        ("sidecars", [], [RED_SQUARE]),
        (
            "list-answers.jsonl",
            [],
            [
                RED_SQUARE,
                "user: <image> | assistant: ⟦Something red.⟧",
                "user: <image>Colour? | assistant: ⟦red⟧",
                'user: Name and size? | assistant: ⟦{"name": "box", "size": 3}⟧',
            ],
        ),
        ("bare-lists.jsonl", [], ["user: 1+1? | assistant: ⟦2⟧", SUM]),
        ("pretrain-role.jsonl", [], ["R⟦ivers run downhill.⟧<|im_end|>"]),
        ("dots.tar", [], ["user: <image> | assistant: ⟦first⟧", "user: <image> | assistant: ⟦second⟧"]),
        ("excel-1252.csv", ["data.encoding=cp1252"], ["user: <image> | assistant: ⟦Carré rouge⟧"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_gives_its_samples(name, settings, samples, seen):
    assert seen(INPUTS / name, *settings) == samples


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("grounding.jsonl", "`objects` holds boxes"),
        ("special-tokens.jsonl", "`data.special_tokens: tokens` or `data.special_tokens: text`"),
        ("clip-times.jsonl", "`data.columns: {start: start, end: end}`"),
        ("excel-1252.csv", "data.encoding"),
        ("tool-calls.jsonl", "the template of .* cannot render tool calls"),
        ("tools-column.jsonl", "the template of .* cannot render tools"),
        ("reasoning.jsonl", "the template of .* has no place for reasoning"),
    ],
)
def test_a_file_that_cannot_be_read_unaided_is_refused_with_its_cause(name, message, seen):
    with pytest.raises(MotleyError, match=message):
        seen(INPUTS / name)


def test_an_undesirable_row_is_counted(seen, capsys):
    seen(INPUTS / "preference.jsonl")
    assert "skipped 1 × marked undesirable" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("number", "column", "sample"),
    [
        (1, None, COLOUR),
        (2, "text", COLOUR),
        (3, "context", "user: It opened in 1987.\nWhen did it open? | assistant: ⟦1987⟧"),
        (4, "context", "user: <audio 50>Which note? | assistant: ⟦A⟧"),
        (5, "choices", "user: <image>Colour?\nblue\nred | assistant: ⟦1⟧"),
    ],
)
def test_a_question_is_read_or_refused_with_a_line_that_reads_it(number, column, sample, seen):
    rows, settings = [row_of("question-dropped.jsonl", number)], [f"data.media_root={INPUTS}"]
    if column:
        with pytest.raises(MotleyError, match=f"ambiguous row: `{column}`") as refusal:
            seen(rows, *settings)
        settings.append("data.columns=" + re.search("`data.columns: (.*?)`", str(refusal.value))[1])
    assert seen(rows, *settings) == [sample]


def test_the_times_of_a_clip_name_its_second(both):
    settings = [f"data.train={INPUTS / 'clip-times.jsonl'}", "data.columns={start: start, end: end}"]
    index = motley.index(both, settings)["train"]
    clips = [item for number in range(2) for item in index.items_of(number)]
    assert [(clip.start / clip.height, clip.width / clip.height) for clip in clips] == [(1, 1)] * 2


def test_special_tokens_are_tokens_or_text_as_the_recipe_says(both):
    def special_tokens(choice):
        settings = [f"data.train={INPUTS / 'special-tokens.jsonl'}", f"data.special_tokens={choice}"]
        [view] = motley.inspect(both, settings)
        return view.text, [part.text[start:stop] for part in view.segments for start, stop in part.special]

    text = row_of("special-tokens.jsonl", 1)["text"]
    assert special_tokens("tokens") == (text, ["<|im_start|>", "<|im_end|>"] * 2)
    assert special_tokens("text") == (text + "<|im_end|>", ["<|im_end|>"])


def test_calls_are_supervised_and_tools_and_results_are_not(seen, qwen_template):
    [sample] = seen(INPUTS / "tool-calls.jsonl", qwen_template)
    call = '<tool_call>\n{"name": "sky", "arguments": {}}\n</tool_call>'
    assert re.findall("⟦(.*?)⟧", sample, re.DOTALL) == [call, "Sunny."]
    assert "<tool_response>\nsun\n</tool_response>" in sample

    [sample] = seen(INPUTS / "tools-column.jsonl", qwen_template)
    assert '<tools>\n{"type": "function", "function": {"name": "sky"}}\n</tools>' in sample
    assert re.findall("⟦(.*?)⟧", sample, re.DOTALL) == ['<tool_call>{"name":"sky"}</tool_call>']
