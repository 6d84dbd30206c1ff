"""The planner on real shapes. `test_traffic.py` checks its traffic, and `benchmarks/prediction.py` its figures."""

import json
import re
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import yaml
from torch.utils.flop_counter import FlopCounterMode

import motley
from motley import MotleyError
from motley import recipe as recipes
from motley.engine.auto_layout import Planning, predictor_for
from motley.engine.logging.reporter import Silent
from motley.engine.prepare import prepare
from motley.hardware.machine import card_preset, read_hardware
from motley.models.assembly import assemble
from motley.models.flops import ModelFlops
from motley.planner.cost.loads import pack_counts
from motley.planner.search.space import Space
from motley.schedule.packs import Pack
from motley.schedule.sizes import Sizes
from tests import tiny
from tests.oracle import trainer_of

EIGHT_B = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}


@pytest.fixture
def large(tmp_path):
    """Configs without weights, on long texts with images."""
    transformers.Qwen3Config(**EIGHT_B).save_pretrained(tmp_path / "llm")
    tiny.tokenizer().save_pretrained(tmp_path / "llm")
    transformers.SiglipVisionConfig(num_hidden_layers=4).save_pretrained(tmp_path / "eye")
    lengths, image = np.random.default_rng(0).integers(200, 3000, 64), tiny.noise(tmp_path / "a.png")
    data = tiny.write_rows(tmp_path / "data.jsonl", [tiny.chat("what", " cat" * n, image=image) for n in lengths])
    image = {"model": str(tmp_path / "eye"), "train": "full"}
    return {"encoders": {"image": image}, "llm": {"model": str(tmp_path / "llm")}, "data": {"train": data}}


def predicted(recipe, ranks, *overrides, hardware="h100"):
    loaded = recipes.load(recipe, overrides)
    planning = Planning.of(loaded, read_hardware(hardware), Silent())
    return planning.candidates(ranks, 1, Silent())[1]


def test_plans_fit_are_ranked_and_paste_back_as_themselves(large, tmp_path):
    plans = motley.plan(large, gpus=8, hardware="h100", top=3, trace=tmp_path / "trace.json", reporter=Silent())
    assert {"shared", "disjoint"} <= {plan.placement for plan in plans}
    assert [plan.step_s for plan in plans] == sorted(plan.step_s for plan in plans)
    for plan in plans:
        assert 8.2e9 * 16 / 8 / 2**30 < plan.peak_gib < 80 and 0 < plan.utilisation < 1
        assert sum(plan.time.values()) == pytest.approx(1)
    for plan in (plans[0], plans[-1]):
        pasted = yaml.safe_load(plan.lines)
        pasted["llm"] |= large["llm"]
        pasted["encoders"]["image"] |= large["encoders"]["image"]
        assert recipes.load(large | pasted) == recipes.load(large, plan.overrides)
        assert predicted(large, 8, *plan.overrides).step_s == plan.step_s

    events = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    rows = [[event for event in events if event["tid"] == tid] for tid in {event["tid"] for event in events}]
    assert len(rows) == 8 and len({row[-1]["ts"] + row[-1]["dur"] for row in rows}) == 1
    assert all(abs(one["ts"] + one["dur"] - other["ts"]) <= 1 for row in rows for one, other in pairwise(row))


def test_the_search_is_as_good_as_trying_a_whole_grid(large):
    del large["encoders"]
    texts = [tiny.chat("what", " cat" * n) for n in np.random.default_rng(0).integers(200, 3000, 32)]
    tiny.write_rows(large["data"]["train"], texts)
    planning = Planning.of(recipes.load(large, ["train.steps=1"]), read_hardware("h100"), Silent())
    space, times = Space(planning.predictor, 4, planning.open_keys), []
    grid = ("blocks", "selective", "none"), (True, False), (True, False), (1, 4), (2048, 4096, 8192, 16384)
    for family, *values in product(space.shapes(), *grid):
        choice = {knob: own[0] for knob, own in space.options(family).items()} | family
        choice |= zip(("llm.recompute", "reshard", "shard_gradients", "shards", "micro_tokens"), values, strict=True)
        if (own := planning.predictor.predict(space.setup(choice))).fits(planning.hardware):
            times.append(own.step_s)
    assert len(times) > 20 and planning.best(4, 1)[0].step_s <= 1.01 * min(times)


