"""Each kind of row in the spellings of the tools and data sets that write it."""

import json
import re

import pytest
import yaml

from motley.data.conversation import Media
from motley.data.index import notes
from motley.data.problems import BadSample
from motley.data.rows.reader import read_row
from motley.data.rows.schema import RowSchema
from tests.tiny import chat


def shown(conversation):
    """As `user: <image a.png>why | assistant: ⟦(thought) text call({…})⟧`."""

    def part_text(part):
        if not isinstance(part, Media):
            return part
        times = f" {part.offset:g}+{part.duration:g}" if part.duration else ""
        return f"<{part.kind} {part.reference}{times}>"

    def turn_text(turn):
        thought = f"({turn.thought}) " if turn.thought else ""
        calls = "".join(f"{call.name}({json.dumps(call.arguments)})" for call in turn.calls)
        text = thought + "".join(map(part_text, turn.parts)) + calls
        return f"{turn.role}: ⟦{text}⟧" if turn.supervised else f"{turn.role}: {text}"

    tools = [f"tool {tool['function']['name']}" for tool in conversation.tools]
    return " | ".join([*tools, *map(turn_text, conversation.turns)])


def read(row, **settings):
    """The row's samples, of which no key in a turn or part is left unread."""
    reading = read_row(row, RowSchema(**settings))
    assert not reading.unread_keys
    return " & ".join(map(shown, reading.conversations))


def messages(*turns, **columns):
    return {"messages": [{"role": role, "content": content, **keys} for role, content, keys in turns], **columns}


def sharegpt(*turns, **columns):
    return {"conversations": [{"from": role, "value": value} for role, value in turns], **columns}


def answered(**keys):
    return messages(("user", "q", {}), ("assistant", "a", keys))


def asked(content, **keys):
    return messages(("user", content, keys), ("assistant", "a", {}))


QA = "user: q | assistant: ⟦a⟧"
SEEING = "user: <image a.png>q | assistant: ⟦a⟧"
HEARING = "user: <audio a.wav>q | assistant: ⟦a⟧"
THINKING = "user: q | assistant: ⟦(t) a⟧"
LEARNT = [
    {"weight": 1}, {"weight": 1.0}, {"weight": "1"}, {"weight": None}, {"loss": True}, {"loss_scale": 1.0},
    {"train": "True"}, {"masked": False},
]  # fmt: skip
MASKED = [
    {"weight": 0}, {"weight": "0"}, {"weight": 0.0}, {"Weight": False}, {"loss": False}, {"loss": "false"},
    {"loss_weight": 0}, {"lossWeight": 0}, {"loss_scale": 0}, {"loss_mask": 0}, {"step_loss_mask": 0}, {"train": False},
    {"training": False}, {"trainable": False}, {"masked": True}, {"masked": 1}, {"weight": 1, "train": False},
    {"train_on_turn": False}, {"compute_loss": False}, {"supervised": False}, {"ignore_loss": True}, {"no_loss": True},
]  # fmt: skip


@pytest.mark.parametrize("mask", LEARNT, ids=str)
def test_a_mask_that_says_yes_leaves_the_answer_learnt(mask):
    assert read(answered(**mask)) == QA


@pytest.mark.parametrize("mask", MASKED, ids=str)
def test_a_mask_that_says_no_leaves_the_answer_in_the_context(mask):
    assert read(answered(**mask)) == "user: q | assistant: a"


@pytest.mark.parametrize("mask", [{"weight": 0.5}, {"loss_scale": 2}, {"loss_weight": "0.1"}, {"weight": -1}], ids=str)
def test_a_fractional_weight_is_refused_unless_it_is_ignored(mask):
    [name] = mask
    with pytest.raises(BadSample, match=rf"unsupported weight: `{name}` .* data\.ignore: \[{name}\]"):
        read(answered(**mask))
    assert read(answered(**mask), ignore=(name,)) == QA


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        (answered(mask=False), {"mask"}),  # trainers disagree on which way it reads
        (answered(label=0), {"label"}),
        (answered(train_detail=[{"begin_offset": 0, "end_offset": 1, "train": False}]), {"train_detail"}),
        (answered(metadata={"weight": 0}), {"metadata"}),
        (answered(rating=2, critique="wrong"), {"rating", "critique"}),
        (asked("q", attachment_url="a.png"), {"attachment_url"}),
        (asked("q", file="report.pdf"), {"file"}),
        (asked([{"type": "text", "text": "q", "loss": False}]), {"loss"}),
        (asked([{"type": "text", "body": "q"}]), {"body"}),
        (asked([{"type": "text", "text": "q", "value": "r"}]), {"value"}),
        (asked([{"type": "image", "image": "a.png", "crop": [1, 2, 3, 4]}]), {"crop"}),
        (asked([{"type": "audio", "audio": "a.wav", "start": 1, "end": 2}]), {"start", "end"}),
        (asked([{"type": "audio", "audio": "a.wav", "start_time": 1, "end_time": 2}]), {"start_time", "end_time"}),
        ({"texts": [{"user": "q", "assistant": "a", "hint": "h"}]}, {"hint"}),
    ],
)
def test_an_unknown_key_in_a_turn_or_part_is_reported_until_it_is_ignored(row, keys):
    assert read_row(row, RowSchema()).unread_keys == keys
    assert not read_row(row, RowSchema(ignore=tuple(keys))).unread_keys


