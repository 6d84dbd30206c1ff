"""Data as other trainers' users have it, from the file to what the model sees."""

import base64
import functools
import http.server
import json
import struct
import threading
import zlib
from pathlib import Path

import datasets
import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import motley
from motley import MotleyError
from motley.data import limits
from motley.engine.logging.reporter import Silent
from tests import tiny
from tests.data.archives import as_tar
from tests.tiny import chat


def llava(*texts, **fields):
    speakers = ("human", "gpt")
    return {"conversations": [{"from": speakers[at % 2], "value": text} for at, text in enumerate(texts)], **fields}


def encoded(path):
    return base64.b64encode(Path(path).read_bytes()).decode()


TWO = "user: a | assistant: ⟦b⟧ | user: c | assistant: ⟦d⟧"
ROWS = [
    (llava("<image>\nwhy", "cat", image="a.png", id=7), "user: <image>\nwhy | assistant: ⟦cat⟧"),
    (llava("why<image><image>", "cat", image=["a.png", "b.png"]), "user: why<image><image> | assistant: ⟦cat⟧"),
    (llava("a", "b", "<image>c", "d", image="a.png"), TWO.replace("user: c", "user: <image>c")),
    (llava("a", "b", "c", "d", system="be brief"), f"system: be brief | {TWO}"),
    (chat("<audio>or<image>", "a", images=["a.png"], audios=["a.wav"]), "user: <audio 10>or<image> | assistant: ⟦a⟧"),
    (chat("why", "a", audios=["a.wav"], images=["a.png"]), "user: <image><audio 10>why | assistant: ⟦a⟧"),
    ({"query": "c", "response": "d", "history": [["a", "b"]]}, TWO),
    ({"instruction": "add", "input": "1 2", "output": 3}, "user: add\n1 2 | assistant: ⟦3⟧"),
    ({"instruction": "add", "input": "", "output": 0, "text": "all of it"}, "user: add | assistant: ⟦0⟧"),
    ({"messages": [{"role": "assistant", "content": "a cat"}]}, "assistant: ⟦a cat⟧"),
    ({"messages": [{"role": "assistant", "content": "a<image>cat"}], "images": "a.png"}, "assistant: ⟦a⟧<image>⟦cat⟧"),
    (
        chat([{"type": "text", "text": "why"}, {"type": "image"}], "a", images=["a.png"]),
        "user: why<image> | assistant: ⟦a⟧",
    ),
    ({"prompt": "a", "completion": "b"}, "user: a | assistant: ⟦b⟧"),
    (
        {"prompt": chat("a", "b", "c")["messages"], "completion": [{"role": "assistant", "content": "d"}]},
        TWO.replace("⟦b⟧", "b"),
    ),
    ({"texts": [{"user": "a", "assistant": "b", "source": "x"}, {"user": "c", "assistant": "d"}]}, TWO),
    ({"audio_filepath": "a.wav", "text": "hello"}, "user: <audio 10> | assistant: ⟦hello⟧"),
    ({"audio_filepath": "a.wav", "text": "a", "offset": 0.4, "duration": "0.16"}, "user: <audio 2> | assistant: ⟦a⟧"),
    ({"audio_filepath": "a.wav", "text": "a", "offset": 0.4, "duration": 0.41}, "user: <audio 5> | assistant: ⟦a⟧"),
    ({"audioFilepath": "a.wav", "text": "a", "offset": 0.4, "duration": "NaN"}, "user: <audio 5> | assistant: ⟦a⟧"),
    ({"audio": "a.wav", "sentence": "a", "duration": 0.1}, "user: <audio 10> | assistant: ⟦a⟧"),
    ({"file_name": "a.wav", "text": 7}, "user: <audio 10> | assistant: ⟦7⟧"),
    ({"text": "7 cats {{ 7 * 7 }}"}, "7⟦ cats {{ 7 * 7 }}⟧<|im_end|>"),
    ({"text": "7<image> cat", "images": ["a.png"]}, "7<image>⟦ cat⟧<|im_end|>"),
    (
        chat("<image> and <audio>", "<image>", images=None, audios=[], image="", video=float("nan")),
        "user: <image> and <audio> | assistant: ⟦<image>⟧",
    ),
    (
        {"Messages": [{"Role": " USER", "Content": "a"}, {"role": "Assistant", "content": True}]},
        "user: a | assistant: ⟦true⟧",
    ),
]


