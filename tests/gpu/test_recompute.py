"""`recompute: blocks` keeps only each layer's input, compiled as a run compiles it."""

from types import SimpleNamespace

import pytest
import torch
import transformers

from motley.engine.model.compiling import tune_blocks
from motley.models.blocks.common import RmsNorm
from tests import tiny
from tests.gpu.tensors import bytes_of_tensors, noise
from tests.oracle import trainer_of

pytestmark = pytest.mark.gpu
TOKENS = 2048
LAYERS = 6


def dense(width, **more):
    heads = {"num_attention_heads": width // 128, "num_key_value_heads": 2, "head_dim": 128}
    return {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": LAYERS, **heads, **more}


EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 1024}
HYBRID = {"hybrid_override_pattern": "ME*-ME", "mamba_num_heads": 32, "mamba_head_dim": 64, "n_groups": 4}
HYBRID |= {"n_routed_experts": 8, "moe_intermediate_size": 1024, "moe_shared_expert_intermediate_size": 2048}
CASES = {
    "narrow, fused": ("qwen3", dense(1024), []),
    "narrow, lora": ("qwen2", dense(1024), ["llm.train=lora"]),
    "wide": ("llama", dense(2560), []),
    "wide, lora": ("qwen2", dense(3584), ["llm.train=lora"]),
    "wide, fp8": ("llama", dense(2560), ["train.precision=fp8"]),
    "experts": ("qwen3_moe", dense(1024, **EXPERTS), []),
    "hybrid": ("nemotron_h", dense(1024, **HYBRID), []),
}


@pytest.mark.parametrize("name", CASES)
def test_a_recomputed_layer_keeps_only_its_input(name, tmp_path):
    assert max(kept_by_layer(name, "blocks", tmp_path)) <= 1.1


@pytest.mark.parametrize("name", ["narrow, fused", "wide", "experts"])
def test_a_selectively_recomputed_layer_keeps_the_result_of_attention_too(name, tmp_path):
    *kept, _ = kept_by_layer(name, "selective", tmp_path)
    assert 2 <= min(kept) <= max(kept) <= 2.1


def kept_by_layer(name, recompute, tmp_path):
    """In units of a layer's result, which is the next one's input."""
    kind, shape, overrides = CASES[name]
    transformers.AutoConfig.for_model(kind, vocab_size=512, **shape).save_pretrained(tmp_path / "llm")
    tiny.tokenizer().save_pretrained(tmp_path / "llm")
    data = tiny.write_rows(tmp_path / "data.jsonl", [{"text": " cat" * (TOKENS - 1)}] * 2)
    recipe = tiny.recipe(str(tmp_path / "llm"), None, data, tmp_path / "run", batch_size=1, micro_tokens=TOKENS)
    kept = []

    def before(*_):
        kept.append(-bytes_of_tensors())

    def after(*_):
        kept[-1] += bytes_of_tensors()

    settings = ["train.device=cuda", "llm.init=random", f"llm.recompute={recompute}", *overrides]
    with trainer_of(recipe, *settings) as trainer, trainer.feed() as feed:
        trainer.step(next(feed), feed)
        for layer in trainer.rank.parts["llm"].network.blocks():
            layer.register_forward_pre_hook(before)
            layer.register_forward_hook(after)
        trainer.step(next(feed), feed)
    assert len(kept) == LAYERS
    return [size / (2 * TOKENS * shape["hidden_size"]) for size in kept]


def test_a_norms_gradients_compile_once_for_few_rows_and_for_many():
    """The compiler would fuse their two reductions only from 4,096 rows on."""
    norm = RmsNorm(512, 1e-6)
    norm.weight = torch.nn.Parameter(noise(512).detach())
    tune_blocks(SimpleNamespace(compilable=True, blocks=lambda: [norm]), "none", compile_blocks=True)
    norm(noise(20000, 512)).sum().backward()
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (5000, 100):
            norm(noise(rows, 512)).sum().backward()
