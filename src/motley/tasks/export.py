"""Write a run as a folder that transformers loads, and check that it computes the same."""

import base64
import copy
import gc
import io
import math
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
)

from motley import durable
from motley.data.conversation import Conversation, Media, Turn
from motley.data.sample import Sample
from motley.engine.stored import StoredPart
from motley.errors import MotleyError, first_line
from motley.models.assembly import assemble
from motley.models.encoders.vision import VisionBlueprint
from motley.models.source import edited
from motley.recipe.schema import LLM
from motley.tasks import export_files
from motley.tasks.shrink import all_kinds_within, first_layers
from motley.tasks.stock_class import why_no_stock_class
from motley.tasks.trained import Model, Run, RunLike

TOLERANCE = 1e-4  # of the largest logit; both sides are in fp32
QUESTION = "What is shown here?"


@dataclass(frozen=True)
class Exported:
    """It stands for its folder wherever a path is taken."""

    folder: Path
    classes: tuple[str, ...]
    difference: float  # between the outputs of the run and of the reloaded folder, relative to the largest
    checked_layers: int | None = None  # of the LLM, if not all

    def __fspath__(self) -> str:
        return str(self.folder)


@dataclass(frozen=True)
class _Expected:
    sample: Sample
    logits: Tensor
    features: dict[str, Tensor]  # by encoder


def export(
    run: RunLike,
    folder: str | os.PathLike[str],
    *,
    parts: bool = False,
    full_check: bool = False,
    overrides: Iterable[str] = (),
) -> Exported:
    """In fp32, with LoRA merged. With `parts`: `llm/`, and `NAME/encoder/` and `NAME/projector/` for each encoder.

    An LLM of more than one shard is checked on its first layers only, unless `full_check` is set.
    """
    target = Path(folder).absolute()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise MotleyError(f"{folder}: exists and is not empty; remove it, or export to another folder")
    opened = Run(run, [*overrides, "train.device=cpu", "train.precision=fp32"])
    if not parts and (reason := why_no_stock_class(opened.assembly)):
        raise MotleyError(
            f"{opened.folder}: no stock transformers class fits this model ({reason}); export it with --parts"
        )

    draft = durable.draft_of(target)
    shutil.rmtree(draft, ignore_errors=True)
    try:
        stored = {name: StoredPart(spec, opened.checkpoint.weights) for name, spec in opened.assembly.parts().items()}
        _write(opened, stored, draft, parts)
        large = 4 * sum(map(math.prod, stored[LLM].shapes.values())) > export_files.SHARD_BYTES and not full_check
        checked = _shallow(opened) if large else opened
        classes, difference = _check(checked, draft, parts, opened.assembly.llm.depth)
        if not difference <= TOLERANCE:
            cure = "" if parts else "; export it with --parts"
            raise MotleyError(
                f"{opened.folder}: reloaded as {classes[0]}, its outputs differ by {difference:.1e}{cure}"
            )
        draft.replace(target)
    except (OSError, SafetensorError) as error:
        raise MotleyError(f"{folder}: cannot be written: {error}") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return Exported(target, classes, difference, checked.assembly.llm.depth if large else None)


def _write(run: Run, parts: dict[str, StoredPart], folder: Path, in_parts: bool) -> None:
    assembly, chat = run.assembly, run.sampler.chat
    if in_parts:
        export_files.write_language_model(folder / LLM, assembly, parts, chat)
        for name, tower in assembly.towers.items():
            export_files.write_tower(folder / name, name, tower, parts)
    elif assembly.towers:
        export_files.write_stock_model(folder, assembly, parts, chat)
    else:
        export_files.write_language_model(folder, assembly, parts, chat)


def _shallow(run: Run) -> Run:
    """The same run with as few of the LLM's layers as show every kind of block."""
    shallow, recipe = copy.copy(run), run.assembly.recipe
    config = recipe.llm.config | first_layers(run.assembly, max(all_kinds_within(run.assembly.llm), 1))
    shallow.assembly = assemble(replace(recipe, llm=replace(recipe.llm, config=config)))
    return shallow


def _probe() -> PIL.Image.Image:
    return PIL.Image.fromarray(np.random.default_rng(0).integers(256, size=(24, 32, 3), dtype=np.uint8))


