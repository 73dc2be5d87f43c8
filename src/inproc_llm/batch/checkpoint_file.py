"""A JSON Lines file of finished rows, which one batch at a time appends to."""

from __future__ import annotations

import codecs
import contextlib
import io
import json
import logging
import os
import stat
from pathlib import Path
from typing import Any

from ..errors import InvalidRequestError, LLMError
from ..utils import checks

logger = logging.getLogger(__name__)

_FORMAT = "inproc-llm-checkpoint"
_VERSION = 1
_HEADER = json.dumps({"format": _FORMAT, "version": _VERSION})
_ROW_START = '{"row": '
_MAX_HEADER_LENGTH = 4096


class CheckpointFile:
    """An open checkpoint file, which stays locked until `close`.

    A file that is not a checkpoint is refused, and nothing is written to it.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise checks.invalid("checkpoint", "the path of a file", path)
        self.path = Path(path).expanduser()
        self.rows: set[float] = set()
        """The positions that the file had lines for when it was opened."""
        self._lines: dict[str, str] = {}
        try:
            self._file = io.FileIO(self.path, "a+")
        except (OSError, ValueError) as error:
            raise InvalidRequestError(f"Cannot open the checkpoint {self.path}: {error}") from error
        try:
            if not stat.S_ISREG(os.fstat(self._file.fileno()).st_mode):
                raise self._foreign()
            self._lock()
            self._read()
        except BaseException:
            self._file.close()
            raise

    def take(self, key: str) -> dict[str, Any] | None:
        """Remove and return the record that was read from the file under `key`, if there is one."""
        return _object(self._lines.pop(key, ""))

    def append(self, row: int, key: str, record: dict[str, Any]) -> None:
        """Write one line straight to the system, so that it outlives a killed process."""
        self._write(json.dumps({"row": row, "key": key, **record}) + "\n")

    def close(self) -> None:
        # A forked child shares the lock, so closing would not be enough to release it.
        with contextlib.suppress(ImportError, OSError), self._file:
            import fcntl

            fcntl.flock(self._file, fcntl.LOCK_UN)

    def _lock(self) -> None:
        try:
            import fcntl

            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidRequestError(
                f"Another batch is writing to the checkpoint {self.path}. Wait for it, or give "
                "each batch a file of its own."
            ) from None
        except (ImportError, OSError) as error:
            logger.warning("Cannot lock %s (%s): keep other batches off it.", self.path, error)

    def _read(self) -> None:
        self._file.seek(0)
        # Latin-1 keeps each byte as one character, so lengths are offsets.
        with open(self._file.fileno(), encoding="latin-1", newline="", closefd=False) as text:
            if not self._read_header(text):
                self._file.truncate(0)
                self._write(_HEADER + "\n")
                return
            self._read_rows(text)
        self._file.seek(-1, os.SEEK_END)
        if self._file.read(1) not in (b"\n", b"\r"):
            self._write("\n")

    def _read_header(self, text: io.TextIOWrapper) -> bool:
        """False if the file has no header yet: it is blank, or its first write was cut short."""
        line = ""
        while not line and (raw := text.readline(_MAX_HEADER_LENGTH)):
            line = _trimmed(raw)
        header = _object(line)
        if header is None and _HEADER.startswith(line) and not text.read(1):
            return False
        if header is None or header.get("format") != _FORMAT:
            raise self._foreign(utf16=line.startswith(("\xff\xfe", "\xfe\xff")))
        if header.get("version") != _VERSION:
            raise InvalidRequestError(
                f"{self.path} is a checkpoint of version {header.get('version')!r}, and this "
                f"release reads version {_VERSION}. Upgrade, or name another file."
            )
        return True

    def _read_rows(self, text: io.TextIOWrapper) -> None:
        damaged = 0
        torn_bytes = 0  # From the start of a cut-off row to the end, if no other line follows.
        for raw in text:
            line = _trimmed(raw)
            if not line:
                torn_bytes += len(raw) if torn_bytes else 0
                continue
            record = _object(line)
            torn_bytes = 0
            if record is None:
                damaged += 1
                torn_bytes = len(raw) if _is_torn(raw) else 0
            elif isinstance(record.get("key"), str) and isinstance(record.get("row"), int | float):
                self._lines[record["key"]] = line
                self.rows.add(record["row"])  # pandas writes it back as a float.
            elif record.get("format") != _FORMAT:  # Joined checkpoints have several headers.
                damaged += 1
        if torn_bytes:
            damaged -= 1
            self._file.truncate(self._file.seek(0, os.SEEK_END) - torn_bytes)
        if damaged:
            logger.warning("%s has %d unreadable lines. Their rows run again.", self.path, damaged)

    def _write(self, text: str) -> None:
        rest = memoryview(text.encode())
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            raise LLMError(
                f"Cannot write to the checkpoint {self.path}: {error}. The rows in it are safe: "
                "mend that, and run again."
            ) from error

    def _foreign(self, utf16: bool = False) -> InvalidRequestError:
        advice = "It is UTF-16: save it as UTF-8, or name" if utf16 else "Name"
        return InvalidRequestError(
            f"{self.path} is not a checkpoint, whose first line is {_HEADER}. It was left as it "
            f"is. {advice} another file."
        )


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
