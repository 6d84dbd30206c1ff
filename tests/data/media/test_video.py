"""Video files, against one plain pass of the decoder over the whole file."""

import struct
from bisect import bisect_right
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import PIL.Image
import pytest
from transformers.video_utils import read_video_pyav

from motley.data import limits
from motley.data.media.locations import FrameList, locate
from motley.data.media.video import VideoModality
from motley.data.problems import BadSample
from tests import tiny, videos

VIDEO = VideoModality()
NTSC = Fraction(30000, 1001)
FILES = {
    "mp4": ("a.mp4", {}),
    "mov": ("a.mov", {}),
    "mkv": ("a.mkv", {}),
    "webm": ("a.webm", {}),
    "avi": ("a.avi", {}),
    "h264 in avi": ("a.avi", {"codec": "libx264"}),
    "mjpeg": ("a.avi", {"codec": "mjpeg"}),
    "vp8": ("a.webm", {"codec": "libvpx"}),
    "hevc": ("a.mp4", {"codec": "libx265", "options": {"x265-params": "log-level=none:pools=none"}}),
    "av1": ("a.mp4", {"codec": "libsvtav1", "options": {"preset": "12", "svtav1-params": "lp=1"}}),
    "mpeg4": ("a.mp4", {"codec": "mpeg4"}),
    "open gop": ("a.mp4", {"options": {"x264-params": "open-gop=1:bframes=3"}}),
    "open gop in mkv": ("a.mkv", {"options": {"x264-params": "open-gop=1:bframes=3"}}),
    "no edit list": ("a.mp4", {"muxer": {"use_editlist": "0"}}),
    "fragmented": ("a.mp4", {"muxer": {"movflags": "frag_keyframe+empty_moov"}}),
    "fragments behind a first": ("a.mp4", {"muxer": {"movflags": "frag_keyframe"}}),
    "live webm": ("a.webm", {"muxer": {"live": "1"}}),
    "late mp4": ("a.mp4", {"muxer": {"output_ts_offset": "7.3"}}),
    "late mkv": ("a.mkv", {"muxer": {"output_ts_offset": "7.3"}}),
}


def read(path, numbers, offset=0.0, duration=None):
    header = VIDEO.header(str(path), offset, duration)
    return [np.asarray(frame) for frame in VIDEO.decode_frames(str(path), header, numbers)]


def numbers_of(frames, among):
    """Which frames these are, to the last bit."""
    numbers = {frame.tobytes(): number for number, frame in enumerate(among)}
    return [numbers.get(frame.tobytes()) for frame in frames]


@pytest.mark.parametrize("fps", [10, NTSC], ids=["10", "ntsc"])
@pytest.mark.parametrize("kind", FILES)
def test_at_a_constant_rate_a_number_is_that_frame(kind, fps, tmp_path):
    name, settings = FILES[kind]
    path = videos.write(tmp_path / name, 50, fps, **settings)
    every = videos.decoded(path)
    header = VIDEO.header(path)
    assert (header.width, header.height, header.frame_count, header.fps) == (32, 24, 50, float(fps))
    alone = [[number] for number in (*range(9, 26), *range(45, 50))]  # around keyframes, and at the end
    for numbers in (list(range(50)), [0, 0, 7, 7, 30, 49, 49], list(range(1, 50, 5)), *alone):
        assert numbers_of(read(path, numbers), every) == numbers


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.webm"])
def test_at_a_variable_rate_a_number_is_the_frame_on_screen_at_its_time(name, tmp_path):
    gaps = np.random.default_rng(0).choice([20, 40, 100, 700], size=59)
    times = [0, *np.cumsum(gaps).tolist()]
    path = videos.write(tmp_path / name, times=times)
    every = videos.decoded(path)
    header = VIDEO.header(path)
    assert header.frame_count / header.fps == pytest.approx(times[-1] / 1000, abs=0.75)
    for numbers in (range(header.frame_count), range(3, header.frame_count, 17)):
        on_screen = [bisect_right(times, 1000 * number / header.fps + 2) - 1 for number in numbers]
        assert numbers_of(read(path, numbers), every) == on_screen


@pytest.mark.parametrize("size", [(32, 24), (70, 38)])
def test_frames_and_figures_are_those_of_transformers_reader(size, tmp_path):
    path = videos.write(tmp_path / "a.mp4", 40, NTSC, size)
    expected, metadata = read_video_pyav(path, lambda metadata: [0, 13, 39])
    header = VIDEO.header(path)
    assert (header.frame_count, header.fps) == (metadata.total_num_frames, metadata.fps)
    assert np.array_equal(read(path, [0, 13, 39]), expected)


