"""Steps' inputs reach a rank as they left its worker."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from motley.engine.input.transfer import LARGE_BYTES, receive, send


def test_arrays_of_any_size_and_order_arrive_equal_and_writable():
    large = np.random.default_rng(0).integers(256, size=(3, LARGE_BYTES), dtype=np.uint8)
    arrays = [large, large.T, large[:, ::2], large.astype(np.float32), large[:, :5], large[:0]]
    ours, theirs = multiprocessing.Pipe()
    with ThreadPoolExecutor(1) as pool:
        pool.map(send, [theirs, theirs], [arrays, "the next message"])
        for got, expected in zip(receive(ours), arrays, strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)
            assert got.flags.writeable
        assert receive(ours) == "the next message"


def test_a_sender_that_ends_within_an_array_is_an_error_and_no_hang():
    ours, theirs = multiprocessing.Pipe()
    theirs.send((b"", [LARGE_BYTES]))
    os.write(theirs.fileno(), bytes(100))
    theirs.close()
    with pytest.raises(EOFError):
        receive(ours)
