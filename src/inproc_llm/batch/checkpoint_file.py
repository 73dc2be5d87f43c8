"""A JSON Lines file of finished rows, which one batch at a time appends to."""

from __future__ import annotations

import codecs
import contextlib
import io
import json
import logging
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import InvalidRequestError, LLMError
from ..utils import checks

logger = logging.getLogger(__name__)

_FORMAT = "inproc-llm-checkpoint"
_VERSIONS = (1, 2)
_HEADER = json.dumps({"format": _FORMAT, "version": _VERSIONS[-1]})
_ROW_START = '{"row": '
# A file that begins with this many unreadable lines is someone else's, and may be huge.
_MOST_LEADING_DAMAGE = 100


@dataclass
class _Contents:
    """What a file's lines turned out to be."""

    lines: dict[str, str] = field(default_factory=dict)
    rows: set[float] = field(default_factory=set)
    seeds: set[str] = field(default_factory=set)
    versions: list[Any] = field(default_factory=list)
    """Those of its headers. Joined checkpoints have several, and sorting moves them."""
    first_line: str = ""
    damaged: int = 0
    torn_bytes: int = 0
    """From the start of a cut-off row to the end, if no other line follows."""

    @property
    def is_blank(self) -> bool:
        """Whether there is nothing, or only a first write that was cut short."""
        is_alone = not (self.versions or self.rows) and self.damaged + bool(self.torn_bytes) <= 1
        return is_alone and _HEADER.startswith(self.first_line)

    @property
    def is_checkpoint(self) -> bool:
        if self.first_line.startswith("["):  # Lines added to a JSON array would break it.
            return False
        # A header among other text, with no row, is only a quotation.
        return bool(self.versions) and (bool(self.rows) or _FORMAT in self.first_line)


