"""The scheduler drives a pretend device, which knows only what `SchedulerOutput` tells it.

Its cache notes which prefix wrote each position, so a wrong page or a stale table shows.
"""

import itertools
import subprocess
import sys

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from inproc_llm.engine.limits import PAGE_SIZE, CacheLimits, PoolSize, StepLimits, pages_for
from inproc_llm.engine.scheduler.cache_groups import new_cache_manager
from inproc_llm.engine.scheduler.output import DraftPlan, ScheduledSeq
from inproc_llm.engine.scheduler.page_pool import PUBLIC_SALT
from inproc_llm.engine.scheduler.scheduler import Scheduler
from inproc_llm.engine.scheduler.sequence import SequenceGroup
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


class Device:
    def __init__(self):
        self.cache, self.pages, self.tokens = {}, {}, {}

    def place(self, slot, position):
        return self.pages[slot, position // PAGE_SIZE], position % PAGE_SIZE

    def run(self, step, prompts, fails=False):
        """Write every row and then read, as a layer does. Returns each slot's accepted tokens."""
        for slot, first, pages in step.new_pages:
            self.pages.update({(slot, index): page for index, page in enumerate(pages, first)})
        self.tokens.update({new.slot: list(new.tokens) for new in step.new_sequences})
        entries = [
            *(ScheduledSeq(slot, None, 1, 1, ()) for slot in step.decode_slots),
            *step.others,
        ]
        assert sum(entry.num_tokens for entry in entries) == step.num_tokens
        assert sum(entry.num_logits for entry in entries) == step.num_logits
        assert len({entry.slot for entry in entries}) == len(entries)
        written, runs = set(), []
        for slot, start, count, _, token_ids, _ in entries:
            tokens = [*(self.tokens[slot] if start is None else prompts[slot][:start]), *token_ids]
            runs.append([*itertools.accumulate(tokens, chained, initial=0)][1:])
            for position in range(len(tokens) - count, len(tokens)):
                assert self.place(slot, position) not in written
                written.add(self.place(slot, position))
                self.cache[self.place(slot, position)] = None if fails else runs[-1][position]
        self.run_own_layers(step, entries, runs, fails)
        accepted = {}
        for (slot, start, _, logits, draft, _), states in zip(entries, runs, strict=True):
            read = [self.cache.get(self.place(slot, position)) for position in range(len(states))]
            assert fails or read == states, "a page holds another prefix"
            own = accepted[slot] = []
            drafted = [*draft, None] if start is None else [None]
            for state, guess in zip(states[len(states) - logits :], drafted, strict=False):
                own.append(state % 41)
                if own[-1] != guess:
                    break
            if own:
                self.tokens[slot] += own
        for slot in step.speculated_slots:  # Its passes need pages of the sequence's own.
            last = len(self.tokens[slot]) - 2 + step.num_passes
            for position in range(len(self.tokens[slot]) - 1, last + 1):
                self.cache[self.place(slot, position)] = "drafted"
        return accepted

    def run_own_layers(self, step, entries, runs, fails):
        """For the layers of another cache group."""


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
        self.device = Device()
        cache = new_cache_manager(self.cache_limits(pages), lambda group, wanted: wanted)
        self.pool = cache.pool
        self.scheduler = Scheduler(cache, self.limits, lambda wanted: wanted)
        self.prefix_cache = prefix_cache and cache.shares_prefixes
        self.ids = itertools.count()
        self.open = []

    def cache_limits(self, pages):
        return CacheLimits(PoolSize(pages, pages // 2, pages))

    @rule(prompt=PROMPTS, max_tokens=st.sampled_from([0, 1, 2, 20, 40]), n=st.integers(1, 3))
    def submit(self, prompt, max_tokens, n):
        prompt = prompt[: self.limits.max_model_len - 1]
        request = EngineRequest(
            prompt, SamplingParams(max_tokens=max_tokens, n=n), frozenset([STOP])
        )
        group = SequenceGroup(request, None, PUBLIC_SALT if self.prefix_cache else None)
        for index in range(n):
            self.open.append(group.new_sequence(index, next(self.ids), self.limits.max_model_len))
            self.scheduler.add(self.open[-1])

    @precondition(lambda self: self.open)
    @rule(which=st.integers(0, 20))
    def abort(self, which):
        self.remove(self.open[which % len(self.open)])

    @precondition(lambda self: self.open)
    @rule(count=st.integers(1, 6), right=st.integers(0, 20), wrong=st.integers(0, 20))
    def steps_with_drafts(self, count, right, wrong):
        for _ in range(count):
            if step := self.schedule(right, wrong):
                self.commit(step, self.run(step))

    @precondition(lambda self: self.open)
    @rule(
        count=st.integers(1, 20),
        abort=st.integers(0, 20),
        right=st.sampled_from([0, 0, 2, 20]),
        wrong=st.sampled_from([0, 0, 3]),
        passes=st.sampled_from([0, 0, 3]),
        most=st.sampled_from([2, 99]),
    )
    def overlapped_steps(self, count, abort, right, wrong, passes, most):
        """The host takes only the first `most` tokens of a step, as a guide may."""
        step = self.schedule(right, wrong, passes)
        accepted = self.run(step)
        for turn in range(count):
            if turn == abort and self.open:
                self.abort(abort)
            ahead = self.schedule(right, wrong, passes, step)
            accepted_ahead = ahead and self.run(ahead)
            self.commit(step, accepted, ahead, most)
            step, accepted = ahead, accepted_ahead
            if step is None:
                return
        self.commit(step, accepted)

    @precondition(lambda self: self.open)
    @rule(keep_running=st.booleans(), shrink=st.booleans(), uploaded=st.booleans())
    def failed_step(self, keep_running, shrink, uploaded):
        step = self.schedule(2, 1)
        if uploaded:
            self.run(step, fails=True)
        self.scheduler.undo(step, keep_running)
        if shrink and step.output.num_tokens > 1:
            self.scheduler.shrink_steps(step.output.num_tokens // 2)

    def schedule(self, right, wrong, passes=0, in_flight=None):
        plan, decoding = DraftPlan(num_passes=passes), set(self.scheduler.decoding)
        for seq in self.scheduler.decoding:
            pending = in_flight.num_pending(seq) if in_flight else 0
            plan.drafts[seq] = continuation(seq.tokens, pending + right)[pending:] + [99] * wrong
        step = self.scheduler.schedule(plan, in_flight)
        if in_flight is None:
            assert bool(step) == bool(self.open)
            starved = (
                decoding & set(self.scheduler.running) - {*step.decodes, *step.others}
                if step
                else ()
            )
            assert not starved
        if step is not None:
            assert step.output.num_tokens <= self.scheduler.step_tokens
            assert step.output.num_logits <= self.limits.max_num_logits
            step.slots = {seq: seq.slot for seq in (*step.decodes, *step.others)}
        return step

    def run(self, step, fails=False):
        prompts = {slot: seq.tokens for seq, slot in step.slots.items()}
        return self.device.run(step.output, prompts, fails)

    def commit(self, step, accepted, following=None, most=99):
        finished, cut_short = [], []
        for seq, slot in step.slots.items():
            if seq.ended or seq in step.discarded:
                continue
            # Only a guide cuts tokens, and its sequence is never among the plain decodes.
            may_cut = following is None or seq not in following.decodes
            taken = accepted[slot][: most if may_cut else None]
            for token in taken:
                seq.append(token)
                if seq.finish_reason:
                    break
            own = step.others.get(seq)
            is_done = own and not own.num_logits and own.start + own.num_tokens == seq.max_length
            if seq.finish_reason or is_done:
                prompt = seq.group.request.prompt
                due = continuation(prompt, seq.max_length - len(prompt))
                assert seq.tokens == prompt + (due[: due.index(STOP) + 1] if STOP in due else due)
                finished.append(seq)
            elif taken != accepted[slot]:
                cut_short.append(seq)
            elif taken and len(seq.tokens) >= seq.due_at:
                self.scheduler.due[seq] = None
        self.scheduler.cache.commit(step)
        for seq in cut_short:
            self.scheduler.resync(seq, following)
        for seq in finished:
            self.remove(seq)

    def remove(self, seq):
        seq.ended = True
        self.open.remove(seq)
        self.scheduler.remove(seq)

    @invariant()
    def accounts_agree(self):
        running, waiting = self.scheduler.running, self.scheduler.waiting
        assert sorted([*running, *waiting], key=lambda seq: seq.id) == self.open
        self.check_order()
        assert self.pool.used == len({page for seq in running for page in seq.page_table})
        # Pages that were taken for drafts are kept until another sequence needs them.
        assert all(len(seq.page_table) <= pages_for(seq.max_length + 3) for seq in running)
        assert not any(seq.page_table for seq in waiting)
        slots = {seq.slot for seq in running}
        assert len(slots) == len(running) and slots <= set(range(1, self.limits.max_num_seqs + 1))

    def check_order(self):
        """Nobody overtakes."""
        assert [*self.scheduler.running, *self.scheduler.waiting] == self.open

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
