"""All that the runtime asks of CUDA itself."""

import ctypes

import torch

from ..backends.cubin import load_driver
from ..backends.launch import describe_status
from ..gemm.gpu import gpu_of_device
from .counter import Declined


def gpu_name(device: torch.device) -> str:
    if device.type != "cuda":
        raise Declined("not a CUDA tensor")
    properties = torch.cuda.get_device_properties(device)
    gpu = gpu_of_device(properties.name)
    # A MIG slice has its parent's name and a fraction of its SMs.
    if properties.major != 9 or not gpu or gpu.sm_count != properties.multi_processor_count:
        raise Declined("another GPU")
    return gpu.name


def current_index() -> int:
    return torch._C._cuda_getDevice()


def current_stream(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)


def is_capturing(index: int) -> bool:
    with torch.cuda.device(index):
        return torch.cuda.is_current_stream_capturing()


def ensure_context(index: int) -> None:
    """A thread that has launched nothing, such as autograd's, has no context for the driver's calls."""
    driver, context, device = load_driver(), ctypes.c_void_p(), ctypes.c_int()
    status = driver.cuCtxGetCurrent(ctypes.byref(context))
    if not status and not context.value:
        status = (
            driver.cuDeviceGet(ctypes.byref(device), index)
            or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
            or driver.cuCtxSetCurrent(context)
        )
    if status:
        raise RuntimeError(f"no context for cuda:{index}: {describe_status(status)}")
