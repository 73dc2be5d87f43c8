"""The scheduler drives a pretend model whose cache notes which prefix wrote each slot."""

import itertools
import subprocess
import sys

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from inproc_llm.engine.limits import PAGE_SIZE, StepLimits, pages_for
from inproc_llm.engine.scheduler.page_pool import PagePool
from inproc_llm.engine.scheduler.scheduler import Scheduler
from inproc_llm.engine.scheduler.sequence import Sequence, SequenceGroup
from inproc_llm.engine.types import EngineRequest
from inproc_llm.options import SamplingParams

STOP = 0
# Few letters in long runs, so that prompts share pages, and differ in a page's middle too.
PROMPTS = st.lists(
    st.tuples(st.integers(1, 2), st.sampled_from([1, 7, 15, 16, 16, 17])), min_size=1, max_size=3
).map(lambda runs: [token for token, count in runs for _ in range(count)])


def chained(state, token):
    return hash((state, token))


def continuation(tokens, count):
    """What the pretend model writes after `tokens`."""
    *_, state = itertools.accumulate(tokens, chained, initial=0)
    output = []
    for _ in range(count):
        output.append(state % 41)
        state = chained(state, output[-1])
    return output


class Scheduling(RuleBasedStateMachine):
    @initialize(
        pages=st.integers(2, 9),
        tokens=st.sampled_from([1, 3, 16, 23, 200]),
        sequences=st.integers(1, 5),
        spare_outputs=st.sampled_from([0, 3, 50]),
        prefix_cache=st.booleans(),
    )
    def create(self, pages, tokens, sequences, spare_outputs, prefix_cache):
        sequences = min(sequences, tokens)
        outputs = min(sequences + spare_outputs, tokens)
        self.limits = StepLimits(tokens, sequences, outputs, pages * PAGE_SIZE)
        self.pool = PagePool(pages, pages // 2, lambda wanted: wanted)
        self.scheduler = Scheduler(self.pool, self.limits, lambda wanted: wanted)
        self.prefix_cache = prefix_cache
        self.ids = itertools.count()
        self.open = []
        self.cache = {}

    @rule(prompt=PROMPTS, max_tokens=st.sampled_from([0, 1, 2, 20, 40]), n=st.integers(1, 3))
    def submit(self, prompt, max_tokens, n):
        prompt = prompt[: self.limits.max_model_len - 1]
        request = EngineRequest(
            prompt, SamplingParams(max_tokens=max_tokens, n=n), frozenset([STOP])
        )
        group = SequenceGroup(request, None, self.prefix_cache)
        for index in range(n):
            self.open.append(Sequence(group, index, next(self.ids), self.limits.max_model_len))
            self.scheduler.add(self.open[-1])

    @precondition(lambda self: self.open)
    @rule(which=st.integers(0, 20))
    def abort(self, which):
        self.remove(self.open[which % len(self.open)])

    @precondition(lambda self: self.open)
    @rule(count=st.integers(1, 6), right=st.integers(0, 20), wrong=st.integers(0, 20))
    def steps_with_drafts(self, count, right, wrong):
        for _ in range(count):
            for seq in self.scheduler.decoding():
                seq.draft = continuation(seq.tokens, right) + [99] * wrong
            plan = self.checked(self.scheduler.schedule())
            self.commit(plan, self.run(plan))

    @precondition(lambda self: self.open)
    @rule(count=st.integers(1, 20), abort=st.integers(0, 20))
    def overlapped_steps(self, count, abort):
        plan = self.checked(self.scheduler.schedule())
        sampled = self.run(plan)
        for turn in range(count):
            if turn == abort and self.open:
                self.abort(abort)
            ahead = self.scheduler.schedule_ahead(plan)
            sampled_ahead = self.run(ahead, sampled)
            self.commit(plan, sampled)
            plan, sampled = ahead, sampled_ahead
            if not plan:
                return
        self.commit(plan, sampled)

    @precondition(lambda self: self.open)
    @rule(keep_running=st.booleans(), shrink=st.booleans())
    def failed_step(self, keep_running, shrink):
        plan = self.checked(self.scheduler.schedule())
        for seq, start, token_ids, _ in plan:
            for position in range(start, start + len(token_ids)):
                self.cache[self.slot(seq, position)] = None
        self.scheduler.undo_step(keep_running)
        if shrink and (rows := sum(len(chunk.token_ids) for chunk in plan)) > 1:
            self.scheduler.shrink_steps(rows // 2)

    def checked(self, plan):
        assert bool(plan) == bool(self.open)
        planned = {chunk.sequence for chunk in plan}
        assert planned >= set(self.scheduler.decoding()), "a decoding sample was starved"
        return plan

    def slot(self, seq, position):
        return seq.page_table[position // PAGE_SIZE], position % PAGE_SIZE

    def run(self, plan, earlier=()):
        """Write every row and then read, as a layer does. `earlier` is the last step's samples."""
        assert len({chunk.sequence for chunk in plan}) == len(plan) <= self.limits.max_num_seqs
        assert sum(len(chunk.token_ids) for chunk in plan) <= self.scheduler.step_tokens
        assert sum(chunk.outputs for chunk in plan) <= self.limits.max_num_logits
        written, runs = set(), []
        for seq, start, token_ids, _ in plan:
            assert token_ids and start + len(token_ids) <= seq.max_length
            fed = [earlier[~token] if token < 0 else token for token in token_ids]
            runs.append([*itertools.accumulate(seq.tokens[:start] + fed, chained, initial=0)][1:])
            for position in range(start, len(runs[-1])):
                assert self.slot(seq, position) not in written
                written.add(self.slot(seq, position))
                self.cache[self.slot(seq, position)] = runs[-1][position]
        sampled = []
        for chunk, states in zip(plan, runs, strict=True):
            read = [self.cache.get(self.slot(chunk.sequence, p)) for p in range(len(states))]
            assert read == states, "a slot holds another prefix"
            sampled += [state % 41 for state in states[len(states) - chunk.outputs :]]
        return sampled

    def commit(self, plan, sampled):
        rows = iter(sampled)
        for chunk in plan:
            seq, tokens = chunk.sequence, list(itertools.islice(rows, chunk.outputs))
            if seq.ended:
                continue
            draft = chunk.token_ids[1:] if chunk.outputs > 1 else []
            for token, drafted in zip(tokens, [*draft, None], strict=False):
                seq.append(token)
                if token != drafted or seq.finish_reason:
                    break
            self.scheduler.commit(chunk)
            if seq.finish_reason or seq.num_computed_tokens == seq.max_length:
                prompt = seq.group.request.prompt
                due = continuation(prompt, seq.max_length - len(prompt))
                assert seq.tokens == prompt + (due[: due.index(STOP) + 1] if STOP in due else due)
                self.remove(seq)

    def remove(self, seq):
        seq.ended = True
        self.open.remove(seq)
        self.scheduler.remove(seq)

    @invariant()
    def accounts_agree(self):
        running, waiting = self.scheduler.running, self.scheduler.waiting
        # Nobody is lost, and nobody overtakes.
        assert [*running, *waiting] == self.open
        assert self.pool.used == len({page for seq in running for page in seq.page_table})
        assert all(len(seq.page_table) <= pages_for(len(seq.tokens)) for seq in running)
        assert not any(seq.page_table for seq in waiting)
        slots = {seq.slot for seq in running}
        assert len(slots) == len(running) and slots <= set(range(1, self.limits.max_num_seqs + 1))

    def teardown(self):
        if hasattr(self, "open") and sys.exc_info()[0] is None:
            # Every step brings the oldest sample at least one token nearer to its end.
            for _ in range(sum(seq.max_length for seq in self.open)):
                if self.open:
                    self.steps_with_drafts(1, right=6, wrong=1)
            assert not self.open and self.pool.used == 0


TestScheduling = Scheduling.TestCase
TestScheduling.settings = settings(max_examples=150, stateful_step_count=25)


def test_the_scheduler_needs_no_torch():
    code = "import sys, inproc_llm.engine.scheduler.scheduler; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
