"""Our calls of the CUDA driver, against a library with its prototypes that notes its arguments."""

import ctypes
import shutil
import subprocess
from types import SimpleNamespace

import pytest
import torch

from inproc_llm.engine.ops.cuda.driver import Driver

CARD, STREAM, HANDLE = torch.device("cuda", 1), 2**40 + 1, 2**45 + 3
SOURCE = """
#include <stddef.h>
unsigned long long seen[4];
int status;
static int note(size_t a, size_t b, size_t c, void *stream) {
    seen[0] = a, seen[1] = b, seen[2] = c, seen[3] = (size_t)stream;
    return status;
}
int cuMemcpyAsync(size_t to, size_t from, size_t size, void *s) { return note(to, from, size, s); }
int cuEventRecord(void *event, void *s) { return note((size_t)event, 1, 0, s); }
int cuGraphLaunch(void *graph, void *s) { return note((size_t)graph, 2, 0, s); }
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    path = str(tmp_path / "driver.so")
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", path]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: CARD.index)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=STREAM))
    return path


def test_arguments_arrive_whole_and_in_order(library):
    driver, target, source = Driver(CARD, library), torch.zeros(3), torch.zeros(3)
    seen = (ctypes.c_ulonglong * 4).in_dll(ctypes.CDLL(library), "seen")
    assert driver.copy(target, source, 12)
    assert list(seen) == [target.data_ptr(), source.data_ptr(), 12, STREAM]
    assert driver.record(HANDLE)
    assert list(seen) == [HANDLE, 1, 0, STREAM]
    assert driver.launch(HANDLE)
    assert list(seen) == [HANDLE, 2, 0, STREAM]


def test_what_cannot_be_queued_is_left_to_torch(library):
    assert not Driver(CARD, library).record(0)
    assert not Driver(torch.device("cuda", 0), library).launch(HANDLE)
    assert not Driver(CARD, library + ".missing").launch(HANDLE)
    ctypes.c_int.in_dll(ctypes.CDLL(library), "status").value = 201
    assert not Driver(CARD, library).launch(HANDLE)
