"""Videos on their way from a data file into a run. Their frames, given as images, are the oracle."""

import base64
import functools
import json
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from typer.testing import CliRunner

import motley
from motley import MotleyError
from motley.cli.main import app
from motley.data import limits
from motley.data.index.fingerprint import Fingerprint
from motley.engine.feature_cache import keys
from tests import tiny, videos
from tests.data.archives import as_tar
from tests.engine.feature_cache import cached_runs
from tests.oracle import error, first_step, trainer_of
from tests.runs import train

SAMPLED = [2, 7, 12, 17, 22, 27]  # of 3 s at 10 frames a second: the middle of each half second
TOKENS = 16  # of a frame


def frame_files(video, numbers):
    every = videos.decoded(video)
    names = [f"{video}.{number}.png" for number in numbers]
    for name, number in zip(names, numbers, strict=True):
        PIL.Image.fromarray(every[number]).save(name)
    return names


def with_rows(recipe, path, rows):
    recipe["data"]["train"] = tiny.write_rows(path, rows)
    recipe["train"]["micro_tokens"] = 400
    return recipe


def step_on(recipe):
    with trainer_of(recipe) as trainer:
        metrics, gradients = first_step(trainer)
    return metrics["loss"], gradients


@pytest.mark.parametrize("model", ["parts", "llava"])
def test_a_video_teaches_exactly_what_its_sampled_frames_do_as_images(model, recipe, shelf, tmp_path):
    if model == "llava":
        recipe |= {"llm": {"model": shelf.vlm("llava")}, "encoders": {"image": {"train": "full"}}}
    first = videos.write(tmp_path / "a.mp4")
    second = videos.write(tmp_path / "b.webm", size=(24, 40), seed=1)
    photo = tiny.noise(tmp_path / "photo.png")
    whole = frame_files(first, SAMPLED)
    stretch = frame_files(second, [12, 17])
    as_videos = [
        tiny.chat("the<video>cat", "red", videos=[first]),
        tiny.chat("<image>and<video>", "a dog", images=[photo], videos=[{"path": second, "start": 1, "end": 2}]),
        tiny.chat("why", "blue", videos=[whole[:3]]),
    ]
    as_images = [
        tiny.chat(f"the{'<image>' * 6}cat", "red", images=whole),
        tiny.chat("<image>and<image><image>", "a dog", images=[photo, *stretch]),
        tiny.chat("why", "blue", images=whole[:3]),
    ]
    loss, gradients = step_on(with_rows(recipe, tmp_path / "videos.jsonl", as_videos))
    expected_loss, expected = step_on(with_rows(recipe, tmp_path / "images.jsonl", as_images))
    assert loss == expected_loss
    for part in ("image.encoder", "image.projector", "llm"):  # the frames' gradients are summed in another order
        names = [name for name in expected if name.startswith(part)]
        got, wanted = (torch.cat([side[name].flatten() for name in names]) for side in (gradients, expected))
        assert error(got, wanted) <= 1e-6, part


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The address of the test's folder."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_video_is_the_same_wherever_it_is_kept(recipe, served, tmp_path):
    import datasets

    video = videos.write(tmp_path / "a.mp4")
    content = Path(video).read_bytes()
    encoded = base64.b64encode(content).decode()
    frames = [Path(name).read_bytes() for name in frame_files(video, SAMPLED)]
    features = datasets.Features({"video": datasets.Video(decode=False), "text": datasets.Value("string")})

    def rows(name, **columns):
        return tiny.write_rows(tmp_path / name, [{"text": "a cat", **columns}])

    def parquet(name, cell, schema=None):
        pq.write_table(pa.Table.from_pylist([{"video": cell, "text": "a cat"}], schema), tmp_path / name)
        return str(tmp_path / name)

    (tmp_path / "a.tar").write_bytes(as_tar({"0.mp4": content, "0.txt": b"a cat"}))
    (folder := tmp_path / "folder").mkdir()
    (folder / "0.mp4").write_bytes(content)
    (folder / "0.txt").write_text("a cat")
    sources = [
        rows("path.jsonl", video="a.mp4"),
        rows("videofolder.jsonl", file_name="a.mp4"),
        rows("uri.jsonl", video=f"data:video/mp4;base64,{encoded}"),
        rows("base64.jsonl", video=encoded),
        rows("web.jsonl", video=f"{served}/a.mp4?signature=1"),
        parquet("bytes.parquet", content),
        parquet("hub.parquet", {"bytes": content, "path": "a.mp4"}, features.arrow_schema),
        parquet("frames.parquet", frames),
        str(tmp_path / "a.tar"),
        str(folder),
    ]
    recipe["data"]["allow_downloads"] = True
    losses = [step_on(recipe | {"data": recipe["data"] | {"train": source}})[0] for source in sources]
    assert losses == [losses[0]] * len(sources)


