"""Facts about the CPU that this process runs on."""

import ctypes
import mmap
import platform
from functools import cache

from numpy._core._multiarray_umath import __cpu_features__

from wavesmith.errors import DeviceError

_HUGE_PAGES_FROM = 2**22  # bytes; NumPy's own threshold


@cache
def cpu_levels() -> tuple[str, ...]:
    """The instruction sets that this CPU runs, best last."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        return ("aarch64",)
    if not all(__cpu_features__.get(feature) for feature in ("AVX2", "FMA3", "F16C")):
        raise DeviceError(
            f"the cpu target needs AArch64, or x86-64 with AVX2 and FMA; this {platform.machine()} is neither"
        )
    has_avx512 = all(__cpu_features__.get(f"AVX512{part}") for part in ("F", "BW", "CD", "DQ", "VL"))
    return ("x86-64-v3", "x86-64-v4") if has_avx512 else ("x86-64-v3",)


def prefer_huge_pages(address: int, length: int) -> None:
    """The first touch of a large new array otherwise takes longer than the kernel that fills it."""
    if length >= _HUGE_PAGES_FROM and hasattr(mmap, "MADV_HUGEPAGE"):
        slack = -address % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(address + slack), ctypes.c_size_t(length - slack), mmap.MADV_HUGEPAGE)
