"""An engine that fails, and a stop while rows are scored or answered, lose nothing on a GPU either."""

import signal
from functools import partial

import pytest
from safetensors.numpy import load_file

import motley
from motley.engine import answering
from motley.engine.logging.reporter import Silent
from motley.engine.run_folder import REFERENCE_SCORES
from motley.engine.runtime.launch import launch
from motley.errors import RankFailed
from tests import tiny
from tests.faults import Counting, Watching
from tests.gpu.checks import GPU
from tests.objectives import rows
from tests.rl.drive import drive
from tests.rl.engines import PROMPTS, as_a_context, assert_resumes_after_two_steps, fail_on_one_rank, opened, recipe_of
from tests.runs import train

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("failing", [0, 1])
def test_an_engine_saves_while_the_other_rank_waits_in_nccl(failing, shelf, tmp_path):
    recipe = recipe_of(shelf.llm(), tmp_path / "run", device="cuda", share_gpus=True, precision="fp32")
    with pytest.raises(RankFailed, match=f"(?s)rank {failing} failed.*the reward failed"):
        launch(partial(fail_on_one_rank, recipe, failing, as_a_context), 2)
    with opened(recipe, f"output={tmp_path / 'undisturbed'}") as engine:
        undisturbed = drive(engine, PROMPTS, 3)
    assert_resumes_after_two_steps(recipe, undisturbed, within=1e-5)


@pytest.mark.parametrize("nproc", [1, 2])
def test_a_stopped_scoring_of_the_reference_goes_on_to_the_same_scores(nproc, recipe, tmp_path):
    dpo = rows.for_dpo(recipe, tmp_path)
    settings = [GPU, "train.share_gpus=true", "train.compile=false", "train.epochs=1", "train.micro_tokens=60"]
    stopping = Counting(tmp_path / "first count", signal_after=2)
    with pytest.raises(motley.Stopped):
        motley.train(dpo, settings, nproc=nproc, reporter=stopping)
    resuming = Counting(tmp_path / "second count")
    resumed = motley.train(dpo, settings, nproc=nproc, reporter=resuming)
    whole = train(dpo, *settings, f"output={tmp_path / 'whole'}", nproc=nproc)

    got, expected = (load_file(run.output / REFERENCE_SCORES) for run in (resumed, whole))
    assert 0 < resuming.scored == len(expected["train.digests"]) - stopping.scored
    assert got["train.logprobs"].tolist() == expected["train.logprobs"].tolist()


def test_a_killed_score_command_goes_on_over_nccl_to_the_same_file(recipe, shelf, tmp_path):
    settings = [GPU, "train.share_gpus=true", "train.compile=false", "train.micro_tokens=60"]
    score = partial(motley.score, recipe, settings, data=shelf.data, top_k=2, nproc=2)
    resumed, whole = tmp_path / "resumed.jsonl", tmp_path / "whole.jsonl"
    with pytest.raises(RankFailed, match="SIGKILL"):
        score(output=resumed, reporter=Counting(tmp_path / "count", signal_after=9, number=signal.SIGKILL))
    killed_if_it_starts_over = Counting(tmp_path / "count", signal_after=8, number=signal.SIGKILL)
    score(output=resumed, reporter=killed_if_it_starts_over)
    score(output=whole, reporter=Silent())
    assert resumed.read_bytes() == whole.read_bytes()


def test_a_stopped_generate_command_goes_on_to_the_same_samples(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(answering, "WINDOW", 4)
    data = tiny.write_rows(tmp_path / "questions.jsonl", [{"prompt": "why"}] * 10)
    generate = partial(motley.generate, recipe, overrides=[GPU], data=data, max_new_tokens=6, temperature=1.0)
    with pytest.raises(KeyboardInterrupt):
        generate(output=tmp_path / "lines.jsonl", reporter=Watching(stop=7))
    lines = generate(output=tmp_path / "lines.jsonl", reporter=(watching := Watching()))
    assert watching.counts[0] == 4
    assert lines == generate(reporter=Silent())
    assert len({line["prediction"] for line in lines}) > 5
