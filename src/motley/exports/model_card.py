"""An export's `README.md`: its base, its scores and its recipe. It is made to be published, so it has no local path."""

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from motley import recipe as recipes
from motley.engine import run_folder
from motley.engine.checkpoint.best import History
from motley.engine.inference import Run
from motley.engine.logging.metrics import held_out_losses
from motley.engine.logging.scores import score_table, scores_file
from motley.errors import counted
from motley.recipe import Recipe
from motley.recipe.files import as_plain
from motley.recipe.schema import key_of
from motley.version import VERSION

CARD = "README.md"
# Keys that say only where things were kept, on a machine or under an account.
PLACES = ("output", "cache", "media_root", "wandb")
USERS_OWN = ("columns", "template_args", "config")  # within these, any key may have such a name
TRAINED = {"frozen": "frozen", "lora": "LoRA", "full": "in full"}


def write_model_card(folder: Path, run: Run, is_adapter: bool) -> None:
    recipe = recipes.load(run.folder / run_folder.RECIPE)  # as it trained, and not as the export overrides it
    step = run.checkpoint.progress.step
    samples = counted(run.checkpoint.progress.samples, "sample")
    title = "An adapter for" if is_adapter else "A model trained from"
    blocks = [
        f"---\n{yaml.safe_dump(_metadata(run, recipe, is_adapter), sort_keys=False)}---",
        f"# {title} {_code(_public(run.assembly.llm.source.name))}",
        f"Trained for {counted(step, 'step')} on {samples}, and exported by Motley {VERSION}.",
        "## Base",
        _table(["Module", "Base", "Revision", "Trained"], list(_bases(run))),
        "## Scores",
        *(list(_scores(run.folder, step)) or ["This checkpoint has not been scored on held-out data."]),
        "## Recipe",
        "Local files have only their names here.",
        _fenced(yaml.safe_dump(_without_places(as_plain(recipe)), sort_keys=False, allow_unicode=True)),
    ]
    (folder / CARD).write_text("\n\n".join(blocks) + "\n", encoding="utf-8", errors="backslashreplace")


def _metadata(run: Run, recipe: Recipe, is_adapter: bool) -> dict[str, Any]:
    """What the Hugging Face hub reads of a card. Only names on the hub mean anything to it."""
    modules = run.assembly.recipe.modules()
    bases = [source.name for module, source in run.assembly.sources().items() if modules[module].init == "pretrained"]
    metadata = {
        "library_name": "peft" if is_adapter else "transformers",
        "base_model": [name for name in dict.fromkeys(reversed(bases)) if not os.path.isabs(name)],
        "datasets": list(dict.fromkeys(entry.path for entry in recipe.data.train if entry.on_hub)),
        "tags": ["motley"],
    }
    return {key: value for key, value in metadata.items() if value}


def _bases(run: Run) -> Iterator[list[str]]:
    for module, source in reversed(run.assembly.sources().items()):
        settings = run.assembly.recipe.modules()[module]
        trained = TRAINED[settings.train] + (", from random weights" if settings.init == "random" else "")
        revision = _code(source.revision) if source.revision else "a local folder"
        yield [_code(key_of(module)), _code(_public(source.name)), revision, trained]


def _scores(run: Path, step: int) -> Iterator[str]:
    loss = held_out_losses(run).get(step, math.nan)
    if math.isfinite(loss):
        history = History.of(run)
        is_best = len(history.losses) > 1 and history.best_step == step
        yield f"The held-out loss in training was {loss:.4f}{', the lowest of the run' if is_best else ''}."
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):  # there is none, or it is damaged
        stored = json.loads(scores_file(run, step).read_bytes())
        yield from [
            f"`motley eval` on {_code('; '.join(stored['conditions']))}:",
            _table(*score_table(stored["scores"])),
        ]


def _public(name: str) -> str:
    """A name on the hub, or the last part of a path."""
    return Path(name).name if os.path.isabs(name) else name


def _without_places(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        left_out = () if key in USERS_OWN else PLACES
        return {name: _without_places(entry, name) for name, entry in value.items() if name not in left_out}
    if isinstance(value, list | tuple):
        return [_without_places(entry, key) for entry in value]
    is_path = isinstance(value, str) and key != "prompt"  # a question may begin with a slash, as in /no_think
    return _public(value) if is_path else value


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def _code(text: str) -> str:
    """A user's text as a code span, in which Markdown reads nothing."""
    marks = _backticks_around(text, least=1)
    padding = " " if "`" in text else ""
    return f"{marks}{padding}{' '.join(text.split())}{padding}{marks}"


def _fenced(text: str) -> str:
    marks = _backticks_around(text, least=3)
    return f"{marks}yaml\n{text}{marks}"


def _backticks_around(text: str, least: int) -> str:
    """More of them than the text has in a row, so that it cannot end its own quotation."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(longest + 1, least)
