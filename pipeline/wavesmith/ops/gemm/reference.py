"""What a product should give, computed by NumPy. It checks kernels; it never stands in for one."""

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from wavesmith.codegen.expression.agreement import disagreements
from wavesmith.codegen.expression.nodes import Node
from wavesmith.codegen.expression.reference import Array
from wavesmith.codegen.tiles.product import MX_BLOCK
from wavesmith.ops.gemm.spec import PRODUCT, Spec
from wavesmith.targets import TARGETS, Target


def _values(stored: Array, scales: Array | None) -> Array:
    """With K last."""
    if stored.dtype == np.uint8:
        codes = np.stack([stored & 15, stored >> 4], axis=-1).reshape(*stored.shape[:-1], -1)
        stored = codes.view(ml_dtypes.float4_e2m1fn)
    values = stored.astype(np.float64)
    return values if scales is None else values * np.exp2(scales - 127.0).repeat(MX_BLOCK, axis=-1)


def sums(spec: Spec, inputs: Mapping[str, Any]) -> Array:
    """Exact, for inputs whose sums f32 can hold."""
    arrays = [inputs[each.name] for each in spec.factors]
    if spec.op == "matmul":
        arrays[1::2] = [each.swapaxes(-1, -2) if each.ndim > 1 else each for each in arrays[1::2]]
    a, b = (_values(arrays[i], arrays[i + 2] if spec.mx else None) for i in (0, 1))
    return np.asarray(a @ (b.swapaxes(-1, -2) if b.ndim > 1 else b)).astype(
        np.int32 if spec.a.name == "i8" else np.float32
    )


def wrong_sums(
    tree: Node, inputs: Mapping[str, Any], exact: Array, result: Array, factor: Array, target: Target, leeway: float = 0
) -> Array:
    """A mask. The sums must be exact where the chip's are, and the epilogue is allowed its rounding.

    `factor` is the first, whose last axis is K. A sum may be off by `leeway` on any chip.
    """
    slack = {PRODUCT: leeway} if leeway else {}
    if target.has_inexact_matrix_sums and factor.dtype.itemsize == 2:
        # Each pair of products may cost the running sum a last bit. A missing term costs at least an eighth.
        slack[PRODUCT] = leeway + min(factor.shape[-1] * 2.0**-23 * (float(np.abs(exact).max(initial=0)) + 16), 1 / 16)
    return disagreements(tree, {**inputs, PRODUCT: exact}, result, slack)


def wrong_elements(spec: Spec, inputs: Mapping[str, Any], result: Array, target: Target = TARGETS["cpu"]) -> Array:
    return wrong_sums(spec.result, inputs, sums(spec, inputs), result, inputs[spec.factors[0].name], target)
