"""The `openai` package's own clients, answered in memory by an `LLM`."""

from __future__ import annotations

from typing import Any

try:
    import openai
except ModuleNotFoundError as error:
    error.add_note("In a clone of inproc-llm, install the extra with: pip install '.[openai]'")
    raise

from ..frontend.runtime import Runtime
from .backend import Backend, Model
from .transport import AsyncTransport, SyncTransport, http

_SETTINGS: dict[str, Any] = {
    "api_key": "unused",
    # Nothing can listen on port 0, so a library that copies this address reaches nobody.
    "base_url": "http://127.0.0.1:0/v1",
    # No network can fail, and a long queue is no fault.
    "max_retries": 0,
    "timeout": None,
}


def async_client(llm: Model, runtime: Runtime) -> openai.AsyncOpenAI:
    transport = AsyncTransport(Backend(llm, runtime))
    http_client = http.AsyncClient(transport=transport, trust_env=False, timeout=None)
    return openai.AsyncOpenAI(http_client=http_client, **_SETTINGS)


def sync_client(llm: Model, runtime: Runtime) -> openai.OpenAI:
    transport = SyncTransport(Backend(llm, runtime))
    http_client = http.Client(transport=transport, trust_env=False, timeout=None)
    return openai.OpenAI(http_client=http_client, **_SETTINGS)