def _expected(run: Run, model: Model, in_parts: bool) -> _Expected:
    _probe().save(file := io.BytesIO(), "PNG")
    image = Media(f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}")
    content = (image, QUESTION) if run.assembly.towers and not in_parts else (QUESTION,)
    sample = run.sampler.sample(Conversation((Turn("user", content),)), Path(), prompt=True)
    features = {
        name: model.rank.parts[f"{name}.encoder"].network(torch.as_tensor(tower.encoder.pixels([_probe()])))
        for name, tower in run.assembly.towers.items()
        if in_parts and isinstance(tower.encoder, VisionBlueprint)
    }
    return _Expected(sample, model.logits(sample), features)


@torch.no_grad()
def _check(run: Run, folder: Path, in_parts: bool, depth: int) -> tuple[tuple[str, ...], float]:
    """Reload the folder with nothing but transformers, from the prompt's text and pixels on."""
    with run.loaded() as own:
        expected = _expected(run, own, in_parts)
    del own
    gc.collect()  # so that one model is in memory at a time
    layers = run.assembly.llm.depth if run.assembly.llm.depth < depth else None
    content: list[dict[str, Any]] = [{"type": "text", "text": QUESTION}]
    main, ids = folder / LLM if in_parts else folder, torch.tensor(expected.sample.ids)
    if expected.sample.items:
        model = _reload(AutoModelForImageTextToText, main, layers)
        reader = AutoProcessor.from_pretrained(main, backend="pil")
        content.insert(0, {"type": "image", "image": _probe()})
        item = expected.sample.items[0]
        ids[item.position : item.position + item.rows] = model.config.image_token_id
    else:
        model, reader = _reload(AutoModelForCausalLM, main, layers), AutoTokenizer.from_pretrained(main)
    inputs = reader.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    if inputs["input_ids"][0].tolist() != ids.tolist():
        raise MotleyError(f"{run.folder}: the exported tokenizer gives other tokens than training had")
    inputs.pop("token_type_ids", None)
    logits = model(**inputs, use_cache=False).logits[0, :, : expected.logits.shape[1]]
    classes, differences = [type(model).__name__], [_difference(logits, expected.logits)]

    for name, features in expected.features.items():
        blueprint, model = run.assembly.towers[name].encoder, _reload(AutoModel, folder / name / "encoder")
        assert isinstance(blueprint, VisionBlueprint)
        states = model(
            **blueprint.pixels.processor(_probe(), return_tensors="pt"), output_hidden_states=True
        ).hidden_states
        classes.append(type(model).__name__)
        differences.append(
            _difference(torch.cat([states[tap][0, blueprint.dropped :] for tap in blueprint.taps], 1), features)
        )
    return tuple(classes), float(np.max(differences))


def _reload(loader: Any, folder: Path, layers: int | None = None) -> Any:
    """With `layers`, the language model has only so many, and the others' weights stay on the disk."""
    try:
        config = AutoConfig.from_pretrained(folder)
        if layers:
            text = edited(config.get_text_config(), {"num_hidden_layers": layers}, LLM)
            config = edited(config, {"text_config": text.to_dict()}, LLM) if hasattr(config, "text_config") else text
        model, report = loader.from_pretrained(folder, config=config, dtype=torch.float32, output_loading_info=True)
    except (AttributeError, RuntimeError, ValueError) as error:
        raise MotleyError(f"transformers cannot load this model ({first_line(error)}); try --parts") from None
    later = [key for key in report["unexpected_keys"] if layers and _layer_of(key) >= layers]
    report["unexpected_keys"] = set(report["unexpected_keys"]).difference(later)
    for kind in ("missing", "unexpected", "mismatched"):
        if keys := sorted(report[f"{kind}_keys"]):
            raise MotleyError(f"{type(model).__name__} does not fit this model: {kind} weight {keys[0]}; try --parts")
    return model


def _layer_of(key: str) -> int:
    return next((int(word) for word in key.split(".") if word.isdigit()), -1)


def _difference(got: Tensor, expected: Tensor) -> float:
    return ((got - expected).abs().max() / expected.abs().max()).item()