WILDCHAT_TURN = {
    "country": "Chile", "hashed_ip": "1f", "header": {"accept-language": "es", "user-agent": "Mozilla"},
    "language": "English", "redacted": False, "state": "Maule", "timestamp": "2023-04-09T00:02:53Z", "toxic": False,
    "turn_identifier": 101, "openai_id": "chatcmpl-1", "created": 17, "temperature": 1.0, "top_p": 1.0,
    "system_fingerprint": "fp_1", "token_counter": 9, "usage": {"prompt_tokens": 3},
}  # fmt: skip
WILDCHAT = {
    "conversation_hash": "c9", "model": "gpt-4", "timestamp": "2023-04-09", "turn": 1, "language": "English",
    "conversation": [
        {"content": "q", "role": "user", **WILDCHAT_TURN}, {"content": "a", "role": "assistant", **WILDCHAT_TURN}
    ],
    "openai_moderation": [{"flagged": False}], "detoxify_moderation": [{"insult": 0.1}], "toxic": False,
    "redacted": False, "state": "Maule", "country": "Chile", "hashed_ip": "1f", "header": {"user-agent": "Mozilla"},
}  # fmt: skip
SKY = {"name": "sky", "description": "Tells the weather", "parameters": {"type": "object", "properties": {}}}
CALL = {"name": "sky", "arguments": {"city": "Rome"}}
CALL_IN_TEXT = {"name": "sky", "arguments": '{"city": "Rome"}'}
CALLING = 'tool sky | user: q | assistant: ⟦sky({"city": "Rome"})⟧ | tool: sun | assistant: ⟦a⟧'


def openai_call(tools=({"type": "function", "function": SKY},), result_role="tool", **call):
    turns = [("user", "q", {}), ("assistant", None, call), (result_role, "sun", {"tool_call_id": "1", "name": "sky"})]
    return messages(*turns, ("assistant", "a", {}), tools=list(tools), parallel_tool_calls=False)


def lhotse_cut(*supervisions, **fields):
    source = {"type": "file", "channels": [0], "source": "a.wav"}
    recording = {"id": "r", "sources": [source], "sampling_rate": 16000, "num_samples": 80000, "duration": 5.0}
    described = [
        {"id": "s", "recording_id": "r", "start": start, "duration": 1.0, "channel": 0, "text": text, "speaker": "x"}
        for start, text in supervisions
    ]
    cut = {"id": "c", "start": 1.0, "duration": 2.0, "channel": 0, "supervisions": described, "recording": recording}
    return cut | {"type": "MonoCut", **fields}


def label_studio(*values, kind="textarea", data=None):
    results = [{"id": "x", "from_name": "caption", "to_name": "image", "type": kind, "value": v} for v in values]
    annotations = [{"id": 1, "completed_by": 1, "result": results, "was_cancelled": False, "lead_time": 3.2}]
    return {"id": 1, "annotations": annotations, "data": data or {"captioning": "a.png"}, "project": 1, "drafts": []}


