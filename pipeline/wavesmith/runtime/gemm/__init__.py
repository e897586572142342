"""Call matrix products."""

from typing import Any

from wavesmith.bundle.manifest import Bundle, Kernel
from wavesmith.runtime.gemm.kernel import BundledSource, GemmKernel


def open_kernel(bundle: Bundle, kernel: Kernel, device: Any) -> GemmKernel:
    return GemmKernel(BundledSource(bundle, kernel), device)
