"""Writing a file that a command was asked for, without overwriting one of the user's."""

from pathlib import Path

from motley import durable
from motley.errors import MotleyError

HEAD_BYTES = 4096


def check_replaceable(key: str, file: Path, signature: str) -> None:
    """Refuses an existing file, unless its beginning holds the `signature` that Motley's files of its kind have."""
    try:
        if not file.is_file():
            return
        with file.open("rb") as stream:
            head = stream.read(HEAD_BYTES)
    except (OSError, ValueError) as error:
        raise _cannot_write(key, file, error) from None
    if head and signature.encode() not in head:
        raise MotleyError(f"{key}: {file} was not written by this command and would be overwritten; move it away")


def write_file(key: str, file: Path, text: str, signature: str) -> None:
    """Writes `text`, whose beginning holds the `signature`. `key` is the flag that errors name."""
    check_replaceable(key, file, signature)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        durable.replace(file, text.encode(errors="backslashreplace"))
    except (OSError, ValueError) as error:
        raise _cannot_write(key, file, error) from None


def _cannot_write(key: str, file: Path, error: Exception) -> MotleyError:
    return MotleyError(f"{key}: cannot write {file}: {getattr(error, 'strerror', error)}")
