import numpy as np
import pytest
import soundfile

from motley.data.media.audio import clip_size, read_clip
from motley.data.problems import BadSample


def tone(pitch, rate, seconds=1.0, start=0.0):
    return np.sin(2 * np.pi * pitch * (start + np.arange(round(seconds * rate)) / rate))


def heard(path, *stretch):
    return read_clip(str(path), clip_size(str(path), *stretch), 16_000)


@pytest.mark.parametrize("rate", [8000, 16_000, 44_100, 48_000])
@pytest.mark.parametrize(("kind", "off"), [("WAV", 1e-3), ("FLAC", 1e-3), ("OGG", 0.03), ("MP3", 0.03)])
def test_a_stereo_file_at_any_rate_is_heard_as_the_mean_of_its_channels(kind, off, rate, tmp_path):
    """Its name says nothing true. The ends are left out, where a sudden tone rings."""
    best = {"MP3": {"compression_level": 0, "bitrate_mode": "CONSTANT"}}.get(kind, {})
    soundfile.write(
        tmp_path / "clip.raw", 0.4 * np.stack([tone(440, rate, 3), tone(1000, rate, 3)], 1), rate, format=kind, **best
    )
    for start, seconds in ((0, 3), (0.25, 0.5), (2.4, 0.5)):
        expected = 0.2 * (tone(440, 16_000, seconds, start) + tone(1000, 16_000, seconds, start))
        samples = heard(tmp_path / "clip.raw", start, seconds)
        assert len(samples) == len(expected)
        assert np.abs(samples - expected)[800:-800].max() < off


def test_what_is_too_high_for_the_new_rate_is_filtered_out_and_not_folded_back(tmp_path):
    soundfile.write(tmp_path / "high.wav", 0.9 * tone(12_000, 48_000), 48_000)
    assert np.abs(heard(tmp_path / "high.wav"))[800:-800].max() < 1e-3


def test_a_long_file_of_many_channels_is_read_whole(tmp_path):
    channels = np.random.default_rng(0).uniform(-1, 1, (20 * 16_000 + 1, 6)).astype(np.float32)
    soundfile.write(tmp_path / "a.wav", channels, 16_000, "FLOAT")
    assert np.array_equal(heard(tmp_path / "a.wav"), channels.mean(axis=1))


@pytest.mark.parametrize(("samples", "message"), [([], "empty audio"), ([0.0, np.nan], "not finite")])
def test_a_clip_without_sound_in_it_is_a_bad_sample(samples, message, tmp_path):
    soundfile.write(tmp_path / "a.wav", np.array(samples), 16_000, "FLOAT")
    with pytest.raises(BadSample, match=message):
        heard(tmp_path / "a.wav")


def test_a_flac_without_a_length_reads_like_one_with_it(tmp_path):
    soundfile.write(whole := tmp_path / "a.flac", np.random.default_rng(0).uniform(-0.5, 0.5, 20_000), 16_000)
    content = bytearray(whole.read_bytes())
    content[21] &= 0xF0
    content[22:26] = bytes(4)  # the header's count of samples, as an encoder leaves it in a pipe
    (streamed := tmp_path / "b.flac").write_bytes(content)
    for stretch in ((0, None), (1.0, 5.0)):
        mine, theirs = (read_clip(str(own), clip_size(str(own), *stretch), 16_000) for own in (streamed, whole))
        assert np.array_equal(mine, theirs)
