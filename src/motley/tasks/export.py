"""Write a run as a folder that transformers loads, and keep it only if it computes the same."""

import copy
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError

from motley import durable
from motley.engine.checkpoint.best import History
from motley.engine.checkpoint.format import BEST, folder_of
from motley.engine.checkpoint.model_record import Record
from motley.engine.checkpoint.stored import StoredPart
from motley.engine.inference import Run, RunLike
from motley.engine.logging.reporter import Reporter
from motley.errors import MotleyError, counted, either, in_bytes
from motley.exports import weights as export_weights
from motley.exports.adapter import as_adapter
from motley.exports.check import Checked, ExportDiffers, check_export
from motley.exports.forms import Form, as_parts, whole_forms
from motley.exports.model_card import write_model_card
from motley.exports.source_class import own_processor
from motley.models.assembly import assemble
from motley.paths import local_path
from motley.recipe.schema import LLM
from motley.verification.shrink import all_kinds_within, first_layers

TOLERANCE = 1e-4  # of the largest logit; both sides are in fp32
DRAFT = ".export.draft"
AS_IF_EMPTY = (DRAFT, "lost+found")  # a folder that holds only these counts as empty
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Exported:
    """The result of `motley.export`. It stands for its folder wherever a path is taken."""

    folder: Path
    classes: tuple[str, ...]
    difference: float  # between the outputs of the run and of the reloaded folder, relative to the largest
    checked_layers: int | None = None  # of the LLM, if not all
    needs_motley: str | None = None  # why no stock class fits, if it loads only after `import motley`
    plugins: tuple[str, ...] = ()  # of the run, if the export loads through Motley, which may need them
    dtype: str = "fp32"  # of most of its weights
    rounding: float = 0.0  # how far rounding the weights to their dtypes moved the logits, relative to the largest
    left_out: tuple[str, ...] = ()  # keys of tensors that the run never loaded, and whose source is gone
    adapter_for: str | None = None  # the base model, if it is a PEFT adapter
    quantized: bool = False  # its matrices have their values in nf4; or, for an adapter, its base's had
    better: Path | None = None  # the best checkpoint, if the run's last one was exported and is worse

    def __fspath__(self) -> str:
        return str(self.folder)


def export(
    run: RunLike,
    folder: str | os.PathLike[str],
    *,
    dtype: str | torch.dtype | None = None,
    adapter: bool = False,
    parts: bool = False,
    full_check: bool = False,
    overrides: Iterable[str] = (),
) -> Exported:
    """Writes the run as its source was, with LoRA merged, then reloads it and compares its outputs with the run's.

    `dtype` (`fp32`, `bf16` or `fp16`) replaces the source's. With `adapter`, it writes a PEFT adapter. With `parts`, it
    writes `llm/`, and `NAME/encoder/` and `NAME/projector/` for each encoder. An LLM of more than one shard is checked
    on its first layers only, unless `full_check` is set.
    """
    asked_dtype = None if dtype is None else _read_dtype(dtype)
    if adapter and parts:
        raise MotleyError("--adapter: cannot be given together with --parts; keep one")
    with _drafting(local_path("DIR", folder)) as draft:
        opened = Run(run, [*overrides, "train.device=cpu", "train.precision=fp32"])
        is_last_by_default = Path(run).absolute() == opened.folder
        better = _warn_if_not_best(opened) if is_last_by_default else None
        assembly = opened.assembly
        stored = {name: StoredPart(spec, opened.checkpoint.weights) for name, spec in assembly.parts().items()}
        checks_first_layers = _bytes_in_fp32(stored[LLM]) > export_weights.SHARD_BYTES and not full_check
        compared = _with_first_layers(opened) if checks_first_layers else opened

        def attempt(form: Form) -> Checked:
            _write(form, draft, folder)
            checked = check_export(compared, form, draft, assembly.llm.depth, in_parts=parts, is_adapter=adapter)
            _check_outputs(opened, checked, suggests_parts=not (parts or adapter or own_processor(assembly)))
            return checked

        if adapter:
            forms: Iterable[Form] = [as_adapter(opened, stored, asked_dtype)]
        elif parts:
            forms = [as_parts(opened, stored, asked_dtype)]
        else:
            forms = whole_forms(opened, stored, asked_dtype)
        form, checked = _first_that_holds(forms, attempt)
        write_model_card(draft, opened, is_adapter=adapter)

    if left_out := form.left_out():
        Reporter().warn(
            f"the export lacks {counted(len(left_out), 'tensor')} that the run never loaded, such as {left_out[0]}: "
            f"they could not be copied from {assembly.llm.source.name}"
        )
    return Exported(
        folder=Path(folder).absolute(),
        classes=checked.classes,
        difference=checked.difference,
        checked_layers=compared.assembly.llm.depth if checks_first_layers else None,
        needs_motley=form.needs_motley,
        plugins=(assembly.recipe.plugins or ()) if form.needs_motley else (),
        dtype=next((name for name, known in DTYPES.items() if known == form.dtype), str(form.dtype)),
        rounding=checked.rounding,
        left_out=left_out,
        adapter_for=assembly.llm.source.name if adapter else None,
        quantized=assembly.recipe.llm.quantize != "none",
        better=better,
    )