LABEL_STUDIO_MIN = {"id": 1, "annotator": 1, "annotation_id": 3, "created_at": "2024-01-01", "lead_time": 3.2}
SERVED = "/data/local-files/?d=a.png"
CAPTION = "user: <image a.png> | assistant: ⟦a⟧"
ROWS = {
    "WildChat": (WILDCHAT, QA),
    "WildChat's empty question": (
        asked("", **WILDCHAT_TURN | {"state": "Autonomous City of Buenos Aires"}), "user:  | assistant: ⟦a⟧"
    ),
    "OpenAI's reply": (answered(refusal=None, annotations=[], audio=None, function_call=None, name="bot"), QA),
    "OpenAI's developer": (
        messages(("developer", "s", {}), ("user", "q", {}), ("assistant", "a", {})), f"system: s | {QA}"
    ),
    "OpenAI's metadata": (answered(metadata={"batch": "7"}, logprobs={"content": [{"token": "a"}]}), QA),
    "OpenAI's image": (asked([{"type": "image_url", "image_url": {"url": "a.png", "detail": "low"}}, "q"]), SEEING),
    "OpenAI's input parts": (
        asked([{"type": "input_image", "image_url": "a.png"}, {"type": "input_text", "text": "q"}]),
        SEEING,
    ),
    "OpenAI's pair": (
        {
            "input": chat("q"),
            "preferred_output": [{"role": "assistant", "content": "a"}],
            "non_preferred_output": [{"role": "assistant", "content": "b"}],
        },
        QA,
    ),
    "Gemini": (
        {"contents": [{"role": "user", "parts": [{"text": "q"}]}, {"role": "model", "parts": [{"text": "a"}]}]},
        QA,
    ),
    "Anthropic's image": (
        asked([{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}, "q"]),
        SEEING.replace("a.png", "data:;base64,AA"),
    ),
    "Qwen's parts": (asked([{"image": "a.png"}, {"text": "q"}]), SEEING),
    "Qwen's sizes": (asked([{"type": "image", "image": "a.png", "max_pixels": 9}, "q"]), SEEING),
    "parts with value": (asked([{"type": "image", "value": "a.png"}, {"type": "text", "value": "q"}]), SEEING),
    "parts with index": (asked([{"type": "image", "index": 0, "text": None}, "q"]) | {"images": ["a.png"]}, SEEING),
    "images in a turn": (asked("<image>q", images=["a.png"]), SEEING),
    "image_url in a turn": (asked("q", image_url={"url": "a.png"}), SEEING),
    "audio in a turn": (asked("q", audio="a.wav"), HEARING),
    "a tagged clip": (asked("<audio>a.wav</audio>q"), HEARING),
    "a numbered picture": (asked("Picture 1: <img>a.png</img>q"), SEEING.replace("<image", "Picture 1: <image")),
    "MMMU's placeholders": (
        {"question": "<image 2> or <image 1>", "image_1": "a.png", "image_2": "b.png", "answer": "a"},
        "user: <image b.png> or <image a.png> | assistant: ⟦a⟧",
    ),
    "reasoning": (answered(reasoning="t"), THINKING),
    "a part of thinking": (
        messages(("user", "q", {}), ("assistant", [{"type": "thinking", "thinking": "t", "signature": "x"}, "a"], {})),
        THINKING,
    ),
    "a column of reasoning": ({"question": "q", "reasoning_content": "t", "answer": "a"}, THINKING),
    "gpt-oss": (messages(("user", "q", {"thinking": None}), ("assistant", "a", {"thinking": "t"})), THINKING),
    "OpenAI's call": (openai_call(tool_calls=[{"id": "1", "type": "function", "function": CALL_IN_TEXT}]), CALLING),
    "arguments as an object": (openai_call(tool_calls=[{"type": "function", "function": CALL}]), CALLING),
    "a bare call": (openai_call([SKY], tool_calls=[CALL]), CALLING),
    "calls in a text": (openai_call([json.dumps(SKY)], tool_calls=json.dumps([CALL])), CALLING),
    "OpenAI's older call": (openai_call([SKY], "function", function_call=CALL_IN_TEXT), CALLING),
    "ShareGPT's call": (
        sharegpt(
            ("human", "q"), ("function_call", json.dumps(CALL)), ("observation", "sun"), ("gpt", "a"),
            tools=json.dumps([SKY]),
        ),
        CALLING,
    ),
    "ms-swift's calls": (
        messages(
            ("user", "q", {}), *[("tool_call", json.dumps(CALL), {})] * 2, *[("tool_response", "sun", {})] * 2,
            ("assistant", "a", {}), tools=json.dumps([{"type": "function", "function": SKY}]),
        ),
        CALLING.replace("sky({", 'sky({"city": "Rome"})sky({').replace("tool: sun", "tool: sun | tool: sun"),
    ),
    "a call as a part": (
        messages(
            ("user", "q", {}), ("assistant", [{"type": "tool_call", "value": json.dumps(CALL)}], {}),
            ("tool", [{"type": "text", "value": "sun"}], {}), ("assistant", "a", {}), tools=json.dumps([SKY]),
        ),
        CALLING,
    ),
    "xLAM": (
        {"query": "q", "answers": json.dumps([CALL, {"name": "now", "arguments": {}}]), "tools": json.dumps([SKY])},
        'tool sky | user: q | assistant: ⟦sky({"city": "Rome"})now({})⟧',
    ),
    "no tools in a text": (chat("q", "a", tools="[]"), QA),
    "Lhotse": (lhotse_cut((1.0, "b"), (0.0, "a")), "user: <audio a.wav 1+2> | assistant: ⟦a b⟧"),
    "early Lhotse": (lhotse_cut((0.0, "a"), type="Cut"), "user: <audio a.wav 1+2> | assistant: ⟦a⟧"),
    "Lhotse with features": (
        lhotse_cut((0.0, "a"), features={"type": "fbank"}, custom={"lang": "en"}),
        "user: <audio a.wav 1+2> | assistant: ⟦a⟧",
    ),
    "Label Studio": (label_studio({"text": ["a", "b"]}), f"{CAPTION} & {CAPTION.replace('⟦a', '⟦b')}"),
    "Label Studio's local files": (label_studio({"text": ["a"]}, data={"image": SERVED}), CAPTION),
    "Label Studio's JSON-MIN": ({"captioning": SERVED, "caption": "a", **LABEL_STUDIO_MIN}, CAPTION),
    "Label Studio's JSON-MIN with image": ({"image": SERVED, "caption": "a", **LABEL_STUDIO_MIN}, CAPTION),
    "UltraFeedback": (
        {"prompt": "q", "chosen": chat("q", "a")["messages"], "rejected": chat("q", "b")["messages"], **chat("q", "a")},
        QA,
    ),
    "Orca's pairs": ({"system": "", "question": "q", "chosen": "a", "rejected": "b"}, QA),
    "ShareGPT's pairs": (
        sharegpt(("human", "q"), chosen={"from": "gpt", "value": "a"}, rejected={"from": "gpt", "value": "b"}),
        QA,
    ),
    "ms-swift's pairs": (chat("q", "a", rejected_response="b"), QA),
    "a desirable row": ({"prompt": "q", "completion": "a", "label": True}, QA),
    "a prompt that repeats the messages": (chat("q", "a", prompt="q", prompt_id="1f"), QA),
    "VQA": ({"question": "q", "answers": [{"answer": text} for text in "baa"], "question_type": "x"}, QA),
    "XTuner": ({"conversation": [{"system": "", "input": "q", "output": "a"}]}, QA),
    "OpenAssistant's roles": (messages(("prompter", "q", {}), ("assistant", "a", {})), QA),
    "messages in a text": ({"messages": json.dumps(chat("q", "a")["messages"])}, QA),
    "messages by column": ({"conversations": {"from": ["human", "gpt"], "value": ["q", "a"]}}, QA),
    "Alpaca with its rendering": ({"instruction": "q", "input": "", "output": "a", "text": "### q\n### a"}, QA),
}  # fmt: skip


