"""A Jinja chat template, and what it does with each kind of input.

Templates raise on some inputs and silently drop others, and no two agree. So each question is
answered by rendering a tiny conversation and looking for its words, once, on first need.
"""

from __future__ import annotations

import contextlib
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from ...errors import InvalidRequestError
from ...results import Message
from ...utils import checks
from .. import limits

_USER: Message = {"role": "user", "content": "probe_question"}
_SYSTEM: Message = {"role": "system", "content": "probe_rule"}
_ANSWER: Message = {"role": "assistant", "content": "probe_answer"}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
_FUNCTION = {"name": "probe_tool", "description": "probe", "parameters": _PARAMETERS}
_TOOL = {"type": "function", "function": _FUNCTION}


def template_text(template: Any) -> str:
    """Jinja text, given as such or as a file."""
    if not isinstance(template, str | Path):
        raise checks.invalid("chat_template", "Jinja text or the path of a file", template)
    if isinstance(template, Path) or not re.search(r"\{[{%]", template):
        try:
            with Path(template).expanduser().open(encoding="utf-8") as file:
                template = file.read(limits.MAX_TEMPLATE_CHARACTERS + 1)
        except (OSError, ValueError, RuntimeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise InvalidRequestError(
                f"chat_template {str(template)[:200]!r} is not Jinja text, and cannot be read as "
                f"a file: {reason}."
            ) from None
    return limits.checked_text("chat_template", template, limits.MAX_TEMPLATE_CHARACTERS)


class Template:
    """A Jinja chat template, rendered in transformers' sandbox, with probes of what it supports."""

    def __init__(self, text: str, tokenizer: Any) -> None:
        self.text = text
        self._special_tokens = dict(tokenizer.special_tokens_map)
        self._between_parts: dict[tuple[str, bool], str | None] = {}

    def render(self, messages: list[Message], **options: Any) -> str:
        """`options` are `continues`, `opens_turn` and the template's variables."""
        return self._render(_in_parts(messages) if self._wants_parts else messages, **options)

    def _render(
        self,
        messages: list[Message],
        *,
        continues: bool = False,
        opens_turn: bool = True,
        **variables: Any,
    ) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            rendered = render_jinja_template(
                [messages],
                chat_template=self.text,
                add_generation_prompt=opens_turn and not continues,
                continue_final_message=continues,
                **{**self._special_tokens, **variables},
            )
        except Exception as error:  # A template can raise anything.
            reason = str(error)[:500].encode(errors="ignore").decode()
            raise InvalidRequestError(
                f"The chat template failed on this request: {type(error).__name__}: {reason}"
            ) from error
        return str(rendered[0][0])

    def check(self) -> None:
        """Raise unless this is Jinja that renders a user's message."""
        if _USER["content"] not in self.render([_USER]):
            raise InvalidRequestError("chat_template does not render the messages' content.")

    @cached_property
    def _wants_parts(self) -> bool:
        """Whether text is shown only as a list of parts, as by the first SmolVLMs' template."""
        for messages in ([_USER], _in_parts([_USER])):
            with contextlib.suppress(InvalidRequestError):
                if _USER["content"] in self._render(messages):
                    return messages != [_USER]
        return False

    def shows_parts(self, role: str) -> bool:
        """Whether every text part of such a message is shown, and as text."""
        return self._between(role, has_image=False) is not None

    def image_text(self, role: str, marker: str) -> str | None:
        """What is written for an image in such a message: `marker` with its frame, or nothing."""
        between = self._between(role, has_image=True)
        return between if between is not None and between.count(marker) == 1 else None

    def _between(self, role: str, *, has_image: bool) -> str | None:
        """What is written from one text part to the next. None if either is lost."""
        if (role, has_image) not in self._between_parts:
            first, last = ({"type": "text", "text": f"probe_{word}"} for word in ("1st", "2nd"))
            parts = [first, {"type": "image"}, last] if has_image else [first, last]
            message = {"role": role, "content": parts}
            call, result = _tool_turn(as_text=self.wants_argument_text, count=1)
            conversations = {
                **dict.fromkeys(("system", "developer"), (message, _USER)),
                "user": (message,),
                "assistant": (_USER, message, _USER),
                "tool": (_USER, call, result | message),
            }
            rendered = self._try(list(conversations.get(role, (_USER, _ANSWER, message))))
            # Gemma 4 writes a result's images after its text. Others print the list as Python's.
            found = re.search(r"probe_1st(.*)probe_2nd(.*)", rendered, re.DOTALL)
            is_shown = found is not None and "type" not in found[1]
            between = (found[1] or found[2]) if found and is_shown else None
            self._between_parts[role, has_image] = between
        return self._between_parts[role, has_image]

    def mentions(self, variable: str) -> bool:
        return re.search(rf"\b{re.escape(variable)}\b", self.text) is not None

    @cached_property
    def thinking_switch(self) -> str | None:
        """The variable that turns reasoning on and off."""
        for name in ("enable_thinking", "thinking"):
            if self._try([_USER], **{name: True}) != self._try([_USER], **{name: False}):
                return name
        return None

    @cached_property
    def tools_variable(self) -> str | None:
        tools = [self._tool]
        return next((name for name in ("tools", "xml_tools") if self._lists(**{name: tools})), None)

    @cached_property
    def wants_bare_tools(self) -> bool:
        """Whether tools must be given without OpenAI's wrapper, which most templates expect."""
        return not self._lists(tools=[_TOOL]) and self._lists(tools=[_FUNCTION])

    @cached_property
    def shows_documents(self) -> bool:
        documents = [{"title": "probe_title", "text": "probe_document"}]
        return "probe_document" in self._try([_USER], documents=documents)

    def names_role(self, role: str) -> bool:
        """Whether the template itself names `role`. Many would print any role, even a typo."""
        named = re.search(rf"""role[^\n]{{0,80}}["']{re.escape(role[:100])}["']""", self.text)
        message = {"role": role, "content": "probe_role"}
        return named is not None and self._shows([_USER, _ANSWER, message])

    def names_effort(self, effort: str) -> bool:
        named = re.search(rf"""effort[^\n]{{0,80}}["']{effort}["']""", self.text)
        return named is not None and bool(self._try([_USER], reasoning_effort=effort))

    @cached_property
    def swallows_opening_answer(self) -> bool:
        """Whether, beside tools, the template takes the first turn for the user's."""
        turn = _tool_turn(as_text=self.wants_argument_text, count=1)
        rendered = self._try([*turn, _ANSWER, _USER], tools=[self._tool])
        return bool(rendered) and "probe_argument0" not in rendered

    @cached_property
    def shows_tools_without_user(self) -> bool:
        return "probe_tool" in self._try([_SYSTEM], tools=[self._tool])

    @property
    def _tool(self) -> dict[str, Any]:
        return _FUNCTION if self.wants_bare_tools else _TOOL

    @cached_property
    def shows_names(self) -> bool:
        return "probe_name" in self._try([{**_USER, "name": "probe_name"}])

    @cached_property
    def knows_developer(self) -> bool:
        developer = {**_SYSTEM, "role": "developer"}
        return self.mentions("developer") and self._shows([developer, _USER])

    @cached_property
    def shows_system(self) -> bool:
        return self._shows([_SYSTEM, _USER])

    @cached_property
    def shows_system_alone(self) -> bool:
        return self._shows([_SYSTEM])

    @cached_property
    def shows_later_systems(self) -> bool:
        second, later = ({"role": "system", "content": f"probe_{word}"} for word in ("2nd", "3rd"))
        return self._shows([_SYSTEM, second, _USER, _ANSWER, later, _USER])

    @cached_property
    def shows_system_whoever_is_last(self) -> bool:
        return self._shows([_SYSTEM, _USER, _ANSWER])

    @cached_property
    def wants_argument_text(self) -> bool:
        return not self._shows_calls(as_text=False) and self._shows_calls(as_text=True)

    @cached_property
    def shows_calls(self) -> bool:
        """Whether the template renders a tool call and its result."""
        return self._shows_calls(as_text=self.wants_argument_text)

    @cached_property
    def shows_parallel_calls(self) -> bool:
        return self._shows_calls(as_text=self.wants_argument_text, count=2)

    @cached_property
    def shows_text_beside_calls(self) -> bool:
        return self._shows_text_beside_call([])

    @cached_property
    def shows_text_in_later_rounds(self) -> bool:
        """Whether it does so after an earlier call for the same question."""
        return self._shows_text_beside_call(_tool_turn(as_text=self.wants_argument_text, count=1))

    @cached_property
    def shows_text_for_later_questions(self) -> bool:
        """Whether it does so after a call for an earlier question."""
        turn = _tool_turn(as_text=self.wants_argument_text, count=1)
        return self._shows_text_beside_call([*turn, _ANSWER, _USER])

    def _shows_text_beside_call(self, earlier: list[Message]) -> bool:
        turn = _tool_turn(as_text=self.wants_argument_text, count=1, text="probe_text")
        return "probe_text" in self._try([_USER, *earlier, *turn, _ANSWER, _USER])

    @cached_property
    def shows_two_answers_in_a_row(self) -> bool:
        turn = _tool_turn(as_text=self.wants_argument_text, count=1)
        return self._shows([_USER, _ANSWER, *turn, {**_ANSWER, "content": "probe_last"}, _USER])

    def _shows_calls(self, *, as_text: bool, count: int = 1) -> bool:
        rendered = self._try([_USER, *_tool_turn(as_text=as_text, count=count)])
        words = [f"probe_{kind}{n}" for n in range(count) for kind in ("argument", "result")]
        return all(word in rendered for word in words)

    def _lists(self, **tools: Any) -> bool:
        return "probe_tool" in self._try([_USER], **tools)

    def _shows(self, messages: list[Message]) -> bool:
        rendered = self._try(messages)
        return all(message["content"] in rendered for message in messages)

    def _try(self, messages: list[Message], **variables: Any) -> str:
        try:
            return self.render(messages, **variables)
        except InvalidRequestError:
            return ""


def _in_parts(messages: list[Message]) -> list[Message]:
    return [
        {**one, "content": [{"type": "text", "text": one["content"]}]}
        if isinstance(one["content"], str)
        else one
        for one in messages
    ]


def _tool_turn(*, as_text: bool, count: int, text: str = "") -> list[Message]:
    calls, results = [], []
    for number in range(count):
        value, call_id = f"probe_argument{number}", f"abcdefgh{number}"
        function = {
            "name": "probe_tool",
            "arguments": f'{{"x": "{value}"}}' if as_text else {"x": value},
        }
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append(
            {"role": "tool", "tool_call_id": call_id, "content": f"probe_result{number}"}
        )
    return [{"role": "assistant", "content": text, "tool_calls": calls}, *results]
