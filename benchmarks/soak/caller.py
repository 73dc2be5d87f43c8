"""Makes a `Call` in each way that there is, and returns all that a solo run must repeat."""

from __future__ import annotations

import asyncio
import uuid
from typing import Any

from inproc_llm import LLM, LLMError, Reply

from .calls import Call


class RemoteError(LLMError):
    """A gRPC status other than a deadline's."""


def _essence(reply: Reply) -> Any:
    choices = [
        (
            *(choice.token_ids, choice.text, choice.finish_reason, choice.parsed, choice.logprobs),
            {layer: rows.tolist() for layer, rows in (choice.hidden_states or {}).items()},
        )
        for choice in reply.choices
    ]
    return choices, reply.prompt_logprobs


class Caller:
    def __init__(self, llm: LLM, grpc: bool) -> None:
        self.llm = llm
        self._channel: Any = None
        if grpc:
            from grpc import insecure_channel

            address = f"127.0.0.1:{llm.serve_grpc(0).port}"
            self._channel = insecure_channel(address, [("grpc.enable_http_proxy", 0)])

    def close(self) -> None:
        self.llm.close()
        if self._channel is not None:
            self._channel.close()

    async def make(self, call: Call) -> Any:
        return await getattr(self, call.way)(call.prompt, **call.options)

    async def generate(self, prompt: list[int], **options: Any) -> Any:
        return _essence(await self.llm.generate(prompt, **options))

    async def chat(self, prompt: str, **options: Any) -> Any:
        return _essence(await self.llm.chat(prompt, **options))

    async def blocking(self, prompt: list[int], **options: Any) -> Any:
        return _essence(await asyncio.to_thread(self.llm.sync.generate, prompt, **options))

    async def stream(self, prompt: list[int], **options: Any) -> Any:
        stream = self.llm.generate_stream(prompt, **options)
        deltas = [delta async for delta in stream]
        for index, choice in enumerate(stream.reply.choices):
            assert "".join(delta.text for delta in deltas if delta.index == index) == choice.text
        return _essence(stream.reply)

    async def left_stream(self, prompt: list[int], **options: Any) -> None:
        async for _ in self.llm.generate_stream(prompt, **options):
            break

    async def score(self, prompt: list[int]) -> Any:
        return await self.llm.score(prompt, [prompt[:3], prompt[-20:]])

    async def embed(self, prompt: list[int]) -> Any:
        return (await self.llm.embed([prompt, prompt[:5]])).tolist()

    async def grpc(
        self,
        prompt: list[int],
        max_tokens: int,
        stream: bool,
        timeout: float | None = None,
        **sampling: Any,
    ) -> Any:
        from grpc import RpcError, StatusCode
        from smg_grpc_proto.generated.sglang_scheduler_pb2 import GenerateRequest
        from smg_grpc_proto.generated.sglang_scheduler_pb2_grpc import SglangSchedulerStub

        request = GenerateRequest(
            request_id=uuid.uuid4().hex,
            tokenized={"input_ids": prompt},
            sampling_params={"max_new_tokens": max_tokens, "temperature": 0, **sampling},
            stream=stream,
        )
        responses = SglangSchedulerStub(self._channel).Generate(request, timeout=timeout)
        try:
            *_, last = await asyncio.to_thread(list, responses)
        except RpcError as error:
            if error.code() == StatusCode.DEADLINE_EXCEEDED:
                raise TimeoutError(error.details()) from None
            raise RemoteError(f"{error.code().name}: {error.details()}") from None
        finally:
            responses.cancel()
        return list(last.complete.output_ids), last.complete.finish_reason
