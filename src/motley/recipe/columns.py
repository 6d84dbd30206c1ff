"""The columns of a row that mean something, each with its spellings. Of several in one row, the first counts."""

import re
from functools import lru_cache

COLUMNS = {
    "messages": ("messages", "conversations", "conversation"),
    "texts": ("texts",),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "prompt": ("prompt", "query", "question", "instruction"),
    "input": ("input",),
    "completion": ("completion", "response", "answer", "output"),
    "text": ("text", "caption", "transcription", "transcript", "sentence"),
    "image": ("images", "image", "image_path"),
    "audio": ("audios", "audio", "audio_path"),
    "audio_filepath": ("audio_filepath",),
    "offset": ("offset",),
    "duration": ("duration",),
    "file_name": ("file_name", "file_names"),
    "video": ("videos", "video"),
}
KNOWN = frozenset(name for names in COLUMNS.values() for name in names)


@lru_cache(maxsize=2**12)
def column_name(written: str) -> str:
    """`File Name`, `file-name` and `fileName` are all `file_name`."""
    return "_".join(re.findall(r"[^\s\ufeff_-]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", written))).lower()
