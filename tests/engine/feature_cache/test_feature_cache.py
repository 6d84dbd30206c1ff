"""The oracle is the same recipe without a cache."""

import errno
import importlib.util
import io
import os
import shutil
import sys
import tarfile
import textwrap
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import PIL.Image
import pytest
from safetensors.torch import load_file, save_file

import motley
from motley import MotleyError
from motley import recipe as recipes
from motley.data.media import images
from motley.data.media.locations import data_uri
from motley.engine.feature_cache import keys
from motley.engine.feature_cache import store as feature_store
from motley.engine.feature_cache.store import FeatureStore
from motley.engine.logging.reporter import Silent
from motley.engine.prepare import prepare
from motley.engine.runtime import launch
from motley.engine.step.encoding import Encoding
from motley.models.encoders import ENCODERS
from motley.models.encoders.vision import VisionBlueprint
from tests import tiny
from tests.engine.feature_cache.cached_runs import (
    CLIPS,
    IMAGES,
    OFF,
    assert_same,
    cold_warm_and_at_odds,
    entries,
    run,
    spied,
)
from tests.oracle import trainer_of


class Warnings(Silent):
    def __init__(self):
        self.texts = []

    def warn(self, text):
        self.texts += [text] * (".cache:" in text)


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "features"


@pytest.fixture
def recipe(recipe, shelf, cache):
    recipe["encoders"]["image"] |= {"train": "frozen", "cache": str(cache)}
    recipe["llm"] = {"model": shelf.llm(num_hidden_layers=1), "train": "frozen"}
    recipe["train"] |= {"hardware": "cpu", "trace_steps": []}
    return recipe


def logged(trained, key="loss"):
    return [line.get(key, 0) for line in trained.metrics]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("siglip", {"prefetch": 2}),
        ("clip", {"max_tokens": 12, "projector": {"merge": 2}}),  # in tiles
        ("siglip2", {"projector": {"merge": 2}}),
        ("whisper", {"modality": "audio", "projector": {"merge": 4}}),
        ("wav2vec2", {"modality": "audio", "window": 0.4}),
    ],
)
def test_cold_warm_and_damaged_caches_give_the_result_of_none(kind, settings, recipe, shelf, cache, tmp_path):
    recipe["encoders"]["image"] |= {"model": shelf.encoder(kind), **settings}
    count = CLIPS if kind in tiny.AUDIO else IMAGES
    if kind in tiny.AUDIO:
        recipe["data"]["train"] = tiny.ragged(tmp_path, [0] * 14, clip_counts=tiny.CLIP_COUNTS)
    plain, cold, warm = run(recipe, OFF), run(recipe), run(recipe)
    assert (cold.counts, cold.encoded, cold.decoded) == ((0, count), plain.encoded, count)
    assert (warm.counts, warm.encoded, warm.decoded) == ((count, 0), 0, 0)
    assert_same(cold, plain, within=0)
    assert_same(warm, plain, within=0)

    cut, flipped, zeroed, swapped, gone, other = (files := entries(cache))[:6]
    cut.write_bytes(cut.read_bytes()[:-7])
    flipped.write_bytes(bytes([flipped.read_bytes()[0] ^ 1]) + flipped.read_bytes()[1:])
    zeroed.write_bytes(bytes(zeroed.stat().st_size))
    swapped.write_bytes(other.read_bytes())
    gone.unlink()
    damaged = run(recipe)
    assert (damaged.counts, damaged.decoded) == ((count - 5, 5), 5)
    assert_same(damaged, plain)
    assert run(recipe).counts == (count, 0)
    assert entries(cache) == files


def test_the_key_follows_the_weights_and_the_preprocessing_and_nothing_else(recipe, shelf, tmp_path):
    def key(*settings, beside=()):
        with trainer_of(recipe, *(f"encoders.image.{setting}" for setting in settings), *beside) as trainer:
            return trainer.rank.caches.by_encoder["image"].store.folder

    original, model = key(), shutil.copytree(shelf.encoder(), tmp_path / "model")
    others = f"llm.model={shelf.llm('qwen2')}", "train.seed=1", "train.micro_tokens=50"
    assert key(f"model={model}", "prefetch=1", "projector.merge=2", beside=others) == original

    changes = ["image_size=24", "feature_layer=-2", "max_tokens=32", "config.layer_norm_eps=0.1", "init=random"]
    folders = [original, *map(key, changes), key("max_tokens=32", "projector.merge=2")]
    folders += [key("init=random", beside=["train.seed=1"]), key(beside=["train.precision=bf16"])]
    weights = load_file(model / "model.safetensors")
    weights[next(name for name in weights if name.endswith("layers.1.mlp.fc2.weight"))][-1, -1] += 1e-3
    save_file(weights, model / "model.safetensors")
    folders.append(key(f"model={model}"))
    for name, old, new in (("preprocessor_config.json", "0.5", "0.4"), ("config.json", "gelu_pytorch_tanh", "relu")):
        (model / name).write_text((model / name).read_text().replace(old, new))
        folders.append(key(f"model={model}"))
    assert len(set(folders)) == len(folders)


