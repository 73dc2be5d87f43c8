"""Trained heads as `Speculator`s.

After each step a head makes its keys and values from the target's states, for all the step's rows.
Those of rejected rows lie past the sequence's end, and are written again. So its cache is whole
whether or not it drafts, and it can start again at any step.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..engine.loader.heads import LoadedHead
from ..engine.models.heads.base import Head
from ..engine.models.heads.dflash import DFlashHead
from ..engine.models.heads.eagle import AutoregressiveHead
from ..engine.ops import request_table as rt
from ..engine.ops.replay import Replayer, Stage
from ..engine.ops.types import ForwardBatch
from ..engine.runner.speculator import SpeculatorContext, SpeculatorStages
from ..engine.scheduler.output import SchedulerOutput
from ..errors import InvalidRequestError
from .draft_model import MAX_PASSES, draft_from


class HeadSpeculator:
    def __init__(self, loaded: LoadedHead, max_context: int, draft_tokens: int | None) -> None:
        self.model = head = loaded.head
        self.identity, self.max_context = loaded.identity, max_context
        self.aux_layers: Sequence[int] = head.aux_layers
        self.block_size, self.lookahead = 0, 1
        most = draft_tokens or MAX_PASSES
        if isinstance(head, DFlashHead):
            self.block_size, self.lookahead = head.config.block_size, 0
            most = self.block_size - (not head.config.sample_from_anchor)
        if (draft_tokens or 0) > most:
            raise InvalidRequestError(
                f"draft_tokens={draft_tokens} is more than the {most} that this head's block holds."
            )
        self.max_draft_tokens = draft_tokens or most
        self.bytes_of_a_pass = _bytes_of_a_pass(head)

    def build(self, context: SpeculatorContext) -> SpeculatorStages:
        if isinstance(self.model, DFlashHead):
            return _BlockStages(self.model, context, self.max_draft_tokens)
        assert isinstance(self.model, AutoregressiveHead)
        return _TokenStages(self.model, context)


def _bytes_of_a_pass(head: Head) -> int:
    """Of the embedding it reads one row, and the output matrix may be the target's."""
    tensors = {id(tensor): tensor for tensor in head.weights.tensors}
    tensors.pop(id(head.vocabulary.embedding.data), None)
    tensors[id(head.vocabulary.lm_head.data)] = head.vocabulary.lm_head.data
    return sum(tensor.nbytes for tensor in tensors.values())


class _Buffers:
    """The runner's fixed tensors as a head sees them, and the calls that lay out its rows."""

    def __init__(self, head: Head, context: SpeculatorContext, most_rows: int) -> None:
        self.head, self.context = head, context
        self._slots = context.inputs.draft_schedule[rt.SLOTS, : context.limits.max_num_seqs]
        self._ends, self._rows = (
            torch.zeros(size, dtype=torch.int32, device=head.ops.device)
            for size in (len(context.inputs.table), most_rows)
        )
        self._ids = torch.zeros_like(self._rows[:, None])
        self._logprobs = torch.zeros_like(self._ids, dtype=torch.float32)

    @property
    def cache(self) -> Sequence[Tensor]:
        return self.context.cache[-len(self.head.layers) :]

    def new(self, rows: int, width: int) -> Tensor:
        ops = self.head.ops
        return torch.empty(rows, width, dtype=ops.activation_dtype, device=ops.device)

    def aux_hidden_states(self, rows: int) -> list[Tensor]:
        return [self.context.aux_hidden_states[layer][:rows] for layer in self.head.aux_layers]

    def prepare_context(self, rows: int) -> tuple[Tensor, ...]:
        inputs, verified = self.context.inputs, self.context.outputs.token_ids
        return self.head.ops.prepare_context(
            inputs.prompt_ids[:rows], verified, inputs.schedule, inputs.table, self._ends
        )

    def prepare_pass(
        self, rows: int, block_size: int, mask_token: int, lag: int
    ) -> tuple[ForwardBatch, Tensor]:
        table = self.context.inputs.table
        *by_token, state_rows, starts, seq_lens, kv_indptr = self.head.ops.prepare_pass(
            self._rows[:rows], self._slots, table, self._ends, block_size, mask_token, lag
        )
        token_ids, positions, slot_mapping = by_token
        by_sequence = starts, seq_lens, self._slots, kv_indptr, table.view(-1)
        return ForwardBatch(token_ids, positions, slot_mapping, *by_sequence), state_rows

    def prepare_picks(self, rows: int, places: int, block_size: int) -> tuple[Tensor, ...]:
        table = self.context.inputs.table
        return self.head.ops.prepare_picks(
            self._rows[:rows], self._slots, table, places, block_size
        )

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head.ops.linear(hidden, self.head.vocabulary.lm_head)

    def pick(self, logits: Tensor, settings: Tensor, bias: Tensor | None = None) -> None:
        """Sampling takes its noise by token id, so the logits get the target's columns first."""
        ops, columns, rows = self.head.ops, self.head.vocabulary.columns, len(logits)
        if bias is not None or columns is not None:
            logits = ops.spread_logits(logits, bias, columns)
        draft_from(ops, logits, settings, self.context, self._ids[:rows], self._logprobs[:rows])


