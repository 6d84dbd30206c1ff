"""Checkpoints: safetensors and one JSON manifest, under names that no layout changes. See `docs/runs.md`."""

import json
import shutil
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from motley.engine.optimizer import Optimizer
from motley.engine.part import Part
from motley.engine.pieces import Pieces, write_pieces
from motley.engine.world import World
from motley.errors import MotleyError, first_line

FORMAT = 1
MANIFEST = "manifest.json"


@dataclass
class Progress:
    step: int = 0
    samples: int = 0  # drawn from the stream
    updates: int = 0  # the schedule's clock: steps less the skipped ones
    skips_in_a_row: int = 0
    module_updates: dict[str, int] = field(default_factory=dict)  # an encoder sits out steps without its items


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            if manifest["format"] > FORMAT:
                raise MotleyError(f"{folder}: has format {manifest['format']}; upgrade Motley to read it")
            self.progress = Progress(**manifest["progress"])
            files = {folder / name: entry["bytes"] for name, entry in manifest["files"].items()}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise MotleyError(f"{folder / MANIFEST}: is missing or damaged: {first_line(error)}") from None
        for file, size in files.items():
            if not file.exists() or file.stat().st_size != size:
                raise MotleyError(f"{file}: is missing or incomplete; remove {folder} to use the checkpoint before it")
        self.tensors = Pieces(files)

    @staticmethod
    def latest(run: Path) -> "Checkpoint | None":
        folders = [folder for folder in (run / "checkpoints").glob("step-*") if folder.name[5:].isdigit()]
        return Checkpoint(max(folders, key=lambda folder: int(folder.name[5:]))) if folders else None

    def restore(self, optimizer: Optimizer) -> None:
        """A weight that did not train before starts with fresh moments."""
        for part in optimizer.parts:
            for weight in part.trained:
                moments = optimizer.moments[weight]
                if self.tensors.fill(f"adam_mean.{weight.name}") and weight.value().numel():
                    moments.mean.copy_(self.tensors.read(f"adam_mean.{weight.name}", weight.box))
                    moments.square.copy_(self.tensors.read(f"adam_square.{weight.name}", weight.box))
                    moments.count.fill_(self.progress.module_updates.get(part.spec.module, 0))


def save(run: Path, progress: Progress, parts: Iterable[Part], optimizer: Optimizer, world: World) -> Path:
    """All ranks call this. The folder gets its name only once it is whole."""
    folder = run / "checkpoints" / f"step-{progress.step:08}"
    draft = folder.with_name(f".{folder.name}.draft")
    if world.rank == 0:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
    world.gather(None)
    if not draft.is_dir():
        raise MotleyError(f"output: rank {world.rank} does not see {draft}; all machines must share that folder")

    own = [weight for part in parts for weight in part.weights if weight.speaks_for_copies]
    kept = ((w.name, w.box, w.value()) for w in own if w.trains or not w.in_model_files)
    write_pieces(draft, f"weights-{world.rank:05}", kept)
    moments = (
        (f"adam_{kind}.{w.name}", w.box, getattr(optimizer.moments[w], kind))
        for w in own
        if w.trains and progress.updates
        for kind in ("mean", "square")
    )
    write_pieces(draft, f"optimizer-{world.rank:05}", moments)
    world.gather(None)

    if world.rank == 0:
        files = {file.name: {"bytes": file.stat().st_size} for file in sorted(draft.iterdir())}
        manifest = {"format": FORMAT, "progress": asdict(progress), "files": files}
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
        draft.rename(folder)
    world.gather(None)  # a rank that ended the job now would take the first with it
    return folder