def test_videos_in_bytes_are_told_from_frames_in_bytes(seen, tmp_path):
    content = Path(videos.write(tmp_path / "a.mp4")).read_bytes()
    frame = (tmp_path / "a.png").read_bytes()
    rows = [{"videos": [cell, cell], "text": "a"} for cell in (content, frame)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert seen(tmp_path / "a.parquet") == [
        "user: <video 96><video 96> | assistant: ⟦a⟧",
        "user: <video 32> | assistant: ⟦a⟧",
    ]


def test_inspect_shows_a_video_as_one_medium(recipe, tmp_path):
    video = videos.write(tmp_path / "a.mp4")
    rows = [tiny.chat("<video>and<image>", "b", video=video, image=tiny.noise(tmp_path / "a.png"))]
    file = tiny.write_recipe(tmp_path, with_rows(recipe, tmp_path / "data.jsonl", rows))
    result = CliRunner().invoke(app, ["inspect", str(file), "encoders.image.max_frames=4", "--json"])
    media = [{"kind": "video", "tokens": 4 * TOKENS}, {"kind": "image", "tokens": TOKENS}]
    assert json.loads(result.stdout)["media"] == media
    assert "1 image" in result.stderr and "1 video" in result.stderr
    summary = motley.inspect(file, ["encoders.image.fps=1"]).summary()
    assert (summary.videos["image"].count, summary.videos["image"].total) == (1, 3 * TOKENS)
    assert summary.items["image"][1].total == TOKENS


def test_a_rows_own_sampling_is_refused_with_the_keys_that_set_it(seen):
    rows = [tiny.chat([{"type": "video", "video": "a.mp4", "max_pixels": 64}], "a")]
    with pytest.raises(MotleyError, match=r"(?s)max_pixels: first in .*encoders.image.fps.*ignore: \[max_pixels\]"):
        seen(rows)


def test_videos_that_take_too_many_tokens_together_are_refused(seen, tmp_path, monkeypatch):
    video = videos.write(tmp_path / "a.mp4")
    monkeypatch.setattr(limits, "VIDEO_TOKENS", 150)
    with pytest.raises(MotleyError, match="line 2: video too long: its videos take over 150 tokens"):
        seen([tiny.chat("a", "b", videos=[video]), tiny.chat("a", "b", videos=[video, video])], "data.workers=0")


def test_a_video_that_fails_during_a_step_is_a_bad_sample(recipe, tmp_path):
    good, bad = (videos.write(tmp_path / name, 120) for name in ("good.mp4", "bad.mp4"))
    with open(bad, "r+b") as file:
        file.seek(Path(bad).stat().st_size // 2)
        file.write(bytes(1000))
    with_rows(recipe, tmp_path / "data.jsonl", [tiny.chat("a", "b", video=name) for name in (good, bad)])
    with pytest.raises(MotleyError, match=r"line 2: unreadable video: .*bad.mp4"):
        train(recipe)
    run = train(recipe, "data.on_bad_sample=skip", "data.max_bad_share=1", f"output={tmp_path / 'skipping'}")
    assert "unreadable video" in (run.output / "skipped.jsonl").read_text()


def test_the_fingerprint_sees_another_stretch_and_another_content(recipe, tmp_path):
    video = videos.write(tmp_path / "a.mp4")
    frames = frame_files(video, [0, 1])

    def index(start):
        rows = [tiny.chat("a", "b", video=video, video_start=start, video_end=start + 1)]
        with_rows(recipe, tmp_path / "data.jsonl", [*rows, tiny.chat("a", "b", video=frames)])
        with trainer_of(recipe) as trainer:
            return trainer.job.train

    before = Fingerprint.of(index(0))
    assert not list(before.differences(index(0), ()))
    assert "1 new or edited" in next(before.differences(index(1), ()))
    videos.write(video, seed=1)
    frame_files(video, [0, 1])
    assert "the media of 2 samples changed" in next(before.differences(index(0), ()))


def test_the_feature_cache_tells_frames_apart_and_hashes_a_video_once(recipe, tmp_path):
    video = videos.write(tmp_path / "a.mp4")
    frames = frame_files(video, [0, 1, 2])
    rows = [tiny.chat("a", "b", video=video, video_start=start, video_end=start + 1) for start in (0, 1)]
    rows += [tiny.chat("a", "b", video=frames, fps=1, video_start=start, video_end=start + 1) for start in (0, 1, 2)]
    with_rows(recipe, tmp_path / "data.jsonl", rows)
    recipe["encoders"]["image"] |= {"train": "frozen", "cache": str(tmp_path / "features")}
    with cached_runs.spied(keys, "_file_hash") as hashed:
        cold, warm = cached_runs.run(recipe), cached_runs.run(recipe)
    assert [call.args for call in hashed.call_args_list].count((video,)) == 1
    assert (cold.counts, warm.counts, warm.decoded) == ((0, 7), (7, 0), 0)
    cached_runs.assert_same(warm, cached_runs.run(recipe, cached_runs.OFF))

    videos.write(video, seed=1)
    replaced = cached_runs.run(recipe)
    assert replaced.counts == (3, 4)
    cached_runs.assert_same(replaced, cached_runs.run(recipe, cached_runs.OFF))


def test_a_run_that_has_learnt_two_videos_tells_them_apart(recipe, tmp_path):
    answers = {videos.write(tmp_path / f"{word}.mp4", 10, seed=seed): word for seed, word in enumerate(["cat", "dog"])}
    rows = [tiny.chat("<video>what", word, video=video) for video, word in answers.items()]
    with_rows(recipe, tmp_path / "data.jsonl", rows)
    recipe["data"]["eval"] = recipe["data"]["train"]
    run = train(recipe, "train.steps=40", "train.batch_size=2", "train.lr=3e-3").output
    cat, dog = answers
    assert motley.generate(run, "what", video=cat) == "cat"
    assert CliRunner().invoke(app, ["generate", str(run), "--prompt", "what", "--video", dog]).stdout == "dog\n"
    scores = motley.evaluate(run)
    assert (scores.exact_match, scores.shuffled_exact_match) == (1, 0)
