"""Images at their own sizes, and clips, on the tuned path."""

import pytest
import torch
import torch.nn.functional as F

import motley
from motley.engine.logging.reporter import Silent
from motley.kernels.attention import bidirectional_attention
from motley.kernels.documents import Documents
from tests.gpu.checks import GPU, assert_agrees_with_the_cpu
from tests.oracle import BF16, error, trainer_of

pytestmark = pytest.mark.gpu
SENSES = {
    "native dinov2, whisper": ("dinov2", "max_tokens: 30", "whisper"),
    "naflex, wav2vec2": ("siglip2", "projector: {merge: 2}, recompute: blocks", "wav2vec2"),
}


def overrides_for(name, shelf):
    eye, seeing, ear = SENSES[name]
    image = f"encoders.image={{model: {shelf.encoder(eye)}, train: full, {seeing}}}"
    return [image, f"encoders.audio.model={shelf.encoder(ear)}", "llm.config.num_hidden_layers=1"]


def test_attention_both_ways_stays_within_each_item():
    lengths, generator = [1, 300, 17, 2, 1025], torch.Generator("cuda").manual_seed(0)
    inputs = torch.randn(4, sum(lengths), 4, 64, device="cuda", generator=generator).bfloat16()
    *qkv, outer = (own.clone().requires_grad_() for own in inputs)
    got = bidirectional_attention(*qkv, Documents.of(lengths, inputs.device))
    pieces = zip(*(own.double().transpose(0, 1).split(lengths, dim=1) for own in qkv), strict=True)
    expected = torch.cat([F.softmax(q @ k.mT / 8, dim=-1) @ v for q, k, v in pieces], dim=1).transpose(0, 1)
    assert error(got, expected) <= 2 * BF16
    gradients = (torch.autograd.grad(out, qkv, outer.to(out.dtype)) for out in (got, expected))
    assert all(error(mine.double(), theirs.double()) <= 2 * BF16 for mine, theirs in zip(*gradients, strict=True))


@pytest.mark.parametrize("name", SENSES)
def test_fp32_equals_the_cpu(name, both, shelf):
    assert_agrees_with_the_cpu(both, [*overrides_for(name, shelf), "train.precision=fp32"], 1e-6, 1e-5)


@pytest.mark.parametrize("name", SENSES)
def test_bf16_agrees_with_the_cpu_and_later_steps_neither_compile_nor_wait(name, both, shelf):
    overrides = overrides_for(name, shelf)
    assert_agrees_with_the_cpu(both, overrides, BF16, 16 * BF16)
    with trainer_of(both, GPU, *overrides, "train.epochs=3", "data.workers=1") as trainer, trainer.feed() as feed:
        for _ in range(3):  # the compiler keeps a program of its own for packs as tiny as the third step's
            trainer.step(next(feed), feed)
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.compiler.set_stance("fail_on_recompile"):
                assert all(trainer.step(inputs, feed)["updated"] for inputs in feed)
        finally:
            torch.cuda.set_sync_debug_mode("default")


def test_nccl_ranks_that_see_and_hear_agree_with_one_process(both, shelf):
    layouts = ["encoders.image.layout.ranks=0-1", "encoders.audio.layout={ranks: 1-2, tp: 2}", "llm.layout.ranks=[2]"]
    overrides = [*overrides_for("native dinov2, whisper", shelf), *layouts, GPU, "train.share_gpus=true"]
    assert motley.verify(both, overrides, nproc=3, tolerance=1e-5, reporter=Silent()).ok
