"""Run the quantize family on any place, from NumPy arrays to NumPy arrays."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import torch

import wavesmith as ws
from wavesmith.ops.quantize import reference
from wavesmith.ops.quantize.checks import differences

TYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}


def to_torch(array):
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16).copy()).view(torch.bfloat16)
    return torch.from_numpy(array.copy())


def to_numpy(tensor):
    tensor = tensor.detach().cpu()
    return tensor.view(torch.int16).numpy().view(TYPES["bf16"]) if tensor.dtype == torch.bfloat16 else tensor.numpy()


def mapped(function, q):
    return replace(q, **{name: function(array) for name, array in q.arrays.items()})


def quantize(place, x, *args, table=None, **options):
    table = None if table is None else place.put(to_torch(table))
    return mapped(to_numpy, place.call(ws.quantize, place.put(to_torch(x)), *args, table=table, **options))


def dequantize(place, q, **options):
    return to_numpy(place.call(ws.dequantize, mapped(lambda array: place.put(to_torch(array)), q), **options))


def assert_same_bits(found, wanted):
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    wrong = differences(found.ravel(), wanted.ravel())
    assert not wrong.size, f"at {wrong[:5]}: {found.ravel()[wrong[:5]]}, not {wanted.ravel()[wrong[:5]]}"


def assert_is_reference(q, x):
    for name, wanted in reference.quantize(x, q.spec, q.table).items():
        assert_same_bits(q.arrays[name], wanted)


def check_round_trip(place, x, *args, schedule=None, **options):
    q = quantize(place, x, *args, schedule=schedule, **options)
    assert_is_reference(q, x)
    restored = dequantize(place, q, schedule=schedule)
    assert_same_bits(restored, reference.dequantize(q.arrays, x.size, q.spec).reshape(x.shape))
    return q, restored


@np.errstate(over="ignore")
def weights(dtype, block, length=None, seed=0):
    """Blocks of very different sizes, one of zeros, and an odd tail."""
    random = np.random.default_rng(seed)
    length = length or max(3 * block, 8192) + block + 13
    x = (
        random.standard_normal(length) ** 3
        * (10.0 ** random.integers(-3, 3, length // block + 1)).repeat(block)[:length]
    )
    x[block : 2 * block] = 0
    return x.astype(TYPES[dtype])
