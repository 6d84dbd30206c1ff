"""Interrupted equals uninterrupted, and what would not is refused."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import motley
from motley import MotleyError
from motley.engine.checkpoint.format import FIRST_FORMAT, FORMAT, Checkpoint, optimizer_pieces, weight_pieces
from motley.engine.checkpoint.retention import checkpoint_bytes
from motley.engine.logging.reporter import Silent
from motley.engine.step import optimizer
from motley.engine.trainer import Trainer
from motley.models.assembly import assemble
from motley.optim.rule import RuleState, UpdateRule
from motley.recipe import load
from tests import tiny
from tests.drill import drill, results
from tests.faults import StopAfter
from tests.oracle import error
from tests.runs import assert_same_weights, train, weights_of

STORED = Path(__file__).parents[2] / "stored"


def stopped(step, recipe, *overrides, nproc=1):
    with pytest.raises(motley.Stopped):
        motley.train(recipe, overrides, nproc=nproc, reporter=StopAfter(step))
    assert Checkpoint.latest(Path(recipe["output"])).progress.step == step


@pytest.mark.parametrize(
    ("kind", "more"),
    [("qwen2", []), ("nemotron_h", ["llm.balance_loss=0.05"]), ("llama", ["llm.train=lora"])],
    ids=["dense", "hybrid", "lora"],
)
def test_a_run_goes_on_through_four_layouts(kind, more, recipe, shelf, tmp_path):
    """Nine steps of 5 cross the ends of three epochs. `eps` is raised, since Adam magnifies the rounding of 0."""
    llm = shelf.llm(kind, **{"tie_word_embeddings": True} if kind == "qwen2" else {})
    shared = [f"llm.model={llm}", "encoders.image.train=frozen", "encoders.image.prefetch=2", "data.shuffle=true"]
    shared += ["train.steps=9", "train.batch_size=5", "train.eps=1e-5", "train.warmup=3", *more]
    ep = ", ep: 2" * (kind == "nemotron_h")
    disjoint = ["encoders.image.layout={ranks: 0-3, tp: 2}", f"llm.layout={{ranks: 4-7, tp: 2, pp: 2{ep}}}"]
    stopped(2, recipe, *shared, *disjoint, nproc=8)
    stopped(4, recipe, *shared, nproc=3)
    stopped(7, recipe, *shared)
    resumed = train(recipe, *shared, f"llm.layout={{cp: 2, replicate: 2{ep}}}", nproc=4)
    whole = train(recipe, *shared, f"output={tmp_path / 'whole'}")
    assert results(resumed) == [pytest.approx(line, rel=1e-5) for line in results(whole)]
    assert_same_weights(resumed, whole)


@pytest.mark.parametrize("more", [[], ["llm.train=lora", "train.precision=bf16"]], ids=["dense", "lora in bf16"])
def test_a_resumed_run_equals_an_uninterrupted_one_bit_for_bit(more, recipe, tmp_path):
    shared = ["train.steps=5", *more]  # the second step has no image, so the encoder's clock lags
    whole = train(recipe, *shared, f"output={tmp_path / 'whole'}")
    stopped(2, recipe, *shared)
    with (tmp_path / "run" / "metrics.jsonl").open("ab") as log:
        log.write(b'{"step": 3, "loss": 1.0}\n\0\0\xff}\n{"step": 4, "lo')
    resumed = train(recipe, *shared)
    assert results(resumed) == results(whole)
    assert_same_weights(resumed, whole, within=0)


@pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="needs Linux")
def test_a_short_fault_drill(tmp_path):
    assert drill(tmp_path, kills=5, seed=0, victims={"one rank": 2, "all ranks": 1})["kills"] == 5


def test_a_changed_recipe_resumes_only_when_allowed(recipe):
    train(recipe, "train.steps=1")
    with pytest.raises(MotleyError, match=r"train\.lr: 0\.001 → 0\.5"):
        train(recipe, "train.steps=2", "train.lr=0.5")
    assert len(train(recipe, "train.steps=2", "train.lr=0.5", allow_changes=True).metrics) == 2


def rewrite(file, change):
    tiny.write_rows(file, change([json.loads(line) for line in file.read_text().splitlines()]))


EDITS = {
    "14 → 15 samples, with 1 new or edited and 0 gone .* line 15": lambda rows: [*rows, tiny.chat("a", "b")],
    "14 → 13 samples, with 0 new or edited and 1 gone .* after .* line 13": lambda rows: rows[:-1],
    "14 → 14 samples, with 1 new or edited and 1 gone .* line 4": lambda rows: [
        *rows[:3],
        tiny.chat("a", "b"),
        *rows[4:],
    ],
    "with 0 new or edited and 0 gone .* line 1": lambda rows: rows[::-1],
}


@pytest.mark.parametrize("message", [*EDITS, "the media of 1 sample changed, first at .* line 3"])
def test_edited_data_resumes_only_when_allowed(message, recipe, tmp_path):
    recipe["data"]["train"] = tiny.ragged(tmp_path / "data", tiny.IMAGE_COUNTS)
    train(recipe, "train.steps=1")
    if message in EDITS:
        rewrite(tmp_path / "data" / "data.jsonl", EDITS[message])
    else:
        tiny.noise(tmp_path / "data" / "2-0.png", seed=5)
    with pytest.raises(MotleyError, match=f"data.train: .*{message}"):
        train(recipe, "train.steps=2")
    train(recipe, "train.steps=2", allow_changes=True)
    assert len(train(recipe, "train.steps=3").metrics) == 3


def test_data_may_move_and_be_saved_another_way(recipe, shelf, tmp_path):
    train(recipe, "train.steps=1")
    moved = shutil.copytree(Path(shelf.data).parent, tmp_path / "moved") / "data.json"
    moved.write_text(json.dumps([json.loads(line) for line in Path(shelf.data).read_text().splitlines()], indent=1))
    assert len(train(recipe, "train.steps=2", f"data.train={moved}").metrics) == 2


def test_an_edited_chat_template_is_an_edit_of_the_data(recipe, tmp_path):
    (template := tmp_path / "chat.jinja").write_text(tiny.CHATML)
    train(recipe, "train.steps=1", f"data.chat_template={template}")
    template.write_text(f"why {tiny.CHATML}")
    with pytest.raises(MotleyError, match="14 new or edited"):
        train(recipe, "train.steps=2", f"data.chat_template={template}")


def test_other_frozen_weights_are_noticed_by_their_hash(recipe, shelf, tmp_path):
    folder = shutil.copytree(shelf.encoder(), tmp_path / "encoder")
    recipe["encoders"]["image"] = {"model": str(folder)}
    run = train(recipe, "train.steps=1")
    assert list(Checkpoint.latest(run.output).frozen) == ["image.encoder"]
    file = folder / "model.safetensors"
    save_file({name: weight * 2 for name, weight in load_file(file).items()}, file)
    with pytest.raises(MotleyError, match=r"image\.encoder: the frozen weights in .*SHA-256 \w{12} → \w{12}"):
        train(recipe, "train.steps=2")
    with pytest.raises(MotleyError, match="not the frozen ones"):
        motley.generate(run, "why")
    motley.generate(run, "why", max_new_tokens=1, overrides=[f"encoders.image.model={shelf.encoder()}"])


def test_weights_that_trained_and_were_then_frozen_are_kept(recipe):
    before = weights_of(train(recipe, "train.steps=1"))["llm"]
    after = weights_of(train(recipe, "train.steps=3", "llm.train=frozen", allow_changes=True))["llm"]
    assert torch.equal(after, before)


def test_weights_that_were_frozen_keep_their_own_count_of_updates(recipe, tmp_path):
    steady = ["train.decay=constant", "train.warmup=0"]
    for name, stops in (("once", [4]), ("twice", [3, 4])):
        train(recipe, *steady, "train.steps=1", "encoders.image.train=frozen", f"output={tmp_path / name}")
        for stop in stops:
            train(recipe, *steady, f"train.steps={stop}", f"output={tmp_path / name}", allow_changes=True)
    assert_same_weights(tmp_path / "twice", tmp_path / "once", within=0)


@pytest.mark.parametrize(
    ("change", "message"), [("llm.train=full", "no place for.*start_from"), ("llm.lora.rank=8", r"shape \[.*16")]
)
def test_no_change_may_drop_or_cut_a_stored_weight(change, message, recipe):
    train(recipe, "train.steps=1", "llm.train=lora")
    with pytest.raises(MotleyError, match=message):
        train(recipe, "train.steps=2", "llm.train=lora", change, allow_changes=True)


@pytest.mark.parametrize("number", range(FIRST_FORMAT, FORMAT + 1))
def test_a_stored_run_of_each_format_scores_exports_and_resumes(number, tmp_path):
    run = shutil.copytree(STORED, tmp_path / "stored") / f"format-{number}"
    stored = results(run)
    assert motley.evaluate(run, reporter=Silent()).loss == pytest.approx(stored[-1]["eval_loss"], rel=1e-5)
    motley.export(run, tmp_path / "export")
    overrides = ["llm.layout={}", "train.steps=5"]
    losses = [line["loss"] for line in motley.train(run / "recipe.yaml", overrides, reporter=Silent()).metrics]
    assert error(torch.tensor(losses), torch.tensor(json.loads((run / "losses.json").read_text()))) <= 1e-6


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("number", range(FIRST_FORMAT, FORMAT + 1))
def test_a_stored_run_resumes_with_every_bit_of_its_weights_and_optimizer_state(number, tmp_path, monkeypatch):
    """The oracle is torch's own reader. The steps after it cannot be compared so strictly: CPUs round differently."""
    run = shutil.copytree(STORED, tmp_path / "stored") / f"format-{number}"
    checkpoint = Checkpoint.latest(run)
    shapes = checkpoint.weights.shapes() | checkpoint.optimizer_state.shapes()
    stored = {name: torch.empty(shape) for name, shape in shapes.items()}
    dcp.load(stored, storage_reader=dcp.HuggingFaceStorageReader(str(checkpoint.folder)), no_dist=True)
    resumed = {}

    def note_state(trainer, *_):
        pieces = [*weight_pieces(trainer.rank.parts.values()), *optimizer_pieces(trainer.optimizer)]
        resumed.update({name: tensor for name, _, tensor in pieces})
        assert (trainer.progress.step, trainer.progress.samples, trainer.progress.updates) == (2, 6, 2)

    monkeypatch.setattr(Trainer, "train", note_state)
    train(run / "recipe.yaml", "llm.layout={}", "train.steps=5")
    torch.testing.assert_close(resumed, stored, rtol=0, atol=0)


