import base64

import numpy as np
import pytest
from PIL import Image

from motley.data.images import image_size, read_image
from motley.data.locations import locate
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
    assert upright.size == image_size(path) == (16, 32)
    assert upright.getpixel((8, 4))[0] > 200 > 50 > upright.getpixel((8, 28))[0]


def test_references_are_paths_or_data_but_never_downloads(tmp_path):
    (tmp_path / "in").mkdir()
    path = tiny.noise(tmp_path / "in" / "a.png")
    assert locate("in\\a.png", tmp_path) == locate(f"file://{path}", tmp_path) == path
    uri = "data:image/jpeg;base64," + base64.b64encode((tmp_path / "in" / "a.png").read_bytes()).decode()
    assert read_image(locate(uri, tmp_path)).tobytes() == read_image(path).tobytes()
    with pytest.raises(BadSample, match="is not downloaded"):
        locate("http://localhost/a.png", tmp_path)
