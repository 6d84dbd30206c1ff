"""Video files, against one plain pass of the decoder over the whole file."""

from bisect import bisect_right
from fractions import Fraction

import numpy as np
import pytest

from motley.data.media.video import VideoModality
from tests import videos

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
    for numbers in (list(range(50)), [0, 0, 7, 7, 30, 49, 49], list(range(1, 50, 5)), *([n] for n in range(50))):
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
