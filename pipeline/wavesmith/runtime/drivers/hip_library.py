"""Find the HIP library. Two copies in one process share no streams, so one that is already loaded comes first."""

import ctypes
import importlib.util
import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from wavesmith.errors import DeviceError
from wavesmith.files import user_path
from wavesmith.runtime.drivers.gpu import Library

_NO_DEVICE = 100
# hipDeviceProp_tR0600. No attribute gives the gfx name, and the unsuffixed call fills ROCm 5's layout.
PROPERTIES_SIZE, ARCH_NAME_OFFSET, MULTIPROCESSOR_COUNT = 1472, 1160, 63
_SYSTEM_NAMES = ("libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so", "amdhip64_7.dll", "amdhip64_6.dll")


class HipLibrary(Library):
    def error_name(self, status: int) -> str:
        self.functions.hipGetErrorName.restype = ctypes.c_char_p
        return str(self.functions.hipGetErrorName(status).decode())

    def device_count(self) -> int:
        count = ctypes.c_int()
        status = self.functions.hipGetDeviceCount(ctypes.byref(count))
        self.check("hipGetDeviceCount", 0 if status == _NO_DEVICE else status)
        return count.value

    def version(self) -> str:
        number = self.query("hipRuntimeGetVersion")
        return f"{number // 10_000_000}.{number // 100_000 % 100}"

    def describe(self, index: int) -> tuple[str, str, int]:
        """A GPU's product name, its gfx name with suffixes, and its count of multiprocessors."""
        properties = ctypes.create_string_buffer(PROPERTIES_SIZE)
        self.call("hipGetDevicePropertiesR0600", properties, index)
        chip = ctypes.string_at(ctypes.addressof(properties) + ARCH_NAME_OFFSET).decode()
        return properties.value.decode(), chip, self.query("hipDeviceGetAttribute", MULTIPROCESSOR_COUNT, index)


def _already_loaded() -> list[str]:
    maps = Path("/proc/self/maps")
    return (
        re.findall(r" (/.*/libamdhip64[^/\n]*)$", os.fsdecode(maps.read_bytes()), re.MULTILINE)[:1]
        if maps.exists()
        else []
    )


def candidates() -> Iterator[str]:
    yield from _already_loaded()
    for package in ("torch", "_rocm_sdk_core"):
        spec = importlib.util.find_spec(package)
        for folder in (spec.submodule_search_locations or []) if spec else []:
            yield from map(
                str, sorted(Path(folder).glob("lib/libamdhip64.so*")) + sorted(Path(folder).glob("bin/amdhip64*.dll"))
            )
    rocm = user_path(os.environ.get("ROCM_PATH") or "/opt/rocm") / "lib"
    yield from (str(rocm / name) for name in _SYSTEM_NAMES if (rocm / name).exists())
    yield from _SYSTEM_NAMES


@cache
def hip_library() -> HipLibrary:
    problem = "libamdhip64 was not found"
    for path in candidates():
        try:
            library = HipLibrary(path)
        except OSError as error:
            problem = str(error) if os.path.isabs(path) else problem
            continue
        library.path = next(iter(_already_loaded()), path)  # IREE wants a whole path
        return library
    raise DeviceError(
        f"no HIP driver: {problem}; install ROCm 6.0 or later or a ROCm build of PyTorch, or set ROCM_PATH"
    )
