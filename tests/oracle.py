"""What PyTorch gives for an expression of ours, and how to compare with it."""

import math

import torch
from torch.nn import functional

from wavesmith.dtypes import DTYPES

TORCH_TYPES = {name: getattr(torch, dtype.long_name) for name, dtype in DTYPES.items()}
NAMES = {dtype: name for name, dtype in TORCH_TYPES.items()}
FLOATS = ("f64", "f32", "f16", "bf16")
FP8 = tuple(name for name in DTYPES if name.startswith("f8"))
INTEGERS = ("i8", "i16", "i32", "i64", "u8")
WIDE_UNSIGNED = ("u16", "u32", "u64")  # PyTorch stores these, and has few ops on them

_NAMESPACE = {
    **vars(torch),
    **{name: getattr(functional, name) for name in ("silu", "gelu", "softplus", "mish", "elu", "leaky_relu")},
    **{name: getattr(functional, name) for name in ("hardsigmoid", "hardswish")},
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "cast": lambda x, name: x.to(TORCH_TYPES[name]),
}


def by_torch(expression, **inputs):
    return eval(expression, _NAMESPACE, inputs)


def batches(expressions, inputs):
    """As many results in each kernel as it can hold, since compiles are what the tests spend their time on."""
    size = 16 - inputs
    return [expressions[start : start + size] for start in range(0, len(expressions), size)]


def assert_equal(result, expected, note=""):
    assert result.dtype == expected.dtype, note
    if expected.dtype.is_floating_point:
        result, expected = result.double(), expected.double()
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{note}: {text}")


def ulp_errors(result, exact):
    """Against an f64 result, in steps of the result's own type. A wrong infinity or NaN counts as infinite."""
    info = torch.finfo(result.dtype)
    rounded, found = exact.to(result.dtype).double(), result.double()
    binade = torch.floor(torch.log2(exact.abs().clamp(info.tiny, info.max)))
    beyond_largest = 2.0 * 2.0 ** math.floor(math.log2(info.max * 0.99))
    errors = (found.clamp(-beyond_largest, beyond_largest) - exact).abs() / (info.eps * 2.0**binade)
    is_same = (found == rounded) | (found.isnan() & exact.isnan())
    return torch.where(is_same, 0, errors.nan_to_num(math.inf, math.inf))
