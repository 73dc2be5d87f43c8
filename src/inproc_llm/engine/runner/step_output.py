"""A step's results: one buffer on the device, one copy, and their form on the host."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..limits import StepLimits
from ..ops.host_io import HostIO
from ..types import PackedLogprobs
from .regions import Regions

MAX_RECORDED_LOGPROBS = 32
"""A step in which a request asks for more alternatives is sampled outside the recording."""


class SpeculatedDraft(NamedTuple):
    token_ids: list[int]
    logprobs: list[float]
    """What the speculator's own model gave each token."""


@dataclass
class StepOutput:
    token_ids: list[int]
    """For each row of logits: its token, `NO_TOKEN`, or `REJECTED` after a wrong draft token."""
    logprobs: PackedLogprobs
    """For each row of logits, if any asked. The rows that did not ask hold stale values."""
    drafts: list[SpeculatedDraft]


class OutputBuffers:
    """The fixed tensors into which a step's stages write their results."""

    def __init__(self, limits: StepLimits, max_draft_tokens: int, host_io: HostIO) -> None:
        rows, seqs = limits.max_num_logits, limits.max_num_seqs
        drafts, entries = seqs * max_draft_tokens, MAX_RECORDED_LOGPROBS + 1
        self._max_draft_tokens = max_draft_tokens
        self._regions = regions = Regions(
            host_io,
            token_ids=rows,
            draft_ids=drafts,
            draft_logprobs=drafts,
            logprob_ids=rows * entries,
            logprobs=rows * entries,
        )
        self.token_ids = regions["token_ids"]
        self.draft_ids = regions["draft_ids"].view(seqs, max_draft_tokens)
        self.draft_logprobs = regions["draft_logprobs"].view(torch.float32).view_as(self.draft_ids)
        self.logprob_ids = regions["logprob_ids"].view(rows, entries)
        self.logprobs = regions["logprobs"].view(torch.float32).view(rows, entries)

    def download(
        self, num_logits: int, has_logprobs: bool, drafted_slots: Sequence[int], draft_length: int
    ) -> Callable[[], StepOutput]:
        """Queue the copy. The result waits for it, which is the step's one blocking read."""
        start, width = self._regions.start, MAX_RECORDED_LOGPROBS + 1
        entries = num_logits * width if has_logprobs else 0
        drafted = max(drafted_slots, default=0) * self._max_draft_tokens
        used = start["draft_logprobs"] + drafted if drafted else num_logits
        wait = self._regions.transfer.download(start["logprobs"] + entries if entries else used)

        def read() -> StepOutput:
            words = wait()

            def region(name: str, first: int, count: int) -> memoryview:
                return words[start[name] + first :][:count].cast("B")

            drafts = [
                SpeculatedDraft(
                    region("draft_ids", first, draft_length).cast("i").tolist(),
                    array("f", region("draft_logprobs", first, draft_length).tobytes()).tolist(),
                )
                for first in ((slot - 1) * self._max_draft_tokens for slot in drafted_slots)
            ]
            logprobs = PackedLogprobs(width)
            if entries:
                logprobs = unpack_logprobs(
                    width, region("logprob_ids", 0, entries), region("logprobs", 0, entries)
                )
            return StepOutput(words[:num_logits].tolist(), logprobs, drafts)

        return read


def unpack_logprobs(width: int, token_ids: memoryview, logprobs: memoryview) -> PackedLogprobs:
    return PackedLogprobs(width, array("i", token_ids.tobytes()), array("f", logprobs.tobytes()))
