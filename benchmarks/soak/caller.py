"""Makes a `Call` in each way that there is, and returns all that a solo run must repeat."""

from __future__ import annotations

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from inproc_llm import LLM, LLMError, Reply

from .calls import Call


class RemoteError(LLMError):
    """A gRPC status or an error of the `openai` client, other than a timeout."""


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
    def __init__(self, llm: LLM, grpc: bool, lora_folder: Path) -> None:
        self.llm = llm
        self._channel: Any = None
        if grpc:
            from grpc import insecure_channel

            address = f"127.0.0.1:{llm.serve_grpc(0, lora_folders=[lora_folder]).port}"
            self._channel = insecure_channel(address, [("grpc.enable_http_proxy", 0)])

    def close(self) -> None:
        self.llm.close()
        if self._channel is not None:
            self._channel.close()

    def set_lora(self, name: str, folder: Path | None, remotely: bool) -> None:
        """Load an adapter, or without a folder unload it."""
        if remotely and self._channel is not None:
            from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
            from smg_grpc_proto.generated.sglang_scheduler_pb2_grpc import SglangSchedulerStub

            stub, names = SglangSchedulerStub(self._channel), {"lora_id": name, "lora_name": name}
            response = (
                stub.UnloadLoRAAdapter(pb.UnloadLoRAAdapterRequest(**names))
                if folder is None
                else stub.LoadLoRAAdapter(pb.LoadLoRAAdapterRequest(**names, lora_path=folder.name))
            )
            assert response.success, response.message
        elif folder is None:
            self.llm.sync.unload_lora(name)
        else:
            self.llm.sync.load_lora(name, folder)

    async def make(self, call: Call) -> Any:
        return await getattr(self, call.way)(call.prompt, **call.options)

    async def generate(self, prompt: list[int], **options: Any) -> Any:
        return _essence(await self.llm.generate(prompt, **options))

    async def chat(self, prompt: Any, **options: Any) -> Any:
        return _essence(await self.llm.chat(prompt, **options))

    image_chat = chat

    async def left_image_stream(self, prompt: Any, **options: Any) -> None:
        async for _ in self.llm.chat_stream(prompt, **options):
            break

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

    async def score(self, prompt: list[int], **options: Any) -> Any:
        return await self.llm.score(prompt, [prompt[:3], prompt[-20:]], **options)

    async def score_batch(self, prompt: list[int], **options: Any) -> Any:
        pairs = [(prompt, prompt[:3]), (prompt[:17], prompt[-20:]), (prompt, prompt[:1])]
        return await self.llm.score_batch(pairs, progress=False, **options)

    async def embed(self, prompt: list[int], **options: Any) -> Any:
        return (await self.llm.embed([prompt, prompt[:5]], **options)).tolist()

    async def openai(self, prompt: str, **options: Any) -> Any:
        async with self._completion(prompt, **options) as completion:
            return [choice.model_dump() for choice in completion.choices]

    async def openai_stream(self, prompt: str, **options: Any) -> Any:
        async with self._completion(prompt, stream=True, **options) as stream, stream:
            choices = [choice async for chunk in stream for choice in chunk.choices]
        return "".join(choice.delta.content or "" for choice in choices), choices[-1].finish_reason

    async def openai_left_stream(self, prompt: str, **options: Any) -> None:
        async with self._completion(prompt, stream=True, **options) as stream, stream:
            await anext(stream)

    @contextlib.asynccontextmanager
    async def _completion(
        self, prompt: str, stream: bool = False, timeout: float | None = None, **options: Any
    ) -> AsyncIterator[Any]:
        from openai import APIError, APITimeoutError

        messages = [{"role": "user", "content": prompt}]
        try:
            async with self.llm.openai_client() as client:
                yield await client.chat.completions.create(
                    model="default",
                    messages=messages,
                    stream=stream,
                    timeout=timeout,
                    extra_body=options,
                )
        except APITimeoutError as error:
            raise TimeoutError(str(error)) from None
        except APIError as error:
            raise RemoteError(str(error)) from None

    async def grpc(
        self,
        prompt: list[int],
        max_tokens: int,
        stream: bool,
        timeout: float | None = None,
        lora: str = "",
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
            lora_id=lora,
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
