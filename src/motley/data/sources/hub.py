"""Data sets of the Hugging Face hub, through the optional `datasets` library."""

from functools import partial
from pathlib import Path

from motley import hub
from motley.errors import MotleyError, either, first_line
from motley.recipe.schema import DataSet

SPLITS = {"data.train": ("train",), "data.eval": ("validation", "test"), "--data": ("test", "validation")}


def hub_files(key: str, data: DataSet) -> list[Path]:
    """The Arrow files in the library's own cache, fetched if need be."""
    fetch = partial(_fetch, key, data)
    return hub.fetched_once(f"{key} {data.path} {data.subset} {data.split}@{data.revision}", fetch, lambda _: fetch())


def _fetch(key: str, data: DataSet) -> list[Path]:
    no_file = f"{key}: {data.path} is no file or folder"
    try:
        import datasets
    except ImportError:
        raise MotleyError(f"{no_file}. If it is on the hub, run: pip install 'motley-train[datasets]'") from None
    try:
        splits = datasets.load_dataset(data.path, data.subset, revision=data.revision)
    except Exception as error:  # the client lets its transport's own exceptions through
        raise MotleyError(f"{no_file}, and could not be had from the Hugging Face hub: {first_line(error)}") from None
    wanted = (data.split,) if data.split else SPLITS[key]
    split = next((name for name in wanted if name in splits), None)
    if split is None:
        raise MotleyError(f"{key}: {data.path} has no split {either(wanted)}; set `split` to {either(splits)}")
    return [Path(file["filename"]) for file in splits[split].cache_files]
