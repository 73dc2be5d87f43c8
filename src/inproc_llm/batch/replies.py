"""The list that a batch returns."""

from __future__ import annotations

import reprlib
from typing import Any

from ..notebook import html
from ..records import to_records
from ..results import Reply, Score

_SHOWN_ROWS = 20
_REPLY_COLUMNS = (
    *("sample", "images", "text", "tool_calls", "finish_reason", "completion_tokens", "error"),
)
_SCORE_COLUMNS = ("logprob", "tokens", "is_greedy", "error")
_ROW_REPR = reprlib.Repr()
_ROW_REPR.maxother = 160


class Replies(list[Any]):
    """A plain list, except that a notebook shows it as a table."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickles name only the public classes, which never move.
        return list, (list(self),)

    def _repr_html_(self) -> str | None:
        kinds = {type(item) for item in self if not isinstance(item, BaseException | None)}
        shown = self[:_SHOWN_ROWS]
        if kinds <= {Reply}:
            records, names = _reply_records(shown), _REPLY_COLUMNS
            columns = [name for name in names if any(record[name] for record in records)]
        elif kinds == {Score}:
            records = [_score_record(row, item) for row, item in enumerate(shown)]
            columns = [name for name in _SCORE_COLUMNS if any(name in one for one in records)]
            records = [dict.fromkeys(columns) | record for record in records]
        else:
            return None  # The user has put something else in it.
        failed = sum(not isinstance(item, Reply | Score) for item in self)
        total = sum(len(item.choices) if isinstance(item, Reply) else 1 for item in self)
        note = f"{len(self):,} rows" + (f", {failed:,} failed" if failed else "")
        if total > len(records):
            rest = "" if Score in kinds else " samples; to_records gives all"
            note += f". These are the first {len(records)}{rest}."
        return html.table(["row", *columns], records, note)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """IPython's plain text, which a notebook also stores beside the table."""
        lines = [_ROW_REPR.repr(item) for item in self[:_SHOWN_ROWS]]
        if len(self) > _SHOWN_ROWS:
            lines.append(f"... {len(self) - _SHOWN_ROWS:,} more")
        printer.text("[" + ",\n ".join(lines) + "]")


def _reply_records(replies: list[Any]) -> list[dict[str, Any]]:
    records = to_records(replies)[:_SHOWN_ROWS]
    for record in records:
        record["tool_calls"] = ", ".join(call.name for call in record["tool_calls"] or ())
        record["images"] = html.thumbnails(replies[record["row"]], height=64)
    return records


def _score_record(row: int, item: Score | BaseException | None) -> dict[str, Any]:
    if not isinstance(item, Score):
        return {"row": row, "error": to_records([item])[0]["error"]}
    logprob, tokens = f"{item.logprob:.4f}", len(item.token_ids)
    return {"row": row, "logprob": logprob, "tokens": tokens, "is_greedy": item.is_greedy}
