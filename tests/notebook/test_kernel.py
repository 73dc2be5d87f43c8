"""A real ipykernel, driven as a notebook's front end drives it."""

import contextlib

import psutil
import pytest
from jupyter_client.manager import start_new_kernel

from tests.conftest import wait_until
from tests.tiny import SMOL

pytestmark = pytest.mark.slow

SETUP = f"""
import asyncio, sys, threading
from inproc_llm import LLM, Request
from tests.tiny import scripted
MODEL = {SMOL!r}
ENDLESS = dict(ignore_eos=True, n=2)
llm = LLM(MODEL)

def announce(output_ids, logits):
    if len(output_ids) == 2:
        open(signal_file, "w").close()
    return logits

async def settled(running):
    async with asyncio.timeout(60):
        while (llm.stats().running, llm.stats().waiting) != (running, 0):
            await asyncio.sleep(0.01)
"""
WEIGHT_BYTES = 269_000_000


class Kernel:
    def __init__(self, manager, client, folder):
        self.manager, self.client = manager, client
        self.process = psutil.Process(manager.provisioner.process.pid)
        self.signal_file = folder / "running"
        self.run(f"signal_file = {str(self.signal_file)!r}\n{SETUP}")

    def start(self, code):
        return self.client.execute(code, stop_on_error=False)

    def outputs(self, cell):
        """The messages of a cell, once it has ended."""
        messages = []
        while True:
            message = self.client.get_iopub_msg(timeout=120)
            if message["parent_header"].get("msg_id") != cell:
                continue
            if message["content"].get("execution_state") == "idle":
                return messages
            if message["msg_type"] not in ("status", "execute_input"):
                messages.append({"type": message["msg_type"], **message["content"]})

    def run(self, code, error=None):
        messages = self.outputs(self.start(code))
        errors = [message for message in messages if message["type"] == "error"]
        assert [message["ename"] for message in errors] == ([error] if error else []), errors
        return messages

    def value(self, code):
        return self.run(code)[-1]["data"]["text/plain"]

    def start_generating(self, code):
        self.signal_file.unlink(missing_ok=True)
        cell = self.start(code)
        wait_until(self.signal_file.exists, 120)
        return cell

    @property
    def memory(self):
        return self.process.memory_info().rss


@contextlib.contextmanager
def running_kernel(folder, root):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(folder))
        manager, client = start_new_kernel(startup_timeout=120, cwd=root)
    try:
        yield Kernel(manager, client, folder)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.fixture(scope="module")
def kernel(tmp_path_factory, pytestconfig):
    with running_kernel(tmp_path_factory.mktemp("kernel"), pytestconfig.rootpath) as kernel:
        yield kernel


WORK = "logits_processors=[announce], **ENDLESS"


@pytest.mark.parametrize(
    "code",
    [
        f"await llm.chat('Hi', {WORK})",
        f"llm.sync.chat('Hi', {WORK})",
        f"await llm.chat_batch(['Hi', 'Ho'], progress=False, {WORK})",
        f"llm.sync.chat_batch(['Hi', 'Ho'], {WORK})",
        f"await llm.chat_stream('Hi', {WORK}).display()",
        f"stream = llm.sync.chat_stream('Hi', {WORK})\nfor delta in stream: pass",
        # It waits for the other request, which never ends.
        "asyncio.get_running_loop().call_soon(announce, [0, 0], None)\nawait llm.sleep()",
    ],
    ids=["await", "sync", "batch", "sync batch", "display", "sync stream", "sleep"],
)
def test_an_interrupt_aborts_only_that_cells_work(kernel, code):
    kernel.run("other = asyncio.ensure_future(llm.chat('Ho', **ENDLESS))\nawait settled(2)")
    cell = kernel.start_generating(code)
    kernel.manager.interrupt_kernel()
    [error] = [message["ename"] for message in kernel.outputs(cell) if message["type"] == "error"]
    assert error in ("KeyboardInterrupt", "CancelledError")
    assert kernel.value("await settled(2)\nother.done()") == "False"
    assert kernel.value("other.cancel()\nawait settled(0)\nllm.stats().kv_tokens_used") == "0"
    assert kernel.value("len((await llm.chat('Hi', max_tokens=2)).token_ids)") == "2"


@pytest.mark.parametrize("call", ["await llm", "llm.sync"])
def test_an_interrupted_batch_keeps_the_rows_that_had_finished(kernel, call):
    # The second row goes on alone for long enough that the first has been read.
    kernel.run("late = lambda output_ids, logits: announce(output_ids[20:], logits)")
    rows = "[Request('Hi', max_tokens=1), Request('Ho', logits_processors=[late], **ENDLESS)]"
    cell = kernel.start_generating(f"{call}.chat_batch({rows})")
    kernel.manager.interrupt_kernel()
    kernel.outputs(cell)
    kept = kernel.value("[reply and len(reply.token_ids) for reply in sys.last_value.replies]")
    assert kept == "[1, None]"


