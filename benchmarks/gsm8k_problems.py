"""GSM8K's problems: reading their files, asking them, and marking the answers."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas

STOP = "Question"
_FINAL_NUMBER = re.compile(r"#### (-?[\d.,]+)")


class Problem(NamedTuple):
    question: str
    answer: str
    """The working, and then a line such as "#### 18"."""


def final_number(text: str) -> str | None:
    """The first number after "####", without its commas, as the data set's own grader reads it."""
    found = _FINAL_NUMBER.search(text)
    return found[1].replace(",", "") if found else None


def conversation(examples: Sequence[Problem], problem: Problem) -> list[dict[str, str]]:
    """Each example is a turn of the user and one of the assistant, in lighteval's words."""
    messages = []
    for question, answer in [*examples, problem]:
        messages.append({"role": "user", "content": f"Question: {question}\nAnswer:"})
        messages.append({"role": "assistant", "content": f" {answer}"})
    return messages[:-1]


def read_problems(path: Path) -> list[Problem]:
    """The problems of a JSON Lines, JSON, CSV or Parquet file. A `ValueError` names any fault."""
    try:
        rows = [(place, row) for place, row in enumerate(_rows(path), 1) if row != {}]
        if not rows:
            raise ValueError("it has no problems")
        return [_problem(place, row) for place, row in rows]
    except (csv.Error, pandas.errors.ParserError) as error:
        cause = f"it is not a table whose first line names its columns ({error})"
        raise ValueError(f"Cannot read {path}: {cause}") from None
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot read {path}: {error}") from None


def _rows(path: Path) -> list[Any]:
    """A row that is empty is `{}`, so that the others keep their numbers."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return pandas.read_parquet(path).to_dict("records")
    if suffix in (".csv", ".tsv"):
        table = pandas.read_csv(path, sep=None, engine="python", dtype=str, encoding="utf-8-sig")
        return [row.dropna().to_dict() for _, row in table.iterrows()]
    text = path.read_text(encoding="utf-8-sig")
    if text.lstrip().startswith("["):
        return list(json.loads(text))
    rows = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            rows.append(json.loads(line) if line.strip() else {})
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not a whole JSON object: {error.msg}") from None
    return rows


def _problem(place: int, row: Any) -> Problem:
    if not isinstance(row, Mapping):
        raise ValueError(f"row {place} is not an object with a question and an answer")
    fields = {name.strip().lower(): value for name, value in row.items()}
    for name in Problem._fields:
        if not isinstance(fields.get(name), str) or not fields[name].strip():
            raise ValueError(f"row {place} has no text as its {name!r}. It has {list(row)}")
    problem = Problem(*(fields[name].replace("\r\n", "\n").strip() for name in Problem._fields))
    if final_number(problem.answer) is None:
        raise ValueError(f"the answer in row {place} has no final number, such as '#### 18'")
    return problem
