"""Paths as users give them."""

import os
import re
from pathlib import Path

from motley.errors import MotleyError, redacted

_URL = re.compile(r"\s*[A-Za-z][A-Za-z0-9+.-]+:/")  # one slash, since `Path` turns s3://bucket into s3:/bucket


def is_url(text: str) -> bool:
    return _URL.match(text) is not None


def url_refusal(url: str) -> str:
    return f"{redacted(url.strip())} is a URL, and Motley takes only paths; mount or copy it, and give that path"


def local_path(key: str, path: str | os.PathLike[str]) -> Path:
    """Refuses a URL, which would otherwise name a local folder such as `s3:`. `key` is the flag or argument."""
    if is_url(os.fspath(path)):
        raise MotleyError(f"{key}: {url_refusal(os.fspath(path))}")
    return Path(path)
