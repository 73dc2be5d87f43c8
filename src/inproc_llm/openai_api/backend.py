"""The `LLM` behind a client, and the names that `model=` takes."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Protocol

from ..errors import InvalidRequestError
from ..frontend.runtime import Runtime
from ..results import Reply
from ..streams import Stream
from ..utils import checks
from .errors import RefusalError

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

_DEFAULT = "default"


class Model(Protocol):
    """The part of `LLM` that requests are translated into."""

    @property
    def loras(self) -> Collection[str]: ...
    async def chat(self, *args: Any, **options: Any) -> Reply: ...
    async def generate(self, *args: Any, **options: Any) -> Reply: ...
    async def embed(self, *args: Any, **options: Any) -> Tensor: ...
    def chat_stream(self, *args: Any, **options: Any) -> Stream: ...
    def generate_stream(self, *args: Any, **options: Any) -> Stream: ...


class Backend:
    """An `LLM`, with its runtime for the few facts that its calls do not give."""

    def __init__(self, llm: Model, runtime: Runtime) -> None:
        self.llm = llm
        self.runtime = runtime
        self.name = runtime.info.name
        self._created = int(time.time())
        self._warned: set[str] = set()

    def select(self, model: Any, options: dict[str, Any]) -> str:
        """Put the adapter that `model` names into `options`. Return the name for the reply."""
        if not isinstance(model, str | None):
            raise checks.invalid("model", "a string", model)
        adapters = self.llm.loras
        # An LLM that was made from an adapter calls it "default", and `lora` may still override it.
        if model == _DEFAULT and "lora" in options:
            model = None
        if model in adapters:
            if options.setdefault("lora", model) != model:
                raise InvalidRequestError("model and lora name different adapters: give one.")
        elif model and model not in (self.name, _DEFAULT):
            # Frameworks send names of their own, such as "gpt-4o". Beside adapters, though, an
            # unknown name may be a misspelt one, and the base model's answer would be wrong.
            if adapters:
                raise self._unknown(model)
            if model not in self._warned:
                self._warned.add(model)
                logger.warning(
                    "%s answers for model=%r, since no adapter is loaded. Give model=%r to say so.",
                    *(self.name, model, _DEFAULT),
                )
        adapter = options.get("lora")
        return adapter if isinstance(adapter, str) else self.name

    def list_models(self) -> dict[str, Any]:
        return {"object": "list", "data": [self._card(name) for name in self._names()]}

    def describe_model(self, model: str) -> dict[str, Any]:
        if model not in (*self._names(), _DEFAULT):
            raise self._unknown(model)
        return self._card(self.select(model, {}))

    def _names(self) -> list[str]:
        return [self.name, *self.llm.loras]

    def _card(self, name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": self._created, "owned_by": "inproc-llm"}

    def _unknown(self, model: str) -> RefusalError:
        names = ", ".join(map(repr, self._names()))
        message = f"The model {model!r} does not exist. Choose from: {names}."
        return RefusalError(message, code="model_not_found", param="model", status=404)
