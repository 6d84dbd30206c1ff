"""Rows for objectives in the shapes that they come in, and the errors for those that cannot be used."""

import shutil

import pytest
import transformers

import motley
from motley import MotleyError
from motley.data.index.memory import MemoryIndex
from motley.data.sample import Sample
from motley.engine.logging.reporter import Silent
from tests import tiny
from tests.objectives import rows
from tests.oracle import first_step, trainer_of


def messages(*texts):
    return tiny.chat(*texts)["messages"]


def said(text):
    return {"role": "assistant", "content": text}


def gpt(text):
    return {"from": "gpt", "value": text}


QUESTION, GOOD, BAD = "what is this", "a cat", "a small dog"
PAIR = {"prompt": QUESTION, "chosen": GOOD, "rejected": BAD}
SHAPES = {
    "TRL's texts": PAIR,
    "TRL's messages": {"prompt": messages(QUESTION), "chosen": [said(GOOD)], "rejected": [said(BAD)]},
    "TRL's implicit prompt": {"chosen": messages(QUESTION, GOOD), "rejected": messages(QUESTION, BAD)},
    "UltraFeedback": {
        "prompt": QUESTION,
        "chosen": messages(QUESTION, GOOD),
        "rejected": messages(QUESTION, BAD),
        "messages": messages(QUESTION, GOOD),
        "score_chosen": 8.0,
    },
    "LLaMA-Factory's Alpaca": {"instruction": QUESTION, "input": "", "chosen": GOOD, "rejected": BAD},
    "LLaMA-Factory's ShareGPT": {
        "conversations": [{"from": "human", "value": QUESTION}],
        "chosen": gpt(GOOD),
        "rejected": gpt(BAD),
    },
    "ms-swift's response": {"messages": messages(QUESTION, GOOD), "rejected_response": BAD},
    "ms-swift's messages": {"messages": messages(QUESTION, GOOD), "rejected_messages": messages(QUESTION, BAD)},
    "ms-swift's query": {"query": QUESTION, "response": GOOD, "rejected_response": BAD},
    "OpenAI's": {
        "input": {"messages": messages(QUESTION)},
        "preferred_output": [said(GOOD)],
        "non_preferred_output": [said(BAD)],
    },
}


@pytest.fixture
def on(shelf, tmp_path):
    def recipe_on(*data, objective="dpo"):
        file = tiny.write_rows(tmp_path / "data.jsonl", data)
        return tiny.recipe(shelf.llm(), None, file, tmp_path / "run") | {"objective": objective}

    return recipe_on


def index_of(recipe, *overrides):
    return motley.index(recipe, overrides, reporter=Silent())["train"]


def test_every_shape_of_pair_gives_the_two_chats(on):
    chats = index_of(on(tiny.chat(QUESTION, GOOD), tiny.chat(QUESTION, BAD), objective="cross_entropy"))
    pairs = index_of(on(*SHAPES.values()))
    for number, shape in enumerate(SHAPES):
        assert pairs.sample(number).sequences() == [chats.sample(0), chats.sample(1)], shape


def test_only_what_follows_the_shared_turns_is_learnt(on):
    earlier = ("why", "the river", QUESTION)
    data = (
        {"messages": messages(*earlier, GOOD), "rejected_response": BAD},
        {"chosen": messages(*earlier, GOOD, "and", "this"), "rejected": messages(*earlier, BAD)},
    )
    learnt = [view.supervised for view in motley.inspect(on(*data), reporter=Silent())]
    ended = [[f"{text}<|im_end|>" for text in texts] for texts in ((GOOD, BAD), (GOOD, "this", BAD))]
    assert learnt == ended


def test_a_pairs_media_are_encoded_once(both, tmp_path):
    with trainer_of(both) as chats, trainer_of(rows.for_dpo(both, tmp_path)) as pairs:
        steps = [trainer.collate(trainer.job.order().samples(range(6))) for trainer in (chats, pairs)]
    for name in ("image", "audio"):
        encoded = [sum(len(items.grids) for items in step.items[name].values()) for step in steps]
        received = [sum(len(route.position) for route in step.routes[name].values()) for step in steps]
        assert encoded[1] == encoded[0] > 0
        assert received[1] == 2 * received[0]


@pytest.mark.parametrize(
    ("objective", "row", "problem"),
    [
        ("dpo", {"prompt": QUESTION, "chosen": GOOD}, "its `rejected` answer is missing"),
        ("dpo", PAIR | {"rejected": ""}, "its `rejected` answer is missing or empty"),
        ("dpo", {"prompt": QUESTION, "rejected": BAD}, "its `chosen` answer is missing"),
        ("dpo", tiny.chat(QUESTION, GOOD, chosen=None, rejected=BAD), "its `chosen` answer is missing"),
        ("dpo", tiny.chat(QUESTION, GOOD), "its `rejected` answer is missing"),
        ("dpo", {"prompt": QUESTION, "completion": GOOD, "label": False}, "it judges one answer"),
        ("dpo", {"chosen": messages(QUESTION, GOOD), "rejected": messages("why", BAD)}, "to the same prompt"),
        ("dpo", PAIR | {"rejected": "a dog " * 3000}, r"one side of the pair has \d+ tokens, over the model's context"),
        ("grpo", PAIR, "is a pair of answers, for `objective: dpo`, and has no `advantage`"),
        ("grpo", tiny.chat(QUESTION, GOOD, advantage=0), "has no `logprobs`"),
        ("grpo", tiny.chat(QUESTION, GOOD, advantage=1, logprobs=[-1.0] * 9), "`logprobs` has 9, but the sample has 3"),
        ("grpo", tiny.chat(QUESTION, GOOD, advantage=1, logprobs=-1.0), "`logprobs` is one number"),
        ("grpo", tiny.chat(QUESTION, GOOD, advantage="high", logprobs=[-1.0] * 3), "`advantage` is 'high'"),
        ("grpo", tiny.chat(QUESTION, GOOD, advantage=1, logprobs=[-1.0, None, -1.0]), "`logprobs` is not finite"),
    ],
)
def test_a_row_that_the_objective_cannot_use_is_refused_by_its_place(on, objective, row, problem):
    with pytest.raises(MotleyError, match=f"data.jsonl, line 1: .*{problem}"):
        index_of(on(row, objective=objective))


