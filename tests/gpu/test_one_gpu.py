"""The tuned path: bf16, variable-length attention, compiled blocks and the Triton loss."""

import pytest
import torch

import motley
from motley.engine.checkpoint.format import Checkpoint, folder_of
from motley.engine.checkpoint.pieces import Pieces
from motley.engine.logging.metrics import read_metrics
from motley.engine.logging.reporter import Silent
from motley.kernels.adamw import AdamwSettings, AdamwTensors, adamw
from motley.models.blueprint import whole
from tests import tiny
from tests.faults import After, kill_the_worker
from tests.gpu.checks import GPU, assert_agrees_with_the_cpu, assert_steps_run_freely
from tests.models.llm.fallback_models import MIXTRAL
from tests.oracle import BF16, error, first_step, trainer_of

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("kind", "changes", "encoder", "overrides"),
    [
        ("qwen2", {"tie_word_embeddings": True}, "siglip", []),
        (
            "llama",
            {"head_dim": 64, "initializer_range": 0.05},
            "siglip",
            ["llm.recompute=blocks", "encoders.image.train=frozen"],
        ),
        ("mistral", {"sliding_window": 5}, "dinov2", ["llm.recompute=blocks", "encoders.image.recompute=blocks"]),
        ("qwen3", {}, "clip", ["llm.train=lora", "encoders.image.train=frozen", "encoders.image.projector.merge=2"]),
        ("gpt2", {}, "vit", ["encoders.image.train=frozen"]),
    ],
)
def test_bf16_agrees_with_the_cpu_within_rounding(kind, changes, encoder, overrides, shelf, tmp_path):
    """A gradient passes some hundred roundings, whose errors add up as a random walk."""
    recipe = tiny.recipe(shelf.llm(kind, **changes), shelf.encoder(encoder), shelf.data, tmp_path)
    assert_agrees_with_the_cpu(recipe, overrides, BF16, 16 * BF16)


@pytest.mark.parametrize("overrides", [[], ["llm.recompute=blocks", "train.compile=false"]])
def test_what_fp8_learns_holds_in_fp32(overrides, shelf, tmp_path):
    """Were rounded weights stale, or rounded wrongly, the run's own score would not be that of its weights."""
    llm = shelf.llm("qwen2", intermediate_size=80, head_dim=64, num_attention_heads=2, num_hidden_layers=2)
    recipe = tiny.recipe(llm, None, shelf.text, tmp_path, steps=30, device="cuda", lr=3e-3, precision="fp8")
    run = motley.train(recipe, [*overrides, f"data.eval={shelf.text}"], reporter=Silent())
    exact = motley.evaluate(run, ["train.device=cpu"], reporter=Silent()).loss
    assert exact < 0.25 * run.metrics[0]["loss"]
    assert run.metrics[-1]["eval_loss"] == pytest.approx(exact, rel=2**-5)


def test_fp32_equals_the_cpu(shelf, tmp_path):
    recipe = tiny.recipe(shelf.llm("mistral", sliding_window=5), shelf.encoder(), shelf.data, tmp_path)
    assert_agrees_with_the_cpu(recipe, ["train.precision=fp32"], 1e-6, 1e-5)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_later_steps_neither_recompile_nor_wait_for_the_device(prefetch, shelf, tmp_path):
    data = tiny.ragged(tmp_path, [1, 0, 3, 2, 0, 0, 1] * 60 + [0] * 60)
    recipe = tiny.recipe(shelf.llm("qwen2", tie_word_embeddings=True), shelf.encoder(), data, tmp_path)
    overrides = ["encoders.image.train=frozen", f"encoders.image.prefetch={prefetch}", "data.workers=2"]
    with trainer_of(recipe, GPU, *overrides, "train.batch_size=53", "train.micro_tokens=6000") as trainer:
        assert_steps_run_freely(trainer)


def test_a_run_trains_resumes_scores_and_exports(recipe, shelf, tmp_path):
    overrides = [
        GPU,
        "train.compile=false",
        f"data.eval={shelf.data}",
        "train.lr=5e-3",
        "train.decay=constant",
        "train.warmup=0",
    ]
    motley.train(recipe, [*overrides, "train.steps=40"], reporter=Silent())
    run = motley.train(recipe, [*overrides, "train.steps=150"], reporter=Silent())
    on_gpu, on_cpu = (motley.evaluate(run, [f"train.device={device}"], reporter=Silent()) for device in ("cuda", "cpu"))
    assert on_gpu.loss == pytest.approx(run.metrics[-1]["eval_loss"], rel=1e-3)
    assert on_gpu.exact_match == on_cpu.exact_match == 1.0
    assert motley.export(run, tmp_path / "export").classes == ("LlavaForConditionalGeneration",)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_triton_adamw_equals_torchs_in_float64(dtype):
    torch.manual_seed(0)
    values = [torch.randn(shape, device="cuda") for shape in ((1,), (3, 700), (64, 64), (2100, 2048))]
    exact = [value.double().requires_grad_() for value in values]
    starts = [value.detach().clone() for value in exact]
    optimizer = torch.optim.AdamW(exact, 0.1, (0.9, 0.999), 1e-3, 0.2)
    slots = [
        AdamwTensors(v, v, torch.zeros_like(v), torch.zeros_like(v), v.new_zeros(()), v.bfloat16()) for v in values
    ]
    for stop in (1.0, 0.0, 0.0, 1.0, 0.0):
        slots = [slot._replace(gradient=torch.randn_like(slot.value).to(dtype)) for slot in slots]
        adamw(slots, AdamwSettings(0.1, 0.2, (0.9, 0.999), 1e-3), *torch.tensor([3.0, stop], device="cuda"))
        for weight, slot in zip(exact, slots, strict=True):
            weight.grad = None if stop else slot.gradient.double() / 3
        optimizer.step()
    for slot, weight, start in zip(slots, exact, starts, strict=True):
        assert error(slot.value - start, weight - start) <= 1e-5
        assert torch.equal(slot.bf16_copy, slot.value.bfloat16()) and slot.step == 3


