"""Which files a data set is made of."""

import glob
from collections.abc import Iterable
from pathlib import Path

from motley.data.media.locations import MEDIA_ENDINGS, stamp
from motley.data.sources.hub import hub_files
from motley.errors import MotleyError, either
from motley.recipe.schema import DataSet

KINDS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow", ".tar", ".tgz")
COMPRESSIONS = (".gz", ".bz2", ".xz")
PROSE = (".txt", ".text", ".md")
CAPTION_ENDINGS = frozenset(("txt", "text", "caption", "lab", "json"))  # of a file that stands beside a medium
DESCRIPTIONS = (
    "dataset_info.json",
    "dataset_infos.json",
    "dataset_dict.json",
    "state.json",
    "sizes.json",
    "_info.json",
)


def find_files(key: str, data: DataSet) -> list[Path]:
    """The files of a path, glob, folder or hub name, in a fixed order."""
    if data.on_hub:
        return hub_files(key, data)
    pattern = data.path
    matches = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern, recursive=True))
    if not matches:
        raise MotleyError(f"{key}: {'nothing matches' if glob.has_magic(pattern) else 'there is no file'} {pattern}")
    paths = [Path(match) for match in matches]
    if odd := next((path for path in paths if not path.is_dir() and not path.is_file()), None):
        raise MotleyError(f"{key}: {odd} is neither a file nor a folder")
    if captioned := next((path for path in paths if is_prose_name(path) and _has_medium_beside(path)), None):
        raise MotleyError(
            f"{key}: {captioned} may be the caption of the medium beside it; name their folder, or move it"
        )
    return list(dict.fromkeys(file for path in paths for file in (_inside(key, path) if path.is_dir() else [path])))


def is_prose_name(file: Path) -> bool:
    return _bare(file).suffix in PROSE


def files_within(folder: Path) -> list[Path]:
    """In a fixed order, with those of its folders, and without hidden ones."""
    files = (file for file in folder.rglob("*") if file.is_file())
    return sorted(file for file in files if not any(part.startswith(".") for part in file.relative_to(folder).parts))


def contents_stamp(path: Path) -> str:
    """It changes when a data file does, or any file in a folder of media and their texts."""
    return "".join(f"{file} {stamp(file)}\n" for file in files_within(path)) if path.is_dir() else stamp(path)


def _has_medium_beside(text: Path) -> bool:
    return any(text.with_suffix(f".{ending}").exists() for ending in MEDIA_ENDINGS)


def _has_captions(files: Iterable[Path]) -> bool:
    return any(file.suffix[1:].lower() in CAPTION_ENDINGS and _has_medium_beside(file) for file in files)


def _bare(file: Path) -> Path:
    return Path(file.stem.lower() if file.suffix.lower() in COMPRESSIONS else file.name.lower())


def _inside(key: str, folder: Path) -> list[Path]:
    """Its metadata file; or its data files; or the folder itself, if it holds media with their texts; or its texts."""
    try:
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "~$")))
    except OSError as error:
        raise MotleyError(f"{key}: the folder {folder} cannot be read: {error.strerror}") from None
    files = [
        file for file in entries if _bare(file).suffix in KINDS and file.name not in DESCRIPTIONS and file.is_file()
    ]
    if len(metadata := [file for file in files if _bare(file).stem == "metadata"]) > 1:
        raise MotleyError(f"{key}: {folder} has both {metadata[0].name} and {metadata[1].name}; name one of them")
    shards = {_bare(file).stem for file in files if _bare(file).suffix == ".tar"}
    beside = {name for stem in shards for name in (f"{stem}.parquet", f"{stem}_stats.json")}
    if not metadata and all(_has_captions([file]) for file in files) and _has_captions(files or files_within(folder)):
        return [folder]
    files = files or [file for file in entries if is_prose_name(file) and file.is_file()]
    if not files:
        inner = next((f"; name a folder in it, such as {entry}" for entry in entries if entry.is_dir()), "")
        raise MotleyError(f"{key}: the folder {folder} holds no {either((*KINDS, '.txt'))} file{inner}")
    return metadata or [file for file in files if file.name.lower() not in beside]
