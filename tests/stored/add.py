"""`python -m tests.stored.add` stores a run of today's format after step 2, and what a run that goes on computes.

The two `format-2-long-*` runs are one step of release 0.1.0 on a sample of over 4,096 tokens, with the recipe that
`tests/engine/checkpoint/test_migration.py` resumes them with. `expected.json` is from four steps of that release.

`export-0.1.0` is that release's export, in Motley's own class, of two steps on `llm`, `encoder` and `data`. Its
`expected.json` is what that release computed for the prompt in `tests/exports/test_hf_classes.py`.
"""

import json
import shutil
import tempfile
from pathlib import Path

import motley
from motley.engine.checkpoint.format import FORMAT
from tests import tiny

HERE = Path(__file__).parent
NARROW = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}


def main():
    if not (HERE / "llm").exists():
        experts = {"n_routed_experts": 4, "moe_intermediate_size": 4, "moe_shared_expert_intermediate_size": 4}
        tiny.llm(HERE / "llm", "nemotron_h", hybrid_override_pattern="E*", head_dim=4, **NARROW, **experts)
        tiny.encoder(HERE / "encoder", num_hidden_layers=1, **NARROW)
        tiny.ragged(HERE / "data", [1, 0, 2, 0, 0])
    run, data = HERE / f"format-{FORMAT}", str(HERE / "data" / "data.jsonl")
    recipe = tiny.recipe(str(HERE / "llm"), str(HERE / "encoder"), data, run, batch_size=3, warmup=0, decay="constant")
    settings = ["encoders.image.train=frozen", "data.shuffle=true", f"data.eval={data}", "train.lr=1e-2"]
    motley.train(recipe, [*settings, "train.steps=2", "llm.layout={tp: 2, ep: 2}"], nproc=2)
    with tempfile.TemporaryDirectory() as other:
        losses = [
            line["loss"] for line in motley.train(recipe, [*settings, "train.steps=5", f"output={other}"]).metrics
        ]
    (run / "losses.json").write_text(json.dumps(losses) + "\n")
    (run / "recipe.yaml").write_text((run / "recipe.yaml").read_text().replace(str(HERE), ".."))
    (run / ".lock").unlink(missing_ok=True)
    shutil.rmtree(HERE / "__pycache__", ignore_errors=True)


if __name__ == "__main__":
    main()
