"""A small model of the target's vocabulary as a `Speculator`.

Its KV cache shares the target's page table, so admission, prefix hits and preemption need nothing
of their own. In return it has to run every token that the target runs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..engine.loader.load import LoadedModel, load_model
from ..engine.models.base import Model, is_hybrid
from ..engine.models.decoder import Decoder
from ..engine.ops import Ops
from ..engine.ops.replay import Replayer, Stage
from ..engine.runner.speculator import SpeculatorContext
from ..engine.scheduler.output import SchedulerOutput
from ..errors import InvalidRequestError
from ..settings import DraftModel, Settings

# Without a fixed length. A pass that is wasted costs far more than a row that is.
MAX_PASSES = 8


class DraftModelSpeculator:
    identity = ""
    block_size = lookahead = 0
    aux_layers: Sequence[int] = ()

    def __init__(self, source: DraftModel, target: LoadedModel, settings: Settings) -> None:
        own = Settings(
            device=target.model.ops.device,
            backend=settings.backend,
            quantize=source.quantize,
            revision=source.revision,
            token=settings.token,
            trust_remote_code=settings.trust_remote_code,
        )
        small = load_model(source.model, own)
        if not small.info.generates:
            raise InvalidRequestError(
                f"{small.info.name} cannot draft: it has no language-model head."
            )
        if small.adapter is not None:
            raise InvalidRequestError(
                f"{small.info.name} cannot draft: it is an adapter. Merge it into its base first."
            )
        _check_vocabularies(small, target)
        if is_hybrid(small.model):
            raise InvalidRequestError(
                f"{small.info.name} cannot draft: the state of its recurrent layers cannot be "
                "rewound."
            )
        self.model = small.model
        self.max_context = small.info.context
        self.max_draft_tokens = settings.draft_tokens or MAX_PASSES
        self.bytes_of_a_pass = small.model.weights.nbytes

    def build(self, context: SpeculatorContext) -> _Stages:
        return _Stages(self.model, self.max_context, context)


class _Stages:
    """Each pass runs a sequence's newest two tokens, and drafts one more.

    The first of the two is nearly free, and saves a pass of its own: when a whole draft has been
    accepted, its last token has not yet been run.
    """

    def __init__(self, model: Model, max_context: int, context: SpeculatorContext) -> None:
        ops, seqs = model.ops, context.limits.max_num_seqs
        hidden = torch.zeros(
            2 * seqs, model.hidden_size, dtype=ops.activation_dtype, device=ops.device
        )
        ids = torch.zeros(seqs, 1, dtype=torch.int32, device=ops.device)
        logprobs = torch.zeros_like(ids, dtype=torch.float32)
        most = context.limits.max_num_batched_tokens
        self._follow = Stage(partial(_forward, model, max_context, context, None), most)
        self._forward = Stage(partial(_forward, model, max_context, context, hidden), 2 * seqs)
        self._sample = Stage(partial(_sample, model, context, hidden, ids, logprobs), seqs)
        self.all = (self._follow, self._forward, self._sample)

    def before_forward(self, replayer: Replayer, step: SchedulerOutput) -> None:
        if step.speculator_follows:
            replayer.run([(self._follow, replayer.padded(self._follow, step.num_tokens))])

    def after_sampling(self, replayer: Replayer, step: SchedulerOutput) -> None:
        if num_seqs := len(step.speculated_slots):
            one_pass = ((self._forward, 2 * num_seqs), (self._sample, num_seqs))
            padded = [(stage, replayer.padded(stage, rows)) for stage, rows in one_pass]
            replayer.run(padded * step.num_passes)


def _forward(
    model: Model, max_context: int, context: SpeculatorContext, hidden: Tensor | None, rows: int
) -> None:
    """A drafting pass into `hidden`; or without that, the step's own tokens."""
    batch = context.inputs.prepare(model.ops, rows, model.vocab_size, drafting=hidden is not None)
    if not isinstance(model, Decoder):
        # It also runs tokens past its context, for which a table of learned positions has no row.
        batch = replace(batch, positions=batch.positions.clamp(max=max_context - 1))
    states = model.forward(batch, context.cache[-len(model.cache_specs) :])
    if hidden is not None:
        model.ops.copy(hidden[:rows], states)


def _sample(
    model: Model,
    context: SpeculatorContext,
    hidden: Tensor,
    ids: Tensor,
    logprobs: Tensor,
    rows: int,
) -> None:
    ops, inputs = model.ops, context.inputs
    logits = model.logits(ops.gather_rows(hidden, inputs.logits_indices[:rows]))
    draft_from(ops, logits, inputs.settings[:rows], context, ids[:rows], logprobs[:rows])


def draft_from(
    ops: Ops,
    logits: Tensor,
    settings: Tensor,
    context: SpeculatorContext,
    ids: Tensor,
    logprobs: Tensor,
) -> None:
    """Sample a draft token for each row. `ids` and `logprobs` are `[rows, 1]` of scratch.

    The noise is the target's own, so a close distribution mostly draws the same token.
    """
    tokens = ops.sample(logits, settings)
    ops.logprobs(logits, tokens, settings, ids, logprobs)
    drafts = (context.outputs.draft_ids, context.outputs.draft_logprobs)
    table = context.inputs.table
    ops.append_drafts(tokens, logprobs, settings, table, *drafts, context.target_vocab_size)


def _check_vocabularies(small: LoadedModel, target: LoadedModel) -> None:
    """Sizes of one family differ in a few added tokens, which only makes those hard to draft."""
    ours, theirs = small.tokenizer.get_vocab(), target.tokenizer.get_vocab()
    differing = len({token_id for _, token_id in ours.items() ^ theirs.items()})
    if differing > len(theirs) // 200:
        raise InvalidRequestError(
            f"The draft model {small.info.name} has another vocabulary than {target.info.name}: "
            f"{differing:,} token ids differ. Choose a small model of the same family."
        )
