"""The text layer's entry point: turns a request into token ids, a guide and an output reader."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from ..errors import InvalidRequestError, unknown_name
from ..options import SamplingParams
from ..results import Message
from ..utils import checks
from . import formats, limits
from .formats.base import ChatFormat
from .functions import Declarations
from .grammar.compiler import Compiler
from .grammar.constraints import Constraint, read_constraint
from .grammar.lark import UnenforceableError
from .images.parts import ImagePart
from .images.reader import ImageReader
from .images.sight import Sight
from .messages import copy_messages, with_reply
from .output.bad_words import BadWords
from .output.guide import GrammarGuide
from .output.masks import MaskWriter, SampleGuide
from .output.parser import OutputLayout, Phase
from .output.reader import Reader
from .output.rules import OutputConstraints, RuleMaker
from .output.starting_phase import starting_phase
from .output.structural_tags import StructuralTag
from .prompt import PlacedImage, Prompt
from .render.harmony import HarmonyRenderer, has_harmony_tokens
from .render.images import Rendered
from .render.renderer import TemplateRenderer
from .render.request import ChatRequest, read_request
from .render.template import Template, template_text
from .tokenizer.detokenizer import Markers
from .tokenizer.encoder import Encoder
from .tokenizer.stop_strings import StringMatcher
from .tokenizer.vocabulary import Vocabulary
from .tools import read_tools

_RAW_TEXT = replace(formats.PLAIN, thinking=None)
_CACHED_TEMPLATES = 16


class ChatProcessor:
    """Encodes requests into `Prompt`s for one model.

    Any thread may use it, and its tables are built on first need. The `encode_*` methods compile
    grammars and tokenize, so keep them off an event loop when the request has tools, a constraint
    or a long prompt.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        model_type: str,
        logits_width: int,
        context: int,
        end_token_ids: frozenset[int],
        chat_template: str | Path | None = None,
        chat_format: str = "auto",
        sight: Sight | None = None,
        why_no_images: str | None = None,
        fetch_images: bool = False,
    ) -> None:
        names = ("auto", "template", *formats.FORMATS)
        if chat_format not in names:
            raise unknown_name("chat_format", chat_format, names)
        self._vocabulary = vocabulary = Vocabulary(tokenizer, logits_width)
        self.token_text = vocabulary.token_text
        self._encoder = Encoder(vocabulary, context)
        self._chat_format = chat_format
        new_renderer = functools.partial(_new_renderer, self._encoder, chat_format)
        self._renderer_of = functools.lru_cache(_CACHED_TEMPLATES)(new_renderer)

        # Some tokenizers have a template for chat and another for tools.
        own = tokenizer.chat_template
        named = own if isinstance(own, dict) else {"default": own}
        self.chat_template: str | None = named.get("default")
        self._tool_template: str | None = named.get("tool_use")
        if chat_template is not None:
            self.chat_template, self._tool_template = self._checked(chat_template), None

        self._harmony = None
        detected = chat_format == "auto" and model_type == "gpt_oss" and chat_template is None
        if (chat_format == "harmony" or detected) and has_harmony_tokens(vocabulary):
            self._harmony = HarmonyRenderer(self._encoder)
        elif chat_format == "harmony":
            raise InvalidRequestError(
                "chat_format='harmony' needs gpt-oss's tokenizer, and this model has another. "
                "To read Harmony output after your own template, use 'harmony-template'."
            )
        templated = formats.choose(chat_format, self.chat_template or "", vocabulary)
        self._format = formats.HARMONY if self._harmony else templated
        self.format_name = self._format.name
        self.end_token_ids = end_token_ids | self._ids_of(self._format.ends)
        self._compiler = Compiler(self._encoder, self.end_token_ids)
        self._rule_maker = RuleMaker(self._compiler)
        self._mask_writer = MaskWriter(self._compiler)
        self._declarations = Declarations()
        self._image_reader = None if sight is None else ImageReader(sight, fetch=fetch_images)
        self._why_no_images = why_no_images or "This model takes only text: it has no vision tower."

    def encode_chat(
        self, messages: Any, given: Mapping[str, Any], sampling: SamplingParams
    ) -> Prompt:
        """A conversation through the template. `given` holds the options that are set."""
        if _adds_special_tokens(given):
            raise InvalidRequestError(
                "add_special_tokens=True is for `generate`: in chat, the template writes them."
            )
        copied, parts = copy_messages(messages)
        marker = self._image_marker(parts)
        tools = read_tools(given, self._declarations)
        renderer = self._renderer(given.get("chat_template"), has_tools=bool(tools.shown))
        format_ = renderer.format
        request = read_request(
            *(copied, tools.shown, given, format_.thinking),
            has_efforts=renderer.has_efforts,
            image_marker=marker,
        )
        constraint = read_constraint(given)
        budget = given.get("max_thinking_tokens")
        if budget is not None:
            budget = checks.integer("max_thinking_tokens", budget)
        request = replace(request, kept_tokens=sampling.truncate_prompt_tokens)
        ids, kept, images = self._render(renderer, request, parts)

        if request.continues or request.open_reasoning is not None:
            start = Phase.ANSWER if request.continues else Phase.REASONING
        else:
            start = starting_phase(ids, format_, self._vocabulary)
        # Where the template has no switch, thinking is turned off by closing it at once.
        constraints = OutputConstraints(
            constraint, tools, 0 if request.thinking is False else budget
        )
        markers = format_.calls.markers if tools.callable else ()
        layout = self._layout(ids, format_, start, markers)
        layout = replace(layout, continues=request.open_reasoning is not None)
        continued = bool(given.get("continue_final_message"))
        conversation = functools.partial(
            with_reply,
            copied,
            continued=continued,
            markers=format_.thinking,
            images=parts,
            thumbnails=[image.picture.thumbnail for image in images],
        )
        prompt = self._prompt(layout, constraints, sampling, conversation)
        return replace(prompt, token_ids=kept, images=images) if parts else prompt

    def encode_finished(
        self, messages: Any, kept_tokens: int | None
    ) -> tuple[list[int], tuple[PlacedImage, ...]]:
        """A conversation that is only read, as a reward model was trained on it."""
        if not self.chat_template:
            raise InvalidRequestError(
                "This model has no chat template. Give text, or pass chat_template to LLM."
            )
        renderer = self._renderer_of(self.chat_template)
        copied, parts = copy_messages(messages)
        thinking, marker = renderer.format.thinking, self._image_marker(parts)
        request = read_request(copied, [], {}, thinking, has_efforts=False, image_marker=marker)
        request = replace(request, kept_tokens=kept_tokens, is_finished=True)
        _, kept, images = self._render(renderer, request, parts)
        return kept, images

    def encode_text(
        self, prompt: str | Sequence[int], given: Mapping[str, Any], sampling: SamplingParams
    ) -> Prompt:
        """Text or ids as they are. The output is text alone, with no reasoning or calls."""
        adds = _adds_special_tokens(given)
        if isinstance(prompt, str):
            text = limits.checked_text("prompt", prompt, limits.MAX_PROMPT_CHARACTERS)
            text = self._encoder.kept_part(text, sampling.truncate_prompt_tokens)
            if adds is None:
                prompt = self._encoder.encode_prompt(text)
            else:
                prompt = self._encoder.encode(text, add_special_tokens=adds)
        elif adds:
            raise InvalidRequestError("add_special_tokens=True needs text: ids run as they are.")
        layout = self._layout(self._checked_ids(prompt), _RAW_TEXT, Phase.ANSWER)
        return self._prompt(layout, OutputConstraints(read_constraint(given)), sampling)

    def encode_rendered(
        self,
        token_ids: Sequence[int],
        given: Mapping[str, Any],
        sampling: SamplingParams,
        *,
        structural_tag: str | None = None,
        reasoning_first: bool | None = None,
        separates_reasoning: bool = True,
    ) -> Prompt:
        """Ids that a router rendered. Constraints and stop strings leave the reasoning free.

        If the ids end inside or after a reasoning block, that decides. Otherwise `reasoning_first`
        does: True makes the output reasoning until it is closed, False binds it from the first
        token, and None lets the model choose. A Harmony model may always reason first.

        `separates_reasoning` is False if the router would take reasoning for the answer. A
        constraint then binds from the first token, wherever the ids end.
        """
        ids = self._checked_ids(token_ids)
        format_ = self._format
        if reasoning_first and format_.thinking is None:
            format_ = replace(format_, thinking=formats.THINK)
        start = starting_phase(ids, format_, self._vocabulary)
        if format_.channels and not self._ends_with(ids, formats.harmony.NEXT_MESSAGE):
            # No header comes next: this is a plain completion, or the middle of a message.
            format_ = _RAW_TEXT if start is Phase.OPENING else format_
        # The router gets ids, so nothing here validates the finished value.
        constraint = read_constraint(given)
        constraints = OutputConstraints(constraint and replace(constraint, parse=None))
        markers: list[str] = []
        if structural_tag is not None:
            if constraints.constraint is not None:
                raise InvalidRequestError(
                    f"Give one constraint at a time, not structural_tag and "
                    f"{constraints.constraint.option}."
                )
            tag = StructuralTag(structural_tag)
            constraints = OutputConstraints(whole=tag.writer(channels=format_.channels))
            markers = [text for text in self._vocabulary.added if text.strip() and text in tag.text]
        if constraints.bind and not separates_reasoning and not format_.channels:
            start = Phase.ANSWER
        elif start is Phase.OPENING and not format_.channels:
            if reasoning_first:
                start = Phase.REASONING
            elif reasoning_first is False and constraints.bind:
                start = Phase.ANSWER
        try:
            return self._prompt(self._layout(ids, format_, start, markers), constraints, sampling)
        except UnenforceableError as error:
            raise InvalidRequestError(f"structural_tag cannot be enforced: {error}") from None

    def reasoning_opened_by(self) -> Literal["model", "prompt"] | None:
        """Who begins the reasoning in a plain chat. None if nobody does, or Harmony's channels."""
        if self._format.channels or self._format.thinking is None or not self.chat_template:
            return None
        try:
            ids = self.encode_chat("Hi", {}, SamplingParams()).token_ids
        except InvalidRequestError:
            # The template needs variables, which a router's clients can send.
            return None
        start = starting_phase(ids, self._format, self._vocabulary)
        return "model" if start is Phase.OPENING else "prompt" if start is Phase.REASONING else None

    def encode_plain(self, text: str) -> list[int]:
        """Text that follows other text, so with no start token."""
        self._encoder.check_fits(limits.checked_text("text", text, limits.MAX_PROMPT_CHARACTERS))
        return self._encoder.encode(text)

    def _image_marker(self, parts: Sequence[ImagePart]) -> str | None:
        if not parts:
            return None
        if self._image_reader is None:
            raise InvalidRequestError(f"{parts[0].name} is an image. {self._why_no_images}")
        return self._image_reader.sight.marker

    def _render(
        self,
        renderer: HarmonyRenderer | TemplateRenderer,
        request: ChatRequest,
        parts: Sequence[ImagePart],
    ) -> Rendered:
        if not parts or self._image_reader is None:
            ids = renderer.render(request)
            return Rendered(ids, ids[-(request.kept_tokens or 0) :], ())
        if isinstance(renderer, HarmonyRenderer):
            raise InvalidRequestError("The Harmony format has no place for images.")
        return renderer.render_with_images(request, parts, self._image_reader)

    def _prompt(
        self,
        layout: OutputLayout,
        constraints: OutputConstraints,
        sampling: SamplingParams,
        conversation: Callable[[Message], list[Message]] | None = None,
    ) -> Prompt:
        constraint, tools = constraints.constraint, constraints.tools
        layout = replace(
            layout, tools=tools.callable, parallel=tools.parallel, bound=constraint is not None
        )
        if constraint is not None and layout.format.thinking is not None:
            # Newlines after the reasoning are part of the answer if it may start with one.
            answer = self._rule_maker.answer(constraint)
            layout = replace(layout, trims_answer=not answer.may_start(self._encoder.spell("\n")))
        rules = self._rule_maker.rules(layout, constraints, sampling.min_tokens)
        starts_text = conversation is not None and layout.start is Phase.OPENING
        reader = functools.partial(
            Reader,
            self._vocabulary,
            layout,
            sampling,
            drops_first_space=starts_text and self._vocabulary.pads_first_word and not layout.bound,
        )
        stops = StringMatcher(sampling.stop) if sampling.stop else None
        compiler, mask_writer = self._compiler, self._mask_writer
        bad_words = BadWords(sampling.bad_words, self._encoder) if sampling.bad_words else None

        def new_guide() -> SampleGuide:
            grammar = GrammarGuide(compiler, rules, layout, reader(None)) if rules else None
            return SampleGuide(mask_writer, grammar, bad_words)

        return Prompt(
            token_ids=list(layout.prompt[-(sampling.truncate_prompt_tokens or 0) :]),
            new_reader=lambda: reader(stops),
            new_guide=new_guide if rules or bad_words else None,
            new_stop_watcher=(lambda: reader(stops)) if stops else None,
            end_token_ids=self.end_token_ids | self._ids_of(layout.format.ends),
            parse=self._parse(constraint, sampling),
            conversation=conversation,
        )

    def _parse(
        self, constraint: Constraint | None, sampling: SamplingParams
    ) -> Callable[[str], Any] | None:
        parse = constraint.parse if constraint else None
        if parse is None or not sampling.include_stop:
            return parse
        # The end token may be in the text, but it is no part of the value.
        ends = "|".join(re.escape(self.token_text(token)) for token in self.end_token_ids)
        return lambda text: parse(re.sub(rf"(?:{ends})\Z", "", text))

    def _layout(
        self, ids: list[int], format_: ChatFormat, start: Phase, markers: Iterable[str] = ()
    ) -> OutputLayout:
        if format_.channels:
            markers = (*markers, *format_.calls.markers)
        elif format_.thinking is not None:
            markers = (*markers, format_.thinking.open, format_.thinking.close)
        return OutputLayout(format_, Markers(self._vocabulary, markers), start, ids)

    def _renderer(self, template: Any, *, has_tools: bool) -> HarmonyRenderer | TemplateRenderer:
        if template is not None:
            return self._renderer_of(self._checked(template))
        if self._harmony is not None:
            return self._harmony
        text = (has_tools and self._tool_template) or self.chat_template
        if not text:
            raise InvalidRequestError(
                "This model has no chat template, so it is probably a base model. "
                "Use `generate`, an instruct model, or pass chat_template."
            )
        return self._renderer_of(text)

    def _checked(self, template: Any) -> str:
        if self._chat_format == "harmony":
            raise InvalidRequestError(
                "chat_format='harmony' uses no chat_template: give one or the other."
            )
        text = template_text(template)
        Template(text, self._vocabulary.tokenizer).check()
        return text

    def _checked_ids(self, ids: Any) -> list[int]:
        width, most = self._vocabulary.logits_width, limits.MAX_PROMPT_CHARACTERS
        return checks.token_ids("prompt", ids, width, most)

    def _ids_of(self, markers: Iterable[str]) -> frozenset[int]:
        return frozenset(id_ for id_ in map(self._vocabulary.marker_id, markers) if id_ is not None)

    def _ends_with(self, ids: list[int], text: str) -> bool:
        return "".join(map(self.token_text, ids[-len(text) :])).endswith(text)


def _adds_special_tokens(given: Mapping[str, Any]) -> bool | None:
    value = given.get("add_special_tokens")
    return None if value is None else checks.flag("add_special_tokens", value)


def _new_renderer(encoder: Encoder, chat_format: str, text: str) -> TemplateRenderer:
    vocabulary = encoder.vocabulary
    template = Template(text, vocabulary.tokenizer)
    return TemplateRenderer(encoder, template, formats.choose(chat_format, text, vocabulary))
