"""Checkpoints: safetensors and one JSON manifest, under names that no layout changes. See `docs/checkpoints.md`."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from motley.durable import Seal, sha256_of
from motley.engine.checkpoint.catalog import Catalog, Summary
from motley.engine.checkpoint.pieces import THREADS, Piece, Pieces
from motley.engine.model.part import Part
from motley.engine.runtime.world import World
from motley.engine.step.optimizer import Optimizer
from motley.errors import MotleyError, first_line
from motley.models.blueprint import whole

FORMAT = 3
FIRST_FORMAT = 2  # that a release wrote
MANIFEST = "manifest.json"
FOLDER = "checkpoints"
STEP_PREFIX = "step-"
BEST = "@best"  # behind a run's folder, it names the checkpoint with the lowest held-out loss
# What the names of a checkpoint's files begin with.
WEIGHTS = "weights"
OPTIMIZER = "optimizer"


class Damaged(MotleyError):
    """A checkpoint that cannot be trusted. The message names the file."""


@dataclass
class Progress:
    """How far a run has come: all that it needs to go on, beside its tensors."""

    step: int = 0
    samples: int = 0  # drawn from the stream
    updates: int = 0  # the schedule's clock: steps less the skipped ones
    skips_in_a_row: int = 0
    bad_samples: int = 0  # drawn, but skipped


@dataclass(frozen=True)
class Origin:
    """The files that a part's frozen weights are read from."""

    source: str
    revision: str | None
    sha256: str


def folder_of(run: Path, step: int) -> Path:
    return run / FOLDER / f"{STEP_PREFIX}{step:08}"


def names_best(path: Path) -> bool:
    """A folder that really has such a name is taken as it is."""
    return path.name.endswith(BEST) and not path.is_dir()


def run_of(path: Path) -> Path:
    """A run's folder, given that, one of its checkpoints, or `RUN@best`."""
    if names_best(path):
        return Path(str(path).removesuffix(BEST))
    is_checkpoint = path.parent.name == FOLDER and not (path / FOLDER).is_dir()
    return path.parent.parent if is_checkpoint else path


def newest_first(run: Path) -> list[Path]:
    """The folders of a run's checkpoints, without drafts and those that were set aside as damaged."""
    steps = {folder: folder.name.removeprefix(STEP_PREFIX) for folder in (run / FOLDER).glob(f"{STEP_PREFIX}*")}
    folders = [folder for folder, step in steps.items() if step.isdigit()]
    return sorted(folders, key=lambda folder: int(steps[folder]), reverse=True)


def manifest_text(progress: Progress, frozen: Mapping[str, Origin], files: Mapping[str, Seal], rolling: bool) -> str:
    manifest = {
        "format": FORMAT,
        "progress": asdict(progress),
        "rolling": rolling,
        "frozen": {part: asdict(origin) for part, origin in frozen.items()},
        "files": dict(sorted(files.items())),
    }
    return json.dumps({**manifest, "sha256": _digest(manifest)}, indent=2) + "\n"


