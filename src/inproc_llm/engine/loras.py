"""The loaded adapters by name, as any thread sees them."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Literal, TypeVar

import torch

from ..errors import InvalidRequestError, UnsupportedModelError
from ..utils import checks
from .core import EngineCore
from .loader.adapters import CONFIG_FILE, read_adapter
from .loader.load import LoadedModel
from .lora.layout import LoraLayout
from .lora.peft import PeftAdapter
from .models.placement import without_callers_modes
from .types import Adapter

logger = logging.getLogger(__name__)
T = TypeVar("T")


class Loras:
    """Reads and copies on the caller's thread. A request keeps the version that it resolved."""

    def __init__(
        self,
        loaded: LoadedModel,
        token: Any,
        call: Callable[[Callable[[EngineCore], Any]], Future[Any]],
        check_may_wait: Callable[[], None],
    ) -> None:
        """`call` runs a function on the engine thread, between steps."""
        own = loaded.adapter
        self._layout, self._token = LoraLayout(loaded.model.weights), token
        self._call, self._check_may_wait = call, check_may_wait
        self._default = own.adapter.name if own else None
        self._merged = own.merged if own else None
        self._own_init = own.changed_base if own else None
        self._own_shapes = own.shapes if own else None
        self._loaded = {own.adapter.name: own.adapter} if own else {}  # Replaced, never changed.
        self._lock = threading.Lock()
        if own is None and (folder := loaded.info.folder) and (folder / CONFIG_FILE).exists():
            logger.warning(
                "%s has an adapter beside a whole model, which may have it merged already, so only "
                "the model is loaded. If that is the base, add the adapter with `load_lora`.",
                loaded.info.name,
            )

    @property
    def names(self) -> list[str]:
        return list(self._loaded)

    async def load_off_loop(self, name: str, source: Any) -> None:
        """As `load`, on another thread. Once cancelled it changes nothing, however late it ends."""
        if isinstance(source, torch.nn.Module) and torch.cuda.is_initialized():
            # An optimiser's step may be queued on this thread's streams, which no other can see.
            for device in {one.device for one in source.parameters() if one.is_cuda}:
                torch.cuda.current_stream(device).synchronize()
        abandoned = threading.Event()
        try:
            await asyncio.to_thread(self.load, name, source, abandoned)
        finally:
            abandoned.set()

    def load(self, name: str, source: Any, abandoned: threading.Event | None = None) -> None:
        """`source` is a PEFT folder, a hub id or a live PEFT model. The same name replaces."""
        if not isinstance(name, str) or not name:
            raise checks.invalid("An adapter's name", "a string that is not empty", name)
        self.check_has_base("load another adapter")
        abandoned = abandoned or threading.Event()
        with without_callers_modes():
            peft = read_adapter(source, self._token)
            self._check_same_base(peft)
            self._layout.check_takes_all(peft)
            adapter = self._layout.pack(name, peft)
        if not any(packed.needs.layers for packed in adapter.packed):
            raise UnsupportedModelError(f"{peft.source} changes nothing in the language model.")
        try:
            # A replacement of the same shapes needs no more room, and so waits for no step.
            if (old := self._loaded.get(name)) is None or _needs(old) != _needs(adapter):
                self._layout.warn_of_unused(peft)
                self._wait_for(lambda core: core.loras.reserve(adapter))
            # DoRA's gains take a pass over the base's weights, which goes in turns between steps.
            is_ready = not any(packed.dora for packed in adapter.packed)
            while not (is_ready or abandoned.is_set()):
                is_ready = self._wait_for(lambda core: core.loras.prepare(adapter))
        except BaseException:  # An interrupt too.
            abandoned.set()
            raise
        finally:
            with self._lock:
                # The engine is told either way, so that it frees slots that were made for nothing.
                added = {} if abandoned.is_set() else {name: adapter}
                self._set(self._loaded | added)

    def unload(self, name: str) -> None:
        self.check_has_base("unload its adapter", exactly=True)
        with self._lock:
            self._find(name)
            self._set({key: one for key, one in self._loaded.items() if key != name})
            if name == self._default:
                self._default = None

    def resolve(self, option: str | Literal[False] | None) -> Adapter | None:
        """The adapter for a request's `lora`. Unset, it is the one that the LLM was made from."""
        if option is None:
            return self._loaded.get(self._default or "")
        if option is False:
            self.check_has_base("run with lora=False", exactly=True)
            return None
        return self._find(option)

    def check_has_base(self, action: str, exactly: bool = False) -> None:
        """Unless `exactly`, a base that an initialisation has changed will do."""
        changed = self._merged or (exactly and self._own_init and f"its weights ({self._own_init})")
        if changed:
            raise InvalidRequestError(
                f"This LLM cannot {action}: it was made from an adapter that changes {changed}, so "
                "it does not hold the base model. Make another LLM for that."
            )

    def close(self) -> None:
        """The names stay, so that a request is refused for the close and not for its adapter."""
        self._loaded = {name: replace(one, packed=()) for name, one in self._loaded.items()}

    def _check_same_base(self, peft: PeftAdapter) -> None:
        theirs, ours = peft.changed_base, self._own_init
        if theirs == ours and (theirs is None or peft.shapes == self._own_shapes):
            return
        if theirs is None:
            raise UnsupportedModelError(
                f"{peft.source} is for the plain base, but this LLM's was changed by {ours}."
            )
        other = ", which was changed for other layers, ranks or scales" if theirs == ours else ""
        raise UnsupportedModelError(
            f"{peft.source} has {theirs}, which changed its base's weights, so it is wrong on this "
            f"one{other}. Save it with `path_initial_model_for_weight_conversion=`, or pass the "
            "live model to LLM."
        )

    def _wait_for(self, function: Callable[[EngineCore], T]) -> T:
        self._check_may_wait()
        future: Future[T] = self._call(function)
        if error := future.exception():
            raise error.with_traceback(None)  # Its frames would hold the weights.
        return future.result()

    def _set(self, loaded: dict[str, Adapter]) -> None:
        self._call(lambda core: core.loras.set_loaded(loaded.values()))
        self._loaded = loaded

    def _find(self, name: str) -> Adapter:
        loaded = self._loaded
        if not isinstance(name, str) or name not in loaded:
            known = f"Loaded: {', '.join(map(repr, loaded))}." if loaded else "None is loaded."
            raise InvalidRequestError(
                f"There is no adapter named {name!r}. {known} `load_lora` adds one."
            )
        return loaded[name]


def _needs(adapter: Adapter) -> list[object]:
    return [packed.needs for packed in adapter.packed]
