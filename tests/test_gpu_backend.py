"""The CUDA back end's own calls, with the driver replaced. The bindings' types and constants are the real ones."""

import ctypes
import inspect
from types import SimpleNamespace

import pytest
from cuda.bindings import driver
from emulator import CARDS

from monokernel import DeviceError, _core
from monokernel.backends import choose_backend, cuda

H100 = {
    "COMPUTE_CAPABILITY_MAJOR": 9,
    "COMPUTE_CAPABILITY_MINOR": 0,
    "MULTIPROCESSOR_COUNT": 132,
    "MEMORY_CLOCK_RATE": 2_619_000,
    "GLOBAL_MEMORY_BUS_WIDTH": 5120,
    "CLOCK_RATE": 1_980_000,
    "L2_CACHE_SIZE": 50 * 2**20,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 227 * 1024,
}


@pytest.fixture
def card(monkeypatch):
    """Records each call by the real function's parameter names."""
    state = SimpleNamespace(attributes=dict(H100), calls={}, argument_bytes=0)

    def replace(name, result=lambda **_: 1):
        signature = inspect.signature(getattr(driver, name))

        def call(*arguments):
            given = state.calls[name] = signature.bind(*arguments).arguments
            return driver.CUresult.CUDA_SUCCESS, result(**given)

        monkeypatch.setattr(driver, name, call)

    def read_argument(kernelParams, **_):
        state.argument = ctypes.string_at(ctypes.c_void_p.from_address(kernelParams).value, state.argument_bytes)

    replace(
        "cuDeviceGetAttribute", lambda attrib, dev: state.attributes[attrib.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]
    )
    for name in ("cuLaunchCooperativeKernel", "cuLaunchKernel"):
        replace(name, read_argument)
    for name in ("cuInit", "cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuCtxPushCurrent", "cuCtxPopCurrent"):
        replace(name)
    for name in ("cuModuleLoadData", "cuModuleUnload", "cuModuleGetFunction", "cuFuncSetAttribute"):
        replace(name)
    stream = SimpleNamespace(cuda_stream=77, record_event=lambda: None)
    answers = {"is_available": True, "current_device": 0, "device_count": 1, "get_device_name": "H100"}
    for name, answer in (answers | {"current_stream": stream}).items():
        monkeypatch.setattr(f"torch.cuda.{name}", lambda *_, answer=answer: answer)
    return state


def test_a_card_is_read_from_the_driver(card):
    assert choose_backend("auto").card == CARDS["sm_90"]


def test_an_unsupported_gpu_is_not_passed_over(card):
    card.attributes |= {"COMPUTE_CAPABILITY_MAJOR": 7, "COMPUTE_CAPABILITY_MINOR": 5}
    with pytest.raises(DeviceError, match=r'sm_75.*device="cpu"'):
        choose_backend("auto")


def test_launches(card):
    kernel = cuda.CudaKernel(SimpleNamespace(cached=True, code=b"cubin"), CARDS["sm_90"], 0)
    for start, record, function, geometry in [
        (kernel.launch, _core.Launch(workers=132), "cuLaunchCooperativeKernel", (132, 320, 227 * 1024)),
        (kernel.chore, _core.Chore(count=9), "cuLaunchKernel", (396, 256, 0)),
    ]:
        card.argument_bytes = len(bytes(record))
        start(record)
        call = card.calls[function]
        assert (call["gridDimX"], call["blockDimX"], call["sharedMemBytes"]) == geometry
        assert (int(call["hStream"]), card.argument) == (77, bytes(record))
    del kernel, start
    assert "cuModuleUnload" in card.calls
