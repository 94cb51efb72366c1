"""Puts a cubin behind the launch contract, through the CUDA driver. A back end says only how to launch it."""

import ctypes
import struct
import traceback
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_uint32, c_uint64, c_void_p
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ..gemm.errors import GemmpickError
from .launch import LAUNCH_FAILED, UNSUPPORTED, WORKSPACE_TOO_SMALL, Call, Kernel

# Values of the driver's enums, from cuda.h.
_SM_COUNT, _MAX_DYNAMIC_SMEM, _LARGE_CLUSTERS = 16, 8, 14
_CLUSTER_DIMENSION, _DEPENDENT_LAUNCH = 4, 6
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_UINT16, _L2_PROMOTION_128B, _L2_PROMOTION_256B = 1, 2, 3

# A binding holds a CUlaunchConfig, the function, two attributes, the parameters' addresses and their values.
_CONFIG, _ATTRIBUTE = struct.Struct("7IPPIP"), struct.Struct("Q3I52x")
_STREAM_AT, _FUNCTION_AT, _ATTRIBUTES_AT, _ADDRESSES_AT, _VALUES_AT = 32, 56, 64, 256, 512


class Launch(NamedTuple):
    blocks: tuple[int, int, int]
    threads: int
    parameters: Sequence[bytes]
    cluster: int = 1  # blocks along x
    dependent: bool = False  # only for a kernel that waits with griddepcontrol


class DriverError(Exception):
    """Its argument is a CUresult."""


@cache
def _driver() -> ctypes.CDLL:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise GemmpickError("no SM90 GPU: this machine has no NVIDIA driver") from None
    driver.cuLaunchKernelEx.argtypes = [c_void_p] * 4
    return driver


def _check(status: int) -> None:
    if status:
        raise DriverError(status)


def _context() -> int | None:
    _check(_driver().cuCtxGetCurrent(byref(context := c_void_p())))
    return context.value


def sm_budget(call: Call) -> int:
    """The SMs that a persistent kernel may fill."""
    return int(call.sm_count) or _sm_count(_context())


@cache
def _sm_count(_current_context: int | None) -> int:
    _check(_driver().cuCtxGetDevice(byref(device := c_int())))
    _check(_driver().cuDeviceGetAttribute(byref(count := c_int()), _SM_COUNT, device))
    return count.value


@lru_cache(maxsize=4096)
def tensor_map(address: int, size: tuple[int, int], pitch: int, box: tuple[int, int], swizzle: int) -> bytes:
    """A CUtensorMap of 16-bit values. `size` and `box` give the contiguous side first; `swizzle` is bytes."""
    storage = ctypes.create_string_buffer(256)
    aligned = ctypes.addressof(storage) + -ctypes.addressof(storage) % 128
    shape = (c_uint64 * 2)(*size), byref(c_uint64(2 * pitch)), (c_uint32 * 2)(*box), (c_uint32 * 2)(1, 1)
    # Rows that straddle lines already fetch more than they use.
    modes = 0, _SWIZZLES[swizzle], _L2_PROMOTION_128B if pitch % 64 else _L2_PROMOTION_256B, 0
    _check(_driver().cuTensorMapEncodeTiled(c_void_p(aligned), _UINT16, 2, c_void_p(address), *shape, *modes))
    return ctypes.string_at(aligned, 128)


def cubin_kernel(
    cubin: Path,
    entry: str,
    smem_bytes: int,
    plan: Callable[[Call], Launch | None],
    workspace_bytes: Callable[[Call], int] = lambda _: 0,
) -> Kernel:
    """`plan` returns None for a call that the kernel does not take. `smem_bytes` is the dynamic part."""
    driver = _driver()

    @cache
    def function(_current_context: int | None) -> int | None:
        _check(driver.cuModuleLoadData(byref(module := c_void_p()), cubin.read_bytes()))
        _check(driver.cuModuleGetFunction(byref(handle := c_void_p()), module, entry.encode()))
        if smem_bytes:
            _check(driver.cuFuncSetAttribute(handle, _MAX_DYNAMIC_SMEM, smem_bytes))
            _check(driver.cuFuncSetAttribute(handle, _LARGE_CLUSTERS, 1))
        return handle.value

    def bind(pointer: Any, binding: int) -> int:
        # An exception cannot pass through the C caller, which would take the call for a success.
        try:
            call, handle = pointer[0], function(_context())
            if (planned := plan(call)) is None:
                return UNSUPPORTED
            if workspace_bytes(call) > call.workspace_bytes:
                return WORKSPACE_TOO_SMALL
            image = _image(planned, handle or 0, smem_bytes, binding)
        except DriverError as error:
            return int(error.args[0])
        except Exception:
            traceback.print_exc()
            return LAUNCH_FAILED
        ctypes.memmove(binding, image, len(image))
        return 0

    def launch(binding: int, stream: int | None) -> int:
        c_void_p.from_address(binding + _STREAM_AT).value = stream
        handle = c_void_p.from_address(binding + _FUNCTION_AT)
        return int(driver.cuLaunchKernelEx(binding, handle, binding + _ADDRESSES_AT, None))

    callbacks = (lambda pointer: workspace_bytes(pointer[0]), bind, launch)
    types: list[Any] = [field[1] for field in Kernel._fields_]
    return Kernel(*(wrap(callback) for wrap, callback in zip(types, callbacks, strict=False)), smem_bytes)


def _image(launch: Launch, function: int, smem_bytes: int, binding: int) -> bytes:
    attributes = [_ATTRIBUTE.pack(_CLUSTER_DIMENSION, launch.cluster, 1, 1)] if launch.cluster > 1 else []
    if launch.dependent:
        attributes.append(_ATTRIBUTE.pack(_DEPENDENT_LAUNCH, 1, 0, 0))
    geometry = (*launch.blocks, launch.threads, 1, 1, smem_bytes)
    head = _CONFIG.pack(*geometry, 0, binding + _ATTRIBUTES_AT, len(attributes), function)
    addresses, values = b"", b""
    for parameter in launch.parameters:
        addresses += struct.pack("P", binding + _VALUES_AT + len(values))
        values += parameter + bytes(-len(parameter) % 64)
    return ((head + b"".join(attributes)).ljust(_ADDRESSES_AT) + addresses).ljust(_VALUES_AT) + values
