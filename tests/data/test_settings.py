"""The recipe's keys for reading data, from a file to the samples and what is said about them."""

import json
import re
from datetime import date

import pytest

import motley
from motley import MotleyError
from motley.data.formats import prose
from motley.data.rows.reader import read_row
from motley.data.rows.schema import RowSchema
from motley.data.text.chat import Chat, ChatSettings
from motley.engine.logging.reporter import Silent
from tests import tiny
from tests.data.text.templates import TRL_TEMPLATES
from tests.tiny import chat

QWEN3 = f"data.chat_template={TRL_TEMPLATES / 'qwen3.jinja'}"
EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
CONTEXT = 64


@pytest.fixture
def text_only(shelf, tmp_path):
    return tiny.recipe(shelf.llm(max_position_embeddings=CONTEXT), None, shelf.text, tmp_path / "run")


def with_keys(row, *keys_of_turns):
    return {"messages": [turn | keys for turn, keys in zip(row["messages"], keys_of_turns, strict=True)]}


def thinking(question, thought, answer):
    return with_keys(chat(question, answer), {}, {"reasoning_content": thought})


def samples_of(recipe, path, *settings):
    index = motley.index(recipe, [f"data.train={path}", *settings], reporter=Silent())["train"]
    return [index.sample(number) for number in range(len(index))]


def learnt_ids(samples):
    return [token for sample in samples for start, stop in sample.answers for token in sample.ids[start:stop]]


def test_one_message_lists_the_unread_keys_of_all_files_with_the_line_that_settles_them(seen, tmp_path):
    tiny.write_rows(tmp_path / "1.jsonl", [chat("a", "b"), with_keys(chat("a", "b"), {"mood": "calm"}, {})])
    tiny.write_rows(tmp_path / "2.jsonl", [chat([{"type": "text", "text": "a", "font": "bold"}], "b", mood="sad")])
    files = tmp_path / "[12].jsonl"
    with pytest.raises(
        MotleyError, match=r"font: first in .*2.jsonl, line 1\n  mood: first in .*1.jsonl, line 2"
    ) as no:
        seen(files, "data.on_bad_sample=skip")
    [line] = re.findall(r"`data.ignore: (.*?)`", str(no.value))
    assert seen(files, f"data.ignore={line}") == ["user: a | assistant: ⟦b⟧"] * 3


def test_unread_columns_are_listed_once(text_only, tmp_path, capsys):
    rows = [chat("a", "b", id=number, topic="birds", stars=number) for number in range(3)]
    motley.index(text_only, [f"data.train={tiny.write_rows(tmp_path / 'data.jsonl', rows)}"])
    assert re.findall("unread columns: .*", "".join(capsys.readouterr())) == ["unread columns: stars, topic"]


def test_columns_are_joined_into_a_prompt(seen):
    rows = [{"question": "{choices}?", "choices": ["a", "b"], "answer": "a"}]
    assert seen(rows, r'data.columns={prompt: "{question}\n{choices}"}') == ["user: {choices}?\na\nb | assistant: ⟦a⟧"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data.csv", "prompt,completion\nя,ж\n"),
        ("data.jsonl", '{"prompt": "я", "completion": "ж"}\n'),
        ("data.json", '[{"prompt": "я", "completion": "ж"}]'),
    ],
)
def test_an_encoding_is_named_and_never_guessed(name, content, seen, tmp_path):
    (file := tmp_path / name).write_text(content, encoding="cp1251")
    with pytest.raises(MotleyError, match=r"line \d: wrong encoding: byte 0xff .*data\.encoding"):
        seen(file)
    assert seen(file, "data.encoding=cp1251") == ["user: я | assistant: ⟦ж⟧"]
    file.write_text(content, encoding="utf-16")  # a byte-order mark overrules the recipe
    assert seen(file, "data.encoding=cp1251") == ["user: я | assistant: ⟦ж⟧"]


@pytest.mark.parametrize(("settings", "length"), [([], 4096), (["data.max_length=1000"], 1000)])
@pytest.mark.parametrize("name", ["data.jsonl", "data.txt"])
def test_plain_text_is_split_and_every_token_is_learnt_once(name, settings, length, text_only, tmp_path, monkeypatch):
    text = f"{tiny.SENTENCE}\n" * 400
    (tmp_path / name).write_text(text if name.endswith("txt") else json.dumps({"text": text}))
    expected = tiny.tokenizer().encode(text + "<|im_end|>")[1:]  # nothing predicts the first
    samples = samples_of(text_only, tmp_path / name, *settings)
    assert learnt_ids(samples) == expected
    assert len(samples) > 2 and {len(sample.ids) for sample in samples[:-1]} == {length}
    assert samples_of(text_only, tmp_path / name, *settings, "train.micro_tokens=50") == samples

    monkeypatch.setattr(prose, "PASSAGE", 9000)  # a long file is tokenized in several passages
    assert learnt_ids(samples_of(text_only, tmp_path / name, *settings, f"data.cache={tmp_path}/other")) == expected


