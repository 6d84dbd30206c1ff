"""What a run keeps of its models: all that fixes their function, apart from frozen weights.

`run.json` marks a folder as a run's. `models/MODULE/` holds copies of each model's config, tokenizer and processor,
and `models/llm/tensors.json` the key, shape and dtype of each tensor in the files of `llm.model`.
"""

import hashlib
import json
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any

from motley import durable
from motley.engine.checkpoint import migration
from motley.errors import MotleyError, first_line
from motley.models.assembly import Assembly, Pinned
from motley.models.families.mamba2 import version_dependent_function
from motley.models.llm.fallback_blueprint import FallbackBlueprint
from motley.models.source import FLOAT_DTYPES, StoredTensor
from motley.recipe.schema import LLM
from motley.version import VERSION

RECORD = "run.json"
MODELS = "models"
LISTING = "tensors.json"
LIBRARIES = ("torch", "transformers", "tokenizers", "pillow", "torchvision", "av", "soundfile", "soxr")
MODEL_FILES = ("config.json", "*_config.json")
TOKENIZER_FILES = (
    "tokenizer.json", "tekken.json", "special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt",
    "merges.txt", "*.model", "*.tiktoken", "chat_template.*",
)  # fmt: skip
LISTED_KEYS = 5


@dataclass(frozen=True)
class Record:
    """The content of `run.json`."""

    motley: str  # the version that last trained the run
    libraries: dict[str, str]  # the versions that it last trained with
    day: str  # on which the run began; a chat template that writes a date keeps writing this one
    mamba: dict[str, Any] | None = None  # see `mamba2.version_dependent_function`
    kept_defaults: dict[str, Any] = field(default_factory=dict)  # by key: defaults that have changed since it began
    plain_images: bool = False  # see `Pinned`, as for the next two
    llm_alone: bool = False
    fallback_types: Sequence[str] = ()

    @staticmethod
    def of(assembly: Assembly, kept_defaults: dict[str, Any]) -> "Record":
        llm = assembly.llm
        own_fallback = {llm.config.model_type} if isinstance(llm, FallbackBlueprint) else set()
        return Record(
            motley=VERSION,
            libraries=installed_libraries(),
            day=assembly.pinned.day.isoformat(),
            mamba=version_dependent_function(assembly.llm),
            kept_defaults=kept_defaults,
            plain_images=assembly.pinned.plain_images,
            llm_alone=assembly.pinned.llm_alone,
            fallback_types=sorted(assembly.pinned.fallback_types | own_fallback),
        )

    @staticmethod
    def read(run: Path) -> "Record | None":
        """A run's record, or None for a run of format 2, which has none."""
        try:
            return Record(**json.loads((run / RECORD).read_bytes()))
        except FileNotFoundError:
            return None
        except (OSError, ValueError, TypeError) as error:
            raise MotleyError(f"{run / RECORD}: is damaged: {first_line(error)}") from None

    def write(self, run: Path) -> None:
        durable.replace(run / RECORD, json.dumps(asdict(self), indent=2) + "\n")

    def changed_libraries(self) -> list[str]:
        """`transformers 5.17.0 → 5.27.1`, for each library that is not the version that the run trained with."""
        installed = installed_libraries()
        return [
            f"{name} {recorded} → {installed[name]}"
            for name, recorded in self.libraries.items()
            if name in installed and installed[name] != recorded
        ]


def is_record(file: Path) -> bool:
    """Whether Motley wrote this `run.json`, judged by its first key. A user may have a file of that name too."""
    try:
        with file.open("rb") as stream:
            return stream.read(32).split()[:2] == [b"{", b'"motley":']
    except OSError:
        return False


def installed_libraries() -> dict[str, str]:
    return {name: version(name) for name in LIBRARIES}


def model_copies(run: Path) -> dict[str, Path]:
    """By module, the folder with the run's copies of that model's config, tokenizer and processor."""
    return {folder.name: folder for folder in (run / MODELS).glob("[!.]*") if folder.is_dir()}


