"""Adapters on a worker: by `lora_id`, as its default, loaded remotely, and in its cache events."""

import shutil
import time

import pytest
import torch

from inproc_llm import InvalidRequestError
from inproc_llm.rpc import loras
from tests.adapters import save_adapter
from tests.rpc.client import completions, fails_with
from tests.rpc.disagg.test_disaggregation import assert_is_greedy
from tests.rpc.fleet import LETTERS, MODEL, router
from tests.rpc.pairs import PROMPT, assert_no_prompt_was_computed, new_room, run_pair
from tests.rpc.test_reports import Mirror
from tests.tiny import random_prompt


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    return tmp_path_factory.mktemp("shelf")


@pytest.fixture(scope="module")
def oracles(shelf, tiny_folder, tiny_oracle):
    """The base, and the PEFT models of the folders `one` and `two` on the shelf."""
    seeds = {"one": 1, "two": 2}
    saved = {
        k: save_adapter(shelf / k, tiny_oracle, seed, tiny_folder) for k, seed in seeds.items()
    }
    return {"base": tiny_oracle, **saved}


@pytest.fixture
def host(connect, tiny_llm, shelf, oracles):
    return connect(tiny_llm, lora_folders=[shelf])


def load(worker, path, lora_id="id", lora_name="name", **fields):
    fields |= {"lora_id": lora_id, "lora_name": lora_name, "lora_path": str(path)}
    return worker.ask("LoadLoRAAdapter", **fields)


def listed(worker):
    found = worker.ask("ListLoadedLoRAAdapters").loaded_adapters
    return [(one.lora_id, one.lora_name, one.lora_path) for one in found]


def assert_answers_as(oracle, worker, **fields):
    assert_is_greedy(worker.complete(PROMPT, return_logprob=True, **fields), oracle, PROMPT)


def assert_refused(response, text):
    assert not response.success and text in response.message, response


def test_a_caller_loads_uses_replaces_and_unloads_an_adapter(host, shelf, oracles):
    host.llm.sync.load_lora("local", shelf / "two")
    response = load(host, shelf / "one")
    assert (response.success, response.message) == (True, "")
    assert list(response.loaded_lora_ids) == host.llm.loras == ["local", "id"]
    assert listed(host) == [("local", "local", ""), ("id", "name", str(shelf / "one"))]
    for lora_id, oracle in (("id", "one"), ("", "base"), ("local", "two"), ("id", "one")):
        assert_answers_as(oracles[oracle], host, lora_id=lora_id)
    assert load(host, "two").success
    assert_answers_as(oracles["two"], host, lora_id="id")
    assert_refused(host.ask("UnloadLoRAAdapter", lora_id="id", lora_name="local"), "No adapter has")
    assert host.ask("UnloadLoRAAdapter", lora_name="name").loaded_lora_ids == ["local"]
    with fails_with("INVALID_ARGUMENT", "no adapter named 'id'"):
        host.complete(PROMPT, lora_id="id")


def test_a_bad_load_says_why_and_changes_nothing(host, shelf, monkeypatch):
    assert load(host, "one").success
    assert_refused(load(host, "two", lora_id=""), "lora_id, lora_name and lora_path")
    assert_refused(load(host, "two", lora_id="other"), "belongs to the lora_id 'id'")
    assert_refused(load(host, "two", pinned=True), "pinned")
    assert_refused(load(host, shelf), "adapter_config.json")
    assert_refused(host.ask("UnloadLoRAAdapter"), "lora_name")
    monkeypatch.setattr(loras, "_MAX_ADAPTERS", 1)
    assert_refused(load(host, "two", "other", "other"), "Unload one first")
    assert listed(host) == [("id", "name", "one")]


def test_only_what_lies_in_an_allowed_folder_is_loaded(connect, tiny_llm, shelf, oracles, tmp_path):
    allowed, neighbour = tmp_path / "allowed", tmp_path / "allowed-not"
    shutil.copytree(shelf / "one", allowed / "own")
    shutil.copytree(shelf / "one", neighbour)
    (allowed / "out").symlink_to(neighbour)
    (allowed / "in").symlink_to("own")
    (allowed / "loop").symlink_to("loop")
    (tmp_path / "door").symlink_to(allowed)
    for file in ("adapter_config.json", "adapter_model.safetensors"):
        shutil.copytree(shelf / "one", allowed / file)
        (allowed / file / file).unlink()
        (allowed / file / file).symlink_to(neighbour / file)
    worker = connect(tiny_llm, lora_folders=tmp_path / "door")
    for path in (
        *(neighbour, "../allowed-not", allowed / "own/../../allowed-not", "out", "loop/../out"),
        *("adapter_config.json", "adapter_model.safetensors", "own/adapter_config.json"),
        *("someone/adapter", "~", "own\0", tmp_path / "missing"),
    ):
        assert_refused(load(worker, path), "within this worker's lora_folders")
    assert tiny_llm.loras == []
    for path in ("own", "in", tmp_path / "door/own", allowed / "own/../in"):
        assert load(worker, path).success


