"""What a function holds or allocates itself: its module's weights, and the results that it returns."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from msgspec import structs

from wavesmith.bundle.manifest import Function, Kernel
from wavesmith.bundle.plan import Plan
from wavesmith.dtypes import DTYPES, U8, DType
from wavesmith.runtime import arrays
from wavesmith.runtime.devices import Device, Gpu, SimulatedDevice
from wavesmith.runtime.executor import BoundPlan
from wavesmith.runtime.invocation import Invocation, Operand, Run
from wavesmith.runtime.views import HOST, View, dense_strides


def _copy_of(address: int, dtype: DType, shape: tuple[int, ...], device: Device, like: Any, stream: int) -> Any:
    """A new array beside `like`, from dense memory there or on the host."""
    array = arrays.adapter_of(like).empty(like, dtype, shape, dense_strides(shape), stream)
    length, view = math.prod(shape) * dtype.size, arrays.view_of(array)
    if isinstance(device, Gpu) and view.device != HOST and length:
        device.driver.copy(view.address, address, length, stream)
    elif length:
        ctypes.memmove(view.address, address, length)
    return array


def placed_weights(invocation: Invocation, device: Device, like: Any) -> list[Operand]:
    """They are put where the call's arrays are, once."""
    weights, module, place, adapter = (
        invocation.weights,
        invocation.module,
        arrays.view_of(like).device,
        arrays.adapter_of(like),
    )
    assert weights
    with weights.lock:
        if (key := (device, place, module.name)) not in weights.prepared:
            stream, placed, operands = 0 if place == HOST else adapter.current_stream(like), [], {}
            contents = weights.contents(invocation.bundle, module)
            for number, (weight, data) in enumerate(zip(module.weights, contents, strict=True)):
                if data is None:
                    placed.append(adapter.empty(like, U8, (weight.length,), (1,)))
                else:
                    placed.append(_copy_of(data.ctypes.data, U8, data.shape, device, like, stream))
                role: Any = "scratch" if data is None else "input"
                operands[number] = Operand(f"weight {number}", arrays.view_of(placed[-1]), role)
            setting_up = structs.replace(module, functions={"": Function(plan=Plan((), module.setup, ()))})
            setup = BoundPlan(Invocation(invocation.bundle, setting_up, "", (), tuple(operands)))
            device.by_plan([setup], operands)([each.view.address for each in operands.values()], (), stream)
            device.wait(stream)  # a later call may be on another stream
            weights.prepared[key] = placed, [replace(each, role="input") for each in operands.values()]
        return weights.prepared[key][1]  # type: ignore[no-any-return]


class Returned:
    """With a plan, such results lie in its allocations. Without, IREE's runtime holds them."""

    def __init__(
        self,
        kernel: Kernel,
        plans: Sequence[BoundPlan],
        device: Device,
        operands: dict[int, Operand],
        weights: list[int],
    ) -> None:
        self._kernel, self._device, self._operands, self._weights = kernel, device, operands, weights
        self.numbers = [number for number, each in enumerate(kernel.outputs) if each.is_returned]
        self._places = {number: plans[0].result(number) for number in self.numbers if plans}
        self._named = []
        # The simulator checks that all of a result is written.
        for number, (slot, offset, shape) in self._places.items() if isinstance(device, SimulatedDevice) else ():
            if operands[slot].role == "scratch":
                view = View(0, DTYPES[kernel.outputs[number].dtype], shape, dense_strides(shape))
                operands[max(operands) + 1] = Operand(kernel.outputs[number].name, view, "result")
                self._named.append((slot, offset))

    def with_fixed_addresses(self, run: Run) -> Run:
        def extended(addresses: Sequence[int], arguments: Sequence[Any], stream: int) -> Any:
            named = [addresses[slot] + offset for slot, offset in self._named]
            return run([*addresses, *self._weights, *named], arguments, stream)

        return extended if self._weights or self._named else run

    def collect(
        self, held: Any, addresses: Sequence[int], rooms: Sequence[Any], like: Any, handle: int
    ) -> dict[int, Any]:
        """By position. `held` is what the launch gave."""
        kernel, adapter, results = self._kernel, arrays.adapter_of(like), {}
        for number in self.numbers:
            dtype = DTYPES[kernel.outputs[number].dtype]
            if number not in self._places:
                result = self._device.iree_device(self._operands).to_host(held[number])
                if isinstance(result, np.ndarray):  # IREE may have forgotten that it is unsigned
                    result = result.view(dtype.numpy)
                if isinstance(result, np.ndarray) and adapter is not arrays.NUMPY:
                    view = arrays.view_of(result)
                    result, _on_host = (
                        _copy_of(view.address, view.dtype, view.shape, self._device, like, handle),
                        result,
                    )
                    self._device.wait(handle)
            else:
                slot, offset, shape = self._places[number]
                if 0 <= (room := slot - len(kernel.parameters)) < len(rooms):
                    result = adapter.part_of(rooms[room], offset, dtype, shape)
                else:  # the function hands back an argument or a weight, or a part of one
                    result = _copy_of(
                        [*addresses, *self._weights][slot] + offset, dtype, shape, self._device, like, handle
                    )
            results[len(kernel.inputs) + number] = result
        return results
