"""Videos in the spellings of the tools and data sets that write them."""

import pytest

from motley.data.conversation import Media
from motley.data.index import notes
from motley.data.media.locations import FrameList
from motley.data.problems import BadSample
from motley.data.rows.reader import read_row
from motley.data.rows.schema import RowSchema
from tests.tiny import chat

FRAMES = ["1.jpg", "2.jpg"]


def file(name="a.mp4", offset=0.0, duration=None):
    return Media(name, "video", offset, duration)


def frames(images=FRAMES, fps=0.0, offset=0.0, duration=None):
    return Media(FrameList(tuple(images), fps), "video", offset, duration)


def part(columns=None, **keys):
    return chat([keys, {"type": "text", "text": "q"}], "a", **(columns or {}))


def turn(**keys):
    return {"messages": [{"role": "user", "content": "q", **keys}, {"role": "assistant", "content": "a"}]}


def question(row, **settings):
    """The parts of the row's first turn. No key is left unread."""
    reading = read_row(row, RowSchema(**settings))
    assert not reading.unread_keys
    assert not [note for note in reading.notes if note.startswith(notes.UNREAD_COLUMN)]
    return list(reading.conversations[0].turns[0].parts)


@pytest.mark.parametrize(
    ("row", "videos"),
    [
        (chat("<video>q", "a", videos=["a.mp4"]), [file()]),
        (chat("q", "a", video="a.mp4"), [file()]),
        (chat("q", "a", video_path="a.mp4"), [file()]),
        (chat("q", "a", video={"bytes": None, "path": "a.mp4"}), [file()]),
        (chat("<video>a.mp4</video>q", "a"), [file()]),
        (chat("<video><video>q", "a", videos=["a.mp4", "b.webm"]), [file(), file("b.webm")]),
        (chat("<video 2><video 1>q", "a", video_1="a.mp4", video_2="b.mkv"), [file("b.mkv"), file()]),
        (turn(videos=["a.mp4"]), [file()]),
        (part(type="video", video="a.mp4"), [file()]),
        (part(type="video", path="a.mp4"), [file()]),
        (part(type="video", video=["a.mp4"]), [file()]),
        (part(type="video_url", video_url={"url": "a.mp4"}), [file()]),
        (part({"videos": ["a.mp4"]}, type="video"), [file()]),
        # Lists of frames.
        (chat("<video>q", "a", videos=[FRAMES]), [frames()]),
        (chat("<video>q", "a", videos=FRAMES), [frames()]),
        (chat("<video>q", "a", video=FRAMES, fps=2), [frames(fps=2)]),
        (chat("q", "a", videos="[['1.jpg', '2.jpg'], ['3.png']]"), [frames(), frames(["3.png"])]),
        (chat("q", "a", videos=[FRAMES, "a.mp4"]), [frames(), file()]),
        (chat("q", "a", videos=[{"frames": FRAMES, "fps": 4}]), [frames(fps=4)]),
        (chat("q", "a", videos=[[{"path": name} for name in FRAMES]]), [frames()]),
        (turn(video=FRAMES, fps=2), [frames(fps=2)]),
        (part(type="video", video=FRAMES), [frames()]),
        (part(type="video", video=FRAMES, sample_fps="0.5"), [frames(fps=0.5)]),
        (part({"fps": 2}, type="video", video=FRAMES), [frames(fps=2)]),
        # Stretches.
        (chat("q", "a", video="a.mp4", video_start="1.5", video_end=4, duration=60), [file(offset=1.5, duration=2.5)]),
        (chat("q", "a", video="a.mp4", video_end=4), [file(duration=4)]),
        (chat("q", "a", videos=[{"path": "a.mp4", "start": 1}, "b.mp4"]), [file(offset=1), file("b.mp4")]),
        (turn(video="a.mp4", video_start=1), [file(offset=1)]),
        (part(type="video", video="a.mp4", video_start=1, video_end=3), [file(offset=1, duration=2)]),
        (part(type="video", video="a.mp4", start_time=0, end_time=3), [file(duration=3)]),
        (part(type="video", video="a.mp4", offset=1, duration=2), [file(offset=1, duration=2)]),
        (part(type="video_url", video_url={"url": "a.mp4", "start": 1}), [file(offset=1)]),
        (part({"video_start": 1}, type="video", video="a.mp4"), [file(offset=1)]),
        (part({"videos": ["a.mp4"]}, type="video", start=1), [file(offset=1)]),
        (part(type="video", video=FRAMES, fps=2, start=0.5), [frames(fps=2, offset=0.5)]),
    ],
)
def test_each_spelling_gives_its_videos(row, videos):
    assert question(row) == [*videos, "q"]


@pytest.mark.parametrize("row", [chat("q", "a", video="a.mp4"), part(type="video", video="a.mp4")])
def test_times_that_may_be_labels_count_only_where_the_recipe_says_so(row):
    row = row | {"start": 1, "end": 3}
    with pytest.raises(BadSample, match=r"stretch of the video.*columns: \{start: start, end: end\}"):
        question(row)
    assert question(row, columns={"start": "start", "end": "end"}) == [file(offset=1, duration=2), "q"]


@pytest.mark.parametrize(
    "key", ["fps", "nframes", "num_frames", "max_frames", "max_pixels", "total_pixels", "resized_height", "raw_fps"]
)
def test_a_key_that_samples_one_video_its_own_way_is_named(key):
    setting = {key: 4}
    for row in (
        part(type="video", video="a.mp4", **setting),
        part(type="video_url", video_url={"url": "a.mp4", **setting}),
        part({"videos": ["a.mp4"]}, type="video", **setting),
        turn(video="a.mp4", **setting),
        chat("q", "a", videos=[{"path": "a.mp4", **setting}]),
    ):
        assert read_row(row, RowSchema()).unread_keys == {key}
        assert question(row, ignore=(key,)) == [file(), "q"]
    assert read_row(chat("q", "a", video="a.mp4", **setting), RowSchema()).notes == [notes.UNREAD_COLUMN + key]


def test_the_video_that_a_frame_came_from_is_not_read():
    assert question(chat("q", "a", image="1.jpg", video_path="a.mp4")) == [Media("1.jpg"), "q"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat("<video><video>q", "a", videos=FRAMES), "2 <video> placeholders but 1 video"),
        (chat("q", "a", videos=["1.jpg", "a.mp4"]), "both images and videos"),
        (part(type="video", video=["a.mp4", "b.mp4"]), "must hold images, but this holds 2 videos"),
        (chat("q", "a", videos=[["1.jpg"] * 10_001]), "over the limit of 10,000 frames"),
        (part(type="video", video=FRAMES, fps=0), "`fps` must be frames a second"),
        (part(type="video", video="a.mp4", video_start="0:05"), "`video_start` must be seconds"),
        (part(type="video", video="a.mp4", start=3, end=1), "ends at 1 s, but begins at 3 s"),
        (part({"video_start": 2}, type="video", video="a.mp4", start=1), "two different stretches"),
        (chat("q", "a", video="a.mp4", video_start_ms=20), "only seconds are read"),
        (chat("q", "a", frames=FRAMES), r"columns: \{video: frames\}"),
        (chat("q", "a", video={"movie": "a.mp4"}), "not a media reference"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_video_is_refused_with_its_cause(row, message):
    with pytest.raises(BadSample, match=message):
        question(row)
