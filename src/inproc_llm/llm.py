"""`LLM`, the public entry point, and its blocking twin. Both delegate to the `Runtime`."""

from __future__ import annotations

import asyncio
import functools
import os
import weakref
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Literal,
    NoReturn,
    ParamSpec,
    Self,
    TypeAlias,
    TypeVar,
    Unpack,
    cast,
)

from .frontend.blocking import CallingThread, run_blocking
from .frontend.startup import start
from .inputs import Request, Rows, captures_arguments
from .notebook import html
from .notebook.interrupts import Heartbeat
from .options import ChatOptions, GenerateOptions, given_options
from .results import Reply, Score, Stats
from .settings import LLMSettings, Settings, parse_settings
from .streams import Stream, SyncStream
from .utils.signatures import lists_keywords

if TYPE_CHECKING:
    from concurrent.futures import Future

    from openai import AsyncOpenAI, OpenAI
    from torch import Tensor
    from torch.nn import Module

    from .rpc import GrpcServer

Messages: TypeAlias = str | Sequence[Any]
P = ParamSpec("P")
T = TypeVar("T")


class LLM:
    """A model and its engine, in this process. Calls from any thread or event loop share a batch.

    `close()`, leaving `with` or `async with`, or dropping the last reference frees it.
    """

    @lists_keywords(LLMSettings, defaults=Settings)
    def __init__(
        self, model: str | os.PathLike[str] | Module, **settings: Unpack[LLMSettings]
    ) -> None:
        """Load `model` (a hub id, a folder, a GGUF file or a live model) until it can answer."""
        self._runtime = start(model, parse_settings(settings))
        self._finalizer = weakref.finalize(self, self._runtime.close)
        self._heartbeat = Heartbeat()
        # Importing torch leaves this frame in a reference cycle, which would keep these alive.
        del self, model

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer."""
        return self._runtime.tokenizer

    @property
    def loras(self) -> list[str]:
        """The names of the loaded adapters."""
        return self._runtime.engine.loras.names

    @property
    def sync(self) -> Sync:
        """The blocking twin of each call. It works inside a running event loop too."""

        return Sync(self)

    @captures_arguments
    @lists_keywords(GenerateOptions, ChatOptions)
    async def chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> Reply:
        """Answer a string, or a list of OpenAI-style messages.

        A message's content may hold images, as parts: `{"type": "image", "image": x}`, where `x`
        is a PIL image, a file's bytes, a `Path` or a data URL.
        """
        return await self._heartbeat.during(self._answer(messages, options, chat=True))

    @captures_arguments
    @lists_keywords(GenerateOptions)
    async def generate(
        self, prompt: str | Sequence[int], **options: Unpack[GenerateOptions]
    ) -> Reply:
        """Continue text or token ids, with no chat template."""
        return await self._heartbeat.during(self._answer(prompt, options, chat=False))

    @captures_arguments
    @lists_keywords(GenerateOptions, ChatOptions)
    def chat_stream(self, messages: Messages, **options: Unpack[ChatOptions]) -> Stream:
        """As `chat`, as an async iterator of `Delta`. Afterwards `.reply` is the `Reply`."""
        parsed = self._runtime.parse_request(messages, options, chat=True)
        return Stream(self._runtime, parsed, self, self._heartbeat)

    @captures_arguments
    @lists_keywords(GenerateOptions)
    def generate_stream(
        self, prompt: str | Sequence[int], **options: Unpack[GenerateOptions]
    ) -> Stream:
        """As `generate`, as an async iterator of `Delta`. Afterwards `.reply` is the `Reply`."""
        parsed = self._runtime.parse_request(prompt, options, chat=False)
        return Stream(self._runtime, parsed, self, self._heartbeat)

    @captures_arguments
    @lists_keywords(GenerateOptions, ChatOptions)
    async def chat_batch(
        self,
        inputs: Iterable[Messages | Request],
        *,
        progress: bool | None = None,
        return_exceptions: bool = False,
        checkpoint: str | os.PathLike[str] | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[Reply]:
        """`chat` for each of `inputs`, in their order. A `Request` carries its own options.

        progress: Show a progress bar. Default: in a notebook or a terminal.
        return_exceptions: A row that fails holds its error, and the others go on. Otherwise the
            error is raised, with what had finished in its `.replies`, as an interrupt is.
        checkpoint: A file that keeps each finished row. Run again, and those rows are skipped.
        """
        from .batch.run import run_batch

        batch = run_batch(
            self._runtime, inputs, options, True, progress, return_exceptions, checkpoint
        )
        return await self._heartbeat.during(batch)

    @captures_arguments
    @lists_keywords(GenerateOptions)
    async def generate_batch(
        self,
        inputs: Iterable[str | Sequence[int] | Request],
        *,
        progress: bool | None = None,
        return_exceptions: bool = False,
        checkpoint: str | os.PathLike[str] | None = None,
        **options: Unpack[GenerateOptions],
    ) -> list[Reply]:
        """`generate` for each of `inputs`, in their order. The rest is as in `chat_batch`."""
        from .batch.run import run_batch

        batch = run_batch(
            self._runtime, inputs, options, False, progress, return_exceptions, checkpoint
        )
        return await self._heartbeat.during(batch)

    @captures_arguments
    @lists_keywords(GenerateOptions, ChatOptions)
    async def run_tools(
        self,
        /,
        messages: Messages,
        tools: Sequence[Callable[..., Any]],
        max_rounds: int = 8,
        calls_per_second: float | None = None,
        **options: Any,
    ) -> Reply:
        """Chat, run the Python functions that the model calls, and go on until it answers.

        Past `max_rounds` it raises `ToolLoopError`. `calls_per_second` paces the functions.
        """
        from .frontend.tool_loop import run_tools

        rounds = run_tools(
            self.chat,
            messages,
            tools,
            max_rounds=max_rounds,
            calls_per_second=calls_per_second,
            sees_images=self._runtime.vision is not None,
            **given_options(options, chat=True),
        )
        return await self._heartbeat.during(rounds)

    @captures_arguments
    async def score(
        self,
        prompt: str | Sequence[int],
        continuations: Iterable[str | Sequence[int]],
        *,
        lora: str | Literal[False] | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[Score]:
        """How likely each continuation is after `prompt`, which is computed once. Text or ids.

        A continuation is tokenised apart from the prompt, so start it with its space: " Paris".
        `lora` and `truncate_prompt_tokens` are as in `generate`.
        """
        from .batch.scoring import PromptReader, score

        reader = PromptReader(self._runtime, lora, truncate_prompt_tokens)
        return await self._heartbeat.during(score(reader, prompt, continuations))

    @captures_arguments
    async def score_batch(
        self,
        pairs: Iterable[tuple[str | Sequence[int], str | Sequence[int]]],
        *,
        progress: bool | None = None,
        return_exceptions: bool = False,
        lora: str | Literal[False] | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[Score]:
        """`score` for each `(prompt, continuation)`, in their order. They share their prefixes.

        `progress` and `return_exceptions` are as in `chat_batch`.
        """
        from .batch.scoring import PromptReader, score_batch

        reader = PromptReader(self._runtime, lora, truncate_prompt_tokens)
        return await self._heartbeat.during(score_batch(reader, pairs, progress, return_exceptions))

    @captures_arguments
    async def embed(
        self,
        texts: str | Iterable[str | Sequence[int]],
        pooling: Literal["last", "mean"] = "last",
        normalize: bool = True,
        *,
        lora: str | Literal[False] | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> Tensor:
        """The final hidden states of each text, pooled: a float32 row each, on the CPU."""
        from .batch.scoring import PromptReader, embed

        reader = PromptReader(self._runtime, lora, truncate_prompt_tokens)
        return await self._heartbeat.during(embed(reader, texts, pooling, normalize))

    @captures_arguments
    async def classify(
        self,
        inputs: str | Iterable[Messages],
        *,
        lora: str | Literal[False] | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> Tensor:
        """The logits of a reward model, a reranker or a classifier: a float32 row each, on the CPU.

        An input is text, token ids, or messages, which go through the chat template.
        """
        from .batch.classification import classify
        from .batch.scoring import PromptReader

        reader = PromptReader(self._runtime, lora, truncate_prompt_tokens)
        return await self._heartbeat.during(classify(reader, inputs))

    @lists_keywords(GenerateOptions, ChatOptions)
    def tokenize_chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> list[int]:
        """Exactly the ids that `chat` would run."""
        return self._runtime.encode(
            self._runtime.parse_request(messages, options, chat=True, will_run=False)
        ).token_ids

    async def update_weights(
        self, state_dict: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
    ) -> None:
        """Replace some or all weights, from a `state_dict()` or from `named_parameters()`.

        Running requests finish on the old weights, and the others wait for the new ones. If a
        name or a shape is wrong, nothing changes.
        """
        await self._wait_for(self._runtime.engine.update_weights(state_dict))

    async def load_lora(self, name: str, source: str | os.PathLike[str] | Module) -> None:
        """Load an adapter for the option `lora`: a PEFT folder, a hub id or a live PEFT model.

        The weights are copied. The same name again replaces them: requests that have started keep
        the old ones, and nobody waits.
        """
        self._runtime.engine.check_open()
        await self._heartbeat.during(self._runtime.engine.loras.load_off_loop(name, source))

    async def unload_lora(self, name: str) -> None:
        """Forget an adapter. Requests that have started with it finish."""
        self._runtime.engine.check_open()
        self._runtime.engine.loras.unload(name)

    async def sleep(self) -> None:
        """Finish the accepted requests, then free the KV cache and move the weights off the GPU.

        Until `wake()`, calls raise `EngineAsleepError`. `update_weights` still works.
        """
        await self._wait_for(self._runtime.engine.sleep())

    async def wake(self) -> None:
        """Take back the memory that `sleep` gave up, and answer again."""
        await self._wait_for(self._runtime.engine.wake())

    def serve_grpc(
        self,
        port: int,
        host: str = "127.0.0.1",
        protocol: str = "sglang",
        role: str | None = None,
        served_name: str | None = None,
        requests_per_second: float | None = None,
        credentials: Any = None,
        prefill_hosts: Sequence[str] | None = None,
        reasoning_parser: bool | None = None,
        lora: str | Literal[False] | None = None,
        lora_folders: Sequence[str | os.PathLike[str]] | None = None,
        encode_hosts: Sequence[str] | None = None,
    ) -> GrpcServer:
        """Serve this model as a gRPC worker of an SMG router, beside its other callers.

        port: 0 picks a free one.
        protocol: The scheduler service to speak: "sglang" or "tokenspeed".
        role: "prefill" or "decode" for one half of a disaggregated pair, or "encode" for images.
        served_name: The model's name for the router's clients. Default: the one it was loaded by.
        requests_per_second: Paces the admission of requests.
        credentials: gRPC server credentials, for TLS.
        prefill_hosts: The hosts that a decode worker may fetch a KV cache from.
        reasoning_parser: Whether the router has one. If so, a constrained reply may reason first.
        lora: The adapter for the requests that name none, as the option `lora`.
        lora_folders: The folders from which a remote caller may load adapters. Default: none.
        encode_hosts: The hosts that a prefill worker may fetch images' vectors from.
        """
        from .rpc import serve

        return serve(
            self._runtime,
            self,
            port,
            host=host,
            protocol=protocol,
            role=role,
            served_name=served_name,
            requests_per_second=requests_per_second,
            credentials=credentials,
            prefill_hosts=prefill_hosts,
            reasoning_parser=reasoning_parser,
            lora=lora,
            lora_folders=lora_folders,
            encode_hosts=encode_hosts,
        )

    def openai_client(self) -> AsyncOpenAI:
        """An `openai.AsyncOpenAI` that this model answers, in memory. It needs the `openai` extra.

        Our own options go in `extra_body`. The client keeps this `LLM` alive until it is closed.
        """
        from .openai_api import async_client

        return async_client(self, self._runtime)

    def stats(self) -> Stats:
        """The engine's state now, and its totals."""
        return self._runtime.engine.stats()

    def close(self) -> None:
        """Fail open requests, and free the thread and the memory. Harmless twice."""
        self._finalizer()

    def __repr__(self) -> str:
        if not hasattr(self, "_runtime"):  # Debuggers show it while it loads.
            return "<LLM, not loaded>"
        return f"<LLM {self._runtime.info.name!r} on {self._runtime.device}, {self._runtime.state}>"

    def _repr_html_(self) -> str:
        return html.panel(self._runtime.info.name, self._runtime.describe())

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "An LLM cannot be pickled or copied. Share it between threads, or load one in each "
            "process. Its replies can be pickled."
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    async def _wait_for(self, future: Future[None]) -> None:
        await self._heartbeat.during(asyncio.wrap_future(future))

    async def _answer(self, content: Any, options: Mapping[str, Any], *, chat: bool) -> Reply:
        parsed = self._runtime.parse_request(content, options, chat=chat)
        prompt = await self._runtime.encode_off_loop(parsed)
        reply = await self._runtime.submit(prompt, parsed, stream=False).result()
        self._runtime.advice.check_reply(reply)
        return reply


