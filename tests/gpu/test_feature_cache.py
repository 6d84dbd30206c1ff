"""Cached features in bf16, with their copies to and from the card."""

from functools import partial

import pytest
import torch

from motley import recipe as recipes
from motley.engine.feature_cache.cache import FeatureCache
from motley.engine.logging.reporter import Silent
from motley.engine.prepare import prepare
from motley.engine.runtime import launch
from tests import tiny
from tests.engine.feature_cache.cached_runs import IMAGES, OFF, assert_same, cold_warm_and_at_odds, entries, run
from tests.oracle import BF16

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("prefetch", [0, 2])
def test_the_cache_changes_nothing_and_never_waits_for_the_device(prefetch, shelf, tmp_path, monkeypatch):
    """With a rate of 0 the weights stay, so the same features give the same loss. Gradients add up in any order."""
    features = FeatureCache.features

    def without_waiting(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return features(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(FeatureCache, "features", without_waiting)
    settings = {"device": "cuda", "precision": "bf16", "compile": False, "lr": 0}
    recipe = tiny.recipe(shelf.llm("qwen2"), shelf.encoder(), shelf.data, tmp_path / "run", **settings)
    recipe["encoders"]["image"] |= {"train": "frozen", "prefetch": prefetch, "cache": str(tmp_path / "features")}
    recipe["data"]["workers"] = 2

    plain, cold, warm = run(recipe, OFF), run(recipe), run(recipe)
    for file in entries(tmp_path / "features")[:5]:
        file.unlink()
    partly = run(recipe)
    assert [cached.counts for cached in (cold, warm, partly)] == [(0, IMAGES), (IMAGES, 0), (IMAGES - 5, 5)]
    assert warm.encoded == 0
    assert cold.losses == pytest.approx(plain.losses, rel=1e-6)
    assert warm.losses == pytest.approx(plain.losses, rel=1e-6)
    assert partly.losses == pytest.approx(plain.losses, rel=BF16)  # its items are batched otherwise
    for cached in (cold, warm, partly):
        assert_same(cached, plain, within=16 * BF16)


def test_sharded_encoders_agree_over_gloo_beside_nccl(shelf, tmp_path):
    settings = {"device": "cuda", "precision": "fp32", "share_gpus": True, "compile": False, "lr": 0, "timeout": 60}
    recipe = tiny.recipe(shelf.llm(num_hidden_layers=1), shelf.encoder(), shelf.data, tmp_path / "run", **settings)
    recipe["encoders"]["image"] |= {"train": "frozen", "cache": str(tmp_path / "features")}
    recipe["llm"]["train"] = "frozen"
    layout = ["encoders.image.layout={tp: 2, replicate: 1}", "encoders.image.prefetch=1"]
    job, _ = prepare(recipes.load(recipe, layout), 4, Silent())
    runs, plain = launch.launch(partial(cold_warm_and_at_odds, job), 4), run(recipe, OFF)
    assert [cached.counts for cached in runs[:2]] == [(0, IMAGES), (IMAGES, 0)] and min(runs[2].counts) > 0
    for cached in runs:
        assert_same(cached, plain)
