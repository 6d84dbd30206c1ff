"""A job takes leaner memory settings where its recipe sets none, and computes the same with them."""

import pytest
import torch
import transformers

import motley
from motley import MotleyError
from motley import recipe as recipes
from motley.engine.fitting import fit_by_trial, fitted_by_plan
from motley.engine.logging.reporter import Silent
from motley.engine.prepare import prepare
from motley.recipe.files import as_plain
from motley.recipe.memory import leaner_recipes, memory_settings
from tests import tiny
from tests.oracle import error, first_step, trainer_of

QWEN25_7B = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
QWEN25_7B |= {"num_attention_heads": 28, "num_key_value_heads": 4}


class Notes(Silent):
    def __init__(self):
        super().__init__()
        self.lines = []

    def note(self, text):
        self.lines.append(text)

    warn = note


def chosen(recipe):
    return recipe.train.micro_tokens, recipe.llm.recompute, recipe.llm.offload


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """LoRA on a 7B model, on samples of 4,096 tokens."""
    folder = tmp_path_factory.mktemp("large")
    transformers.Qwen2Config(**QWEN25_7B).save_pretrained(folder / "llm")
    tiny.tokenizer().save_pretrained(folder / "llm")
    data = tiny.write_rows(folder / "data.jsonl", [{"text": " cat" * 4095}] * 8)
    llm = {"model": str(folder / "llm"), "init": "random", "train": "lora"}
    return {"llm": llm, "data": {"train": data}, "train": {"precision": "bf16"}, "output": str(folder / "run")}


def card(gib, folder):
    (folder / "card.yaml").write_text(f"like: a100\nmemory_gib: {gib}\n")
    return f"train.hardware={folder / 'card.yaml'}"


@pytest.mark.parametrize(
    ("gib", "overrides", "expected", "said"),
    [
        (None, ["train.device=cpu"], (8192, "none", False), ""),
        (80, [], (8192, "none", False), ""),
        (40, [], (4096, "none", False), "this run has train.micro_tokens=4096, for"),
        (24, [], (8192, "selective", False), "this run has llm.recompute=selective, for"),
        (40, ["train.micro_tokens=8192"], (8192, "selective", False), "this run has llm.recompute=selective, for"),
        (24, ["llm.recompute=none"], (4096, "none", False), "may run out of memory"),
        (16, [], (4096, "blocks", True), "llm.quantize=nf4"),
        (16, ["llm.quantize=nf4"], (8192, "selective", False), "this run has llm.recompute=selective, for"),
    ],
)
def test_the_planner_chooses_the_fastest_unset_settings_that_fit(gib, overrides, expected, said, large, tmp_path):
    hardware = [card(gib, tmp_path)] if gib else []
    job, _ = prepare(recipes.load(large, [*hardware, *overrides]), 1, Silent())
    notes = Notes()
    fitted = fitted_by_plan(job, notes)
    assert chosen(fitted.recipe) == expected
    assert fitted.recipe.llm.quantize == job.recipe.llm.quantize
    assert said in "\n".join(notes.lines) if said else not notes.lines


def test_plan_offloads_as_a_last_resort_and_then_advises_nf4(large, tmp_path):
    (best,) = motley.plan(large, [card(18.3, tmp_path)], gpus=1, top=1, reporter=Silent())
    assert best.settings["llm.offload"] and best.layout.endswith("offloaded")
    with pytest.raises(MotleyError, match=r"llm\.quantize=nf4 \(changes the result\)"):
        motley.plan(large, [card(12, tmp_path)], gpus=1, reporter=Silent())


def test_a_saved_recipe_leaves_unset_what_was_and_a_written_default_stays_set(large):
    unset = recipes.load(as_plain(recipes.load(large)))
    assert [chosen(recipe) for recipe in leaner_recipes(unset, longest=3000)][:4] == [
        (4096, "none", False),
        (3000, "none", False),
        (8192, "selective", False),
        (4096, "selective", False),
    ]
    written = recipes.load(large, [f"{key}={value}" for key, value in memory_settings(unset).items()])
    assert not leaner_recipes(recipes.load(as_plain(written)), longest=3000)


def test_if_even_the_leanest_trial_fails_only_what_is_left_is_advised(recipe):
    def run_out(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB. GPU 0 has 1 GiB. More")

    with trainer_of(recipe, "llm.train=lora") as trainer:
        trainer.rank.parts["llm"].network.register_forward_pre_hook(run_out)
        with pytest.raises(MotleyError, match=r"llm\.quantize=nf4") as raised:
            fit_by_trial(trainer.rank, Silent())
    assert chosen(trainer.rank.job.recipe) == (120, "blocks", True)
    assert "recompute" not in str(raised.value) and "offload" not in str(raised.value)


@pytest.mark.parametrize("in_backward", [False, True])
def test_failed_trials_lead_to_leaner_settings_and_leave_no_trace(in_backward, recipe):
    with trainer_of(recipe) as trainer:
        _, expected = first_step(trainer)
    pack_sizes = []

    def run_out(*_):
        if trainer.rank.job.recipe.llm.recompute != "blocks":
            raise torch.OutOfMemoryError("CUDA out of memory")

    def in_second_packs(_layer, _inputs, outputs):
        pack_sizes.append(len(outputs[0]))
        if len(pack_sizes) % 2 == 0:
            outputs[0].register_hook(run_out) if in_backward else run_out()

    notes = Notes()
    with trainer_of(recipe) as trainer:
        hook = trainer.rank.parts["llm"].network.blocks()[1].register_forward_hook(in_second_packs)
        fit_by_trial(trainer.rank, notes)
        hook.remove()
        fitted = trainer.rank.job.recipe
        longest = int(trainer.job.train.tokens.max())
        _, gradients = first_step(trainer)
    assert chosen(fitted) == (120, "blocks", False) and fitted.encoders["image"].recompute == "blocks"
    assert len(notes.lines) == 2 and "llm.recompute=blocks" in notes.lines[1]
    assert min(pack_sizes) >= longest
    assert max(error(gradients[name], wanted) for name, wanted in expected.items() if wanted.norm() > 1e-6) <= 1e-6
