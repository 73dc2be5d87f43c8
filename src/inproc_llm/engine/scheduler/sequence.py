"""A request and its samples, as the engine keeps them on the host."""

from __future__ import annotations

import hashlib
import math
import os
from array import array
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from ...options import SamplingParams
from ...protocols import Guide, StopWatcher
from ..output_queue import OutputQueue, SampleOutput
from ..types import Adapter, EngineRequest, PackedLogprobs, RemotePrefill
from .images import RequestImages
from .page_pool import prefix_root

if TYPE_CHECKING:
    from torch import Tensor


class SequenceGroup:
    """A request that the engine has accepted, with its unfinished samples."""

    def __init__(
        self, request: EngineRequest, output_queue: OutputQueue, cache_salt: bytes | None
    ) -> None:
        self.request = request
        self.output_queue = output_queue
        self.cache_salt = cache_salt
        """The parent of its first page's hash, or None if it may not use the prefix cache."""
        self.root = prefix_root(request.adapter)
        self.is_public = cache_salt == self.root.salt
        """Whether any request with its adapter may reuse its pages."""
        self.images: RequestImages | None = None
        self.sequences: dict[int, Sequence] = {}
        self.started = False
        seeds = (request.sampling.seed, request.default_seed, int.from_bytes(os.urandom(8)))
        self.seed = next(seed for seed in seeds if seed is not None)

    def new_sequence(self, index: int, id: int, max_model_len: int) -> Sequence:
        request, sampling = self.request, self.request.sampling
        asked = math.inf if sampling.max_tokens is None else sampling.max_tokens
        key = f"{self.seed:x} {request.input_index} {index}".encode()
        end_tokens = frozenset() if sampling.ignore_eos else request.end_token_ids
        seq = self.sequences[index] = Sequence(
            group=self,
            id=id,
            sampling=sampling,
            seed=int.from_bytes(hashlib.blake2b(key, digest_size=8).digest()),
            stop_tokens=end_tokens.union(sampling.stop_token_ids),
            streams=request.stream,
            tokens=request.prompt,
            prompt_length=len(request.prompt),
            max_length=int(min(len(request.prompt) + asked, max_model_len)),
            output=SampleOutput(index, _new_logprobs(sampling.logprobs)),
            prompt_logprobs=_new_logprobs(sampling.prompt_logprobs) if index == 0 else None,
            hidden_states={layer: [] for layer in sampling.hidden_states},
            num_inspected=request.inspect_from,
            remote_prefill=request.remote_prefill,
            adapter=request.adapter,
        )
        return seq


def _new_logprobs(alternatives: int | None) -> PackedLogprobs | None:
    return None if alternatives is None else PackedLogprobs(alternatives + 1)


@dataclass(slots=True, eq=False, repr=False)
class Sequence:
    """One sample. `tokens` has only what the host has seen: a step in flight may have made more."""

    group: SequenceGroup
    id: int
    sampling: SamplingParams
    seed: int
    stop_tokens: frozenset[int]
    streams: bool
    tokens: list[int]
    """The prompt and the output. Waiting samples share the prompt's list until `begin`."""
    prompt_length: int
    max_length: int
    output: SampleOutput
    prompt_logprobs: PackedLogprobs | None
    hidden_states: dict[int, list[Tensor]]
    num_inspected: int
    """The first position whose prompt logprobs or hidden states are not yet collected."""
    remote_prefill: RemotePrefill | None
    """Set until it is admitted. After a preemption it runs its prompt like any other."""
    adapter: Adapter | None

    begun: bool = False
    ended: bool = False
    """It has left the engine. A step that was launched before may still have rows of it."""
    guide: Guide | None = None
    guide_lead: list[bool] | None = None
    """For each token that the guide has taken early: whether the mask after it was right."""
    stop_watcher: StopWatcher | None = None

    # These belong to the scheduler.
    slot: int = 0
    page_table: array[int] = field(default_factory=lambda: array("i"))
    window_table: array[int] = field(default_factory=lambda: array("i"))
    """The pages of the sliding-window layers, if they have their own. Those passed are 0."""
    page_hashes: list[bytes] = field(default_factory=list)
    num_cached_pages: int = 0
    num_prefilled: int = 0
    """Until it decodes: how many tokens came from the cache, or have been scheduled."""
    due_at: int = 0
    """While it decodes: the length from which the scheduler has to look at it again."""

    cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    first_token_at: float = 0.0
    finish_reason: Literal["stop", "length"] | None = None
    matched_stop: str | int | None = None
    error: BaseException | None = None

    def begin(self) -> None:
        """Build what only a running sample needs. A failure is left in `error`."""
        request = self.group.request
        self.begun = self.group.started = True
        self.tokens = list(request.prompt)
        if self.streams:
            self.group.output_queue.add(self.output)
        try:
            self.guide = request.new_guide() if request.new_guide else None
            self.stop_watcher = request.new_stop_watcher() if request.new_stop_watcher else None
        except Exception as error:
            self.error = error

    @property
    def is_steered(self) -> bool:
        """Whether sampling its next token takes work on the host, which needs its latest token."""
        return self.guide is not None or bool(self.sampling.logits_processors)

    @property
    def prefill_length(self) -> int:
        """A prompt that is only scored may be a token past the context, and that is not run."""
        return min(len(self.tokens), self.max_length)

    @property
    def reusable_tokens(self) -> int:
        """How many tokens may come from the cache. The last must run, to give logits."""
        scores = self.prompt_logprobs is not None and self.num_inspected < self.prompt_length - 1
        must_run_from = self.num_inspected if self.hidden_states or scores else math.inf
        return int(min(self.prefill_length - 1, must_run_from))

    def shortest_chunk(self, start: int) -> int:
        """One token, or more where an image's rows must run together."""
        return self.group.images.shortest_chunk(start) if self.group.images else 1

    def append(self, token: int) -> None:
        """Add a sampled token, and finish if it ends the sample."""
        self.tokens.append(token)
        if token in self.stop_tokens:
            self.finish_reason, self.matched_stop = "stop", token
        elif self.stop_watcher and (stop := self.stop_watcher.advance(token)) is not None:
            self.finish_reason, self.matched_stop = "stop", stop
        elif len(self.tokens) >= self.max_length:
            self.finish_reason = "length"
        else:
            if self.guide is not None and not self.guide_lead:
                self.guide.advance(token)
            self.output.token_ids.append(token)

    def next_mask_was_right(self) -> bool:
        """Call once after appending each draft token. See `Guide.next_mask_was_right`."""
        if self.guide_lead:
            return self.guide_lead.pop(0)
        return self.guide is None or self.guide.next_mask_was_right()

    def advance_guide_early(self, token: int) -> bool:
        """Take an accepted draft token before its step is committed, and check the next mask."""
        if self.guide is None:
            return True
        self.guide.advance(token)
        self.guide_lead = [*(self.guide_lead or ()), self.guide.next_mask_was_right()]
        return self.guide_lead[-1]

    def rewind_guide(self) -> None:
        """After a step that was never committed. A guide cannot step back, so it starts again."""
        if self.guide_lead and (new_guide := self.group.request.new_guide):
            self.guide, self.guide_lead = new_guide(), None
            for token in self.tokens[self.prompt_length :]:
                self.guide.advance(token)
