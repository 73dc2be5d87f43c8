"""Runs a draft model beside the engine, on a paged cache of its own."""

from __future__ import annotations

import time
from array import array
from collections.abc import Collection, Iterator, Sequence

from ..engine.drafter import Draftable
from ..engine.limits import PAGE_SIZE, pages_for
from ..engine.models.base import Model
from ..engine.output_queue import Channel
from ..engine.runner.model_runner import Runner
from ..engine.scheduler.page_pool import PUBLIC_ROOT, PagePool, extend_digests
from ..engine.scheduler.scheduler import Chunk
from ..engine.scheduler.sequence import Request
from ..engine.scheduler.sequence import Sequence as Shadow
from ..engine.sizing import Sizes
from ..engine.types import Job
from ..options import Sampling
from ..settings import Settings
from .cost import StepCost


class DraftRunner:
    """Keeps a shadow of each sample, which counts only real tokens as computed.

    Draft rows lie past those and are simply overwritten, so a rejection needs no undoing.
    """

    def __init__(self, model: Model, sizes: Sizes, settings: Settings) -> None:
        self.limits = sizes.step
        self.cost = StepCost()
        self._model = model
        self.steps = Runner(model, sizes.step, sizes.max_pages, settings.graphs)
        self.pool = PagePool(sizes.max_pages, sizes.idle_pages, self.steps.cache.grow_pages)
        self._prefix_cache = settings.prefix_cache
        self._shadows: dict[int, Shadow] = {}

    def reserve(self, sample: Draftable, draft: int, wanted: Collection[int]) -> Shadow | None:
        """A shadow with pages for a sample and its draft. Those not `wanted` may lose theirs."""
        shadow = self._shadows.get(sample.id) or self._new_shadow(sample)
        shadow.computed = min(shadow.computed, len(sample.tokens) - 1)
        missing = max(pages_for(len(sample.tokens) + draft) - len(shadow.pages), 0)
        while (pages := self.pool.take(missing)) is None:
            unwanted = next((id for id in self._shadows if id not in wanted), None)
            if unwanted is None:
                self.release(sample.id)
                return None
            self.release(unwanted)
        shadow.pages.extend(pages)
        return shadow

    def catch_up(self, shadows: Sequence[Shadow]) -> list[tuple[int, float]]:
        """Run the real tokens that each shadow lacks, and predict the next."""
        predictions = []
        for plan in self._plans(shadows):
            predictions += self.predict(plan)
            for shadow, start, token_ids, _ in plan:
                shadow.computed = start + len(token_ids)
                self._publish(shadow)
        return predictions

    def predict(self, plan: Sequence[Chunk]) -> list[tuple[int, float]]:
        """Each output row's token, with the logprob that the draft model gives it."""
        started, ops = time.monotonic(), self._model.ops
        vocab_size = self._model.vocab_size
        # The target may have more logits than this model has embeddings.
        known = [
            chunk._replace(token_ids=[t if t < vocab_size else 0 for t in chunk.token_ids])
            for chunk in plan
        ]
        step = self.steps.launch(known)
        tokens = [max(token, 0) for token in self.steps.collect(step)]
        logprobs = []
        if step.logits is not None:
            rows = ops.upload(array("i", range(len(tokens))))
            _, values = ops.logprobs(step.logits, rows, ops.upload(array("i", tokens)), 0)
            logprobs = [row[0] for row in ops.download(values, len(tokens))]
        if not step.recorded:
            self.cost.observe(step.rows, time.monotonic() - started)
        return list(zip(tokens, logprobs, strict=True))

    def release(self, sample_id: int) -> None:
        if (shadow := self._shadows.pop(sample_id, None)) is not None:
            self.pool.release(shadow.pages)

    def free_memory(self) -> None:
        self.pool.shrink()
        self.steps.cache.release()

    def _new_shadow(self, sample: Draftable) -> Shadow:
        own = sample.sampling
        sampling = Sampling(
            temperature=own.temperature, top_p=own.top_p, top_k=own.top_k, min_p=own.min_p, seed=0
        )
        request = Request(Job(sample.tokens, sampling), Channel(None, _ignore), False)
        shadow = self._shadows[sample.id] = Shadow(request, 0, sample.id, self.limits.context)
        # With the target's own noise, a close distribution mostly draws the same token.
        shadow.seed = sample.seed
        hits = self.pool.lookup(self._digests(shadow, (len(sample.tokens) - 1) // PAGE_SIZE))
        self.pool.share(hits)
        shadow.pages.extend(hits)
        shadow.published_pages = len(hits)
        shadow.computed = len(hits) * PAGE_SIZE
        return shadow

    def _plans(self, shadows: Sequence[Shadow]) -> Iterator[list[Chunk]]:
        plan: list[Chunk] = []
        budget = self.limits.tokens
        for shadow in shadows:
            start, length = shadow.computed, len(shadow.tokens)
            while start < length:
                end = min(length, start + budget)
                plan.append(Chunk(shadow, start, shadow.tokens[start:end], int(end == length)))
                budget -= end - start
                start = end
                if not budget:
                    yield plan
                    plan, budget = [], self.limits.tokens
        if plan:
            yield plan

    def _digests(self, shadow: Shadow, pages: int) -> list[bytes]:
        if self._prefix_cache:
            extend_digests(shadow.digests, PUBLIC_ROOT, shadow.tokens, pages)
        return shadow.digests

    def _publish(self, shadow: Shadow) -> None:
        full = shadow.computed // PAGE_SIZE
        digests = self._digests(shadow, full)
        for index in range(shadow.published_pages, min(full, len(digests))):
            self.pool.publish(shadow.pages[index], digests[index])
        shadow.published_pages = full


def _ignore(channel: Channel) -> None:
    pass