@pytest.mark.parametrize("name", ["a.avi", "a.mkv"])
def test_a_title_need_not_be_utf8(name, tmp_path):
    path = Path(videos.write(tmp_path / name, edit=lambda stream: stream.metadata.update(title="Cafe du Nord")))
    expected = videos.decoded(path)
    assert b"Cafe du Nord" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Cafe du Nord", "Café du Nord".encode("latin-1")))
    assert numbers_of(read(str(path), [0, 29]), expected) == [0, 29]


def remuxed(source, target, change):
    """A copy of a video's packets. `change` may edit each, and says whether it is kept."""
    with av.open(source) as old, av.open(str(target), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in old.demux(video=0):
            if packet.size and change(packet):
                packet.stream = stream
                new.mux(packet)
    return str(target)


def test_frames_that_an_edit_list_hides_do_not_count(tmp_path):
    """As after a cut without encoding, which keeps the frames from the keyframe on."""

    def earlier(packet):
        packet.pts -= 5 * packet.duration
        packet.dts -= 5 * packet.duration
        return True

    whole = videos.write(tmp_path / "whole.mp4")
    cut = remuxed(whole, tmp_path / "cut.mp4", earlier)
    assert VIDEO.header(cut).frame_count == 25
    assert numbers_of(read(cut, [0, 9, 24]), videos.decoded(whole)) == [5, 14, 29]


def test_a_last_frame_without_a_duration_moves_no_other(tmp_path):
    """It raises the average rate that the header gives."""

    def shorten_last(packet):
        if packet.pts == 29 * packet.duration:
            packet.duration = 1
        return True

    path = remuxed(videos.write(tmp_path / "a.mp4", options={"bf": "0"}), tmp_path / "b.mp4", shorten_last)
    assert VIDEO.header(path).fps > 10.3
    assert numbers_of(read(path, range(30)), videos.decoded(path)) == list(range(30))


def test_a_stream_that_changes_its_size_keeps_the_first(tmp_path):
    sizes = [(32, 24), (64, 48)]
    halves = [videos.write(tmp_path / f"{size[0]}.webm", 10, size=size, codec="libvpx") for size in sizes]
    with av.open(halves[0]) as first, av.open(halves[1]) as second, av.open(str(tmp_path / "a.webm"), "w") as joined:
        stream = joined.add_stream_from_template(first.streams.video[0])
        for milliseconds, half in ((0, first), (1000, second)):
            for packet in list(half.demux(video=0))[:-1]:
                packet.pts = packet.dts = packet.pts + milliseconds
                packet.stream = stream
                joined.mux(packet)
    early, late = read(tmp_path / "a.webm", [5, 15])
    assert np.array_equal(early, videos.decoded(halves[0])[5])
    halved = np.asarray(PIL.Image.fromarray(videos.decoded(halves[1])[5]).resize(sizes[0], PIL.Image.BILINEAR))
    assert np.corrcoef(late.flatten(), halved.flatten())[0, 1] > 0.9


def test_a_sound_track_that_goes_on_does_not_lengthen_the_video(tmp_path):
    def add_sound(stream):
        sound = stream.container.add_stream("pcm_s16le", 8000, layout="mono")
        for second in range(8):
            frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.int16), layout="mono")
            frame.sample_rate, frame.pts = 8000, 8000 * second
            stream.container.mux(sound.encode(frame))

    for name in ("a.mkv", "a.mov", "a.avi"):
        path = videos.write(tmp_path / name, edit=add_sound)
        assert VIDEO.header(path).frame_count == 30
        assert numbers_of(read(path, [3, 29]), videos.decoded(path)) == [3, 29]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.webm", "a.avi"])
def test_a_video_may_have_one_frame(name, tmp_path):
    path = videos.write(tmp_path / name, 1)
    assert VIDEO.header(path).frame_count == 1
    assert np.array_equal(read(path, [0, 0]), videos.decoded(path) * 2)


def turned(path, a, b, c, d):
    """Writes a display matrix into an MP4's track header."""
    content = bytearray(Path(path).read_bytes())
    matrix = content.index(b"tkhd") + 44
    struct.pack_into(">5i", content, matrix, *(value << 16 for value in (a, b, 0, c, d)))
    Path(path).write_bytes(content)


