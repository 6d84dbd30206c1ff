import base64
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from motley.data.media.images import image_header, read_image
from motley.data.media.locations import locate
from motley.data.problems import BadSample
from tests import tiny


def palette():
    image = Image.new("P", (4, 2), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    return image


@pytest.mark.parametrize(
    ("image", "saving", "colour"),
    [
        (Image.new("L", (4, 2), 90), {"format": "PNG"}, (90, 90, 90)),
        (Image.new("RGBA", (4, 2), (0, 0, 0, 0)), {"format": "PNG"}, (255, 255, 255)),
        (Image.new("LA", (4, 2), (0, 51)), {"format": "PNG"}, (204, 204, 204)),
        (palette(), {"format": "PNG"}, (10, 20, 30)),
        (palette(), {"format": "PNG", "transparency": 1}, (255, 255, 255)),
        (
            palette(),
            {"format": "GIF", "save_all": True, "append_images": [Image.new("RGB", (4, 2), "red")]},
            (10, 20, 30),
        ),
        (Image.new("CMYK", (4, 2), (255, 0, 0, 0)), {"format": "TIFF"}, (0, 255, 255)),
        (Image.fromarray(np.full((2, 4), 100 * 257, dtype=np.uint16)), {"format": "PNG"}, (100, 100, 100)),
    ],
)
def test_an_image_is_rgb_as_a_viewer_shows_it_whatever_its_name(image, saving, colour, tmp_path):
    image.save(tmp_path / "image.jpg", **saving)
    assert read_image(str(tmp_path / "image.jpg")).getpixel((0, 0)) == colour


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
def test_a_rotated_photo_is_upright(suffix, tmp_path):
    image, tags, path = Image.new("RGB", (32, 16)), Image.Exif(), str(tmp_path / f"a.{suffix}")
    image.paste("white", (0, 0, 16, 16))
    tags[0x0112] = 6  # the left is the top
    image.save(path, exif=tags)
    upright = read_image(path)
    assert upright.size == image_header(path)[:2] == (16, 32)
    assert upright.getpixel((8, 4))[0] > 200 > 50 > upright.getpixel((8, 28))[0]


def test_references_are_paths_or_data_but_never_downloads(tmp_path):
    (tmp_path / "in").mkdir()
    path = tiny.noise(tmp_path / "in" / "a.png")
    assert locate("in\\a.png", tmp_path) == locate(f"file://{path}", tmp_path) == path
    uri = "data:image/jpeg;base64," + base64.b64encode((tmp_path / "in" / "a.png").read_bytes()).decode()
    assert read_image(locate(uri, tmp_path)).tobytes() == read_image(path).tobytes()
    with pytest.raises(BadSample, match="is not downloaded"):
        locate("http://localhost/a.png", tmp_path)


RAMP = np.linspace(0, 1, 256).reshape(16, 16)


@pytest.mark.parametrize(
    "values",
    [
        RAMP.astype(np.float32),
        (RAMP * 255).astype(np.float32),
        (RAMP * 3e-4).astype(np.float32),
        (RAMP * 2 - 1).astype(np.float32),
        (RAMP * 255).round().astype(np.int32),
        (RAMP * 4095).round().astype(np.int32),
        (RAMP * 65535).round().astype(np.int32),
        (RAMP * (2**31 - 1)).astype(np.int32),
    ],
    ids=lambda values: f"{values.dtype} {values.min():g} to {values.max():g}",
)
def test_a_tiff_of_floats_or_wide_integers_keeps_its_greys(values, tmp_path):
    Image.fromarray(values).save(path := str(tmp_path / "a.tif"))
    assert np.array_equal(np.asarray(read_image(path))[:, :, 0], np.arange(256).reshape(16, 16))


def test_a_mid_grey_of_floats_stays_grey_beside_values_that_are_not_finite(tmp_path):
    Image.fromarray(np.float32([[0.5, np.nan, np.inf]])).save(path := str(tmp_path / "a.tif"))
    assert np.asarray(read_image(path))[0, :, 0].tolist() == [128, 0, 255]


def exif_of(*entries):
    """Each is a tag, a type, a count and four bytes."""
    table = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + table + bytes(4)


@pytest.mark.parametrize(
    "odd", [(0x11A, 2, 3, b"72"), (0x10F, 3, 1, b"\1"), (0x8769, 2, 3, b"ab"), (0x100, 11, 1, b"")]
)
def test_a_badly_typed_tag_does_not_keep_an_image_from_being_turned(odd, tmp_path):
    Image.new("RGB", (32, 16)).save(path := str(tmp_path / "a.jpg"), exif=exif_of((0x112, 3, 1, b"\6"), odd))
    assert read_image(path).size == image_header(path)[:2] == (16, 32)


@pytest.mark.parametrize("before", [b"IDAT", b"IEND"], ids=["in the header", "behind the pixels"])
@pytest.mark.parametrize(
    ("kind", "content"),
    [
        (b"iTXt", b'XML:com.adobe.xmp\0\0\0\0\0<rdf:Description tiff:Orientation="6"/>'),
        (b"eXIf", exif_of((0x112, 3, 1, b"\6"))[6:]),
    ],
    ids=["XMP", "EXIF"],
)
def test_a_png_has_its_upright_size_wherever_its_orientation_stands(kind, content, before, tmp_path):
    Image.new("RGB", (32, 16)).save(path := tmp_path / "a.png")
    chunk = struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
    at = (png := path.read_bytes()).index(before) - 4
    path.write_bytes(png[:at] + chunk + png[at:])
    assert read_image(str(path)).size == image_header(str(path))[:2] == (16, 32)
