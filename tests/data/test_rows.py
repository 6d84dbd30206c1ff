import gzip
import json

import pytest

from motley import MotleyError
from motley.data.rows import find_files, read_rows

ROWS = [{"text": "größer\u2028😀"}, {"list": [1, {"a": None}]}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FILES = {
    "lines": LINES.encode(),
    "no last line break": LINES.strip().encode(),
    "windows": ("\n" + LINES.replace("\n", "\r\n\r\n")).encode("utf-8-sig"),
    "joined files": LINES.replace("}\n{", "}\n\ufeff{").encode("utf-8-sig"),
    "utf-16": LINES.encode("utf-16"),
    "gzip": gzip.compress(LINES.encode()),
    "array": json.dumps(ROWS).encode(),
    "indented array": json.dumps(ROWS, indent=2).encode("utf-8-sig"),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_the_container_is_recognised_from_the_content(name, tmp_path):
    (tmp_path / "data.txt").write_bytes(FILES[name])
    assert [row for _, row in read_rows(tmp_path / "data.txt")] == ROWS


def test_rows_know_their_lines(tmp_path):
    (tmp_path / "a").write_text('\n[\n{"a":\n1},\n\n{"b": 2}]')
    (tmp_path / "b").write_bytes(b'{"a": 1}\n\n{"b": }\n{"c": "\xe9"}\n')
    assert [line for line, _ in read_rows(tmp_path / "a")] == [3, 6]
    assert [(line, str(row)) for line, row in read_rows(tmp_path / "b")][1:] == [
        (3, "invalid JSON: column 7: Expecting value"),
        (4, "not UTF-8: byte 0xe9; save the file as UTF-8"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"a": 1},\n {"b": }]', "line 2, column 8: invalid JSON"),
        ('[{"a": 1}\n{"b": 2}]', "line 2, column 1: invalid JSON"),
        ('[{"a": 1},', "line 1, column 11: invalid JSON"),
        ('[{"a": 1}]\n[{"a": 2}]', "line 2, column 1: invalid JSON: Extra data"),
        ("[" * 10**6, "nested too deeply"),
        ("file_name,text", "line 1: neither JSON nor JSON Lines"),
    ],
    ids=range(6),
)
def test_a_broken_file_is_refused_with_the_place(content, message, tmp_path):
    (tmp_path / "data").write_text(content)
    with pytest.raises(MotleyError, match=message):
        list(read_rows(tmp_path / "data"))


def test_files_are_found_by_path_glob_and_folder(tmp_path):
    for name in ("b.jsonl", "a.json", "._a.json", "notes.txt", "[1].jsonl"):
        (tmp_path / name).touch()
    found = find_files("data.train", [str(tmp_path), str(tmp_path / "*.txt"), str(tmp_path / "[1].jsonl")])
    assert [file.name for file in found] == ["[1].jsonl", "a.json", "b.jsonl", "notes.txt", "[1].jsonl"]
