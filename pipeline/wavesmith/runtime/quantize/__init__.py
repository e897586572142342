"""Call quantize and dequantize kernels."""

from typing import Any

from msgspec import structs

from wavesmith.bundle.manifest import Bundle, Kernel
from wavesmith.bundle.quantization import Spec
from wavesmith.runtime.quantize.kernel import QuantizeKernel


def open_kernel(bundle: Bundle, kernel: Kernel, device: Any) -> QuantizeKernel:
    spec = Spec.from_entry(kernel.definition["op"], kernel.definition)
    alone = Bundle(structs.replace(bundle.manifest, kernels=(kernel,)), bundle.files)
    return QuantizeKernel(kernel.name, spec, lambda target, with_copies: alone, device)
