"""The columns that Motley reads from a row, each with its spellings. Of several in one row, the first counts."""

import re
from functools import lru_cache

COLUMNS = {
    "messages": ("messages", "conversations", "conversation"),
    "texts": ("texts",),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "prompt": ("prompt", "query", "question", "instruction", "problem"),
    "input": ("input",),
    "completion": ("completion", "response", "answer", "output"),
    "answers": ("answers",),
    "chosen": ("chosen", "chosen_response", "preferred_output"),
    "rejected": ("rejected", "rejected_response", "rejected_messages", "non_preferred_output"),
    "advantage": ("advantage", "advantages"),
    "logprobs": ("logprobs", "old_logprobs"),
    "desirable": ("desirable", "kto_tag"),
    "reasoning_content": ("reasoning_content", "thinking"),
    "tools": ("tools", "functions"),
    "text": ("text", "caption", "captions", "transcription", "transcript", "sentence"),
    "image": ("images", "image", "image_path", "image_paths", "image_base64", "image_url", "image_urls"),
    "audio": ("audios", "audio", "audio_path", "audio_paths", "audio_base64", "audio_url"),
    "audio_filepath": ("audio_filepath",),
    "offset": ("offset",),
    "duration": ("duration",),
    "start": ("start", "start_time", "begin_time"),
    "end": ("end", "end_time"),
    "file_name": ("file_name", "file_names"),
    "video": ("videos", "video"),
    "video_path": ("video_path", "video_paths"),
    "video_start": ("video_start",),
    "video_end": ("video_end",),
    "fps": ("sample_fps", "fps", "frame_rate"),
}
KNOWN = frozenset(name for names in COLUMNS.values() for name in names)
NUMBERED_MEDIUM = re.compile(r"(image|video|audio)_?(\d{1,4})")  # a column such as `image_2`
JOINABLE = ("system", "prompt", "input", "completion", "reasoning_content", "text")  # may be made of several columns
JOIN_PIECES = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")  # a doubled brace, or a column's name in braces


@lru_cache(maxsize=2**12)
def column_name(written: str) -> str:
    """The standard spelling of a column's name: `File Name`, `file-name` and `fileName` are all `file_name`."""
    without_camel_case = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", written)
    words = re.findall(r"[^\s\ufeff_-]+", without_camel_case)
    return "_".join(words).lower()


@lru_cache(maxsize=2**8)
def joined_columns(written: str) -> tuple[str, ...]:
    """The columns of a join, such as `{question}\\n{choices}`. There are none in a plain column's name."""
    return tuple(column_name(piece[1]) for piece in JOIN_PIECES.finditer(written) if piece[1])


def named_columns(written: str) -> tuple[str, ...]:
    """The columns that a value of `data.columns` reads."""
    return joined_columns(written) or (column_name(written),)