class SignMomentum(UpdateRule):
    """A rule whose state is nothing like AdamW's: a byte for each value, and a count too large for fp32."""

    def __init__(self, weights, settings):
        self.states = {weight: self.fresh_state(weight.value()) for weight in weights}

    @staticmethod
    def fresh_state(value):
        return RuleState({"votes": torch.zeros_like(value, dtype=torch.int8)}, {"clock": torch.tensor(2**40)})

    def state(self, weight):
        return self.states[weight]

    def update(self, lr, clip_divisor, skip):
        for weight in self.states:
            votes = self.states[weight].sharded["votes"].add_(weight.gradient_as_held().sign().to(torch.int8))
            clock = self.states[weight].scalars["clock"].add_(1)
            weight.value().sub_(votes, alpha=lr / (int(clock) - 2**40))


def test_another_update_rules_state_is_stored_sized_and_restored(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(optimizer, "AdamW", SignMomentum)
    whole = train(recipe, f"output={tmp_path / 'whole'}")
    stopped(2, recipe)
    resumed = train(recipe)
    assert results(resumed) == results(whole)
    checkpoint = Checkpoint.latest(resumed.output)
    assert list(checkpoint.files.values()) == list(Checkpoint.latest(whole.output).files.values())

    state = load_file(checkpoint.folder / "optimizer-00000-000.safetensors")
    assert {name.partition(".")[0] for name in state} == {"votes", "clock"}
    tensors = state | load_file(checkpoint.folder / "weights-00000-000.safetensors")
    stored_bytes = sum(tensor.nbytes for name, tensor in tensors.items() if not name.startswith("clock."))
    assert checkpoint_bytes(assemble(load(recipe))) == stored_bytes
