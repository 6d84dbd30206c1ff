import bz2
import csv
import gzip
import io
import json
import lzma
import re
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from motley import MotleyError
from motley.data import limits
from motley.data.formats import json_rows, read_rows
from motley.data.formats.file import DataFile
from motley.data.media.locations import opened
from motley.data.rows.schema import RowSchema
from motley.data.sources.files import find_files
from motley.recipe.schema import DataSet
from tests.data.archives import as_tar


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")

    def read(content, places=False):
        (folder / "data").write_bytes(content.encode() if isinstance(content, str) else content)
        rows = read_rows(DataFile(folder / "data", RowSchema().names(), folder / "media"))
        return [(row.place, str(row.value)) if places else row.value for row in rows]

    return read


def as_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_table(rows, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), ["prompt", "completion"], **dialect)
    writer.writeheader(), writer.writerows(rows)
    return text.getvalue()


def as_parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO(), row_group_size=2)
    return file.getvalue()


def as_arrow(rows, new=pa.ipc.new_stream):
    table = pa.Table.from_pylist(rows)
    with new(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    return file.getvalue()


WRITERS = {
    "lines": as_lines,
    "no last line break": lambda rows: as_lines(rows)[:-1],
    "windows": lambda rows: ("\n" + as_lines(rows).replace("\n", "\r\n\r\n")).encode("utf-8-sig"),
    "joined files": lambda rows: b"".join(as_lines([row]).encode("utf-8-sig") for row in rows),
    "utf-16": lambda rows: as_lines(rows).encode("utf-16"),
    "gzip": lambda rows: gzip.compress(as_lines(rows).encode()),
    "xz": lambda rows: lzma.compress(json.dumps(rows).encode()),
    "array": json.dumps,
    "indented array": lambda rows: json.dumps(rows, indent=2).encode("utf-8-sig"),
    "indented objects": lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows),
    "csv": as_table,
    "csv with titles": lambda rows: "sep=;\nMy data;;\n\n" + as_table(rows, delimiter=";", quoting=csv.QUOTE_ALL),
    "csv in bzip2": lambda rows: bz2.compress(as_table(rows).encode("utf-8-sig")),
    "tsv in utf-16": lambda rows: as_table(rows, delimiter="\t").encode("utf-16"),
    "parquet": as_parquet,
    "arrow stream": as_arrow,
    "arrow file": lambda rows: as_arrow(rows, pa.ipc.new_file),
    "tar": lambda rows: as_tar({f"{at}.json": json.dumps(row).encode() for at, row in enumerate(rows)}),
}
PIECES = ["größer\u2028😀", '"', ",", ";", "\t", "\n", " ", "\\", "007", "[1]", "{", "]", "NaN", "text"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)
ROWS = st.lists(st.fixed_dictionaries({"prompt": TEXTS.map("{}?".format), "completion": TEXTS}), min_size=1, max_size=5)


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=60)
@given(rows=ROWS)
def test_the_container_is_recognised_from_the_content_and_gives_back_its_rows(name, rows, read):
    if "tsv" in name:  # a cell with both may as well be two rows without quoting, and is refused
        assume(not any({"\t", "\n"} <= set(text) for row in rows for text in row.values()))
    assert read(WRITERS[name](rows)) == rows


VALUES = st.recursive(st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(), st.lists)


@settings(max_examples=50)
@given(values=st.lists(VALUES, max_size=5), indent=st.sampled_from([None, 1]), block=st.integers(1, 30))
def test_an_array_reads_the_same_wherever_its_blocks_end(values, indent, block, read):
    rows = [{"text": value} for value in values]
    with patch.object(json_rows, "BLOCK", block):
        assert read(json.dumps(rows, indent=indent)) == rows


@settings(max_examples=300)
@given(name=st.sampled_from(list(WRITERS)), at=st.floats(0, 1), junk=st.binary(max_size=3), cut=st.booleans())
def test_a_damaged_file_is_read_or_refused_but_never_crashes(name, at, junk, cut, read):
    content = WRITERS[name]([{"prompt": "why", "completion": 'a "cat"'}] * 3)
    content = content.encode() if isinstance(content, str) else content
    at = int(at * min(len(content), 3000))
    try:
        assert len(read(content[:at] + junk + (b"" if cut else content[at + len(junk) :]))) <= 7
    except MotleyError as error:
        assert re.search(r"/data[,:] ", str(error))  # it names the file


def test_rows_know_their_places(read):
    assert [place for place, _ in read('\n[\n{"a":\n1},\n\n{"b": 2}]', places=True)] == ["line 3", "line 6"]
    assert read(b'{"a": 1}\n\n{"b": }\n{"c": "\xe9"}\n', places=True)[1:] == [
        ("line 3", "invalid JSON: column 7: Expecting value"),
        (
            "line 4",
            "wrong encoding: byte 0xe9 does not fit it. Save the file as UTF-8, or name its encoding, "
            "as in `data.encoding: cp1252`",
        ),
    ]
    table = read('file_name,text\n\na.png,"two\nlines"\n,\nb.png,a cat, a dog\n', places=True)
    assert [place for place, _ in table] == ["line 3", "line 6"] and table[1][1].startswith("too many cells")


