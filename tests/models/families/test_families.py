"""A packed batch gives the loss and gradients of stock transformers on its samples one by one."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers

from motley.data.sample import Sample
from motley.engine.inference import Model
from tests import tiny
from tests.oracle import Stock, error, first_step, trainer_of


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1000.0, **settings}}


WINDOWS = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 2}
SHORT = {"original_max_position_embeddings": 48}
LLMS = {
    "llama": ("llama", {}),
    "llama-tied-with-biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama-padding-is-the-end-mark": ("llama", {"pad_token_id": 2}),
    "llama3-rope": ("llama", rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)),
    "linear-rope": ("llama", rope("linear", factor=2.0)),
    "dynamic-rope": ("llama", {**rope("dynamic", factor=4.0), "max_position_embeddings": 48}),
    "longrope": (
        "llama",
        rope("longrope", factor=4.0, short_factor=[1.0] * 4, long_factor=[2.0, 3.0, 4.0, 5.0], **SHORT),
    ),
    "mistral-window": ("mistral", {"sliding_window": 5}),
    "qwen2-some-windows": ("qwen2", WINDOWS),
    "qwen2-yarn-tied": ("qwen2", {**rope("yarn", factor=4.0, **SHORT), "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {}),
    "qwen3-some-windows": ("qwen3", WINDOWS),
    "qwen3-moe": ("qwen3_moe", {}),
    "qwen3-moe-normalised-with-a-dense-layer": ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [1]}),
    "qwen3.5-yarn-with-biases": ("qwen3_5_text", {**rope("yarn", factor=4.0, **SHORT), "attention_bias": True}),
    "qwen3.5-moe": ("qwen3_5_moe_text", {}),
    "nemotron-h-dense": ("nemotron_h", {"hybrid_override_pattern": "M-M*-", "use_bias": True, "mlp_bias": True}),
    "nemotron-h-moe": ("nemotron_h", {}),
    "nemotron-h-expert-groups": ("nemotron_h", {"n_group": 4, "topk_group": 2, "norm_topk_prob": False}),
    "nemotron-h-latent-experts": ("nemotron_h", {"moe_latent_size": 16, "use_conv_bias": False}),
    "gpt2-through-transformers": ("gpt2", {}),
}
# Softmax ignores what is added to all keys alike, so without rotation this gradient is zero, and only rounding.
ZERO = re.compile(r"image\.encoder\..*(k_proj|key)\.bias")


def assert_equals_stock(recipe, folder, *overrides):
    with trainer_of(recipe, "llm.balance_loss=0", *overrides) as trainer:
        stock = Stock(trainer)
        loss, expected = stock.gradients(stock.rows[:6], folder)
        metrics, gradients = first_step(trainer)
    assert metrics["loss"] == pytest.approx(loss, rel=1e-6)
    assert gradients.keys() == expected.keys()
    norm = torch.cat([gradient.flatten() for gradient in expected.values()]).double().norm().item()
    assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-5)
    for name, gradient in gradients.items():
        if ZERO.fullmatch(name):
            assert gradient.norm() < 1e-7 * norm
        else:
            assert error(gradient, expected[name]) <= 1e-5, name
    return gradients


@pytest.mark.parametrize("case", LLMS)
def test_each_family_equals_transformers(case, shelf, tmp_path):
    kind, changes = LLMS[case]
    assert_equals_stock(tiny.recipe(shelf.llm(kind, **changes), shelf.encoder(), shelf.data, tmp_path), tmp_path)


@pytest.mark.parametrize("kind", ["llama", "mamba2", "gemma2"])
def test_a_text_model_equals_transformers(kind, shelf, tmp_path):
    """Gemma 2 goes through transformers, and caps its logits after the head."""
    changes = {"final_logit_softcapping": 1.0, "attn_logit_softcapping": None} if kind == "gemma2" else {}
    assert_equals_stock(tiny.recipe(shelf.llm(kind, **changes), None, shelf.text, tmp_path), tmp_path)


@pytest.mark.parametrize("merge", [1, 2])
@pytest.mark.parametrize("kind", [*tiny.ENCODERS, "dinov2-swiglu", "dinov2-other-size"])
def test_each_encoder_equals_transformers(kind, merge, shelf, tmp_path):
    changes = {"dinov2-swiglu": {"use_swiglu_ffn": True}, "dinov2-other-size": {"image_size": 28}}.get(kind, {})
    recipe = tiny.recipe(shelf.llm(), shelf.encoder(kind.split("-")[0], **changes), shelf.data, tmp_path)
    assert_equals_stock(recipe, tmp_path, f"encoders.image.projector.merge={merge}")


@pytest.mark.parametrize("tokens", [1, 90, 200, 10_000])
def test_the_size_of_a_pack_changes_nothing(tokens, recipe, tmp_path):
    assert_equals_stock(recipe, tmp_path, f"train.micro_tokens={tokens}")


def test_recomputation_changes_nothing(recipe, tmp_path):
    assert_equals_stock(recipe, tmp_path, "llm.recompute=blocks", "encoders.image.recompute=blocks")


def test_recomputation_keeps_fewer_activations(recipe):
    def kept(*overrides):
        sizes = []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: (sizes.append(t.numel()), t)[1], lambda t: t)
        with trainer_of(recipe, *overrides) as trainer, hooks:
            first_step(trainer)
        return sum(sizes)

    assert kept("llm.recompute=blocks", "encoders.image.recompute=blocks") < kept() / 4


def test_layers_past_the_features_do_not_train(recipe, tmp_path):
    gradients = assert_equals_stock(recipe, tmp_path, "encoders.image.feature_layer=-2")
    assert any("encoder.layers.0." in name for name in gradients)
    assert not any("encoder.layers.1." in name for name in gradients)


def test_dropout_is_off(shelf, tmp_path):
    llm, encoder = shelf.llm(attention_dropout=0.5), shelf.encoder("vit", hidden_dropout_prob=0.5)
    assert_equals_stock(tiny.recipe(llm, encoder, shelf.data, tmp_path), tmp_path)


def test_lora_gradients_follow_from_those_of_the_merged_weights(recipe, tmp_path):
    with trainer_of(recipe, "llm.train=lora", "llm.lora={rank: 4, alpha: 8}", "encoders.image.train=frozen") as trainer:
        stock, linear = Stock(trainer), trainer.rank.parts["llm"].network.layers["1"].attention.v
        theirs = stock.model.model.language_model.layers[1].self_attn.v_proj.weight
        linear.lora_b.data.normal_(std=0.1)
        a, b = linear.lora_a.detach().clone(), linear.lora_b.detach().clone()
        theirs.data += 2 * b @ a
        stock.loss(stock.rows[:6]).backward()
        _, gradients = first_step(trainer)
    assert error(gradients["llm.layers.1.attention.v.lora_a"], 2 * b.T @ theirs.grad) <= 1e-5
    assert error(gradients["llm.layers.1.attention.v.lora_b"], 2 * theirs.grad @ a.T) <= 1e-5
    assert all("lora_" in name or "projector" in name for name in gradients)
    assert sum("lora_" in name for name in gradients) == 4 * 7 * 2


@pytest.mark.parametrize(
    "case", ["llama3-rope", "mistral-window", "qwen3-some-windows", "nemotron-h-moe", "gpt2-through-transformers"]
)
def test_cached_generation_of_a_batch_equals_transformers(case, shelf, tmp_path):
    kind, changes = LLMS[case]
    with trainer_of(tiny.recipe(shelf.llm(kind, **changes), None, shelf.text, tmp_path)) as trainer:
        stock = Stock(trainer)
        prompts = [stock.inputs(row)[0]["input_ids"] for row in stock.rows[:4]]
        answers = Model(trainer.rank).generate([Sample(ids[0].tolist(), [], []) for ids in prompts], 12, [2])
    for ids, answer in zip(prompts, answers, strict=True):
        expected = stock.model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, do_sample=False)
        assert answer == [token for token in expected[0, ids.shape[1] :].tolist() if token != 2]


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2"])
def test_random_weights_have_the_spread_of_transformers_and_follow_the_seed(kind, shelf, tmp_path):
    def weights(seed):
        recipe = tiny.recipe(shelf.llm(kind), None, shelf.text, tmp_path, seed=seed)
        with trainer_of(recipe, "llm.init=random") as trainer:
            part = trainer.rank.parts["llm"]
            return {part.spec.blueprint.stored(w.name[4:], w.shape).key: w.value() for w in part.weights}

    first, again, other = weights(0), weights(0), weights(1)
    stock = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(shelf.llm(kind)))
    for name, expected in stock.named_parameters():
        assert torch.equal(first[name], again[name])
        if expected.ndim == 1:
            assert torch.equal(first[name], expected), name
        else:
            assert first[name].std().item() == pytest.approx(expected.std().item(), rel=0.15), name
            assert not torch.equal(first[name], other[name])


@pytest.mark.hub
def test_real_smollm2_logits_equal_transformers(shelf, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with trainer_of(tiny.recipe(name, None, shelf.text, tmp_path), "llm.train=lora") as trainer, torch.no_grad():
        sample = trainer.job.train.sample(0)
        logits = Model(trainer.rank).logits(sample)
    messages = json.loads(Path(shelf.text).read_text().splitlines()[0])["messages"]
    assert sample.ids == transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(messages)["input_ids"]
    stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert error(logits, stock(torch.tensor([sample.ids])).logits[0]) <= 1e-5
