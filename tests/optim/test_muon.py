import math
import re
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

import motley
from motley import MotleyError
from motley.engine.checkpoint.format import Checkpoint, folder_of
from motley.engine.checkpoint.retention import checkpoint_bytes
from motley.engine.logging.reporter import Reporter, Silent
from motley.engine.step.optimizer import ALONE
from motley.models.assembly import assemble
from motley.models.blueprint import whole
from motley.models.matrices import hidden_matrices
from motley.optim import dealing
from motley.optim.dealing import Block, Stack, deal
from motley.optim.muon import Muon
from motley.recipe import Train, load
from motley.recipe.rules import idle_settings
from tests import tiny
from tests.models.llm.fallback_models import MIXTRAL
from tests.optim.muon_oracle import ExactMuon, beside_torchs_muon, weight_of
from tests.oracle import BF16, error, trainer_of
from tests.parallel.layouts import LORA, assert_equals_one_process, case, recipe_of
from tests.runs import train

MUON = "train.optimizer=muon"
SETTINGS = Train(optimizer="muon", weight_decay=0.1, momentum=0.9)
ONE, ZERO = torch.tensor(1.0), torch.tensor(0.0)


@pytest.mark.parametrize("batch_elements", [2**27, 1000])
def test_updates_equal_float64_matrix_by_matrix(batch_elements, monkeypatch):
    monkeypatch.setattr(dealing, "BATCH_ELEMENTS", batch_elements)
    torch.manual_seed(0)
    stacks = [((24, 20), 1), ((20, 24), 1), ((12, 40), 1), ((5 * 40, 12), 5), ((40, 12), 1), ((3, 12, 40), 3)]
    weights = [weight_of(str(number), torch.randn(shape)) for number, (shape, _) in enumerate(stacks)]
    counts = {weight.name: count for weight, (_, count) in zip(weights, stacks, strict=True)}
    starts = [weight.value().clone() for weight in weights]
    exact = [ExactMuon(weight.value(), counts[weight.name], SETTINGS) for weight in weights]
    rule = Muon(weights, SETTINGS, counts, torch.float32, ALONE)
    for divisor in (1.0, 4.0, 2.0):
        for weight, oracle in zip(weights, exact, strict=True):
            weight.parameter.grad = torch.randn(weight.shape)
            oracle.step(weight.gradient() / divisor, 0.5)
        rule.update(0.5, torch.tensor(divisor), ZERO)
    for start, weight, oracle in zip(starts, weights, exact, strict=True):
        assert error(weight.value() - start, oracle.value - start) <= 1e-5


def test_in_bf16_it_equals_torchs_muon_within_rounding():
    """Each of the five iterations rounds three products, and the first ones' errors are magnified."""
    for weight, mine, theirs, exact in beside_torchs_muon(SETTINGS, "cpu"):
        assert error(mine, theirs) <= 5 * BF16
        assert error(mine, exact) <= 5 * BF16
        assert torch.equal(weight.parameter, weight.value().bfloat16())


def test_a_skipped_step_changes_nothing_whatever_its_gradient():
    weight = weight_of("w", torch.randn(8, 20))
    rule = Muon([weight], SETTINGS, {"w": 1}, torch.float32, ALONE)
    weight.gradient().normal_()
    rule.update(0.1, ONE, ZERO)
    state = [weight.value(), *rule.state(weight).sharded.values()]
    before = [tensor.clone() for tensor in state]
    for value, divisor in ((1.0, 1.0), (math.inf, math.inf), (math.nan, math.nan)):
        weight.gradient()[0, 0] = value
        rule.update(0.1, torch.tensor(divisor), ONE)
        assert all(map(torch.equal, state, before))


