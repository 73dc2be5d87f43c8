"""Loading, replacing and unloading adapters while requests run, and their turns at the slots."""

import asyncio
import gc
import threading
import weakref

import pytest
import torch

from inproc_llm import LLM, EngineClosedError, InvalidRequestError, LLMError
from inproc_llm.engine import lora_tracker
from inproc_llm.engine.loader.adapters import read_adapter
from inproc_llm.engine.lora.dora import DoraGains
from inproc_llm.engine.lora.layout import LoraLayout
from inproc_llm.engine.runner import lora_store
from inproc_llm.engine.runner.model_runner import _Variant
from inproc_llm.engine.types import EngineRequest
from inproc_llm.options import SamplingParams
from tests.adapters import random_adapter
from tests.conftest import wait_until
from tests.engine.lora.test_lora_kinds import GREEDY, load_all, run_mixed
from tests.engine.runner.test_overlap import assert_greedy
from tests.engine.support import paused
from tests.pretend_gpu import Rig, load_reference, put_on_gpu, tokens_of
from tests.test_benchmarks import printed
from tests.tiny import assert_greedy_matches, byte_tokenizer, random_model, random_prompt, save_tiny

PROMPT = random_prompt(50)


@pytest.fixture(scope="module")
def oracles(tiny_oracle):
    kinds = [{}, {}, {"use_dora": True}, {"r": 9}]
    return [random_adapter(tiny_oracle, seed, **kind) for seed, kind in enumerate(kinds)]


def core_of(llm):
    """Once the engine has dealt with all that it was told."""
    engine = llm._runtime.engine
    engine._call(lambda core: core.loras.sweep()).result()
    return engine._core


def cached_tokens(llm, lora):
    return llm.sync.generate(PROMPT, max_tokens=1, lora=lora).usage.cached_tokens


class Roots:
    """A cache listener that knows which adapter each cached page is for."""

    def __init__(self):
        self.names = {}

    def stored(self, page_hash, parent, tokens, root):
        assert parent in self.names or parent == root.salt
        self.names[page_hash] = root.lora_name

    def removed(self, page_hash):
        del self.names[page_hash]

    def cleared(self):
        self.names.clear()


def test_a_replacement_waits_for_nobody_and_running_requests_keep_their_version(tiny_llm, oracles):
    llm = tiny_llm
    llm.sync.load_lora("a", oracles[0])

    async def run():
        stream = llm.generate_stream(PROMPT, lora="a", **GREEDY | {"max_tokens": 200})
        await anext(stream)
        with paused(llm):
            await llm.load_lora("a", oracles[1])
        new = await llm.generate(PROMPT, lora="a", **GREEDY)
        async for _ in stream:
            pass
        return stream.reply, new

    old, new = asyncio.run(run())
    assert_greedy_matches(oracles[0], old)
    assert_greedy_matches(oracles[1], new)
    assert new.usage.cached_tokens == 0


@pytest.fixture
def slow_to_pack(monkeypatch):
    """The first adapter that is read sets one of these events, and waits for the other."""
    begun, release, pack = threading.Event(), threading.Event(), LoraLayout.pack

    def held(*arguments):
        if not begun.is_set():
            begun.set()
            release.wait(60)
        return pack(*arguments)

    monkeypatch.setattr(LoraLayout, "pack", held)
    return begun, release


@pytest.mark.parametrize("loads_another", [False, True])
def test_a_cancelled_load_changes_nothing(tiny_llm, oracles, slow_to_pack, loads_another):
    llm, (begun, release) = tiny_llm, slow_to_pack

    async def run():  # `asyncio.run` waits for the load's thread.
        loading = asyncio.create_task(llm.load_lora("a", oracles[0]))
        await asyncio.to_thread(begun.wait)
        loading.cancel()
        await asyncio.wait([loading])
        if loads_another:
            await llm.load_lora("a", oracles[1])
        release.set()

    asyncio.run(run())
    if loads_another:
        assert_greedy_matches(oracles[1], llm.sync.generate(PROMPT, lora="a", **GREEDY))
    else:
        assert (llm.loras, core_of(llm).runner.loras.num_slots) == ([], 0)