def test_a_background_save_holds_the_step_that_it_is_named_for(recipe, tmp_path):
    shared = [GPU, "train.compile=false", "train.steps=3", "train.save_every=1", "encoders.image.train=frozen"]
    shared += ["encoders.image.init=random"]  # so that bf16 weights are saved too
    for background in ("true", "false"):
        settings = [*shared, f"train.save_in_background={background}", f"output={tmp_path / background}"]
        motley.train(recipe, settings, reporter=Silent())
    for step in (1, 2):
        ours, theirs = (Pieces.of(Checkpoint(folder_of(tmp_path / name, step)).files) for name in ("true", "false"))
        assert ours.shapes() == theirs.shapes()
        for kind in ("llm.", "image.", "adam_mean.", "adam_square.", "adam_updates."):
            names = {name: whole(shape) for name, shape in ours.shapes().items() if name.startswith(kind)}
            got, expected = (torch.cat([t.read(*entry).flatten() for entry in names.items()]) for t in (ours, theirs))
            assert error(got, expected) <= (BF16 if "adam" in kind else 1e-4)  # atomic additions have no fixed order


def test_running_out_of_memory_names_the_settings_that_help(recipe):
    sizes = ["llm.init=random", "llm.config.intermediate_size=100000", "train.micro_tokens=4000"]
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1.15e9 / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(motley.MotleyError, match=r"(?s)out of memory\. Tried.*micro_tokens=2000.*llm.recompute"):
            motley.train(recipe, [GPU, "train.compile=false", *sizes], reporter=Silent())
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_rolling_checkpoint_is_written_in_the_background_and_a_killed_worker_saves(recipe, tmp_path):
    settings = [GPU, "train.compile=false", "train.steps=12", "train.save_minutes=1e-6", "data.workers=1"]
    with pytest.raises(motley.MotleyError, match="data worker of rank 0 was killed"):
        motley.train(recipe, settings, reporter=After(5, kill_the_worker))
    lines = read_metrics(tmp_path / "run")
    assert any("save_pause_s" in line for line in lines)
    assert Checkpoint.latest(tmp_path / "run").progress.step == len(lines) >= 5


def test_a_model_with_experts_that_transformers_runs_passes_its_probe_in_bf16(shelf, tmp_path):
    recipe = tiny.recipe(shelf.llm("mixtral", **MIXTRAL), None, shelf.text, tmp_path)
    with trainer_of(recipe) as trainer:
        expected, _ = first_step(trainer)
    with trainer_of(recipe, GPU) as trainer:
        metrics, _ = first_step(trainer)
    assert metrics["loss"] == pytest.approx(expected["loss"], rel=BF16)
    assert metrics["balance_loss"] == pytest.approx(expected["balance_loss"], rel=4 * BF16)


def test_trying_the_longest_sample_first_leaves_no_trace_in_the_first_step(shelf, tmp_path):
    recipe = tiny.recipe(shelf.llm("qwen3_moe"), shelf.encoder(), shelf.data, tmp_path, micro_tokens=40)
    steps = []
    for tries in (False, True):
        with trainer_of(recipe, "train.device=cuda", "train.precision=fp32", "train.compile=false") as trainer:
            assert trainer.job.train.tokens.max() > 40
            if tries:
                trainer.try_longest_samples()
            steps.append(first_step(trainer))
    (metrics, gradients), (metrics_after, gradients_after) = steps
    assert metrics_after["balance_loss"] == pytest.approx(metrics["balance_loss"], rel=1e-6)
    assert (
        max(error(gradients_after[name], gradient) for name, gradient in gradients.items() if "k_proj.bias" not in name)
        <= 1e-5
    )


def test_a_run_keeps_its_best_and_samples_answers_by_their_seed(shelf, tmp_path):
    recipe = tiny.recipe(shelf.llm("llama"), None, shelf.text, tmp_path / "run", device="cuda", precision="fp32")
    run = motley.train(recipe, ["data.eval=0.25", "train.eval_every=1"], reporter=Silent())
    data = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": "what is this cat"}, {"prompt": "why"}])
    options = {"max_new_tokens": 6, "temperature": 0.8, "top_p": 0.95, "seed": 3}
    lines = motley.generate(f"{run.output}@best", data=data, reporter=Silent(), **options)
    assert lines[0]["prediction"] == motley.generate(f"{run.output}@best", "what is this cat", **options)
    assert lines != motley.generate(f"{run.output}@best", data=data, reporter=Silent(), **options | {"seed": 4})