class CheckpointFile:
    """An open checkpoint file, which stays locked until `close`.

    A file that is not a checkpoint is refused, and nothing is written to it.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise checks.invalid("checkpoint", "the path of a file", path)
        self.path = Path(path).expanduser().absolute()
        # What this batch wrote is kept, since an editor may save a copy from before those lines.
        self._written: dict[str, str] = {}
        self._was_edited = False
        self._file = self._open()
        try:
            contents = self._read()
            self._tidy(contents)
        except BaseException:
            self._release()
            raise
        self._lines = contents.lines
        self.rows = contents.rows
        """The positions that the file had lines for when it was opened."""
        self.seeds = sorted(contents.seeds)
        """The values of `seed` in those lines."""

    def take(self, key: str) -> dict[str, Any] | None:
        """Remove and return the record that was read from the file under `key`, if there is one."""
        return _object(self._lines.pop(key, ""))

    def append(self, row: int, key: str, record: dict[str, Any]) -> None:
        """Write one line straight to the system, so that it outlives a killed process."""
        line = self._written[key] = json.dumps({"row": row, "key": key, **record}) + "\n"
        if self._is_as_we_left_it():
            self._write(line)
        else:
            self._follow_edit()

    def close(self) -> None:
        try:
            # An edit that was still going on when it was noticed may have cost more lines.
            if self._written and (self._was_edited or not self._is_as_we_left_it()):
                self._follow_edit()
        finally:
            self._release()

    def _open(self) -> io.FileIO:
        try:
            file = io.FileIO(self.path, "a+")
        except (OSError, ValueError) as error:
            raise InvalidRequestError(f"Cannot open the checkpoint {self.path}: {error}") from error
        try:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise self._foreign()
            self._lock(file)
        except BaseException:
            file.close()
            raise
        return file

    def _lock(self, file: io.FileIO) -> None:
        try:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidRequestError(
                f"Another batch is writing to the checkpoint {self.path}. Wait for it, or give "
                "each batch a file of its own."
            ) from None
        except (ImportError, OSError) as error:
            logger.warning("Cannot lock %s (%s): keep other batches off it.", self.path, error)

    def _release(self) -> None:
        # A forked child shares the lock, so closing would not be enough to release it.
        with contextlib.suppress(ImportError, OSError, ValueError), self._file:
            import fcntl

            fcntl.flock(self._file, fcntl.LOCK_UN)

    def _read(self) -> _Contents:
        self._file.seek(0)
        # Latin-1 keeps each byte as one character, so lengths are offsets.
        with open(self._file.fileno(), encoding="latin-1", newline="", closefd=False) as text:
            contents = _parse(text)
        if other := [version for version in contents.versions if version not in _VERSIONS]:
            is_number = isinstance(other[0], int | float)
            advice = "Upgrade" if is_number else "Save its numbers as numbers, not as text"
            raise InvalidRequestError(
                f"{self.path} is a checkpoint of version {other[0]!r}, and this release reads "
                f"versions up to {_VERSIONS[-1]}. {advice}, or name another file."
            )
        has_our_rows = not contents.lines.keys().isdisjoint(self._written)
        if not (contents.is_checkpoint or contents.is_blank or has_our_rows):
            raise self._foreign(contents.first_line)
        return contents

    def _tidy(self, contents: _Contents) -> None:
        size = self._file.seek(0, os.SEEK_END)
        if contents.is_blank:
            self._file.truncate(0)
        elif contents.torn_bytes:
            self._file.truncate(size - contents.torn_bytes)
        if contents.damaged and not contents.is_blank:
            logger.warning(
                "%s has %d unreadable lines. Their rows run again.", self.path, contents.damaged
            )
        self._complete(contents)

    def _follow_edit(self) -> None:
        """Go on in the file that now has the name, and add the rows that it lacks.

        `sed -i` and most editors put a new file there, while ours lives on with no name.
        """
        self._was_edited = True
        self._release()
        self._file = self._open()
        self._complete(self._read())

    def _complete(self, contents: _Contents) -> None:
        self._size = self._file.seek(0, os.SEEK_END)
        self._file.seek(max(self._size - 1, 0))
        missing = [
            "" if self._file.read(1) in (b"", b"\n", b"\r") else "\n",
            "" if contents.versions else _HEADER + "\n",
            *(line for key, line in self._written.items() if key not in contents.lines),
        ]
        self._write("".join(missing))

    def _is_as_we_left_it(self) -> bool:
        try:
            named, ours = os.stat(self.path), os.fstat(self._file.fileno())
        except (OSError, ValueError):
            return False
        return os.path.samestat(named, ours) and ours.st_size == self._size

    def _write(self, text: str) -> None:
        rest = memoryview(text.encode())
        try:
            while rest:
                count = self._file.write(rest)
                rest, self._size = rest[count:], self._size + count
        except OSError as error:
            raise LLMError(
                f"Cannot write to the checkpoint {self.path}: {error}. The rows in it are safe: "
                "mend that, and run again."
            ) from error

    def _foreign(self, first_line: str = "") -> InvalidRequestError:
        advice = "Name"
        if first_line.startswith(("\xff\xfe", "\xfe\xff")):
            advice = "It is UTF-16: save it as UTF-8, or name"
        elif first_line.startswith("["):
            advice = "If it is one JSON array, save it with an item on each line. Or name"
        return InvalidRequestError(
            f"{self.path} is not a checkpoint, which has the line {_HEADER}. It was left as it "
            f"is. {advice} another file."
        )


def _parse(text: Iterable[str]) -> _Contents:
    contents = _Contents()
    for raw in text:
        line = _trimmed(raw)
        if not line:
            contents.torn_bytes += len(raw) if contents.torn_bytes else 0
            continue
        contents.first_line = contents.first_line or line
        contents.damaged += bool(contents.torn_bytes)
        contents.torn_bytes = 0
        record = _object(line) or {}
        if isinstance(record.get("key"), str) and isinstance(record.get("row"), int | float):
            contents.lines[record["key"]] = line
            contents.rows.add(record["row"])  # pandas writes it back as a float.
            if isinstance(record.get("seed"), str):
                contents.seeds.add(record["seed"])
        elif record.get("format") == _FORMAT:
            contents.versions.append(record.get("version"))
        elif not record and _is_torn(raw):
            contents.torn_bytes = len(raw)
        else:
            contents.damaged += 1
        if contents.damaged > _MOST_LEADING_DAMAGE and not (contents.versions or contents.rows):
            break
    return contents


def _trimmed(line: str) -> str:
    return line.removeprefix(codecs.BOM_UTF8.decode("latin-1")).strip(" \t\r\n")


def _is_torn(raw: str) -> bool:
    """Whether an unreadable line is a row cut short, and not a whole one that was badly edited."""
    line = _trimmed(raw)
    is_whole = line.endswith("}") and raw.endswith(("\n", "\r"))
    return _ROW_START.startswith(line[: len(_ROW_START)]) and not is_whole


def _object(line: str) -> dict[str, Any] | None:
    try:
        value = json.loads(line.removesuffix(",").encode("latin-1").decode())
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
