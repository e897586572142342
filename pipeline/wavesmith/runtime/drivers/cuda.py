"""NVIDIA's driver API, through ctypes."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_void_p
from functools import cache
from typing import Any, ClassVar

from wavesmith.bundle.manifest import Dispatch
from wavesmith.errors import DeviceError
from wavesmith.runtime.drivers import Launcher, Parameters
from wavesmith.runtime.drivers.gpu import GpuDriver, Library
from wavesmith.targets import TARGETS

_MULTIPROCESSOR_COUNT, _COMPUTE_CAPABILITY_MAJOR = 16, 75
_MAX_DYNAMIC_SHARED_SIZE = 8
_WRONG_CONTEXT = (201, 400)  # none is current; another device's is


class _LaunchConfiguration(ctypes.Structure):
    _fields_ = (("sizes", ctypes.c_uint * 7), ("stream", c_void_p), ("attributes", c_void_p), ("count", ctypes.c_uint))


class CudaLibrary(Library):
    def error_name(self, status: int) -> str:
        name = ctypes.c_char_p()
        self.functions.cuGetErrorName(status, byref(name))
        return (name.value or b"unknown error").decode()

    def device_count(self) -> int:
        return int(self.query("cuDeviceGetCount"))

    def version(self) -> str:
        number = self.query("cuDriverGetVersion")
        return f"{number // 1000}.{number % 1000 // 10}"


@cache
def cuda_library() -> CudaLibrary:
    name = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    try:
        library = CudaLibrary(name)
    except OSError:
        raise DeviceError(f"no CUDA driver: {name} was not found; install NVIDIA's driver") from None
    library.call("cuInit", 0)
    return library


class CudaDriver(GpuDriver):
    NAMES: ClassVar = {
        "load": "cuModuleLoadData",
        "function": "cuModuleGetFunction",
        "wait": "cuStreamSynchronize",
    }

    def __init__(self, index: int) -> None:
        library = cuda_library()
        super().__init__(library, index)
        if index >= library.device_count():
            raise DeviceError(f"there is no cuda:{index}; CUDA finds {library.device_count()} GPUs")
        device, name = library.query("cuDeviceGet", index), ctypes.create_string_buffer(256)
        library.call("cuDeviceGetName", name, len(name), device)
        self.product, self.target = name.value.decode(), TARGETS["cuda"]
        self.units = library.query("cuDeviceGetAttribute", _MULTIPROCESSOR_COUNT, device)
        if library.query("cuDeviceGetAttribute", _COMPUTE_CAPABILITY_MAJOR, device) < 8:
            raise DeviceError(f"{self.product} is too old; the cuda target needs compute capability 8.0")
        # The context that PyTorch and IREE use too.
        self._context = c_void_p(library.query("cuDevicePrimaryCtxRetain", device, kind=c_void_p))

    @contextmanager
    def current(self) -> Iterator[None]:
        self.library.call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self.library.query("cuCtxPopCurrent_v2", kind=c_void_p)

    def _function(self, code: bytes, dispatch: Dispatch) -> Any:
        function = super()._function(code, dispatch)
        if dispatch.shared_bytes:
            with self.current():
                self.library.call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE, dispatch.shared_bytes)
        return function

    def launcher(self, function: Any, sizes: tuple[int, ...], parameters: Parameters) -> Launcher:
        configuration, pointers = _LaunchConfiguration(sizes), byref(parameters.pointers)
        function = c_void_p.from_param(function.value)  # converted once, and not at each launch
        reference, launch_kernel = byref(configuration), self.library.quick("cuLaunchKernelEx")

        def launch(stream: int) -> None:
            configuration.stream = stream
            # Our context is nearly always current, and CUDA refuses cleanly when it is not.
            if status := launch_kernel[0](reference, function, pointers, None):
                if status in _WRONG_CONTEXT:
                    with self.current():
                        status = launch_kernel[0](reference, function, pointers, None)
                self.library.check("cuLaunchKernelEx", status)

        return launch

    def allocate(self, length: int, stream: int) -> int:
        with self.current():
            return int(self.library.query("cuMemAllocAsync", c_size_t(length or 1), c_void_p(stream), kind=c_void_p))

    def free(self, address: int, stream: int) -> None:
        with self.current():
            self.library.call("cuMemFreeAsync", c_void_p(address), c_void_p(stream))

    def trim(self, kept_bytes: int) -> None:
        """CUDA does so itself, at each wait."""

    def copy(self, destination: int, source: int, length: int, stream: int) -> None:
        with self.current():
            self.library.call(
                "cuMemcpyAsync", c_void_p(destination), c_void_p(source), c_size_t(length), c_void_p(stream)
            )
