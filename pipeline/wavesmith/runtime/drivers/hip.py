"""AMD's HIP module API, through ctypes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import Any, ClassVar

from wavesmith.errors import DeviceError, SpecError
from wavesmith.runtime.drivers import Launcher, Parameters
from wavesmith.runtime.drivers.gpu import GpuDriver
from wavesmith.runtime.drivers.hip_library import hip_library
from wavesmith.runtime.drivers.hip_memory import Pool
from wavesmith.targets import find_target

_COPY_BY_ADDRESS = 4  # hipMemcpyDefault


class HipDriver(GpuDriver):
    NAMES: ClassVar = {
        "load": "hipModuleLoadData",
        "function": "hipModuleGetFunction",
        "wait": "hipStreamSynchronize",
    }

    def __init__(self, index: int) -> None:
        library = hip_library()
        super().__init__(library, index)
        if index >= library.device_count():
            raise DeviceError(
                f"there is no hip:{index}; HIP finds {library.device_count()} GPUs (try `wavesmith doctor`)"
            )
        self._pool = Pool(library)
        self.product, chip, processors = library.describe(index)
        try:
            self.target = find_target(chip)
        except SpecError:
            raise DeviceError(
                f"hip:{index} is a {chip}, which is not among `wavesmith targets`; describe it in a file"
            ) from None
        # On a Radeon, HIP counts pairs of CUs unless it is told not to.
        self.units = processors * (2 if self.target.major > 9 and os.environ.get("GPU_ENABLE_WGP_MODE") != "0" else 1)

    @contextmanager
    def current(self) -> Iterator[None]:
        before = self.library.query("hipGetDevice")
        self.library.call("hipSetDevice", self.index)
        try:
            yield
        finally:
            self.library.call("hipSetDevice", before)

    def launcher(self, function: Any, sizes: tuple[int, ...], parameters: Parameters) -> Launcher:
        functions, pointers, current = self.library.functions, parameters.pointers, c_int()
        get_device, launch_kernel = self.library.quick("hipGetDevice"), functions.hipModuleLaunchKernel
        reference = byref(current)

        def launch(stream: int) -> None:
            # Under another device, older HIP would launch there instead of refusing.
            if get_device[0](reference) or current.value != self.index:
                with self.current():
                    status = launch_kernel(function, *sizes, c_void_p(stream), pointers, None)
            else:
                status = launch_kernel(function, *sizes, c_void_p(stream), pointers, None)
            if status:
                self.library.check("hipModuleLaunchKernel", status)

        return launch

    def allocate(self, length: int, stream: int) -> int:
        with self.current():
            return self._pool.allocate(length, stream)

    def free(self, address: int, stream: int) -> None:
        with self.current():
            self._pool.free(address, stream)

    def trim(self, kept_bytes: int) -> None:
        with self.current():
            self._pool.trim(kept_bytes)

    def copy(self, destination: int, source: int, length: int, stream: int) -> None:
        with self.current():
            arguments = c_void_p(destination), c_void_p(source), c_size_t(length), _COPY_BY_ADDRESS, c_void_p(stream)
            self.library.call("hipMemcpyAsync", *arguments)
