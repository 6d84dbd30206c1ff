"""The commands, flags, functions, imports and recipe keys of 0.1.0."""

import inspect
import shlex
import subprocess
import sys
from dataclasses import asdict
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

import motley
from motley import recipe as recipes
from motley.cli.main import app
from motley.engine.logging.metrics import read_metrics
from motley.hardware.machine import read_hardware
from tests import tiny

LEAST = {"llm": {"model": "owner/name"}, "data": {"train": "train.jsonl"}}

# Each function's positional parameters, in order, and its keyword parameters.
FUNCTIONS = {
    "bench": ("recipe overrides", "nproc hardware top steps reporter"),
    "demo": ("output", "reporter"),
    "eval": ("run overrides", "limit reporter"),
    "evaluate": ("run overrides", "limit reporter"),
    "export": ("run folder", "parts full_check overrides"),
    "generate": ("run prompt image audio", "system max_new_tokens overrides"),
    "index": ("recipe overrides", "reporter"),
    "init": ("path", ""),
    "inspect": ("recipe overrides", "split limit reporter"),
    "plan": ("recipe overrides", "gpus hardware calibrate top trace reporter"),
    "report": ("run output", ""),
    "train": ("recipe overrides", "nproc allow_changes reporter"),
    "verify": ("recipe overrides", "nproc steps shrink precision tolerance reporter"),
}

# A command line with all of its flags, and what its function must then be given. R is a recipe with an override.
COMMANDS = {
    "demo --output d": {"output": Path("d")},
    "init f.yaml": {"path": Path("f.yaml")},
    "index R": {},
    "inspect R --json --limit 2 --split eval": {"limit": 2, "split": "eval"},
    "train R --nproc 2 --allow-changes": {"nproc": 2, "allow_changes": True},
    "verify R --nproc 8 --steps 2 --shrink --precision bf16 --tolerance 0.5": (
        {"nproc": 8, "steps": 2, "shrink": True, "precision": "bf16", "tolerance": 0.5}
    ),
    "plan R --gpus 64 --hardware h100 --calibrate --top 2 --trace t.json --json": (
        {"gpus": 64, "hardware": "h100", "calibrate": True, "top": 2, "trace": Path("t.json")}
    ),
    "bench R --nproc 2 --hardware a100 --top 1 --steps 4 --json": {
        "nproc": 2,
        "hardware": "a100",
        "top": 1,
        "steps": 4,
    },
    "report r --output p.html": {"run": Path("r"), "output": Path("p.html")},
    "eval r train.seed=7 --limit 3 --json": {"run": Path("r"), "overrides": ["train.seed=7"], "limit": 3},
    "generate r train.seed=7 --prompt p --image a --image b --audio c --system s --max-new-tokens 9": {
        "run": Path("r"),
        "overrides": ["train.seed=7"],
        "prompt": "p",
        "image": [Path("a"), Path("b")],
        "audio": [Path("c")],
        "system": "s",
        "max_new_tokens": 9,
    },
    "export r d train.seed=7 --parts --full-check": (
        {"run": Path("r"), "folder": Path("d"), "overrides": ["train.seed=7"], "parts": True, "full_check": True}
    ),
}

# Every key, with a value that is not its default. Keys that exclude each other are in `OTHER_VALUES`.
EVERY_KEY = """
version: 1
encoders:
  eye:
    modality: image
    model: owner/eye
    revision: v1
    init: random
    config: {patch_size: 8}
    train: lora
    lr: 0.5
    lora: {rank: 2, alpha: 3.0}
    recompute: blocks
    layout: {ranks: [0, 1, 2, 3], dp: 2, replicate: 2, tp: 2, reshard: false}
    image_size: 64
    min_tokens: 4
    max_tokens: 9
    feature_layer: -2
    projector: {merge: 2, width: 7, train: frozen, lr: 0.25}
  audio: {window: 2.5, prefetch: 2, cache: /features}
llm:
  model: owner/name
  revision: v2
  init: random
  config: {num_hidden_layers: 4}
  train: lora
  lr: 0.125
  lora: {rank: 4, alpha: 5.0}
  recompute: blocks
  layout:
    {ranks: [4, 5], dp: 4, replicate: 2, tp: 2, cp: 2, pp: 2, interleave: 2, ep: 2, tp_plan: mlp,
     stages: [1, 1, 1, 1], reshard: true}
  balance_loss: 0.5
  router_bias_rate: 0.25
data:
  train:
    - {path: /a.jsonl, weight: 1.0, columns: {text: words}, prompt: Say it., media_root: /clips}
    - {path: owner/rows, weight: 2.0, subset: small, split: dev, revision: v3}
  eval: [{path: /held.jsonl}]
  media_root: /media
  columns: {image: photo}
  prompt: Describe it.
  allow_downloads: true
  chat_template: /chat.jinja
  max_length: 99
  too_long: skip
  shuffle: false
  on_bad_sample: skip
  max_bad_share: 0.25
  workers: 3
  cache: /indexes
train:
  steps: 9
  batch_size: 5
  micro_tokens: 77
  wave: 2
  lr: 0.5
  warmup: 2.0
  decay: linear
  decay_to: 0.5
  weight_decay: 0.25
  betas: [0.5, 0.75]
  eps: 0.125
  max_grad_norm: 2.0
  max_skips: 3
  seed: 7
  precision: fp8
  device: cuda
  share_gpus: true
  compile: false
  eval_every: 2
  save_every: 3
  keep_checkpoints: 4
  save_in_background: false
  timeout: 60.0
  tensorboard: false
  wandb: team/project
  trace_steps: [1, 2]
  hardware: h200
start_from: /runs/first
output: /runs/second
"""
OTHER_VALUES = {
    "llm.init": ["pretrained"],
    "llm.train": ["frozen", "full"],
    "llm.recompute": ["none"],
    "llm.layout.tp_plan": ["all"],
    "data.too_long": ["truncate", "error"],
    "data.on_bad_sample": ["error"],
    "train.epochs": [1.5],
    "train.batch_tokens": [4096],
    "train.decay": ["cosine", "constant"],
    "train.precision": ["auto", "fp32", "bf16"],
    "train.device": ["auto", "cpu"],
    "train.hardware": ["a100", "h100", "cpu"],
}
HARDWARE = {
    "name": "mine",
    "device": "cpu",
    "fp8": True,
    "gpus_per_node": 3,
    "memory_gib": 24.0,
    "matmul_tflops": 1.0,
    "fp32_tflops": 2.0,
    "attention_tflops": 3.0,
    "memory_gbps": 4.0,
    "node_gbps": 5.0,
    "network_gbps": 6.0,
    "node_latency_us": 7.0,
    "network_latency_us": 8.0,
}


