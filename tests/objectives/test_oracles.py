"""Losses and raw gradients against TRL's own trainers, and against float64."""

import random
import re
import shutil

import numpy as np
import PIL.Image
import pytest
import torch
import trl
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence

from motley.data.index.memory import MemoryIndex
from motley.data.sample import Sample
from motley.engine.token_scores import token_scores
from motley.objectives import TokenWeights
from tests import tiny
from tests.objectives import rows
from tests.oracle import Stock, error, first_step, trainer_of
from tests.vlm_oracle import StockVlm

# Softmax ignores what is added to all keys alike, so this gradient is zero but for rounding.
KEY_BIAS = re.compile(r"image\.encoder\..*\.(k|k_proj)\.bias")
ROWS = 6
DRIFT = 1.05  # all weights are scaled by this once the reference is fixed, so that the margins are not zero
IN_FP32 = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}


class Case:
    """A model, and rows with a question and an answer. SmolVLM's have an image each."""

    def __init__(self, kind, shelf, folder):
        self.folder = folder
        self.has_images = kind == "smolvlm"
        self.model = shutil.copytree(shelf.vlm(kind) if self.has_images else shelf.llm(kind), folder / "model")
        # TRL also learns the line break after an answer's end mark, which no model generates.
        template = self.model / "chat_template.jinja"
        template.write_text(template.read_text().replace("<|im_end|>\n", "<|im_end|>").replace("ance>\n", "ance>"))
        self.rng = random.Random(0)
        self.rows = [tiny.chat(self.words(), self.words(), images=[]) for _ in range(ROWS)]
        for number, row in enumerate(self.rows if self.has_images else ()):
            row["images"] = [tiny.noise(folder / f"{number}.png", number)]
            row["messages"][0]["content"] = "<image>" + row["messages"][0]["content"]

    def words(self):
        return " ".join(self.rng.choices(tiny.WORDS, k=self.rng.randint(1, 12)))

    def recipe(self, data, **keys):
        recipe = tiny.recipe(
            str(self.model), None, tiny.write_rows(self.folder / "data.jsonl", data), self.folder / "run"
        )
        return recipe | keys | ({"encoders": {"image": {"train": "full"}}} if self.has_images else {})

    def stock(self, trainer):
        """With its processor or tokenizer."""
        if self.has_images:
            stock = StockVlm(str(self.model), trainer.job.recipe.data.train[0].path)
            return stock, stock.processor
        stock = Stock(trainer)
        return stock, stock.tokenizer

    def assert_first_step_has(self, loss, stock, trainer):
        """Returns the step's metrics."""
        stock.loss = lambda _rows: loss
        scratch = self.folder / "gradients"
        value, expected = stock.gradients((), trainer, scratch) if self.has_images else stock.gradients((), scratch)
        metrics, gradients = first_step(trainer)
        assert metrics["loss"] == pytest.approx(value, rel=1e-5)
        errors = {name: error(gradients[name], expected[name]) for name in gradients if not KEY_BIAS.fullmatch(name)}
        assert max(errors.values()) <= 1e-5, max(errors.items(), key=lambda entry: entry[1])
        assert any(name.startswith("image.encoder") for name in errors) == self.has_images
        return metrics


@pytest.fixture(params=["llama", "olmo2", "smolvlm"])
def case(request, shelf, tmp_path):
    """OLMo 2 has no family, so transformers runs it."""
    return Case(request.param, shelf, tmp_path)


@torch.no_grad()
def drift(stock, trainer):
    for parameter in stock.model.parameters():
        parameter *= DRIFT
    for part in trainer.rank.parts.values():
        for weight in part.weights:
            weight.value().mul_(DRIFT)


