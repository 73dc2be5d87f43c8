"""The inputs of calls: how they are captured when they are given, and the rows of a batch."""

from __future__ import annotations

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MappingView, Sized
from dataclasses import dataclass
from typing import Any, TypeVar, Unpack, cast

from .errors import InvalidRequestError
from .options import MAX_ITERATED, ChatOptions, GenerateOptions, given_options
from .utils import checks
from .utils.signatures import lists_keywords, prepares_arguments
from .utils.snapshots import Copies, capture, is_table, snapshot

F = TypeVar("F", bound=Callable[..., Any])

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
        self.input = capture(input, MAX_ITERATED)
        own = {name: capture(value, MAX_ITERATED) for name, value in options.items()}
        self.options: dict[str, Any] = {**own, **given_options(own, chat=True)}

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"Request({self.input!r}{options})"


def captures_arguments(call: F) -> F:
    """Make a call copy its arguments at once, though it reads them only when it is awaited."""
    return prepares_arguments(call, _capture_argument)


def _capture_argument(name: str, value: Any) -> Any:
    if name != "inputs":
        return capture(value, None if name in ("texts", "continuations", "pairs") else MAX_ITERATED)
    is_array = hasattr(value, "tolist") and getattr(value, "ndim", 1) > 0 and not is_table(value)
    if not (is_array or isinstance(value, list | tuple | deque | set | MappingView)):
        return value  # It may be huge or endless, so each row is copied as it is read.
    images: Copies = {}  # Many rows may ask about one image.
    rows = [_capture_row(row, images) for row in value]
    return Rows(iter(rows), len(rows))


@dataclass(frozen=True)
class Rows:
    """A batch's rows, each copied as it is read, and their number if that is known."""

    items: Iterator[Any]
    total: int | None

    @classmethod
    def of(cls, inputs: Any) -> Rows:
        if isinstance(inputs, Rows):
            return inputs
        items = map(_capture_row, iterate_rows("inputs", inputs))
        return cls(items, len(inputs) if isinstance(inputs, Sized) else None)


def _capture_row(row: Any, images: Copies | None = None) -> Any:
    if not isinstance(row, Request):
        return capture(row, MAX_ITERATED, images)
    # A generator may change one Request and yield it again.
    copied = copy.copy(row)
    copied.input, copied.options = capture(row.input, MAX_ITERATED), snapshot(row.options)
    return copied


def split_row(row: Any, shared: Mapping[str, Any]) -> tuple[Any, Mapping[str, Any]]:
    """A row's input, and the options that apply to it."""
    if not isinstance(row, Request):
        return row, shared
    own = {name for name, value in row.options.items() if value is not None}
    replaced = {name for group in _ALTERNATIVES if group & own for name in group}
    if not checks.is_true(row.options.get("logprobs", True)):
        replaced.add("top_logprobs")
    kept = {name: value for name, value in shared.items() if name not in replaced}
    return row.input, {**kept, **row.options}


def iterate_rows(name: str, rows: Any) -> Iterator[Any]:
    """Iterate over `rows`. A string, a dict or a whole table is refused."""
    if is_table(rows):
        raise InvalidRequestError(f"{name} is a whole table. Give one column: `table['prompt']`.")
    if not isinstance(rows, str | bytes | Mapping):
        with contextlib.suppress(TypeError):
            return cast("Iterator[Any]", iter(rows))
    raise checks.invalid(name, "a list, or another iterable with an item for each row", rows)


def check_one_input(content: Any, *, chat: bool) -> None:
    """Name the right call if `content` is what another call, or another library, takes."""
    items = content if isinstance(content, list | tuple) else ()
    first = items[0] if items else None
    if isinstance(first, str | list | tuple) and all(type(item) is type(first) for item in items):
        name, one, call = (
            ("messages", "one conversation", "chat") if chat else ("prompt", "one text", "generate")
        )
        kind = "texts" if isinstance(first, str) else "lists"
        shape = "{'role': ..., 'content': ...} dicts" if chat else "token ids"
        raise InvalidRequestError(
            f"{name} is a list of {kind}, but `{call}` takes {one}: a string or a list of {shape}. "
            f"For several, call `{call}_batch`."
        )
    if not chat and isinstance(first, Mapping) and "role" in first:
        raise InvalidRequestError("prompt is a list of messages: call `chat` instead.")
    if not chat and isinstance(content, Mapping):
        if content.keys() & {"multi_modal_data", "pixel_values"}:
            raise InvalidRequestError(
                "prompt is a dict with images, but `generate` takes only text or token ids. Call "
                "`chat`, with each image as a part {'type': 'image', 'image': ...} of a message."
            )
        for key in sorted(content.keys() & {"input_ids", "prompt", "prompt_token_ids"}):
            raise InvalidRequestError(f"prompt is a dict: give its {key!r} alone, for one prompt.")
