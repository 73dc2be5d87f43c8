"""The list that a batch returns."""

from __future__ import annotations

from typing import Any

from ..notebook import html
from ..records import to_records
from ..results import Reply

_SHOWN_ROWS = 20
_COLUMNS = ("row", "sample", "text", "tool_calls", "finish_reason", "completion_tokens", "error")


class Replies(list[Any]):
    """A plain list, except that a notebook shows it as a table."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickles name only the public classes, which never move.
        return list, (list(self),)

    def _repr_html_(self) -> str | None:
        if not all(isinstance(item, Reply | BaseException | None) for item in self):
            return None  # The user has put something else in it.
        records = to_records(self[:_SHOWN_ROWS])[:_SHOWN_ROWS]
        for record in records:
            record["tool_calls"] = ", ".join(call.name for call in record["tool_calls"] or ())
        columns = [name for name in _COLUMNS if name == "row" or any(r[name] for r in records)]
        failed = sum(not isinstance(item, Reply) for item in self)
        total = sum(len(item.choices) if isinstance(item, Reply) else 1 for item in self)
        note = f"{len(self):,} rows" + (f", {failed:,} failed" if failed else "")
        if total > len(records):
            note += f". These are the first {len(records)} samples; to_records gives all."
        return html.table(columns, records, note)
