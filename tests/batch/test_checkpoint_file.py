import contextlib
import io
import json
import os
import subprocess

import pandas as pd
import pytest

from inproc_llm import InvalidRequestError, LLMError
from inproc_llm.batch.checkpoint_file import CheckpointFile

TEXTS = ["one", "twö\u2028\r\n\x85", "three"]


def opened(path):
    return contextlib.closing(CheckpointFile(path))


def texts(path):
    with opened(path) as file:
        return [(file.take(f"key{row}") or {}).get("text") for row in range(4)]


@pytest.fixture
def path(tmp_path):
    with opened(tmp_path / "run.jsonl") as file:
        for row, text in enumerate(TEXTS):
            file.append(row, f"key{row}", {"text": text})
    return file.path


def reformatted(data):
    records = map(json.loads, data.splitlines())
    style = {"ensure_ascii": False, "sort_keys": True, "separators": (",", ":")}
    return "".join(json.dumps(record, **style) + "\n" for record in records).encode()


def through_pandas(data):
    return pd.read_json(io.BytesIO(data), lines=True).to_json(orient="records", lines=True).encode()


RESAVED = {
    "pandas": through_pandas,
    "trailing comma": lambda data: data.rstrip() + b",\n",
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "bom": lambda data: b"\xef\xbb\xbf" + data,
    "blank lines": lambda data: b"\n \n" + data.replace(b"\n", b"  \n\n\t\n"),
    "no final newline": lambda data: data.rstrip(),
    "reformatted": reformatted,
    "joined": lambda data: data + b"\xef\xbb\xbf" + data,
    "torn, then saved": lambda data: (data + b'{"row": 3, "ke\n\n').replace(b"\n", b"\r\n"),
}


@pytest.mark.parametrize("change", RESAVED.values(), ids=RESAVED)
def test_a_resaved_file_loses_nothing_and_takes_more(path, change, caplog):
    path.write_bytes(change(path.read_bytes()))
    with opened(path) as file:
        file.append(3, "key3", {"text": "four"})
    assert texts(path) == [*TEXTS, "four"]
    assert not caplog.records


def test_a_file_cut_anywhere_keeps_its_whole_lines_and_stays_valid_json(path):
    data = path.read_bytes()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with opened(path) as file:
            file.append(3, "key3", {"text": "four"})
        whole = max(data[: length + 1].count(b"\n") - 1, 0)
        assert texts(path) == [*TEXTS[:whole], *[None] * (3 - whole), "four"]
        assert len([json.loads(line) for line in path.read_bytes().splitlines()]) == whole + 2


def test_damaged_lines_are_reported_and_left(path, caplog):
    lines = path.read_bytes().splitlines(keepends=True)
    lines[2] = b"\0\xff" + lines[2][9:]
    path.write_bytes(data := b"".join(lines) + b'[1]\nmy note\n{"row": 3, "key": "key3",}\n')
    assert texts(path) == ["one", None, "three", None]
    assert "4 unreadable lines" in caplog.text
    assert path.read_bytes() == data


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"prompt": "a"}\n{"prompt": "b"}', "is not a checkpoint"),
        (b'{"row": 0, "key": "key0"}\n', "is not a checkpoint"),
        (b'{\n  "setting": 1\n}\n', "is not a checkpoint"),
        (b"\n\nnotes", "is not a checkpoint"),
        (b"PK\x03\x04" + bytes(range(256)) * 100, "is not a checkpoint"),
        (b"[" * 100_000, "is not a checkpoint"),
        ('{"format": "inproc-llm-checkpoint", "version": 1}\n'.encode("utf-16"), "UTF-16"),
        (b'{"format": "inproc-llm-checkpoint", "version": 3}\n{"row": ', "version 3"),
        (b'{"format": "inproc-llm-checkpoint", "version": "2"}\n', "as numbers, not as text"),
        (
            b'[\n{"format": "inproc-llm-checkpoint", "version": 2},\n{"row": 0, "key": "a"}\n]',
            "array",
        ),
    ],
    ids=["data", "no header", "json", "text", "zip", "deep", "utf-16", "newer", "quoted", "array"],
)
def test_someone_elses_file_is_refused_untouched(path, content, message):
    path.write_bytes(content)
    with pytest.raises(InvalidRequestError, match=message):
        CheckpointFile(path)
    assert path.read_bytes() == content


