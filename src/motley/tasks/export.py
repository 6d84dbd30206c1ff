"""Write a run as a folder that transformers loads, and keep it only if it computes the same."""

import copy
import math
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors import SafetensorError

from motley import durable
from motley.engine.stored import StoredPart
from motley.errors import MotleyError
from motley.models.assembly import assemble
from motley.recipe.schema import LLM
from motley.tasks import export_files
from motley.tasks.export_check import check_export
from motley.tasks.shrink import all_kinds_within, first_layers
from motley.tasks.stock_class import why_no_stock_class
from motley.tasks.trained import Run, RunLike

TOLERANCE = 1e-4  # of the largest logit; both sides are in fp32


@dataclass(frozen=True)
class Exported:
    """It stands for its folder wherever a path is taken."""

    folder: Path
    classes: tuple[str, ...]
    difference: float  # between the outputs of the run and of the reloaded folder, relative to the largest
    checked_layers: int | None = None  # of the LLM, if not all
    needs_motley: str | None = None  # why no stock class fits, if it loads only after `import motley`

    def __fspath__(self) -> str:
        return str(self.folder)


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
    needs_motley = None if parts else why_no_stock_class(opened.assembly)

    draft = durable.draft_of(target)
    shutil.rmtree(draft, ignore_errors=True)
    try:
        stored = {name: StoredPart(spec, opened.checkpoint.weights) for name, spec in opened.assembly.parts().items()}
        _write(opened, stored, draft, parts or bool(needs_motley))
        if needs_motley:
            export_files.write_own_class(draft, opened.assembly, opened.sampler.chat)
        large = 4 * sum(map(math.prod, stored[LLM].shapes.values())) > export_files.SHARD_BYTES and not full_check
        checked = _shallow(opened) if large else opened
        classes, difference = check_export(checked, draft, parts, opened.assembly.llm.depth)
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
    return Exported(target, classes, difference, checked.assembly.llm.depth if large else None, needs_motley)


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
