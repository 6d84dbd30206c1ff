"""Answering a whole data set."""

import json
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import motley
from motley import MotleyError
from motley.engine import answering
from motley.engine.inference import Model
from motley.engine.logging.reporter import Silent
from tests import tiny

QUESTIONS = ["why", "what is this " * 9 + "cat", "a dog", "the red bird sits", "what"]
SAMPLED = {"temperature": 0.8, "top_p": 0.95, "seed": 3}


def answers(recipe, data, **options):
    lines = motley.generate(recipe, data=data, reporter=Silent(), **{"max_new_tokens": 6} | options)
    return [line["prediction"] for line in lines]


def read_lines(file):
    return [json.loads(line) for line in Path(file).read_text(encoding="utf-8").splitlines()]


@pytest.fixture
def text(shelf, tmp_path):
    return tiny.recipe(shelf.llm(), None, shelf.text, tmp_path / "run")


@pytest.fixture
def questions(tmp_path):
    return tiny.write_rows(tmp_path / "questions.jsonl", [{"prompt": question} for question in QUESTIONS])


@pytest.fixture
def batches(monkeypatch):
    """The size of each batch that a model is given."""
    sizes, generate = [], Model.generate
    monkeypatch.setattr(Model, "generate", lambda *given: sizes.append(len(given[1])) or generate(*given))
    return sizes


@pytest.mark.parametrize("kind", ["llama", "nemotron_h", "arcee"])
def test_batched_answers_are_transformers_for_each_prompt_alone(kind, shelf, questions, batches, tmp_path):
    llm = shelf.llm(kind)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(llm), AutoTokenizer.from_pretrained(llm)
    expected = []
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        ids = torch.tensor([tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]])
        new = model.generate(ids, max_new_tokens=6, do_sample=False, eos_token_id=2)[0, ids.shape[1] :]
        expected.append(tokenizer.decode(new, skip_special_tokens=True).strip())

    recipe = tiny.write_recipe(tmp_path, tiny.recipe(llm, None, shelf.text, tmp_path / "run"))
    lines = motley.generate(recipe, data=questions, output=tmp_path / "out.jsonl", max_new_tokens=6, reporter=Silent())
    assert lines == read_lines(tmp_path / "out.jsonl")
    assert [line["prediction"] for line in lines] == expected and len({*expected}) > 1
    assert [line["prompt"] for line in lines] == QUESTIONS
    assert sum(batches) == 5 and max(batches) > 1 and not (tmp_path / "run").exists()


@pytest.mark.parametrize("options", [{}, SAMPLED], ids=["greedy", "sampled"])
def test_answers_with_media_do_not_depend_on_the_batches(options, both, shelf, batches, monkeypatch):
    together = answers(both, shelf.mixed, overrides=["train.micro_tokens=8192"], **options)
    assert batches == [14]
    monkeypatch.setattr(answering, "WINDOW", 5)
    assert answers(both, shelf.mixed, overrides=["train.micro_tokens=1"], **options) == together
    assert batches[1:] == [1] * 14


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma3"])
def test_sampling_follows_the_seed_and_a_repeated_row_gives_another_sample(kind, shelf, tmp_path):
    recipe = tiny.recipe(shelf.vlm(kind) if kind == "gemma3" else shelf.llm(kind), None, shelf.text, tmp_path / "run")
    data = tiny.write_rows(tmp_path / "data.jsonl", [{"prompt": prompt} for prompt in ("what", "why", "why")])
    sampled = answers(recipe, data, **SAMPLED)
    assert sampled[1] == motley.generate(recipe, "why", max_new_tokens=6, **SAMPLED) != sampled[2]
    assert {*answers(recipe, data, **SAMPLED | {"seed": 4})}.isdisjoint(sampled)
    assert answers(recipe, data, temperature=5, top_k=1) == answers(recipe, data)


