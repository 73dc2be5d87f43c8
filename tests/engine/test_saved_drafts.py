"""States that are saved while drafts are checked serve later prompts, bit for bit."""

import pytest

from inproc_llm import DraftModel
from inproc_llm.engine.types import EngineRequest
from inproc_llm.options import SamplingParams
from tests.engine.runner.test_mapped_cache import run
from tests.engine.runner.test_overlap import Drafts
from tests.engine.support import ALONE
from tests.engine.test_kv_transfer import fetch, finish
from tests.engine.test_saved_states import EXACT, assert_as_uncached, bits
from tests.families import random_family, save_family
from tests.pretend_gpu import Rig, load_reference, put_on_gpu, tokens_of
from tests.spec.heads import add_mtp, save_dflash
from tests.spec.test_exactness import Scripted
from tests.tiny import random_prompt


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_family(folder := tmp_path_factory.mktemp("hybrid"), "qwen3_5_text")
    return folder


@pytest.fixture(scope="module")
def oracle():
    return random_family("qwen3_5_text")


@pytest.fixture(scope="module")
def model(folder):
    model = load_reference(folder)
    model.add_draft_logs(3)
    return model


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("wrong", [0.0, 0.25])
def test_accepted_runs_cross_a_saved_state_at_every_row(folder, make_llm, dtype, wrong):
    proposer, alone = Scripted(), make_llm(folder, dtype=dtype, **ALONE)
    llm = make_llm(folder, dtype=dtype, speculate=proposer, draft_tokens=7)
    for length in range(40, 48):
        prompt, options = random_prompt(length, length), {"max_tokens": 76 - length, **EXACT}
        expected = alone.sync.generate(prompt, **options)
        proposer.texts, proposer.wrong = [history := prompt + expected.token_ids], wrong
        assert bits(llm.sync.generate(prompt, **options)) == bits(expected)
        # The copy's log may hold tokens past the boundary, which only the second prompt has.
        for turn in ([*history[:64], 1, 2, 3], [*history, 1]):
            reply = llm.sync.generate(turn, max_tokens=4, **EXACT)
            assert reply.usage.cached_tokens == 64
            assert_as_uncached(alone, reply, max_tokens=4, **EXACT)
    assert llm.stats().accepted_tokens > 100


@pytest.mark.parametrize("head", ["mtp", "dflash"])
def test_a_head_drafts_after_hits(tmp_path, make_llm, head):
    save_family(tmp_path, "qwen3_5_text")
    add_mtp(tmp_path)
    speculate = "auto" if head == "mtp" else DraftModel(save_dflash(tmp_path / "head", tmp_path))
    llm, alone = (
        make_llm(tmp_path, speculate=speculate, draft_tokens=4),
        make_llm(tmp_path, **ALONE),
    )
    assert llm._runtime.engine.transfer_layout.head
    prompt, options = random_prompt(75), {"max_tokens": 70, "temperature": 2.0, "seed": 1, **EXACT}
    for cached in (0, 128, 192):
        reply = llm.sync.generate(prompt, **options)
        assert reply.usage.cached_tokens == cached
        assert_as_uncached(alone, reply, **options)
        prompt = [*prompt, *reply.token_ids, 1]
    assert llm.stats().accepted_tokens


class FickleGuide:
    """Allows every token, and says after some draft tokens that the rules have changed."""

    def __init__(self):
        self.mask_writer, self.length = self, 0

    def write(self, requests, masks):
        return [[None] * (len(request.draft) + 1) for request in requests], 0

    def advance(self, token):
        self.length += 1

    def next_mask_was_right(self):
        return self.length != 6


@pytest.mark.parametrize("guide", [None, FickleGuide])
def test_overlapped_drafts_save_only_what_the_host_accepts(model, oracle, monkeypatch, guide):
    prompt = random_prompt(57)
    text = prompt + tokens_of(Rig(model).run([(prompt, {"max_tokens": 18})])[0])
    rig = Rig(model, put_on_gpu(model, monkeypatch), Drafts(text, overlaps=True))
    sampling = SamplingParams(max_tokens=16)
    output_queue = rig.submit_request(EngineRequest(prompt, sampling, new_guide=guide))
    rig.drain()
    assert tokens_of(output_queue.receive_blocking()) == text[57:73]
    # The next step has moved the state past the tokens that the guide refused.
    assert rig.core.scheduler.preemptions == bool(guide)
    assert run(rig, text[:73], oracle, 1).cached_tokens == 64


def test_an_arrival_replays_nothing_that_its_slot_had_logged(folder, model, oracle):
    prefill, prompt, earlier = Rig(load_reference(folder)), random_prompt(22), random_prompt(20, 1)
    texts = [
        ids + tokens_of(prefill.run([(ids, {"max_tokens": 6})])[0]) for ids in (prompt, earlier)
    ]
    decode = Rig(model, drafter=Drafts(*texts))
    decode.run([(earlier, {"max_tokens": 5})])
    assert finish(decode, prompt, fetch(prefill, decode, prompt), oracle) == (22, 0)
