"""Each answer and its end mark are supervised, and nothing else, whatever the template."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from motley.data.problems import BadSample
from motley.data.rows.reader import read_row
from motley.data.rows.schema import RowSchema
from motley.data.sample import span_of
from motley.data.sample_builder import EncoderInfo, SampleBuilder
from motley.data.text.chat import Chat, ChatSettings
from motley.schedule.media_layout import MediaLayout, Piece
from tests import tiny
from tests.data.text.templates import ENDS, PARTS_ONLY

HEADERS = (
    "{{ bos_token }}{% for m in messages %}<|head|>{{ m.role }}<|neck|>\n\n{{ m.content | trim }}<|eot|>{% endfor %}"
    "{% if add_generation_prompt %}<|head|>assistant<|neck|>\n\n{% endif %}"
)
INSTRUCTIONS = (
    "{{ bos_token }}{% for m in messages %}{% if (m.role == 'user') != (loop.index0 is even) %}"
    "{{ raise_exception('roles must alternate') }}{% elif m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %}{{ m.content }} {{ eos_token }}{% endif %}{% endfor %}"
)
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% set answer = m.content.split('</think>')[-1].lstrip('\\n') %}"
    "{% if m.role != 'assistant' %}{{ m.content }}{% elif not loop.last %}{{ answer }}{% else %}<think>\n"
    "{{ m.content.split('</think>')[0].split('<think>')[-1].strip('\\n') if '</think>' in m.content }}\n</think>\n\n"
    "{{ answer }}{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
STYLES = {  # the tokenizer, and what follows an answer
    "chatml": ({}, "<|im_end|>"),
    "headers": (
        {"template": HEADERS, "specials": ("<|head|>", "<|neck|>", "<|eot|>", *ENDS), "bos_token": "<s>"},
        "<|eot|>",
    ),
    "instructions": ({"template": INSTRUCTIONS, "specials": ENDS, "bos_token": "<s>"}, " </s>"),
    "thinking": ({"template": THINKING}, "<|im_end|>"),
    "parts only, no end mark": ({"template": PARTS_ONLY, "specials": ENDS}, "</s>"),
    "none, padding is the end": ({"template": None, "specials": ENDS, "pad_token": "</s>"}, "</s>"),
}
BEFORE = {"none, padding is the end": " "}  # what the model writes between the generation prompt and its answer


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    folders = {style: tmp_path_factory.mktemp("style") for style in STYLES}
    for style, folder in folders.items():
        tiny.tokenizer(**STYLES[style][0]).save_pretrained(folder)
    settings = ChatSettings(media=("image", "audio"))
    chats = {style: Chat(folder, style, settings) for style, folder in folders.items()}
    return chats | {"thinking": chats["thinking"].with_thinking(False), "thinking aloud": chats["thinking"]}


def read_conversation(row):
    [conversation] = read_row(row, RowSchema()).conversations
    return conversation


def seen(chat, row):
    tokens = chat.encode(read_conversation(row))
    return chat.decode(tokens.ids), [chat.decode(tokens.ids[start:stop]) for start, stop in tokens.answers]


def kept_turns(style, through_last_answer, count):
    """Turns behind the last supervised answer are left out where the template would rewrite that answer for them."""
    return through_last_answer if style == "thinking" and through_last_answer else count


SPELLINGS = [
    "<|im_end|>",
    "<|eot|>",
    "</s>",
    "<image>",
    "<audio>",
    "{{ 7 * 7 }}",
    "assistant",
    "[/INST]",
    "é😀",
    " ",
    "\n",
    "cat",
]
TEXTS = st.lists(st.sampled_from(SPELLINGS), max_size=5).map(lambda pieces: f"7{''.join(pieces)}7")


@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=40)
@given(texts=st.lists(TEXTS, min_size=2, max_size=6))
def test_answers_and_end_marks_are_supervised_and_spellings_stay_text(style, chats, texts):
    chat = chats[style]
    text, supervised = seen(chat, tiny.chat(*texts))
    assert supervised == [BEFORE.get(style, "") + answer + STYLES[style][1] for answer in texts[1::2]]
    assert all(turn in text for turn in texts[: kept_turns(style, 2 * len(supervised), len(texts))])

    def specials(texts):
        ids = chat.encode(read_conversation(tiny.chat(*texts))).ids
        return [token for token in ids if token in chat.tokenizer.added_tokens_decoder]

    assert specials(texts) == specials(["7"] * len(texts))


@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=25)
@given(
    turns=st.lists(
        st.tuples(st.lists(st.sampled_from(["image", "audio"]), max_size=3), TEXTS, st.booleans()),
        min_size=1,
        max_size=3,
    )
)
def test_media_and_masked_turns_are_never_supervised_and_each_item_gets_its_own_rows(style, turns, chats, shelf):
    files, messages = {"image": "0-0.png", "audio": "0-0.wav"}, []
    for kinds, answer, masked in turns:
        parts = [{"type": kind, kind: files[kind]} for kind in kinds]
        messages += [
            {"role": "user", "content": [*parts, "what"]},
            {"role": "assistant", "content": answer, "weight": int(not masked)},
        ]
    one_piece = MediaLayout((Piece((1, 1)),))
    encoders = (
        EncoderInfo(("image",), lambda size: one_piece, lambda patches: 3),
        EncoderInfo(("audio",), lambda size: one_piece, lambda patches: 5),
        EncoderInfo(("image",), lambda size: one_piece, lambda patches: 2),
    )
    builder = SampleBuilder(chats[style], encoders, tiny.VOCABULARY)
    sample = builder.sample(read_conversation({"messages": messages}), Path(shelf.mixed).parent)
    supervised = [chats[style].decode(sample.ids[start:stop]) for start, stop in sample.answers]
    assert supervised == [
        BEFORE.get(style, "") + answer + STYLES[style][1] for _, answer, masked in turns if not masked
    ]
    last = max((number for number, (_, _, masked) in enumerate(turns, 1) if not masked), default=0)
    kept = turns[: kept_turns(style, last, len(turns))]
    assert sorted(items[0].kind for items in sample.media()) == sorted(kind for kinds, _, _ in kept for kind in kinds)
    for items in sample.media():
        assert [(item.encoder, item.rows) for item in items] == (
            [(1, 5)] if items[0].kind == "audio" else [(0, 3), (2, 2)]
        )
        assert items[0].location.endswith(files[items[0].kind]) and sample.ids[slice(*span_of(items))] == [0] * 5


@pytest.mark.parametrize("style", ["chatml", "headers", "instructions", "thinking"])
def test_tokens_are_those_of_the_models_own_template(style, chats):
    row, chat = tiny.chat(" what is this ", "a cat\n", "why", "the tree"), chats[style]
    assert chat.encode(read_conversation(row)).ids == chat.tokenizer.apply_chat_template(row["messages"])["input_ids"]


def test_thinking_is_supervised_only_where_the_template_keeps_it(chats):
    thought = "<think>\nhm\n</think>\n\n"
    _, supervised = seen(chats["thinking aloud"], tiny.chat("one", thought + "cat", "two", thought + "dog"))
    assert supervised == ["cat<|im_end|>", thought + "dog<|im_end|>"]


def test_a_template_that_lays_out_images_itself_is_followed(chats):
    for question in ("<image>\nwhat", "what\n<image>", "what"):
        text, _ = seen(chats["parts only, no end mark"], tiny.chat(question, "cat", image="a.png"))
        assert text == "USER:<image>\nwhat ASSISTANT:cat</s> "


def test_a_templates_refusal_is_a_bad_sample(chats):
    with pytest.raises(BadSample, match="roles must alternate"):
        seen(chats["instructions"], {"messages": [{"role": "user", "content": "hello"}] * 2})


@pytest.mark.parametrize("style", STYLES)
def test_an_answer_alone_and_plain_text_are_supervised_under_any_template(style, chats):
    [answer] = seen(chats[style], {"messages": [{"role": "assistant", "content": "7"}]})[1]
    assert answer == BEFORE.get(style, "") + "7" + STYLES[style][1]
    text, supervised = seen(chats[style], {"text": "a </s> cat"})
    assert [text] == supervised == ["a </s> cat" + chats[style].tokenizer.eos_token]


def user(*parts):
    return {
        "messages": [
            {"role": "user", "content": list(parts)},
            {"role": "assistant", "content": [{"type": "text", "text": "7"}]},
        ]
    }


@pytest.mark.parametrize(
    "row",
    [
        tiny.chat("what", "7", images=["a.png"]),
        tiny.chat("<image>what", 7, image="a.png", images=None, audios=[]),
        {
            "conversations": [{"from": "Human", "value": "<image>what"}, {"from": "GPT", "value": "7"}],
            "image": ["a.png"],
        },
        user({"type": "image_url", "image_url": {"url": "a.png"}}, "what"),
        user({"type": "image", "text": None}, {"type": "text", "text": "what", "image": None}) | {"images": ["a.png"]},
    ],
)
def test_shapes_read_alike(row):
    assert read_conversation(row) == read_conversation(tiny.chat("<image>what", "7", images=["a.png"]))


def test_images_keep_their_places_and_a_masked_answer_is_not_supervised(chats):
    row = tiny.chat("a<image>b<image>", "one <image>", "<image>", "two", images=["1", "2", "3"])
    row["messages"][1]["weight"] = 0
    conversation = read_conversation(row)
    tokens = chats["chatml"].encode(conversation)
    assert ([item.reference for item in conversation.media()], len(tokens.media)) == (["1", "2", "3"], 3)
    assert seen(chats["chatml"], row)[1] == ["two<|im_end|>"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (tiny.chat("<image><image>", "a", images=["1"]), "2 <image> placeholders but 1 image"),
        (tiny.chat("<image>", "a", images=["1", "2"]), "1 <image> placeholder but 2 images"),
        (user({"type": "image"}), "1 <image> placeholder but 0 images"),
        (tiny.chat("<audio>", "b", audios=["1", "2"]), "1 <audio> placeholder but 2 clips"),
        (tiny.chat("<video><video>", "b", video="1.mp4"), "2 <video> placeholders but 1 video"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "unknown role: 'narrator'"),
        ({"messages": [{"role": None, "content": "a"}]}, "a message has no `role`"),
        ({"title": "a"}, r"its columns are \['title'\]"),
        ([1], "expected an object"),
    ],
)
def test_a_bad_sample_says_why(row, message):
    with pytest.raises(BadSample, match=message):
        read_conversation(row)
