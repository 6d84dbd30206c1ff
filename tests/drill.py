"""Kill one rank or all with SIGKILL at seeded random moments, and resume, until each run ends.

Every run must end with the undisturbed run's metrics, weights and optimizer state, bit for bit. Needs Linux.
"""

import argparse
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import motley
from motley.engine.checkpoint.format import Checkpoint, newest_first
from motley.engine.logging.metrics import read_metrics
from motley.engine.logging.reporter import Silent
from motley.errors import RankFailed
from tests import tiny

RANKS, STEPS = 3, 12
VICTIMS = {"one rank": 6, "all ranks": 3, "the launcher": 1}
MOMENTS = {"from the start": 1, "after a step": 2, "after a save began": 2}


def results(run):
    """The metrics, less those of time and memory."""
    lines = read_metrics(Path(run))
    measured = ("_s", "_gib", "_tflops", "utilisation")
    return [{name: value for name, value in line.items() if not name.endswith(measured)} for line in lines]


def wait_until(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.002)


def _state_and_parent(process):
    try:
        state, parent = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[:2]
    except OSError:
        return "Z", 0
    return state, int(parent)


def alive(process):
    return _state_and_parent(process)[0] != "Z"


def descendants(process):
    parents = {int(name): _state_and_parent(name)[1] for name in os.listdir("/proc") if name.isdigit()}
    family = [process]
    for member in family:
        family += [child for child, parent in parents.items() if parent == member]
    return family[1:]


def write_recipe(folder):
    """A hybrid with experts, on partly shared ranks, with prefetch and data workers, over three epochs."""
    llm, encoder = tiny.llm(folder / "llm", "nemotron_h", hybrid_override_pattern="ME*"), tiny.encoder(folder / "eye")
    data = tiny.ragged(folder / "data", tiny.IMAGE_COUNTS)
    recipe = tiny.recipe(
        llm, encoder, data, folder / "run", steps=STEPS, batch_size=3, save_every=2, keep_checkpoints=1
    )
    recipe["encoders"]["image"] |= {"train": "frozen", "prefetch": 1, "layout": {"ranks": "0-1"}}
    recipe["llm"]["layout"] = {"ranks": "1-2", "ep": 2}
    recipe["data"] |= {"shuffle": True, "workers": 1, "cache": str(folder / "cache")}
    return tiny.write_recipe(folder, recipe)


class Attempt:
    """One start of a run, and one kill unless the run ends first."""

    def __init__(self, recipe, run, rng, victims):
        self.recipe, self.run, self.ended, self.in_save = recipe, run, threading.Event(), None
        self.victim, self.moment = (rng.choices(list(odds), list(odds.values()))[0] for odds in (victims, MOMENTS))
        self.rank, self.share, self.skipped = rng.randrange(RANKS), rng.random(), rng.randrange(3)
        self.started, self.step = time.time(), max((int(f.name[5:]) for f in newest_first(run)), default=0)

    def _saving(self):
        with suppress(FileNotFoundError):
            return any(draft.stat().st_ctime > self.started for draft in self.run.glob("checkpoints/.step-*"))

    def _stepped(self):
        fresh = (self.run / "metrics.jsonl").exists() and (self.run / "metrics.jsonl").stat().st_mtime > self.started
        return fresh and len(read_metrics(self.run)) > self.step + self.skipped

    def _strike(self, targets, over):
        begun, within = {
            "from the start": (lambda: True, 2.0),
            "after a step": (self._stepped, 0.3),
            "after a save began": (self._saving, 0.05),
        }[self.moment]
        wait_until(lambda: over() or (targets() and begun()))
        time.sleep(self.share * within)
        for process in [] if over() else targets():
            with suppress(ProcessLookupError):
                self.in_save = bool(self._saving())
                os.kill(process, signal.SIGKILL)

    def finishes(self):
        return self._as_command() if self.victim == "the launcher" else self._from_here()

    def _from_here(self):
        def targets():
            ranks = sorted(process.pid for process in list(multiprocessing.process._children))
            return [] if len(ranks) < RANKS else ranks if self.victim == "all ranks" else [ranks[self.rank]]

        striker = threading.Thread(target=self._strike, args=(targets, self.ended.is_set))
        striker.start()
        try:
            motley.train(self.recipe, [f"output={self.run}"], nproc=RANKS, reporter=Silent())
        except RankFailed as error:
            assert "killed by SIGKILL" in str(error), error
            return False
        finally:
            self.ended.set()
            striker.join()
        self.in_save = None
        return True

    def _as_command(self):
        command = [sys.executable, "-m", "motley", "train", self.recipe, f"output={self.run}", f"--nproc={RANKS}"]
        environment, family = os.environ | {"TMPDIR": str(self.recipe.parent)}, set()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, env=environment) as launcher:

            def targets():
                time.sleep(0.005)
                family.update(descendants(launcher.pid))
                return [launcher.pid] if len(family) >= RANKS + 2 else []

            self._strike(targets, lambda: launcher.poll() is not None)
            launcher.wait()
            wait_until(lambda: not any(map(alive, family)), 20)
            assert launcher.returncode in (0, -signal.SIGKILL), launcher.stderr.read().decode()
        self.in_save = self.in_save if launcher.returncode else None
        return not launcher.returncode


def drill(folder, kills, seed, victims=VICTIMS, say=print):
    recipe, rng, counts = write_recipe(folder), random.Random(seed), Counter()
    undisturbed = motley.train(recipe, nproc=RANKS, reporter=Silent()).output
    while counts["kills"] < kills:
        run = folder / f"run-{counts['runs']}"
        while counts["kills"] < kills and not (attempt := Attempt(recipe, run, rng, victims)).finishes():
            counts.update(["kills", attempt.victim, *["during a save"] * attempt.in_save])
            say(f"kill {counts['kills']}: {attempt.victim}, {attempt.moment}, resumed at step {attempt.step}")
        motley.train(recipe, [f"output={run}"], nproc=RANKS, reporter=Silent())
        assert results(run) == results(undisturbed), run
        ours, theirs = (Checkpoint.latest(one) for one in (run, undisturbed))
        ours.verify()
        assert (ours.progress, list(ours.files.values())) == (theirs.progress, list(theirs.files.values())), run
        assert not list(run.glob("checkpoints/*.damaged*")), run
        counts["runs"] += 1
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print("Every run ended as the undisturbed one:", dict(drill(Path(scratch), options.kills, options.seed)))
