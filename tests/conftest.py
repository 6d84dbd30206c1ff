import os
import subprocess
from functools import cached_property

import pytest
import torch
import transformers
from hypothesis import HealthCheck, settings

from tests import tiny, tiny_other_vlms, tiny_vlms

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
transformers.logging.disable_progress_bar()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and "slow" not in config.option.markexpr:
            item.add_marker(pytest.mark.skip(reason="runs with -m slow"))
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session", autouse=True)
def index_cache(tmp_path_factory):
    os.environ["MOTLEY_CACHE"] = str(tmp_path_factory.mktemp("cache"))


class Shelf:
    """Tiny models and data, each written once."""

    def __init__(self, factory):
        self.factory = factory
        self._folders = {}
        self.data = tiny.ragged(factory.mktemp("data"), tiny.IMAGE_COUNTS)
        self.text = tiny.ragged(factory.mktemp("text"), [0] * 14)

    def _made(self, make, kind, changes):
        if (key := (kind, repr(changes))) not in self._folders:
            self._folders[key] = make(self.factory.mktemp(kind), kind, **changes)
        return self._folders[key]

    def llm(self, kind="llama", **changes):
        return self._made(tiny.llm, kind, changes)

    def encoder(self, kind="siglip", **changes):
        make = tiny.audio_encoder if kind in tiny.AUDIO else tiny.naflex if kind == "siglip2" else tiny.encoder
        return self._made(make, kind, changes)

    def vlm(self, kind, **changes):
        return self._made((tiny_vlms.MAKERS | tiny_other_vlms.MAKERS)[kind], kind, changes)

    def data_for(self, kind):
        return self.with_video if kind in tiny_vlms.WITH_VIDEO else self.data

    @cached_property
    def with_video(self):
        return tiny_vlms.ragged_with_video(self.factory.mktemp("video"))

    @cached_property
    def mixed(self):
        return tiny.ragged(self.factory.mktemp("mixed"), tiny.IMAGE_COUNTS, clip_counts=tiny.CLIP_COUNTS)


@pytest.fixture(scope="session")
def shelf(tmp_path_factory):
    return Shelf(tmp_path_factory)


@pytest.fixture
def recipe(shelf, tmp_path):
    return tiny.recipe(shelf.llm(), shelf.encoder(), shelf.data, tmp_path / "run")


@pytest.fixture
def both(recipe, shelf):
    """A recipe that sees and hears."""
    recipe["encoders"]["audio"] = {"model": shelf.encoder("whisper"), "train": "full", "projector": {"merge": 4}}
    recipe["data"]["train"] = shelf.mixed
    return recipe


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=9m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)