def test_when_nothing_fits_what_is_offered_does(large):
    with pytest.raises(MotleyError, match=r"no layout fits on 1 × H100: the smallest needs 1\d\d") as refusal:
        motley.plan(large, gpus=1, hardware="h100", reporter=Silent())
    enough = int(re.search(r"(\d+) of them", str(refusal.value))[1])
    assert motley.plan(large, gpus=enough, hardware="h100", top=1, reporter=Silent())
    assert "llm.train=lora" in str(refusal.value)
    lora = ["llm.train=lora", "encoders.image.train=lora"]
    assert motley.plan(large, lora, gpus=1, hardware="h100", top=1, reporter=Silent())


def test_a_slower_network_counts_only_between_nodes(large, tmp_path):
    (slow := tmp_path / "slow.yaml").write_text("like: h100\nnetwork_gbps: 1\n")
    planning = {name: Planning.of(recipes.load(large), read_hardware(name), Silent()) for name in ("h100", str(slow))}
    without_weights = recipes.load(large, ["llm.init=random", "encoders.image.init=random"])
    for ranks, differ in ((8, False), (16, True)):
        setup = prepare(without_weights, ranks, Silent())[0].setup()
        fast, slowed = (own.predictor.predict(setup).step_s for own in planning.values())
        assert slowed > 2 * fast if differ else slowed == fast


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "no such hardware file; the presets are a100, h100, h200 or cpu"),
        ("like: b200", "like: must be a100"),
        ("like: a100\nmemory_gib: 0", "memory_gib: must be at least"),
        ("like: a100\nmemory: 24", "memory: unknown key; did you mean memory_gib?"),
        ("memory_gib: 24", "gpus_per_node: is required"),
    ],
)
def test_a_mistake_in_a_hardware_file_is_named(text, message, tmp_path):
    if text:
        (tmp_path / "card.yaml").write_text(text)
    with pytest.raises(MotleyError, match=re.escape(f"card.yaml: {message}")):
        read_hardware(str(tmp_path / "card.yaml"))


@pytest.mark.parametrize(
    ("card", "preset"), [("NVIDIA A100-SXM4-80GB", "a100"), ("NVIDIA H200", "h200"), ("NVIDIA RTX A1000", None)]
)
def test_a_card_has_the_preset_of_its_own_model(card, preset, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: card)
    assert card_preset() == preset


def test_calibrating_writes_a_file_that_gives_the_same_plan(recipe, monkeypatch):
    monkeypatch.setattr("motley.hardware.calibration.SECONDS", {"cpu": 0.01})
    first = motley.plan(recipe, gpus=2, calibrate=True, top=1, reporter=Silent())
    file = Path(recipe["output"]) / "hardware.yaml"
    assert motley.plan(recipe, gpus=2, hardware=file, top=1, reporter=Silent()) == first
    assert first != motley.plan(recipe, gpus=2, top=1, reporter=Silent())