def test_a_load_that_fails_after_its_slots_are_made_frees_them(tiny_llm, oracles, monkeypatch):
    def fail(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(DoraGains, "_fill", fail)
    with pytest.raises(torch.OutOfMemoryError):
        tiny_llm.sync.load_lora("a", oracles[2])
    assert (tiny_llm.loras, core_of(tiny_llm).runner.loras.num_slots) == ([], 0)


def test_a_load_under_way_outlasts_a_sleep(tiny_llm, oracles, slow_to_pack):
    llm, (begun, release) = tiny_llm, slow_to_pack

    async def run():
        loading = asyncio.create_task(llm.load_lora("a", oracles[0]))
        await asyncio.to_thread(begun.wait)
        await llm.sleep()
        release.set()
        await loading

    asyncio.run(run())
    assert core_of(llm).runner.loras.num_slots == 0
    llm.sync.wake()
    assert_greedy_matches(oracles[0], llm.sync.generate(PROMPT, lora="a", **GREEDY))


def test_closing_fails_a_load_under_way(tiny_llm, oracles, slow_to_pack):
    llm, (begun, release) = tiny_llm, slow_to_pack

    async def run():
        loading = asyncio.create_task(llm.load_lora("a", oracles[0]))
        await asyncio.to_thread(begun.wait)
        llm.close()
        release.set()
        await loading

    with pytest.raises(EngineClosedError):
        asyncio.run(run())
    assert llm.loras == []


def test_a_replacement_clears_only_its_own_prefixes(tiny_llm, oracles):
    llm, early, late = tiny_llm, Roots(), Roots()
    llm._runtime.engine.subscribe_to_cache(early)
    llm.sync.load_lora("a", oracles[0])
    llm.sync.load_lora("b", oracles[2])
    assert [cached_tokens(llm, lora) for lora in (False, "a", "b") * 2] == [0] * 3 + [48] * 3
    llm.sync.load_lora("b", oracles[2])  # The same weights are the same version.
    llm.sync.load_lora("a", oracles[1])
    core_of(llm)
    llm._runtime.engine.subscribe_to_cache(late)
    core_of(llm)
    assert early.names == late.names
    assert list(early.names.values()) == [None] * 3 + ["b"] * 3
    assert [cached_tokens(llm, lora) for lora in (False, "a", "b")] == [48, 0, 48]


def test_without_the_prefix_cache_samples_share_only_within_an_adapter(make_llm, oracles):
    llm = make_llm(prefix_cache=False)
    engine, cached = llm._runtime.engine, []
    for number in (0, 1, 1):
        llm.sync.load_lora(str(number), oracles[number])
        adapter = engine.loras.resolve(str(number))
        request = EngineRequest(PROMPT, SamplingParams(max_tokens=1), adapter=adapter)
        [update] = engine.submit(request, private_salt=b"one call").receive_blocking()
        cached.append(update.finish_info.cached_tokens)
    assert cached == [0, 0, 48]


def test_memory_is_taken_at_the_first_load_and_freed_after_the_last_request(tiny_llm, oracles):
    llm = tiny_llm
    store = core_of(llm).runner.loras
    llm.sync.generate(PROMPT, max_tokens=2)
    assert store.num_slots == 0
    llm.sync.load_lora("a", oracles[0])
    held = [llm._runtime.engine.loras.resolve("a").packed[0].weights, store._slots[0].weights]
    held = list(map(weakref.ref, held))

    async def run():
        stream = llm.generate_stream(PROMPT, lora="a", **GREEDY | {"max_tokens": 200})
        await anext(stream)
        await llm.unload_lora("a")
        assert llm.loras == []
        async for _ in stream:
            pass
        assert_greedy_matches(oracles[0], stream.reply)

    gc.disable()
    try:
        asyncio.run(run())
        wait_until(lambda: not any(one() is not None for one in held), 10)
    finally:
        gc.enable()
    with pytest.raises(InvalidRequestError, match=r"no adapter named 'a'\. None is loaded"):
        llm.sync.generate(PROMPT, lora="a")


def test_dropping_the_llm_frees_the_weights_and_the_live_model(tiny_oracle):
    adapted = random_adapter(tiny_oracle, use_dora=True)
    LLM(adapted, tokenizer=byte_tokenizer()).close()  # The first imports leave cycles.
    gc.collect()
    gc.disable()
    try:
        llm = LLM(adapted, tokenizer=byte_tokenizer())
        llm.sync.generate(PROMPT, max_tokens=2)
        core = core_of(llm)
        held = [core.model.weights.tensors[1], core.runner.loras._slots[0].weights]
        held = list(map(weakref.ref, [*held, llm._runtime.engine.loras.resolve(None)]))
        del llm, core
        wait_until(lambda: not any(one() is not None for one in held), 10)
    finally:
        gc.enable()


def on_base(base, adapted, **config):
    moved = random_adapter(base, **config)
    lora = {key: x for key, x in adapted.state_dict().items() if "lora_" in key}
    moved.load_state_dict(lora, strict=False)
    return moved


@pytest.mark.any_device
@pytest.mark.parametrize("asleep", [False, True])
def test_dora_follows_new_base_weights(tiny_llm, oracles, asleep):
    llm, new_base = tiny_llm, random_model(seed=1)
    llm.sync.load_lora("a", oracles[2])
    llm.sync.generate(PROMPT, lora="a", max_tokens=1)
    if asleep:
        llm.sync.sleep()
        llm.sync.load_lora("b", oracles[3])
        assert core_of(llm).runner.loras.num_slots == 0
    llm.sync.update_weights(new_base.state_dict())
    llm.sync.wake()
    for name, old in zip(llm.loras, oracles[2:], strict=False):
        adapted = on_base(new_base, old, **{"r": 9} if name == "b" else {"use_dora": True})
        assert_greedy_matches(adapted, llm.sync.generate(PROMPT, lora=name, **GREEDY))


def test_doras_gains_are_made_in_turns_while_it_loads(tiny_llm, oracles, monkeypatch):
    """After the first turn the base changes, so what that turn made must not be used."""
    llm, new_base, turns = tiny_llm, random_model(seed=1), []
    loras = llm._runtime.engine.loras
    wait_for = loras._wait_for

    def take_turn(function):
        turns.append(wait_for(function))
        if turns.count(False) == 1:
            llm.sync.update_weights(new_base.state_dict())
        return turns[-1]

    monkeypatch.setattr(lora_tracker, "_TURN_SECONDS", 0)
    monkeypatch.setattr(loras, "_wait_for", take_turn)
    llm.sync.load_lora("a", oracles[2])
    assert turns.count(False) == len(loras.resolve("a").packed[0].dora)
    monkeypatch.delattr(DoraGains, "_fill")  # Nothing is left for a step to compute.
    reply = llm.sync.generate(PROMPT, lora="a", **GREEDY)
    assert_greedy_matches(on_base(new_base, oracles[2], use_dora=True), reply)


def test_an_adapter_in_a_late_slot_survives_the_others_and_a_sleep(tiny_llm, oracles):
    llm, named = tiny_llm, {str(number): adapted for number, adapted in enumerate(oracles)}
    load_all(llm, named)
    run_mixed(llm, named, [PROMPT], max_tokens=1)
    for name in "012":
        llm.sync.unload_lora(name)
    llm.sync.sleep()
    llm.sync.wake()
    assert_greedy_matches(oracles[3], llm.sync.generate(PROMPT, lora="3", **GREEDY))
    llm.close()
    with pytest.raises(EngineClosedError):
        llm.sync.generate(PROMPT, lora="3")


def test_an_adapter_that_does_not_fit_leaves_the_others_running(tiny_llm, oracles, monkeypatch):
    llm, new_slots = tiny_llm, lora_store._new_slots

    def only_small(layers, needs, *arguments):
        if needs.rank > 4:
            raise torch.OutOfMemoryError
        return new_slots(layers, needs, *arguments)

    monkeypatch.setattr(lora_store, "_new_slots", only_small)
    llm.sync.load_lora("a", oracles[0])
    with pytest.raises(LLMError, match=r"'b'.*OutOfMemory.*max_loras"):
        llm.sync.load_lora("b", oracles[3])
    assert llm.loras == ["a"]
    assert_greedy_matches(oracles[0], llm.sync.generate(PROMPT, lora="a", **GREEDY))


def test_adapters_take_turns_in_the_slots_that_fit(tiny_llm, oracles, monkeypatch, caplog):
    llm, new_slots = tiny_llm, lora_store._new_slots

    def only_two(layers, needs, count, *arguments):
        if count > 2:
            raise torch.OutOfMemoryError
        return new_slots(layers, needs, count, *arguments)

    monkeypatch.setattr(lora_store, "_new_slots", only_two)
    named = {str(number): adapted for number, adapted in enumerate(oracles)}
    load_all(llm, named)
    for name, reply in run_mixed(llm, named, [PROMPT]):
        assert_greedy_matches(named[name], reply)
    assert caplog.text.count("memory for only 2 adapters") == 1


@pytest.fixture(scope="module")
def model(tiny_folder):
    return load_reference(tiny_folder)


@pytest.fixture(scope="module")
def adapters(model, oracles):
    layout = LoraLayout(model.weights)
    return [layout.pack("a", read_adapter(adapted, None)) for adapted in oracles]


def submit(rig, adapter, max_tokens, prompt=PROMPT[:5]):
    sampling = SamplingParams(max_tokens=max_tokens)
    with rig.gpu, torch.no_grad():
        return rig.submit_request(EngineRequest(prompt, sampling, stream=True, adapter=adapter))


def test_a_stream_of_newcomers_does_not_starve_an_adapter_that_waits(model, adapters):
    rig = Rig(model, max_loras=1)
    submit(rig, adapters[0], 6)
    waiting, passing = submit(rig, adapters[1], 2), submit(rig, adapters[0], 2)
    rig.step()
    base = submit(rig, None, 1)
    rig.step()
    assert passing.ended and base.ended and not waiting.ended
    for _ in range(7):
        submit(rig, adapters[0], 6)
        rig.step()
    assert waiting.ended
    rig.drain()


@pytest.mark.parametrize("graphs", ["auto", "load"])
def test_overlapped_steps_in_graphs(model, adapters, oracles, tiny_oracle, monkeypatch, graphs):
    gpu = put_on_gpu(model, monkeypatch)
    monkeypatch.setattr(model.ops, "lora_add", gpu.kernel(model.ops.lora_add))
    rig = Rig(model, gpu, max_loras=2, graphs=graphs, max_batch_tokens=4, max_running=3)
    cases = [(None, tiny_oracle), *zip(adapters, oracles, strict=True)] * 2
    queues, replayer = [], rig.core.runner.replayers[0]

    def adapted():
        return rig.core.runner._variants.get(_Variant(adapters=True))

    for number, (adapter, _) in enumerate(cases):
        before = {key for key in replayer._graphs if key[0] is not adapted()}
        queues.append(submit(rig, adapter, 4 + number % 3))  # The slots grow under running steps.
        assert before <= replayer._graphs.keys()
        captures = gpu.log.count("capture")
        rig.step(2)
        assert graphs == "auto" or gpu.log.count("capture") == captures
    rig.drain()
    for number, (queue, (_, oracle)) in enumerate(zip(queues, cases, strict=True)):
        assert_greedy(oracle, PROMPT[:5], tokens_of(queue.receive_blocking()), 4 + number % 3)
    assert any(stage is adapted() for stage, _ in replayer._graphs)


def test_a_transfer_counts_only_on_its_own_adapters_pages(model, adapters):
    rig = Rig(model)
    submit(rig, adapters[0], 1, PROMPT)
    rig.drain()
    hits = [rig.core.transfers.find_local_prefix(PROMPT, one) for one in (None, *adapters[:2])]
    assert [len(hit.pages) for hit in hits] == [0, 3, 0]


@pytest.mark.slow
def test_the_benchmark_runs(tmp_path):
    save_tiny(tmp_path, vocab_size=30_000)
    table = printed("-m", "benchmarks.lora", "--model", tmp_path, "--quick", "--repeats=1")
    assert "| 32 requests over 8 adapters, tokens/s |" in table
    assert "| load_lora |" in table