@pytest.mark.parametrize(
    "matrix",
    [(0, 1, -1, 0), (-1, 0, 0, -1), (0, -1, 1, 0), (-1, 0, 0, 1), (1, 0, 0, -1), (0, 1, 1, 0), (0, -1, -1, 0)],
    ids=str,
)
def test_frames_stand_as_the_display_matrix_puts_them(matrix, tmp_path):
    path = videos.write(tmp_path / "a.mp4")
    stored = videos.decoded(path)[17]
    turned(path, *matrix)
    a, b, c, d = matrix
    y, x = np.indices(stored.shape[:2])
    shown_x, shown_y = a * x + c * y, b * x + d * y  # as the format defines it
    expected = np.zeros((np.ptp(shown_y) + 1, np.ptp(shown_x) + 1, 3), np.uint8)
    expected[shown_y - shown_y.min(), shown_x - shown_x.min()] = stored
    header = VIDEO.header(path)
    assert (header.height, header.width) == expected.shape[:2]
    assert np.array_equal(read(path, [17])[0], expected)


@pytest.mark.parametrize(
    ("offset", "duration", "first", "count"),
    [(1.0, 1.5, 10, 15), (0.7, 0.1, 7, 1), (1.25, 0.5, 13, 5), (2.0, None, 20, 10), (2.5, 99, 25, 5)],
)
def test_a_stretch_is_the_frames_that_begin_within_it(offset, duration, first, count, tmp_path):
    path = videos.write(tmp_path / "a.mkv", muxer={"output_ts_offset": "4"})
    assert VIDEO.header(path, offset, duration).frame_count == count
    frames = read(path, range(count), offset, duration)
    assert numbers_of(frames, videos.decoded(path)) == list(range(first, first + count))


@pytest.mark.parametrize("kind", ["mp4", "mkv", "webm", "avi", "fragmented"])
@pytest.mark.parametrize("share", [0.02, 0.6, 0.9])
def test_a_file_that_is_cut_short_is_refused_by_its_header(kind, share, tmp_path):
    name, settings = FILES[kind]
    settings = {"muxer": {"movflags": "faststart"}} if kind == "mp4" else settings
    path = Path(videos.write(tmp_path / name, **settings))
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(BadSample, match=r"unreadable video: .*cut short"):
        VIDEO.header(str(path))


@pytest.mark.parametrize("header_bytes", [0, 3, 7])
def test_a_fragment_that_ends_before_its_data_is_cut_short(header_bytes, tmp_path):
    name, settings = FILES["fragmented"]
    path = Path(videos.write(tmp_path / name, **settings))
    last_data_box = path.read_bytes().rindex(b"mdat") - 4
    path.write_bytes(path.read_bytes()[: last_data_box + header_bytes])
    with pytest.raises(BadSample, match=r"unreadable video: .*cut short"):
        VIDEO.header(str(path))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.webm", "a.avi"])
def test_a_hole_is_found_by_the_frames_in_it_and_by_no_others(name, tmp_path):
    """So neither the header nor a frame far from it reads that part of the file."""
    path = videos.write(tmp_path / name, 240, muxer={"cluster_time_limit": "1000"})
    every = videos.decoded(path)
    with av.open(path) as container:
        places = [packet.pos for packet in container.demux(video=0)]
    with open(path, "r+b") as file:
        file.seek(places[110] - 16)
        file.write(bytes(places[130] - places[110]))
    assert numbers_of(read(path, [2, 200]), every) == [2, 200]
    for numbers in ([115], [125], range(100, 140)):
        with pytest.raises(BadSample, match="unreadable video"):
            read(path, numbers)


@pytest.mark.parametrize(
    "text",
    ["ffconcat version 1.0\nfile a.mp4\n", "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\na.mp4\n#EXT-X-ENDLIST\n", ""],
    ids=["concat", "hls", "empty"],
)
def test_a_list_of_other_files_is_no_video(text, tmp_path):
    videos.write(tmp_path / "a.mp4")
    for name in ("list.mp4", "list.m3u8", "list.ffconcat"):
        (tmp_path / name).write_text(text)
        with pytest.raises(BadSample, match="not a known video format; MP4, MOV, WebM, MKV and AVI are read"):
            VIDEO.header(str(tmp_path / name))


def box(name, content):
    return struct.pack(">I4s", 8 + len(content), name) + content


def test_a_movie_whose_frames_lie_in_another_file_is_not_followed(tmp_path):
    """A QuickTime reference movie has the header of a video, and an alias in place of its frames."""
    content = bytearray(Path(videos.write(tmp_path / "a.mov")).read_bytes())
    target = b"disk:a.mov"
    names = struct.pack(">10xB27s12xB63s16xhh16x", 4, b"disk", 5, b"a.mov", 1, 1)
    alias = box(b"alis", bytes(4) + names + struct.pack(">hh10shh", 2, len(target), target, -1, 0))
    entry = content.index(b"dref") + 12
    growth = len(alias) - 12
    for name in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        size = content.rindex(name, 0, entry) - 4
        struct.pack_into(">I", content, size, struct.unpack_from(">I", content, size)[0] + growth)
    content[entry : entry + 12] = alias
    (tmp_path / "reference.mov").write_bytes(content)
    with av.open(str(tmp_path / "reference.mov"), options={"enable_drefs": "1"}) as followed:
        assert len(list(followed.decode(video=0))) == 30
    with pytest.raises(BadSample, match="unreadable video"):
        VIDEO.header(str(tmp_path / "reference.mov"))


