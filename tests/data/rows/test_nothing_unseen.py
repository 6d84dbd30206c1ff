"""Renaming, adding or moving a key never changes what is learnt without a word."""

import copy

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from motley.data.index import notes
from motley.data.problems import BadSample
from motley.data.rows.reader import read_row
from motley.data.rows.schema import RowSchema

SYSTEM = "Keep all of it short."
QUESTION = "Which of these birds sings?"
ANSWER = "It is the small one."
WRONG = "It is the large one."
THOUGHT = "Let me listen to them."
STRAY = "Here is one more sentence."
TOOLS = [{"type": "function", "function": {"name": "sky"}}]
CALLS = [{"type": "function", "function": {"name": "sky", "arguments": '{"city": "Rome"}'}}]


def say(role, content, **keys):
    return {"role": role, "content": content, **keys}


ROWS = [
    {"messages": [say("system", SYSTEM), say("user", QUESTION), say("assistant", ANSWER, reasoning_content=THOUGHT)]},
    {"messages": [say("user", QUESTION), say("assistant", WRONG, weight=0), say("assistant", ANSWER)]},
    {"messages": [say("user", QUESTION, images=["a.png"]), say("assistant", ANSWER)], "system": SYSTEM},
    {
        "messages": [
            say("user", [{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": QUESTION}]),
            say("assistant", [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": ANSWER}]),
        ]
    },
    {"messages": [say("user", QUESTION), say("assistant", ANSWER, tool_calls=CALLS)], "tools": TOOLS},
    {"conversations": [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": ANSWER}], "image": "a.png"},
    {"texts": [{"user": QUESTION, "assistant": ANSWER}], "images": [{"path": "a.png"}]},
    {"instruction": QUESTION, "input": "One is small, one is large.", "output": ANSWER, "system": SYSTEM},
    {"question": QUESTION, "answer": ANSWER, "image": "a.png", "reasoning_content": THOUGHT},
    {"prompt": QUESTION, "chosen": ANSWER},
    {"prompt": QUESTION, "completion": WRONG, "label": False},
    {"audio_filepath": "a.wav", "text": ANSWER, "offset": 1.5},
    {"question": QUESTION, "answer": ANSWER, "video": "a.mp4", "video_start": 1.5},
    {
        "messages": [
            say("user", [{"type": "video", "video": ["a.png"], "fps": 2, "start": 1}]),
            say("assistant", ANSWER),
        ]
    },
    {"file_name": "a.png", "caption": ANSWER},
    {"text": ANSWER},
]
OPAQUE = ("tools", "arguments")  # their keys are handed to the template as they are
UNKNOWN_NAMES = st.sampled_from(["body", "frage", "payload", "extra", "q", "gold", "flag", "utterance", "x1"])
UNKNOWN_NAMES |= st.from_regex("z[a-z]{1,5}(_z[a-z]{1,4})?", fullmatch=True)
HARMLESS_NAMES = st.sampled_from(["uid", "source", "author", "metadata", "origin", "created_at", "num_items"])
RESPELLINGS = st.sampled_from([str.upper, str.title, " {} ".format, "{}s".format, "my_{}".format, "{}_2".format])
VALUES = st.sampled_from([STRAY, "b.png", ["b.wav"], 0, False, 0.5, {"text": STRAY}])


def objects_in(value, parent=None):
    """Each object of a row, with the object that holds it."""
    if isinstance(value, list):
        for entry in value:
            yield from objects_in(entry, parent)
    elif isinstance(value, dict):
        yield value, parent
        for name, entry in value.items():
            if name not in OPAQUE:
                yield from objects_in(entry, value)


def outcome(row):
    """What is learnt from the row, and whether anything is said about it."""
    try:
        reading = read_row(row, RowSchema())
    except BadSample:
        return None, True
    has_note = any(note.startswith((notes.UNREAD_COLUMN, notes.UNTITLED)) for note in reading.notes)
    return reading.conversations, has_note or bool(reading.unread_keys)


def assert_same_or_said(original, edited):
    learnt, is_said = outcome(edited)
    assert is_said or learnt == outcome(original)[0], edited


def pick(data):
    """A row, a copy to edit, one of its objects, and the object around that."""
    original = data.draw(st.sampled_from(ROWS))
    edited = copy.deepcopy(original)
    objects = list(objects_in(edited))
    return original, edited, *objects[data.draw(st.integers(0, len(objects) - 1))]


def test_nothing_is_said_of_the_rows_as_they_are():
    said = [row for row in ROWS if outcome(row)[1]]
    assert said == [row for row in ROWS if row.get("label") is False]


@settings(max_examples=600)
@given(st.data())
def test_renaming_a_key(data):
    original, edited, fields, _ = pick(data)
    old = data.draw(st.sampled_from(sorted(fields)))
    names = UNKNOWN_NAMES | RESPELLINGS.map(lambda respell: respell(old))
    if fields[old] in (QUESTION, ANSWER):  # whatever else stands under `uid` is taken for an id
        names |= HARMLESS_NAMES
    new = data.draw(names)
    assume(new not in fields)
    fields[new] = fields.pop(old)
    assert_same_or_said(original, edited)


@settings(max_examples=300)
@given(st.data())
def test_adding_a_key(data):
    original, edited, fields, _ = pick(data)
    name = data.draw(UNKNOWN_NAMES | HARMLESS_NAMES)
    assume(name not in fields)
    fields[name] = data.draw(VALUES)
    assert_same_or_said(original, edited)


@settings(max_examples=300)
@given(st.data())
def test_a_key_of_an_unknown_name_is_always_mentioned(data):
    _, edited, fields, _ = pick(data)
    fields[data.draw(UNKNOWN_NAMES)] = data.draw(VALUES)
    assert outcome(edited)[1], edited


@settings(max_examples=600)
@given(st.data())
def test_moving_a_key_up_or_down_or_into_an_object_of_its_own(data):
    original, edited, fields, parent = pick(data)
    name = data.draw(st.sampled_from(sorted(fields)))
    value = fields.pop(name)
    children = [child for child, holder in objects_in(edited) if holder is fields]
    targets = [target for target in (parent, *children) if target is not None and name not in target]
    number = data.draw(st.integers(0, len(targets)))
    if number < len(targets):
        targets[number][name] = value
    else:
        holder = data.draw(UNKNOWN_NAMES | HARMLESS_NAMES)
        assume(holder not in fields)
        fields[holder] = {name: value}
    assert_same_or_said(original, edited)


@pytest.mark.parametrize(
    ("video", "metadata", "is_said"),
    [(["a.png"], {"fps": 2}, True), ("a.mp4", {"start": 1}, True), ("a.mp4", {"fps": 30}, False)],
)
def test_a_videos_setting_under_a_harmless_name_is_mentioned(video, metadata, is_said):
    question = {"role": "user", "content": [{"type": "video", "video": video, "metadata": metadata}]}
    assert outcome({"messages": [question, {"role": "assistant", "content": ANSWER}]})[1] == is_said
