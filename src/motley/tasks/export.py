"""Write a run as a folder that transformers loads, and keep it only if it computes the same."""

import copy
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from safetensors import SafetensorError

from motley import durable
from motley.engine.checkpoint.model_record import Record
from motley.engine.checkpoint.stored import StoredPart
from motley.engine.inference import Run, RunLike
from motley.errors import MotleyError, in_bytes
from motley.exports import files as export_files
from motley.exports import weights as export_weights
from motley.exports.check import ExportDiffers, check_export
from motley.exports.stock_class import why_no_stock_class
from motley.models.assembly import assemble
from motley.paths import local_path
from motley.recipe.schema import LLM
from motley.verification.shrink import all_kinds_within, first_layers

TOLERANCE = 1e-4  # of the largest logit; both sides are in fp32
DRAFT = ".export.draft"
AS_IF_EMPTY = (DRAFT, "lost+found")  # a folder that holds only these counts as empty
FP32_BYTES = 4


@dataclass(frozen=True)
class Exported:
    """The result of `motley.export`. It stands for its folder wherever a path is taken."""

    folder: Path
    classes: tuple[str, ...]
    difference: float  # between the outputs of the run and of the reloaded folder, relative to the largest
    checked_layers: int | None = None  # of the LLM, if not all
    needs_motley: str | None = None  # why no stock class fits, if it loads only after `import motley`
    plugins: tuple[str, ...] = ()  # of the run, if the export loads through Motley, which may need them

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
    """Writes the run in fp32, with LoRA merged, then reloads it and compares its outputs with the run's.

    With `parts`, it writes `llm/`, and `NAME/encoder/` and `NAME/projector/` for each encoder. An LLM of more than one
    shard is checked on its first layers only, unless `full_check` is set.
    """
    with _drafting(local_path("DIR", folder)) as draft:
        opened = Run(run, [*overrides, "train.device=cpu", "train.precision=fp32"])
        stored = {name: StoredPart(spec, opened.checkpoint.weights) for name, spec in opened.assembly.parts().items()}
        size = sum(map(_exported_bytes, stored.values()))
        free = shutil.disk_usage(draft).free
        if size > free:
            raise MotleyError(f"{folder}: the export takes {in_bytes(size)}, but only {in_bytes(free)} are free there")
        checks_first_layers = _exported_bytes(stored[LLM]) > export_weights.SHARD_BYTES and not full_check
        checked = _with_first_layers(opened) if checks_first_layers else opened

        needs_motley = None if parts else why_no_stock_class(opened.assembly)
        attempt = partial(_write_and_check, opened, checked, stored, draft, parts)
        try:
            classes, difference = attempt(needs_motley)
        except ExportDiffers:
            if parts or needs_motley or not opened.assembly.towers:
                raise
            needs_motley = "Llava and AyaVision compute another function with this LLM"
            shutil.rmtree(draft)
            classes, difference = attempt(needs_motley)
    layers = checked.assembly.llm.depth if checks_first_layers else None
    plugins = opened.assembly.recipe.plugins if needs_motley else None
    return Exported(Path(folder).absolute(), classes, difference, layers, needs_motley, plugins or ())


def _exported_bytes(part: StoredPart) -> int:
    return FP32_BYTES * sum(math.prod(shape) for shape in part.shapes.values())


@contextmanager
def _drafting(folder: Path) -> Iterator[Path]:
    """Yields a folder to write into, whose content goes to `folder` unless an error is raised.

    An empty folder may be a mount point, or the working directory, so it is filled and never replaced.
    """
    target = folder.resolve()
    fills_in_place = target.is_dir()
    draft = target / DRAFT if fills_in_place else durable.draft_of(target)
    try:
        if target.exists() and not _is_empty_folder(target):
            raise MotleyError(f"{folder}: exists and is not empty; remove it, or export to another folder")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        yield draft
        if fills_in_place:
            _move_content(draft, target)
        else:
            draft.rename(target)
    except (OSError, SafetensorError) as error:
        raise MotleyError(f"{folder}: cannot be written: {error}") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and all(entry.name in AS_IF_EMPTY for entry in path.iterdir())


def _move_content(source: Path, target: Path) -> None:
    """`config.json` moves last, so that the target loads only once it is whole."""
    for entry in sorted(source.iterdir(), key=lambda entry: entry.name == "config.json"):
        entry.rename(target / entry.name)


def _write_and_check(
    run: Run, checked: Run, stored: dict[str, StoredPart], folder: Path, parts: bool, needs_motley: str | None
) -> tuple[tuple[str, ...], float]:
    """Returns the classes that the folder loads as, and how far their outputs are from those of `checked`."""
    _write(run, stored, folder, parts or bool(needs_motley))
    if needs_motley:
        export_files.write_own_class(folder, run.assembly, run.builder.chat)
    classes, difference = check_export(checked, folder, parts, run.assembly.llm.depth)
    if not difference <= TOLERANCE:  # also if it is NaN
        raise ExportDiffers(
            f"{run.folder}: reloaded as {classes[0]}, its outputs differ by {difference:.1e}{_advice(run, parts)}"
        )
    return classes, difference


def _advice(run: Run, parts: bool) -> str:
    if run.assembly.llm.differs_from_transformers and (record := Record.read(run.folder)):
        return (
            f", because the installed transformers computes another Mamba than the run trained with. Export it with "
            f"the version that it began with; it last trained with {record.libraries['transformers']}"
        )
    return "" if parts else "; export it with --parts"


def _write(run: Run, parts: dict[str, StoredPart], folder: Path, in_parts: bool) -> None:
    assembly = run.assembly
    chat = run.builder.chat
    if in_parts:
        export_files.write_language_model(folder / LLM, assembly, parts, chat)
        for name, tower in assembly.towers.items():
            export_files.write_tower(folder / name, name, tower, parts)
    elif assembly.towers:
        export_files.write_stock_model(folder, assembly, parts, chat)
    else:
        export_files.write_language_model(folder, assembly, parts, chat)


def _with_first_layers(run: Run) -> Run:
    """The same run, with as few of the LLM's layers as hold every kind of block."""
    recipe = run.assembly.recipe
    depth = max(all_kinds_within(run.assembly.llm), 1)
    llm = replace(recipe.llm, config=recipe.llm.config | first_layers(run.assembly, depth))
    shallow = copy.copy(run)
    shallow.assembly = assemble(replace(recipe, llm=llm), run.assembly.pinned)
    return shallow
