"""The arguments of someone else's kernel: arrays and numbers as bytes, and the memory that it may touch."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from wavesmith.errors import ArgumentError, counted
from wavesmith.isa.assembly import Argument, GfxKernel
from wavesmith.runtime.arrays import adopt, view_of
from wavesmith.sim import Region

_POINTER_BYTES = 8


def region_of(name: str, array: Any) -> Region | None:
    """None for what is no array."""
    if isinstance(array, np.ndarray):
        if array.dtype.hasobject or not array.dtype.isnative:
            raise ArgumentError(f"{name} holds {array.dtype}, which a GPU cannot read")
        return Region.of(name, array, writable=array.flags.writeable)
    torch: Any = sys.modules.get("torch")
    if not (torch and isinstance(array, torch.Tensor)):
        return None
    if not array.is_cpu or array.is_conj() or array.is_neg():
        raise ArgumentError(f"{name} must be a plain tensor on the CPU; use .cpu(), .resolve_conj() and .resolve_neg()")
    # Only its place in memory matters, so any type of its size will do.
    size = array.element_size()
    (array,) = adopt([name], [array], None)
    view = view_of(array.detach().view(getattr(torch, f"int{8 * size}", array.dtype)))
    strides = tuple(stride * size for stride in view.strides)
    return Region(name, view.address, size, view.shape, strides, writable=True, owner=array)


def _bytes_of(name: str, value: Any, parameter: Argument) -> bytes:
    size = parameter.size
    if isinstance(value, np.generic | bytes):
        data = value if isinstance(value, bytes) else value.tobytes()
        if len(data) != size:
            raise ArgumentError(f"{name} takes {size} bytes, but this {type(value).__name__} has {len(data)}")
        return bytes(data)
    if value is None and size == _POINTER_BYTES:
        return bytes(size)
    if isinstance(value, int):
        if not -(256**size) // 2 <= value < 256**size:
            raise ArgumentError(f"{value} does not fit {name}, which has {size} bytes")
        return int(value % 256**size).to_bytes(size, "little")
    if isinstance(value, float) and size in (4, 8) and parameter.kind == "by_value":
        return np.array(value, f"f{size}").tobytes()
    wanted = "an array or None" if parameter.kind == "global_buffer" else f"a NumPy scalar of {size} bytes"
    raise ArgumentError(f"{name} takes {wanted}, not {value!r:.40}")


def pack(kernel: GfxKernel, values: Sequence[Any], names: Sequence[str] = ()) -> tuple[list[bytes], list[Region]]:
    parameters = kernel.explicit_arguments
    if len(values) != len(parameters):
        kinds = ", ".join("pointer" if each.kind == "global_buffer" else f"{each.size} bytes" for each in parameters)
        raise ArgumentError(
            f"{kernel.name} takes {counted(len(parameters), 'argument')} ({kinds:.300}), but was given {len(values)}"
        )
    packed, regions = [], []
    for position, (parameter, value) in enumerate(zip(parameters, values, strict=True)):
        name = names[position] if position < len(names) else parameter.name or f"argument {position}"
        if region := region_of(name, value):
            if parameter.size != _POINTER_BYTES:
                raise ArgumentError(f"{name} takes a scalar of {parameter.size} bytes, not an array")
            regions.append(region)
        packed.append(_bytes_of(name, region.address if region else value, parameter))
    return packed, regions
