"""A kind of media is one class and an entry each in `MODALITIES` and `COLUMNS`."""

import subprocess
import sys

from tests import tiny

# The tables of spellings are made when their modules are imported, so this runs in a process of its own.
WITH_MOTION = """
import sys
from pathlib import Path

from motley.data.media.modalities import MODALITIES
from motley.data.media.modality import Header, Modality
from motley.recipe.columns import COLUMNS


class Motion(Modality):
    kind = noun = tag = "motion"
    description = "motion"
    is_timed = True
    part_types = ("motion",)
    hints = frozenset(["motion"])

    def header(self, location, offset=0.0, duration=None):
        return Header(round(duration or 7), 1)

    decode = blank = None


COLUMNS["motion"] = ("motions", "motion")
MODALITIES["motion"] = Motion()

from motley.data.rows.reader import read_row
from motley.data.rows.schema import RowSchema
from motley.data.sample_builder import EncoderInfo, SampleBuilder
from motley.schedule.media_layout import MediaLayout, Piece
from motley.data.text.chat import Chat, ChatSettings

chat = Chat(Path(sys.argv[1]), "tiny", ChatSettings(media=("motion",)))
encoder = EncoderInfo(("motion",), lambda size: MediaLayout((Piece((1, size.width)),)), max)
builder = SampleBuilder(chat, (encoder,), 1000)
answer = {"role": "assistant", "content": "b"}
for row in (
    {"question": "the<motion>", "answer": "b", "motions": ["a.bvh"]},
    {"messages": [{"role": "user", "content": "the", "motion": "a.bvh"}, answer]},
    {"messages": [{"role": "user", "content": [{"motion": "a.bvh", "offset": 1, "duration": 3}]}, answer]},
):
    [conversation] = read_row(row, RowSchema()).conversations
    sample = builder.sample(conversation, Path())
    [item] = sample.items
    print(item.kind, item.rows, chat.decode(sample.ids[: item.position]).partition("\\n")[2])
"""


def test_a_new_modality_is_read_from_columns_turns_and_parts(tmp_path):
    tiny.tokenizer().save_pretrained(tmp_path)
    result = subprocess.run([sys.executable, "-c", WITH_MOTION, tmp_path], capture_output=True, text=True, check=False)
    assert result.stdout.splitlines() == ["motion 7 the", "motion 7 ", "motion 3 "], result.stderr