class _TokenStages:
    """A pass for each draft token. `states` has a row for each sequence, and then the step's."""

    def __init__(self, head: AutoregressiveHead, context: SpeculatorContext) -> None:
        seqs, tokens = context.limits.max_num_seqs, context.limits.max_num_batched_tokens
        buffers = _Buffers(head, context, seqs)
        states = buffers.new(seqs + tokens, head.hidden_size).zero_()
        self._store = Stage(partial(_store_pairs, head, buffers, states[seqs:]), tokens)
        self._pass = Stage(partial(_draft_token, head, buffers, states), seqs)
        self.all = (self._store, self._pass)

    def before_forward(self, replayer: Replayer, step: SchedulerOutput) -> None:
        pass

    def after_sampling(self, replayer: Replayer, step: SchedulerOutput) -> None:
        passes = [(self._pass, len(step.speculated_slots))] * step.num_passes
        _run(replayer, [(self._store, step.num_tokens), *passes])


def _store_pairs(head: AutoregressiveHead, buffers: _Buffers, states: Tensor, rows: int) -> None:
    next_ids, positions, slot_mapping = buffers.prepare_context(rows)
    own = head.states_of(buffers.aux_hidden_states(rows))
    head.ops.copy(states[:rows], own)
    head.store(own, next_ids, positions, slot_mapping, buffers.cache[0])


def _draft_token(head: AutoregressiveHead, buffers: _Buffers, states: Tensor, rows: int) -> None:
    batch, state_rows = buffers.prepare_pass(rows, 1, 0, lag=1)
    hidden, own = head.forward(head.ops.gather_rows(states, state_rows), batch, buffers.cache[0])
    head.ops.copy(states[:rows], own)
    buffers.pick(buffers.logits(hidden), buffers.prepare_picks(rows, 1, 1)[0])


class _BlockStages:
    """One pass, and one product with the output matrix for the rows whose tokens are wanted.

    DFlash samples them all at once. DSpark keeps the logits, and samples a token at a time.
    """

    def __init__(self, head: DFlashHead, context: SpeculatorContext, places: int) -> None:
        limits, self._block_size = context.limits, head.config.block_size
        block_rows, picks = limits.max_num_seqs * self._block_size, limits.max_num_logits
        buffers = _Buffers(head, context, max(block_rows, picks))
        hidden = buffers.new(block_rows, head.hidden_size).zero_()
        drafting = hidden[0 if head.config.sample_from_anchor else 1 :]
        logits = (
            buffers.new(picks, head.config.draft_vocab_size) if head.config.markov_rank else None
        )
        self._store = Stage(partial(_store_context, head, buffers), limits.max_num_batched_tokens)
        self._pass = Stage(partial(_run_blocks, head, buffers, hidden), block_rows)
        self._project = Stage(partial(_project, head, buffers, drafting, places, logits), picks)
        self._in_turn = []
        if logits is not None:
            self._in_turn = [Stage(partial(_pick_next, head, buffers, logits), limits.max_num_seqs)]
        self.all = (self._store, self._pass, self._project, *self._in_turn)

    def before_forward(self, replayer: Replayer, step: SchedulerOutput) -> None:
        pass

    def after_sampling(self, replayer: Replayer, step: SchedulerOutput) -> None:
        stages = [(self._store, step.num_tokens)]
        if seqs := len(step.speculated_slots):
            stages += [
                (self._pass, seqs * self._block_size),
                (self._project, seqs * step.num_passes),
            ]
            stages += [(stage, seqs) for stage in self._in_turn] * step.num_passes
        _run(replayer, stages)


def _store_context(head: DFlashHead, buffers: _Buffers, rows: int) -> None:
    _, positions, slot_mapping = buffers.prepare_context(rows)
    head.store(buffers.aux_hidden_states(rows), positions, slot_mapping, buffers.cache)


def _run_blocks(head: DFlashHead, buffers: _Buffers, hidden: Tensor, rows: int) -> None:
    batch, _ = buffers.prepare_pass(rows, head.config.block_size, head.config.mask_token_id, lag=0)
    head.ops.copy(hidden[:rows], head.forward(batch, buffers.cache))


def _project(
    head: DFlashHead, buffers: _Buffers, hidden: Tensor, places: int, kept: Tensor | None, rows: int
) -> None:
    settings, _, block_rows, _ = buffers.prepare_picks(rows, places, head.config.block_size)
    logits = buffers.logits(head.ops.gather_rows(hidden, block_rows))
    if kept is None:
        buffers.pick(logits, settings)
    else:
        head.ops.copy(kept[:rows], logits)


def _pick_next(head: DFlashHead, buffers: _Buffers, logits: Tensor, rows: int) -> None:
    settings, newest, _, pick_rows = buffers.prepare_picks(rows, 1, head.config.block_size)
    buffers.pick(head.ops.gather_rows(logits, pick_rows), settings, head.markov_bias(newest))


def _run(replayer: Replayer, stages: Sequence[tuple[Stage, int]]) -> None:
    replayer.run([(stage, replayer.padded(stage, rows)) for stage, rows in stages])
