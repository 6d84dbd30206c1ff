"""One step with a row for each rank, as a Chrome trace: the JSON format that Perfetto opens."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from motley.recipe.schema import LLM
from motley.schedule import actions
from motley.schedule.topology import Topology

# What a rank works on, beside the LLM's passes.
ENCODERS = "encoders"
COMMUNICATION = "communication"
UPDATE = "update"

# What a rank waits for.
DATA = "data"
EXCHANGE = "exchange"  # an encoder's features, or their gradients
PIPELINE = "pipeline"  # another stage: the bubble
REPLICAS = "replicas"  # a slower replica
WAITS = (DATA, EXCHANGE, PIPELINE, REPLICAS)

PROCESS_ID = 1
FIRST_THREAD_ID = 2  # to Perfetto, 0 is the idle task, and 1 would be the process's main thread


class TimeSpan(NamedTuple):
    """An interval of one rank's time, in seconds."""

    what: actions.Action | str  # an action, `UPDATE`, or one of `WAITS`
    start: float
    end: float


def trace_text(spans: Sequence[Sequence[TimeSpan]], topology: Topology, title: str) -> str:
    """The trace, with one event on each line. `spans` is by rank. A wait may lie within an action."""
    events = ",\n".join(json.dumps(event, separators=(",", ":")) for event in _trace_events(spans, topology, title))
    other_data = json.dumps({"title": title})
    return f'{{"displayTimeUnit":"ms","otherData":{other_data},"traceEvents":[\n{events}\n]}}\n'


def _trace_events(spans: Sequence[Sequence[TimeSpan]], topology: Topology, title: str) -> Iterator[dict[str, Any]]:
    """In the format's terms, phase M is metadata, and phase X an event with a duration."""
    origin = min((span.start for rank_spans in spans for span in rank_spans), default=0.0)
    yield {"ph": "M", "pid": PROCESS_ID, "name": "process_name", "args": {"name": title}}
    for rank, rank_spans in enumerate(spans):
        thread = {"pid": PROCESS_ID, "tid": FIRST_THREAD_ID + rank}
        label = f"rank {rank}: {_modules_on(rank, topology)}"
        yield {"ph": "M", **thread, "name": "thread_name", "args": {"name": label}}
        yield {"ph": "M", **thread, "name": "thread_sort_index", "args": {"sort_index": rank}}
        for span in sorted(rank_spans, key=lambda span: (span.start, -span.end)):
            # Both ends are rounded, and not the duration, so that nested spans still nest.
            start_us = round(1e6 * (span.start - origin))
            end_us = round(1e6 * (span.end - origin))
            yield {"ph": "X", **thread, "ts": start_us, "dur": end_us - start_us, **_name_and_category(span.what)}


def _modules_on(rank: int, topology: Topology) -> str:
    labels = []
    for name, grid in topology.grids().items():
        coord = grid.coord(rank)
        if coord is not None:
            labels.append(f"{name} stage {coord.pp}" if grid.pp > 1 else name)
    return ", ".join(labels)


def _name_and_category(what: actions.Action | str) -> dict[str, Any]:
    if isinstance(what, str):
        if what in WAITS:
            return {"name": f"Wait: {what}", "cat": "wait"}
        return {"name": "Update", "cat": UPDATE}
    kind = type(what).__name__
    details = asdict(what)
    if isinstance(what, actions.StageAction):
        return {"name": f"{kind} {what.microbatch}", "cat": kind.lower(), "args": details}
    if isinstance(what, actions.WaveAction):
        category = COMMUNICATION if isinstance(what, actions.ExchangeAction) else ENCODERS
        return {"name": f"{kind} {what.encoder} {what.wave}", "cat": category, "args": details}
    module = what.module if isinstance(what, actions.Finish) else LLM
    return {"name": f"{kind} {module}", "cat": COMMUNICATION, "args": details}
