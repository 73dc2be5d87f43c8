"""`update_weights`, `sleep` and `wake`, through the public object."""

import asyncio
import threading

import pytest
import torch

from inproc_llm import EngineAsleepError, EngineClosedError, InvalidRequestError, LLMError
from inproc_llm.engine import sleep, weight_sync
from inproc_llm.engine.loader.fingerprint import tensor_digest
from tests.families import save_family
from tests.tiny import assert_greedy_matches, random_model, random_prompt, save_tiny
from tests.turnstile import Turnstile, started

PROMPT = random_prompt(40)
SHORT = {"max_tokens": 6, "logprobs": 0, "ignore_eos": True}
NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def newer():
    return random_model(seed=1)


def on_engine(llm, function):
    return llm._runtime.engine._call(function).result()


def assert_answers_as(model, llm):
    assert_greedy_matches(model, llm.sync.generate(PROMPT, **SHORT))


@pytest.mark.any_device
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_cached_prompt_runs_afresh_on_the_new_weights(make_llm, tiny_oracle, newer, backend):
    llm = make_llm(backend=backend)
    assert_answers_as(tiny_oracle, llm)
    llm.sync.update_weights(newer.state_dict())
    assert_answers_as(newer, llm)
    assert llm.stats().cached_tokens == 0


def test_a_partial_update_is_a_copy_and_leaves_the_rest(tiny_llm, newer):
    mixed = random_model()
    part = {name: p for name, p in newer.named_parameters() if "layers.1.self_attn.k_" in name}
    mixed.load_state_dict(part, strict=False)
    given = {name: p.double().t().contiguous().t() for name, p in part.items()}
    tiny_llm.sync.update_weights(given)
    for tensor in given.values():
        tensor.detach().zero_()
    assert_answers_as(mixed, tiny_llm)


def test_tied_weights_are_updated_under_either_name(make_llm, tmp_path):
    model = save_tiny(tmp_path, tie_word_embeddings=True)
    llm = make_llm(tmp_path)
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        model.lm_head.weight.data = model.lm_head.weight.data.roll(1, 0)
        llm.sync.update_weights({name: model.lm_head.weight})
        assert_answers_as(model, llm)
    with pytest.raises(InvalidRequestError, match="ties"):
        llm.sync.update_weights({**model.state_dict(), "lm_head.weight": -model.lm_head.weight})


@pytest.mark.any_device
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_text", "gpt2"])
def test_other_families_take_their_state_dict(make_llm, tmp_path, family):
    save_family(tmp_path / "old", family)
    newer = save_family(tmp_path / "new", family, seed=1)
    llm = make_llm(tmp_path / "old")
    before = llm._runtime.engine.weights_id
    llm.sync.generate(PROMPT, **SHORT)
    llm.sync.sleep()
    llm.sync.update_weights(newer.state_dict())
    llm.sync.wake()
    assert_answers_as(newer, llm)
    assert llm._runtime.engine.weights_id != before


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"module.model.norm.weight": torch.ones(72)}, "module.model.norm.weight"),
        ({NORM: torch.ones(71)}, r"\(71,\).*\(72,\)"),
        ({NORM: [1.0] * 72}, "tensor"),
        ({NORM: torch.ones(72, device="meta")}, "meta"),
        ({NORM: torch.ones(72).to_sparse()}, "sparse"),
        ({NORM: torch.ones(72, dtype=torch.int64)}, "int64"),
        ({3: torch.ones(72)}, "string"),
    ],
)
def test_one_bad_tensor_changes_nothing(tiny_llm, tiny_oracle, newer, fault, message):
    with pytest.raises(InvalidRequestError, match=message):
        tiny_llm.sync.update_weights({**newer.state_dict(), **fault})
    assert_answers_as(tiny_oracle, tiny_llm)


def test_what_is_no_state_dict_is_refused(tiny_llm, newer):
    for wrong in (newer, {}, None):
        with pytest.raises(InvalidRequestError, match=r"model\.state_dict\(\)"):
            tiny_llm.sync.update_weights(wrong)


