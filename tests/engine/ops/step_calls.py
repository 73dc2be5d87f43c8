"""Trials of the operations around the model, for each back end to match the reference on."""

import torch

from benchmarks.gpu.step_shapes import step_calls
from inproc_llm.engine.ops.cuda.head_trials import HeadTrials

STEP_CALLS = [
    *("scatter", "fill_rows", "prepare_inputs", "verify", "append_drafts"),
    *("edit_logits", "sample", "logprobs"),
    *("spread_logits", "prepare_context", "prepare_pass", "prepare_picks"),
]


def step_trials(name, vocab_size, max_seqs, dtype=torch.float32):
    calls = step_calls(vocab_size, 1, max_seqs, dtype, torch.device("cpu"))
    trials = [
        trial
        for own, arguments in calls
        if own == name
        for trial in getattr(HeadTrials(), name)(*arguments)
    ]
    assert trials
    return trials


def assert_same_effects(operation, reference, arguments):
    """The same results, and the same left in the arguments."""

    def effects(function):
        own = [x.clone() if isinstance(x, torch.Tensor) else x for x in arguments]
        return function(*own), own

    torch.testing.assert_close(effects(operation), effects(reference), atol=1e-5, rtol=1e-5)
