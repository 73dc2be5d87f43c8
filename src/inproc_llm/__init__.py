"""An LLM engine in your own process: `llm = LLM("Qwen/Qwen3-4B"); await llm.chat("Hi")`."""

from .drafts import DraftRequest, Proposer
from .errors import (
    ContextLengthError,
    EngineAsleepError,
    EngineClosedError,
    InvalidRequestError,
    LLMError,
    ModelLoadError,
    QueueFullError,
    ToolLoopError,
    UnsupportedModelError,
)
from .llm import LLM
from .results import (
    Choice,
    Delta,
    Logprob,
    Reply,
    Stats,
    Timing,
    ToolCall,
    ToolCallFragment,
    Usage,
)
from .settings import DraftModel
from .streams import Stream, SyncStream

__all__ = [
    "LLM",
    "Choice",
    "ContextLengthError",
    "Delta",
    "DraftModel",
    "DraftRequest",
    "EngineAsleepError",
    "EngineClosedError",
    "InvalidRequestError",
    "LLMError",
    "Logprob",
    "ModelLoadError",
    "Proposer",
    "QueueFullError",
    "Reply",
    "Stats",
    "Stream",
    "SyncStream",
    "Timing",
    "ToolCall",
    "ToolCallFragment",
    "ToolLoopError",
    "UnsupportedModelError",
    "Usage",
]
