import os
import signal
import time

import pytest
from hypothesis import HealthCheck, settings

# Some tests fork after others have used gRPC, whose own fork handlers can abort a child.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where `make_llm` and `smol_llm` run models")


@pytest.fixture(scope="session")
def device(pytestconfig):
    """`make test-gpu` runs the tests that are marked `any_device` with "cuda" here."""
    return pytestconfig.getoption("device")


@pytest.fixture(scope="session")
def exact_bits(device, pytestconfig):
    """Whether an `any_device` test runs on the C kernels, whose rounding ignores the batch."""
    return device == "cpu" and not pytestconfig.pluginmanager.has_plugin("tests.like_a_card")


@pytest.fixture(scope="session")
def real_weights(device):
    """On the CPU a missing hub is a failure. A machine with a card is often offline."""
    from huggingface_hub import snapshot_download

    from tests.tiny import SMOL

    if device != "cpu":
        try:
            snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors"])
        except OSError as error:
            pytest.skip(f"needs {SMOL}, from the hub or its cache: {error}")


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


def assert_idle(llm):
    """Nothing runs or waits, and no page is held, once pending aborts have been seen."""

    def idle():
        stats = llm.stats()
        return (stats.running, stats.waiting, stats.kv_tokens_used) == (0, 0, 0)

    wait_until(idle)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A random fp32 Llama over bytes; `tiny_oracle` is the same model in transformers."""
    from tests.tiny import save_tiny

    folder = tmp_path_factory.mktemp("tiny")
    save_tiny(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_oracle():
    from tests.tiny import random_model

    return random_model()


@pytest.fixture
def make_llm(tiny_folder, device):
    """Makes `LLM`s, by default of the tiny model, and checks afterwards that they hold nothing."""
    from inproc_llm import LLM

    made = []

    def make(model=tiny_folder, **settings):
        if "device_map" not in settings:
            settings.setdefault("device", device)
        made.append(LLM(model, **settings))
        # A kernel that falls back gives right answers too, and would go unnoticed.
        if (
            str(settings.get("device")).startswith("cuda")
            and settings.get("backend") != "reference"
        ):
            assert made[-1].stats().backend == "cuda"
        return made[-1]

    yield make
    try:
        for llm in made:
            assert_idle(llm)
    finally:
        for llm in made:
            llm.close()


@pytest.fixture
def same_text_everywhere(monkeypatch):
    """For tests of a bf16 model's words, which rounding could change between instruction sets."""
    from inproc_llm.engine.ops.cpu.program import instruction_sets

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    if "avx2" in instruction_sets():
        monkeypatch.setenv("INPROC_LLM_CPU_ISA", "avx2")


@pytest.fixture
def interruptible():
    """A process that was started in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def tiny_llm(make_llm):
    return make_llm()


@pytest.fixture(scope="session")
def smol_llm(device, real_weights):
    """The real SmolLM2-135M-Instruct in fp32, shared by all tests."""
    from inproc_llm import LLM
    from tests.tiny import SMOL

    with LLM(SMOL, device=device, dtype="float32") as llm:
        yield llm
