"""Calls of the operations around the model, as the engine makes them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from inproc_llm.engine.ops import request_table as rt
from inproc_llm.engine.ops.cuda.step_trials import pack_settings
from inproc_llm.engine.ops.request_table import SampleRow


def step_calls(
    vocab_size: int, seqs: int, max_seqs: int, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """The operations around the model, in each form that the engine calls.

    Every sequence decodes one token, with a penalty, a mask and five alternatives.
    """

    def words(*size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.int32, device=device)

    row = SampleRow(0.6, 0.95, 0, 20, position=9, presence_penalty=1, flags=rt.HAS_COUNTS)
    rows = [row._replace(slot=slot, num_logprobs=5) for slot in range(seqs + 1)]
    table = words(seqs + 1, rt.PAGE_TABLE + 2560)
    table[:, : rt.SAMPLE_ROW_WORDS] = pack_settings(rows, device)
    settings, tokens = pack_settings(rows[1:], device), words(seqs)
    counting = list(range(seqs + 1))
    spare = max_seqs - seqs
    totals = counting + counting[-1:] * spare
    slots, starts = counting[1:] + [0] * (spare + 1), [rt.DECODING] * len(totals)
    schedule = torch.tensor([totals, totals, slots, starts], dtype=torch.int32, device=device)
    token_state, updates = words(2 * seqs + 2, vocab_size), words(rt.LIST_START + 3)
    logits = 3 * torch.randn(seqs, vocab_size, dtype=dtype, device=device)
    scores, floors = logits.float(), words(seqs).float()
    masks = (words(seqs, -(-vocab_size // 32)) - 2, words(seqs, 2))
    entries = min(33, vocab_size)
    reported = (tokens, settings, words(seqs, entries), words(seqs, entries).float())

    yield "scatter", (updates, table)
    yield "fill_rows", (updates, token_state)
    yield "prepare_inputs", (tokens, schedule, table, words(seqs), settings.clone(), vocab_size)
    for state in (None, token_state):
        yield "edit_logits", (logits, settings, table, state, *masks)
        yield "verify", (tokens, schedule, table.clone(), state, words(seqs))
    yield "sample", (logits, settings, floors)
    yield "sample", (scores, settings, floors)
    for optional in ((None, None), (None, floors), (scores, floors)):
        yield "logprobs", (logits, *reported, *optional)
    drafts = (words(seqs, 8), words(seqs, 8).float())
    yield "append_drafts", (tokens, floors[:, None], settings, table.clone(), *drafts, vocab_size)

    # The engine pads its schedule so that each row is aligned, and kernels are compiled for that.
    ends, drafting = words(seqs + 1), schedule[rt.SLOTS, :-1].clone()
    columns = torch.arange(vocab_size + 3, dtype=torch.int32, device=device) % (vocab_size + 1) - 1
    for bias, mapping in ((None, columns), (logits, None), (logits, columns)):
        yield "spread_logits", (logits, bias, mapping)
    yield "prepare_context", (tokens, tokens, schedule, table, ends)
    for block_size, lag in ((1, 1), (16, 0)):
        yield "prepare_pass", (words(seqs * block_size), drafting, table, ends, block_size, 3, lag)
        yield "prepare_picks", (tokens, drafting, table, min(block_size, 2), block_size)
