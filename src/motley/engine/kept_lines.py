"""What `score` and `generate` take over from a command that was stopped."""

import numpy as np

from motley import plugins
from motley.data.index.reader import Index
from motley.engine.inference import WeightSources
from motley.engine.logging.reporter import Reporter
from motley.engine.prediction_file import Kept, PredictionFile
from motley.engine.rank import Rank
from motley.engine.stamps import model_stamp, row_stamps
from motley.errors import counted


def kept_lines(
    file: PredictionFile | None, index: Index, rank: Rank, sources: WeightSources, settings: object, reporter: Reporter
) -> Kept:
    """`settings` are those of the command that change a line. All ranks call this, and the first has the `file`."""
    world = rank.world
    assembly = rank.job.assembly

    def stamp_of_all_rows() -> str:
        model = model_stamp(assembly, sources.checkpoint, sources.pretrained, world)
        return ascii((model, plugins.code_digests(assembly.recipe.plugins), settings))

    def resume(stamps: np.ndarray) -> Kept:
        assert file is not None
        kept = file.resume(stamps, skips=assembly.recipe.data.on_bad_sample == "skip")
        if kept.rows:
            reporter.note(f"Going on after the {counted(kept.rows, 'row')} in {file.partial}")
        elif file.partial.exists():
            reporter.note(f"Starting over: {file.partial} has no line for this model, these settings and this data")
        return kept

    stamps = row_stamps(index, world.on_first(stamp_of_all_rows), world)
    return world.on_first(lambda: resume(stamps))
