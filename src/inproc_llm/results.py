"""What calls return: frozen, picklable values that hold no reference to the engine."""

from __future__ import annotations

import dataclasses
import json
import reprlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from .notebook import html
from .utils.deferred import defers

if TYPE_CHECKING:
    from torch import Tensor

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls"]
Message: TypeAlias = dict[str, Any]

_SHORT = reprlib.Repr()
_SHORT.maxstring = 80


class _PartialText(str):
    """The text of a token that is not whole characters, which remembers the token's bytes."""

    data: bytes


def text_of_token(data: bytes) -> str:
    """A token's bytes as a `Logprob`'s `token`, from which its `bytes` can be had again."""
    text = data.decode(errors="replace")
    if "\ufffd" not in text:
        return text
    partial = _PartialText(text)
    partial.data = data
    return partial


@defers("top")
@dataclass(frozen=True, slots=True)
class Logprob:
    """A token with its log probability, and in `top` the likeliest tokens at its position."""

    token_id: int
    token: str
    logprob: float
    top: list[Logprob] = field(default_factory=list)

    @property
    def bytes(self) -> bytes | None:
        """The token's bytes, also where it is part of a character and `token` shows U+FFFD.

        None only for such a token in a pickle of release 0.1.0, which did not keep them.
        """
        if isinstance(self.token, _PartialText):
            return self.token.data
        return None if "\ufffd" in self.token else self.token.encode()


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A complete call to a function."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, slots=True)
class ToolCallFragment:
    """A preview of call number `index`, which may yet turn out broken.

    `name` is set in a call's first fragment. The `arguments` of its fragments join to JSON text.
    """

    index: int
    name: str | None
    arguments: str


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts of one request, summed over its samples. The prompt counts once."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Timing:
    """Seconds from submission to the first token, and to the last."""

    first_token: float
    total: float


@defers("logprobs")
@dataclass(frozen=True, slots=True)
class Choice:
    """One sample of a reply. `token_ids` includes the end token."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    matched_stop: str | int | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    parsed: Any = None
    logprobs: list[Logprob] | None = None
    hidden_states: dict[int, Tensor] | None = None

    def __repr__(self) -> str:
        return f"Choice({_summary(self)})"

    @property
    def message(self) -> Message:
        """This choice as an OpenAI-style assistant message."""
        message: Message = {"role": "assistant", "content": self.text}
        if self.reasoning is not None:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {
                        "name": call.name,
                        "arguments": json.dumps(call.arguments, ensure_ascii=False),
                    },
                }
                for call in self.tool_calls
            ]
        return message


@defers("prompt_logprobs")
@dataclass(frozen=True, slots=True)
class Reply:
    """The result of `chat` or `generate`. The first choice's fields are on the reply too."""

    choices: list[Choice]
    usage: Usage
    prompt_token_ids: list[int]
    timing: Timing
    model: str
    prompt_logprobs: list[Logprob | None] | None = None
    messages: list[Message] | None = None
    """The conversation with this reply appended; None after `generate`."""

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        samples = f", n={len(self.choices)}" if len(self.choices) > 1 else ""
        return f"Reply({_summary(self.choices[0])}{samples})"

    def _repr_html_(self) -> str:
        return html.reply_html(self)

    def to_openai(self) -> dict[str, Any]:
        """A dict in the shape of OpenAI's `ChatCompletion`, or `Completion` after `generate`."""
        from .openai_shapes import to_openai

        return to_openai(self)

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def reasoning(self) -> str | None:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self.choices[0].tool_calls

    @property
    def parsed(self) -> Any:
        return self.choices[0].parsed

    @property
    def message(self) -> Message:
        return self.choices[0].message

    @property
    def token_ids(self) -> list[int]:
        return self.choices[0].token_ids

    @property
    def logprobs(self) -> list[Logprob] | None:
        return self.choices[0].logprobs

    @property
    def hidden_states(self) -> dict[int, Tensor] | None:
        return self.choices[0].hidden_states

    @property
    def finish_reason(self) -> FinishReason:
        return self.choices[0].finish_reason

    @property
    def matched_stop(self) -> str | int | None:
        return self.choices[0].matched_stop


def _summary(choice: Choice) -> str:
    names = [call.name for call in choice.tool_calls]
    calls = f", tool_calls={_SHORT.repr(names)}" if names else ""
    return (
        f"{_SHORT.repr(choice.text)}{calls}, finish_reason={choice.finish_reason!r}, "
        f"tokens={len(choice.token_ids)}"
    )


@dataclass(frozen=True, slots=True)
class Score:
    """How likely a continuation is after its prompt. `logprob` is the sum over its tokens."""

    logprob: float
    token_logprobs: list[float]
    is_greedy: bool
    """Whether each of its tokens was the likeliest."""
    token_ids: list[int]


@defers("logprobs")
@dataclass(frozen=True, slots=True)
class Delta:
    """What is new in choice `index`. A choice's deltas join to its final value."""

    index: int
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_fragments: list[ToolCallFragment] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] | None = None
    finish_reason: FinishReason | None = None


@dataclass(frozen=True, slots=True)
class Stats:
    """The engine's state now, and its totals since it was loaded."""

    running: int
    waiting: int
    kv_tokens_used: int
    kv_tokens_capacity: int
    backend: str
    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0
    transferred_tokens: int = 0
    transfer_fallbacks: int = 0
    images_encoded: int = 0

    def __repr__(self) -> str:
        return f"Stats({', '.join(f'{name}={value!r}' for name, value in self._shown().items())})"

    def _repr_html_(self) -> str:
        return html.panel("Stats", self._shown())

    def _shown(self) -> dict[str, Any]:
        """Totals that are still zero are left out."""
        values = ((entry, getattr(self, entry.name)) for entry in dataclasses.fields(self))
        return {entry.name: value for entry, value in values if value != entry.default}