def test_by_default_no_caller_changes_adapters(sglang, shelf, oracles):
    sglang.llm.sync.load_lora("local", shelf / "one")
    assert_refused(load(sglang, shelf / "two"), "lora_folders")
    assert_refused(sglang.ask("UnloadLoRAAdapter", lora_name="local"), "lora_folders")
    assert_answers_as(oracles["one"], sglang, lora_id="local")


def test_bad_settings_are_refused_as_the_worker_starts(tiny_llm, shelf):
    for settings, message in (
        ({"lora": "missing"}, "no adapter named 'missing'"),
        ({"lora": True}, "lora must be"),
        ({"lora_folders": [""]}, "a folder"),
        ({"lora_folders": [shelf / "missing"]}, "a folder"),
        ({"lora_folders": [shelf], "protocol": "tokenspeed"}, "no effect"),
    ):
        with pytest.raises(InvalidRequestError, match=message):
            tiny_llm.serve_grpc(0, **settings)


def test_a_request_without_an_id_gets_the_workers_adapter(
    connect, make_llm, shelf, oracles, protocol
):
    llm = make_llm(shelf / "one")
    llm.sync.load_lora("other", shelf / "two")
    for lora, oracle in ((None, "one"), (False, "base"), ("other", "two")):
        worker = connect(llm, protocol, lora=lora)
        assert_answers_as(oracles[oracle], worker)
        if protocol == "sglang":
            found = worker.ask("Embed", tokenized={"input_ids": PROMPT}).embedding
            state = oracles[oracle](
                torch.tensor([PROMPT]), output_hidden_states=True
            ).hidden_states[-1][0, -1]
            assert found == pytest.approx((state / state.norm()).tolist(), abs=1e-4)


class NamedMirror(Mirror):
    """As a router, it knows a page by its adapter's name and its tokens, and has no twins."""

    def __init__(self, worker):
        super().__init__(worker)
        self.names, self.versions, self.clears = {}, set(), 0

    def read_until_named(self, **prompts):
        wanted = {
            (name, tuple(ids[:end]))
            for name, ids in prompts.items()
            for end in range(16, len(ids) + 1, 16)
        }
        while not self.clears or self._pages() != wanted:
            for event in next(self.stream).events:
                self._apply(event)
                self.clears += event.HasField("cleared")
                for block in event.stored.blocks:
                    self.names[block.block_hash] = event.stored.lora_name or "unnamed"
                    self.versions.add(block.lora_id)
                assert len(self._pages()) == len(self.prefixes)

    def _pages(self):
        return {(self.names[page], prefix) for page, prefix in self.prefixes.items()}


def test_events_name_the_adapter_and_drop_a_replaced_version(
    connect, make_llm, endless_folder, shelf, oracles
):
    worker = connect(make_llm(endless_folder, kv_cache_tokens=1 << 19), lora_folders=[shelf])
    assert load(worker, "one", lora_name="sql").success
    worker.complete(PROMPT, lora_id="id")
    mirror = NamedMirror(worker)
    worker.complete(PROMPT)
    mirror.read_until_named(sql=PROMPT, unnamed=PROMPT)
    old = worker.start(PROMPT, lora_id="id", max_new_tokens=None, stream=True)
    next(old)  # It keeps the old version, and goes on filling pages.
    assert load(worker, "two", lora_name="sql").success
    longer = PROMPT + random_prompt(16, seed=1)
    assert worker.complete(longer, lora_id="id").cached_tokens == 0
    mirror.read_until_named(sql=longer, unnamed=PROMPT)
    old.cancel()
    assert worker.ask("UnloadLoRAAdapter", lora_id="id").success
    mirror.read_until_named(unnamed=PROMPT)
    assert (mirror.clears, len(mirror.versions - {0})) == (1, 2)


