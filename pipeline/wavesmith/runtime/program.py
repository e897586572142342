"""Call a function of a user's own program. It takes dense arrays, so any other view is copied."""

import ctypes
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from wavesmith.bundle.manifest import Bundle, Kernel, Parameter, Variant
from wavesmith.bundle.plan import Formula, Plan, evaluator, spelled
from wavesmith.dtypes import DTYPES, DType, Kind
from wavesmith.errors import ArgumentError
from wavesmith.runtime import arrays
from wavesmith.runtime.arguments import bind, check_integer, check_output, check_type, outputs_of
from wavesmith.runtime.devices import Device, Gpu, SimulatedDevice, device_for
from wavesmith.runtime.executor import BoundPlan
from wavesmith.runtime.invocation import Argument, Buffer, Code, Invocation, Operand, Scalar, variants_for
from wavesmith.runtime.views import ALIGNMENT, HOST, dense_strides
from wavesmith.runtime.weights import Weights


def is_storage(parameter: Parameter) -> bool:
    """Room for a result, which the caller does not pass."""
    return parameter.result is not None and parameter.shape is None


def unmet_requirement(kernel: Kernel, arguments: Sequence[Any]) -> Formula | None:
    """`arguments` has a shape or a number for each input."""
    for requirement in kernel.requires:
        with suppress(ZeroDivisionError):
            if evaluator(requirement)(arguments):
                continue
        return requirement
    return None


def spell_requirement(kernel: Kernel, requirement: Formula) -> str:
    def name_of(position: int, axis: int | None = None) -> str:
        parameter = kernel.inputs[position]
        return parameter.name if axis is None else str((parameter.shape or ())[axis])

    return spelled(requirement, name_of)


class Program:
    def __init__(self, bundle: Bundle, kernel: Kernel, device: Any = None, weights: Weights | None = None) -> None:
        self._bundle, self._kernel, self._device, self._weights = bundle, kernel, device, weights or Weights()
        self._inputs = [parameter for parameter in kernel.inputs if not is_storage(parameter)]

    def __repr__(self) -> str:
        return f"<wavesmith program {self._kernel.name} of {', '.join(each.name for each in self._inputs)}>"

    def __call__(
        self, /, *args: Any, out: Any = None, device: Any = None, stream: Any = None, launcher: Any = None, **named: Any
    ) -> Any:
        kernel, names = self._kernel, [parameter.name for parameter in self._inputs]
        given = bind(kernel.name, names, args, named)
        outputs = () if out is None else outputs_of(kernel.name, out, len(kernel.outputs))
        names += [parameter.name for parameter in kernel.outputs[: len(outputs)]]
        stream = None if stream is None else arrays.stream_handle(stream)
        values = dict(zip(names, arrays.adopt(names, (*given, *outputs), stream), strict=True))
        sizes: dict[str, tuple[int, str]] = {}
        for parameter in (*self._inputs, *kernel.outputs[: len(outputs)]):
            self._check(parameter, values[parameter.name], sizes)
        if kernel.requires:
            self._check_requirements(values, sizes)

        call = _Call(kernel, values, self._device if device is None else device, stream, self._weights)
        (code,) = variants_for(self._bundle, kernel, call.device.target)
        results = call.run(code, launcher, {name: size for name, (size, _) in sizes.items()})
        for parameter, result in zip(kernel.outputs, results if outputs else (), strict=False):
            call.store(parameter.name, result)
        returned = outputs or tuple(results)
        return returned[0] if len(returned) == 1 else returned

    def _check(self, parameter: Parameter, value: Any, sizes: dict[str, tuple[int, str]]) -> None:
        label = self._kernel.name
        if type(value) in arrays.SCALAR_TYPES:
            check_type(label, parameter, type(value))
            if DTYPES[parameter.dtype].kind == Kind.INT:
                check_integer(value, DTYPES[parameter.dtype].bits)
            return
        arrays.adapter_of(value).probe(value)
        view = arrays.view_of(value)
        check_type(label, parameter, view)
        expected = parameter.shape or ()
        fixed = [(size, found) for size, found in zip(expected, view.shape, strict=False) if isinstance(size, int)]
        if len(expected) != len(view.shape) or any(size != found for size, found in fixed):
            shown = ", ".join(map(str, expected))
            raise ArgumentError(f"{label} takes shape ({shown}) for {parameter.name}, but got {view.shape}")
        for axis, (size, found) in enumerate(zip(expected, view.shape, strict=True)):
            place = f"axis {axis} of {parameter.name}"
            if isinstance(size, str) and sizes.setdefault(size, (found, place))[0] != found:
                raise ArgumentError(
                    f"{label} needs equal sizes, but {sizes[size][1]} is {sizes[size][0]} and {place} is {found}"
                )

    def _check_requirements(self, values: dict[str, Any], sizes: dict[str, tuple[int, str]]) -> None:
        kernel = self._kernel
        given = [values.get(parameter.name, 0) for parameter in kernel.inputs]
        arguments = [each if type(each) in arrays.SCALAR_TYPES else arrays.view_of(each).shape for each in given]
        if (unmet := unmet_requirement(kernel, arguments)) is not None:
            found = [f"{name} = {size} ({place})" for name, (size, place) in sizes.items()]
            found += [f"{each.name} = {values[each.name]}" for each in kernel.inputs if each.is_scalar]
            raise ArgumentError(f"{kernel.name} needs {spell_requirement(kernel, unmet):.200}, but {', '.join(found)}")


