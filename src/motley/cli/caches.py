"""What `motley cache` prints."""

from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime
from typing import TYPE_CHECKING, Any

from rich import box
from rich.table import Column, Table
from rich.text import Text

from motley.cli.results import plain_console
from motley.errors import counted, in_bytes, printable

if TYPE_CHECKING:
    from motley.tasks.cache import CacheEntry

SECONDS = {"day": 86_400, "hour": 3600, "minute": 60}


def entry_json(entry: "CacheEntry") -> dict[str, Any]:
    return asdict(entry) | {"path": str(entry.path), "last_used": entry.last_used.isoformat(timespec="seconds")}


def show_entries(entries: Sequence["CacheEntry"], removing: bool) -> None:
    if not entries:
        print("Found no such indexes or features")
        return
    for folder in dict.fromkeys(entry.path.parent for entry in entries):
        size = Column("size", justify="right", no_wrap=True)
        table = Table("kind", size, "last used", Column("of", overflow="fold"), "", box=box.SIMPLE_HEAD)
        for entry in entries:
            if entry.path.parent == folder:
                about = Text(printable(entry.about))
                table.add_row(entry.kind, in_bytes(entry.bytes), _age(entry.last_used), about, Text(_state(entry)))
        print(printable(str(folder)))
        plain_console().print(table)
    if removing:
        print(f"Removed {in_bytes(sum(entry.bytes for entry in entries if entry.removed))}")
    else:
        print(f"{in_bytes(sum(entry.bytes for entry in entries))} in all; --remove removes what is listed")


def _age(moment: datetime) -> str:
    seconds = (datetime.now().astimezone() - moment).total_seconds()
    for unit, length in SECONDS.items():
        if seconds >= length:
            return f"{counted(int(seconds // length), unit)} ago"
    return "just now"


def _state(entry: "CacheEntry") -> str:
    if entry.problem:
        return f"not removed: {entry.problem}"
    if entry.in_use:
        return "in use"
    return "removed" if entry.removed else ""
