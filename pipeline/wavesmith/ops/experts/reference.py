"""What a layer of experts should give, in f64. It checks kernels; it never stands in for one."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from wavesmith.codegen.expression.reference import Array
from wavesmith.ops.experts.spec import Gate, Spec, Stack
from wavesmith.ops.weights.reference import dequantize

_erf = np.vectorize(math.erf, otypes=[float])
_SHARES = {  # of its argument that each activation lets through
    "silu": lambda x: (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: (1 + _erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: x > 0,
}


def _product(stack: Stack, inputs: Mapping[str, Any], shape: tuple[int, ...], x: Array, chosen: Array) -> Array:
    """Each row of x by the matrix that it chose, or zeros if there is no such matrix."""
    if stack.scheme:
        weights = dequantize({part: inputs[stack.prefix + part] for part in stack.scheme.parts()}, shape, stack.scheme)
    else:
        weights = inputs[stack.name]
    sums = np.zeros((len(x), shape[1]))
    for expert in np.intersect1d(chosen, range(shape[0])).astype(int):
        bias = inputs[f"{stack.prefix}bias"][expert].astype(float) if stack.bias else 0
        sums[chosen == expert] = x[chosen == expert].astype(float) @ weights[expert].astype(float).T + bias
    return sums


def _gated(how: Gate, sums: Array) -> Array:
    gate, up = (sums[:, ::2], sums[:, 1::2]) if how.interleaved else np.split(sums, 2, axis=1)
    limit = how.limit or np.inf
    gate, up = gate.clip(max=limit), up.clip(-limit, limit)
    return np.asarray(gate * _SHARES[how.activation](how.alpha * gate) * (up + how.shift))


def expected(spec: Spec, inputs: Mapping[str, Any]) -> Array:
    x = inputs["x"]
    if not spec.gate:
        offsets = np.maximum.accumulate(inputs["offsets"])
        chosen = np.searchsorted(offsets, np.arange(len(x)), side="right")
        return _product(spec.stacks[0], inputs, (len(offsets), inputs["n"], x.shape[1]), x, chosen)
    (gate_up, down), ids, (experts, intermediate, hidden) = (
        spec.stacks,
        inputs["ids"],
        (inputs["experts"], inputs["intermediate"], x.shape[1]),
    )
    sums = _product(gate_up, inputs, (experts, 2 * intermediate, hidden), x.repeat(ids.shape[1], axis=0), ids.ravel())
    results = _product(down, inputs, (experts, hidden, intermediate), _gated(spec.gate, sums), ids.ravel())
    return np.asarray(np.einsum("tch,tc->th", results.reshape(*ids.shape, hidden), inputs["weights"].astype(float)))


def wrong_rows(spec: Spec, inputs: Mapping[str, Any], result: Array) -> Array:
    """A mask. An element may be off by a few roundings of its row's size, because each step rounds to x's type."""
    wanted, rounding = expected(spec, inputs), {"bf16": 2.0**-8, "f16": 2.0**-11, "f32": 2.0**-19}[spec.x.name]
    sizes = np.abs(wanted).max(axis=1, keepdims=True, initial=0)
    return np.asarray(
        ~(np.abs(result.astype(float) - wanted) <= (6 if spec.gate else 1) * rounding * sizes).all(axis=1)
    )
