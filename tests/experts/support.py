"""Run a layer of experts on any place, from NumPy arrays."""

import numpy as np
import torch

import wavesmith as ws
from quantize.support import to_numpy
from quantized_linear.support import held, put
from wavesmith.ops.experts.checks import sample_inputs
from wavesmith.ops.experts.reference import wrong_rows


def _weights(place, stack, inputs, shape):
    if stack.scheme:
        return put(
            place, held(stack.scheme, shape, {part: inputs[stack.prefix + part] for part in stack.scheme.parts()})
        )
    plain = inputs[stack.name]
    return put(place, plain) if plain.flags.c_contiguous else put(place, plain.swapaxes(1, 2)).mT


def run(place, spec, inputs, shape, **options):
    """`shape` is that of w, or of down."""
    shapes = [(shape[0], 2 * shape[2], shape[1]), shape][-len(spec.stacks) :]
    weights = [_weights(place, *each, inputs=inputs, shape=own) for *each, own in zip(spec.stacks, shapes, strict=True)]
    routing = [put(place, inputs[name]) for name in ("offsets", "ids", "weights") if name in inputs]
    options |= {name: put(place, each) for name, each in inputs.items() if name.endswith("bias")}
    function, gate = (ws.moe, spec.gate._asdict()) if spec.gate else (ws.grouped_linear, {})
    x = inputs["x"] if isinstance(inputs["x"], torch.Tensor) else put(place, inputs["x"])
    return to_numpy(place.call(function, x, *weights, *routing, **gate, **options))


def check(place, spec, shape, routing, tokens, **options):
    inputs = sample_inputs(spec, shape, routing, tokens, np.random.default_rng(tokens))
    result = run(place, spec, inputs, shape, **options)
    assert (result.shape, result.dtype) == ((tokens, shape[1]), spec.x.numpy)
    wrong = np.flatnonzero(wrong_rows(spec, inputs, result))
    assert not wrong.size, f"{spec}, {tokens} tokens, {shape}: rows {wrong[:5]} are wrong"
    return inputs, result
