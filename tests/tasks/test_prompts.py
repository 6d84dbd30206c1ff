"""Training, evaluation, generation and the export prompt alike. `apply_chat_template` on the source is the oracle."""

import shutil
import time
from datetime import date
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoProcessor, AutoTokenizer

import motley
from motley.engine.inference import Model
from motley.engine.logging.reporter import Silent
from tests import tiny
from tests.runs import assert_same_weights, train

QWEN3 = (Path(find_spec("trl").origin).parent / "chat_templates" / "qwen3.jinja").read_text(encoding="utf-8")
DATED = "{{ '<|im_start|>system\nToday is ' + strftime_now('%d %b %Y') + '<|im_end|>\n' }}" + tiny.CHATML
QUESTION = [{"role": "user", "content": "what is this"}]
EMPTY_THOUGHT = "<think>\n\n</think>\n\n"


@pytest.fixture
def llm_with(shelf, tmp_path):
    """Makes a model with this template. As in Qwen3, the marks of a thought are tokens, but no special ones."""

    def make(template):
        folder = shutil.copytree(shelf.llm(vocab_size=tiny.VOCABULARY + 2), tmp_path / "llm")
        tokenizer = tiny.tokenizer(template)
        tokenizer.add_tokens(["<think>", "</think>"])
        tokenizer.save_pretrained(folder)
        return str(folder)

    return make


@pytest.fixture
def prompts(monkeypatch):
    """The tokens of each prompt that a model has been asked to go on from."""
    asked = []
    generate = Model.generate

    def recording(model, samples, *arguments):
        asked.extend(list(sample.ids) for sample in samples)
        return generate(model, samples, *arguments)

    monkeypatch.setattr(Model, "generate", recording)
    return asked


def write_chat(file, thought=None, **columns):
    answer = {"role": "assistant", "content": "a cat"} | ({"reasoning_content": thought} if thought else {})
    return tiny.write_rows(file, [{"messages": [*QUESTION, answer], **columns}])


def prompt_of(folder, **switches):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, **switches)["input_ids"]


def loss_of(folder, prompt, answer):
    ids = AutoTokenizer.from_pretrained(folder).encode(answer)
    labels = torch.tensor([[-100] * len(prompt) + ids])
    return AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([prompt + ids]), labels=labels).loss.item()


@pytest.mark.parametrize(
    ("thought", "template_args", "thinking", "learnt"),
    [
        (None, {}, False, "a cat"),
        ("it sits", {}, True, "<think>\nit sits\n</think>\n\na cat"),
        (None, {"enable_thinking": True}, True, f"{EMPTY_THOUGHT}a cat"),
        ("it sits", {"enable_thinking": False}, False, "a cat"),
    ],
    ids=["no thoughts", "thoughts", "switched on", "switched off"],
)
def test_every_command_prompts_as_training_did(thought, template_args, thinking, learnt, llm_with, prompts, tmp_path):
    llm = llm_with(QWEN3)
    prompt = prompt_of(llm, enable_thinking=thinking)
    other_prompt = prompt_of(llm, enable_thinking=not thinking)
    assert prompt != other_prompt
    data = write_chat(tmp_path / "data.jsonl", thought)
    recipe = tiny.recipe(llm, None, data, tmp_path / "run", steps=1)
    recipe["data"] |= {"eval": data, "template_args": template_args}

    run = train(recipe)
    assert run.metrics[0]["loss"] == pytest.approx(loss_of(llm, prompt, f"{learnt}<|im_end|>"), rel=1e-5)

    scores = motley.evaluate(run, reporter=Silent())
    motley.generate(run, "what is this", max_new_tokens=1)
    assert prompts == [prompt, prompt]

    export = motley.export(run, tmp_path / "export").folder
    assert prompt_of(export) == prompt
    assert prompt_of(export, enable_thinking=not thinking) == other_prompt  # it is only a default
    exported_loss = pytest.approx(loss_of(export, prompt, f"{learnt}<|im_end|>"), rel=1e-5)
    assert scores.loss == exported_loss and run.metrics[0]["eval_loss"] == exported_loss