def open_kernel(bundle: Bundle, kernel: Kernel, device: Any, weights: Weights | None = None) -> Program:
    return Program(bundle, kernel, device, weights)


class _Within(NamedTuple):
    address: int
    dtype: DType
    shape: tuple[int, ...]


class _Call:
    def __init__(
        self, kernel: Kernel, values: dict[str, Any], device: Any, stream: int | None, weights: Weights
    ) -> None:
        self._kernel, self._values, self._given_stream, self._weights = kernel, values, stream, weights
        present = {name: value for name, value in values.items() if type(value) in arrays.ADAPTERS}
        self.device: Device
        self.device, self._place = device_for(
            device, list(present), [arrays.view_of(each) for each in present.values()]
        )
        if stream is not None and self._place == HOST:
            raise ArgumentError("stream= is for arrays on a GPU, and these are on the host")
        self._like = arrays.leader(list(present.values()) or [np.empty(0)])
        self._adapter = arrays.adapter_of(self._like)
        self._stream = (
            0 if self._place == HOST else self._adapter.current_stream(self._like) if stream is None else stream
        )
        self._arrays: list[Any] = []
        self._operands: list[Operand] = []

    def _empty(self, dtype: DType, shape: tuple[int, ...]) -> Any:
        return self._adapter.empty(self._like, dtype, shape, dense_strides(shape), self._given_stream)

    def _add(self, name: str, array: Any, role: Any) -> int:
        self._arrays.append(array)
        self._operands.append(Operand(name, arrays.view_of(array), role))
        return len(self._arrays) - 1

    @staticmethod
    def _is_plain(array: Any) -> bool:
        view = arrays.view_of(array)
        return view.is_contiguous and not view.address % ALIGNMENT and not arrays.adapter_of(array).needs_copy(array)

    def _buffer(self, parameter: Parameter, sizes: dict[str, int]) -> Buffer:
        if is_storage(parameter):
            output = self._kernel.outputs[parameter.result or 0]
            shape = tuple(size if isinstance(size, int) else sizes.get(size, -1) for size in output.shape or ())
            if -1 in shape:
                raise ArgumentError(f"the shape of {output.name} does not follow from the inputs; pass out=")
            array = self._values.get(output.name)
            inputs = [operand.view for operand in self._operands]
            if array is None or not self._is_plain(array) or any(map(arrays.view_of(array).may_overlap, inputs)):
                array = self._empty(DTYPES[output.dtype], shape)
            check_output(output.name, arrays.view_of(array), shape)
            return Buffer(self._add(output.name, array, "result"), 0, DTYPES[output.dtype], shape, is_bare=True)
        array = self._values[parameter.name]
        view = arrays.view_of(array)
        is_written = parameter.result is not None or parameter.is_updated
        if is_written:
            check_output(parameter.name, view, view.shape)
        if parameter.is_overwritten or not self._is_plain(array):
            array = self._empty(view.dtype, view.shape)
            self._adapter.assign(array, self._values[parameter.name], self._given_stream)
        slot = self._add(parameter.name, array, "updated" if is_written or parameter.is_overwritten else "input")
        return Buffer(slot, 0, view.dtype, view.shape)

    def run(self, code: Code, launcher: Any, sizes: dict[str, int]) -> list[Any]:
        parameters = self._kernel.inputs
        scalars = [self._values[parameter.name] if parameter.is_scalar else 0 for parameter in parameters]
        # Storage goes last, so that it can be checked against every input.
        arguments: dict[int, Argument] = {
            position: Scalar(position, DTYPES[parameter.dtype])
            if parameter.is_scalar
            else self._buffer(parameter, sizes)
            for position, parameter in sorted(enumerate(parameters), key=lambda item: is_storage(item[1]))
        }
        in_order = tuple(arguments[position] for position in sorted(arguments))
        invocation = Invocation(code, in_order, len(self._arrays), self._weights)
        tied = {
            parameter.result: (parameter, self._arrays[argument.slot])
            for parameter, argument in zip(parameters, invocation.arguments, strict=True)
            if parameter.result is not None and isinstance(argument, Buffer)
        }
        by_plan = self.device.choose_launcher(launcher, code, self._place) == "plan"
        results = self._run_plan(invocation, scalars) if by_plan else self._run_iree(invocation, scalars)
        for number, (parameter, array) in tied.items():
            if is_storage(parameter):
                results[number] = array
            else:
                self.store(parameter.name, array)
        for parameter, argument in zip(parameters, in_order, strict=True):
            if parameter.is_updated and isinstance(argument, Buffer):
                self.store(parameter.name, self._arrays[argument.slot])
        return results

    def _placed_weights(self, code: Code) -> list[Any]:
        """They are put where the call's arrays are, once."""
        key = self.device, self._place, code.module.name
        with self._weights.lock:
            if key not in self._weights.prepared:
                self._weights.prepared[key] = self._set_up(code)
            return list(self._weights.prepared[key])

    def _set_up(self, code: Code) -> list[Any]:
        module, u8, placed, operands = code.module, DTYPES["u8"], [], []
        contents = self._weights.contents(code.bundle, module)
        for number, (weight, data) in enumerate(zip(module.weights, contents, strict=True)):
            array = (
                self._empty(u8, (weight.length,)) if data is None else self._copy_out(data.ctypes.data, u8, data.shape)
            )
            placed.append(array)
            operands.append(Operand(f"weight {number}", arrays.view_of(array), "scratch" if data is None else "input"))
        setup = Code(code.bundle, Variant(module.name, "setup", (), plan=Plan((), module.setup, ())))
        addresses = [operand.view.address for operand in operands]
        self.device.by_plan([BoundPlan(Invocation(setup, ()))], operands)(addresses, (), self._stream)
        self.device.wait(self._stream)  # a later call may be on another stream
        return placed

    def _addresses(self) -> list[int]:
        return [operand.view.address for operand in self._operands]

    def _run_plan(self, invocation: Invocation, scalars: Sequence[Any]) -> list[Any]:
        plan, bound = invocation.code.variant.plan, BoundPlan(invocation, scalars)
        assert plan
        for number, length in enumerate(map(bound.value, plan.allocations)):
            self._add(f"allocation {number}", self._empty(DTYPES["u8"], (length,)), "scratch")
        first_weight = len(self._arrays)
        for number, array in enumerate(self._placed_weights(invocation.code) if invocation.code.module.weights else ()):
            self._add(f"weight {number}", array, "input")
        results = []
        for parameter, result in zip(self._kernel.outputs, plan.results, strict=True):
            slot, offset = bound.locate(result.place)
            dtype, shape = DTYPES[parameter.dtype], tuple(map(bound.value, result.shape))
            if invocation.first_allocation <= slot < first_weight:
                results.append(self._adapter.part_of(self._arrays[slot], offset, dtype, shape))
                if isinstance(self.device, SimulatedDevice):  # which checks that all of it is written
                    self._add(parameter.name, results[-1], "result")
            else:  # the function hands an argument or a weight back, or a part of one
                results.append(_Within(self._operands[slot].view.address + offset, dtype, shape))
        self.device.by_plan([bound], self._operands)(self._addresses(), scalars, self._stream)
        tied = {parameter.result for parameter in self._kernel.inputs if is_storage(parameter)}
        return [
            self._copy_out(*result) if isinstance(result, _Within) and number not in tied else result
            for number, result in enumerate(results)
        ]

    def _run_iree(self, invocation: Invocation, scalars: Sequence[Any]) -> list[Any]:
        held = self.device.by_iree([invocation], self._operands)(self._addresses(), scalars, self._stream)
        tied = {parameter.result for parameter in self._kernel.inputs if is_storage(parameter)}
        reader = self.device.iree_device(self._operands)
        results = [None if number in tied else reader.to_host(each) for number, each in enumerate(held)]
        if self._place == HOST and self._adapter is arrays.NUMPY:
            return results
        copies = [
            self._copy_out(r.ctypes.data, arrays.view_of(r).dtype, r.shape) if isinstance(r, np.ndarray) else r
            for r in results
        ]
        if self._place != HOST:
            self.device.wait(self._stream)
        return copies

    def _copy_out(self, address: int, dtype: DType, shape: tuple[int, ...]) -> Any:
        array = self._empty(dtype, shape)
        length, destination = math.prod(shape) * dtype.size, arrays.view_of(array).address
        if isinstance(self.device, Gpu) and self._place != HOST and length:
            self.device.driver.copy(destination, address, length, self._stream)
        elif length:
            ctypes.memmove(destination, address, length)
        return array

    def store(self, name: str, result: Any) -> None:
        """Put a result into one of the caller's arrays, unless it is there already."""
        destination = self._values[name]
        check_output(name, arrays.view_of(destination), arrays.view_of(result).shape)
        if result is not destination:
            self._adapter.assign(destination, result, self._given_stream)
        arrays.adapter_of(destination).note_written(destination)