def test_a_tsv_without_quoting_keeps_its_quotation_marks(read):
    for texts in (['"Hello," she said', "b"], ['"It runs on', "and on"]):
        assert [row["text"] for row in read(f"audio\ttext\na.wav\t{texts[0]}\nb.wav\t{texts[1]}\n")] == texts
    with pytest.raises(MotleyError, match='line 2: its " may open a cell of several lines, or be text'):
        read('audio\ttext\na.wav\t"It runs on\nb.wav\tand ends"\n')


def test_a_tars_members_are_grouped_in_any_order_and_read_in_place(read):
    members = {
        "./a/1.txt": b"one\r\n",
        "a/2.10.png": b"later",
        "a/._1.jpg": b"",
        "a/1.JPG": b"first",
        "a/2.9.png": b"x",
    }
    for content in (as_tar(members), gzip.compress(as_tar(members))):
        one, two = read(content)
        assert one["text"] == "one"
        for location, expected in zip(one["image"] + two["image"], (b"first", b"x", b"later"), strict=True):
            with opened(location) as member:
                assert member.read() == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"a": 1},\n {"b": }]', "line 2, column 8: invalid JSON"),
        ('[{"a": 1}\n{"b": 2}]', "line 2, column 1: invalid JSON"),
        ('[{"a": 1},', "line 1, column 11: invalid JSON"),
        ('[{"a": 1}]\n[{"a": 2}]', "line 2, column 1: invalid JSON: Extra data"),
        ("[" * 10**6, "nested too deeply; the limit is 64"),
        ("photo,label\na.png,cat", "no known column; it begins 'photo,label'"),
        ("text,Text\na,b", "line 1: the column text is there twice"),
        ('image,text\na.png,cat\nb.png,"dog\nc.png,cow\n', "line 3: invalid CSV"),
        (as_parquet([{"text": "a"}])[:-9], "is damaged or cut short"),
        (as_tar({"1.txt": b"a", "2.txt": b"b"})[:1024], "is damaged or cut short"),
        (gzip.compress(b'{"text": "a"}\n' * 999)[:-9], "cannot be read"),
        (b"PK\x03\x04", "Excel workbook"),
    ],
    ids=range(12),
)
def test_a_broken_file_is_refused_with_the_place(content, message, read):
    with pytest.raises(MotleyError, match=message):
        read(content)


def test_rows_past_a_limit_are_refused_and_those_at_it_are_read(read, monkeypatch):
    def nested(depth):
        return '{"text": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    deep = "\n".join([nested(64), nested(65), nested(10**5), '{"text": "' + "[" * 99 + '"}'])
    assert ["too deep" in row for _, row in read(deep, places=True)] == [False, True, True, False]
    monkeypatch.setattr(limits, "ROW_BYTES", 1000)
    monkeypatch.setattr(json_rows, "BLOCK", 100)
    rows = [{"prompt": "a" * size, "completion": "b"} for size in (900, 1100, 1)]
    for content in (as_lines(rows), WRITERS["tar"](rows)):
        assert ["too large" in row for _, row in read(content, places=True)] == [False, True, False]
    for write in (as_lines, json.dumps, as_table):
        with pytest.raises(MotleyError, match="row too large"):
            read(write([{"prompt": "a" * 10**5, "completion": "b"}]))


def test_files_are_found_by_path_glob_and_folder(tmp_path):
    def found(pattern):
        return [file.name for file in find_files("data.train", DataSet(path=str(tmp_path / pattern)))]

    for name in ("b.jsonl.gz", "a.CSV", "._a.json", "notes.txt", "[1].jsonl", "0.tar", "0.parquet", "0_stats.json"):
        (tmp_path / name).touch()
    assert found("") == ["0.tar", "[1].jsonl", "a.CSV", "b.jsonl.gz"]
    assert found("*.txt") + found("[1].jsonl") == ["notes.txt", "[1].jsonl"]
    (tmp_path / "metadata.csv").touch()
    assert found("") == ["metadata.csv"]


def test_a_table_may_stand_in_a_markdown_fence(read):
    assert read(b"```csv\ntext,id\na,1\n```\n") == [{"text": "a", "id": "1"}]


def test_lists_of_messages_stay_rows_if_the_first_role_is_misspelt(read):
    rows = [[{"role": role, "content": "a"}, {"role": "assistant", "content": "b"}] for role in ("usr", "user")]
    assert read(as_lines(rows)) == rows
