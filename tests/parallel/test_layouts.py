"""Every layout gives the loss, raw gradients and updated weights of one process, which `tests/models` ties to
transformers. The three steps hold a replica with only text, no image at all, and fewer samples than replicas.
"""

import pytest

from tests.parallel.layouts import PICKED, assert_equals_one_process, drawn, recipe_of

CASES = PICKED | {f"drawn {seed}": drawn(seed) for seed in range(14)}
RARE = [*list(CASES)[-10:], "tp, cp and hsdp", "disjoint, 1 to 7"]


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in RARE)) for name in CASES])
def test_a_layout_equals_one_process(name, shelf, tmp_path):
    chosen = CASES[name]
    assert_equals_one_process(recipe_of(chosen, shelf, tmp_path), chosen["overrides"], chosen["ranks"])


@pytest.mark.parametrize(
    ("ranks", "first", "second", "llm"),
    [(6, "ranks: 0-1, tp: 2", "ranks: 2-3", "ranks: 4-5, pp: 2"), (4, "", "ranks: 1-3", "cp: 2")],
)
def test_several_encoders_each_have_their_own_layout(ranks, first, second, llm, recipe, shelf):
    recipe["encoders"]["detail"] = {"modality": "image", "model": shelf.encoder("dinov2"), "projector": {"merge": 2}}
    layouts = {"encoders.image": first, "encoders.detail": second, "llm": llm}
    overrides = [f"{key}.layout={{{layout}}}" for key, layout in layouts.items()]
    comparison = assert_equals_one_process(recipe, [*overrides, "encoders.detail.prefetch=1"], ranks)
    assert set(comparison.gradients) == {"image.encoder", "image.projector", "detail.projector", "llm"}


def test_a_text_model_needs_no_encoder(recipe, shelf):
    del recipe["encoders"]
    assert_equals_one_process(recipe, [f"data.train={shelf.text}", "llm.layout={tp: 2, pp: 2}"], 4)


SENSES = {  # ranks; the image encoder and its settings; those of audio; the LLM's layout
    "each on its own ranks": (
        5,
        "dinov2",
        "max_tokens: 12, layout: {ranks: 0-1, tp: 2}",
        "whisper",
        "layout: {ranks: 2-3, tp: 2}",
        "ranks: [4]",
    ),
    "all on all ranks": (
        4,
        "siglip2",
        "recompute: blocks",
        "wav2vec2",
        "layout: {tp: 2}, window: 0.5, recompute: blocks",
        "cp: 2, pp: 2",
    ),
    "partly shared": (
        4,
        "siglip",
        "max_tokens: 48, layout: {ranks: 0-2}",
        "whisper",
        "layout: {ranks: 1-3}",
        "ranks: 2-3, tp: 2",
    ),
}


@pytest.mark.parametrize("name", SENSES)
def test_a_model_that_sees_and_hears_equals_one_process(name, both, shelf):
    """The second step has no image, and the third no clip."""
    ranks, eye, seeing, ear, hearing, llm = SENSES[name]
    overrides = [
        f"encoders.image={{model: {shelf.encoder(eye)}, train: full, {seeing}}}",
        f"encoders.audio={{model: {shelf.encoder(ear)}, train: full, projector: {{merge: 4}}, {hearing}}}",
        f"llm.layout={{{llm}}}",
    ]
    comparison = assert_equals_one_process(both, overrides, ranks)
    assert set(comparison.gradients) == {"image.encoder", "image.projector", "audio.encoder", "audio.projector", "llm"}
