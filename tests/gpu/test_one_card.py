"""nf4, offloading and the trial of the largest pack on a GPU; also on the paths of cards that are not Hopper."""

import gc

import pytest
import torch
import transformers

from motley.engine.fitting import TRIAL_RESERVE, fit_by_trial
from motley.engine.logging.reporter import Silent
from motley.kernels.triton_operator import HOPPER_KERNELS, on_hopper
from motley.models.blueprint import normal
from tests import tiny
from tests.gpu.checks import GPU, assert_agrees_with_the_cpu
from tests.gpu.tensors import bytes_of_tensors
from tests.oracle import BF16, error, first_step, trainer_of

pytestmark = pytest.mark.gpu
NF4 = ["llm.train=lora", "llm.quantize=nf4", "llm.offload=true"]
SIZES = {"head_dim": 64, "intermediate_size": 192, "num_hidden_layers": 3, "initializer_range": 0.05}
TOKENS, WIDTH, LAYERS = 4096, 1024, 8


@pytest.fixture(autouse=True)
def adapters_that_count(monkeypatch):
    monkeypatch.setattr("motley.models.part_spec.fresh_adapter", lambda _, shape, seed: normal(shape, 0.02, seed))


@pytest.fixture
def other_cards(monkeypatch):
    """Compiled programs hold the choice of kernels, so none may outlast a change of it."""
    torch.compiler.reset()
    monkeypatch.setenv(HOPPER_KERNELS, "0")
    assert not on_hopper()
    yield
    torch.compiler.reset()


def test_nf4_agrees_with_the_cpu(shelf, tmp_path):
    recipe = tiny.recipe(shelf.llm("qwen2", **SIZES), None, shelf.text, tmp_path)
    assert_agrees_with_the_cpu(recipe, NF4, BF16, 16 * BF16)


def test_experts_in_nf4_agree_with_the_cpu(shelf, tmp_path):
    """Each token takes all experts, so that rounding cannot change its choice."""
    model = shelf.llm("qwen3_moe", **SIZES, moe_intermediate_size=64, num_experts=4, num_experts_per_tok=4)
    overrides = [*NF4, "llm.lora.targets=[attention, experts]"]
    assert_agrees_with_the_cpu(tiny.recipe(model, None, shelf.text, tmp_path), overrides, BF16, 16 * BF16)


@pytest.mark.parametrize("overrides", [[], NF4], ids=["full", "nf4"])
def test_the_paths_of_other_cards_agree_with_the_cpu(overrides, other_cards, shelf, tmp_path):
    recipe = tiny.recipe(shelf.llm("qwen2", **SIZES), shelf.encoder(), shelf.data, tmp_path)
    assert_agrees_with_the_cpu(recipe, overrides, BF16, 16 * BF16)


@pytest.fixture
def wide(tmp_path):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 8 * WIDTH, "num_hidden_layers": LAYERS, "vocab_size": 512}
    transformers.Qwen2Config(**sizes, num_attention_heads=8, num_key_value_heads=2).save_pretrained(tmp_path / "llm")
    tiny.tokenizer().save_pretrained(tmp_path / "llm")
    texts = [" ".join(tiny.WORDS[at:] * TOKENS) for at in range(2)]
    data = tiny.write_rows(tmp_path / "data.jsonl", [tiny.chat("what", text) for text in texts])
    recipe = tiny.recipe(str(tmp_path / "llm"), None, data, tmp_path / "run", batch_size=2, micro_tokens=TOKENS)
    recipe["llm"] |= {"init": "random", "train": "lora"}
    recipe["data"]["max_length"] = TOKENS
    return recipe


def gradients_and_inputs_kept(recipe, *overrides):
    """The second is what the device's memory grows by over all layers but three, in units of an input."""
    allocated = []
    with trainer_of(recipe, GPU, *overrides) as trainer:
        layers = trainer.rank.parts["llm"].network.blocks()
        for layer in (layers[1], layers[-2]):
            layer.register_forward_hook(lambda *_: allocated.append(bytes_of_tensors()))
        _, gradients = first_step(trainer)
    return gradients, (allocated[-1] - allocated[-2]) / (2 * TOKENS * WIDTH)


def test_offloaded_inputs_leave_the_device_and_come_back_the_same(wide):
    expected, kept = gradients_and_inputs_kept(wide, "llm.recompute=blocks")
    gradients, offloaded = gradients_and_inputs_kept(wide, "llm.offload=true")
    assert kept > LAYERS - 3.5
    assert offloaded < 0.5
    assert max(error(gradients[name], wanted) for name, wanted in expected.items()) <= BF16


def test_a_run_that_would_run_out_of_memory_recomputes_after_its_trial(wide):
    """Its layers would keep 1.2 GiB."""
    with trainer_of(wide, GPU) as trainer:
        gc.collect()
        torch.cuda.empty_cache()
        cap = torch.cuda.memory_reserved() + TRIAL_RESERVE + 0.9 * 2**30
        torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
        try:
            fit_by_trial(trainer.rank, Silent())
            metrics, _ = first_step(trainer)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
    assert trainer.rank.job.recipe.llm.recompute != "none"
    assert metrics["loss"] < 8
