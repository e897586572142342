"""The kernels behind ws.quantize and ws.dequantize, for these formats."""

from functools import lru_cache, partial

from wavesmith.jit import Compiling
from wavesmith.ops.quantize.kernels import spec_of
from wavesmith.ops.quantize_matrix.family import FAMILY
from wavesmith.ops.quantize_matrix.spec import Spec
from wavesmith.runtime.kernel import Runnable
from wavesmith.schedules import Overrides


@lru_cache(1024)
def matrix_kernel(spec: Spec, overrides: Overrides) -> Runnable:
    inputs = spec.signature.inputs
    names, sizes = [each.name for each in inputs], [each.name for each in inputs if each.is_size]
    return Runnable(Compiling(FAMILY, spec.op.removesuffix("_matrix"), names, partial(spec_of, spec), overrides, sizes))