def test_a_path_that_cannot_be_a_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for bad in (tmp_path, tmp_path / "missing" / "run.jsonl", tmp_path / "pipe", "", "a\0", True):
        with pytest.raises(InvalidRequestError, match="checkpoint"):
            CheckpointFile(bad)


def test_a_second_writer_is_refused_under_any_name(path):
    (link := path.with_name("link.jsonl")).symlink_to(path)
    with opened(path), pytest.raises(InvalidRequestError, match="Another batch"):
        CheckpointFile(link)
    assert texts(link)[:3] == TEXTS


def test_a_full_disk_is_a_clear_error_and_loses_no_row(path):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with opened(path) as file, pytest.raises(LLMError, match="rows in it are safe"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 12, before[1]))
        try:
            file.append(3, "key3", {"text": "four"})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert texts(path) == [*TEXTS, None]


def test_a_header_that_was_sorted_to_the_end_or_the_middle_counts(path):
    table = pd.read_json(path, lines=True).sort_values("row")
    assert table["format"].notna().tolist() == [False, False, False, True]
    for order in (table, table.iloc[[2, 3, 0, 1]]):
        order.to_json(path, orient="records", lines=True)
        assert texts(path) == [*TEXTS, None]


def test_a_later_version_is_refused_wherever_its_header_is(path):
    data = path.read_bytes() + b'{"format": "inproc-llm-checkpoint", "version": 3}\n'
    path.write_bytes(data)
    with pytest.raises(InvalidRequestError, match="version 3"):
        CheckpointFile(path)
    assert path.read_bytes() == data


def test_notes_that_quote_the_header_are_no_checkpoint(path):
    path.write_bytes(data := b"It starts with:\n" + path.read_bytes().splitlines()[0] + b"\n")
    with pytest.raises(InvalidRequestError, match="is not a checkpoint"):
        CheckpointFile(path)
    assert path.read_bytes() == data


def replace_with(path, data):
    path.with_name("new").write_bytes(data)
    path.with_name("new").replace(path)


EDITS = {
    "sed": lambda path, stale: subprocess.run(["sed", "-i", "s/absent/x/", path], check=True),
    "sed on the header": lambda path, stale: subprocess.run(["sed", "-i", "1d", path], check=True),
    "a stale copy, renamed": replace_with,
    "a stale copy, in place": lambda path, stale: path.write_bytes(stale.rstrip()),
    "removed": lambda path, stale: path.unlink(),
    "emptied": lambda path, stale: path.write_bytes(b""),
}


@pytest.mark.parametrize("rows_before", [2, 4])
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_file_that_is_edited_during_a_run_gets_every_row(tmp_path, edit, rows_before):
    path, expected = tmp_path / "run.jsonl", [*TEXTS, "four"]
    with opened(path) as file:
        for row, text in enumerate(expected):
            file.append(row, f"key{row}", {"text": text})
            assert f"key{row}".encode() in path.read_bytes()
            if row == 0:
                stale = path.read_bytes()
            if row + 1 == rows_before:
                edit(path, stale)
        if rows_before < 4:
            with pytest.raises(InvalidRequestError, match="Another batch"):
                CheckpointFile(path)
    assert texts(path) == expected
    assert len(path.read_bytes().splitlines()) == 5


def test_someone_elses_file_that_takes_the_name_during_a_run_is_left_alone(path):
    with pytest.raises(InvalidRequestError, match="is not a checkpoint"), opened(path) as file:
        replace_with(path, b"my notes\n")
        file.append(3, "key3", {"text": "four"})
    assert path.read_bytes() == b"my notes\n"


def test_a_change_of_directory_does_not_move_the_file(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    with opened(path.name) as file:
        path.with_name("elsewhere").mkdir()
        monkeypatch.chdir("elsewhere")
        file.append(3, "key3", {"text": "four"})
    assert (texts(path), os.listdir()) == ([*TEXTS, "four"], [])