@pytest.mark.parametrize("trained_thought", [None, "it sits"], ids=["no thoughts", "thoughts"])
def test_held_out_data_does_not_move_the_switch(trained_thought, llm_with, prompts, tmp_path):
    llm = llm_with(QWEN3)
    run = train(tiny.recipe(llm, None, write_chat(tmp_path / "data.jsonl", trained_thought), tmp_path / "run"))
    held_out = write_chat(tmp_path / "held.jsonl", None if trained_thought else "it runs")
    (tmp_path / "data.jsonl").unlink()
    motley.evaluate(run, [f"data.eval={held_out}"], reporter=Silent())
    assert prompts == [prompt_of(llm, enable_thinking=bool(trained_thought))]


@pytest.mark.parametrize("trained", [{}, {"enable_thinking": False}], ids=["chosen by the data", "set by the recipe"])
def test_an_override_sets_the_switch_of_a_finished_run(trained, llm_with, prompts, tmp_path):
    llm = llm_with(QWEN3)
    recipe = tiny.recipe(llm, None, write_chat(tmp_path / "data.jsonl"), tmp_path / "run")
    recipe["data"]["template_args"] = trained
    motley.generate(
        train(recipe), "what is this", max_new_tokens=1, overrides=["data.template_args.enable_thinking=true"]
    )
    assert prompts == [prompt_of(llm, enable_thinking=True)]


def test_the_processor_of_an_export_with_images_prompts_as_training_did(llm_with, shelf, prompts, tmp_path):
    image = tiny.noise(tmp_path / "a.png")
    recipe = tiny.recipe(
        llm_with(QWEN3), shelf.encoder(), write_chat(tmp_path / "data.jsonl", image=image), tmp_path / "run"
    )
    run = train(recipe)
    (view,) = motley.inspect(recipe, reporter=Silent())
    trained_prompt = view.text.removesuffix("a cat<|im_end|>\n").removesuffix("a cat<|im_end|>")
    assert view.supervised == ["a cat<|im_end|>"] and trained_prompt.endswith(f"assistant\n{EMPTY_THOUGHT}")

    processor = AutoProcessor.from_pretrained(motley.export(run, tmp_path / "export").folder)
    chat = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "what is this"}]}]
    assert processor.apply_chat_template(chat, add_generation_prompt=True) == trained_prompt

    motley.generate(run, "what is this", image, max_new_tokens=1)
    (exported,) = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=True)
    text_places = [place for place, token in enumerate(exported) if token != processor.image_token_id]
    assert len(prompts[0]) == len(exported)
    assert [prompts[0][place] for place in text_places] == [exported[place] for place in text_places]


@pytest.fixture
def next_day():
    """Calling it moves the local date on, for every library: the two time zones are 24 hours apart."""

    def move_to(zone):
        patch.setenv("TZ", zone)
        time.tzset()

    with pytest.MonkeyPatch.context() as patch:
        move_to("WEST+12")
        yield lambda: move_to("EAST-12")
    time.tzset()


def test_a_date_in_the_template_stays_that_of_the_runs_first_day(llm_with, next_day, shelf, prompts, tmp_path):
    llm = llm_with(DATED)
    recipe = tiny.recipe(llm, None, shelf.text, tmp_path / "run", steps=2, warmup=0, decay="constant")
    unbroken = train(recipe, f"output={tmp_path / 'unbroken'}")
    train(recipe, "train.steps=1")
    first_day, first_prompt = date.today(), prompt_of(llm)

    next_day()
    assert date.today() > first_day and prompt_of(llm) != first_prompt
    resumed = train(recipe, f"data.cache={tmp_path / 'empty'}")
    assert [step["loss"] for step in resumed.metrics] == [step["loss"] for step in unbroken.metrics]
    assert_same_weights(resumed, unbroken, within=0)
    motley.generate(resumed, "what is this", max_new_tokens=1)
    assert prompts == [first_prompt]
    assert prompt_of(motley.export(resumed, tmp_path / "export").folder) == first_prompt

    for output, day in (("run", first_day), ("new", date.today())):
        recipe["output"] = str(tmp_path / output)
        inspected = next(motley.inspect(recipe, reporter=Silent())).text
        indexed = AutoTokenizer.from_pretrained(llm).decode(
            motley.index(recipe, reporter=Silent())["train"].sample(0).ids
        )
        assert f"Today is {day:%d %b %Y}" in inspected and indexed == inspected