def test_the_arithmetic_of_the_peers_workload_is_counted_as_the_peers_count_it(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks" / "peers")
    import workloads

    transformers.Qwen2Config(**workloads.LLM).save_pretrained(tmp_path / "llm")
    transformers.SiglipVisionConfig(**workloads.ENCODER).save_pretrained(tmp_path / "eye")
    models = {"llm": {"model": str(tmp_path / "llm")}, "encoders": {"image": {"model": str(tmp_path / "eye")}}}
    samples = workloads.dense_step(0)
    items = np.zeros(sum(sample.images for sample in samples), dtype=int)
    counts = (np.array([getattr(sample, name) for sample in samples]) for name in ("tokens", "supervised"))
    flops = ModelFlops(assemble(recipes.load(models | {"data": {"train": "none"}})))
    assert flops(Sizes(*counts, items, items, items, items + 256)) == pytest.approx(workloads.model_flops(0), rel=1e-9)


@pytest.mark.parametrize(("kind", "training"), [("qwen3", "full"), ("qwen3", "frozen"), ("gpt2", "full")])
def test_the_counted_matmuls_are_those_that_torch_counts(kind, training, shelf, tmp_path):
    """One sample, so that there is no padding. torch has no count for the CPU's attention."""
    recipe = tiny.recipe(shelf.llm(kind), shelf.encoder(), shelf.data, tmp_path, batch_size=1)
    with trainer_of(recipe, f"llm.train={training}") as trainer, trainer.feed() as feed:
        in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
        with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
            trainer.rank.executor.run(step := next(feed))
        flops = ModelFlops(trainer.job.assembly)
    flops.llm_rates = flops.llm_rates._replace(pairs=0)
    flops.tower_rates = {name: rates._replace(pairs=0) for name, rates in flops.tower_rates.items()}
    spared = (step.tokens - step.supervised - 2) * 3 * 64 * 70 * (kind == "qwen3")  # by the last layer's MLP
    spared *= 6 if training == "full" else 4
    assert flops(trainer.job.train.sizes(step.samples)) == counter.get_total_flops() + spared


@pytest.mark.parametrize(("kind", "training"), [("qwen3_moe", "full"), ("qwen3", "lora"), ("gpt2", "full")])
def test_muon_saves_as_much_state_in_the_plan_as_in_the_optimizer(kind, training, shelf, tmp_path):
    recipe = tiny.recipe(shelf.llm(kind), shelf.encoder(), shelf.data, tmp_path)
    held, planned = {}, {}
    for optimizer in ("adamw", "muon"):
        with trainer_of(recipe, f"llm.train={training}", f"train.optimizer={optimizer}") as trainer:
            states = map(trainer.optimizer.state, trainer.optimizer.weights())
            held[optimizer] = sum(tensor.nbytes for state in states for tensor in state.sharded.values())
            job = trainer.job
        model = predictor_for(job.assembly, job.train, read_hardware("cpu")).model
        planned[optimizer] = model.projector("image", 1).state
        for module, grid in job.topology.grids().items():
            planned[optimizer] += model.stage(
                module, model.layer_settings(module, grid, "none", False), None
            ).total.state
    assert planned["adamw"] - planned["muon"] == held["adamw"] - held["muon"] > 0


@pytest.mark.parametrize("padded", [False, True])
def test_a_pair_costs_what_its_two_sides_would_as_samples(padded):
    def counts(tokens, supervised, rejected_start=None):
        no_items = [np.zeros(0, dtype=int)] * 4
        sizes = Sizes(np.array(tokens), np.array(supervised), *no_items, rejected_start=rejected_start)
        one_pack = Pack(tuple(range(len(tokens))), filler=0, tokens=sum(tokens))
        return pack_counts(sizes, ((one_pack,),), window=40, padded=padded).tolist()

    assert counts([80, 30], [25, 9], rejected_start=np.array([50, 10])) == counts([50, 30, 10, 20], [20, 5, 2, 7])


def test_stages_are_split_by_cost_with_the_head_counted(shelf, tmp_path):
    recipe = tiny.recipe(shelf.llm(), None, shelf.text, tmp_path)
    for vocabulary, layers in ((tiny.VOCABULARY, [4, 4]), (20_000, [7, 1])):
        changes = [
            f"llm.config={{num_hidden_layers: 8, vocab_size: {vocabulary}}}",
            "llm.init=random",
            "llm.layout.pp=2",
        ]
        assert list(map(len, prepare(recipes.load(recipe, changes), 2, Silent())[0].stages)) == layers
