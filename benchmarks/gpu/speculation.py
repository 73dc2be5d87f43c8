"""Trained heads, and drafts with recurrent layers, on small float32 models against transformers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from inproc_llm import DraftModel, Reply
from tests.families import save_family
from tests.spec.heads import add_mtp, save_dflash, save_eagle3
from tests.tiny import save_tiny

from .features import Subject
from .plan import Checks, Context

_HEADS: dict[str, Callable[[Path, Path], Path]] = {
    "EAGLE-3": save_eagle3,
    "DFlash": save_dflash,
    "DSpark": partial(save_dflash, markov_rank=16),
}


class _PartlyRight:
    """Drafts the known replies, with a mistake at every eleventh position."""

    def __init__(self, replies: Sequence[Reply]) -> None:
        self._texts = [reply.prompt_token_ids + reply.token_ids for reply in replies]

    def propose(self, requests: Sequence[Any]) -> list[list[int]]:
        return [self._draft(list(request.tokens)) for request in requests]

    def _draft(self, tokens: list[int]) -> list[int]:
        text = next((text for text in self._texts if text[: len(tokens)] == tokens), [])
        return [text[at] ^ (at % 11 == 3) for at in range(len(tokens), len(text))]


def _check_head(subject: Subject, speculate: Any) -> None:
    """A fixed length makes even a random head draft. Without one, the policy decides."""
    for draft_tokens in (3, None):
        with subject.load(speculate=speculate, draft_tokens=draft_tokens, max_running=16) as llm:
            subject.assert_greedy(subject.run(llm, 8))
            assert llm._runtime.engine._core.drafter.speculator, "No head was loaded."
            assert llm.stats().drafted_tokens or not draft_tokens, "Nothing was drafted."
    # At this temperature the shared noise often decides, so the count tells a head that works.
    hot, accepted = {"temperature": 3.0, "seed": 1, "max_tokens": 30}, []
    for place in ({}, {"device": "cpu", "backend": "reference"}):
        with subject.load(speculate=speculate, draft_tokens=1, max_running=16, **place) as llm:
            accepted.append(
                sum(reply.usage.accepted_tokens for reply in subject.run(llm, 8, **hot))
            )
    assert accepted[0] > 0.7 * accepted[1] > 0, f"Accepted here, and on plain torch: {accepted}"


def _check_replay(subject: Subject, **settings: Any) -> None:
    with subject.load() as llm:
        proposer = _PartlyRight(subject.run(llm, 8))
    with subject.load(speculate=proposer, draft_tokens=15, **settings) as llm:
        subject.assert_greedy(subject.run(llm, 8, logprobs=0))
        stats = llm.stats()
    assert 0 < stats.accepted_tokens < stats.drafted_tokens, stats


def check(context: Context) -> Checks:
    folder = context.folder / "dense target"
    dense = Subject(context, folder, save_tiny(folder, "qwen3", head_dim=16))
    for name, save in _HEADS.items():
        yield name, partial(_check_head, dense, DraftModel(save(context.folder / name, folder)))
    folder = context.folder / "hybrid target"
    hybrid = Subject(context, folder, save_family(folder, "qwen3_5_text"))
    add_mtp(folder)
    yield "Qwen3.5 with its MTP head", partial(_check_head, hybrid, "auto")
    yield "Qwen3.5 replays accepted drafts", partial(_check_replay, hybrid)
    yield (
        "the same with chunks and preemption",
        partial(_check_replay, hybrid, kv_cache_tokens=640, max_batch_tokens=96),
    )