def test_every_shape_is_recognised_in_one_file(seen):
    assert seen([row for row, _ in ROWS]) == [text for _, text in ROWS]


def test_a_chat_without_an_answer_is_counted_and_teaches_nothing(seen, capsys):
    empty = [{"texts": [], "images": ["a.png"]}, {"prompt": "a", "completion": ""}, {"messages": None}, {"text": ""}]
    assert seen([*empty, chat("a", "b")]) == ["user: a | assistant: ⟦b⟧"]
    assert "skipped 4 × nothing supervised" in capsys.readouterr().err


def test_openai_parts_carry_their_own_media_and_a_weight_of_zero_masks(seen, tmp_path):
    parts = [
        {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{encoded(tmp_path / 'a.png')}"}},
        {"type": "text", "text": "and"},
        {"type": "input_audio", "input_audio": {"data": encoded(tmp_path / "a.wav"), "format": "mp3"}},
    ]
    row = chat(parts, "b", "c", [{"type": "text", "text": "d"}])
    row["messages"][1]["weight"] = 0
    assert seen([{"image": encoded(tmp_path / "a.png"), "text": "7"}]) == ["user: <image> | assistant: ⟦7⟧"]
    assert seen([row]) == ["user: <image>and<audio 10> | assistant: b | user: c | assistant: ⟦d⟧"]


def test_embedded_media_train_as_files_do_and_nothing_is_extracted(both, seen, tmp_path):
    image, clip = ((tmp_path / name).read_bytes() for name in ("a.png", "a.wav"))
    texts = [{"user": "why", "assistant": "cat"}]
    table = [{"images": [{"bytes": image, "path": None}], "audio": {"bytes": clip, "path": "gone.wav"}, "texts": texts}]
    pq.write_table(pa.Table.from_pylist(table), tmp_path / "data.parquet")
    about = json.dumps({"texts": texts, "image": "gone.png"}).encode()
    members = {"../member.png": image, "../member.json": about, "../member.wav": clip}
    (tmp_path / "data.tar").write_bytes(as_tar(members))
    (tmp_path / "data.csv").write_text(f"messages,images,audio\n\"{chat('why', 'cat')['messages']}\",['a.png'],a.wav\n")
    assert seen([chat("why", "cat", image="a.png", audio="a.wav")]) == ["user: <image><audio 10>why | assistant: ⟦cat⟧"]

    losses = set()
    for kind in ("jsonl", "parquet", "tar", "csv"):
        overrides = [f"data.train={tmp_path}/data.{kind}", f"output={tmp_path / kind}", f"data.cache={tmp_path}/cache"]
        losses.add(motley.train(both, overrides, reporter=Silent()).metrics[0]["loss"])
    assert len(losses) == 1
    assert not list(tmp_path.parent.rglob("member.*")) and len(list(tmp_path.glob("cache/*.media"))) == 1


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
def test_a_folder_with_metadata_takes_its_prompt_from_the_recipe(name, seen, tmp_path):
    (tmp_path / "metadata.csv").write_bytes(b'\xef\xbb\xbfFile Name,text\r\na.png,007\r\n\r\na.wav,"a, b"\r\n')
    if name.endswith("jsonl"):
        (tmp_path / "metadata.csv").unlink()
        rows = [{"file_name": "a.png", "text": "007"}, {"file_name": "a.wav", "text": "a, b"}]
        tiny.write_rows(tmp_path / name, rows)
    assert seen(tmp_path, "data.prompt=what") == [
        "user: <image>what | assistant: ⟦007⟧",
        "user: <audio 10>what | assistant: ⟦a, b⟧",
    ]


def test_a_file_name_is_an_image_or_a_clip_by_its_content(seen, shelf, tmp_path):
    (tmp_path / "a.png").rename(tmp_path / "image.wav"), (tmp_path / "a.wav").rename(tmp_path / "clip")
    rows = [{"file_name": name, "text": "7"} for name in ("image.wav", "clip")]
    assert seen(rows) == ["user: <image> | assistant: ⟦7⟧", "user: <audio 10> | assistant: ⟦7⟧"]
    rows[1]["file_name"] = tiny.hiss(tmp_path / "b.wav")
    with pytest.raises(MotleyError, match=r"line 2: no encoder: it has audio, but the recipe has no encoders\.audio"):
        seen(rows, f"encoders={{image: {{model: {shelf.encoder()}}}}}")


def test_a_webdataset_may_have_empty_captions(seen, tmp_path, capsys):
    image, about = (tmp_path / "a.png").read_bytes(), b'{"caption": "old", "url": "http://localhost/", "width": 3}'
    (tmp_path / "0.tar").write_bytes(as_tar({"a.jpg": image, "a.json": about, "a.txt": b"a cat\n"}))
    (tmp_path / "1.tar").write_bytes(as_tar({"b.jpg": image, "b.txt": b""}))
    assert seen(tmp_path / "*.tar") == ["user: <image> | assistant: ⟦a cat⟧", "user: <image> | assistant: ⟦⟧"]
    assert "the text is empty in 1 sample" in capsys.readouterr().err


def test_columns_are_mapped_and_media_without_any_text_are_refused(seen, capsys):
    rows = [{"Photo": "a.png", "label": "cat", "text": "a credit"}]
    assert seen(rows, "data.columns={image: photo, text: label, system: rules}") == ["user: <image> | assistant: ⟦cat⟧"]
    assert "`columns` names rules, which no row has" in capsys.readouterr().err
    assert seen([{"text": "7", "file_name": "a.py", "": "b"}], "data.columns={file_name: null}") == ["7⟦⟧<|im_end|>"]
    with pytest.raises(MotleyError, match=r"its media have no text.*data\.columns"):
        seen([{"image": "a.png", "label": "cat"}])
    with pytest.raises(MotleyError, match=r"data\.columns\.photo: .*write image: photo"):
        seen(rows, "data.columns={photo: image}")


def test_a_column_of_media_that_is_not_read_is_named(seen, tmp_path):
    pq.write_table(
        pa.Table.from_pylist([{"jpg": {"bytes": b"\xff"}, "text": "7", "id": "png"}]), tmp_path / "a.parquet"
    )
    for data, column in (([{"img": ["a.PNG"], "text": "7", "id": "png"}], "img"), (tmp_path / "a.parquet", "jpg")):
        with pytest.raises(MotleyError, match=rf"(?s)ambiguous.*`data.columns: {{image: {column}}}`"):
            seen(data)


def test_a_hub_name_is_read_through_the_datasets_library(seen, tmp_path, monkeypatch):
    """The library's own loader runs, on a local copy of a repository."""
    image = {"bytes": (tmp_path / "a.png").read_bytes(), "path": None}
    (repository := tmp_path / "repository").mkdir()
    for split in ("train", "test"):
        pq.write_table(pa.Table.from_pylist([{"image": image, "text": split}]), repository / f"{split}.parquet")
    load, asked = functools.partial(datasets.load_dataset, str(repository), cache_dir=str(tmp_path / "hub")), []
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets, "load_dataset", lambda *names, revision: asked.append((*names, revision)) or load())
    assert seen("someone/cats") == ["user: <image> | assistant: ⟦train⟧"]
    assert seen("{path: someone/cats, subset: small, split: test, revision: v2}") == [
        "user: <image> | assistant: ⟦test⟧"
    ]
    assert asked == [("someone/cats", None, None), ("someone/cats", "small", "v2")]
    with pytest.raises(MotleyError, match="has no split dev; set `split` to train or test"):
        seen("{path: someone/cats, split: dev}")
    with pytest.raises(MotleyError, match="there is no file"):
        seen("someone/cats.jsonl")