@pytest.mark.parametrize("name", ROWS)
def test_a_row_is_read_unaided(name):
    row, expected = ROWS[name]
    assert read(row) == expected


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "completion": "a", "label": False},
        {"prompt": "q", "completion": "a", "label": "False"},
        {"prompt": chat("q")["messages"], "completion": [{"role": "assistant", "content": "a"}], "label": False},
        chat("q", "a", label=False),
        {"instruction": "q", "output": "a", "kto_tag": False},
        {"image": "a.png", "text": "a", "desirable": 0},
    ],
    ids=str,
)
def test_a_row_marked_undesirable_is_left_out(row):
    with pytest.raises(BadSample, match=notes.UNDESIRABLE):
        read(row)


AMBIGUOUS = [  # a row, and what it is with the line that its refusal gives
    ({"question": "q", "context": "c", "answers": {"text": ["a"], "answer_start": [0]}}, "user: c\nq | assistant: ⟦a⟧"),
    ({"question": "q", "passage": "c", "answer": True}, "user: c\nq | assistant: ⟦true⟧"),
    ({"question": "q", "options": ["x", "y"], "answer": "a"}, "user: q\nx\ny | assistant: ⟦a⟧"),
    ({"question": "q", "A": "x", "B": "y", "answer": "a"}, "user: q\nx\ny | assistant: ⟦a⟧"),
    ({"question": "q", "option_a": "x", "option_b": "y", "answer": "a"}, "user: q\nx\ny | assistant: ⟦a⟧"),
    ({"question": "q", "answer_choices": ["x", "y"], "answer": "a"}, "user: q\nx\ny | assistant: ⟦a⟧"),
    ({"question": "q", "mc_options": ["q", "a"], "answer": "a"}, "user: q\nq\na | assistant: ⟦a⟧"),
    ({"question": "q", "ctx": "c", "answer": "a"}, "user: c\nq | assistant: ⟦a⟧"),
    ({"question": "q", "source_text": "c", "answer": "a"}, "user: c\nq | assistant: ⟦a⟧"),
    ({"instruction": "q", "input_text": "c", "output": "a"}, "user: c\nq | assistant: ⟦a⟧"),
    ({"instruction": "q", "question": "r", "output": "a"}, "user: q\nr | assistant: ⟦a⟧"),
    ({"image": "a.png", "user_query": "q", "answer": "a"}, SEEING),
    ({"image": "a.png", "frage": "q", "answer": "a"}, SEEING),
    ({"image": "a.png", "question": "q", "solution": "a"}, SEEING),
    ({"photo": "a.png", "question": "q", "answer": "a"}, SEEING),
    ({"wav": "a.wav", "question": "q", "answer": "a"}, HEARING),
    ({"filename": "a.png", "question": "q", "answer": "a"}, SEEING),
    ({"image": "a.png", "caption": "", "description": "a"}, CAPTION),
    ({"audio": "a.wav", "start_time": 1, "end_time": 3, "text": "a"}, "user: <audio a.wav 1+2> | assistant: ⟦a⟧"),
    ({"audio": "a.wav", "start": 1, "duration": 2, "text": "a"}, "user: <audio a.wav 1+2> | assistant: ⟦a⟧"),
    ({"audio": "a.wav", "start_sec": 1, "stop_sec": 3, "text": "a"}, "user: <audio a.wav 1+2> | assistant: ⟦a⟧"),
    ({"audio": "a.wav", "t_start": 1, "t_end": 3, "text": "a"}, "user: <audio a.wav 1+2> | assistant: ⟦a⟧"),
    ({"prompt": "q", "completion": "a", "label": 1}, QA),
]


