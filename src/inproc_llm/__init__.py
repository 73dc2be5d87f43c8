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
from .inputs import Request
from .llm import LLM
from .records import to_records
from .results import (
    Choice,
    Delta,
    Logprob,
    Reply,
    Score,
    Stats,
    Timing,
    ToolCall,
    ToolCallFragment,
    Usage,
)
from .rpc import GrpcServer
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
    "GrpcServer",
    "InvalidRequestError",
    "LLMError",
    "Logprob",
    "ModelLoadError",
    "Proposer",
    "QueueFullError",
    "Reply",
    "Request",
    "Score",
    "Stats",
    "Stream",
    "SyncStream",
    "Timing",
    "ToolCall",
    "ToolCallFragment",
    "ToolLoopError",
    "UnsupportedModelError",
    "Usage",
    "to_records",
]