def key_of(recipe):
    with trainer_of(recipe) as trainer:
        return trainer.rank.caches.by_encoder["image"].store.folder.name


def test_a_built_in_encoders_key_follows_its_versions_and_not_its_source(recipe, monkeypatch):
    with spied(keys, "sha256_of") as hashed:
        seen = [key_of(recipe)]
    assert {call.args[0].name for call in hashed.call_args_list} == {"config.json", "preprocessor_config.json"}

    monkeypatch.setattr(keys, "VERSION", "99")
    monkeypatch.setitem(keys.MEDIA_VERSIONS, "audio", 99)
    assert key_of(recipe) == seen[0]

    monkeypatch.setattr(VisionBlueprint, "version", 99)
    seen.append(key_of(recipe))
    monkeypatch.setitem(keys.MEDIA_VERSIONS, "image", 99)
    seen.append(key_of(recipe))
    assert len(set(seen)) == 3


USERS_ENCODERS = {
    "a class": """
        from functools import partial
        from motley.models.encoders import siglip
        from motley.models.encoders.vision import VisionBlueprint

        class Mine(VisionBlueprint):
            pass

        maker = partial(Mine, siglip.FAMILY)
    """,
    "a family": """
        from dataclasses import replace
        from functools import partial
        from motley.models.encoders import siglip
        from motley.models.encoders.vision import VisionBlueprint

        maker = partial(VisionBlueprint, replace(siglip.FAMILY, adjust=lambda model: None))
    """,
}


@pytest.mark.parametrize("kind", USERS_ENCODERS)
def test_a_users_encoders_key_follows_its_source_and_none_of_motleys(kind, recipe, tmp_path, monkeypatch):
    file = tmp_path / "my_encoder.py"

    def key_with(source):
        file.write_text(source)
        spec = importlib.util.spec_from_file_location(file.stem, file)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, file.stem, module)
        spec.loader.exec_module(module)
        monkeypatch.setitem(ENCODERS, "siglip_vision_model", module.maker)
        return key_of(recipe)

    built_in = key_of(recipe)
    source = textwrap.dedent(USERS_ENCODERS[kind])
    with spied(keys, "sha256_of") as hashed:
        first = key_with(source)
    assert [call.args[0] for call in hashed.call_args_list if call.args[0].suffix == ".py"] == [file]
    assert key_with(source) == first
    assert len({built_in, first, key_with(f"{source}\n# edited\n")}) == 3


def test_weights_that_an_earlier_run_trained_do_not_get_the_pretrained_ones_features(recipe, tmp_path):
    run(recipe)
    first = motley.train(recipe, [OFF, "encoders.image.train=lora", "train.lr=0.1"], reporter=Silent())
    plain, cached = (
        motley.train(recipe, [f"start_from={first.output}", f"output={tmp_path / name}", *more], reporter=Silent())
        for name, more in (("plain", [OFF]), ("cached", []))
    )
    assert sum(logged(cached, "cache_misses")) == IMAGES
    assert logged(cached) == logged(plain)


def bitmap(seed):
    """All have one size, in pixels and in bytes."""
    PIL.Image.new("RGB", (20, 20), (40 * seed, 90, 200 - 40 * seed)).save(content := io.BytesIO(), "BMP")
    return content.getvalue()


def write_images(folder, container, seeds):
    if container == "tar":
        with tarfile.open(folder / "data.tar", "w") as archive:
            for at, seed in enumerate(seeds):
                for name, content in ((f"{at}.bmp", bitmap(seed)), (f"{at}.txt", b"a cat")):
                    member = tarfile.TarInfo(name)
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
        return folder / "data.tar"
    for at, seed in enumerate(seeds):
        (folder / f"{at}.bmp").write_bytes(bitmap(seed))
        os.utime(folder / f"{at}.bmp", (0, 0))
    names = [data_uri(bitmap(seed)) if container == "embedded" else f"{at}.bmp" for at, seed in enumerate(seeds)]
    return tiny.write_rows(folder / "data.jsonl", [tiny.chat("what", "a cat", images=[name]) for name in names])


@pytest.mark.parametrize("container", ["files", "tar", "embedded"])
def test_an_image_that_is_replaced_in_place_misses(container, recipe, tmp_path):
    run(recipe, f"data.train={write_images(tmp_path, container, [0, 1, 2])}")
    data = f"data.train={write_images(tmp_path, container, [0, 3, 2])}"
    edited = run(recipe, data)
    assert edited.counts == (2, 1)
    assert_same(edited, run(recipe, data, OFF))


@pytest.mark.parametrize("seconds", [1, 20])  # the stretches of a long file are known by their samples
def test_stretches_of_one_recording_are_told_apart_and_miss_once_it_is_replaced(seconds, recipe, shelf, tmp_path):
    recipe["encoders"]["image"] |= {"model": shelf.encoder("wav2vec2"), "modality": "audio"}
    rows = [{"audio_filepath": "talk.wav", "text": "a cat", "offset": at, "duration": 0.3} for at in (0, 0.3, 0.6)]
    recipe["data"]["train"] = tiny.write_rows(tmp_path / "data.jsonl", rows)
    for seed in (0, 1):
        tiny.hiss(tmp_path / "talk.wav", seed, seconds)
        assert run(recipe).counts == (0, 3)
    warm = run(recipe)
    assert warm.counts == (3, 0)
    assert_same(warm, run(recipe, OFF), within=0)