def test_a_split_never_falls_inside_an_image(recipe, tmp_path):
    tiny.noise(tmp_path / "a.png")
    file = tiny.write_rows(tmp_path / "data.jsonl", [{"text": "the cat <image> sits" * 5, "images": ["a.png"] * 5}])
    [whole] = samples_of(recipe, file)
    samples = samples_of(recipe, file, "data.max_length=30")
    assert learnt_ids(samples) == learnt_ids([whole])
    assert [item.position + item.rows <= len(sample.ids) for sample in samples for item in sample.items] == [True] * 5


def test_a_chat_may_fill_the_context_and_is_cut_only_on_request(text_only, tmp_path):
    def file_of(tokens):
        frame = len(tiny.tokenizer().apply_chat_template(chat("a", "")["messages"])["input_ids"])
        return tiny.write_rows(tmp_path / f"{tokens}.jsonl", [chat("a", " cat" * (tokens - frame))])

    [whole] = samples_of(text_only, file_of(CONTEXT))
    assert len(whole.ids) == CONTEXT and not whole.truncated
    with pytest.raises(MotleyError, match=f"line 1: longer than the context: 65 tokens, .* context of {CONTEXT}"):
        samples_of(text_only, file_of(CONTEXT + 1))

    settings = [f"data.train={file_of(CONTEXT)}", "data.max_length=40"]
    [cut] = samples_of(text_only, file_of(CONTEXT), *settings)
    omissions = motley.inspect(text_only, settings, reporter=Silent()).summary().omissions
    assert cut.ids == whole.ids[:40]
    assert omissions.lost_share == pytest.approx(1 - cut.supervised / whole.supervised)


def test_a_chat_is_not_cut_at_the_length_of_plain_text(shelf, tmp_path):
    recipe = tiny.recipe(shelf.llm(max_position_embeddings=8192), None, shelf.text, tmp_path / "run")
    [sample] = samples_of(recipe, tiny.write_rows(tmp_path / "data.jsonl", [chat("a", " cat" * 5000)]))
    assert sample.supervised == 5001


def test_the_data_sets_the_switch_for_thinking_unless_the_recipe_does(seen, capsys):
    switched_off = f"user: a | assistant: {EMPTY_THOUGHT}⟦b⟧"
    learnt_empty = f"user: a | assistant: ⟦{EMPTY_THOUGHT}b⟧"
    rows = [chat("a", "b"), thinking("c", "hm", "d")]
    assert seen(rows[:1], QWEN3) == [switched_off]
    assert seen(rows, QWEN3) == [learnt_empty, "user: c | assistant: ⟦<think>\nhm\n</think>\n\nd⟧"]
    assert seen(rows[:1], QWEN3, "data.template_args={enable_thinking: true}") == [learnt_empty]
    capsys.readouterr()
    assert seen(rows, QWEN3, "data.template_args={enable_thinking: false, speed: 1}")[0] == switched_off
    warnings = capsys.readouterr().err
    assert "the thought is left out of 1 sample" in warnings and "data.template_args.speed has no effect" in warnings


def test_held_out_data_is_prompted_as_the_training_data_is(recipe, tmp_path):
    train = tiny.write_rows(tmp_path / "train.jsonl", [thinking("c", "hm", "d")])
    held_out = tiny.write_rows(tmp_path / "eval.jsonl", [chat("a", "b")])
    [view] = motley.inspect(recipe, [f"data.train={train}", f"data.eval={held_out}", QWEN3], split="eval")
    assert view.supervised == [f"{EMPTY_THOUGHT}b<|im_end|>"]


def test_reasoning_that_the_template_drops_from_earlier_turns_is_counted(recipe, tmp_path):
    row = {"messages": thinking("a", "hm", "b")["messages"] * 3}
    inspection = motley.inspect(recipe, [f"data.train={tiny.write_rows(tmp_path / 'data.jsonl', [row])}", QWEN3])
    assert inspection.summary().omissions.dropped_thoughts == 2 == 3 - next(inspection).text.count("hm")


@pytest.mark.parametrize(("name", "written"), [("llama3_2", "03 Feb 2001"), ("gptoss", "2001-02-03")])
def test_a_templates_date_is_fixed_also_for_transformers(name, written, shelf, tmp_path):
    tiny.tokenizer(bos_token="<|endoftext|>").save_pretrained(tmp_path)
    fixed = Chat(tmp_path, name, ChatSettings(str(TRL_TEMPLATES / f"{name}.jinja"), day=date(2001, 2, 3)))
    [conversation] = read_row(chat("a"), RowSchema()).conversations
    prompt = fixed.decode(fixed.encode(conversation, prompt=True).ids)
    options = {"chat_template": fixed.template, "add_generation_prompt": True, "tokenize": False}
    assert written in prompt and prompt == fixed.tokenizer.apply_chat_template(chat("a")["messages"], **options)
