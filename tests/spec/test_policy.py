"""The policy on simulated machines, where time is a known function of a step's rows."""

import math
import random
from types import SimpleNamespace

import pytest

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


def speed_up(machine, wholes, source=None):
    """Simulated decoding speed against no drafts, with noisy timings."""
    policy, rng, seconds = (
        Policy([source or NgramProposer()], None),
        random.Random(1),
        MACHINES[machine],
    )
    live = [
        SimpleNamespace(id=id, tokens=whole[:401], prompt_length=400, max_length=800, draft=[])
        for id, whole in enumerate(wholes)
    ]
    total = 0
    policy.observe(400, seconds(400))
    while live:
        policy.draft(live, 256, 0)
        rows = sum(1 + len(sample.draft) for sample in live)
        total += seconds(rows)
        policy.observe(rows, seconds(rows) * rng.lognormvariate(0, 0.1))
        for sample in live:
            for drafted in [*sample.draft, None]:
                sample.tokens.append(wholes[sample.id][len(sample.tokens)])
                if sample.tokens[-1] != drafted:
                    break
            sample.draft = []
        live = [sample for sample in live if len(sample.tokens) < 800]
    return 399 * seconds(len(wholes)) / total


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("batch", [1, 4, 32])
@pytest.mark.parametrize("copied", [0, 0.5, 0.97])
def test_drafting_is_never_a_slowdown(machine, batch, copied):
    assert speed_up(machine, list(texts(batch, copied))) > 0.97


@pytest.mark.parametrize(("machine", "batch", "least"), [("cpu", 1, 4), ("gpu", 32, 3)])
def test_copying_is_much_faster_where_rows_are_cheap(machine, batch, least):
    assert speed_up(machine, list(texts(batch, 0.97))) > least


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


def test_a_cost_that_is_not_measured_again_fades():
    cost = StepCost()
    cost.observe(1, 30.0)
    for _ in range(400):
        cost.fade()
    assert 0 < cost.seconds(1) < 1