@pytest.mark.any_device
def test_no_reply_mixes_old_and_new_weights(make_llm, tiny_oracle, newer):
    llm = make_llm(max_running=2)

    async def main():
        with Turnstile() as turnstile:
            # Its third sample has not begun, but belongs to a request that has.
            held = {"n": 3, "temperature": 0, "logits_processors": [turnstile]}
            running = await started(llm.generate(PROMPT, **held, **SHORT))
            await turnstile.reached()
            queued = await started(llm.generate(PROMPT, **SHORT))
            update = await started(llm.update_weights(newer.state_dict()))
            later = await started(llm.generate(PROMPT, **SHORT))
            back = await started(llm.update_weights(tiny_oracle.state_dict()))
            last = await started(llm.generate(PROMPT, **SHORT))
            assert not update.done()
        return await asyncio.gather(running, queued, later, last, update, back)

    running, queued, later, last, *_ = asyncio.run(main())
    assert [choice.token_ids for choice in running.choices] == [running.token_ids] * 3
    for model, reply in ((tiny_oracle, running), (newer, queued), (newer, later)):
        assert_greedy_matches(model, reply)
    assert_greedy_matches(tiny_oracle, last)


@pytest.mark.parametrize("name", ["update_weights", "sleep"])
def test_a_cancelled_call_has_no_effect(tiny_llm, tiny_oracle, newer, name):
    arguments = [newer.state_dict()] if name == "update_weights" else []

    async def main():
        with Turnstile() as turnstile:
            held = {"logits_processors": [turnstile]}
            running = await started(tiny_llm.generate(PROMPT, **held, **SHORT))
            await turnstile.reached()
            call = await started(getattr(tiny_llm, name)(*arguments))
            call.cancel()
            await asyncio.wait([call])
        await running

    asyncio.run(main())
    assert_answers_as(tiny_oracle, tiny_llm)


def test_cache_listeners_hear_of_an_update(tiny_llm, newer):
    class Listener:
        clears = 0

        def cleared(self):
            self.clears += 1

    listener = Listener()
    on_engine(tiny_llm, lambda core: core.pool.listeners.append(listener))
    tiny_llm.sync.update_weights(newer.state_dict())
    assert listener.clears == 1


def test_an_update_that_fails_midway_closes_the_engine(tiny_llm, newer):
    def sabotage(core):
        parameters = core.model.weights.parameters
        parameters[NORM] = type(parameters[NORM])((72,), lambda tensor: 1 / 0)

    on_engine(tiny_llm, sabotage)
    for call in (lambda: tiny_llm.sync.update_weights(newer.state_dict()), tiny_llm.sync.wake):
        with pytest.raises(EngineClosedError, match="old and new weights mixed"):
            call()


@pytest.mark.any_device
def test_sleep_finishes_accepted_requests_and_refuses_new_ones(make_llm, tiny_oracle):
    llm = make_llm(max_running=1)

    async def main():
        with Turnstile() as turnstile:
            running = await started(llm.generate(PROMPT, logits_processors=[turnstile], **SHORT))
            await turnstile.reached()
            queued = await started(llm.generate(PROMPT, **SHORT))
            sleep = await started(llm.sleep())
            with pytest.raises(EngineAsleepError, match=r"wake\(\)"):
                await llm.chat("Hi")
        await sleep
        return await asyncio.gather(running, queued)

    for reply in asyncio.run(main()):
        assert_greedy_matches(tiny_oracle, reply)
    assert on_engine(llm, lambda core: core.pool.size) == 0
    assert "asleep" in repr(llm)
    for call in (lambda: llm.sync.score("a", ["b"]), lambda: llm.sync.embed(["a"])):
        with pytest.raises(EngineAsleepError):
            call()
    for call in (llm.sync.sleep, llm.sync.wake, llm.sync.wake):
        call()
    assert_answers_as(tiny_oracle, llm)


