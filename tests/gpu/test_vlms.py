"""Published VLMs on the tuned path, and under NCCL."""

import pytest

import motley
from motley.engine.logging.reporter import Silent
from tests import tiny
from tests.gpu.checks import GPU, assert_agrees_with_the_cpu, assert_steps_run_freely
from tests.oracle import BF16, trainer_of
from tests.parallel.vlm_layouts import job_of

pytestmark = pytest.mark.gpu
TRAINED = "encoders.image.train=full"
# Heads of 64 take the fused kernels, in the tower and in the LLM.
WIDE_HEADS = {
    "head_dim": 64,
    "num_attention_heads": 2,
    "initializer_range": 0.05,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [12, 10, 10]},
    "vision": {"hidden_size": 128, "num_heads": 2, "initializer_range": 0.05},
}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen3_vl", WIDE_HEADS),
        ("qwen3_5", {"initializer_range": 0.05}),  # at 0.1, even transformers' bf16 is 9% off in a decay's gradient
        ("qwen3_5", tiny.QWEN3_5_KERNELS),
        ("qwen2_5_vl", {}),
        ("smolvlm", {}),
    ],
)
def test_bf16_agrees_with_the_cpu_within_rounding(kind, changes, shelf, tmp_path):
    recipe = tiny.recipe(shelf.vlm(kind, **changes), None, shelf.data_for(kind), tmp_path)
    assert_agrees_with_the_cpu(recipe, [TRAINED], BF16, 16 * BF16)


@pytest.mark.parametrize(("kind", "changes"), [("qwen3_vl", WIDE_HEADS), ("qwen3_5", tiny.QWEN3_5_KERNELS)])
def test_later_steps_neither_recompile_nor_wait_for_the_device(kind, changes, shelf, tmp_path):
    data = tiny.ragged(tmp_path, [1, 0, 3, 2, 0, 0, 1] * 60 + [0] * 3)
    recipe = tiny.recipe(shelf.vlm(kind, **changes), None, data, tmp_path / "run", batch_size=42)
    with trainer_of(recipe, GPU, TRAINED, "train.micro_tokens=800") as trainer:
        assert_steps_run_freely(trainer)


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_vl: a layer a stage, disjoint",
        "qwen3_vl_moe: tp and ep, shared, lora",
        "qwen3_5: tp, cp and pp, shared",
        "qwen2_5_vl: tp and cp, shared",
        "idefics3: pp, disjoint",
        "nemotron_h_omni: tp, cp and ep, shared",
    ],
)
def test_a_layout_under_nccl_equals_one_process(name, shelf, tmp_path):
    recipe, overrides, ranks = job_of(name, shelf, tmp_path, device="cuda", share_gpus=True, lr=1e-4, compile=False)
    comparison = motley.verify(recipe, overrides, nproc=ranks, precision="fp32", tolerance=1e-5, reporter=Silent())
    assert comparison.ok, comparison
