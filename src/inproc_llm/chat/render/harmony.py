"""A chat request to ids, through openai-harmony."""

from __future__ import annotations

import base64
import datetime
import hashlib
import json
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...errors import ContextLengthError, InvalidRequestError, unknown_name
from ...results import Message
from ...utils import checks
from ...utils.once import Once
from .. import limits
from ..formats import HARMONY, harmony
from ..messages import ROLES
from ..tokenizer.encoder import Encoder
from ..tokenizer.vocabulary import Vocabulary
from .declarations import for_harmony
from .history import result_text
from .request import LEAST_EFFORTS, ChatRequest, documents_text, with_option

_ORDINARY_TOKENS = 199_998
_VOCABULARY_SHA256 = "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d"
_FOLDER_VARIABLE = "TIKTOKEN_ENCODINGS_BASE"
# The environment is shared by the whole process, so this lock is global.
_ENVIRONMENT_LOCK = threading.Lock()
_EFFORTS = ("low", "medium", "high")
_VARIABLES = ("reasoning_effort", "model_identity", "current_date")
_LONG_RUN = re.compile(
    "|".join(f"(?<!{run}){run}{{{limits.MAX_HARMONY_RUN + 1}}}" for run in (r"[^\W\d_]", r"[\W_]"))
)


def has_harmony_tokens(vocabulary: Vocabulary) -> bool:
    """Whether the tokenizer numbers Harmony's markers as the library does."""
    return [vocabulary.marker_id(marker) for marker in harmony.MARKERS] == [
        *(200_006, 200_005, 200_003, 200_008, 200_007, 200_012, 200_002)
    ]


class HarmonyRenderer:
    """Renders chat requests with the openai-harmony library.

    The library keeps control-token text in a message as text, so nothing is escaped.
    """

    format = HARMONY
    has_efforts = True

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._encoding = Once(lambda: _load_encoding(encoder.vocabulary))

    def render(self, request: ChatRequest) -> list[int]:
        import openai_harmony as library

        request = self._kept_part(request)
        self._check_size(request)
        messages = request.messages
        channel, begun = harmony.ANALYSIS, request.open_reasoning
        if request.continues:
            *messages, last = messages
            channel, begun = harmony.FINAL, last["content"]
            if last["role"] != "assistant":
                raise InvalidRequestError("Harmony can continue only an assistant's message.")
            messages.append({**last, "content": "", "unfinished": True})
        leading = next(
            (n for n, m in enumerate(messages) if m["role"] not in ("system", "developer")),
            len(messages),
        )
        instructions = [message["content"] for message in messages[:leading]]
        if request.documents:
            instructions.append(documents_text(request.documents))
        conversation = [
            _system(request),
            *_developer(instructions, request.tools),
            *_turns(messages[leading:]),
        ]
        encoding = self._encoding()
        try:
            ids: list[int] = encoding.render_conversation_for_completion(
                library.Conversation.from_messages(conversation),
                library.Role.ASSISTANT,
                library.RenderConversationConfig(auto_drop_analysis=False),
            )
        except (library.HarmonyError, ValueError) as error:
            raise InvalidRequestError(f"Harmony cannot render this request: {error}") from error
        if begun is not None:
            ids += encoding.encode(channel, allowed_special="all")
            ids += encoding.encode(begun, disallowed_special=())
        return ids

    def _kept_part(self, request: ChatRequest) -> ChatRequest:
        """The request without the text that truncation would remove from a huge conversation.

        Every message stays, since it may decide how later ones are rendered.
        """
        if request.kept_tokens is None:
            return request
        text = "".join(message["content"] for message in request.messages)
        cut = len(text) - len(self._encoder.kept_part(text, request.kept_tokens))
        messages = []
        for message in request.messages:
            messages.append({**message, "content": message["content"][cut:]})
            cut = max(cut - len(message["content"]), 0)
        return replace(request, messages=messages)

    def _check_size(self, request: ChatRequest) -> None:
        """Refuse text that would be slow to tokenize.

        The library holds the GIL for a time that is quadratic in the longest run of letters, or of
        spaces and symbols.
        """
        # Old reasoning is removed, so it takes no room.
        shown = [{**message, "reasoning_content": ""} for message in request.messages]
        try:
            self._encoder.check_fits("\n".join(_strings([shown, request.documents])))
        except ContextLengthError as error:
            if request.kept_tokens is None:
                raise
            raise ContextLengthError(
                f"{error} With Harmony, truncate_prompt_tokens lifts this limit only for the "
                "messages' text, and not for documents or the arguments of calls."
            ) from None
        if any(map(_LONG_RUN.search, _strings(list(vars(request).values())))):
            raise InvalidRequestError(
                f"Harmony's limit is {limits.MAX_HARMONY_RUN:,} letters, or spaces and symbols, in "
                "a row. Break up the text, or load the model with chat_format='template'."
            )


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _strings(member)


