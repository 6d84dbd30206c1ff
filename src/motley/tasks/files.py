"""A file that a command was asked to write."""

from pathlib import Path

from motley import durable
from motley.errors import MotleyError


def write_file(key: str, file: Path, text: str) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        durable.replace(file, text.encode(errors="backslashreplace"))
    except (OSError, ValueError) as error:
        raise MotleyError(f"{key}: cannot write {file}: {getattr(error, 'strerror', error)}") from None
