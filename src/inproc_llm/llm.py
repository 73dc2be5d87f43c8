"""The public object: a thin front for the runtime."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias, Unpack

from .options import ChatOptions, GenerateOptions
from .results import Reply, Stats
from .settings import LLMSettings, Settings, parse_settings
from .signatures import lists_keywords
from .streams import Stream

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from .runtime import Ask
    from .sync import Sync

Messages: TypeAlias = str | Sequence[Any]


class LLM:
    """A model and its engine, in this process. Calls from any thread or event loop share a batch.

    `close()`, leaving `with` or `async with`, or dropping the last reference frees it.
    """

    @lists_keywords(LLMSettings, defaults=Settings)
    def __init__(
        self, model: str | os.PathLike[str] | PreTrainedModel, **settings: Unpack[LLMSettings]
    ) -> None:
        """Load `model`, a hub id or a folder, and return once it can answer."""
        checked = parse_settings(settings)
        from .runtime import Runtime  # Imports torch, which takes seconds.

        self._runtime = Runtime(model, checked)
        self._finalizer = weakref.finalize(self, self._runtime.close)

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer."""
        return self._runtime.tokenizer

    @property
    def sync(self) -> Sync:
        """The blocking twin of each call. It works inside a running event loop too."""
        from .sync import Sync

        return Sync(self)

    @lists_keywords(GenerateOptions, ChatOptions)
    async def chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> Reply:
        """Answer a string, or a list of OpenAI-style messages."""
        return await self._answer(self._runtime.ask(messages, options, chat=True))

    @lists_keywords(GenerateOptions)
    async def generate(
        self, prompt: str | Sequence[int], **options: Unpack[GenerateOptions]
    ) -> Reply:
        """Continue text or token ids, with no chat template."""
        return await self._answer(self._runtime.ask(prompt, options, chat=False))

    @lists_keywords(GenerateOptions, ChatOptions)
    def chat_stream(self, messages: Messages, **options: Unpack[ChatOptions]) -> Stream:
        """As `chat`, as an async iterator of `Delta`. Afterwards `.reply` is the `Reply`."""
        return Stream(self._runtime, self._runtime.ask(messages, options, chat=True), self)

    @lists_keywords(GenerateOptions)
    def generate_stream(
        self, prompt: str | Sequence[int], **options: Unpack[GenerateOptions]
    ) -> Stream:
        """As `generate`, as an async iterator of `Delta`. Afterwards `.reply` is the `Reply`."""
        return Stream(self._runtime, self._runtime.ask(prompt, options, chat=False), self)

    @lists_keywords(GenerateOptions, ChatOptions)
    async def run_tools(
        self,
        messages: Messages,
        tools: Sequence[Mapping[str, Any] | Callable[..., Any]],
        max_rounds: int = 8,
        calls_per_second: float | None = None,
        **options: Any,
    ) -> Reply:
        """Chat, run the Python functions that the model calls, and go on until it answers.

        Past `max_rounds` it raises `ToolLoopError`. `calls_per_second` paces the functions.
        """
        from .chat.tool_loop import run_tools

        return await run_tools(
            self.chat,
            messages,
            tools,
            max_rounds=max_rounds,
            calls_per_second=calls_per_second,
            **options,
        )

    @lists_keywords(GenerateOptions, ChatOptions)
    def tokenize_chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> list[int]:
        """Exactly the ids that `chat` would run."""
        return self._runtime.encode(self._runtime.ask(messages, options, chat=True)).token_ids

    def stats(self) -> Stats:
        """The engine's state now, and its totals."""
        return self._runtime.engine.stats()

    def close(self) -> None:
        """Fail open requests, and free the thread and the memory. Harmless twice."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    async def _answer(self, ask: Ask) -> Reply:
        prompt = await self._runtime.encode_off_loop(ask)
        return await self._runtime.submit(prompt, ask.sampling, stream=False).result()
