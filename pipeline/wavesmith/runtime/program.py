"""A function of a user's own program, and the checks on its arguments."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any

from wavesmith.bundle.manifest import Bundle, Kernel, Parameter
from wavesmith.bundle.plan import Formula, evaluator, spelled
from wavesmith.dtypes import DTYPES, Kind
from wavesmith.errors import ArgumentError
from wavesmith.runtime import arrays
from wavesmith.runtime.arguments import bind, check_integer, check_type, outputs_of
from wavesmith.runtime.invocation import variants_for
from wavesmith.runtime.memo import Memo
from wavesmith.runtime.program_call import Call, Repeat, is_storage
from wavesmith.runtime.weights import Weights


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
        self._repeats: Memo[list[Repeat]] = Memo()

    def __repr__(self) -> str:
        return f"<wavesmith program {self._kernel.name} of {', '.join(each.name for each in self._inputs)}>"

    def __call__(
        self, /, *args: Any, out: Any = None, device: Any = None, stream: Any = None, launcher: Any = None, **named: Any
    ) -> Any:
        stream = None if stream is None else arrays.stream_handle(stream)
        known: list[Repeat] = []
        options = device, launcher, stream is None
        if out is None and not named and self._may_repeat(args, options):
            known, _, addresses, _ = self._repeats.latest(args, options) or self._repeats.find(args, options, list)
        results = (
            known[0](args, addresses, stream)
            if known
            else self._call(args, named, out, device, stream, launcher, known)
        )
        return results[0] if len(results) == 1 else tuple(results)

    def _may_repeat(self, args: Sequence[Any], options: tuple[Any, ...]) -> bool:
        are_arrays = len(args) == len(self._inputs) > 0 and all(type(each) in arrays.ADAPTERS for each in args)
        return are_arrays and all(isinstance(each, Hashable) for each in options)

    def _call(
        self,
        args: Sequence[Any],
        named: dict[str, Any],
        out: Any,
        device: Any,
        stream: int | None,
        launcher: Any,
        known: list[Repeat],
    ) -> Sequence[Any]:
        """Adds to `known` a quick way to make the call again, if there is one."""
        kernel, names = self._kernel, [parameter.name for parameter in self._inputs]
        given = bind(kernel.name, names, args, named)
        outputs = () if out is None else outputs_of(kernel.name, out, len(kernel.outputs))
        names += [parameter.name for parameter in kernel.outputs[: len(outputs)]]
        values = dict(zip(names, arrays.adopt(names, (*given, *outputs), stream), strict=True))
        sizes: dict[str, tuple[int, str]] = {}
        for parameter in (*self._inputs, *kernel.outputs[: len(outputs)]):
            self._check(parameter, values[parameter.name], sizes)
        if kernel.requires:
            self._check_requirements(values, sizes)

        call = Call(kernel, values, self._device if device is None else device, stream, self._weights)
        (code,) = variants_for(self._bundle, kernel, call.device.target)
        results = call.run(code, launcher, {name: size for name, (size, _) in sizes.items()})
        for parameter, result in zip(kernel.outputs, results if outputs else (), strict=False):
            call.store(parameter.name, result)
        known += [call.repeat] if call.repeat else []
        return outputs or results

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
