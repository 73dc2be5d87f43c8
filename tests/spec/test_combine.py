"""Combined chances are those of Bayes' rule for two guessers who err independently."""

import random

import pytest

from inproc_llm.spec.base import Draft
from inproc_llm.spec.combine import combine


def test_where_two_guesses_differ_each_gets_its_share_of_such_cases():
    rng = random.Random(0)
    cases = [(rng.random() < 0.7, rng.random() < 0.4) for _ in range(40_000)]
    differing = [first for first, second in cases if not (first and second)]
    tokens, (chance,) = combine(Draft([1], [0.7]), Draft([2], [0.4]))
    assert (tokens, chance) == ([1], pytest.approx(sum(differing) / len(differing), abs=0.01))


def test_agreement_raises_the_whole_of_the_better_draft():
    lookup, head = Draft([5, 6, 7, 8], [0.5, 0.4, 0.3, 0.2]), Draft([5, 6], [0.6, 0.3])
    for pair in ((lookup, head), (head, lookup)):
        assert combine(*pair) == ([5, 6, 7, 8], pytest.approx([0.8, 0.72, 0.54, 0.36]))


def test_certain_and_hopeless_guesses_divide_by_no_zero():
    tokens, chances = combine(Draft([1, 2], [1.0, 1.0]), Draft([3, 4, 5], [1.0, 0.0, 0.0]))
    assert (tokens, chances) == ([1, 2], pytest.approx([0.5, 0.5], abs=0.01))