def test_media_on_the_web_are_fetched_once_and_only_if_the_recipe_allows_it(seen, tmp_path):
    requests = []

    class Files(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Files, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        rows = [chat("a", "b", image=f"http://127.0.0.1:{server.server_port}/{name}.png") for name in "aax"]
        try:
            with pytest.raises(MotleyError, match=r"line 1: .* is not downloaded; .*data\.allow_downloads"):
                seen(rows)
            assert not requests
            with pytest.raises(MotleyError, match=r"line 3: failed download: .*404"):
                seen(rows, "data.allow_downloads=true")
            assert seen(rows[:1], "data.allow_downloads=true") == ["user: <image>a | assistant: ⟦b⟧"]
            assert requests == ["/a.png", "/x.png"]
        finally:
            server.shutdown()


def test_truncation_never_cuts_a_clip(seen):
    assert seen([chat("a", "b", "<audio>", "c", audio="a.wav")], "data.max_length=22") == [
        "user: a | assistant: ⟦b⟧ | user: "
    ]


def png_header(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat("<image><image>", "a", image="a.png"), "wrong placeholder count: 2 <image> placeholders but 1 image"),
        (chat("a", "b", audio="b.wav"), r"missing audio: there is no file /.*/b\.wav"),
        ({"file_name": "b.wav", "text": "a"}, "missing audio"),
        (chat("a", "b", audio="a.png"), r"unreadable audio: .*a\.png: .*WAV, FLAC, OGG and MP3"),
        (chat("a", "b", image="."), "unreadable image: .* it is not a file"),
        (
            {"audio_filepath": "a.wav", "text": "a", "offset": 2},
            r"empty audio: .* is 0\.8 s long, and the clip begins at 2",
        ),
        ({"audio_filepath": "a.wav", "text": "a", "duration": "1,5"}, "not a time: `duration` must be seconds"),
        (chat("a", "b", image="large.png"), "image too large: .* over the limit of 150,000,000 pixels"),
        (chat("a", "b", image="bomb.png"), "image too large"),
        (chat("a", "b", audio="long.wav"), "audio too long: .* 3,601 s is over the limit of 3,600 s"),
        ({"text": "a" * (limits.TEXT_CHARACTERS + 1)}, "text too large"),
    ],
    ids=range(11),
)
def test_a_bad_sample_is_found_at_indexing_with_its_place(row, message, seen, tmp_path):
    (tmp_path / "large.png").write_bytes(png_header(15_001, 10_000))
    (tmp_path / "bomb.png").write_bytes(png_header(10**6, 10**6))
    tiny.hiss(tmp_path / "long.wav", seconds=3601, rate=2)
    with pytest.raises(MotleyError, match=rf"data\.jsonl, line 2: {message}"):
        seen([chat("a", "b"), row])


