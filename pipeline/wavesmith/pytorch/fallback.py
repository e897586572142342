"""Run a kernel's ops one by one in PyTorch, for calls that its compiled code cannot serve."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._C._dynamo.guards import _reinterpret_tensor

from wavesmith.pytorch.buffers import Access, Buffer, View
from wavesmith.pytorch.kernels import Apply, Kernel, Value
from wavesmith.pytorch.sizes import Size


def run_in_eager(kernel: Kernel, given: Mapping[Buffer, Any], value_of: Callable[[Size], int]) -> None:
    sizes = tuple(map(value_of, kernel.sizes)) or (1,)

    def strided(access: Access) -> Any:
        strides = tuple(map(value_of, access.strides)) or (0,)
        return _reinterpret_tensor(given[access.buffer], sizes, strides, value_of(access.offset))

    def indexed(access: Access) -> tuple[Any, Any]:
        """The buffer's memory, and where each element lies in it."""
        assert access.extra and access.ids
        ids, count, stride = strided(access.ids).long(), value_of(access.extra.size), value_of(access.extra.stride)
        places = ids.where((ids >= 0) & (ids < count), 2**62 // max(stride, 1)) * stride  # PyTorch then refuses it
        length = (count - 1) * stride + 1
        for axis, step in enumerate(map(value_of, access.strides)):
            places += torch.arange(sizes[axis], device=ids.device).view(-1, *[1] * len(sizes[axis + 1 :])) * step
            length += (sizes[axis] - 1) * step
        return _reinterpret_tensor(given[access.buffer], (length,), (1,), value_of(access.offset)), places

    values: dict[Value, Any] = {}
    for value in kernel.values if 0 not in sizes[: len(sizes) - kernel.reduced] or kernel.kind == "select" else ():
        if isinstance(value, Apply):
            result = value.step.in_eager(*(values[each] for each in value.operands))
            is_spread = value.step.kind == "select" or 0 in sizes
            values[value] = result if is_spread else result.expand(sizes)
        elif isinstance(value, Access):
            values[value] = torch.Tensor.__getitem__(*indexed(value)) if value.ids else strided(value)
        elif isinstance(value, Buffer):
            values[value] = given[value]
    for place, value, _ in kernel.stores if values else ():
        result = values[value]
        if isinstance(place, View) and place.sizes:
            given[place.buffer][: len(result)] = result
        elif isinstance(place, View):
            given[place.buffer].fill_(len(result))
        elif place.ids:
            memory, places = indexed(place)
            memory[places] = result
        elif kernel.reduced and place.strides[-1] == 0:
            shape, strides = (*sizes[:-1], 1), tuple(map(value_of, place.strides))
            _reinterpret_tensor(given[place.buffer], shape, strides, value_of(place.offset)).copy_(result[..., :1])
        else:
            strided(place).copy_(result)