def test_a_run_gives_its_matrices_to_muon_and_the_rest_to_adamw(shelf, tmp_path):
    """Against float64 and torch's AdamW, from the run's own raw gradients, with clipping and a rate for each part."""
    recipe = tiny.recipe(shelf.llm("qwen3_moe", num_hidden_layers=2), shelf.encoder(), shelf.data, tmp_path)
    overrides = ["train.weight_decay=0.1", "train.decay=constant", "train.warmup=0", "train.lr=0.01", "llm.lr=0.02"]
    is_matrix = re.compile(r"(attention\.(q|k|v|o|out)|layers.*(_proj|fc\d)|linear_\d)\.weight|experts\.")
    with trainer_of(recipe, MUON, *overrides, "train.batch_size=14", "train.steps=2") as trainer:
        weights = list(trainer.optimizer.weights())
        starts = {weight: weight.value().clone() for weight in weights}
        rates = {weight: 0.02 if weight.name.startswith("llm") else 0.01 for weight in weights}
        exact = {
            weight: ExactMuon(starts[weight], 8 if "experts" in weight.name else 1, trainer.settings)
            for weight in weights
            if is_matrix.search(weight.name)
        }
        others = {weight: starts[weight].clone().requires_grad_() for weight in weights if weight not in exact}
        adamw = torch.optim.AdamW(
            {"params": [copy], "lr": rates[weight], "weight_decay": 0.1 * (copy.ndim > 1)}
            for weight, copy in others.items()
        )

        def follow():
            norm = math.hypot(*(weight.gradient().double().norm() for weight in weights))
            assert norm > 1
            for weight, oracle in exact.items():
                oracle.step(weight.gradient() / norm, rates[weight])
            for weight, copy in others.items():
                copy.grad = weight.gradient() / norm
            adamw.step()

        with trainer.feed() as feed:
            for inputs in feed:
                trainer.step(inputs, feed, follow)
    assert {"llm.embed", "llm.head", "llm.layers.0.moe.router.weight"} < {weight.name for weight in others}
    assert len(exact) == 2 * 7 + 2 * 6 + 2
    for weight, oracle in exact.items():
        # An expert that saw few tokens has a gradient of low rank. The iteration magnifies fp32's rounding in all other
        # directions by 3.4445 ** 5, which is 485.
        assert error(weight.value() - starts[weight], oracle.value - starts[weight]) <= 485 * 2**-22, weight.name
    for weight, copy in others.items():
        assert error(weight.value() - starts[weight], copy.detach() - starts[weight]) <= 1e-4, weight.name


def test_transformers_own_experts_are_told_apart_and_its_routers_and_head_left_out(shelf, tmp_path):
    recipe = tiny.recipe(shelf.llm("mixtral", **MIXTRAL), None, shelf.text, tmp_path)
    matrices = hidden_matrices(assemble(load(recipe)).parts()["llm"])
    experts = MIXTRAL["num_local_experts"]
    assert {name.split(".", 4)[4]: count for name, count in matrices.items()} == {
        **{f"self_attn.{name}_proj.weight": 1 for name in "qkvo"},
        **{f"mlp.experts.{name}_proj": experts for name in ("gate_up", "down")},
    }


def test_matrices_are_dealt_evenly_and_whole_experts_stay_where_they_are():
    def by_rows(rows):
        return [Block(range(rank * rows, (rank + 1) * rows), range(6)) for rank in range(4)]

    dense = [Stack(f"dense {number}", 1, (8, 6), by_rows(2)) for number in range(12)]
    (batches,) = deal(dense)
    assert Counter(rank for rank, runs in batches.items() for _ in runs) == dict.fromkeys(range(4), 3)
    (batches,) = deal([Stack("experts", 8, (8, 6), by_rows(16))])
    assert {rank: list(run.blocks()) for rank, (run,) in batches.items()} == {rank: [rank] for rank in range(4)}


