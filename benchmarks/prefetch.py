"""What encoder prefetch gains on one card, on the DENSE workload; and a profile of a step with and without it."""

import argparse
import gc
import gzip
import json
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import torch
from files import STEPS, WORKLOADS, speed, with_quick_weights
from torch.profiler import ProfilerActivity, profile

from motley import recipe as recipes
from motley.engine.logging.reporter import Silent
from motley.engine.prepare import prepare
from motley.engine.runtime.world import LaunchInfo, join
from motley.engine.trainer import Trainer
from motley.tasks.bench import timed_steps

COLUMNS = 200  # of the picture
Spans = list[tuple[float, float]]


def covered(spans: Spans) -> float:
    """The length of the union."""
    total, reached = 0.0, 0.0
    for start, end in sorted(spans):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total


def draw(streams: list[Spans], picture: Path) -> None:
    """A row for each stream, the busiest first. Each column is as dark as the stream was busy in it."""
    first, last = min(start for spans in streams for start, _ in spans), max(end for s in streams for _, end in s)
    edges, shapes = np.linspace(first, last, COLUMNS + 1), []
    for row, (label, spans) in enumerate(zip(("LLM", "encoder"), streams, strict=False)):
        starts, ends = np.array(spans).T
        busy = np.diff([(ends.clip(max=edge) - starts.clip(max=edge)).sum() for edge in edges]) / np.diff(edges)
        shapes.append(f'<text x="4" y="{24 + 30 * row}">{label}</text>')
        for column in np.flatnonzero(busy > 0.02):
            place = f'x="{70 + 4 * column}" y="{8 + 30 * row}" width="4" height="24"'
            shapes.append(f'<rect {place} fill="#2563eb" opacity="{busy[column]:.2f}"/>')
    shapes.append(f'<text x="70" y="82">0</text><text x="{4 * COLUMNS}" y="82">{(last - first) / 1e3:,.0f} ms</text>')
    size = f'width="{74 + 4 * COLUMNS}" height="90"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14">'
    picture.write_text(f'{opening}<rect {size} fill="white"/>{"".join(shapes)}</svg>\n')


def summarise(trace: Path) -> dict[str, object]:
    """Milliseconds of one step: with any kernel running, with kernels of two streams at once, and by kernel."""
    streams: dict[int, Spans] = defaultdict(list)
    kernels: Counter[str] = Counter()
    for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]:
        if event.get("cat") == "kernel":
            streams[event["args"]["stream"]].append((event["ts"], event["ts"] + event["dur"]))
            kernels[event["name"][:90]] += event["dur"]
    draw(sorted(streams.values(), key=covered, reverse=True), trace.with_suffix("").with_suffix(".svg"))
    spans = [span for stream in streams.values() for span in stream]
    busy, by_stream = covered(spans), sorted(map(covered, streams.values()))
    return {
        "step_ms": round((max(end for _, end in spans) - min(spans)[0]) / 1e3, 1),
        "busy_ms": round(busy / 1e3, 1),
        "by_stream_ms": [round(time / 1e3, 1) for time in by_stream],
        "overlapped_ms": round((sum(by_stream) - busy) / 1e3, 1),
        "kernels_ms": {name: round(time / 1e3, 1) for name, time in kernels.most_common(30)},
    }


@with_quick_weights
def measure(recipe: Path, overrides: list[str], trace: Path) -> dict[str, object]:
    job, _ = prepare(recipes.load(recipe, overrides), 1, Silent())
    with join(job.recipe.train, LaunchInfo()) as world:
        trainer = Trainer(job, world, Silent())
        torch.cuda.reset_peak_memory_stats()
        with trainer.feed() as feed:
            steps = timed_steps(trainer, feed, STEPS)
            # Profiling the host too would slow it, until the card waited for it.
            with profile(activities=[ProfilerActivity.CUDA]) as profiler:
                trainer.step(next(feed), feed)
                torch.cuda.synchronize()
    profiler.export_chrome_trace(str(trace))
    return {
        "overrides": overrides,
        **speed(steps),
        "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1),
        "card": torch.cuda.get_device_name(),
        **summarise(trace),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="of the recipe")
    parser.add_argument("--depths", nargs="+", type=int, default=[0, 2])
    parser.add_argument("--traces", type=Path, default=Path(), help="folder for the traces, which Perfetto opens")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        recipe = WORKLOADS["dense"].write(Path(folder), STEPS + 2)  # one to profile, and one for it to prefetch from
        for depth in args.depths:
            overrides = [*args.overrides, f"encoders.image.prefetch={depth}"]
            print(json.dumps(measure(recipe, overrides, args.traces / f"prefetch-{depth}.json.gz")), flush=True)
            gc.collect()


if __name__ == "__main__":
    main()