def test_the_last_of_overlapping_sleeps_and_wakes_decides(tiny_llm, tiny_oracle):
    async def overlap(*calls):
        with Turnstile() as turnstile:
            held = {"logits_processors": [turnstile]}
            tasks = [await started(tiny_llm.generate(PROMPT, **held, **SHORT))]
            await turnstile.reached()
            tasks += [await started(call()) for call in calls]
        await asyncio.gather(*tasks)

    asyncio.run(overlap(tiny_llm.sleep, tiny_llm.sleep, tiny_llm.wake))
    assert_answers_as(tiny_oracle, tiny_llm)
    asyncio.run(overlap(tiny_llm.sleep, tiny_llm.wake, tiny_llm.sleep))
    with pytest.raises(EngineAsleepError):
        tiny_llm.sync.chat("Hi")


def test_an_update_waits_for_the_stream_of_the_thread_that_asks(tiny_llm, tiny_oracle, monkeypatch):
    threads, weights = [], tiny_oracle.state_dict()
    monkeypatch.setattr(weight_sync, "_wait_for", lambda _: threads.append(threading.get_ident()))
    for update in (tiny_llm.sync.update_weights, lambda w: asyncio.run(tiny_llm.update_weights(w))):
        threads.clear()
        update(weights)
        assert threads[0] == threading.get_ident()


@pytest.fixture
def parking_llm(make_llm, monkeypatch):
    """Treats its host memory as a GPU's, so that `sleep` moves the weights."""
    monkeypatch.setattr(sleep, "device_storages", lambda ts: [t.untyped_storage() for t in ts])
    return make_llm(backend="reference")


def weight_bytes(llm):
    def count(core):
        return sum(tensor.untyped_storage().nbytes() for tensor in core.model.weights.tensors)

    return on_engine(llm, count)


def test_sleep_empties_the_device_and_wake_brings_the_updates(parking_llm, tiny_oracle):
    llm, model = parking_llm, random_model(seed=2)
    llm.sync.sleep()
    assert weight_bytes(llm) == 0
    llm.sync.wake()
    assert_answers_as(tiny_oracle, llm)
    llm.sync.sleep()
    llm.sync.update_weights(model.state_dict())
    model.model.norm.weight.data.neg_()
    llm.sync.update_weights({NORM: (given := model.model.norm.weight.data.clone())})
    given.zero_()
    assert weight_bytes(llm) == 0
    llm.sync.wake()
    assert_answers_as(model, llm)


def test_a_wake_without_room_stays_asleep_and_can_be_retried(parking_llm, tiny_oracle, monkeypatch):
    parking_llm.sync.sleep()
    resize, sizes = torch.UntypedStorage.resize_, []

    def run_out(storage, size):
        sizes.append(size)
        if len(sizes) == 3:
            raise torch.OutOfMemoryError
        return resize(storage, size)

    monkeypatch.setattr(torch.UntypedStorage, "resize_", run_out)
    with pytest.raises(LLMError, match="still asleep"):
        parking_llm.sync.wake()
    assert weight_bytes(parking_llm) == 0
    with pytest.raises(EngineAsleepError):
        parking_llm.sync.chat("Hi")
    parking_llm.sync.wake()
    assert_answers_as(tiny_oracle, parking_llm)


@pytest.mark.any_device
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_sleep_gives_a_real_gpu_its_memory_back(make_llm, tiny_oracle):
    llm = make_llm(device="cuda")
    assert_answers_as(tiny_oracle, llm)
    weights, awake = weight_bytes(llm), torch.cuda.memory_allocated()
    llm.sync.sleep()
    assert torch.cuda.memory_allocated() <= awake - weights
    llm.sync.wake()
    assert_answers_as(tiny_oracle, llm)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_digest_follows_the_values_and_not_their_layout(dtype):
    matrix = torch.randn(70, 131, generator=torch.Generator().manual_seed(0)).to(dtype)
    unaligned = torch.cat([matrix.new_zeros(1), matrix.flatten()])[1:].view_as(matrix)
    same = [matrix, matrix.t().contiguous().t(), unaligned, torch.nn.Parameter(matrix)]
    assert len(set(map(tensor_digest, same))) == 1
    others = [matrix, -matrix, matrix.roll(1, 0), matrix.roll(4, 1), matrix.view(131, 70)]
    for place in range(0, matrix.numel(), 97):
        others.append(matrix.clone())
        others[-1].view(-1)[place] += 1
    assert len(set(map(tensor_digest, others))) == len(others)
