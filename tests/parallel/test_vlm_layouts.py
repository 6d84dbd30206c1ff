"""Published VLMs give the result of one process under every layout."""

import pytest

from tests.parallel.layouts import assert_equals_one_process
from tests.parallel.vlm_layouts import CASES, job_of


@pytest.mark.parametrize("name", CASES)
def test_a_layout_equals_one_process(name, shelf, tmp_path):
    assert_equals_one_process(*job_of(name, shelf, tmp_path))
