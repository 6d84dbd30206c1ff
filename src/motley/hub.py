"""Asking the Hugging Face hub once for a whole job. Thousands of ranks that each asked would be turned away."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from huggingface_hub import constants

from motley.locks import locked

Fetch = Callable[[], list[Path]]  # brings some files into the cache, and lists them
Relay = Callable[[str, Fetch], list[Path]]  # lists the files that the first rank has fetched under this name

_RELAY: ContextVar[Relay | None] = ContextVar("relay", default=None)
DOWNLOAD_SECONDS = 24 * 3600  # the longest that a rank waits for another's download


@contextmanager
def relayed(relay: Relay) -> Iterator[None]:
    """Inside, all ranks must fetch the same things, also those that they have: the others wait for the first."""
    token = _RELAY.set(relay)
    try:
        yield
    finally:
        _RELAY.reset(token)


def fetched_once(name: str, fetch: Fetch, fetch_alike: Callable[[list[Path]], list[Path]]) -> list[Path]:
    """The first rank calls `fetch`. Where its files are not to be seen, one rank fetches their like for the others."""
    relay = _RELAY.get()
    if relay is None:
        return fetch()
    files = relay(name, fetch)
    if all(map(Path.exists, files)):
        return files
    with ExitStack() as lock:
        with suppress(OSError):  # a cache that cannot be written to takes no download either
            lock.enter_context(locked(Path(constants.HF_HUB_CACHE, ".locks", "motley.lock"), DOWNLOAD_SECONDS))
        return files if all(map(Path.exists, files)) else fetch_alike(files)
