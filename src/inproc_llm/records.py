"""A batch's results as flat records, for a table."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

from .results import Choice, Reply, Usage
from .utils import checks

_CHOICE_COLUMNS = ("text", "reasoning", "tool_calls", "parsed", "finish_reason")
_USAGE_COLUMNS = tuple(field.name for field in dataclasses.fields(Usage))
_COLUMNS = ("row", "sample", *_CHOICE_COLUMNS, "logprob", *_USAGE_COLUMNS, "seconds", "error")


def to_records(replies: Iterable[Reply | BaseException | None]) -> list[dict[str, Any]]:
    """A dict for each sample of each reply: `pandas.DataFrame(to_records(replies))`.

    A row that failed has its `error`, and None in the other columns. `logprob` is the sum over
    the sample's tokens, if `logprobs` was asked for. The token counts are the whole row's.
    """
    records = []
    for row, reply in enumerate(checks.items("replies", replies)):
        blank: dict[str, Any] = {**dict.fromkeys(_COLUMNS), "row": row, "sample": 0}
        if isinstance(reply, Reply):
            blank |= dataclasses.asdict(reply.usage) | {"seconds": reply.timing.total}
            records += [blank | _columns(n, choice) for n, choice in enumerate(reply.choices)]
        elif isinstance(reply, BaseException):
            records.append(blank | {"error": f"{type(reply).__name__}: {reply}"})
        elif reply is None:
            records.append(blank | {"error": "It did not finish."})
        else:
            raise checks.invalid(f"replies[{row}]", "a Reply or an exception", reply)
    return records


def _columns(sample: int, choice: Choice) -> dict[str, Any]:
    logprobs = choice.logprobs
    return {
        "sample": sample,
        **{name: getattr(choice, name) for name in _CHOICE_COLUMNS},
        "logprob": None if logprobs is None else sum(entry.logprob for entry in logprobs),
    }