def test_what_is_no_video_says_why(tmp_path):
    with av.open(str(tmp_path / "sound.mp4"), "w") as container:
        sound = container.add_stream("aac", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        container.mux(sound.encode(frame))
    for location, cause in (("sound.mp4", "holds no video"), ("none.mp4", "missing video"), (".", "not a file")):
        with pytest.raises(BadSample, match=cause):
            VIDEO.header(str(tmp_path / location))
    with pytest.raises(BadSample, match=r"empty video: .* is 3 s long"):
        VIDEO.header(videos.write(tmp_path / "a.mp4"), offset=3.0)


@pytest.mark.parametrize("change", [{"frames": 31}, {"fps": 12}, {"size": (24, 32)}], ids=str)
def test_a_video_that_has_changed_is_noticed(change, tmp_path):
    path = videos.write(tmp_path / "a.mp4")
    indexed = VIDEO.header(path)
    videos.write(path, **change)
    assert VIDEO.header(path) != indexed
    with pytest.raises(BadSample, match=r"changed video: .* but had 30 frames of 32 × 24 at 10 a second"):
        next(VIDEO.decode_frames(path, indexed, [0]))


def test_a_video_beyond_a_limit_is_refused(tmp_path, monkeypatch):
    long = videos.write(tmp_path / "long.mkv", times=[hour * 3_600_000 for hour in range(8)], options={"bf": "0"})
    with pytest.raises(BadSample, match=r"video too long: .* over the limit of 21,600 s"):
        VIDEO.header(long)
    assert numbers_of(read(long, [0], offset=7300, duration=5), videos.decoded(long)) == [2]
    with pytest.raises(BadSample, match="video too fast"):
        VIDEO.header(videos.write(tmp_path / "fast.mp4", fps=2000))

    monkeypatch.setattr(limits, "PIXELS_AFTER_KEYFRAME", 40 * 2**18)
    assert len(read(videos.write(tmp_path / "keys.mp4", 60), range(60))) == 60
    with pytest.raises(BadSample, match="over 40 frames after a keyframe"):
        read(videos.write(tmp_path / "no keys.mp4", 60, options={"g": "99", "sc_threshold": "0"}), [59])
    monkeypatch.setattr(limits, "FRAME_PIXELS", 700)
    with pytest.raises(BadSample, match=r"video too large: .* 700 pixels a frame"):
        VIDEO.header(videos.write(tmp_path / "large.mp4"))


def listed(folder, names, fps=0.0):
    return locate(FrameList(tuple(names), fps), folder)


def test_a_list_of_frames_is_its_images(tmp_path):
    names = [f"{number}.png" for number in range(6)]
    images = [np.asarray(PIL.Image.open(tiny.noise(tmp_path / name, seed))) for seed, name in enumerate(names)]
    assert VIDEO.header(listed(tmp_path, names)).size("video") == ("video", 24, 20, 6, 0.0, True)
    assert numbers_of(read(listed(tmp_path, names), [0, 5, 5]), images) == [0, 5, 5]
    assert numbers_of(read(listed(tmp_path, names, 2), [0, 1], offset=1.5), images) == [3, 4]
    with pytest.raises(BadSample, match="no times unless it has an `fps`"):
        VIDEO.header(listed(tmp_path, names), offset=1.0)


def test_a_faulty_list_of_frames_says_why(tmp_path):
    first = PIL.Image.open(tiny.noise(tmp_path / "a.png"))
    first.save(tmp_path / "moving.gif", save_all=True, append_images=[first.rotate(180)])
    tiny.noise(tmp_path / "small.png", size=(8, 8))
    for name, cause in (("none.png", "missing image"), ("small.png", "unlike sizes"), ("moving.gif", "animated")):
        with pytest.raises(BadSample, match=cause):
            VIDEO.header(listed(tmp_path, ["a.png", name]))
    location = listed(tmp_path, ["a.png"])
    indexed = VIDEO.header(location)
    tiny.noise(tmp_path / "a.png", size=(8, 8))
    with pytest.raises(BadSample, match="changed video"):
        next(VIDEO.decode_frames(location, indexed, [0]))
