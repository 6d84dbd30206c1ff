"""`recipes/lora-24gb.yaml` at its real shapes, with random weights, on a card capped at 23 GiB."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import PIL.Image
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import motley
from motley import recipe as recipes
from motley.engine.logging.reporter import Silent
from motley.engine.prepare import prepare
from motley.engine.runtime.world import LaunchInfo, join
from motley.engine.trainer import Trainer
from motley.tasks.bench import timed_steps

RECIPE = Path(__file__).parents[1] / "recipes" / "lora-24gb.yaml"
CAP_GIB = 23
QWEN25_7B = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
QWEN25_7B |= {"num_attention_heads": 28, "num_key_value_heads": 4}
SO400M = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}


def write_inputs(folder: Path) -> list[str]:
    """Every sample has an image, and is cut to the recipe's greatest length. Returns the overrides."""
    transformers.Qwen2Config(**QWEN25_7B).save_pretrained(folder / "llm")
    transformers.SiglipVisionConfig(**SO400M, patch_size=14).save_pretrained(folder / "image")
    backend = Tokenizer(models.BPE({letter: at for at, letter in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>").save_pretrained(folder / "llm")
    rng = np.random.default_rng(0)
    PIL.Image.fromarray(rng.integers(256, size=(480, 640, 3), dtype=np.uint8)).save(folder / "a.jpg")
    answers = ("".join(rng.choice(list("abcdefgh "), 5000)) for _ in range(64))
    rows = (json.dumps({"image": "a.jpg", "prompt": "?", "completion": answer}) for answer in answers)
    (folder / "data.jsonl").write_text("\n".join(rows))
    models_here = [f"llm.model={folder / 'llm'}", f"encoders.image.model={folder / 'image'}"]
    random = ["llm.init=random", "encoders.image.init=random"]
    return [*models_here, *random, f"data.train={folder / 'data.jsonl'}", f"output={folder / 'run'}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        overrides = [*write_inputs(Path(scratch)), "train.steps=3", *options.overrides]
        [planned] = (plan for plan in motley.plan(RECIPE, overrides, gpus=1, reporter=Silent()) if plan.as_written)
        job, _ = prepare(recipes.load(RECIPE, overrides), 1, Silent())
        with join(job.recipe.train, LaunchInfo()) as world:
            torch.cuda.set_per_process_memory_fraction(CAP_GIB * 2**30 / torch.cuda.mem_get_info()[1])
            trainer = Trainer(job, world, Silent())
            with trainer.feed() as feed:
                last = timed_steps(trainer, feed, trainer.steps)[-1]
    figures = {"tokens_per_s": round(last["tokens_per_s"]), "peak_gib": round(last["peak_gib"], 1)}
    figures |= {"reserved_gib": round(torch.cuda.max_memory_reserved() / 2**30, 1)}
    print(json.dumps({**figures, "planned_gib": round(planned.peak_gib, 1), "card": torch.cuda.get_device_name()}))


if __name__ == "__main__":
    main()