def test_dpo_equals_trl(case):
    pairs = []
    for row in case.rows:
        question, answer = row["messages"]
        question = question | {"content": question["content"].removeprefix("<image>")}
        rejected = answer | {"content": case.words()}
        pairs.append({"prompt": [question], "chosen": [answer], "rejected": [rejected], "images": row["images"]})
    with trainer_of(case.recipe(pairs, objective="dpo")) as trainer:
        stock, processor = case.stock(trainer)
        for pair in pairs:
            images = [PIL.Image.open(file) for file in pair.pop("images")]
            pair |= {"images": images} if images else {}
        settings = trl.DPOConfig(str(case.folder / "trl"), max_length=None, **IN_FP32)
        reference, _ = case.stock(trainer)
        peer = trl.DPOTrainer(
            stock.model, reference.model, settings, train_dataset=Dataset.from_list(pairs), processing_class=processor
        )
        drift(stock, trainer)
        loss = peer.compute_loss(peer.model, peer.data_collator(list(peer.train_dataset)))
        metrics = case.assert_first_step_has(loss, stock, trainer)
    logged = {name: values[-1] for name, values in peer._metrics["eval"].items()}
    assert abs(metrics["chosen_reward"]) > 1e-3
    assert metrics["margin"] == pytest.approx(logged["rewards/margins"], abs=1e-5)
    assert metrics["chosen_reward"] == pytest.approx(logged["rewards/chosen"], abs=1e-5)
    assert metrics["rejected_reward"] == pytest.approx(logged["rewards/rejected"], abs=1e-5)
    assert metrics["accuracy"] == pytest.approx(logged["rewards/accuracies"])


def grpo_batch(stock, data):
    """As TRL's own sampling leaves it: prompts padded on the left, and completions on the right."""
    prompts, completions, pixels = [], [], []
    for row in data:
        inputs, _ = stock.inputs(row)
        ids = inputs["input_ids"][0]
        prompts.append(ids[: -len(row["logprobs"])])
        completions.append(ids[-len(row["logprobs"]) :])
        pixels.append({name: value for name, value in inputs.items() if "pixel" in name})
    batch = {name: torch.cat([of_row[name] for of_row in pixels]) for name in pixels[0]}
    for name, sequences, side in (("prompt", prompts, "left"), ("completion", completions, "right")):
        batch[f"{name}_ids"] = pad_sequence(sequences, batch_first=True, padding_side=side)
        batch[f"{name}_mask"] = pad_sequence([torch.ones_like(ids) for ids in sequences], True, padding_side=side)
    return batch | {
        "advantages": torch.tensor([row["advantage"] for row in data]),
        "old_per_token_logps": pad_sequence([torch.tensor(row["logprobs"]) for row in data], batch_first=True),
        "num_images": [len(row["images"]) for row in data],
        "num_items_in_batch": batch["completion_mask"].sum(),
    }


def test_grpo_equals_trl(case):
    recipe = rows.for_grpo(case.recipe(case.rows), case.folder)
    with trainer_of(recipe, "objective.clip_high=0.28") as trainer:
        stock, processor = case.stock(trainer)
        settings = trl.GRPOConfig(str(case.folder / "trl"), epsilon_high=0.28, **IN_FP32)
        prompts = Dataset.from_list([{"prompt": "unused"}])
        peer = trl.GRPOTrainer(stock.model, lambda **_: [], settings, train_dataset=prompts, processing_class=processor)
        loss = peer.compute_loss(peer.model, grpo_batch(stock, stock.rows))
        metrics = case.assert_first_step_has(loss, stock, trainer)
    assert 0.1 < metrics["clipped_share"] == pytest.approx(peer._metrics["eval"]["clip_ratio/region_mean"][-1])


def exact_logprobs(stock, row):
    """[supervised, vocabulary], and the supervised tokens."""
    inputs, labels = stock.inputs(row)
    is_supervised = labels[1:] != -100
    return stock.model(**inputs).logits[0, :-1][is_supervised].log_softmax(dim=1), labels[1:][is_supervised]