@pytest.mark.parametrize("sizing", ["max_tokens=null", "max_tokens=48", "model={dinov2}"])
def test_extreme_images_train_and_half_a_file_is_a_bad_sample(sizing, both, shelf, tmp_path):
    for name, size in {"wide": (28, 6000), "dot": (1, 1), "half": (200, 200)}.items():
        tiny.noise(tmp_path / f"{name}.jpg", size=size)
    tiny.hiss(tmp_path / "half.flac", seconds=2)
    for file in tmp_path.glob("half.*"):
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    rows = [{"file_name": name, "text": "a"} for name in ("wide.jpg", "dot.jpg", "half.jpg", "half.flac")]
    overrides = ["encoders.image.max_tokens=48", f"encoders.image.{sizing.format(dinov2=shelf.encoder('dinov2'))}"]
    losses = []
    for name, own in (("all", rows), ("good", rows[:2])):
        data = [f"data.train={tiny.write_rows(tmp_path / f'{name}.jsonl', own)}", f"output={tmp_path / name}"]
        (line,) = motley.train(both, [*overrides, *data, "data.on_bad_sample=skip"], reporter=Silent()).metrics
        assert (line["samples"], line["bad_samples"], line["updated"]) == (2, len(own) - 2, True)
        losses.append(line["loss"])
    assert losses[0] == losses[1]


def test_an_image_that_changes_its_size_during_a_run_is_a_bad_sample(recipe, tmp_path):
    data = tiny.write_rows(tmp_path / "data.jsonl", [chat("a", "b", image=tiny.noise(tmp_path / "a.png"))])
    overrides = [f"data.train={data}", "encoders.image.max_tokens=64"]

    class Replacing(Silent):
        def step(self, metrics, steps):
            PIL.Image.fromarray(np.zeros((20, 90), dtype=np.uint8)).save(tmp_path / "a.png")

    with pytest.raises(MotleyError, match=r"line 1: changed image: .* is 90 × 20, but was 24 × 20"):
        motley.train(recipe, [*overrides, "train.steps=3"], reporter=Replacing())