def test_max_length_cuts_each_side_and_its_numbers(on):
    long = "a dog " * 30
    index = index_of(on(PAIR | {"rejected": long}), "data.max_length=30")
    chosen, rejected = index.sample(0).sequences()
    assert len(chosen.ids) < len(rejected.ids) == 30

    count = int(index_of(on(tiny.chat(QUESTION, long), objective="cross_entropy")).supervised[0])
    row = tiny.chat(QUESTION, long, advantages=list(range(count)), old_logprobs=[-1.0] * count)
    index = index_of(on(row, objective="grpo"), "data.max_length=30")
    assert index.values_of(0)["advantage"].tolist() == list(range(index.supervised[0]))


@pytest.mark.parametrize(
    ("sample", "problem"),
    [
        (Sample([5, 6, 7], [(0, 3)], []), "after the first of 3 tokens"),
        (Sample([5, 6, 7], [(1, 4)], []), "after the first of 3 tokens"),
        (Sample([5, 6, 7], [(1, 3)], [], values={"weights": [1.0]}), "`weights` has 1, but the sample has 2"),
    ],
)
def test_a_faulty_sample_in_memory_is_refused(sample, problem):
    with pytest.raises(MotleyError, match=f"samples, number 1: .*{problem}"):
        MemoryIndex([Sample([5, 6], [(1, 2)], []), sample])


def test_pairs_are_refused_for_a_vlm_that_transformers_runs(on, shelf):
    with pytest.raises(MotleyError, match="objective: pairs need a vision-language model of one of Motley's own"):
        motley.train(on(PAIR), [f"llm.model={shelf.vlm('gemma3')}"], reporter=Silent())


class TestTeacher:
    DATA = (tiny.chat(QUESTION, GOOD), tiny.chat("why", BAD))

    @pytest.fixture
    def recipe(self, on, tmp_path):
        return rows.for_distill(on(*self.DATA, objective="cross_entropy"), tmp_path)

    def refuses(self, recipe, problem):
        with pytest.raises(MotleyError, match=problem):
            motley.train(recipe, reporter=Silent())

    def test_scores_are_found_by_content_and_not_by_order(self, recipe):
        with trainer_of(recipe) as trainer:
            expected, _ = first_step(trainer)
        tiny.write_rows(recipe["data"]["train"], self.DATA[::-1])
        with trainer_of(recipe) as trainer:
            assert first_step(trainer)[0]["loss"] == pytest.approx(expected["loss"], rel=1e-6)

    def test_scores_of_other_questions_are_refused_though_the_answers_agree(self, recipe):
        tiny.write_rows(recipe["data"]["train"], [self.DATA[0], tiny.chat("and", BAD)])
        self.refuses(recipe, "none for 1 sample of 2, first for .*data.jsonl, line 2. They belong to other data")

    def test_a_teacher_with_another_vocabulary_is_refused(self, recipe, tmp_path):
        teacher = shutil.copytree(recipe["llm"]["model"], tmp_path / "teacher")
        tokenizer = transformers.AutoTokenizer.from_pretrained(teacher)
        tokenizer.add_tokens(["<other>"])
        tokenizer.save_pretrained(teacher)
        file = recipe["objective"]["scores"]
        rows.scores(recipe, recipe["data"]["train"], f"llm.model={teacher}", top_k=5, output=file)
        self.refuses(recipe, "teacher.jsonl, line 1: the teacher has another vocabulary")

    def test_files_that_are_no_top_k_are_refused(self, recipe, tmp_path):
        file = tmp_path / "teacher.jsonl"
        file.write_text(file.read_text()[:-200])
        self.refuses(recipe, "line 2: is not as `motley score` writes it")
        rows.scores(recipe, recipe["data"]["train"], output=file)
        self.refuses(recipe, "score the data again with --top-k")
        file.unlink()
        self.refuses(recipe, "objective.scores: cannot read")

    def test_a_run_does_not_resume_with_another_teacher_unasked(self, recipe):
        motley.train(recipe, reporter=Silent())
        rows.scores(recipe, recipe["data"]["train"], top_k=5, output=recipe["objective"]["scores"])
        self.refuses(recipe, "the teacher's scores in objective.scores changed")

    def test_scores_are_relative_to_the_recipe_and_serve_a_held_out_share(self, recipe, tmp_path):
        file = tiny.write_recipe(tmp_path, recipe | {"objective": {"kind": "distill", "scores": "teacher.jsonl"}})
        (last,) = motley.train(file, ["data.eval=0.5", "data.workers=1"], reporter=Silent()).metrics
        assert last["eval_loss"] == pytest.approx((last["eval_divergence"] + last["eval_cross_entropy"]) / 2)


def test_rollouts_are_scored_as_plain_chats(on):
    recipe = on(tiny.chat(QUESTION, GOOD, advantage=-1, logprobs=[-1.0] * 3), objective="grpo")
    (line,) = rows.scores(recipe, recipe["data"]["train"])
    assert len(line["logprobs"]) == 3