class Called(Exception):
    """Ends a command once its function has its arguments."""


def leaves(value, path=()):
    """Each value of nested mappings and lists, with the keys and positions that lead to it."""
    if not isinstance(value, dict | list):
        return [(path, value)]
    entries = value.items() if isinstance(value, dict) else enumerate(value)
    return [leaf for key, entry in entries for leaf in leaves(entry, (*path, key))]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_takes_its_arguments(name):
    positional, by_keyword = (names.split() for names in FUNCTIONS[name])
    signature = inspect.signature(getattr(motley, name))
    bound = signature.bind(*positional, **{keyword: keyword for keyword in by_keyword})
    assert bound.arguments == {parameter: parameter for parameter in positional + by_keyword}


def test_the_errors_are_caught_as_before():
    with pytest.raises(motley.MotleyError):
        motley.train({})
    assert issubclass(motley.Stopped, KeyboardInterrupt)


@pytest.mark.parametrize("line", COMMANDS, ids=lambda line: line.split()[0])
def test_a_command_hands_its_flags_to_its_function(line, tmp_path, monkeypatch):
    name = line.split()[0].replace("eval", "evaluate")
    signature = inspect.signature(getattr(motley, name))

    def called(*arguments, **keywords):
        raise Called(signature.bind(*arguments, **keywords).arguments)

    monkeypatch.setitem(vars(motley), name, called)
    monkeypatch.chdir(tmp_path)
    tiny.write_recipe(tmp_path, LEAST)
    result = CliRunner().invoke(app, shlex.split(line.replace(" R", " recipe.yaml train.seed=7")))
    assert isinstance(result.exception, Called), result.output
    (given,) = result.exception.args
    assert {parameter: given[parameter] for parameter in COMMANDS[line]} == COMMANDS[line]
    if " R" in line:
        assert recipes.load(given["recipe"], given.get("overrides", ())).train.seed == 7


@pytest.mark.parametrize(("argument", "printed"), [("schema", '"$schema"'), ("--version", "motley "), ("-h", "train")])
def test_a_command_without_a_function_prints_its_answer(argument, printed):
    result = CliRunner().invoke(app, [argument])
    assert result.exit_code == 0 and printed in result.output


def test_every_key_of_a_recipe_keeps_its_value():
    written = yaml.safe_load(EVERY_KEY)
    loaded = asdict(recipes.load(written))
    assert [(path, reduce(getitem, path, loaded)) for path, _ in leaves(written)] == leaves(written)
    for key, values in OTHER_VALUES.items():
        for value in values:
            assert reduce(getitem, key.split("."), asdict(recipes.load(written, [f"{key}={value}"]))) == value


@pytest.mark.parametrize("key", ["layout", "llm.layout"])
def test_a_layout_may_be_left_to_the_planner(key):
    assert "llm.layout" in recipes.load(LEAST, [f"{key}=auto"]).open_keys


def test_every_key_of_a_hardware_file_keeps_its_value(tmp_path):
    for written in (HARDWARE, HARDWARE | {"like": "a100"}):
        (tmp_path / "card.yaml").write_text(yaml.safe_dump(written))
        assert asdict(read_hardware(str(tmp_path / "card.yaml"))).items() >= HARDWARE.items()


def test_the_examples_for_extending_train_together(shelf, tmp_path):
    """In a process of its own, since they register themselves. Only a registered family can be split by `pp`."""
    (tmp_path / "encoder").mkdir()
    (tmp_path / "encoder" / "config.json").write_text('{"model_type": "resnet"}')
    (tmp_path / "pairs.txt").write_text("# pairs\nwhat => a cat\nwhy => a dog\nno arrow\n")
    tiny.write_rows(tmp_path / "images.jsonl", [tiny.chat("what", "a bird", image=tiny.noise(tmp_path / "a.png"))])
    recipe = tiny.recipe(shelf.llm("arcee"), "encoder", ["pairs.txt", "images.jsonl"], "run")
    recipe["plugins"] = [str(file) for file in Path(__file__).parent.glob("*_example.py")]
    file = tiny.write_recipe(tmp_path, recipe)
    command = [sys.executable, "-m", "motley", "train", file, "llm.layout.pp=2", "data.on_bad_sample=skip"]
    done = subprocess.run([*command, "--nproc", "2"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "line 4: no arrow" in done.stdout + done.stderr
    (step,) = read_metrics(tmp_path / "run")
    assert step["samples"] == 3 and step["grad_norm/image.encoder"] > 0
