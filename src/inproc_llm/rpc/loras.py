"""A worker's adapters: which one a request runs with, and the calls that load and unload them."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..engine.engine import Engine
from ..engine.scheduler.page_pool import prefix_root
from ..engine.types import Adapter
from ..errors import EngineClosedError, InvalidRequestError, LLMError
from .config import WorkerConfig
from .protocols import Protocol

# Each takes host memory, and a caller could load one folder under endless ids.
_MAX_ADAPTERS = 256


class _Origin(NamedTuple):
    """What a remote caller said when it loaded one version of an adapter."""

    digest: str
    name: str
    path: str


class WorkerLoras:
    """The protocol's `lora_id` is the engine's name for an adapter, and so that of local calls."""

    def __init__(self, engine: Engine, config: WorkerConfig, protocol: Protocol) -> None:
        self._loras, self._protocol = engine.loras, protocol
        self._default, self._folders = config.lora, config.lora_folders
        self._origins: dict[str, _Origin] = {}
        self._changing = asyncio.Lock()
        self.for_request(None)  # A wrong name is refused as the worker starts.

    def for_request(self, request: Any) -> Adapter | None:
        """The version that is loaded now of the request's adapter, or else of the worker's."""
        return self._loras.resolve(getattr(request, "lora_id", "") or self._default)

    def namespaces(self) -> dict[bytes, str]:
        """For the root of each tree of prefixes that a request can hit, the name that it gives.

        That name is empty for the worker's own adapter, or else for the base.
        """
        names = {prefix_root(one).salt: self._origin(one).name for one in self._loaded()}
        with contextlib.suppress(InvalidRequestError):  # The worker's own may have been unloaded.
            names[prefix_root(self.for_request(None)).salt] = ""
        return names

    async def load(self, request: Any, context: Any) -> Any:
        return await self._change("LoadLoRAAdapterResponse", self._load, request)

    async def unload(self, request: Any, context: Any) -> Any:
        return await self._change("UnloadLoRAAdapterResponse", self._unload, request)

    async def list_loaded(self, request: Any, context: Any) -> Any:
        origins = {one.name: self._origin(one) for one in self._loaded()}
        listed = [
            {"lora_id": lora_id, "lora_name": origin.name, "lora_path": origin.path}
            for lora_id, origin in origins.items()
        ]
        return self._protocol.build("ListLoadedLoRAAdaptersResponse", loaded_adapters=listed)

    async def _change(self, response: str, change: Callable[[Any], None], request: Any) -> Any:
        """These calls report a refusal in their response, and not as a status."""
        problem = ""
        try:
            if not self._folders:
                raise InvalidRequestError(
                    "This worker lets no remote caller load or unload adapters. Serve it with "
                    "lora_folders=[...], or --lora-folders."
                )
            # A caller that hangs up must not release the lock while its thread still works.
            await asyncio.shield(self._in_turn(change, request))
        except EngineClosedError:
            raise
        except (LLMError, OSError) as error:
            problem = str(error)
        return self._protocol.build(
            response, success=not problem, message=problem, loaded_lora_ids=self._loras.names
        )

    async def _in_turn(self, change: Callable[[Any], None], request: Any) -> None:
        async with self._changing:
            await asyncio.to_thread(change, request)

    def _load(self, request: Any) -> None:
        lora_id, name = request.lora_id, request.lora_name
        if not (lora_id and name and request.lora_path):
            raise InvalidRequestError("lora_id, lora_name and lora_path are all required.")
        if request.pinned:
            raise InvalidRequestError(
                "pinned is set, but this worker pins no adapter. All stay loaded, and the "
                "max_loras that were used last stay on the device."
            )
        others = {self._origin(one).name: one.name for one in self._loaded() if one.name != lora_id}
        if name in others:
            raise InvalidRequestError(
                f"The name {name!r} belongs to the lora_id {others[name]!r}. Load under that id to "
                "replace it, or unload it first."
            )
        if len(others) >= _MAX_ADAPTERS:
            raise InvalidRequestError(f"{len(others)} adapters are loaded. Unload one first.")
        self._loras.load(lora_id, allowed_folder(request.lora_path, self._folders))
        loaded = {one.name: one for one in self._loaded()}
        origins = {key: origin for key, origin in self._origins.items() if key in loaded}
        if lora_id in loaded:
            origins[lora_id] = _Origin(loaded[lora_id].digest, name, request.lora_path)
        self._origins = origins

    def _unload(self, request: Any) -> None:
        name, lora_id = request.lora_name, request.lora_id
        if not (name or lora_id):
            raise InvalidRequestError("Give the adapter's lora_name, its lora_id, or both.")
        for one in self._loaded():
            if lora_id in ("", one.name) and name in ("", self._origin(one).name):
                self._loras.unload(one.name)
                return
        given = {"lora_name": name, "lora_id": lora_id}
        asked = " and ".join(f"the {key} {value!r}" for key, value in given.items() if value)
        raise InvalidRequestError(f"No adapter has {asked}.")

    def _loaded(self) -> list[Adapter]:
        found = []
        for name in self._loras.names:
            with contextlib.suppress(InvalidRequestError):  # A local call has just unloaded it.
                found.append(self._loras.resolve(name))
        return [one for one in found if one is not None]

    def _origin(self, adapter: Adapter) -> _Origin:
        """A version that a local call has loaded has no path, and its id as its name."""
        origin = self._origins.get(adapter.name)
        is_remote = origin is not None and origin.digest == adapter.digest
        return origin if origin and is_remote else _Origin(adapter.digest, adapter.name, "")


def allowed_folder(path: str, allowed: Sequence[Path]) -> Path:
    """The real folder at `path`, if it and its files lie in `allowed`, wherever their links lead.

    A relative path starts at any of `allowed`, so it is never a hub id. The error is the same for a
    folder that is missing and for one that is forbidden, so that it tells nothing about the disk.
    """

    def real(given: Path) -> Path:
        found = Path(os.path.realpath(given, strict=True))
        if not any(map(found.is_relative_to, allowed)):
            raise PermissionError
        return found

    for start in allowed:
        with contextlib.suppress(OSError, ValueError):
            folder = real(start / path)
            for file in folder.iterdir():
                if not file.is_dir():
                    real(file)
            return folder
    raise InvalidRequestError(
        f"{path!r:.300} is not a folder that lies, with all its files, within this worker's "
        "lora_folders."
    )