def _digest(values: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _read_manifest(folder: Path) -> dict[str, Any]:
    """A manifest of a format that this version reads, checked against its own checksum."""
    manifest = json.loads((folder / MANIFEST).read_bytes())
    if manifest["format"] > FORMAT:
        raise MotleyError(f"{folder}: has format {manifest['format']}; upgrade Motley to read it")
    if manifest["format"] < FIRST_FORMAT:
        raise MotleyError(f"{folder}: has format {manifest['format']}, which no release of Motley wrote")
    checksum = manifest.pop("sha256")
    if checksum != _digest(manifest):
        raise ValueError("its checksum is wrong")
    return manifest


class Checkpoint:
    """One checkpoint on disk. Opening it reads only its manifest; `verify` checks the other files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            manifest = _read_manifest(folder)
            manifest["progress"].pop("module_updates", None)  # in older manifests; each weight has its own count
            self.progress = Progress(**manifest["progress"])
            self.format: int = manifest["format"]
            self.rolling: bool = manifest.get("rolling", False)  # the next checkpoint takes its place
            self.frozen = {part: Origin(**origin) for part, origin in manifest["frozen"].items()}
            self.files = {folder / name: (seal["bytes"], seal["sha256"]) for name, seal in manifest["files"].items()}
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            cause = error.strerror if isinstance(error, OSError) else first_line(error)
            raise Damaged(f"{folder / MANIFEST}: is missing or damaged: {cause}") from None

    @staticmethod
    def latest(run: Path) -> "Checkpoint | None":
        folders = newest_first(run)
        return Checkpoint(folders[0]) if folders else None

    @cached_property
    def weights(self) -> Pieces:
        return Pieces.of(self._named(WEIGHTS))

    @cached_property
    def optimizer_state(self) -> Pieces:
        return Pieces.of(self._named(OPTIMIZER))

    def read_headers_together(self, world: World, only: str = "") -> None:
        """All ranks call this. They share out the headers, so that none has to open every file."""

        def pieces_of(kind: str) -> Pieces:
            share = self._named(kind)[world.rank :: world.everyone.size]
            shares = world.gather_on_first([Summary.of(file) for file in share])
            return Pieces(world.on_first(lambda: Catalog(chain.from_iterable(shares))))

        self.weights = pieces_of(WEIGHTS)
        if only != WEIGHTS:
            self.optimizer_state = pieces_of(OPTIMIZER)

    def _named(self, beginning: str) -> list[Path]:
        return [file for file in self.files if file.name.startswith(beginning)]

    def verify(self, world: World | None = None, only: str = "") -> None:
        """Checks the files whose names begin with `only`. All ranks of `world` call this, and share them out."""
        files = self._named(only)
        if world:
            files = files[world.rank :: world.everyone.size]
        with ThreadPoolExecutor(THREADS) as pool:
            faults = [fault for fault in pool.map(self._fault, files) if fault]
        if world:
            faults = [fault for rank_faults in world.gather(faults) for fault in rank_faults]
        if faults:
            raise Damaged(min(faults))  # the same one, however the files were shared out

    def _fault(self, file: Path) -> str | None:
        """What is wrong with a file, if anything."""
        size, sha256 = self.files[file]
        try:
            if not file.exists() or file.stat().st_size != size:
                return f"{file}: is missing or incomplete"
            if sha256_of(file) != sha256:
                return f"{file}: is damaged: its checksum is wrong"
        except OSError as error:
            return f"{file}: cannot be read: {error.strerror}"
        return None

    def restore(self, optimizer: Optimizer) -> None:
        """Reads the update rule's state. A weight that did not train before keeps the state that it starts with."""
        for _, (name, box, tensor) in _rule_state(optimizer):
            if self.optimizer_state.fill(name):
                tensor.copy_(self.optimizer_state.read(name, box, tensor.dtype))


def weight_pieces(parts: Iterable[Part]) -> Iterator[Piece]:
    """What this rank stores of the model: one copy of each shard that the models' own files cannot give back."""
    for part in parts:
        for weight in part.weights:
            if weight.is_primary_replica and (weight.trains or not weight.in_model_files):
                values = weight.value() if weight.unrounded is None else weight.unrounded
                yield weight.name, weight.box, values


def optimizer_pieces(optimizer: Optimizer) -> Iterator[Piece]:
    """What this rank stores of the update rule's state."""
    return (piece for stores_it, piece in _rule_state(optimizer) if stores_it)


def _rule_state(optimizer: Optimizer) -> Iterator[tuple[bool, Piece]]:
    """Each tensor of the update rule's state on this rank, and whether this is the rank that stores it."""
    for weight in optimizer.weights():
        if not weight.value().numel():
            continue
        state = optimizer.state(weight)
        for kind, tensor in state.sharded.items():
            yield weight.is_primary_replica, (f"{kind}.{weight.name}", weight.box, tensor)
        is_first_shard = not any(axis.start for axis in weight.box)
        for kind, scalar in state.scalars.items():
            yield weight.is_primary_replica and is_first_shard, (f"{kind}.{weight.name}", whole([1]), scalar[None])
