"""A kernel compiler for AMD GPUs."""

import importlib
from typing import TYPE_CHECKING

from wavesmith.errors import ArgumentError, BundleError, CompileError, DeviceError, SpecError, WavesmithError
from wavesmith.functions import (
    abs,
    add,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    cast,
    clamp,
    cos,
    div,
    eq,
    erf,
    exp,
    floor_divide,
    ge,
    gelu,
    gelu_tanh,
    gt,
    le,
    log,
    lt,
    maximum,
    minimum,
    mul,
    ne,
    neg,
    pow,
    relu,
    remainder,
    rsqrt,
    sigmoid,
    silu,
    sin,
    sqrt,
    sub,
    tanh,
    where,
)
from wavesmith.jit import elementwise
from wavesmith.recording import record, serve
from wavesmith.runtime.devices import SimulatedDevice
from wavesmith.runtime.loading import load

if TYPE_CHECKING:
    from wavesmith.products import linear, matmul
    from wavesmith.quantization import Quantized, dequantize, quantize
    from wavesmith.selection import cumsum, nonzero, partition, select, unique_consecutive

__all__ = [
    "ArgumentError",
    "BundleError",
    "CompileError",
    "DeviceError",
    "Quantized",
    "SimulatedDevice",
    "SpecError",
    "WavesmithError",
    "abs",
    "add",
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
    "cast",
    "clamp",
    "cos",
    "cumsum",
    "dequantize",
    "div",
    "elementwise",
    "eq",
    "erf",
    "exp",
    "floor_divide",
    "ge",
    "gelu",
    "gelu_tanh",
    "gt",
    "le",
    "linear",
    "load",
    "log",
    "lt",
    "matmul",
    "maximum",
    "minimum",
    "mul",
    "ne",
    "neg",
    "nonzero",
    "partition",
    "pow",
    "quantize",
    "record",
    "relu",
    "remainder",
    "rsqrt",
    "select",
    "serve",
    "sigmoid",
    "silu",
    "sin",
    "sqrt",
    "sub",
    "tanh",
    "unique_consecutive",
    "where",
]

# These families load on first use, which keeps `import wavesmith` quick.
_LAZY = {
    **dict.fromkeys(("linear", "matmul"), "products"),
    **dict.fromkeys(("Quantized", "dequantize", "quantize"), "quantization"),
    **dict.fromkeys(("cumsum", "nonzero", "partition", "select", "unique_consecutive"), "selection"),
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'wavesmith' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"wavesmith.{_LAZY[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