@pytest.mark.parametrize(("row", "expected"), AMBIGUOUS, ids=str)
def test_an_ambiguous_row_is_refused_with_the_line_that_reads_it(row, expected):
    with pytest.raises(BadSample, match="ambiguous row") as refusal:
        read(row)
    line = re.search("`data.columns: (.*?)`", str(refusal.value))[1]
    assert read(row, columns=yaml.safe_load(line)) == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat("q", "a", loss_mask=[0, 1]), "`loss_mask` may say whether the answer is to be learnt"),
        (chat("q", "a", weight=0.5), "`weight` may say whether the answer is to be learnt"),
        ({"image": "a.png", "text": "a", "label": False}, "`label` may say whether the answer is to be learnt"),
        (chat("q", "a", context="c"), "`context` may be the question, its context or its choices"),
        (chat("q", "a", chat_template_kwargs={"enable_thinking": False}), "set it in data.template_args"),
        ({"image": "a.png", "image_b": "b.png", "text": "a"}, "`image_b` seems to hold further media"),
        ({"audio": "a.wav", "start_ms": 1000, "end_ms": 2000, "text": "a"}, "only seconds are read"),
        ({"chosen": "\n\nHuman: q\n\nAssistant: a", "rejected": "b"}, "`chosen` has no question beside it"),
        ({"question": "q", "answer": ["a", "b"]}, "one answer or several people's"),
        (chat("<image>Find <ref>", "<bbox>", image="a.png", bbox=[1, 2, 3, 4]), "`bbox` holds boxes"),
        (asked([{"type": "mesh", "mesh": "a.obj"}]), "unsupported media"),
        (answered(tool_calls=[{"name": "sky", "arguments": "{city"}]), "not a tool call"),
        (lhotse_cut((1.5, "a")), "a supervision reaches beyond it"),
        ({"id": "c", "tracks": [{"cut": lhotse_cut((0, "a"))}], "type": "MixedCut"}, "it is a 'MixedCut'"),
        (label_studio({"choices": ["cat"]}, kind="choices"), "is no caption of a whole medium"),
        (label_studio({"start": 1, "end": 2, "text": ["a"]}), "is no caption of a whole medium"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_row_that_no_setting_reads_is_refused_with_its_cause(row, message):
    with pytest.raises(BadSample, match=message):
        read(row)


def test_joined_cells_stay_text():
    row = {"Question": "{choices} {{ 7 * 7 }} {0}", "choices": ["x", {"y": 1}], "hint": None, "answer": "a"}
    columns = {"prompt": "{hint}\n{{{question}}}\n\n{choices}"}
    assert read(row, columns=columns) == 'user: {{choices} {{ 7 * 7 }} {0}}\n\nx\n{"y": 1} | assistant: ⟦a⟧'


def test_an_unread_column_is_noted_unless_it_is_harmless_or_ignored():
    row = chat("q", "a", id=1, source="web", created_at="2024", category="maths", difficulty=2)
    assert read_row(row, RowSchema(ignore=("Difficulty",))).notes == [notes.UNREAD_COLUMN + "category"]
