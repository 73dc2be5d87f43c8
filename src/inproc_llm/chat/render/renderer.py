"""A chat request to ids, through a Jinja template."""

from __future__ import annotations

import logging
from typing import Any

from ...errors import InvalidRequestError
from .. import limits
from ..formats import PLAIN
from ..formats.base import ChatFormat
from ..schemas import simplified
from ..tokenizer.encoder import Encoder, PromptEncoder
from . import history
from .request import ChatRequest, documents_text, with_option
from .template import Template

logger = logging.getLogger(__name__)

_MOST_WARNINGS = 100


class TemplateRenderer:
    """Renders chat requests with one Jinja template, and knows that template's output format."""

    def __init__(self, encoder: Encoder, template: Template, format_: ChatFormat) -> None:
        self.format = format_
        self._template = template
        thinking = (format_.thinking.open, format_.thinking.close) if format_.thinking else ()
        self._encoder = PromptEncoder(encoder, template.text, (*format_.calls.markers, *thinking))
        self._warned: set[str] = set()

    def render(self, request: ChatRequest) -> list[int]:
        template, escape = self._template, self._encoder.escape
        messages = escape(request.messages)
        variables = escape(self._variables(request))
        if request.documents and template.shows_documents:
            variables["documents"] = escape(request.documents)
        elif request.documents:
            messages = history.add_to_system(messages, escape(documents_text(request.documents)))
        if request.tools:
            tools = escape(self._shown_tools(request.tools))
            name = template.tools_variable if self.format.name != PLAIN.name else None
            if name is None:
                prompt = history.tool_prompt(tools, self.format.calls)
                messages = history.add_to_system(messages, prompt)
            elif template.wants_bare_tools:
                variables[name] = [tool["function"] for tool in tools]
            else:
                # SmolLM3 prints each with `str`, which would spell out the escapes.
                variables[name] = tools if name == "tools" else escape([*map(str, request.tools)])
        messages = history.fit(messages, template, self.format, self._warn)
        text = template.render(messages, continues=request.continues, **variables)
        if request.open_reasoning is not None:
            text = self._opened(text) + escape(request.open_reasoning)
        limits.check_length("The rendered prompt", text, limits.MAX_PROMPT_CHARACTERS)
        return self._encoder.encode(text)

    def _variables(self, request: ChatRequest) -> dict[str, Any]:
        template, variables = self._template, request.variables
        for name in variables:
            if not template.mentions(name):
                self._warn(f"This model's template does not read {name[:100]!r}.")
        if request.thinking is not None and template.thinking_switch is not None:
            variables = with_option(
                variables, template.thinking_switch, request.thinking, "thinking"
            )
        elif request.thinking and self.format.thinking is None:
            raise InvalidRequestError(
                "thinking=True, but this model's template knows no reasoning. Leave it out."
            )
        if request.reasoning_effort is None:
            return variables
        if not template.mentions("reasoning_effort"):
            raise InvalidRequestError(
                "This model's template takes no reasoning_effort. "
                "Use thinking or max_thinking_tokens instead."
            )
        effort = request.reasoning_effort
        return with_option(variables, "reasoning_effort", effort, "reasoning_effort")

    def _shown_tools(self, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if not self.format.channels and self.format.name != "gemma4":
            return tools
        functions = (tool["function"] for tool in tools)
        return [
            {"type": "function", "function": {**f, "parameters": simplified(f["parameters"])}}
            for f in functions
        ]

    def _opened(self, text: str) -> str:
        """The prompt, with its reasoning begun."""
        thinking = self.format.thinking
        if thinking is None or text.rstrip().endswith(thinking.close):
            raise InvalidRequestError(
                "The last message has only reasoning to continue, but thinking is off, or this "
                "model's template knows none."
            )
        opening = thinking.open + thinking.label
        if text.rstrip().endswith(opening):
            return text
        return text + opening + ("" if self.format.channels else "\n")

    def _warn(self, message: str) -> None:
        if message not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(message)
            logger.warning("%s", message)
