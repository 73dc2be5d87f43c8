"""A worker's client, made only of the official stubs, and ways to hold an engine still."""

import contextlib
import importlib
import itertools
import threading

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass

PROTOCOLS = ("sglang", "tokenspeed")
_STUBS = {"sglang": "SglangSchedulerStub", "tokenspeed": "TokenSpeedSchedulerStub"}
_BOOTSTRAP = {"sglang": "disaggregated_params", "tokenspeed": "kv_bootstrap_info"}
_ids = itertools.count()


class Client:
    def __init__(self, port, protocol="sglang", credentials=None, options=()):
        module = f"smg_grpc_proto.generated.{protocol}_scheduler_pb2"
        self.protocol = protocol
        self.port = port
        self.pb = importlib.import_module(module)
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1), *options]
        if credentials is None:
            self.channel = grpc.insecure_channel(f"127.0.0.1:{port}", options)
        else:
            self.channel = grpc.secure_channel(f"127.0.0.1:{port}", credentials, options)
        self.stub = getattr(importlib.import_module(f"{module}_grpc"), _STUBS[protocol])(
            self.channel
        )

    def request(self, ids, *, id=None, room=None, **fields):
        """Fields of the sampling parameters and of the request may be mixed.

        `room` is the port of a prefill worker on loopback, and a room number.
        """
        names = self.pb.SamplingParams.DESCRIPTOR.fields_by_name
        params = {"max_new_tokens": 8, "ignore_eos": True}
        params |= {name: fields.pop(name) for name in list(fields) if name in names}
        fields.setdefault("logprob_start_len", -1)
        if room is not None:
            fields[_BOOTSTRAP[self.protocol]] = {
                "bootstrap_host": "127.0.0.1",
                "bootstrap_port": room[0],
                "bootstrap_room": room[1],
            }
            id = id or f"room-{room[1]}"
        return self.pb.GenerateRequest(
            request_id=id or f"request-{next(_ids)}",
            tokenized={"input_ids": ids},
            sampling_params=params,
            **fields,
        )

    def start(self, ids, **fields):
        return self.stub.Generate(self.request(ids, **fields), timeout=240)

    def complete(self, ids, **fields):
        (only,) = completions(self.start(ids, **fields))
        return only

    def ask(self, method, **fields):
        (service,) = self.pb.DESCRIPTOR.services_by_name.values()
        request = GetMessageClass(service.methods_by_name[method].input_type)(**fields)
        return getattr(self.stub, method)(request, timeout=60)

    def load(self):
        (load,) = self.ask("GetLoads").loads
        return load

    def stats(self):
        """`llm.stats()` as a dict, also of a worker in another process."""
        return dict(self.ask("GetServerInfo").scheduler_info)


def completions(call):
    return [response.complete for response in call if response.HasField("complete")]


@contextlib.contextmanager
def fails_with(code, text=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code().name == code, caught.value.details()
    assert text in caught.value.details(), caught.value.details()


@contextlib.contextmanager
def held(llm):
    """Keep the engine in the middle of a local request's only step."""
    entered, release = threading.Event(), threading.Event()

    def block(output_ids, logits):
        entered.set()
        release.wait()
        return logits

    thread = threading.Thread(
        target=lambda: llm.sync.generate([1], max_tokens=1, logits_processors=[block])
    )
    thread.start()
    try:
        assert entered.wait(60)
        yield
    finally:
        release.set()
        thread.join()
