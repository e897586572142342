"""What a layer should give. It checks kernels; it never stands in for one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from wavesmith.codegen.expression.reference import Array
from wavesmith.dtypes import F32
from wavesmith.ops.gemm.reference import wrong_sums
from wavesmith.ops.program.family import definition
from wavesmith.ops.quantize.reference import dequantize
from wavesmith.ops.quantize.spec import FORMATS
from wavesmith.ops.quantize.tables import levels
from wavesmith.ops.quantized_linear.spec import OP, Spec
from wavesmith.targets import TARGETS, Target


def wrong_elements(spec: Spec, inputs: Mapping[str, Any], result: Array, target: Target = TARGETS["cpu"]) -> Array:
    """A mask. The weights may be in f32 or in x's type."""
    x, n = inputs["x"].astype(np.float64), inputs["n"]

    def wrong(as_type: Any) -> Array:
        weights = dequantize(inputs, n * x.shape[-1], replace(spec.weights, dtype=as_type)).astype(np.float64)
        sums = (x @ weights.reshape(n, x.shape[-1]).T).astype(np.float32)
        return wrong_sums(spec.result, inputs, sums, result, inputs["x"], target)

    return wrong(F32) & wrong(spec.x)


def wrong_by_definition(spec: Spec, inputs: Mapping[str, Any], result: Array, target: Target) -> Array:
    """The same mask from mlir/quantized_linear/definition.mlir, if each sum is one weight."""
    weights, x = spec.weights, inputs["x"]
    parts = [inputs[name].ravel() for name in weights.parts(0)]
    run = definition(OP, block_size=weights.block_size, nested=weights.nested)
    given = [each.view(np.int8) if each.dtype == np.uint8 else each for each in parts]
    sums = run(x.astype(np.float32), levels(weights.format), levels(FORMATS["int8"]), inputs["n"], *given)
    exact, rounded = (
        wrong_sums(spec.result, inputs, each, result, x, target)
        for each in (sums, sums.astype(x.dtype).astype(np.float32))
    )
    return exact & rounded
