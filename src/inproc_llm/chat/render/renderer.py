"""A chat request to ids, through a Jinja template."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ...errors import InvalidRequestError
from ...results import Message
from .. import limits
from ..formats import PLAIN
from ..formats.base import ChatFormat
from ..images.parts import ImagePart
from ..images.reader import ImageReader, Picture
from ..tokenizer.encoder import Encoder, PromptEncoder
from . import history, images
from .declarations import for_gemma, for_harmony
from .request import LEAST_EFFORTS, ChatRequest, documents_text, with_option
from .template import Template

logger = logging.getLogger(__name__)

_MOST_WARNINGS = 100
# This keeps a template from trimming a prefill. No text of the caller's can hold it.
_GUARD = "\udffe"


class TemplateRenderer:
    """Renders chat requests with one Jinja template, and knows that template's output format."""

    def __init__(self, encoder: Encoder, template: Template, format_: ChatFormat) -> None:
        self.format = format_
        self.has_efforts = template.mentions("reasoning_effort")
        self._template = template
        thinking = (format_.thinking.open, format_.thinking.close) if format_.thinking else ()
        self._encoder = PromptEncoder(encoder, template.text, (*format_.calls.markers, *thinking))
        self._warned: set[str] = set()

    def render(self, request: ChatRequest) -> list[int]:
        return self._encoder.encode(self._text(request), request.kept_tokens)

    def render_with_images(
        self, request: ChatRequest, parts: Sequence[ImagePart], reader: ImageReader
    ) -> images.Rendered:
        text, pictures = images.expand(self._text(request), reader.read(parts))
        ids, marker = self._encoder.encode(text, request.kept_tokens), reader.sight.marker

        def ids_of(picture: Picture) -> list[int]:
            framed = self._template.image_text("user", marker) or marker
            return self._encoder.encode(framed.replace(marker, picture.layout.text).strip())

        return images.place(ids, pictures, reader.sight, request.kept_tokens, ids_of)

    def _text(self, request: ChatRequest) -> str:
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
        text = self._prompt_text(request, messages, variables)
        limits.check_length("The rendered prompt", text, limits.MAX_PROMPT_CHARACTERS)
        return text

    def _prompt_text(
        self, request: ChatRequest, messages: list[Message], variables: dict[str, Any]
    ) -> str:
        escape: Callable[[str], str] = self._encoder.escape
        thinking = self.format.thinking
        typed = request.typed_reasoning if not self.format.channels else None
        rendered = partial(self._rendered, variables=variables, marker=request.image_marker)
        if request.is_finished:
            return rendered(messages, opens_turn=False)
        if not request.continues:
            text = rendered(messages)
            if request.open_reasoning is None:
                return text
            opened = self._opened(text)
            if typed:
                return opened.rstrip() + escape(typed)
            return opened + escape(request.open_reasoning)
        *earlier, last = messages
        guarded = {**last, "content": _GUARD + last["content"] + _GUARD}
        reasoning = last.get("reasoning_content", "")
        text = rendered(copy.deepcopy([*earlier, guarded]), continues=True)
        text = text.replace(_GUARD, "")
        if thinking is None or self.format.channels or not earlier or not (typed or reasoning):
            return text
        if typed is None and reasoning.strip() in text:
            return text
        # The template would drop the reasoning that the answer goes on from, or lay it out anew.
        start = rendered(earlier)
        if start.rstrip().endswith(thinking.close):
            return text
        if typed is None:
            return f"{self._opened(start)}{reasoning}{thinking.close}{last['content']}"
        thought, close, answer = typed.partition(thinking.close)
        return self._opened(start).rstrip() + escape(thought) + close + escape(answer)

    def _rendered(
        self,
        messages: list[Message],
        variables: dict[str, Any],
        marker: str | None,
        *,
        continues: bool = False,
        opens_turn: bool = True,
    ) -> str:
        template = self._template
        fitted = history.fit(messages, template, self.format, self._warn)
        reordered = history.in_turns(fitted, template)
        if "tools" in variables and history.loses_part_beside_tools(fitted, template):
            fitted = reordered
        options = {**variables, "continues": continues, "opens_turn": opens_turn}

        def render(messages: list[Message]) -> str:
            if marker is None:
                return template.render(messages, **options)
            shaped, numbers = images.with_parts(messages, template, marker)
            return images.mark_places(template.render(shaped, **options), marker, numbers)

        try:
            return render(fitted)
        except InvalidRequestError:
            if reordered == fitted:
                raise
        return render(reordered)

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
        effort = request.reasoning_effort
        if effort is None or (effort in LEAST_EFFORTS and not self.has_efforts):
            return variables
        if not self.has_efforts:
            raise InvalidRequestError(
                "This model's template takes no reasoning_effort but 'none' and 'minimal'. "
                "Use thinking or max_thinking_tokens instead."
            )
        if effort in LEAST_EFFORTS:
            nearest = (effort, "low", "none") if effort == "minimal" else (effort,)
            effort = next(filter(template.names_effort, nearest), "low")
        return with_option(variables, "reasoning_effort", effort, "reasoning_effort")

    def _shown_tools(self, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if not self.format.channels and self.format.name != "gemma4":
            return tools
        shown = partial(for_harmony, template=True) if self.format.channels else for_gemma
        functions = (tool["function"] for tool in tools)
        return [
            {"type": "function", "function": {**f, "parameters": shown(f["parameters"])}}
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
