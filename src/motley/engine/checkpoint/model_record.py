"""What a run keeps of its models: all that fixes their function, apart from frozen weights.

`run.json` marks a folder as a run's. `models/MODULE/` holds copies of each model's config, tokenizer and processor.
"""

import hashlib
import json
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any

from motley import durable
from motley.engine.checkpoint import migration
from motley.errors import MotleyError, first_line
from motley.models.assembly import Assembly, Pinned
from motley.models.families.family import DecoderBlueprint
from motley.recipe.schema import LLM
from motley.version import VERSION

RECORD = "run.json"
MODELS = "models"
LIBRARIES = ("torch", "transformers", "tokenizers", "pillow", "soundfile", "soxr")
MODEL_FILES = ("config.json", "*_config.json")
TOKENIZER_FILES = (
    "tokenizer.json", "tekken.json", "special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt",
    "merges.txt", "*.model", "*.tiktoken", "chat_template.*",
)  # fmt: skip
LISTED_KEYS = 5


@dataclass(frozen=True)
class Record:
    motley: str  # the version that last trained
    libraries: dict[str, str]  # likewise
    day: str  # on which it began
    mamba: dict[str, Any] | None = None  # see `DecoderBlueprint.mamba_function`
    kept_defaults: dict[str, Any] = field(default_factory=dict)  # by key: defaults that have changed since it began

    @staticmethod
    def of(assembly: Assembly, kept_defaults: dict[str, Any]) -> "Record":
        mamba = assembly.llm.mamba_function() if isinstance(assembly.llm, DecoderBlueprint) else None
        return Record(VERSION, installed_libraries(), assembly.pinned.day.isoformat(), mamba, kept_defaults)

    @staticmethod
    def read(run: Path) -> "Record | None":
        """None for a run of format 2."""
        try:
            return Record(**json.loads((run / RECORD).read_bytes()))
        except FileNotFoundError:
            return None
        except (OSError, ValueError, TypeError) as error:
            raise MotleyError(f"{run / RECORD}: is damaged: {first_line(error)}") from None

    def write(self, run: Path) -> None:
        durable.replace(run / RECORD, json.dumps(asdict(self), indent=2) + "\n")

    def other_libraries(self) -> list[str]:
        """`transformers 5.17.0 → 5.27.1`, for each that is not the version that the run trained with."""
        now = installed_libraries()
        return [f"{name} {then} → {now[name]}" for name, then in self.libraries.items() if now.get(name, then) != then]


def is_record(file: Path) -> bool:
    """A user may have a file of that name too."""
    try:
        with file.open("rb") as stream:
            return stream.read(32).split()[:2] == [b"{", b'"motley":']
    except OSError:
        return False


def installed_libraries() -> dict[str, str]:
    return {name: version(name) for name in LIBRARIES}


def copies(run: Path) -> dict[str, Path]:
    """By module."""
    return {folder.name: folder for folder in (run / MODELS).glob("[!.]*") if folder.is_dir()}


def pinned_by(run: Path) -> Pinned:
    record = Record.read(run)
    if record is None:
        return Pinned(day=migration.day_of(run))
    return Pinned(copies(run), record.mamba, date.fromisoformat(record.day))


def _descriptions(module: str, folder: Path) -> dict[str, bytes]:
    """By name. The settings for generation are in, since exports carry them."""
    patterns = MODEL_FILES + TOKENIZER_FILES if module == LLM else MODEL_FILES
    files = {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}
    return {file.name: file.read_bytes() for file in sorted(files)}


def copy_descriptions(run: Path, assembly: Assembly) -> None:
    for module, source in assembly.sources().items():
        folder, wanted = run / MODELS / module, _descriptions(module, source.folder)
        present = _descriptions(module, folder)
        if present == wanted:
            continue
        # A first copy gets its name only when it is whole. A later one changes file by file, and is compared again.
        target = folder if present else durable.draft_of(folder)
        if not present:
            shutil.rmtree(target, ignore_errors=True)
            target.mkdir(parents=True)
        for name, content in wanted.items():
            durable.replace(target / name, content)
        for name in present.keys() - wanted.keys():
            (target / name).unlink()
        target.rename(folder)
        durable.sync(folder.parent)


def edits(module: str, copy: Path, folder: Path) -> Iterator[str]:
    """How a model's folder differs from a run's copy, in files that can change the result."""
    before, now = _descriptions(module, copy), _descriptions(module, folder)
    for name in sorted({*before, *now} - {"generation_config.json"}):
        if name not in before or name not in now:
            yield f"{folder / name} is {'new' if name in now else 'gone'}"
        elif before[name] != now[name] and (how := _difference(before[name], now[name])) is not None:
            yield f"{folder / name} has been edited{how}"


def _difference(before: bytes, now: bytes) -> str | None:
    """None for JSON that is only laid out another way."""
    try:
        old, new = dict(json.loads(before)), dict(json.loads(now))
    except (ValueError, TypeError):
        return ""
    keys = [key for key in {**old, **new} if old.get(key) != new.get(key) and key != "transformers_version"]
    return f", in {', '.join(keys[:LISTED_KEYS])}" if keys else None


def descriptions_digest(assembly: Assembly) -> str:
    """For ranks to compare."""
    digest = hashlib.sha256()
    for module, source in assembly.sources().items():
        for name, content in _descriptions(module, source.folder).items():
            digest.update(name.encode() + content)
    return digest.hexdigest()
