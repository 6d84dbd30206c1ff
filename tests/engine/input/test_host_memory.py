"""What a large input may cost on the host."""

import os
import subprocess
import sys

import numpy as np
import PIL.Image
import pytest

from motley.data.sample import Item, Medium, Sample
from tests import tiny

# The libraries' own data, which a CUDA build of torch has far more of, does not count.
CAPPED = """
import resource, psutil
import motley.tasks.train
from motley.cli.main import main
limit = psutil.Process().memory_info().data + 2**30
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
main()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit that counts mapped memory")
def test_32_photographs_of_12_megapixels_train_in_1_gib_beside_the_libraries(recipe, shelf, tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8)
    PIL.Image.fromarray(pixels).resize((4000, 3000)).save(tmp_path / "photo.jpg")
    recipe["data"]["train"] = tiny.write_rows(tmp_path / "data.jsonl", [tiny.chat("a", "b", image="photo.jpg")] * 32)
    recipe["encoders"]["native"] = {"modality": "image", "model": shelf.encoder("dinov2"), "max_tokens": 16}
    recipe["train"] |= {"batch_size": 32, "micro_tokens": 8192}
    command = [sys.executable, "-c", CAPPED, "train", tiny.write_recipe(tmp_path, recipe)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert done.returncode == 0, done.stderr


def test_placing_media_reads_each_answer_a_few_times_however_many_there_are():
    class Counted(tuple):
        reads = 0

        def __iter__(self):
            Counted.reads += 1
            return super().__iter__()

    turns = 500
    sample = Sample([1, 2, 3] * turns, [Counted((3 * at + 1, 3 * at + 3)) for at in range(turns)], [])
    media = [Medium([0] * 4, [Item(0, 0, 4, 8, 8, "a.png")])] * turns
    placed = sample.with_media(media, [(3 * at, 3 * at + 1) for at in range(turns)])
    assert placed.answers == [(6 * at + 4, 6 * at + 6) for at in range(turns)]
    assert Counted.reads <= 3 * turns
