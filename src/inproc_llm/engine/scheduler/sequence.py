"""One sample's state inside the engine."""

from __future__ import annotations

import hashlib
import math
import os
from array import array
from typing import TYPE_CHECKING, Literal

from ...protocols import Guide, StopWatcher
from ..output_queue import OutputQueue
from ..types import EngineRequest, RawLogprob
from .page_pool import PUBLIC_SALT
from .penalties import Penalties

if TYPE_CHECKING:
    from torch import Tensor


class SequenceGroup:
    """A request that the engine has accepted, with its unfinished samples."""

    def __init__(
        self, request: EngineRequest, output_queue: OutputQueue, prefix_cache: bool
    ) -> None:
        self.request = request
        self.output_queue = output_queue
        self.sequences: dict[int, Sequence] = {}
        self.started = False
        self.seed = (
            int.from_bytes(os.urandom(8))
            if request.sampling.seed is None
            else request.sampling.seed
        )
        # Without the prefix cache, samples still share their prompt, under a salt of their own.
        private_salt = os.urandom(16) if request.sampling.n > 1 else None
        self.cache_salt = PUBLIC_SALT if prefix_cache else private_salt


class Sequence:
    """The cache holds the first `num_computed_tokens` tokens; the rest, and any draft, are owed."""

    # Past 30 attributes, Python reads an ordinary object's far more slowly.
    __slots__ = (
        "accepted_tokens",
        "begun",
        "cached_tokens",
        "draft",
        "drafted_tokens",
        "ended",
        "error",
        "filters",
        "finish_reason",
        "first_token_at",
        "group",
        "guide",
        "hidden_states",
        "id",
        "index",
        "inspected",
        "inspects",
        "logprobs",
        "matched_stop",
        "max_length",
        "needs_host_sync",
        "needs_logit_processing",
        "num_cached_pages",
        "num_computed_tokens",
        "output_queue",
        "page_hashes",
        "page_table",
        "penalties",
        "prompt_length",
        "prompt_logprobs",
        "remote_prefill",
        "reported",
        "sampling",
        "seed",
        "slot",
        "stop_tokens",
        "stop_watcher",
        "streams",
        "tokens",
    )  # fmt: skip

    def __init__(self, group: SequenceGroup, index: int, id: int, context: int) -> None:
        request = group.request
        sampling = request.sampling
        self.group = group
        self.sampling = sampling
        self.index = index
        self.id = id
        # Waiting samples share the prompt's list; `begin` gives each its own.
        self.tokens = request.prompt
        self.prompt_length = len(request.prompt)
        asked = context if sampling.max_tokens is None else self.prompt_length + sampling.max_tokens
        self.max_length = min(asked, context)
        self.begun = False
        self.ended = False
        """It has left the engine. A step that was launched before may still have rows of it."""

        self.num_computed_tokens = 0
        self.draft: list[int] = []
        self.page_table = array("i")
        self.page_hashes: list[bytes] = []
        self.num_cached_pages = 0
        self.slot = 0
        self.remote_prefill = request.remote_prefill
        """Set until it is admitted. After a preemption it runs its prompt like any other."""

        self.filters = (sampling.temperature, sampling.top_p, sampling.min_p, sampling.top_k)
        self.streams = request.stream
        self.output_queue = group.output_queue
        key = f"{group.seed:x} {request.input_index} {index}".encode()
        self.seed = int.from_bytes(hashlib.blake2b(key, digest_size=8).digest())
        self.stop_tokens = frozenset(sampling.stop_token_ids)
        if not sampling.ignore_eos:
            self.stop_tokens |= request.end_token_ids
        self.guide: Guide | None = None
        self.stop_watcher: StopWatcher | None = None
        self.penalties: Penalties | None = None
        self.needs_logit_processing = False
        """Its logits may have to be changed on the host before they are sampled."""

        self.logprobs: list[RawLogprob] | None = None if sampling.logprobs is None else []
        wants_prompt_logprobs = sampling.prompt_logprobs is not None and index == 0
        self.prompt_logprobs: list[RawLogprob] | None = [] if wants_prompt_logprobs else None
        self.hidden_states: dict[int, list[Tensor]] = {n: [] for n in sampling.hidden_states}
        self.inspects = wants_prompt_logprobs or bool(self.hidden_states)
        self.inspected = request.inspect_from
        """The first position whose prompt logprobs or hidden states are not yet collected."""
        self.needs_host_sync = False
        """It needs more of a step than the sampled tokens, so the next step must wait."""

        self.reported = self.prompt_length
        self.cached_tokens = 0
        self.drafted_tokens = 0
        self.accepted_tokens = 0
        self.first_token_at = 0.0
        self.finish_reason: Literal["stop", "length"] | None = None
        self.matched_stop: str | int | None = None
        self.error: BaseException | None = None

    def begin(self) -> None:
        """Build what only a running sample needs. A failure is left in `error`."""
        request, sampling = self.group.request, self.sampling
        self.begun = self.group.started = True
        self.tokens = list(request.prompt)
        self.penalties = Penalties.if_needed(sampling, request.prompt, self.stop_tokens)
        try:
            self.guide = request.new_guide() if request.new_guide else None
            self.stop_watcher = request.new_stop_watcher() if request.new_stop_watcher else None
        except Exception as error:
            self.error = error
        self.needs_logit_processing = bool(
            self.penalties or self.guide or sampling.logits_processors
        )
        self.needs_host_sync = (
            self.needs_logit_processing or self.inspects or self.logprobs is not None
        )

    @property
    def reusable_tokens(self) -> int:
        """How many tokens may come from the cache. The last must run, to give logits."""
        must_run_from: float = math.inf
        if self.hidden_states or (self.inspects and self.inspected < self.prompt_length - 1):
            must_run_from = self.inspected
        return int(min(len(self.tokens) - 1, must_run_from))

    def append(self, token: int) -> None:
        """Add a sampled token, and finish if it ends the sample."""
        self.tokens.append(token)
        if token in self.stop_tokens:
            self.finish_reason, self.matched_stop = "stop", token
            return
        if self.stop_watcher is not None and (stop := self.stop_watcher.advance(token)) is not None:
            self.finish_reason, self.matched_stop = "stop", stop
        elif len(self.tokens) >= self.max_length:
            self.finish_reason = "length"
        elif self.needs_logit_processing:
            if self.guide is not None:
                self.guide.advance(token)
            if self.penalties is not None:
                self.penalties.advance(token)
