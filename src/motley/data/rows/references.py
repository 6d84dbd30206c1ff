"""References to media, however a row spells them: paths, addresses, embedded bytes and arrays of samples."""

import io
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from motley.data.media.locations import data_uri, looks_like_media
from motley.data.media.modalities import MODALITIES
from motley.data.problems import BadSample
from motley.data.rows import cells
from motley.data.rows.keys import Keys, is_empty, is_harmless
from motley.errors import excerpt

# The keys under which an object may hold its medium. Of several, the first counts.
PAYLOADS = (
    "bytes",
    *(name for modality in MODALITIES.values() for name in modality.part_types),
    "url",
    "path",
    *(f"{kind}_path" for kind in MODALITIES),
    "value",
    "content",
    "src",
)


class ReferenceReader:
    def __init__(self, ignored: Collection[str] = (), report: Callable[[Keys], None] = lambda keys: None) -> None:
        """`report` is given each object that has been read, to account for the keys that are left in it."""
        self.ignored = ignored
        self.report = report

    def all_of(self, value: Any) -> list[str]:
        """The references in a cell that holds one medium or a list of them."""
        entries = [entry for entry in cells.as_list(cells.decoded(value)) if not is_empty(entry)]
        return [reference for reference in map(self.one, entries) if reference and reference.strip()]

    def one(self, entry: Any) -> str | None:
        """The reference in a text or an object, or None if that holds nothing."""
        if isinstance(entry, str) and not cells.SURROGATE.search(entry):
            return entry
        if not isinstance(entry, dict):
            raise BadSample("not a media reference", f"expected a path, got {excerpt(entry)}")
        keys = Keys(entry, self.ignored)
        keys.take("type")
        reference = self.take(keys)
        self.finish(keys, found=reference is not None)
        return reference

    def finish(self, keys: Keys, found: bool) -> None:
        """Accounts for the keys that are left in an object, of which one may be the medium that was not found."""
        if not found and any(_may_be_reference(name, value) for name, value in keys.unread.items()):
            raise BadSample("not a media reference", f"expected `path`, `url` or `bytes`; it has {list(keys.values)}")
        self.report(keys)

    def take(self, keys: Keys) -> str | None:
        """Takes the keys that hold or name an object's medium."""
        reference: str | None
        if isinstance(keys.values.get("data"), str):
            encoded = keys.take("data")
            reference = encoded if encoded.startswith("data:") else f"data:;base64,{encoded}"
        elif "array" in keys.values:
            reference = _as_wav(keys.take("array"), keys.take("sampling_rate"))
        elif keys.first(*PAYLOADS):
            reference = self.one(keys.take(*PAYLOADS))
        elif isinstance(keys.values.get("source"), dict):  # as in Anthropic's API
            reference = self.one(keys.take("source"))
        else:
            return None
        # These say where embedded bytes once came from, and what they claim to be.
        for name in ("path", "url", "media_type", "mime_type"):
            keys.take(name)
        return reference


def reference_of(entry: Any) -> str | None:
    """The reference to a medium that is given outside any row."""
    return ReferenceReader().one(entry)


def _may_be_reference(name: str, value: Any) -> bool:
    return not is_harmless(name) or looks_like_media(value)


def _as_wav(samples: Any, rate: Any) -> str:
    import soundfile

    file = io.BytesIO()
    try:
        wave = np.asarray(samples, dtype=np.float32)
        if wave.ndim == 2 and wave.shape[0] < wave.shape[1]:  # [channels, frames]
            wave = wave.T
        soundfile.write(file, wave, int(rate), "FLOAT", format="WAV")
    except (TypeError, ValueError, OverflowError, IndexError, soundfile.SoundFileError):
        raise BadSample("unreadable audio", "`array` must hold numbers, with a `sampling_rate` beside it") from None
    return data_uri(file.getvalue())
