"""The policy on simulated machines, where time is a known function of a step's rows."""

import math
import random
from types import SimpleNamespace

import pytest

from inproc_llm.engine.drafter import DraftContext
from inproc_llm.spec.cost import StepCost
from inproc_llm.spec.custom import CustomProposer
from inproc_llm.spec.ngram import NgramProposer
from inproc_llm.spec.policy import Policy

MACHINES = {
    "cpu": lambda rows: math.hypot(24, 2 * rows),
    "gpu": lambda rows: math.hypot(4, 0.013 * rows),
    "experts": lambda rows: 10 + 12 * rows**0.8,
    "compute-bound": lambda rows: 1 + 10 * rows,
}


def texts(count, copied, seed=0):
    """A prompt, then an output that copies it with the chance `copied` for each token."""
    rng = random.Random(seed)
    for _ in range(count):
        prompt = [rng.randrange(300) for _ in range(400)]
        yield prompt + [token if rng.random() < copied else rng.randrange(300) for token in prompt]


class Sample:
    def __init__(self, id, whole):
        self.id, self.whole, self.tokens = id, whole, whole[:401]
        self.prompt_length, self.max_length = 400, 800


class Step:
    """What the policy sees of a step. `drafts` has an entry for each sample in it."""

    num_passes = 0

    def __init__(self, drafts):
        self.drafts = drafts
        self.num_tokens = sum(1 + len(draft) for draft in drafts.values())
        self.output, self.speculated, self.discarded = self, {}, set()

    def host_draft(self, sample):
        return self.drafts[sample]

    def num_pending(self, sample):
        return 1 + len(self.drafts[sample])


def simulate(machine, wholes, source=None, overlaps=False):
    """The steps that decode `wholes`, with noisy timings, and whether each overlapped the last."""
    policy, rng = Policy([source or NgramProposer()], None), random.Random(1)
    live = [Sample(id, whole) for id, whole in enumerate(wholes)]
    policy.observe(SimpleNamespace(num_tokens=400, num_passes=0), MACHINES[machine](400))
    steps, in_flight = [], None
    while live:
        plan, launched = policy.plan(DraftContext(live, 256, 0, in_flight)), None
        if not plan.wait:
            launched = Step({sample: plan.drafts.get(sample, []) for sample in live})
            steps.append((launched, in_flight is not None))
        finished, in_flight = (in_flight, launched) if overlaps else (launched, None)
        if finished is not None:
            seconds = MACHINES[machine](finished.num_tokens)
            policy.observe(finished, seconds * rng.lognormvariate(0, 0.1))
            for sample, draft in finished.drafts.items():
                for drafted, token in zip(
                    [*draft, None], sample.whole[len(sample.tokens) :], strict=False
                ):
                    sample.tokens.append(token)
                    if token != drafted:
                        break
            live = [sample for sample in live if len(sample.tokens) < 800]
    return steps


def speed_up(machine, wholes, source=None, overlaps=False):
    """Against no drafts. Where steps can overlap, one that does not takes a fifth longer."""
    seconds, steps = MACHINES[machine], simulate(machine, wholes, source, overlaps)
    total = sum(
        seconds(step.num_tokens) * (1.2 if overlaps and not overlapped else 1)
        for step, overlapped in steps
    )
    return 399 * seconds(len(wholes)) / total


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("batch", [1, 4, 32])
@pytest.mark.parametrize("copied", [0, 0.5, 0.97])
def test_drafting_is_never_a_slowdown(machine, batch, copied, overlaps):
    assert speed_up(machine, list(texts(batch, copied)), overlaps=overlaps) > 0.97


@pytest.mark.parametrize(("machine", "batch", "least"), [("cpu", 1, 4), ("gpu", 32, 3)])
def test_copying_is_much_faster_where_rows_are_cheap(machine, batch, least):
    assert speed_up(machine, list(texts(batch, 0.97))) > least


def test_a_large_batch_is_only_sampled_until_drafts_begin_to_pay():
    asked = []

    class Counting(NgramProposer):
        def propose(self, seqs, budget):
            asked.append(len(seqs))
            return super().propose(seqs, budget)

    # Each output is fresh for 200 tokens, and then copies its prompt.
    wholes = [whole[:600] + whole[:200] for whole in texts(64, 0)]
    assert speed_up("gpu", wholes, Counting()) > 1.3
    assert asked[:10] == [64] + [16] * 9 and 64 in asked[10:]


def test_under_overlap_steps_are_waited_for_only_where_that_pays():
    assert speed_up("gpu", list(texts(4, 0.97)), overlaps=True) > 5
    steps = simulate("gpu", list(texts(4, 0.3)), overlaps=True)
    assert sum(overlapped for _, overlapped in steps) > 0.95 * len(steps)


def test_under_overlap_the_policy_probes_where_drafts_seem_not_to_pay():
    policy, live = Policy([NgramProposer()], None), [Sample(n, [1, 2, 3] * 300) for n in range(32)]
    in_flight, probes = Step({sample: [] for sample in live}), []
    policy._cost.relative = lambda rows: rows
    for number in range(200):
        plan = policy.plan(DraftContext(live, 256, 0, in_flight))
        assert not plan.wait
        probes += [number] * bool(plan.drafts)
        policy.observe(in_flight, 1.0)
    assert probes == [64, 128, 192]


def test_a_proposer_that_starts_badly_is_rested_and_then_tried_again():
    whole = next(texts(1, 0))
    asked_at = []

    class LateBloomer:
        def propose(self, requests):
            length = len(requests[0].tokens)
            asked_at.append(length)
            return [whole[length:] if length > 600 else [300] * 8]

    assert speed_up("experts", [whole], CustomProposer(LateBloomer(), 301)) > 1.05
    assert sum(length <= 600 for length in asked_at) < 60


@pytest.mark.parametrize("machine", ["cpu", "gpu", "compute-bound"])
def test_the_cost_of_wider_steps_is_learnt_through_drift_and_outliers(machine):
    cost, rng, seconds = StepCost(), random.Random(0), MACHINES[machine]
    for step in range(300):
        rows = rng.choice([1, 2, 4, 8, 16, 64, 512])
        cost.observe(rows, seconds(rows) * (1 + step / 100) * (30 if step % 17 == 0 else 1))
    for rows in (4, 16, 256):
        expected = seconds(rows) / seconds(1)
        assert cost.relative(rows) / cost.relative(1) == pytest.approx(expected, rel=0.4)


@pytest.mark.parametrize("share", [0.05, 0.35])
def test_the_cost_of_a_speculators_pass_is_learnt_from_whole_steps(share):
    cost, rng, seconds = StepCost(draft_share=0.15), random.Random(0), MACHINES["gpu"]
    for _ in range(200):
        rows, passes = rng.randint(1, 8), rng.randint(1, 6)
        taken = seconds(rows) + share * passes * seconds(2)
        cost.observe(rows, taken * rng.lognormvariate(0, 0.03), ((passes, 2),))
    assert cost.draft_share == pytest.approx(share, rel=0.3)


@pytest.mark.parametrize(
    ("batch", "share", "drafts"), [(1, 0.1, True), (200, 0.1, False), (1, 1, False)]
)
def test_a_speculator_is_asked_for_drafts_only_where_they_pay(batch, share, drafts):
    speculator = SimpleNamespace(block_size=0, aux_layers=(), max_context=10**6, max_draft_tokens=8)
    live = [Sample(id, whole) for id, whole in enumerate(texts(batch, 0))]
    plan = Policy([], None, speculator, share).plan(DraftContext(live, 256, 0))
    assert plan.num_passes >= 2 if drafts else plan.num_passes <= (batch == 1)