LAYOUTS = [
    pytest.param(case(5, "ranks: [0]", "ranks: 1-4, tp: 2, ep: 2", model="qwen3 moe"), id="dp, tp, ep, own ranks"),
    pytest.param(case(4, "tp: 2, replicate: 2", "cp: 2, pp: 2, interleave: 2", model="tied"), id="cp, pp, replicas"),
    *(
        pytest.param(layout, id=name, marks=pytest.mark.slow)
        for name, layout in {
            "experts cut in the middle": case(3, model="hybrid"),
            "hsdp and ep": case(4, "", "replicate: 2, ep: 2", model="qwen3.5 moe"),
            "lora, with ranks that hold no rows": case(6, "tp: 2", "tp: 2", *LORA, "llm.lora.rank=2"),
            "through transformers": case(3, "ranks: 0-1", model="gpt2"),
        }.items()
    ),
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_equals_one_process(layout, shelf, tmp_path):
    assert_equals_one_process(recipe_of(layout, shelf, tmp_path), [*layout["overrides"], MUON], layout["ranks"])


@pytest.mark.slow
def test_transformers_own_experts_equal_one_process_in_bf16(shelf, tmp_path):
    recipe = tiny.recipe(shelf.llm("mixtral", **MIXTRAL), None, shelf.text, tmp_path)
    comparison = motley.verify(recipe, [MUON], nproc=3, precision="bf16", reporter=Silent())
    assert comparison.updates["llm"].size <= 1e-5


def tensors_of(checkpoint):
    readers = checkpoint.weights, checkpoint.optimizer_state
    return {name: pieces.read(name, whole(shape)) for pieces in readers for name, shape in pieces.shapes().items()}


def test_its_state_resumes_on_another_layout(shelf, tmp_path):
    """One process makes two steps. Four ranks make the second again, from the first's checkpoint."""
    recipe = tiny.recipe(shelf.llm("qwen3_moe", num_hidden_layers=2), None, shelf.text, tmp_path / "run", steps=2)
    run = train(recipe, MUON, "train.save_every=1").output
    first, expected = (tensors_of(Checkpoint(folder_of(run, step))) for step in (1, 2))
    stored = [tensor for file in folder_of(run, 2).glob("*.safetensors") for tensor in load_file(file).items()]
    sized = sum(tensor.nbytes for name, tensor in stored if not name.startswith("adam_updates"))
    assert checkpoint_bytes(assemble(load(recipe, [MUON]))) == sized

    folder_of(run, 2).rename(tmp_path / "aside")
    train(recipe, MUON, "llm.layout={tp: 2, ep: 2}", nproc=4)
    resumed = tensors_of(Checkpoint(folder_of(run, 2)))
    assert resumed.keys() == expected.keys()
    momenta = [name for name in expected if name.startswith("muon_momentum.")]
    assert len(momenta) == 2 * 7
    for name in momenta:
        assert error(resumed[name], expected[name]) <= 1e-5, name
        assert error(expected[name] - 0.95 * first[name], expected[name]) > 0.1, "the first step has no part in it"


def test_another_optimizer_is_refused_on_resuming_unless_changes_are_allowed(shelf, tmp_path, capsys):
    recipe = tiny.recipe(shelf.llm(), None, shelf.text, tmp_path, steps=1)
    train(recipe)
    with pytest.raises(MotleyError, match=r"(?s)train.optimizer: adamw → muon.*--allow-changes"):
        train(recipe, MUON, "train.steps=2")
    motley.train(recipe, [MUON, "train.steps=2"], allow_changes=True, reporter=Reporter())
    assert "train.optimizer: adamw → muon" in "".join(capsys.readouterr())
    train(recipe, "train.steps=3", allow_changes=True)
    state = tensors_of(Checkpoint.latest(tmp_path))
    assert not any(name.startswith("muon") for name in state)
    assert (state["adam_updates.llm.embed"], state["adam_updates.llm.layers.0.mlp.up.weight"]) == (3, 1)


def test_a_momentum_without_muon_is_named(recipe):
    assert "train.momentum has no effect" in next(idle_settings(load(recipe, ["train.momentum=0.5"])))
    assert not list(idle_settings(load(recipe, ["train.momentum=0.5", MUON])))
