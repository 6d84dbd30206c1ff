"""What measures a step on the device: waits, timelines, `bench`; and interleaved stages under NCCL."""

import json

import pytest

import motley
from motley.engine.logging.reporter import Silent

pytestmark = pytest.mark.gpu
GPU = ["train.device=cuda", "train.share_gpus=true", "train.compile=false"]
RING = ["llm.layout={ranks: 1-2, pp: 2, interleave: 2}", "encoders.image.layout.ranks=[0]", "train.micro_tokens=40"]


def test_interleaved_stages_equal_one_process(recipe):
    assert motley.verify(recipe, [*GPU, *RING], nproc=3, tolerance=1e-5, reporter=Silent()).ok


def test_a_timeline_holds_the_waits_that_were_logged(recipe):
    run = motley.train(recipe, [*GPU, *RING, "train.trace_steps=[1]"], nproc=3, reporter=Silent())
    events = json.loads((run.output / "traces" / "step-00000001.json").read_text())["traceEvents"]
    line, of_llm = run.metrics[0], [event for event in events if event.get("tid", 0) > 2]
    for cause in ("exchange", "pipeline"):
        waits = [event["dur"] / 1e6 for event in of_llm if event["name"] == f"Wait: {cause}"]
        assert 0 < line[f"{cause}_wait_s"] == pytest.approx(sum(waits) / 2, abs=1e-3)
    assert len({event["ts"] for event in events if event["name"] == "Update"}) == 1


def test_bench_and_auto_use_the_local_card(recipe, capsys):
    assert all(own.tokens_per_s and own.peak_gib for own in motley.bench(recipe, GPU, top=1, steps=2))
    motley.train(recipe, [*GPU, "layout=auto"])
    assert "layout: auto chose this for 1 × NVIDIA" in capsys.readouterr().out