def shown(messages):
    """What a front end shows in the end: each display's last state, and the cell's result."""
    last = {m.get("transient", {}).get("display_id"): m["data"] for m in messages if "data" in m}
    return [data["text/html"] for data in last.values() if data["text/html"]]


@pytest.mark.parametrize("call", ["await llm", "llm.sync", "reply = await llm"])
def test_display_updates_the_cell_and_shows_the_reply_once(kernel, call):
    kernel.run("says = [scripted(llm.tokenizer.encode('<b>bold</b> text<|im_end|>'))]")
    messages = kernel.run(f"{call}.chat_stream('Hi', logits_processors=says).display()")
    frames = [m["data"]["text/html"] for m in messages if m["type"] == "update_display_data"]
    assert "&lt;" in frames[0] and "Writing" in frames[0]
    [final] = shown(messages)
    assert "&lt;b&gt;bold&lt;/b&gt; text" in final and "Writing" not in final


def test_a_batch_shows_one_bar_and_other_calls_nothing(kernel):
    assert kernel.run("x = await llm.chat('Hi', max_tokens=2); x = await llm.embed(['a'])") == []
    assert kernel.run("x = await llm.chat_batch(['Hi'], max_tokens=2, progress=False)") == []
    for call in ("await llm", "llm.sync"):
        messages = kernel.run(f"x = {call}.chat_batch(['Hi', 'Ho'], max_tokens=2)")
        [bar] = [message for message in messages if message["type"] == "display_data"]
        assert "0/2 rows" in bar["data"]["text/plain"]
        assert "tokens/s" in str(messages)


@pytest.mark.parametrize(
    "code",
    [
        "await llm.chat('Hi', temperature=-1)",
        "llm.sync.chat_batch([Request('Hi', temperature=-1)])",
        "await llm.chat_stream('Hi', regex='(').display()",
        "LLM('./no/such/folder')",
    ],
)
def test_a_mistake_shows_the_users_line_and_the_message(kernel, code):
    [error] = [m for m in kernel.outputs(kernel.start(code)) if m["type"] == "error"]
    message = f"{error['ename']}: {error['evalue']}"
    place, line = "\n".join(error["traceback"]).removesuffix(message).splitlines()
    assert ("line 1" in place, line.strip()) == (True, code)


def test_help_and_completion_list_the_options(kernel):
    code = "await llm.chat('Hi', max_thi"
    matches = kernel.client.complete(code, reply=True, timeout=120)["content"]["matches"]
    assert "max_thinking_tokens=" in matches
    help_ = kernel.client.inspect("llm.sync.chat_batch", reply=True, timeout=120)["content"]
    assert "min_p: Keep tokens" in help_["data"]["text/plain"]


def test_loading_again_ten_times_leaves_memory_and_threads_flat(kernel):
    cell = "llm = LLM(MODEL)\nreply = await llm.chat('Hi', max_tokens=2)"
    kernel.run(cell)
    memory, threads = kernel.memory, kernel.process.num_threads()
    for _ in range(10):
        kernel.run(cell)
    assert kernel.memory - memory < WEIGHT_BYTES / 3
    wait_until(lambda: kernel.process.num_threads() <= threads)


def test_close_frees_memory_while_out_and_a_traceback_hold_the_object(kernel):
    kernel.run("llm")
    kernel.run("await llm.chat('Hi', logits_processors=[lambda *_: 1 / 0])", "ZeroDivisionError")
    memory = kernel.memory
    kernel.run("llm.close()")
    assert memory - kernel.memory > 0.9 * WEIGHT_BYTES
    assert kernel.value("llm in Out.values(), sys.last_traceback is not None") == "(True, True)"
    kernel.run("llm = LLM(MODEL)")


def test_the_kernel_shuts_down_by_itself_with_work_in_flight(tmp_path, pytestconfig):
    with running_kernel(tmp_path, pytestconfig.rootpath) as kernel:
        code = f"""
batch = asyncio.ensure_future(llm.chat_batch(['Hi'] * 4, progress=False, {WORK}))
threading.Thread(target=llm.sync.chat, args=['Ho'], kwargs=ENDLESS, daemon=True).start()
"""
        kernel.outputs(kernel.start_generating(code))
        kernel.client.shutdown()  # A request only: nothing here ends the process.
        assert kernel.manager.provisioner.process.wait(60) == 0
