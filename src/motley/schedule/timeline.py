"""One step with a row for each rank, as a trace in the JSON format that Perfetto opens."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

from motley.recipe.schema import LLM
from motley.schedule import actions
from motley.schedule.topology import Topology

# What time goes to, beside the LLM's passes.
ENCODERS, TALK, UPDATE = "encoders", "communication", "update"
DATA, EXCHANGE, PIPELINE, REPLICAS = WAITS = ("data", "exchange", "pipeline", "replicas")


class Span(NamedTuple):
    what: actions.Action | str  # the update, or one of the waits
    start: float  # seconds
    end: float


def trace_text(spans: Sequence[Sequence[Span]], topology: Topology, title: str) -> str:
    """`spans` is by rank. A wait may lie within an action."""
    events = ",\n".join(json.dumps(event, separators=(",", ":")) for event in _events(spans, topology, title))
    return f'{{"displayTimeUnit":"ms","otherData":{json.dumps({"title": title})},"traceEvents":[\n{events}\n]}}\n'


def _events(spans: Sequence[Sequence[Span]], topology: Topology, title: str) -> Iterator[dict[str, Any]]:
    origin = min((span.start for row in spans for span in row), default=0.0)
    yield {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": title}}
    for rank, row in enumerate(spans):
        place = {"pid": 1, "tid": rank + 2}  # 0 is the idle task's, and 1 would be the process's main thread
        yield {"ph": "M", **place, "name": "thread_name", "args": {"name": f"rank {rank}: {_holds(topology, rank)}"}}
        yield {"ph": "M", **place, "name": "thread_sort_index", "args": {"sort_index": rank}}
        for what, start, end in sorted(row, key=lambda span: (span.start, -span.end)):
            begin, finish = (round(1e6 * (moment - origin)) for moment in (start, end))  # whole, so that they nest
            yield {"ph": "X", **place, "ts": begin, "dur": finish - begin, **_described(what)}


def _holds(topology: Topology, rank: int) -> str:
    seats = ((name, grid, grid.coord(rank)) for name, grid in topology.grids().items())
    return ", ".join(f"{name} stage {coord.stage}" if grid.pp > 1 else name for name, grid, coord in seats if coord)


def _described(what: actions.Action | str) -> dict[str, Any]:
    if isinstance(what, str):
        return {"name": f"Wait: {what}", "cat": "wait"} if what in WAITS else {"name": "Update", "cat": UPDATE}
    kind, details = type(what).__name__, {field.name: getattr(what, field.name) for field in fields(what)}
    if isinstance(what, actions.StageAction):
        return {"name": f"{kind} {what.microbatch}", "cat": kind.lower(), "args": details}
    if isinstance(what, actions.WaveAction):
        category = TALK if isinstance(what, actions.ExchangeAction) else ENCODERS
        return {"name": f"{kind} {what.encoder} {what.wave}", "cat": category, "args": details}
    return {"name": f"{kind} {details.get('module', LLM)}", "cat": TALK, "args": details}
