"""Cached features in bf16, with their copies to and from the card."""

import pytest
import torch

from motley.engine.feature_cache import FeatureCache
from tests import tiny
from tests.engine.test_feature_cache import IMAGES, OFF, assert_same, entries, run

pytestmark = pytest.mark.gpu
BF16 = 2**-8  # one rounding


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
    assert [own.counts for own in (cold, warm, partly)] == [(0, IMAGES), (IMAGES, 0), (IMAGES - 5, 5)]
    assert warm.encoded == 0
    assert cold.losses == pytest.approx(plain.losses, rel=1e-6)
    assert warm.losses == pytest.approx(plain.losses, rel=1e-6)
    assert partly.losses == pytest.approx(plain.losses, rel=BF16)  # its items are batched otherwise
    for own in (cold, warm, partly):
        assert_same(own, plain, within=16 * BF16)
