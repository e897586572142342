"""A kernel compiler for AMD GPUs."""

from wavesmith.errors import ArgumentError, BundleError, CompileError, DeviceError, SpecError, WavesmithError
from wavesmith.functions import abs, add, bitwise_and, bitwise_not, bitwise_or, bitwise_xor, cast, clamp, cos, div, eq, erf, exp, floor_divide, ge, gelu, gelu_tanh, gt, le, log, lt, maximum, minimum, mul, ne, neg, pow, relu, remainder, rsqrt, sigmoid, silu, sin, sqrt, sub, tanh, where
from wavesmith.jit import elementwise
from wavesmith.runtime.devices import SimulatedDevice
from wavesmith.runtime.loading import load

__all__ = ['ArgumentError', 'BundleError', 'CompileError', 'DeviceError', 'SimulatedDevice', 'SpecError', 'WavesmithError', 'abs', 'add', 'bitwise_and', 'bitwise_not', 'bitwise_or', 'bitwise_xor', 'cast', 'clamp', 'cos', 'div', 'elementwise', 'eq', 'erf', 'exp', 'floor_divide', 'ge', 'gelu', 'gelu_tanh', 'gt', 'le', 'load', 'log', 'lt', 'maximum', 'minimum', 'mul', 'ne', 'neg', 'pow', 'relu', 'remainder', 'rsqrt', 'sigmoid', 'silu', 'sin', 'sqrt', 'sub', 'tanh', 'where']
