"""Media on the web, fetched once into the cache. No message or file name holds an address's secrets."""

import hashlib
import io
import os
from http import HTTPStatus
from pathlib import Path

import requests
from requests.adapters import HTTPAdapter
from urllib3 import Retry
from urllib3.exceptions import HTTPError

from motley.data import limits
from motley.data.problems import BadSample
from motley.errors import redacted

TIMEOUT = 30  # seconds that a download may stall
CHUNK_BYTES = 2**20
RETRIES = Retry(
    total=4,
    backoff_factor=0.25,
    status_forcelist=(408, 429, 500, 502, 503, 504),
    retry_after_max=120,
    raise_on_status=False,
)


def download(address: str, folder: Path) -> Path:
    """The address's file in `folder`, which is fetched unless it is there already."""
    file = folder / hashlib.sha256(address.encode(errors="replace")).hexdigest()
    if file.exists():
        return file
    try:
        content = _fetch(address)
    except (OSError, ValueError, HTTPError) as error:
        raise BadSample("failed download", f"{redacted(address)}: {_cause(error)}") from None
    folder.mkdir(parents=True, exist_ok=True)
    draft = file.with_suffix(f".{os.getpid()}")
    draft.write_bytes(content)
    draft.replace(file)
    return file


def _fetch(address: str) -> bytes:
    """The adapter retries until a response's header has arrived, and this loop if its body then breaks off."""
    retries = RETRIES
    with requests.Session() as session:
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=RETRIES))
        while True:
            with session.get(address, stream=True, timeout=TIMEOUT) as response:
                response.raise_for_status()
                try:
                    return _body(response, redacted(address))
                except HTTPError as error:
                    retries = retries.increment("GET", error=error)
            retries.sleep()


def _body(response: requests.Response, name: str) -> bytes:
    limits.check_media_bytes(response.raw.length_remaining or 0, name)
    body = io.BytesIO()
    for chunk in response.raw.stream(CHUNK_BYTES, decode_content=True):
        body.write(chunk)
        limits.check_media_bytes(body.tell(), name)
    return body.getvalue()


def _cause(error: Exception) -> str:
    """Why a download failed, in Motley's own words, since the libraries' messages quote the whole address."""
    if isinstance(error, requests.HTTPError) and error.response is not None:
        status = error.response.status_code
        phrases = {known.value: known.phrase for known in HTTPStatus}
        return f"HTTP {status} {phrases.get(status, '')}".rstrip()
    causes: dict[type[Exception], str] = {
        requests.exceptions.SSLError: "its certificate was not accepted",
        requests.TooManyRedirects: "too many redirects",
        requests.ConnectionError: "the server could not be reached, or did not answer",
        ValueError: "it is no valid address",
    }
    return next((cause for kind, cause in causes.items() if isinstance(error, kind)), "the connection broke off")
