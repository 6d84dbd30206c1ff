"""However many ranks a job has, the hub is asked once for each cache."""

import shutil
from collections import Counter
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest

from motley.engine.logging.reporter import Silent
from motley.engine.runtime.launch import launch
from motley.engine.runtime.start import Start
from motley.engine.runtime.world import join
from motley.errors import MotleyError
from motley.models.source import Source
from motley.recipe import Train

COMMIT = "c" * 40


def find_a_model(published, folder, machines, launch_info):
    """Each machine sees a cache of its own under one path. Returns each rank's outcome, and its requests."""
    machine = folder / f"machine {launch_info.rank * machines // launch_info.size}"
    machine.mkdir(exist_ok=True)
    requests = []

    def snapshot_download(name, revision, allow_patterns, **_):
        requests.append(revision)
        if published is None:
            raise ConnectionError("no route")
        snapshot = Path("cache", COMMIT)
        snapshot.mkdir(parents=True, exist_ok=True)
        for file in (file for pattern in allow_patterns for file in Path(published).glob(pattern)):
            Path(shutil.copy(file, snapshot / "incomplete")).rename(snapshot / file.name)
        return str(snapshot)

    start = Start(launch_info.size, launch_info, Silent())
    with (
        pytest.MonkeyPatch.context() as changes,
        patch("motley.models.source.snapshot_download", snapshot_download),
        patch("huggingface_hub.constants.HF_HUB_CACHE", str(machine / "cache")),
        start.preparing(),
    ):
        changes.chdir(machine)
        try:
            source = Source.find("llm", "acme/tiny", None)
            outcome = source.revision if source.tensors else None
        except MotleyError as error:
            outcome = str(error)
    with join(Train(device="cpu"), launch_info) as world:
        return world.gather((outcome, requests))


@pytest.mark.parametrize("machines", [1, 2])
def test_one_rank_asks_for_the_branch_and_one_on_each_machine_fetches_that_commit(machines, shelf, tmp_path):
    outcomes, requests = zip(*launch(partial(find_a_model, shelf.llm(), tmp_path, machines), 6), strict=True)
    assert set(outcomes) == {COMMIT}
    # A model is fetched in two parts: its descriptions, and its weights.
    assert Counter(revision for own in requests for revision in own) == {None: 1, COMMIT: 2 * machines - 1}


def test_all_ranks_learn_why_the_first_failed(tmp_path):
    outcomes, requests = zip(*launch(partial(find_a_model, None, tmp_path, 1), 3), strict=True)
    assert all("no route" in outcome for outcome in outcomes)
    assert requests == ([None], [], [])
