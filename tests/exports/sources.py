"""Sources of every kind, and ways to make them look as published ones do."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests import tiny, tiny_other_vlms, tiny_vlms
from tests.models.llm.fallback_models import MIXTRAL

NATIVE = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text", "mamba2", "nemotron_h")
FALLBACK = ("gpt2", "mixtral", "gemma2")
VLMS = tuple(tiny_vlms.MAKERS | tiny_other_vlms.MAKERS)
KINDS = (*NATIVE, *FALLBACK, *VLMS)
BRISK = ("train.steps=2", "train.lr=1e-2", "train.warmup=0")


def source_of(kind, shelf):
    if kind in VLMS:
        return Path(shelf.vlm(kind))
    return Path(shelf.llm(kind, **(MIXTRAL if kind == "mixtral" else {})))


def recipe_for(source, shelf, tmp_path):
    sees = "vision_config" in json.loads((source / "config.json").read_text())
    return tiny.recipe(str(source), None, shelf.data if sees else shelf.text, tmp_path / "run", batch_size=3)


def tensors_in(folder):
    return {key: tensor for file in Path(folder).glob("*.safetensors") for key, tensor in load_file(file).items()}


def rewritten(source, folder, change=lambda tensors: tensors, **config):
    """A copy of a model, with other tensors and other entries in its config."""
    shutil.copytree(source, folder)
    save_file(change(tensors_in(source)), folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    return folder


def in_bf16(source, folder, **more):
    """As models are published: in bf16, but for a few tensors in fp32. One value in each matrix is -0.0."""

    def narrowed(key, tensor):
        if not tensor.is_floating_point() or key.endswith(("A_log", "e_score_correction_bias", "norm.weight")):
            return tensor
        tensor = tensor.bfloat16()
        if tensor.ndim == 2:
            tensor[0, 0] = -0.0
        return tensor

    def change(tensors):
        return {key: narrowed(key, tensor) for key, tensor in tensors.items()} | more

    return rewritten(source, folder, change, dtype="bfloat16")


def assert_same_bits(tensors, expected):
    assert tensors.keys() == expected.keys()
    for key, tensor in tensors.items():
        assert (tensor.dtype, tensor.shape) == (expected[key].dtype, expected[key].shape), key
        assert torch.equal(tensor.flatten().view(torch.uint8), expected[key].flatten().view(torch.uint8)), key