def _system(request: ChatRequest) -> Any:
    from openai_harmony import Message, ReasoningEffort, Role, SystemContent

    variables = request.variables
    for name, value in variables.items():
        if name not in _VARIABLES:
            raise unknown_name("Harmony setting in chat_template_kwargs", name, _VARIABLES)
        if not isinstance(value, str):
            raise checks.invalid(f"chat_template_kwargs[{name!r}]", "a string", value)
    if (effort := request.reasoning_effort) is not None:
        effort = "low" if effort in LEAST_EFFORTS else effort
        variables = with_option(variables, "reasoning_effort", effort, "reasoning_effort")
    effort = variables.get("reasoning_effort", "medium")
    if effort not in _EFFORTS:
        raise unknown_name("reasoning_effort", effort, _EFFORTS)
    content = SystemContent.new().with_reasoning_effort(ReasoningEffort(effort.capitalize()))
    today = datetime.date.today().isoformat()
    content = content.with_conversation_start_date(variables.get("current_date", today))
    if "model_identity" in variables:
        content = content.with_model_identity(variables["model_identity"])
    return Message.from_role_and_content(Role.SYSTEM, content)


def _developer(instructions: list[str], tools: list[dict[str, Any]]) -> Iterator[Any]:
    from openai_harmony import DeveloperContent, Message, Role, ToolDescription

    content = DeveloperContent.new()
    if any(instructions):
        content = content.with_instructions("\n\n".join(instructions))
    described = []
    for function in (tool["function"] for tool in tools):
        parameters = {"type": "object", **for_harmony(function["parameters"], template=False)}
        shown = None if parameters.get("properties") == {} else parameters
        described.append(ToolDescription.new(function["name"], function["description"], shown))
    if described:
        content = content.with_function_tools(described)
    if described or any(instructions):
        yield Message.from_role_and_content(Role.DEVELOPER, content)


def _turns(messages: list[Message]) -> Iterator[Any]:
    from openai_harmony import Author, Role
    from openai_harmony import Message as Turn

    # Reasoning stays only while the answer that it leads to is still to come.
    answers = [
        place
        for place, message in enumerate(messages)
        if message["role"] == "assistant" and not message.keys() & {"tool_calls", "unfinished"}
    ]
    names: dict[str, str] = {}
    for place, message in enumerate(messages):
        role, content = message["role"], message["content"]
        if role == "assistant":
            keeps_reasoning = not answers or place > answers[-1]
            yield from _assistant(message, keeps_reasoning=keeps_reasoning)
            names |= {c["id"]: c["function"]["name"] for c in message.get("tool_calls", ())}
        elif role == "tool":
            name = names.get(message.get("tool_call_id", ""), message.get("name"))
            if name is None:
                # Its call was trimmed away, and Harmony's results are known by their function.
                yield Turn.from_role_and_content(Role.USER, result_text(content))
                continue
            result = Turn.from_author_and_content(
                Author.new(Role.TOOL, f"functions.{name}"), content
            )
            yield result.with_channel("commentary").with_recipient("assistant")
        elif role == "user":
            name = str(message["name"]) if "name" in message else None
            yield Turn.from_author_and_content(Author(role=Role.USER, name=name), content)
        elif role in ("system", "developer"):
            yield from _developer([content], [])
        else:
            raise unknown_name("role", role, ROLES)


def _assistant(message: Message, *, keeps_reasoning: bool) -> Iterator[Any]:
    from openai_harmony import Message as Turn
    from openai_harmony import Role

    def said(channel: str, text: str) -> Any:
        return Turn.from_role_and_content(Role.ASSISTANT, text).with_channel(channel)

    if keeps_reasoning and message.get("reasoning_content"):
        yield said("analysis", message["reasoning_content"])
    if not message.keys() & {"tool_calls", "unfinished"}:
        yield said("final", message["content"])
    elif message["content"]:
        yield said("commentary", message["content"])
    for function in (call["function"] for call in message.get("tool_calls", ())):
        call = said("commentary", json.dumps(function["arguments"], ensure_ascii=False))
        call = call.with_recipient(f"functions.{function['name']}")
        yield call.with_content_type(f"{harmony.CONSTRAIN}json")


def _load_encoding(vocabulary: Vocabulary) -> Any:
    """The library downloads its vocabulary unless it finds the file, so we write the file."""
    from openai_harmony import HarmonyEncodingName, load_harmony_encoding

    lines = b"".join(
        b"%b %d\n" % (base64.b64encode(vocabulary.token_bytes(id_)), id_)
        for id_ in range(_ORDINARY_TOKENS)
    )
    if hashlib.sha256(lines).hexdigest() != _VOCABULARY_SHA256:
        raise InvalidRequestError(
            "This model's vocabulary is not the one that Harmony renders with. "
            "Load it with chat_format='template' to use its own chat template."
        )
    with tempfile.TemporaryDirectory() as folder, _ENVIRONMENT_LOCK:
        Path(folder, "o200k_base.tiktoken").write_bytes(lines)
        before = os.environ.get(_FOLDER_VARIABLE)
        os.environ[_FOLDER_VARIABLE] = folder
        try:
            return load_harmony_encoding(HarmonyEncodingName.HARMONY_GPT_OSS)
        finally:
            if before is None:
                del os.environ[_FOLDER_VARIABLE]
            else:
                os.environ[_FOLDER_VARIABLE] = before