def test_a_workers_own_adapter_is_the_unnamed_one_in_its_events(connect, make_llm, shelf, oracles):
    llm, other = make_llm(shelf / "one"), random_prompt(32, seed=1)
    llm.sync.generate(other, max_tokens=1, lora=False)  # No remote request can hit these pages.
    llm.sync.generate(PROMPT, max_tokens=1)
    NamedMirror(connect(llm)).read_until_named(unnamed=PROMPT)


def test_events_report_cached_pages_once_a_request_can_hit_them(connect, make_llm, shelf, oracles):
    llm, longer = make_llm(shelf / "one"), PROMPT + random_prompt(16, seed=1)
    llm.sync.generate(PROMPT, max_tokens=1, lora=False)
    llm.sync.generate(PROMPT[:17], max_tokens=1)
    worker = connect(llm)
    mirror = NamedMirror(worker)
    mirror.read_until_named(unnamed=PROMPT[:16])
    llm.sync.unload_lora("default")
    assert worker.complete(longer, max_new_tokens=1).cached_tokens
    mirror.read_until_named(unnamed=longer)


def test_a_pair_transfers_each_adapters_own_cache(pair, shelf, oracles):
    prefill, decode = pair()
    for worker in (prefill, decode):
        for name in ("one", "two"):
            worker.llm.sync.load_lora(name, shelf / name)
    for name in ("base", "one", "two", "one", "base"):
        fields = {"lora_id": name.replace("base", ""), "return_logprob": True}
        assert_is_greedy(*run_pair(prefill, decode, PROMPT, **fields), oracles[name], PROMPT)
    assert decode.llm.stats().cached_tokens == 2 * 32
    assert_no_prompt_was_computed(decode)


def test_a_pair_with_two_versions_falls_back_and_one_with_one_adapter_fails(
    pair, shelf, oracles, caplog
):
    prefill, decode = pair()
    prefill.llm.sync.load_lora("policy", shelf / "one")
    decode.llm.sync.load_lora("policy", shelf / "two")
    (done,) = run_pair(prefill, decode, PROMPT, lora_id="policy", return_logprob=True)
    assert_is_greedy(done, oracles["two"], PROMPT)
    assert decode.llm.stats().transferred_tokens == 0
    assert "another version of the adapter 'policy'" in caplog.text
    for first, second in (("policy", ""), ("", "policy")):
        room = new_room(prefill)
        completions(prefill.start(PROMPT, room=room, lora_id=first))
        with fails_with("FAILED_PRECONDITION", "with an adapter"):
            decode.complete(PROMPT, room=room, lora_id=second)


@pytest.mark.slow
def test_the_router_serves_an_adapter_as_a_model_and_keeps_its_prefixes_apart(
    connect, make_llm, shelf, oracles
):
    llms = [make_llm(), make_llm()]
    texts = ["".join(chr(97 + token % 26) for token in random_prompt(200, n)) for n in range(2)]
    for llm, as_base, as_adapter in zip(llms, texts, texts[::-1], strict=True):
        llm.sync.load_lora("one", shelf / "one")
        llm.sync.chat(as_base, max_tokens=1)
        llm.sync.chat(as_adapter + " and more", max_tokens=1, lora="one")
    workers = [connect(llm, served_name=MODEL) for llm in llms]
    workers += [connect(llm, served_name="tuned", lora="one") for llm in llms]
    with router(workers, "--worker-warmup-secs", 0) as gateway:
        time.sleep(5)  # The router does not tell when it has read the events.
        for model, lora, owners in ((MODEL, False, llms), ("tuned", "one", llms[::-1])):
            for question, number in enumerate([1, 1, 0, 0, 1, 0]):
                messages = [{"role": "user", "content": f"{texts[number]} and {question}"}]
                before = owners[number].stats().cached_tokens
                routed = gateway.openai.chat.completions.create(
                    model=model, messages=messages, max_tokens=1, logprobs=True, extra_body=LETTERS
                )
                assert owners[number].stats().cached_tokens - before >= 192
                local = owners[number].sync.chat(
                    messages, max_tokens=1, logprobs=0, lora=lora, **LETTERS
                )
                (entry,) = routed.choices[0].logprobs.content
                assert entry.logprob == pytest.approx(local.logprobs[0].logprob, abs=1e-4)
