"""Run a 4-bit linear layer on any place, from NumPy arrays to a NumPy array."""

import numpy as np

import wavesmith as ws
from quantize.support import TYPES, mapped, to_numpy, to_torch
from wavesmith.dtypes import F32
from wavesmith.ops.quantize import reference
from wavesmith.ops.quantize import spec as quantization
from wavesmith.ops.quantized_linear.checks import sample_inputs
from wavesmith.ops.quantized_linear.reference import wrong_elements


def quantized(w, format="nf4", block=64, nested=False):
    spec = quantization.Spec.of("quantize", format, F32, block, nested, False)
    return ws.Quantized(format, block, w.shape, "f32", **reference.quantize(w.astype("f4"), spec))


def plain(q):
    return reference.dequantize(q.arrays, q.size, q.spec).reshape(q.shape).astype("f8")


def put(place, value):
    if isinstance(value, ws.Quantized):
        return mapped(lambda array: put(place, array), value)
    return place.put(to_torch(value)) if isinstance(value, np.ndarray) else value


def linear(place, x, q, operands=None, **options):
    if operands:
        options["operands"] = {name: put(place, value) for name, value in operands.items()}
    return to_numpy(place.call(ws.linear, put(place, x), put(place, q), **options))


def held(scheme, shape, parts, dtype="f32"):
    keys = {"block_rows": scheme.block_rows, "quantizes_x": scheme.quantizes_x}
    return ws.Quantized(
        scheme.format, scheme.block_size, shape, dtype, **{name: parts[name] for name in scheme.parts()}, **keys
    )


def exact_case(spec, shape, n, random, every_level=False):
    """The inputs by name, and their weights as a Quantized."""
    inputs, weights = sample_inputs(spec, shape, n, random, every_level), spec.weights
    return inputs, held(weights, (n, shape[-1]), inputs)


def check_exact(place, spec, shape, n, random, every_level=False, **options):
    inputs, q = exact_case(spec, shape, n, random, every_level)
    operands = {each.name: inputs[each.name] for each in spec.epilogue.operands}
    options |= {"activation": spec.epilogue.activation, "epilogue": spec.epilogue.text, "dtype": spec.out.name}
    result = linear(place, inputs["x"], q, operands, **options)
    assert (result.shape, result.dtype) == ((*shape[:-1], n), spec.out.numpy)
    wrong = np.argwhere(wrong_elements(spec, inputs, result))
    assert not wrong.size, f"x of {shape} by {q}: {len(wrong)} are wrong, first {wrong[:3].tolist()}"


def check_real_weights(place, spec, m, n, k, random, **options):
    """Scales of any size, in rows that differ a hundredfold. Each column may be off by a rounding of its weights."""
    weights = spec.weights
    w = random.standard_normal((n, k)) * 10 ** random.uniform(-1, 1, (n, 1))
    q, x = quantized(w, weights.format, weights.block_size, weights.nested), random.standard_normal((m, k))
    x = x.astype(TYPES[spec.x.name])
    error = linear(place, x, q, **options).astype("f8") - x.astype("f8") @ plain(q).T
    rounding = {"bf16": 2**-8, "f16": 2**-11, "f32": 2**-20}[spec.x.name]
    assert (np.abs(error) <= 8 * rounding * np.linalg.norm(plain(q), axis=1)).all()
