"""Which files a data set is made of."""

import glob
from pathlib import Path

from motley.data.media.locations import MEDIA_ENDINGS, stamp
from motley.data.sources.hub import hub_files
from motley.errors import MotleyError, either
from motley.recipe.schema import DataSet

DATA_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow", ".tar", ".tgz")
COMPRESSIONS = (".gz", ".bz2", ".xz")
PROSE_SUFFIXES = (".txt", ".text", ".md")
CAPTION_ENDINGS = frozenset(("txt", "text", "caption", "lab", "json"))  # of a file that stands beside a medium
# Files that libraries write beside a data set, and that hold no rows.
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
        problem = "nothing matches" if glob.has_magic(pattern) else "there is no file"
        is_count = key == "data.eval" and Path(pattern).name.isdigit()
        hint = "; to hold out some of data.train, give a share such as 0.05" if is_count else ""
        raise MotleyError(f"{key}: {problem} {pattern}{hint}")
    files = []
    for path in map(Path, matches):
        if path.is_dir():
            files += _files_of_folder(key, path)
        elif not path.is_file():
            raise MotleyError(f"{key}: {path} is neither a file nor a folder")
        elif is_prose_name(path) and _has_medium_beside(path):
            problem = "may be the caption of the medium beside it; name their folder, or move it"
            raise MotleyError(f"{key}: {path} {problem}")
        else:
            files.append(path)
    return list(dict.fromkeys(files))


def is_prose_name(file: Path) -> bool:
    return _unpacked_name(file).suffix in PROSE_SUFFIXES


def files_within(folder: Path) -> list[Path]:
    """The files of a folder and of those in it, in a fixed order, and without hidden ones."""

    def is_hidden(file: Path) -> bool:
        return any(part.startswith(".") for part in file.relative_to(folder).parts)

    return sorted(file for file in folder.rglob("*") if file.is_file() and not is_hidden(file))


def contents_stamp(path: Path) -> str:
    """A text that changes when a data file does, or any file in a folder of media and their texts."""
    if not path.is_dir():
        return stamp(path)
    return "".join(f"{file} {stamp(file)}\n" for file in files_within(path))


def _has_medium_beside(text: Path) -> bool:
    return any(text.with_suffix(f".{ending}").exists() for ending in MEDIA_ENDINGS)


def _is_caption(file: Path) -> bool:
    return file.suffix[1:].lower() in CAPTION_ENDINGS and _has_medium_beside(file)


def _unpacked_name(file: Path) -> Path:
    """A file's name in lower case, without the suffix of its compression."""
    return Path(file.stem.lower() if file.suffix.lower() in COMPRESSIONS else file.name.lower())


def _is_data_file(file: Path) -> bool:
    return _unpacked_name(file).suffix in DATA_SUFFIXES and file.name not in DESCRIPTIONS and file.is_file()


def _files_of_folder(key: str, folder: Path) -> list[Path]:
    """A folder's metadata file; or its data files; or itself, if it holds media with their texts; or its texts."""
    try:
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "~$")))
    except OSError as error:
        raise MotleyError(f"{key}: the folder {folder} cannot be read: {error.strerror}") from None
    data_files = list(filter(_is_data_file, entries))
    metadata = [file for file in data_files if _unpacked_name(file).stem == "metadata"]
    if len(metadata) > 1:
        raise MotleyError(f"{key}: {folder} has both {metadata[0].name} and {metadata[1].name}; name one of them")
    if metadata:
        return metadata
    if not all(map(_is_caption, data_files)):
        return _without_shard_reports(data_files)
    if data_files or any(map(_is_caption, files_within(folder))):
        return [folder]
    if texts := [file for file in entries if is_prose_name(file) and file.is_file()]:
        return texts
    hint = next((f"; name a folder in it, such as {entry}" for entry in entries if entry.is_dir()), "")
    raise MotleyError(f"{key}: the folder {folder} holds no {either((*DATA_SUFFIXES, '.txt'))} file{hint}")


def _without_shard_reports(files: list[Path]) -> list[Path]:
    """img2dataset writes `00000.parquet` and `00000_stats.json` beside `00000.tar`, which has all the samples."""
    shards = [name.stem for name in map(_unpacked_name, files) if name.suffix == ".tar"]
    reports = {name for stem in shards for name in (f"{stem}.parquet", f"{stem}_stats.json")}
    return [file for file in files if file.name.lower() not in reports]
