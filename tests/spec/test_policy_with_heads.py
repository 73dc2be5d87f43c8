"""The policy with a head on simulated machines: it gains what it can, and never loses much."""

import math
import random
from types import SimpleNamespace

import pytest

from inproc_llm.engine.drafter import DraftContext
from inproc_llm.engine.runner.step_output import SpeculatedDraft
from inproc_llm.spec.policy import Policy
from tests.spec.test_policy import MACHINES, Sample

# For each kind of head: its block, and what a pass costs beside the target's on as many rows.
HEADS = {"EAGLE-3": (0, 0.08), "DFlash": (16, 0.2)}


class Step:
    def __init__(self, live, plan):
        self.drafts = {sample: len(plan.drafts.get(sample, ())) for sample in live}
        self.speculated = [s for s in live if plan.num_passes and s not in plan.not_speculated]
        self.num_tokens = len(live) + sum(self.drafts.values())
        self.num_passes = plan.num_passes if self.speculated else 0
        self.speculated_slots, self.speculator_follows = self.speculated, False
        self.output, self.discarded = self, set()

    def num_pending(self, sample):
        return 1 + self.drafts[sample]


def guess(sample, length, right, rng):
    """A draft whose own probabilities say something, but not all, about which tokens are right."""
    token_ids, logprobs = [], []
    for token in sample.whole[len(sample.tokens) :][:length]:
        hit = rng.random() < right
        token_ids.append(token if hit else -1)
        logprobs.append(math.log(rng.betavariate(3, 1) if hit else rng.betavariate(1.5, 2)))
    return SpeculatedDraft(token_ids, logprobs)


def speed_up(machine, head, batch, right, overlaps):
    """Against no drafts, while the batch is whole. `right` is the chance of each draft token."""
    (block_size, share), seconds, rng = HEADS[head], MACHINES[machine], random.Random(0)
    speculator = SimpleNamespace(
        block_size=block_size, aux_layers=(1,), max_context=10**6, max_draft_tokens=8
    )
    # The first guess at the cost, from the weights' sizes, leaves out sampling and launches.
    policy = Policy([], None, speculator, 0.7 * share)
    live = [Sample(id, [rng.randrange(300) for _ in range(6000)]) for id in range(batch)]
    for sample in live:
        sample.max_length = 6000
    prompts = SimpleNamespace(
        num_tokens=400, num_passes=0, speculated_slots=(), speculator_follows=1
    )
    policy.observe(prompts, seconds(400))
    on_device, in_flight, total = {}, None, 0.0
    for _ in range(600):
        plan = policy.plan(DraftContext(live, 256, 0, in_flight))
        launched = None if plan.wait else Step(live, plan)
        step, in_flight = (in_flight, launched) if overlaps else (launched, None)
        if step is None:
            continue
        seqs = len(step.speculated)
        passes = (1, seqs * block_size) if block_size else (step.num_passes, seqs)
        cost = seconds(step.num_tokens) + bool(seqs) * share * passes[0] * seconds(passes[1])
        total += cost
        for sample, length in step.drafts.items():
            draft = on_device[sample].token_ids[:length] if length else []
            accepted = [*draft, -1].index(-1)
            sample.tokens += sample.whole[len(sample.tokens) :][: accepted + 1]
        on_device = {s: guess(s, step.num_passes, right, rng) for s in step.speculated}
        policy.receive(on_device)
        policy.observe(step, cost * rng.lognormvariate(0, 0.1))
    return sum(len(sample.tokens) - 401 for sample in live) / batch * seconds(batch) / total


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize(
    ("machine", "batch", "right", "overlaps"),
    [
        ("cpu", 1, 0, False),
        ("cpu", 32, 0.85, False),
        ("gpu", 4, 0, True),
        ("experts", 4, 0.3, True),
        ("compute-bound", 1, 0.85, False),
    ],
)
def test_a_head_that_does_not_pay_costs_little(head, machine, batch, right, overlaps):
    assert speed_up(machine, head, batch, right, overlaps) > 0.98


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize(
    ("machine", "batch", "right", "overlaps"),
    [("cpu", 1, 0.55, False), ("gpu", 1, 0.85, True), ("gpu", 32, 0.85, True)],
)
def test_the_length_that_is_chosen_is_about_the_best(head, machine, batch, right, overlaps):
    (block_size, share), seconds = HEADS[head], MACHINES[machine]

    def at(length):
        drafting = seconds(batch * block_size) if block_size else length * seconds(batch)
        tokens = sum(right**count for count in range(length + 1))
        return tokens * seconds(batch) / (seconds(batch * (length + 1)) + share * drafting)

    assert speed_up(machine, head, batch, right, overlaps) > 0.9 * max(map(at, range(1, 9))) > 1.2