def _warn_if_not_best(run: Run) -> Path | None:
    """Returns the best checkpoint, if the latest held-out loss up to this one is worse than that one's."""
    saved = History.of_checkpoints(run.folder)
    step, best_step = run.checkpoint.progress.step, saved.best_step
    losses = {at: loss for at, loss in (History.of(run.folder).losses | saved.losses).items() if at <= step}
    if best_step is None or best_step >= step or losses[max(losses)] <= losses[best_step]:
        return None
    latest = max(losses)
    when = "" if latest == step else f" at step {latest}"
    Reporter().warn(
        f"the last checkpoint, step {step}, is worse than the best: its held-out loss{when} is {losses[latest]:.4f}, "
        f"against {losses[best_step]:.4f} at step {best_step}. To export that one, give {run.folder}{BEST}"
    )
    return folder_of(run.folder, best_step)


def _read_dtype(given: str | torch.dtype) -> torch.dtype:
    """torch's own names count too."""
    spelling = str(given).lower().removeprefix("torch.")
    for name, dtype in DTYPES.items():
        if spelling in (name, str(dtype).removeprefix("torch.")):
            return dtype
    raise MotleyError(f"--dtype: must be {either(DTYPES)}, got {given!r}")


def _bytes_in_fp32(part: StoredPart) -> int:
    return torch.float32.itemsize * sum(math.prod(shape) for shape in part.shapes.values())


def _first_that_holds(forms: Iterable[Form], attempt: Callable[[Form], Checked]) -> tuple[Form, Checked]:
    """If none does, the last one's failure is raised."""
    failure = ""
    for form in forms:
        try:
            return form, attempt(form)
        except ExportDiffers as error:
            failure = str(error)  # the error itself would keep the reloaded model in memory
    raise ExportDiffers(failure)


def _write(form: Form, draft: Path, folder: str | os.PathLike[str]) -> None:
    shutil.rmtree(draft)  # it may hold another form
    draft.mkdir()
    size = sum(bundle.nbytes for bundle in form.bundles())
    free = shutil.disk_usage(draft).free
    if size > free:
        raise MotleyError(f"{folder}: the export takes {in_bytes(size)}, but only {in_bytes(free)} are free there")
    form.write(draft)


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


def _check_outputs(run: Run, checked: Checked, suggests_parts: bool) -> None:
    if not checked.difference <= TOLERANCE:  # also if it is NaN
        raise ExportDiffers(
            f"{run.folder}: reloaded as {checked.classes[0]}, its outputs differ by {checked.difference:.1e}"
            f"{_advice(run, checked, suggests_parts)}"
        )


def _advice(run: Run, checked: Checked, suggests_parts: bool) -> str:
    if not math.isfinite(checked.rounding):
        return "; its weights may be too large for this dtype, so try --dtype fp32"
    if run.assembly.llm.differs_from_transformers and (record := Record.read(run.folder)):
        return (
            f", because the installed transformers computes another Mamba than the run trained with. Export it with "
            f"the version that it began with; it last trained with {record.libraries['transformers']}"
        )
    return "; export it with --parts" if suggests_parts else ""


def _with_first_layers(run: Run) -> Run:
    """The same run, with as few of the LLM's layers as hold every kind of block and take every set of features."""
    recipe = run.assembly.recipe
    feature_sets = [tower.projector.outputs // run.assembly.llm.width for tower in run.assembly.towers.values()]
    depth = min(max(all_kinds_within(run.assembly.llm), *feature_sets, 1), run.assembly.llm.depth)
    llm = replace(recipe.llm, config=recipe.llm.config | first_layers(run.assembly, depth))
    shallow = copy.copy(run)
    shallow.assembly = assemble(replace(recipe, llm=llm), run.assembly.pinned)
    return shallow
