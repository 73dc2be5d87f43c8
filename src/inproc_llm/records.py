"""A batch's results as flat records, for a table."""

from __future__ import annotations

import dataclasses
import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from .errors import InvalidRequestError
from .results import Choice, Reply, Usage
from .utils import checks

_CHOICE_COLUMNS = ("text", "reasoning", "tool_calls", "parsed", "finish_reason")
_USAGE_COLUMNS = tuple(field.name for field in dataclasses.fields(Usage))
_COLUMNS = ("row", "sample", *_CHOICE_COLUMNS, "logprob", *_USAGE_COLUMNS, "seconds", "error")


def to_records(
    replies: Iterable[Reply | BaseException | None],
    index: Iterable[Any] | None = None,
    *,
    plain: bool = False,
) -> list[dict[str, Any]]:
    """A dict for each sample of each reply: `pandas.DataFrame(to_records(replies))`.

    A row that failed has its `error`, and None in the other columns. `logprob` is the sum over
    the sample's tokens, if `logprobs` was asked for. The token counts are the whole row's.

    index: A label for each reply, such as the input Series' index. Each record has it as `index`.
    plain: Use only values that JSON and Parquet take. Objects become dicts, or JSON text if they
        do not share one shape.
    """
    plain = checks.flag("plain", plain)
    listed = checks.items("replies", replies)
    labels = None if index is None else checks.items("index", index)
    if labels is not None and len(labels) != len(listed):
        raise InvalidRequestError(
            f"index has {len(labels):,} labels, but there are {len(listed):,} replies. Give one "
            "for each; for a batch that stopped early, that is index[:len(replies)]."
        )
    records = []
    for row, reply in enumerate(listed):
        label = {} if labels is None else {"index": labels[row]}
        blank: dict[str, Any] = {**label, **dict.fromkeys(_COLUMNS), "row": row, "sample": 0}
        if isinstance(reply, Reply):
            blank |= dataclasses.asdict(reply.usage) | {"seconds": reply.timing.total}
            records += [blank | _columns(n, choice) for n, choice in enumerate(reply.choices)]
        elif isinstance(reply, BaseException):
            # A message may quote lone surrogates, which no file format takes.
            message = f"{type(reply).__name__}: {reply}".encode(errors="backslashreplace").decode()
            records.append(blank | {"error": message})
        elif reply is None:
            records.append(blank | {"error": "It did not finish."})
        else:
            raise checks.invalid(f"replies[{row}]", "a Reply or an exception", reply)
    return _plain(records) if plain else records


def _columns(sample: int, choice: Choice) -> dict[str, Any]:
    logprobs = choice.logprobs
    return {
        "sample": sample,
        **{name: getattr(choice, name) for name in _CHOICE_COLUMNS},
        "logprob": None if logprobs is None else sum(entry.logprob for entry in logprobs),
    }


def _plain(given: list[dict[str, Any]]) -> list[dict[str, Any]]:
    import pydantic_core

    for record in given:
        if type(record.get("index")).__name__ in ("NAType", "NaTType"):  # pandas' missing values.
            record["index"] = None
    text = pydantic_core.to_json(given, fallback=_simpler)
    # JSON has no infinity and no NaN.
    records: list[dict[str, Any]] = json.loads(text, parse_constant=lambda name: None)
    calls = [call for record in records for call in record["tool_calls"] or ()]
    for holders, name in ((records, "index"), (records, "parsed"), (calls, "arguments")):
        if not _share_a_type([holder.get(name) for holder in holders]):
            for holder in holders:
                if holder[name] is not None:
                    holder[name] = json.dumps(holder[name], ensure_ascii=False)
    return records


def _simpler(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _share_a_type(values: list[Any]) -> bool:
    """Whether a Parquet column can hold them all. It has one type, and no struct without fields."""
    present = [value for value in values if value is not None]
    kinds = set(map(type, present))
    if kinds == {dict}:
        fields = defaultdict(list)
        for value in present:
            for name, member in value.items():
                fields[name].append(member)
        return bool(fields) and all(map(_share_a_type, fields.values()))
    if kinds == {list}:
        return _share_a_type([member for value in present for member in value])
    if kinds <= {int, float}:
        limit = 2**53 if float in kinds else 2**63
        return all(-limit <= value < limit for value in present if type(value) is int)
    return len(kinds) == 1
