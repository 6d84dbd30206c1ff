"""A model that is one source goes back to that source's class, keys and dtypes."""

import pytest

import motley
from tests import tiny, tiny_vlms


@pytest.mark.parametrize("kind", tiny_vlms.MAKERS)
def test_a_published_vlm_trains_without_a_warning_about_its_export(kind, shelf, tmp_path, capsys):
    motley.train(tiny.recipe(shelf.vlm(kind), None, shelf.data, tmp_path / "run", steps=0))
    assert "stock transformers class" not in capsys.readouterr().err
