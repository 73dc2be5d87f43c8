"""Our calls for virtual memory, against a library that is compiled with the driver's own header."""

import contextlib
import ctypes
import importlib.util
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from inproc_llm.engine.ops.cuda.virtual_memory import VirtualMemory

CARD, ADDRESS, SIZE = torch.device("cuda", 1), 2**45, 2**33
SOURCE = """
#include <cuda.h>
#define ADDRESS (1ULL << 45)
#define SIZE (1ULL << 33)
#define HANDLE (1ULL << 40)
#define CALL(number, valid, effect) \\
    if (!(valid)) return CUDA_ERROR_INVALID_VALUE; \\
    if (failing == number) return status; \\
    effect; \\
    return CUDA_SUCCESS;
int failing, status, reserved, handles, mapped, accessible;
static int here(CUmemLocation at) { return at.type == CU_MEM_LOCATION_TYPE_DEVICE && at.id == 1; }
static int plain(const CUmemAllocationProp *p) {
    return p->type == CU_MEM_ALLOCATION_TYPE_PINNED && !p->requestedHandleTypes && here(p->location)
        && !p->win32HandleMetaData && !p->allocFlags.compressionType && !p->allocFlags.usage;
}
CUresult cuMemGetAllocationGranularity(
    size_t *out, const CUmemAllocationProp *p, CUmemAllocationGranularity_flags option
) { CALL(1, plain(p) && option == CU_MEM_ALLOC_GRANULARITY_MINIMUM, *out = 2 << 20) }
CUresult cuMemAddressReserve(
    CUdeviceptr *out, size_t size, size_t alignment, CUdeviceptr at, unsigned long long flags
) { CALL(2, size == SIZE && !alignment && !at && !flags, *out = ADDRESS; reserved++) }
CUresult cuMemAddressFree(CUdeviceptr at, size_t size) {
    CALL(3, at == ADDRESS && size == SIZE, reserved--)
}
CUresult cuMemCreate(
    CUmemGenericAllocationHandle *out, size_t size, const CUmemAllocationProp *p,
    unsigned long long flags
) { CALL(4, size == SIZE && plain(p) && !flags, *out = HANDLE; handles++) }
CUresult cuMemMap(
    CUdeviceptr at, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
    unsigned long long flags
) { CALL(5, at == ADDRESS && size == SIZE && !offset && handle == HANDLE && !flags, mapped++) }
CUresult cuMemSetAccess(CUdeviceptr at, size_t size, const CUmemAccessDesc *d, size_t count) {
    int writes = count == 1 && here(d->location) && d->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    CALL(6, at == ADDRESS && size == SIZE && writes, accessible = 1)
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { CALL(7, handle == HANDLE, handles--) }
CUresult cuMemUnmap(CUdeviceptr at, size_t size) {
    CALL(8, at == ADDRESS && size == SIZE, mapped--; accessible = 0)
}
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("cc") or not (triton := importlib.util.find_spec("triton")):
        pytest.skip("needs a C compiler, and the cuda.h that Triton ships")
    headers = Path(triton.origin).parent / "backends" / "nvidia" / "include"
    path = str(tmp_path_factory.mktemp("driver") / "driver.so")
    command = ["cc", "-shared", "-fPIC", f"-I{headers}", "-x", "c", "-", "-o", path]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    return path


@pytest.fixture
def memory(library, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    variable(library, "failing").value = 0
    return VirtualMemory(CARD, library)


def variable(library, name):
    return ctypes.c_int.in_dll(ctypes.CDLL(library), name)


def held(library):
    names = ("reserved", "handles", "mapped", "accessible")
    return [name for name in names if variable(library, name).value]


def test_arguments_arrive_as_the_header_declares_them(library, memory):
    assert (memory.granularity, memory.reserve(SIZE)) == (2**21, ADDRESS)
    memory.map(ADDRESS, SIZE)
    assert held(library) == ["reserved", "mapped", "accessible"]
    memory.unmap(ADDRESS, SIZE)
    memory.unreserve(ADDRESS, SIZE)
    assert not held(library)


@pytest.mark.parametrize(("status", "kind"), [(2, MemoryError), (801, RuntimeError)])
@pytest.mark.parametrize(("call", "name"), [(4, "Create"), (5, "Map"), (6, "SetAccess")])
def test_a_mapping_that_fails_holds_nothing(library, memory, call, name, status, kind):
    variable(library, "failing").value, variable(library, "status").value = call, status
    with pytest.raises(kind, match=f"cuMem{name} failed with CUDA error {status}"):
        memory.map(ADDRESS, SIZE)
    assert not held(library)
