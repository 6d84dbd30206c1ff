"""Every native family against its own processor and its stock class, on a ragged batch."""

import re

import numpy as np
import pytest
import torch

from motley.engine.inference import Model
from motley.engine.input.items import read_lazily
from motley.engine.input.positions import three_axis_positions
from tests import tiny, tiny_vlms
from tests.oracle import error, first_step, trainer_of
from tests.vlm_oracle import IS_ORACLE_FOR_VIDEO, StockVlm

# Softmax ignores what is added to all keys alike, so without rotation this gradient is zero, and only rounding.
KEY_BIAS = re.compile(r"image\.encoder\..*\.(k|k_proj|key)\.bias")
ALL_TRAINED = ("encoders.image.train=full", "llm.balance_loss=0")


@pytest.fixture(params=tiny_vlms.MAKERS)
def case(request, shelf, tmp_path):
    folder = shelf.vlm(request.param)
    data = shelf.data_for(request.param) if IS_ORACLE_FOR_VIDEO else shelf.data
    return tiny.recipe(folder, None, data, tmp_path / "run"), StockVlm(folder, data)


def feature_tokens(stock):
    config = stock.model.config
    ids = [getattr(config, name, None) for name in ("image_token_id", "video_token_id")]
    return torch.tensor([token for token in ids if token is not None])


def test_ids_labels_and_positions_are_the_processors(case):
    recipe, stock = case
    with trainer_of(recipe) as trainer:
        samples = [trainer.job.train.sample(number) for number in range(len(stock.rows))]
    for sample, row in zip(samples, stock.rows, strict=True):
        inputs, labels = stock.inputs(row)
        ids = inputs["input_ids"][0]
        is_feature = torch.isin(ids, feature_tokens(stock))
        assert sample.ids == ids.masked_fill(is_feature, 0).tolist()
        features = [place for item in sample.items for place in range(item.position, item.position + item.rows)]
        assert features == is_feature.nonzero()[:, 0].tolist()
        assert [place for span in sample.answers for place in range(*span)] == (labels != -100).nonzero()[:, 0].tolist()
        if hasattr(stock.model.base_model, "get_rope_index"):
            expected, _ = stock.model.base_model.get_rope_index(**inputs)
            assert np.array_equal(three_axis_positions(len(ids), sample.items), expected[:, 0].T)


def as_the_processor_has_them(prepared, tower):
    """What the tower is given, normalised, and flattened in the processor's order."""
    pixels = torch.as_tensor(prepared["pixels"])
    if "frame_rows" in prepared:  # Qwen: patches of two frames, perhaps window by window
        patches = pixels[prepared["frame_rows"][prepared.get("restore", slice(None))]]
        return (patches * tower.scale + tower.shift).transpose(1, 2).flatten()
    if "sizes" in prepared:  # RADIO: whole images, which the processor cuts into patches
        sizes = prepared["sizes"]
        images = pixels.split([3 * height * width for height, width in sizes])
        cut = [
            image.view(h // 4, 4, w // 4, 4, 3).permute(0, 2, 4, 1, 3)
            for image, (h, w) in zip(images, sizes, strict=True)
        ]
        pixels = torch.cat([patches.flatten(0, 1) for patches in cut])
    return (pixels * tower.scale + tower.shift).flatten()


def test_pixels_are_the_processors(case):
    recipe, stock = case
    with trainer_of(recipe) as trainer:
        encoder = trainer.job.assembly.towers["image"].encoder
        tower = trainer.rank.parts["image.encoder"].network
        for number in (0, 1):  # five images; and a video, or text alone
            if items := trainer.job.train.items_of(number):
                inputs, _ = stock.inputs(stock.rows[number])
                expected = inputs.get("pixel_values", inputs.get("pixel_values_videos")).flatten()
                got = as_the_processor_has_them(encoder.prepare(read_lazily(items, encoder)), tower)
                assert (got - expected).abs().max() <= 1e-6


def test_the_loss_and_every_gradient_are_the_stock_classes(case, tmp_path):
    recipe, stock = case
    with trainer_of(recipe, *ALL_TRAINED) as trainer:
        loss, expected = stock.gradients(stock.rows[:6], trainer, tmp_path / "gradients")
        metrics, gradients = first_step(trainer)
    assert metrics["loss"] == pytest.approx(loss, rel=1e-6)
    whole_norm = torch.cat(
        [weight.grad.flatten().double() for weight in stock.model.parameters() if weight.grad is not None]
    ).norm()
    assert metrics["grad_norm"] == pytest.approx(whole_norm.item(), rel=1e-5)
    for name, gradient in gradients.items():
        if KEY_BIAS.match(name) and expected[name].norm() < 1e-6:
            assert gradient.norm() < 1e-6, name
        else:
            assert error(gradient, expected[name]) <= 1e-5, name


def test_generation_is_the_stock_classes(case):
    recipe, stock = case
    rows = stock.rows[:5]
    with trainer_of(recipe) as trainer, torch.no_grad():
        samples = [trainer.job.train.sample(number) for number in range(len(rows))]
        answers = Model(trainer.rank).generate([sample.cut(sample.answers[0][0]) for sample in samples], 6, [399])
    for answer, row in zip(answers, rows, strict=True):
        inputs = stock.encoded(stock.messages(row)[:1], prompt=True)
        expected = stock.model.generate(**inputs, max_new_tokens=6, do_sample=False, eos_token_id=399, pad_token_id=0)
        assert answer == [token for token in expected[0, inputs["input_ids"].shape[1] :].tolist() if token != 399]
