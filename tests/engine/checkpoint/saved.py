"""Which checkpoints a run has."""

from pathlib import Path

from motley.engine.checkpoint.format import newest_first


def steps_saved(run):
    return [int(folder.name[5:]) for folder in reversed(newest_first(Path(run)))]