def test_each_shape_of_row_gives_one_prompt_with_or_without_its_answer(recipe, tmp_path):
    image = tiny.noise(tmp_path / "a.png")
    rows = [
        tiny.chat("why"),
        tiny.chat("why", "a cat"),
        {"question": "why", "category": "animals and such"},
        {"question": "why", "answers": {"text": []}},
        {"prompt": "why", "completion": "no", "label": False},
        {"image": "a.png"},
        {"image": "a.png", "text": ["a cat", "a dog"]},
        {"text": "the cat"},
        tiny.chat("why", "a cat", "what"),
    ]
    recipe["data"]["train"] = {"path": recipe["data"]["train"], "prompt": "what is this"}
    lines = motley.generate(recipe, data=tiny.write_rows(tmp_path / "data.jsonl", rows), max_new_tokens=4)
    prompts = [line["prompt"] for line in lines]
    assert prompts[:8] == ["why"] * 5 + ["<image>what is this"] * 2 + ["the cat"]
    assert re.fullmatch("why.*a cat.*what", prompts[8], re.S)
    assert (lines[5]["prediction"], lines[5]["media"]) == (
        motley.generate(recipe, None, image, max_new_tokens=4),
        [image],
    )

    (tmp_path / "table.csv").write_text("id,question\n7,why\n")
    assert answers(recipe, tmp_path / "table.csv", max_new_tokens=4) == [lines[0]["prediction"]]


def test_a_bad_row_is_named_or_keeps_its_line(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr("motley.data.index.indexer.CHUNK_ROWS", 2)
    whole = Path(tiny.noise(tmp_path / "a.jpg", size=(200, 200))).read_bytes()
    (tmp_path / "half.jpg").write_bytes(whole[: len(whole) // 2])
    rows = [{"prompt": "why", "image": name} for name in ("a.jpg", "half.jpg", "absent.jpg", "a.jpg", "absent.jpg")]
    (data := tmp_path / "data.json").write_text(json.dumps(rows))
    with pytest.raises(MotleyError, match=r"data\.json, line 1.*missing image"):
        answers(recipe, data)
    lines = motley.generate(recipe, data=data, max_new_tokens=2, overrides=["data.on_bad_sample=skip"])
    reasons = [line.get("skipped", "").partition(":")[0] for line in lines]
    assert reasons == ["", "unreadable image", "missing image", "", "missing image"]
    assert [line["prediction"] is None for line in lines] == [bool(reason) for reason in reasons]

    with pytest.raises(MotleyError, match="line 2: unreadable image"):
        answers(recipe, tiny.write_rows(tmp_path / "data.jsonl", rows[:2]), output=tmp_path / "out.jsonl")
    assert len(read_lines(tmp_path / "out.jsonl.partial")) == 1 and not (tmp_path / "out.jsonl").exists()


def test_only_earlier_answers_are_overwritten(text, questions, tmp_path, batches):
    (mine := tmp_path / "mine.jsonl").write_text("mine")
    for output, message in [(mine, "not written by this"), (questions, "the data itself"), (tmp_path, "no plain file")]:
        with pytest.raises(MotleyError, match=f"--output: .*{message}"):
            answers(text, questions, output=output)
    with pytest.raises(MotleyError, match="--output: cannot write"):
        answers(text, questions, output=mine / "out.jsonl")
    assert mine.read_text() == "mine" and batches == []
    for tokens in (2, 1):
        given = answers(text, questions, output=tmp_path / "new" / "out.jsonl", max_new_tokens=tokens)
        assert [line["prediction"] for line in read_lines(tmp_path / "new" / "out.jsonl")] == given


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": "a", "data": "a.jsonl"}, "--prompt: cannot be given together with --data"),
        ({"prompt": "a", "output": "a.jsonl"}, "--output: is for the answers to --data"),
        ({"data": "absent.jsonl"}, "--data: there is no file"),
        ({"data": "s3://bucket/a.jsonl"}, "--data: s3://bucket/a.jsonl is a URL"),
        ({"data": "lines.txt"}, "lines.txt, line 1: no prompts"),
        ({"prompt": "a", "temperature": -1}, "--temperature: must be"),
        ({"prompt": "a", "temperature": float("nan")}, "--temperature: must be"),
        ({"prompt": "a", "temperature": 1, "top_p": 0}, "--top-p: must be"),
        ({"prompt": "a", "temperature": 1, "top_k": 0}, "--top-k: must be"),
    ],
)
def test_mistakes_are_named(options, message, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("lines.txt").write_text("why\nwhat\n")
    with pytest.raises(MotleyError, match=message):
        motley.generate(text, **options)


def test_a_seed_without_a_temperature_is_said_to_be_idle(text, capsys):
    motley.generate(text, "why", max_new_tokens=1, seed=1)
    assert "--seed has no effect" in capsys.readouterr().err
