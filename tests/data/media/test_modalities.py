"""A kind of media is one class and one entry in `MODALITIES`."""

import subprocess
import sys

from tests import tiny

# The tables of spellings are made when their modules are imported, so this runs in a process of its own.
WITH_VIDEO = """
import sys
from pathlib import Path

from motley.data.media.modalities import MODALITIES
from motley.data.media.modality import Header, Modality


class Video(Modality):
    kind = noun = tag = "video"
    description = "a video"
    is_timed = True
    part_types = ("video",)
    hints = frozenset(["video"])

    def header(self, location, offset=0.0, duration=None):
        return Header(round(duration or 7), 1)

    decode = blank = None


MODALITIES["video"] = Video()

from motley.data.rows.reader import read_row
from motley.data.rows.schema import RowSchema
from motley.data.sample_builder import EncoderInfo, SampleBuilder
from motley.schedule.media_layout import MediaLayout, Piece
from motley.data.text.chat import Chat, ChatSettings

chat = Chat(Path(sys.argv[1]), "tiny", ChatSettings(media=("video",)))
encoder = EncoderInfo(("video",), lambda size: MediaLayout((Piece((1, size.width)),)), max)
builder = SampleBuilder(chat, (encoder,), 1000)
answer = {"role": "assistant", "content": "b"}
for row in (
    {"question": "the<video>", "answer": "b", "videos": ["a.mp4"]},
    {"messages": [{"role": "user", "content": "the", "video": "a.mp4"}, answer]},
    {"messages": [{"role": "user", "content": [{"video": "a.mp4", "offset": 1, "duration": 3}]}, answer]},
):
    [conversation] = read_row(row, RowSchema()).conversations
    sample = builder.sample(conversation, Path())
    [item] = sample.items
    print(item.kind, item.rows, chat.decode(sample.ids[: item.position]).partition("\\n")[2])
"""


def test_a_new_modality_is_read_from_columns_turns_and_parts(tmp_path):
    tiny.tokenizer().save_pretrained(tmp_path)
    result = subprocess.run([sys.executable, "-c", WITH_VIDEO, tmp_path], capture_output=True, text=True, check=False)
    assert result.stdout.splitlines() == ["video 7 the", "video 7 ", "video 3 "], result.stderr
