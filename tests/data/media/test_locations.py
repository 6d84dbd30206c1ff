"""A slice of a file reads as a file with just those bytes does."""

import io
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from motley.data.media.audio import clip_size, read_clip
from motley.data.media.images import image_header, read_image
from motley.data.media.locations import Slice, opened
from tests import tiny

PLACES = st.integers(-300_000, 300_000)


def embedded(path):
    """The file's bytes between others."""
    content, holder = Path(path).read_bytes(), Path(path).with_name("holder")
    holder.write_bytes(b"before" + content + b"after")
    return Slice.of(holder, len(b"before"), len(content))


@given(moves=st.lists(st.tuples(PLACES, st.sampled_from([io.SEEK_CUR, io.SEEK_END]), PLACES), max_size=6))
def test_seeks_and_reads_equal_those_in_memory(moves, tmp_path):
    (tmp_path / "own").write_bytes(content := np.random.default_rng(0).bytes(200_000))
    with opened(embedded(tmp_path / "own")) as mine, io.BytesIO(content) as theirs:
        for offset, whence, count in moves:
            assert mine.seek(offset, whence) == theirs.seek(offset, whence)
            assert mine.read(max(count, -1)) == theirs.read(count)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "gif", "bmp", "tiff", "ppm", "jp2", "ico"])
def test_an_embedded_image_equals_its_file(suffix, tmp_path):
    path = tiny.noise(tmp_path / f"a.{suffix}")
    assert image_header(embedded(path)) == image_header(path)
    assert read_image(embedded(path)).tobytes() == read_image(path).tobytes()


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg", "mp3"])
def test_an_embedded_clip_equals_its_file(suffix, tmp_path):
    path = tiny.hiss(tmp_path / f"a.{suffix}", seconds=3)
    mine, theirs = (read_clip(own, clip_size(own, 2.1, 0.5), 16_000) for own in (embedded(path), path))
    assert np.array_equal(mine, theirs)


def test_the_size_of_an_embedded_clip_takes_no_memory_for_its_sound(tmp_path):
    location = embedded(tiny.hiss(tmp_path / "a.wav", seconds=300))  # 9.6 MB
    tracemalloc.start()
    try:
        assert clip_size(location).frames == 300 * 16_000
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
