"""What a worker says about itself: health, load, model, tokenizer and cached prefixes."""

import hashlib
import io
import json
import time
import zipfile
from pathlib import Path

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from smg_grpc_proto.generated import common_pb2
from transformers import AutoTokenizer

from inproc_llm import DraftModel
from inproc_llm.rpc import health, kv_events
from tests.conftest import wait_until
from tests.rpc.client import completions, fails_with, held
from tests.spec.heads import save_eagle3
from tests.tiny import END, VOCAB, random_prompt

SERVING, NOT_SERVING = (
    health_pb2.HealthCheckResponse.SERVING,
    health_pb2.HealthCheckResponse.NOT_SERVING,
)


def test_busy_is_healthy_and_stuck_or_dead_is_not(worker, monkeypatch):
    standard, request = health_pb2_grpc.HealthStub(worker.channel), health_pb2.HealthCheckRequest
    watch = standard.Watch(request(), timeout=60)
    with held(worker.llm):
        assert worker.ask("HealthCheck").healthy
        assert next(watch).status == standard.Check(request()).status == SERVING
        with monkeypatch.context() as patch:
            patch.setattr(health, "STUCK_SECONDS", 0)
            assert "stuck" in worker.ask("HealthCheck").message
            assert next(watch).status == standard.Check(request()).status == NOT_SERVING
    assert next(watch).status == SERVING
    with fails_with("NOT_FOUND"):
        standard.Check(request(service="another"))
    worker.llm._runtime.engine.close()
    assert not worker.ask("HealthCheck").healthy
    with fails_with("UNAVAILABLE", "closed"):
        worker.complete([1])


def test_a_sleeping_engine_is_unavailable_until_it_wakes(sglang):
    sglang.llm.sync.sleep()
    assert not sglang.ask("HealthCheck").healthy and sglang.ask("GetServerInfo").is_paused
    with fails_with("UNAVAILABLE", "asleep"):
        sglang.complete([1])
    sglang.llm.sync.wake()
    assert sglang.ask("HealthCheck").healthy and sglang.complete([1]).completion_tokens == 8


def test_reflection_lists_the_one_scheduler(worker):
    services = ProtoReflectionDescriptorDatabase(worker.channel).get_services()
    assert [name.split(".")[0] for name in services if "scheduler" in name] == [worker.protocol]
    with fails_with("UNIMPLEMENTED"):
        worker.stub.StartProfile(common_pb2.StartProfileRequest())


def test_loads_count_live_requests_and_not_the_prefix_cache(
    connect, make_llm, endless_folder, protocol
):
    worker = connect(make_llm(endless_folder, max_running=1, kv_cache_tokens=1 << 18), protocol)
    for _ in range(2):
        worker.complete(random_prompt(40))
    load = worker.load()
    assert (load.token_usage, load.num_total_reqs, load.cache_hit_rate) == (0, 0, 32 / 80)
    running = worker.start([1], max_new_tokens=None)
    running.initial_metadata()
    waiting = worker.start(random_prompt(50, seed=1))
    wait_until(lambda: worker.load().num_waiting_uncached_tokens == 50)
    wait_until(lambda: time.sleep(0.1) or worker.load().gen_throughput > 0)
    load = worker.load()
    assert (load.num_running_reqs, load.num_waiting_reqs, load.max_running_requests) == (1, 1, 1)
    assert load.token_usage == load.num_used_tokens / load.max_total_num_tokens > 0
    info = worker.ask("GetServerInfo")
    assert (info.active_requests, info.max_total_num_tokens) == (2, 1 << 18)
    assert (info.server_args["page_size"], info.server_args["max_running_requests"]) == (16, 1)
    running.cancel()
    assert completions(waiting)
    with held(worker.llm):
        assert worker.load().num_running_reqs == 1


def test_the_advertised_folder_and_the_zip_hold_the_tokenizer_in_use(
    connect, make_llm, protocol, tmp_path
):
    llm = make_llm(chat_template="{% for m in messages %}é[{{ m.content }}]{% endfor %}")
    llm.tokenizer("A notebook may do this.", truncation=True, max_length=3)
    worker = connect(llm, protocol, served_name="tiny")
    info = worker.ask("GetModelInfo")
    assert (info.served_model_name, info.model_type, info.vocab_size) == ("tiny", "llama", VOCAB)
    assert (info.max_context_length, info.eos_token_ids) == (512, [END])
    assert json.loads(info.default_sampling_params_json) == {"temperature": 0}
    pieces = list(worker.stub.GetTokenizer(common_pb2.GetTokenizerRequest()))
    data = b"".join(piece.data for piece in pieces)
    assert pieces[-1].sha256 == hashlib.sha256(data).hexdigest()
    zipfile.ZipFile(io.BytesIO(data)).extractall(tmp_path)
    messages = [{"role": "user", "content": "Hello"}]
    for folder in (tmp_path, Path(info.tokenizer_path)):
        assert json.loads((folder / "tokenizer.json").read_bytes())["truncation"] is None
        rendered = AutoTokenizer.from_pretrained(folder).apply_chat_template(messages)
        assert rendered["input_ids"] == llm.tokenize_chat(messages) == list("é[Hello]".encode())


