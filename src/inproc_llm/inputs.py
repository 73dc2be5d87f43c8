"""The inputs of batch calls: `Request`, and the check that an argument is an iterable of rows."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Unpack, cast

from .errors import InvalidRequestError
from .options import ChatOptions, GenerateOptions, given_options
from .utils import checks
from .utils.signatures import lists_keywords

# A request may set only one of each group, so a row's choice replaces the batch's.
_ALTERNATIVES = (
    {"max_tokens", "max_completion_tokens"},
    {"response_format", "regex", "grammar", "one_of"},
)


class Request:
    """A row of a batch with options of its own, which win over the batch's."""

    @lists_keywords(GenerateOptions, ChatOptions)
    def __init__(self, input: Any, **options: Unpack[ChatOptions]) -> None:
        """`input` is what `chat` or `generate` takes. None unsets an option of the batch."""
        self.input = input
        self.options: dict[str, Any] = {**options, **given_options(options, chat=True)}

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"Request({self.input!r}{options})"


def split_row(row: Any, shared: Mapping[str, Any]) -> tuple[Any, Mapping[str, Any]]:
    """A row's input, and the options that apply to it."""
    if not isinstance(row, Request):
        return row, shared
    own = {name for name, value in row.options.items() if value is not None}
    replaced = {name for group in _ALTERNATIVES if group & own for name in group}
    if row.options.get("logprobs", True) is not True:
        replaced.add("top_logprobs")
    kept = {name: value for name, value in shared.items() if name not in replaced}
    return row.input, {**kept, **row.options}


def iterate_rows(name: str, rows: Any) -> Iterator[Any]:
    """Iterate over `rows`. A string, a dict or a whole table is refused."""
    if hasattr(rows, "columns") and hasattr(rows, "dtypes"):
        raise InvalidRequestError(f"{name} is a whole table. Give one column: `table['prompt']`.")
    if not isinstance(rows, str | bytes | Mapping):
        with contextlib.suppress(TypeError):
            return cast("Iterator[Any]", iter(rows))
    raise checks.invalid(name, "a list, or another iterable with an item for each row", rows)
