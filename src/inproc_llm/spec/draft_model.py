"""Drafts from a small model with the same vocabulary, for as long as it is sure enough."""

from __future__ import annotations

import dataclasses
import math
from bisect import bisect_right
from collections import abc
from dataclasses import dataclass

from ..engine.drafter import Draftable
from ..engine.loader.load import LoadedModel, load_model
from ..engine.scheduler.scheduler import ScheduledSeq
from ..engine.scheduler.sequence import Sequence
from ..engine.sizing import Sizes, choose_sizes
from ..errors import InvalidRequestError
from ..settings import DraftModel, Settings
from .acceptance import AcceptanceStats
from .base import Draft, DraftBudget, can_rewind, draft_limit
from .draft_runner import DraftRunner

# The draft model's own probability says much about a token. Kinds are split at these.
_KIND_LOGPROBS = [math.log(probability) for probability in (0.2, 0.4, 0.6, 0.8, 0.95)]
_PRIORS = (0.3, 0.45, 0.6, 0.75, 0.88, 0.96)
_OVERALL_PRIOR = (0.7,)
# How long a reply is expected to go on, when deciding whether to read its prompt.
_EXPECTED_TOKENS = 128
# Both caches are sized from the same free memory, and the target's needs most of it.
_MEMORY_DIVISOR = 6


@dataclass
class _Drafting:
    sample: Draftable
    seq: Sequence
    record: AcceptanceStats
    limit: int


class DraftModelProposer:
    is_cheap = False

    def __init__(self, runner: DraftRunner, target_vocab_size: int) -> None:
        self.runner = runner
        self._target_vocab_size = target_vocab_size
        self._records: dict[int, AcceptanceStats] = {}
        self._overall = AcceptanceStats(_OVERALL_PRIOR)
        """For a token that is not yet drafted, and so of no known kind."""

    def propose(self, samples: abc.Sequence[Draftable], budget: DraftBudget) -> list[Draft]:
        for sample in samples:
            record = self._records.setdefault(sample.id, AcceptanceStats(_PRIORS))
            for hit in record.begin(sample.tokens):
                self._overall.count(0, hit)
        self.runner.cost.fade()
        if self._round_pays([1.0] * len(samples), budget, budget.tokens_per_second):
            self._draft(self._prepare(samples, budget), budget)
        else:
            self._overall.fade()
        return [self._records[sample.id].latest for sample in samples]

    def release(self, sample: Draftable) -> None:
        self._records.pop(sample.id, None)
        self.runner.release(sample.id)

    def free_memory(self) -> None:
        self.runner.free_memory()

    def _round_pays(
        self, accept_probs: abc.Sequence[float], budget: DraftBudget, rate: float
    ) -> bool:
        """Whether one more token, on drafts that have these chances so far, is worth its time."""
        accepted = self._overall.rates[0]
        gain = sum(chance * accepted - budget.min_accept_prob for chance in accept_probs)
        return bool(accept_probs) and gain > self.runner.cost.seconds(len(accept_probs)) * rate

    def _prepare(self, samples: abc.Sequence[Draftable], budget: DraftBudget) -> list[_Drafting]:
        wanted = {sample.id for sample in samples}
        drafting = []
        for sample in samples:
            length = len(sample.tokens)
            limit = min(draft_limit(sample, budget), self.runner.limits.max_model_len - length)
            seq = self.runner.reserve(sample, limit, wanted) if limit > 0 else None
            if seq is None:
                continue
            # Reading a long prompt must be won back, at about a third of the time to come.
            to_come = min(
                sample.max_length - length, max(length - sample.prompt_length, _EXPECTED_TOKENS)
            )
            reading = (
                self.runner.cost.seconds(length - seq.num_computed_tokens)
                * budget.tokens_per_second
            )
            if reading <= max(to_come / 3, len(samples)):
                drafting.append(_Drafting(sample, seq, self._records[sample.id], limit))
        return drafting

    def _draft(self, drafting: list[_Drafting], budget: DraftBudget) -> None:
        predictions = self.runner.catch_up([entry.seq for entry in drafting])
        samples = len(drafting)
        spent = expected = 0.0
        while True:
            going_on = []
            for entry, (token, logprob) in zip(drafting, predictions, strict=True):
                if token < self._target_vocab_size:
                    chance = entry.record.add(token, bisect_right(_KIND_LOGPROBS, logprob))
                    expected += chance
                    useful = chance * self._overall.rates[0] > budget.min_accept_prob
                    if useful and len(entry.record.latest.tokens) < entry.limit:
                        going_on.append(entry)
            # The better the drafts so far, the more a moment of the engine's time is worth.
            spent += self.runner.cost.seconds(len(drafting)) * budget.tokens_per_second
            rate = budget.tokens_per_second * (samples + expected) / (samples + spent or 1)
            drafting = going_on
            if not self._round_pays(
                [e.record.latest.accept_probs[-1] for e in drafting], budget, rate
            ):
                return
            predictions = self.runner.predict([_next_row(entry) for entry in drafting])


def _next_row(entry: _Drafting) -> ScheduledSeq:
    draft = entry.record.latest.tokens
    return ScheduledSeq(entry.seq, len(entry.sample.tokens) + len(draft) - 1, draft[-1:], 1)


def load_draft_model(
    source: DraftModel, target: LoadedModel, sizes: Sizes, settings: Settings
) -> DraftModelProposer:
    own = Settings(
        device=target.model.ops.device,
        backend=settings.backend,
        quantize=source.quantize,
        revision=source.revision,
        token=settings.token,
        trust_remote_code=settings.trust_remote_code,
        max_running=sizes.step.max_num_seqs,
        max_batch_tokens=sizes.step.max_num_batched_tokens,
    )
    small = load_model(source.model, own)
    _check_vocabularies(small, target)
    if not can_rewind(small.model):
        raise InvalidRequestError(
            f"{small.info.name} cannot draft: the state of its recurrent layers cannot be rewound."
        )
    own_sizes = choose_sizes(small.model, min(small.info.context, sizes.step.max_model_len), own)
    pages = min(max(own_sizes.max_pages // _MEMORY_DIVISOR, 1), sizes.max_pages)
    own_sizes = dataclasses.replace(own_sizes, max_pages=pages, idle_pages=sizes.idle_pages)
    runner = DraftRunner(small.model, own_sizes, settings)
    return DraftModelProposer(runner, target.model.vocab_size)


def _check_vocabularies(small: LoadedModel, target: LoadedModel) -> None:
    """Sizes of one family differ in a few added tokens, which only makes those hard to draft."""
    ours, theirs = small.tokenizer.get_vocab(), target.tokenizer.get_vocab()
    differing = len({token_id for _, token_id in ours.items() ^ theirs.items()})
    if differing > len(theirs) // 200:
        raise InvalidRequestError(
            f"The draft model {small.info.name} has another vocabulary than {target.info.name}: "
            f"{differing:,} token ids differ. Choose a small model of the same family."
        )