class Mirror:
    """Applies the events as a router does, and so knows each cached page's whole prefix."""

    def __init__(self, worker):
        self.stream = worker.stub.SubscribeKvEvents(
            common_pb2.SubscribeKvEventsRequest(), timeout=60
        )
        self.prefixes = {0: "left from an earlier subscription"}
        self.number = 0

    def read_until(self, *prompts):
        wanted = {tuple(ids[:end]) for ids in prompts for end in range(16, len(ids) + 1, 16)}
        while set(self.prefixes.values()) != wanted:
            batch = next(self.stream)
            assert batch.sequence_number == self.number + 1
            self.number += 1
            for event in batch.events:
                self._apply(event)

    def _apply(self, event):
        if event.HasField("cleared"):
            self.prefixes.clear()
        for block_hash in event.removed.block_hashes:
            del self.prefixes[block_hash]
        stored = event.stored
        prefix = ()
        if stored.HasField("parent_block_hash"):
            prefix = self.prefixes[stored.parent_block_hash]
        for block in stored.blocks:
            assert block.block_size == 16
            self.prefixes[block.block_hash] = prefix = (*prefix, *block.token_ids)


def test_events_follow_the_cache_from_before_the_subscription(connect, make_llm, protocol):
    llm = make_llm(kv_cache_tokens=128)
    first = random_prompt(48)
    branch, large = first[:16] + random_prompt(32, seed=1), random_prompt(112, seed=2)
    for prompt in (first, branch):
        llm.sync.generate(prompt, max_tokens=1)
    worker = connect(llm, protocol)
    mirror = Mirror(worker)
    mirror.read_until(first, branch)
    worker.complete(large, max_new_tokens=2)
    mirror.read_until(large)
    assert worker.stub.FlushCache(common_pb2.FlushCacheRequest()).success
    mirror.read_until()
    assert worker.complete(large).cached_tokens == 0
    with fails_with("OUT_OF_RANGE"):
        next(
            worker.stub.SubscribeKvEvents(
                common_pb2.SubscribeKvEventsRequest(start_sequence_number=2)
            )
        )


def test_pages_that_differ_only_for_a_head_are_one_page_to_a_router(
    connect, make_llm, tiny_folder, tmp_path
):
    head = DraftModel(save_eagle3(tmp_path, tiny_folder))
    worker = connect(make_llm(speculate=head, kv_cache_tokens=128))
    first, branch = (random_prompt(32) + random_prompt(17, seed) for seed in (1, 2))
    mirror, other = Mirror(worker), random_prompt(65, seed=3)
    for prompt, cached in ((first, 0), (branch, 16)):
        assert worker.complete(prompt, max_new_tokens=1).cached_tokens == cached
    mirror.read_until(first, branch)
    assert len(mirror.prefixes) == 4
    worker.complete(other, max_new_tokens=1)  # This evicts the two pages that only `first` has.
    mirror.read_until(branch, other)
    assert worker.complete(branch, max_new_tokens=1).cached_tokens == 48


@pytest.mark.parametrize(
    ("limit", "value", "code"),
    [("_MAX_BACKLOG", -6, "DATA_LOSS"), ("_MAX_SUBSCRIBERS", 0, "RESOURCE_EXHAUSTED")],
)
def test_subscribers_are_bounded(connect, make_llm, monkeypatch, limit, value, code):
    monkeypatch.setattr(kv_events, limit, value)
    worker = connect(make_llm(kv_cache_tokens=128))
    worker.complete(random_prompt(100))
    with fails_with(code):
        Mirror(worker).read_until(random_prompt(100))


def test_the_tokenizer_is_exported_before_the_port_opens(connect, tiny_llm, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    worker = connect(tiny_llm)
    [folder] = tmp_path.iterdir()
    assert (folder / "tokenizer.json").exists()
    with pytest.raises(OSError, match="in use"):
        tiny_llm.serve_grpc(worker.port)
    assert list(tmp_path.iterdir()) == [folder]
    assert worker.ask("GetModelInfo").tokenizer_path == str(folder)