def pinned_by(run: Path) -> Pinned:
    """What the run has fixed about its models."""
    record = Record.read(run)
    if record is None:
        fallback_types = frozenset(migration.FORMER_FALLBACKS)
        return Pinned(day=migration.day_of(run), plain_images=True, llm_alone=True, fallback_types=fallback_types)
    return Pinned(
        folders=model_copies(run),
        mamba=record.mamba,
        day=date.fromisoformat(record.day),
        plain_images=record.plain_images,
        llm_alone=record.llm_alone,
        fallback_types=frozenset(record.fallback_types),
    )


def _descriptions(module: str, folder: Path) -> dict[str, bytes]:
    """The content of a model's files other than its weights, by name.

    The settings for generation are among them, since exports carry those.
    """
    patterns = MODEL_FILES + TOKENIZER_FILES if module == LLM else MODEL_FILES
    files = {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}
    return {file.name: file.read_bytes() for file in sorted(files)}


def copy_descriptions(run: Path, assembly: Assembly) -> None:
    """Brings the run's copies of its models' configs, tokenizers and processors up to date."""
    for module, source in assembly.sources().items():
        folder = run / MODELS / module
        wanted = _descriptions(module, source.folder)
        present = _descriptions(module, folder)
        if present == wanted:
            continue
        if present:  # changed file by file; if that is interrupted, the next start finds the rest still different
            target = folder
        else:  # a first copy gets its name only when it is whole
            target = durable.draft_of(folder)
            shutil.rmtree(target, ignore_errors=True)
            target.mkdir(parents=True)
        for name, content in wanted.items():
            durable.replace(target / name, content)
        for name in present.keys() - wanted.keys():
            (target / name).unlink()
        target.rename(folder)
        durable.sync(folder.parent)


def write_listing(run: Path, assembly: Assembly) -> None:
    """Lists the tensors of the LLM's source, so that an export has their keys and dtypes even without its files."""
    source = assembly.llm.source
    if source.is_copy or assembly.recipe.llm.init != "pretrained":
        return
    dtype_names = {dtype: name for name, dtype in FLOAT_DTYPES.items()}
    listing = {
        key: (tensor.dtype and dtype_names[tensor.dtype], tensor.shape) for key, tensor in source.tensors.items()
    }
    durable.replace(run / MODELS / LLM / LISTING, json.dumps(listing))


def read_listing(run: Path) -> dict[str, StoredTensor] | None:
    """None for a run that keeps no listing. The tensors cannot be read."""
    file = run / MODELS / LLM / LISTING
    try:
        listing = json.loads(file.read_bytes()).items()
        return {
            key: StoredTensor(file, key, tuple(shape), dtype=FLOAT_DTYPES.get(name)) for key, (name, shape) in listing
        }
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise MotleyError(f"{file}: is damaged: {first_line(error)}") from None


def edits(module: str, copy: Path, folder: Path) -> Iterator[str]:
    """How a model's folder differs from a run's copy, in files that can change the result."""
    before = _descriptions(module, copy)
    now = _descriptions(module, folder)
    for name in sorted({*before, *now} - {"generation_config.json"}):
        if name not in before:
            yield f"{folder / name} is new"
        elif name not in now:
            yield f"{folder / name} is gone"
        elif before[name] != now[name]:
            keys = _changed_keys(before[name], now[name])
            if keys is None:
                yield f"{folder / name} has been edited"
            elif keys:  # JSON that is only laid out another way is no edit
                yield f"{folder / name} has been edited, in {', '.join(keys[:LISTED_KEYS])}"


def _changed_keys(before: bytes, now: bytes) -> list[str] | None:
    """The top-level keys in which two JSON objects differ, or None if either file is something else."""
    try:
        old = dict(json.loads(before))
        new = dict(json.loads(now))
    except (ValueError, TypeError):
        return None
    return [key for key in old | new if old.get(key) != new.get(key) and key != "transformers_version"]


def descriptions_digest(assembly: Assembly) -> str:
    """A hash of all models' configs, tokenizers and processors, by which ranks tell that they read the same."""
    digest = hashlib.sha256()
    for module, source in assembly.sources().items():
        for name, content in _descriptions(module, source.folder).items():
            digest.update(name.encode() + content)
    return digest.hexdigest()
