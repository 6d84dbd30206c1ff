import math
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import motley
from motley import MotleyError
from motley.engine.checkpoint.format import Checkpoint
from motley.engine.logging.metrics import read_metrics
from motley.engine.logging.reporter import Reporter
from motley.engine.runtime.launch import launch
from motley.engine.runtime.launch_info import LaunchInfo
from motley.objectives import CrossEntropy, Dpo, Grpo, TokenWeights
from motley.rl import Engine, Rollout
from tests import tiny
from tests.oracle import error
from tests.rl import drive as program
from tests.rl.drive import drive, prompts_in, rollouts_of
from tests.rl.engines import PROMPTS, ROLLOUT, assert_alike, opened, recipe_of, torchrun


def stock_logprobs(model, rollout):
    logits = model(torch.tensor([rollout.prompt + rollout.answer])).logits[0, len(rollout.prompt) - 1 : -1]
    logprobs = logits.log_softmax(1)[range(len(logits)), rollout.answer]
    return logprobs if rollout.mask is None else logprobs[torch.tensor(rollout.mask)]


def test_the_four_calls_equal_transformers_with_torchs_adamw(shelf, tmp_path):
    stock = transformers.AutoModelForCausalLM.from_pretrained(shelf.llm())
    adamw = torch.optim.AdamW(stock.parameters(), 1e-2, eps=1e-2, weight_decay=0)
    rollouts = [*rollouts_of(PROMPTS, 0), Rollout([9], [4, 5, 6, 7, 8], mask=[True, False, False, True, True])]
    with opened(recipe_of(shelf.llm(), tmp_path)) as engine:
        for _ in range(2):
            expected = [stock_logprobs(stock, rollout) for rollout in rollouts]
            for mine, theirs in zip(engine.logprobs(rollouts), expected, strict=True):
                np.testing.assert_allclose(mine, theirs.detach(), rtol=1e-5)
            weights = [torch.randn(len(values)) for values in expected]
            loss = -torch.cat(weights) @ torch.cat(expected) / 7
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(stock.parameters(), 1.0)
            adamw.step(), adamw.zero_grad()

            weighted = [replace(each, values={"weights": w}) for each, w in zip(rollouts, weights, strict=True)]
            for part in (weighted[:3], weighted[3:]):
                engine.forward_backward(part, TokenWeights(), denominator=7)
            metrics = engine.step()
            assert (metrics["loss"], metrics["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
        tensors = dict(engine.weights())
        assert {tensor.dtype for _, tensor in engine.weights(torch.bfloat16)} == {torch.bfloat16}
    assert tensors.keys() == stock.state_dict().keys()
    assert max(error(tensors[name], wanted) for name, wanted in stock.state_dict().items()) <= 1e-5


def test_pairs_take_their_reference_from_the_caller(shelf, tmp_path):
    with opened(recipe_of(shelf.llm(), tmp_path)) as engine:
        sides = [ROLLOUT, Rollout([5, 6], [9, 10, 11])]
        pair = [
            replace(side, values={"reference": ref}) for side, ref in zip(sides, engine.logprobs(sides), strict=True)
        ]
        assert engine.forward_backward([pair], Dpo(0.1))["loss"] == pytest.approx(math.log(2), rel=1e-5)
        engine.step()
        assert engine.forward_backward([pair], Dpo(0.1))["loss"] < 0.6


def test_a_vlm_under_lora_gives_the_tensors_of_its_export_and_resumes_exactly(shelf, tmp_path):
    prompts = prompts_in(shelf.data)[:7]
    with opened(recipe_of(shelf.vlm("idefics3"), tmp_path / "whole"), "llm.train=lora") as engine:
        start = dict(engine.weights())
        expected = drive(engine, prompts, 2)
        trained = dict(engine.weights(trained_only=True))
    assert trained.keys() == {name for name, tensor in start.items() if not tensor.equal(expected["weights"][name])}
    assert 0 < len(trained) < len(start)

    recipe = recipe_of(shelf.vlm("idefics3"), tmp_path / "run")
    with pytest.raises(KeyboardInterrupt), opened(recipe, "llm.train=lora") as engine:
        drive(engine, prompts, 1)
        raise KeyboardInterrupt
    with pytest.raises(MotleyError, match=r"train.optimizer: adamw → muon"):
        opened(recipe, "llm.train=lora", "train.optimizer=muon")
    with opened(recipe, "llm.train=lora") as engine:
        assert engine.steps == 1
        assert_alike(drive(engine, prompts, 2), expected, within=0)
    assert [line["step"] for line in read_metrics(tmp_path / "run")] == [1, 2]
    assert motley.report(tmp_path / "run").exists()
    assert isinstance(motley.generate(tmp_path / "run", "why", max_new_tokens=2), str)
    exported = load_file(motley.export(tmp_path / "run", tmp_path / "export").folder / "model.safetensors")
    torch.testing.assert_close(expected["weights"], exported, rtol=0, atol=0)


def as_one_of_torchruns_ranks(recipe, overrides, prompts, launch_info):
    with patch.object(LaunchInfo, "from_torchrun", lambda: launch_info), opened(recipe, *overrides) as engine:
        with pytest.raises(MotleyError, match="rank 1 was handed others than rank 0"):
            engine.logprobs([Rollout([5], [6 + engine.rank])])
        return engine.gather(drive(engine, prompts, 2))


def test_a_layout_equals_one_process_and_resumes_in_one(shelf, tmp_path):
    """Tied embeddings, experts, and a trained encoder on a rank of its own."""
    llm = shelf.llm("qwen3_moe", num_hidden_layers=2, tie_word_embeddings=True)
    recipe = recipe_of(llm, tmp_path / "run") | {"encoders": {"image": {"model": shelf.encoder(), "train": "full"}}}
    prompts = prompts_in(shelf.data)[:8]
    with opened(recipe, f"output={tmp_path / 'alone'}") as engine:
        after_two, after_three = drive(engine, prompts, 2), drive(engine, prompts, 3)
    layout = ["encoders.image.layout.ranks=[0]", "llm.layout={ranks: 1-4, tp: 2, ep: 2, pp: 2}"]
    for result in launch(partial(as_one_of_torchruns_ranks, recipe, layout, prompts), 5):
        assert_alike(result, after_two)
    with opened(recipe) as engine:
        assert_alike(drive(engine, prompts, 3), after_three)


def test_under_torchrun_it_resumes_what_one_process_began(shelf, tmp_path):
    recipe = recipe_of(shelf.llm(num_hidden_layers=2), tmp_path / "run")
    tiny.write_recipe(tmp_path, recipe)
    prompts = prompts_in(shelf.text)
    with opened(recipe, f"output={tmp_path / 'alone'}") as engine:
        expected = drive(engine, prompts, 2)
    with opened(recipe) as engine:
        drive(engine, prompts, 1)
    done = torchrun(program.__file__, tmp_path / "recipe.yaml", shelf.text, tmp_path / "result", "2")
    assert done.returncode == 0, done.stderr
    for rank in range(2):
        assert_alike(torch.load(tmp_path / f"result-{rank}"), expected)
    assert Checkpoint.latest(tmp_path / "run").progress.step == 2


@pytest.fixture(scope="module")
def engine(shelf, tmp_path_factory):
    with opened(recipe_of(shelf.llm(), tmp_path_factory.mktemp("engine"))) as engine:
        yield engine


@pytest.mark.parametrize(
    ("sample", "objective", "message"),
    [
        (Rollout([5], [tiny.VOCABULARY]), None, "number 0: .*its answer has token 331, but the model has 331"),
        (Rollout([-1], [5]), None, "its prompt has token -1"),
        (Rollout([], [5]), None, "its prompt is empty"),
        (Rollout([5], []), None, "its answer is empty"),
        (Rollout("why", [5]), None, "its prompt must be a flat list of integers"),
        (Rollout([5], torch.tensor([[5]])), None, "its answer must be a flat list of integers"),
        (Rollout({"colour": "red"}, [5]), None, "number 0: .*colour"),
        (Rollout([5], [6, 7], mask=[True]), None, "it has 1 entries, but the answer has 2 tokens"),
        (Rollout([5], [6], mask=[False]), None, "it keeps no token"),
        (Rollout([5], [6], {"advantage": 1}), Grpo(), "the objective needs `logprobs`"),
        (Rollout([5], [6], {"weights": [1, 2]}), TokenWeights(), "`weights` has 2, but the sample has 1"),
        (Rollout([5], [6], {"weights": math.nan}), TokenWeights(), "`weights` is not finite"),
        (Rollout([5], [6], {"weights": "much"}), TokenWeights(), "its values must be numbers"),
        (ROLLOUT, Dpo(0.1), r"takes two rollouts, as \(chosen, rejected\)"),
        ({"prompt": [5]}, None, "expected a Rollout, got a dict"),
        (ROLLOUT, "grpo", "objective: must be an instance"),
    ],
)
def test_a_bad_sample_is_refused_by_name_and_adds_no_gradient(engine, sample, objective, message):
    with pytest.raises(MotleyError, match=message):
        engine.forward_backward([sample], objective)
    with pytest.raises(MotleyError, match="call forward_backward first"):
        engine.step()


class Failing(CrossEntropy):
    calls = 0

    def loss(self, head):
        self.calls += 1
        if self.calls == 2:
            raise ZeroDivisionError
        return super().loss(head)


def test_the_weights_of_two_steps_are_never_mixed(engine):
    tensors = engine.weights()
    next(tensors)
    engine.forward_backward([ROLLOUT])
    engine.step()
    with pytest.raises(MotleyError, match="a step has changed them"):
        next(tensors)


def test_a_call_that_fails_halfway_leaves_the_earlier_gradients(shelf, tmp_path):
    rollouts = rollouts_of(prompts_in(shelf.data), 0)
    encoders = {"encoders": {"image": {"model": shelf.encoder(), "train": "full"}}}
    norms = []
    for fails in (False, True):
        with opened(recipe_of(shelf.llm(), tmp_path / str(fails)) | encoders) as engine:
            engine.forward_backward(rollouts[:4])
            if fails:
                with pytest.raises(ZeroDivisionError):
                    engine.forward_backward(rollouts, Failing())
            engine.forward_backward(rollouts[4:])
            norms.append(engine.step()["grad_norm"])
    assert norms[0] == norms[1]


def test_the_recipe_sets_the_schedule_and_the_saves_and_idle_keys_are_named(shelf, tmp_path, capsys):
    recipe = recipe_of(shelf.llm(), tmp_path, steps=4, warmup=2, decay="linear", decay_to=0, batch_size=3, save_every=2)
    with Engine(recipe, [f"data.train={shelf.text}"], reporter=Reporter()) as engine:
        rates = []
        for _ in range(3):
            engine.forward_backward([ROLLOUT])
            rates.append(engine.step()["lr"])
    assert rates == pytest.approx([0.005, 0.01, 0.01])
    assert sorted(folder.name[-1] for folder in (tmp_path / "checkpoints").iterdir()) == ["2", "3"]
    printed = "".join(capsys.readouterr())
    assert "data.train has no effect" in printed
    assert "train.batch_size has no effect" in printed
    with pytest.raises(MotleyError, match="logprobs: the engine is closed"):
        engine.logprobs([ROLLOUT])
    with pytest.raises(MotleyError, match=r"layout: auto plans from data\.train"):
        opened(recipe, "layout=auto")


@pytest.mark.slow
def test_the_example_raises_its_reward(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "grpo.py"
    done = subprocess.run([sys.executable, example], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    words = done.stdout.rpartition("held-out reward: ")[2].split()
    assert float(words[2]) > float(words[0]) + 0.2
