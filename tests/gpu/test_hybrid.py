"""Mamba and experts on the tuned path."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from motley.kernels.moe import grouped_linear
from tests import tiny
from tests.gpu.checks import GPU, assert_agrees_with_the_cpu, assert_steps_run_freely
from tests.oracle import BF16, error, first_step, trainer_of

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("counts", [[5, 0, 1, 300], [0, 0, 7, 0]])
def test_the_grouped_matmul_equals_float64_also_for_experts_without_rows(counts):
    torch.manual_seed(0)
    rows, weight = (torch.randn(n, 64, device="cuda").bfloat16().requires_grad_() for n in (sum(counts), 4 * 24))
    got = grouped_linear(rows, weight, torch.tensor(counts, device="cuda"))
    pieces = zip(rows.double().split(counts), weight.double().split(24), strict=True)
    expected, outer = torch.cat([own @ expert.T for own, expert in pieces]), torch.randn_like(got)
    assert error(got, expected) <= BF16
    mine, theirs = (torch.autograd.grad(out, (rows, weight), outer.to(out.dtype)) for out in (got, expected))
    assert max(error(a.double(), b.double()) for a, b in zip(mine, theirs, strict=True)) <= BF16


def test_a_hybrid_in_bf16_agrees_with_the_cpu(shelf, tmp_path):
    """Every token goes to every expert, so that rounding cannot change its choice.

    The weights are stored in bf16, so that both sides compute one function: rounding them moves a gradient by 4%.
    """
    llm = tiny.llm(tmp_path / "llm", "nemotron_h", hybrid_override_pattern="ME*M", num_experts_per_tok=8)
    file = tmp_path / "llm" / "model.safetensors"
    save_file({name: weight.bfloat16() for name, weight in load_file(file).items()}, file)
    assert_agrees_with_the_cpu(tiny.recipe(llm, None, shelf.text, tmp_path), [], BF16, 16 * BF16)


def test_a_hybrid_in_fp32_equals_the_cpu(shelf, tmp_path):
    recipe = tiny.recipe(shelf.llm("nemotron_h"), shelf.encoder("radio"), shelf.data, tmp_path)
    assert_agrees_with_the_cpu(recipe, ["train.precision=fp32", "llm.balance_loss=0.05"], 1e-6, 1e-5)


def test_a_recomputed_hybrid_neither_recompiles_nor_waits_for_the_device(shelf, tmp_path):
    llm, data = shelf.llm("nemotron_h", hybrid_override_pattern="ME*"), tiny.ragged(tmp_path, [0] * 480)
    overrides = ["llm.recompute=blocks", "train.batch_size=53", "train.micro_tokens=1000"]
    with trainer_of(tiny.recipe(llm, None, data, tmp_path), GPU, *overrides) as trainer:
        assert_steps_run_freely(trainer)


@pytest.mark.parametrize("rank", [4, 16])
def test_adapters_on_experts_neither_recompile_nor_wait_for_the_device(rank, shelf, tmp_path):
    llm, data = shelf.llm("qwen3_moe", num_hidden_layers=2), tiny.ragged(tmp_path, [0] * 480)
    overrides = ["llm.recompute=blocks", "train.batch_size=53", "train.micro_tokens=1000"]
    overrides += ["llm.train=lora", f"llm.lora={{rank: {rank}, targets: [experts]}}"]
    with trainer_of(tiny.recipe(llm, None, data, tmp_path), GPU, *overrides) as trainer:
        assert_steps_run_freely(trainer)


def test_experts_with_a_gate_and_normed_heads_agree_with_the_cpu(shelf, tmp_path):
    """Every token goes to every expert, as above."""
    llm = shelf.llm("qwen3_moe", num_experts_per_tok=8, head_dim=64, num_hidden_layers=2)
    assert_agrees_with_the_cpu(tiny.recipe(llm, None, shelf.text, tmp_path), [], BF16, 16 * BF16)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("nemotron_h", {"hybrid_override_pattern": "ME-*"}),
        ("qwen2", {"num_hidden_layers": 2, "intermediate_size": 80, "head_dim": 64}),
    ],
)
def test_a_recomputed_layer_keeps_no_rows_but_its_input(kind, changes, shelf, tmp_path):
    kept = []

    def watched(forward, hidden, context):
        def keep(tensor):
            if is_wide(tensor, len(hidden)):
                kept.append(tensor.data_ptr() == hidden.data_ptr())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            return forward(hidden, context)

    recipe = tiny.recipe(shelf.llm(kind, **changes), None, shelf.text, tmp_path)
    with trainer_of(recipe, GPU, "llm.recompute=blocks") as trainer:
        for layer in trainer.rank.parts["llm"].network.blocks():
            layer.forward = partial(watched, layer.forward)
        first_step(trainer)
    assert kept and all(kept)


def is_wide(tensor, rows):
    return tensor.dtype == torch.bfloat16 and tensor.dim() > 1 and len(tensor) == rows and tensor[0].numel() >= 64