def test_an_image_that_fails_or_changes_while_it_is_read_is_not_stored(recipe, cache, tmp_path):
    settings = f"data.train={write_images(tmp_path, 'files', [0, 1, 2])}", "data.on_bad_sample=skip"
    (tmp_path / "0.bmp").write_bytes(bitmap(0)[:200])
    read = images.read_image

    def overtaken(location):
        if location.endswith("1.bmp"):
            Path(location).write_bytes(bitmap(3))
        return read(location)

    with patch.object(images, "read_image", overtaken):
        run(recipe, *settings)
    (tmp_path / "1.bmp").write_bytes(bitmap(1))
    assert len(entries(cache)) == 2  # the third image, and the second one's replacement from the repeated step
    assert_same(run(recipe, *settings), run(recipe, *settings, OFF))


def test_workers_evaluation_and_resuming_change_nothing(recipe, shelf, tmp_path):
    held_out = tiny.ragged(tmp_path / "held", [1, 2], seed=1)
    shared = [f"data.eval={held_out}", "train.eval_every=3", "train.decay=constant", "train.warmup=0"]
    plain = motley.train(recipe, [*shared, OFF, "train.steps=9", f"output={tmp_path / 'plain'}"], reporter=Silent())
    motley.train(recipe, [*shared, OFF, "train.steps=3"], reporter=Silent())
    motley.train(recipe, [*shared, "data.workers=1", "train.steps=6"], reporter=Silent())
    with spied(Encoding, "_run_encoder") as encoded:
        resumed = motley.train(recipe, [*shared, "data.workers=1", "train.steps=9"], reporter=Silent())
    assert not encoded.called
    assert sum(logged(resumed, "cache_hits")[6:]) > 0 == sum(logged(resumed, "cache_misses")[6:])
    for key in ("loss", "grad_norm", "eval_loss"):
        assert logged(resumed, key) == pytest.approx(logged(plain, key), rel=1e-5)


@pytest.mark.parametrize("trouble", ["a file in the way", "full", "nearly full"])
def test_a_disk_that_takes_nothing_costs_one_warning(trouble, recipe, cache, monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if trouble == "a file in the way":
        cache.touch()
    elif trouble == "full":
        monkeypatch.setattr(feature_store, "_write_atomically", no_space)
    else:
        monkeypatch.setattr(feature_store, "shutil", SimpleNamespace(disk_usage=lambda _: SimpleNamespace(free=2**20)))
    trained = motley.train(recipe, reporter=(heard := Warnings()))
    assert len(heard.texts) == 1 and heard.texts[0].startswith(f"encoders.image.cache: cannot write to {cache}: ")
    assert not entries(cache)
    assert logged(trained) == run(recipe, OFF).losses


def test_steps_go_on_while_the_disk_stalls_and_the_backlog_is_bounded(recipe, cache, monkeypatch):
    free, write = threading.Event(), FeatureStore.write
    monkeypatch.setattr(FeatureStore, "write", lambda *arguments: free.wait(60) and write(*arguments))
    monkeypatch.setattr(feature_store, "BACKLOG_BYTES", 1)
    with trainer_of(recipe, "train.wave=64") as trainer, trainer.feed() as feed:
        misses = [trainer.step(inputs, feed)["cache_misses"] for inputs in feed]
        free.set()
        trainer.rank.caches.finish(Silent())
    assert len(entries(cache)) == misses[0] < sum(misses)


@pytest.mark.parametrize("training", ["lora", "full"])
def test_an_encoder_that_trains_is_refused(training, recipe):
    with pytest.raises(MotleyError, match=f"encoders.image.cache: needs a frozen encoder, but .* is {training}"):
        recipes.load(recipe, [f"encoders.image.train={training}"])


def test_verify_neither_reads_nor_writes_the_cache(recipe, cache):
    with spied(FeatureStore, "read") as read:
        assert motley.verify(recipe, nproc=1, reporter=Silent()).ok
    assert not read.called and not cache.exists()


def test_sharded_encoders_agree_even_if_their_ranks_find_different_entries(recipe, cache):
    layout = ["encoders.image.layout={tp: 2, replicate: 1}", "encoders.image.prefetch=1", "train.timeout=60"]
    job, _ = prepare(recipes.load(recipe, layout), 4, Silent())
    cold, warm, at_odds = launch.launch(partial(cold_warm_and_at_odds, job), 4)
    assert cold.counts == (0, IMAGES) and len(entries(cache)) == IMAGES
    assert (warm.counts, warm.encoded, warm.decoded) == ((IMAGES, 0), 0, 0)
    assert min(at_odds.counts) > 0 and sum(at_odds.counts) == IMAGES
    alone, plain = run(recipe), run(recipe, OFF)
    assert alone.counts == (IMAGES, 0)
    for cached in (cold, warm, at_odds, alone):
        assert_same(cached, plain)
