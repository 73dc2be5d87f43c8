"""Chat, run the functions that the model calls, and chat again."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import logging
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..chat import limits
from ..chat.functions import Function
from ..chat.tools import later_choice
from ..errors import InvalidRequestError, ToolLoopError
from ..results import Message, Reply, ToolCall
from ..utils import checks
from ..utils.throttle import Throttle
from .tool_content import encodable, to_content

logger = logging.getLogger(__name__)

# These options apply to the conversation as it was given, and would be wrong in later rounds.
_FIRST_ROUND_ONLY = ("tool_choice", "continue_final_message")
_MOST_THREADS = 64


async def run_tools(
    chat: Callable[..., Awaitable[Reply]],
    messages: Any,
    tools: Sequence[Callable[..., Any]],
    *,
    max_rounds: int = 8,
    calls_per_second: float | None = None,
    sees_images: bool = False,
    **options: Any,
) -> Reply:
    """Chat until a reply has no tool calls, and return it. A reply's calls run concurrently."""
    max_rounds = checks.integer("max_rounds", max_rounds, 1)
    throttle = None if calls_per_second is None else Throttle(calls_per_second, "calls_per_second")
    if options.get("n") not in (None, 1):
        raise InvalidRequestError("run_tools follows one conversation, so n must be 1.")
    tools = checks.items("tools", tools, limits.MAX_TOOLS)
    for tool in tools:
        if not callable(tool):
            raise checks.invalid("Each tool of run_tools", "a Python function to run", tool)
    functions = {function.name: function for function in map(Function, tools)}

    reply = await chat(messages, tools=tools, **options)
    allowed = later_choice(options.get("tool_choice"))
    options = {name: value for name, value in options.items() if name not in _FIRST_ROUND_ONLY}
    options |= {"tool_choice": allowed} if allowed else {}
    for _ in range(max_rounds):
        if not reply.tool_calls:
            break
        results = await _Round(functions, throttle, sees_images).run(reply.tool_calls)
        reply = await chat([*(reply.messages or ()), *results], tools=tools, **options)
    if reply.tool_calls:
        names = ", ".join(call.name for call in reply.tool_calls)
        raise ToolLoopError(
            f"The model still calls tools ({names}) after max_rounds={max_rounds}. Raise "
            "max_rounds, or see this error's .messages for the conversation so far.",
            reply.messages or (),
        )
    return reply


class _ExitError(Exception):
    """Carries a tool's exit to the caller's task. From any other, it would stop the event loop."""


class _Round:
    """Runs one reply's calls."""

    def __init__(
        self, functions: dict[str, Function], throttle: Throttle | None, sees_images: bool
    ) -> None:
        self._functions = functions
        self._throttle = throttle
        self._sees_images = sees_images
        # The event loop's default executor encodes prompts, and slow tools must not hold that up.
        self._threads = ThreadPoolExecutor(_MOST_THREADS, "inproc-llm-tool")

    async def run(self, calls: Sequence[ToolCall]) -> list[Message]:
        tasks = [asyncio.create_task(self._result(call)) for call in calls]
        try:
            return await asyncio.gather(*tasks)
        except _ExitError as carried:
            raise carried.args[0] from None
        finally:
            for task in tasks:
                task.cancel()
            self._threads.shutdown(wait=False, cancel_futures=True)

    async def _result(self, call: ToolCall) -> Message:
        try:
            content = await self._content(call)
        except (SystemExit, KeyboardInterrupt) as error:
            raise _ExitError(error) from None
        except Exception as error:
            logger.info("The tool %s failed.", call.name, exc_info=True)
            content = f"Error: {type(error).__name__}: {error}"
        content = encodable(content) if isinstance(content, str) else content
        return {"role": "tool", "tool_call_id": call.id, "content": content}

    async def _content(self, call: ToolCall) -> str | list[Any]:
        if call.name not in self._functions:
            offered = ", ".join(self._functions)
            return f"Error: there is no function {call.name!r}. Choose from: {offered}."
        try:
            bound = self._functions[call.name].bind(call.arguments)
        except ValueError as error:
            return f"Error: invalid arguments for {call.name}. {error}"
        if self._throttle is not None:
            await self._throttle.wait()
        result = bound() if inspect.iscoroutinefunction(bound) else await self._in_thread(bound)
        if inspect.isawaitable(result):
            result = await result
        return to_content(result, sees_images=self._sees_images)

    async def _in_thread(self, function: Callable[[], Any]) -> Any:
        context = contextvars.copy_context()

        def run() -> Any:
            try:
                return context.run(function)
            except StopIteration as error:
                # A future cannot carry this one, and would never finish.
                raise RuntimeError("the function raised StopIteration") from error

        return await asyncio.wrap_future(self._threads.submit(run))
