from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from inproc_llm.spec.base import DraftBudget
from inproc_llm.spec.ngram import NgramProposer, RecentOutputs
from inproc_llm.spec.token_index import TokenIndex

FIXED = DraftBudget(longest=4, min_accept_prob=0)


def sample(tokens, id=0, prompt_length=None):
    length = len(tokens) if prompt_length is None else prompt_length
    return SimpleNamespace(id=id, tokens=tokens, prompt_length=length, max_length=10**6)


def draft(lookup, sample):
    return lookup.propose([sample], FIXED)[0].tokens


@given(st.lists(st.integers(0, 2), min_size=1, max_size=25))
def test_the_index_finds_the_longest_and_latest_match_as_it_grows(tokens):
    grown = []
    index = TokenIndex(grown)
    for token in tokens:
        grown.append(token)
        index.catch_up(1)
        matches = [
            (length, end)
            for end in range(1, len(grown))
            for length in range(1, end + 1)
            if grown[end - length : end] == grown[-length:]
        ]
        assert index.longest_match(grown) == max(matches, default=(0, 0))


def test_the_longest_match_beats_a_later_one():
    assert draft(NgramProposer(), sample([1, 2, 3, 50, 51, 52, 53, 9, 2, 3, 60, 1, 2, 3])) == [
        50,
        51,
        52,
        53,
    ]


def test_a_repeating_run_is_continued():
    assert draft(NgramProposer(), sample([9, 1, 2, 1, 2])) == [1, 2, 1, 2]


def test_recent_outputs_are_copied_up_to_their_end_until_memory_is_freed():
    lookup = NgramProposer()
    lookup.release(sample([1, 2, 3, 4, 70, 71, 72], prompt_length=4))
    lookup.release(sample([5, 6, 7, 8, 9], prompt_length=2))
    assert draft(lookup, sample([1, 2, 3, 4, 70], id=1)) == [71, 72]
    lookup.free_memory()
    assert draft(lookup, sample([1, 2, 3, 4, 70], id=2)) == []


def test_the_store_is_bounded_and_keeps_the_latest():
    store = RecentOutputs(capacity=100)
    for start in range(0, 3000, 30):
        store.add(range(start, start + 30))
    store.add(range(5000, 5400))
    assert sum(len(index.tokens) for index in store.indexes) <= 100
    store.indexes[0].catch_up(100)
    assert store.indexes[0].longest_match([5390, 5391, 5392])[0] == 3


class CountingList(list):
    reads = 0

    def __getitem__(self, place):
        found = super().__getitem__(place)
        self.reads += len(found) if isinstance(place, slice) else 1
        return found


def test_a_step_reads_no_more_of_a_long_context_than_of_a_short_one():
    def reads_in_50_steps(context):
        tokens = CountingList(n * n % 7 for n in range(context))
        lookup, state = NgramProposer(), sample(tokens)
        for _ in range(40):  # Enough to index either.
            draft(lookup, state)
        tokens.reads = 0
        for step in range(50):
            tokens.append(step % 5)
            draft(lookup, state)
        return tokens.reads

    assert reads_in_50_steps(70_000) <= reads_in_50_steps(700)


def test_a_long_prompt_is_indexed_a_little_in_each_step_also_for_several_samples():
    def reads_in_a_step(context):
        lookup = NgramProposer()
        samples = [sample(CountingList([*range(context), 7, 8]), id) for id in range(4)]
        lookup.propose(samples, FIXED)
        reads = sum(one.tokens.reads for one in samples)
        for _ in range(200):
            drafts = lookup.propose(samples, FIXED)
        assert [found.tokens for found in drafts] == [[9, 10, 11, 12]] * 4
        return reads

    assert reads_in_a_step(100_000) == reads_in_a_step(5000) < 5000
