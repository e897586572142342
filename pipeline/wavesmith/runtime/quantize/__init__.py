"""Call quantize and dequantize kernels."""

from functools import cache, partial
from typing import Any

from msgspec import structs

from wavesmith.bundle.manifest import Bundle, Kernel, Parameter
from wavesmith.bundle.quantization import Spec
from wavesmith.dtypes import DType
from wavesmith.runtime.elementwise import BundledSource, ElementwiseKernel
from wavesmith.runtime.invocation import variants_for
from wavesmith.runtime.quantize.kernel import QuantizeKernel
from wavesmith.targets import Target


def open_kernel(bundle: Bundle, kernel: Kernel, device: Any) -> QuantizeKernel:
    @cache
    def copier(dtype: DType, target: Target) -> ElementwiseKernel:
        variants = tuple(each for each in kernel.variants if each.function.startswith(f"copy_{dtype}_"))
        source, result = Parameter("x", dtype.name), Parameter("out", dtype.name, reads=("x",))
        copy = structs.replace(kernel, inputs=(source,), outputs=(result,), variants=variants)
        return ElementwiseKernel(BundledSource(bundle, copy))

    spec = Spec.from_entry(kernel.definition["op"], kernel.definition)
    return QuantizeKernel(kernel.name, spec, partial(variants_for, bundle, kernel), copier, device)