def _blocking(
    method: Callable[Concatenate[LLM, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Sync, P], T]:
    @functools.wraps(method)
    def twin(self: Sync, /, *args: P.args, **kwargs: P.kwargs) -> T:
        self._llm._runtime.engine.check_may_wait()
        return run_blocking(method(self._llm, *args, **kwargs))

    return twin


def _blocking_batch(
    method: Callable[Concatenate[LLM, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Sync, P], T]:
    run: Callable[..., Coroutine[Any, Any, T]] = method

    @functools.wraps(method)
    def twin(self: Sync, /, inputs: Any, *args: Any, **options: Any) -> T:
        self._llm._runtime.engine.check_may_wait()
        rows, caller = Rows.of(inputs), CallingThread()
        if not isinstance(inputs, list | tuple):
            # A generator may use what belongs to this thread, such as a sqlite3 cursor.
            rows = Rows(caller.relay(rows.items), rows.total)
        return run_blocking(run(self._llm, rows, *args, **options), caller)

    return cast("Callable[Concatenate[Sync, P], T]", twin)


class Sync:
    """`llm.sync`: every call of `llm`, blocking."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm

    chat = _blocking(LLM.chat)
    generate = _blocking(LLM.generate)
    chat_batch = _blocking_batch(LLM.chat_batch)
    generate_batch = _blocking_batch(LLM.generate_batch)
    run_tools = _blocking(LLM.run_tools)
    score = _blocking(LLM.score)
    score_batch = _blocking(LLM.score_batch)
    embed = _blocking(LLM.embed)
    classify = _blocking(LLM.classify)
    unload_lora = _blocking(LLM.unload_lora)
    sleep = _blocking(LLM.sleep)
    wake = _blocking(LLM.wake)

    def update_weights(
        self, state_dict: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
    ) -> None:
        engine = self._llm._runtime.engine
        engine.check_may_wait()
        # The engine must wait for this thread's CUDA stream, which no other thread can see.
        run_blocking(self._llm._wait_for(engine.update_weights(state_dict)))

    def load_lora(self, name: str, source: str | os.PathLike[str] | Module) -> None:
        engine = self._llm._runtime.engine
        engine.check_open()
        engine.check_may_wait()
        # On this thread, a live model is read behind its optimiser's step on the same CUDA stream.
        engine.loras.load(name, source)

    update_weights.__doc__ = LLM.update_weights.__doc__
    load_lora.__doc__ = LLM.load_lora.__doc__

    @captures_arguments
    @lists_keywords(GenerateOptions, ChatOptions)
    def chat_stream(self, messages: Messages, **options: Unpack[ChatOptions]) -> SyncStream:
        """As `chat`, as an iterator of `Delta`."""
        runtime = self._llm._runtime
        return SyncStream(runtime, runtime.parse_request(messages, options, chat=True), self._llm)

    @captures_arguments
    @lists_keywords(GenerateOptions)
    def generate_stream(
        self, prompt: str | Sequence[int], **options: Unpack[GenerateOptions]
    ) -> SyncStream:
        """As `generate`, as an iterator of `Delta`."""
        runtime = self._llm._runtime
        return SyncStream(runtime, runtime.parse_request(prompt, options, chat=False), self._llm)

    def openai_client(self) -> OpenAI:
        """As `LLM.openai_client`, but an `openai.OpenAI`."""
        from .openai_api import sync_client

        return sync_client(self._llm, self._llm._runtime)
