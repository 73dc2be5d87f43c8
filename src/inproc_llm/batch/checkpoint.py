"""Decides which of a batch's rows come from its checkpoint, and stores the others."""

from __future__ import annotations

import asyncio
import logging
import os
import re

from ..chat.prompt import Prompt
from ..frontend.runtime import ParsedRequest, Runtime
from ..options import SamplingParams
from ..results import Reply
from .checkpoint_file import CheckpointFile
from .checkpoint_keys import RowKeys
from .checkpoint_rows import restore, to_record
from .checkpoint_v1 import fits_format

logger = logging.getLogger(__name__)

# These may need a schema to be built, a file to be read or a grammar to be run.
_SLOW_OPTIONS = frozenset({"response_format", "tools", "chat_template"})


class Checkpoint:
    """One batch's use of a checkpoint file, which stays locked until `close`."""

    def __init__(self, runtime: Runtime, path: str | os.PathLike[str]) -> None:
        self._runtime = runtime
        self._keys = RowKeys(runtime)
        self._file = CheckpointFile(path)
        self._seed_field: dict[str, str] = {}
        self._warned = self._has_looked = False
        # One look-up at a time keeps the rows in their order, and leaves threads for encoding.
        self._turn = asyncio.Lock()

    async def look_up(
        self, row: int, parsed: ParsedRequest, prompt: Prompt
    ) -> tuple[str, Reply | None]:
        """A row's key, and its stored reply if that is still right."""
        async with self._turn:
            # The first key includes a hash of the whole vocabulary, and an image's of the tower.
            if self._has_looked and not prompt.images and _SLOW_OPTIONS.isdisjoint(parsed.given):
                key, reply = self._find(row, parsed, prompt)
            else:
                key, reply = await asyncio.to_thread(self._find, row, parsed, prompt)
            self._has_looked = True
        if reply is None:
            self._note_miss(row)
        return key, reply

    def resume_seed(self, drawn: int) -> int:
        """The seed that the stored rows drew from the setting `seed`, or else `drawn`.

        A draw depends on how many calls came before it, so a cell that is run again draws another.
        """
        setting = f"{self._runtime.settings.seed:x}"
        stored = (re.fullmatch(rf"{setting}/([0-9a-f]+)", text) for text in self._file.seeds)
        seed = next((int(match[1], 16) for match in stored if match), drawn)
        # It is text, since tools that read JSON as floats would round a number.
        self._seed_field = {"seed": f"{setting}/{seed:x}"}
        return seed

    def store(self, row: int, key: str, reply: Reply) -> None:
        self._file.append(row, key, self._seed_field | to_record(reply))

    def close(self) -> None:
        self._file.close()

    def _find(self, row: int, parsed: ParsedRequest, prompt: Prompt) -> tuple[str, Reply | None]:
        key = self._keys.key(row, parsed, prompt)
        reply = self._stored(key, prompt)
        if reply is not None:
            return key, None if self._lacked_room(reply, parsed.sampling) else reply
        if row in self._file.rows:
            reply = self._stored(self._keys.version_1_key(row, parsed, prompt), prompt)
        return key, reply if reply is not None and fits_format(reply, parsed, prompt) else None

    def _note_miss(self, row: int) -> None:
        if row in self._file.rows and not self._warned:
            self._warned = True
            logger.warning(
                "%s has a row %d, but it is damaged, or of other prompt tokens, other options or "
                "another model. Such rows run again, and the old lines stay.",
                self._file.path,
                row,
            )

    def _stored(self, key: str | None, prompt: Prompt) -> Reply | None:
        record = None if key is None else self._file.take(key)
        return None if record is None else restore(record, prompt, self._runtime)

    def _lacked_room(self, reply: Reply, sampling: SamplingParams) -> bool:
        """Whether a smaller KV cache cut the reply off. Its size varies, so no key holds it."""
        room = self._runtime.engine.sizes.step.max_model_len - len(reply.prompt_token_ids)
        limit = room if sampling.max_tokens is None else min(room, sampling.max_tokens)
        return any(
            choice.finish_reason == "length" and len(choice.token_ids) < limit
            for choice in reply.choices
        )
