"""What a layer of experts should give. It checks kernels; it never stands in for one."""

import math
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import numpy as np

from wavesmith.codegen.expression.reference import Array
from wavesmith.codegen.values import Body, Value
from wavesmith.dtypes import F32
from wavesmith.ops.experts.programs import gated
from wavesmith.ops.experts.spec import FAMILY_NAME, Gate, Spec
from wavesmith.ops.program.family import definition
from wavesmith.ops.weights.reference import dequantize
from wavesmith.targets import TARGETS

_erf = np.vectorize(math.erf, otypes=[float])
_SHARES = {  # of its argument that each activation lets through
    "silu": lambda x: (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: (1 + _erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: x > 0,
}


def _layers(spec: Spec, inputs: Mapping[str, Any]) -> list[tuple[Array, Array]]:
    """Each stack's weights and bias."""
    width, layers = inputs["x"].shape[1], []
    for stack in spec.stacks:
        if spec.gate:
            experts, inner = inputs["experts"], inputs["intermediate"]
            shape = (experts, 2 * inner, width) if stack.name == "gate_up" else (experts, width, inner)
        else:
            shape = len(inputs["offsets"]), inputs["n"], width
        parts = {part: inputs[stack.prefix + part] for part in stack.scheme.parts()} if stack.scheme else {}
        weights = dequantize(parts, shape, stack.scheme) if stack.scheme else inputs[stack.name]
        layers.append((weights, inputs[f"{stack.prefix}bias"] if stack.bias else np.zeros(shape[:2])))
    return layers


def _product(x: Array, weights: Array, bias: Array, chosen: Array) -> Array:
    """Each row of x by the matrix that it chose, or zeros if there is no such matrix."""
    sums = np.zeros((len(x), weights.shape[1]))
    for expert in np.intersect1d(chosen, range(len(weights))).astype(int):
        own = x[chosen == expert].astype(float)
        sums[chosen == expert] = own @ weights[expert].astype(float).T + bias[expert].astype(float)
    return sums


def _gated(how: Gate, sums: Array) -> Array:
    gate, up = (sums[:, ::2], sums[:, 1::2]) if how.interleaved else np.split(sums, 2, axis=1)
    limit = how.limit or np.inf
    gate, up = gate.clip(max=limit), up.clip(-limit, limit)
    return np.asarray(gate * _SHARES[how.activation](how.alpha * gate) * (up + how.shift))


def _in_numpy(spec: Spec, inputs: Mapping[str, Any]) -> Array:
    x, (first, *others) = inputs["x"], _layers(spec, inputs)
    if not spec.gate:
        offsets = np.maximum.accumulate(inputs["offsets"])
        return _product(x, *first, np.searchsorted(offsets, np.arange(len(x)), side="right"))
    ids = inputs["ids"]
    sums = _product(x.repeat(ids.shape[1], axis=0), *first, ids.ravel())
    results = _product(_gated(spec.gate, sums), *others[0], ids.ravel()).reshape(*ids.shape, x.shape[1])
    return np.asarray(np.einsum("tch,tc->th", results, inputs["weights"].astype(float)))


def by_definition(spec: Spec, inputs: Mapping[str, Any]) -> Array:
    """From mlir/experts/definition.mlir."""
    body, routing = Body(), inputs[spec.routing_name].astype(np.int64)
    sums = [Value(body, name, "f32") for name in ("%gate", "%up")]
    result = gated(spec.gate, sums, F32, TARGETS["cpu"]).name if spec.gate else ""
    kernel = definition(FAMILY_NAME, gate=spec.gate, gate_lines=body.lines, gated=result)
    x = inputs["x"].repeat(routing.shape[1], axis=0) if spec.gate else inputs["x"]
    arrays = [np.array(each, np.float32, order="C") for each in (x, *chain(*_layers(spec, inputs)))]
    return np.asarray(kernel(*arrays, routing.ravel(), *([inputs["weights"].astype(np.float32)] if spec.gate else [])))


def wrong_rows(
    spec: Spec,
    inputs: Mapping[str, Any],
    result: Array,
    expected: Callable[[Spec, Mapping[str, Any]], Array] = _in_numpy,
) -> Array:
    """A mask. An element may be off by a few roundings of its row's size, because each step rounds to x's type."""
    wanted, rounding = expected(spec, inputs), {"bf16": 2.0**-8, "f16": 2.0**-11, "f32": 2.0**-19}[spec.x.name]
    sizes = np.abs(wanted).max(axis=1, keepdims=True, initial=0)
    return np.asarray(
        ~(np.abs(result.astype(float) - wanted) <= (6 if spec.gate else 1) * rounding * sizes).all(axis=1)
    )
