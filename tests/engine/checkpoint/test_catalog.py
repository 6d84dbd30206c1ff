"""What a rank holds and opens to resume, as the ranks that saved grow in number."""

import pickle
from functools import partial
from pathlib import Path

import pytest
import safetensors
import torch

from motley import recipe as recipes
from motley.engine.checkpoint import catalog
from motley.engine.checkpoint.catalog import Catalog, Summary
from motley.engine.checkpoint.format import Checkpoint
from motley.engine.checkpoint.pieces import Pieces, write_pieces
from motley.engine.checkpoint.resuming import last_good
from motley.engine.logging.reporter import Silent
from motley.engine.runtime import launch
from motley.engine.runtime.world import join
from motley.models import source
from motley.schedule.topology import share
from tests.runs import train

RANKS = 128


def note_opened_files(set_attribute):
    opened = []

    def safe_open(path, framework):
        opened.append(Path(path).name)
        return safetensors.safe_open(path, framework)

    for module in (catalog, source):
        set_attribute(module, "safe_open", safe_open)
    return opened


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A hundred tensors of three shapes, sharded by rows. The shards are uneven, and some are empty."""
    folder = tmp_path_factory.mktemp("pieces")
    shapes = [(2 * RANKS, 3), (RANKS + 5, 4), (7, 2)]
    tensors = {f"layers.{number}.weight": torch.randn(shapes[number % 3]) for number in range(100)}
    for rank in range(RANKS):
        pieces = []
        for name, tensor in tensors.items():
            rows = share(len(tensor), RANKS, rank)
            box = slice(rows.start, rows.stop), slice(0, tensor.shape[1])
            pieces.append((name, box, tensor[box]))
        write_pieces(folder, f"weights-{rank:05}", pieces)
    return tensors, sorted(folder.iterdir())


def test_a_read_opens_only_the_files_that_overlap_its_box(saved, monkeypatch):
    tensors, files = saved
    pieces = Pieces.of(files)
    assert pieces.shapes() == {name: tensor.shape for name, tensor in tensors.items()}
    opened = note_opened_files(monkeypatch.setattr)
    box = slice(21, 26), slice(1, 3)
    assert torch.equal(pieces.read("layers.3.weight", box), tensors["layers.3.weight"][box])
    assert sorted(opened) == [file.name for file in files[10:13]]


def test_a_further_file_adds_its_few_boxes_to_the_catalog_and_not_its_many_tensors(saved):
    _, files = saved
    summaries = [Summary.of(file) for file in files]
    half, whole = (len(pickle.dumps(Catalog(summaries[:count]))) for count in (RANKS // 2, RANKS))
    assert (whole - half) / (RANKS // 2) < len(str(files[0])) + 100


def files_opened_to_resume(recipe, launch_info):
    """By each rank, until it knows where every piece lies."""
    opened = note_opened_files(setattr)
    with join(recipe.train, launch_info) as world:
        checkpoint, _ = last_good(Path(recipe.output), Silent(), world)
        shapes = checkpoint.weights.shapes() | checkpoint.optimizer_state.shapes()
        return world.gather((opened, shapes))


def test_the_ranks_share_out_the_headers(recipe):
    run = train(recipe, "train.steps=1", nproc=4)
    checkpoint = Checkpoint.latest(run.output)
    by_rank = launch.launch(partial(files_opened_to_resume, recipes.load(recipe)), 4, None)
    assert len(checkpoint.files) == 8
    for rank, (opened, shapes) in enumerate(by_rank):
        assert shapes == Pieces.of(checkpoint.files).shapes()
        if rank:  # the first also reads the names, from one file of each kind
            assert len(opened) == 2