def assert_gradients(gradients, expected):
    assert max(error(gradients[name].double(), wanted) for name, wanted in expected.items()) <= 1e-5


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_scores_equal_transformers(kind, shelf, tmp_path, monkeypatch):
    monkeypatch.setattr("motley.kernels.loss.CHUNK_LOGITS", {"cpu": 20_000})  # several chunks for each pack
    recipe = tiny.recipe(shelf.llm(kind), None, shelf.text, tmp_path / "run")
    with trainer_of(recipe) as trainer:
        stock = Stock(trainer)
    for line, row in zip(rows.scores(recipe, shelf.text, top_k=3), stock.rows, strict=True):
        logprobs, tokens = exact_logprobs(stock, row)
        top = logprobs.detach().topk(3)
        assert (line["tokens"], line["top_ids"]) == (tokens.tolist(), top.indices.tolist())
        np.testing.assert_allclose(line["logprobs"], logprobs.detach().gather(1, tokens[:, None])[:, 0], atol=1e-5)
        np.testing.assert_allclose(line["top_logprobs"], top.values, atol=1e-5)


@pytest.mark.parametrize("kind", ["llama", "olmo2"])  # Motley's own head, and that of transformers
def test_distillation_equals_float64(kind, shelf, tmp_path, monkeypatch):
    monkeypatch.setattr("motley.kernels.loss.CHUNK_LOGITS", {"cpu": 20_000})
    recipe = rows.for_distill(tiny.recipe(shelf.llm(kind), None, shelf.text, tmp_path / "run"), tmp_path)
    with trainer_of(recipe) as trainer:
        stock = Stock(trainer)
        stock.model.double()
        divergences, cross_entropies = [], []
        for row, line in zip(stock.rows[:ROWS], rows.read_rows(tmp_path / "teacher.jsonl"), strict=False):
            logprobs, tokens = exact_logprobs(stock, row)
            top = torch.tensor(line["top_logprobs"], dtype=torch.float64).softmax(dim=1)
            teacher = torch.zeros_like(logprobs).scatter(1, torch.tensor(line["top_ids"]), top)
            divergences.append(torch.nn.functional.kl_div(logprobs, teacher, reduction="none").sum(dim=1))
            cross_entropies.append(torch.nn.functional.nll_loss(logprobs, tokens, reduction="none"))
        divergence, cross_entropy = torch.cat(divergences).mean(), torch.cat(cross_entropies).mean()
        stock.loss = lambda _rows: 0.7 * divergence + 0.3 * cross_entropy
        loss, expected = stock.gradients((), tmp_path)
        metrics, gradients = first_step(trainer)
    assert metrics["loss"] == pytest.approx(loss, rel=1e-5)
    assert metrics["divergence"] == pytest.approx(divergence.item(), rel=1e-5)
    assert metrics["cross_entropy"] == pytest.approx(cross_entropy.item(), rel=1e-5)
    assert_gradients(gradients, expected)


def test_samples_in_memory_are_scored_and_learnt_with_signed_weights(shelf, tmp_path):
    rng = np.random.default_rng(0)
    ids = [rng.integers(3, tiny.VOCABULARY, length).tolist() for length in (9, 100, 40)]
    weights = [rng.normal(size=len(tokens) - 5) for tokens in ids]
    samples = [
        Sample(tokens, [(5, len(tokens))], [], values={"weights": of_tokens})
        for tokens, of_tokens in zip(ids, weights, strict=True)
    ]
    index = MemoryIndex(samples)
    with trainer_of(tiny.recipe(shelf.llm(), None, shelf.text, tmp_path / "run")) as trainer:
        stock = Stock(trainer)
        stock.model.double()
        logits = [stock.model(torch.tensor([tokens])).logits[0, 4:-1] for tokens in ids]
        targets = torch.tensor([token for tokens in ids for token in tokens[5:]])
        logprobs = -torch.nn.functional.cross_entropy(torch.cat(logits), targets, reduction="none")
        stock.loss = lambda _rows: -(torch.tensor(np.concatenate(weights)) * logprobs).mean()
        loss, expected = stock.gradients((), tmp_path)

        scored = np.concatenate([sample.values["logprobs"] for sample in token_scores(trainer.rank, index)])
        step = trainer.rank.collator(index, training=True, objective=TokenWeights())(np.arange(len(index)))
        assert trainer.rank.executor.run(step).item() == pytest.approx(loss, rel=1e-5)
        assert_gradients({weight.name: weight.gradient() for weight in trainer.rank.parts["llm"].trained}, expected)
    np.testing.assert_allclose(scored, logprobs.detach(), atol=1e-5)
