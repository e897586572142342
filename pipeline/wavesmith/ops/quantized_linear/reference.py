"""What a layer should give. It checks kernels; it never stands in for one."""

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from wavesmith.codegen.expression.reference import Array
from wavesmith.dtypes import F32
from wavesmith.ops.gemm.reference import wrong_sums
from wavesmith.ops.program.family import definition
from wavesmith.ops.quantized_linear.spec import OP, Spec
from wavesmith.ops.weights.reference import dequantize
from wavesmith.targets import TARGETS, Target

_E8M0 = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e8m0fnu).astype(np.float32)


def _wrong(spec: Spec, inputs: Mapping[str, Any], sums: Array, result: Array, target: Target) -> Array:
    """The scale of a quantized x is not a power of two, so sums are not exact with it."""
    slack = 2.0**-18 * float(np.abs(sums).max(initial=0)) * spec.weights.quantizes_x
    return wrong_sums(spec.result, inputs, sums, result, inputs["x"], target, slack)


def wrong_elements(spec: Spec, inputs: Mapping[str, Any], result: Array, target: Target = TARGETS["cpu"]) -> Array:
    """A mask. The weights may be in f32 or in x's type."""
    x, n = inputs["x"].astype(np.float64), inputs["n"]
    exact, rounded = (
        _wrong(spec, inputs, (x @ weights.astype(np.float64).T).astype(np.float32), result, target)
        for weights in (dequantize(inputs, (n, x.shape[-1]), spec.weights, each) for each in (F32, spec.x))
    )
    return exact & rounded


def wrong_by_definition(spec: Spec, inputs: Mapping[str, Any], result: Array, target: Target) -> Array:
    """The same mask from mlir/quantized_linear/definition.mlir, if each sum is one weight."""
    scheme, x = spec.weights, inputs["x"]
    parts = [inputs[name].ravel() for name in scheme.parts()]
    given = [
        each.view(np.int8) if each.itemsize == 1 else each.astype(np.float32) if each.itemsize == 2 else each
        for each in parts
    ]
    scale_levels = _E8M0 if scheme.scale_levels is None else scheme.scale_levels
    sums = definition(OP, scheme=scheme)(x.astype(np.float32), scheme.levels, scale_levels, inputs["n"], *given)
    exact, rounded = (
        _wrong(spec, inputs, each, result, target) for each in (sums, sums.astype(x.dtype).astype(np.float32))
    )
    return exact & rounded
