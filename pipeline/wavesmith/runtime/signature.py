"""Check a call's arguments against a kernel's parameters, and work out its results' shapes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from wavesmith.bundle.formula import Formula, evaluate, holds, leaves_of, spelled
from wavesmith.bundle.manifest import Kernel, Parameter
from wavesmith.dtypes import DTYPES, DType, Kind
from wavesmith.errors import ArgumentError, suggest
from wavesmith.runtime.folds import Arguments, Fold, placed
from wavesmith.runtime.folds.broadcast import Broadcast
from wavesmith.runtime.folds.flat import Flat
from wavesmith.runtime.folds.matrix import Matrix
from wavesmith.runtime.folds.rows import Rows
from wavesmith.runtime.views import View, dense_strides

_FOLDS: dict[str, Any] = {"flat": Flat, "broadcast": Broadcast, "matrix": Matrix, "rows": Rows}
_SCALAR_KINDS = {bool: Kind.BOOL, int: Kind.INT, float: Kind.FLOAT}


class Layout(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def in_order(kernel: str, names: Sequence[str], args: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
    """The values in the order of `names`."""
    if len(args) > len(names):
        raise ArgumentError(f"{kernel} takes {len(names)} inputs ({', '.join(names)}), but got {len(args)}")
    rest = names[len(args) :]
    for name in named:
        if name not in rest:
            problem = f"got {name!r} twice" if name in names else f"has no input {name!r}; {suggest(name, names)}"
            raise ArgumentError(f"{kernel} {problem}")
    if len(named) < len(rest):
        raise ArgumentError(f"{kernel} is missing {', '.join(name for name in rest if name not in named)}")
    return (*args, *[named[name] for name in rest])


def check_output(name: str, view: View, shape: tuple[int, ...]) -> None:
    if view.shape != shape:
        raise ArgumentError(f"{name} has shape {view.shape}, but the result has shape {shape}")
    if not view.writable:
        raise ArgumentError(f"{name} is read-only")
    if view.may_repeat_elements:
        raise ArgumentError(f"{name} has elements that share memory, so it cannot take a result")


def spell_requirement(kernel: Kernel, requirement: Formula) -> str:
    def name_of(leaf: str, position: int, *axis: int) -> str:
        parameter = kernel.parameters[position]
        if leaf == "size" and parameter.shape and isinstance(parameter.shape[axis[0]], str):
            return str(parameter.shape[axis[0]])
        if leaf in ("argument", "dense"):
            return parameter.name + " to be contiguous" * (leaf == "dense")
        return f"{leaf}({', '.join(map(str, (parameter.name, *axis)))})"

    return spelled(requirement, name_of)[:200]


def unmet_requirement(kernel: Kernel, inputs: Arguments) -> Formula | None:
    known = list(map(placed, inputs))
    return next((each for each in kernel.requires if not holds(each, known)), None)


def names_of(kernel: Kernel) -> list[str]:
    """Each parameter, as a message names it."""
    results = [each for each in kernel.outputs if each.role != "count"]
    outs = ["out"] if len(results) == 1 else [f"out[{n}]" for n in range(len(results))]
    return [*(each.name for each in kernel.inputs), *outs, "count"][: len(kernel.parameters)]


class Checked:
    """Making one raises ArgumentError unless the arguments suit the kernel. A result that was not brought is None."""

    def __init__(self, kernel: Kernel, arguments: Arguments) -> None:
        self._kernel, self._arguments, self._names = kernel, arguments, names_of(kernel)
        self._sizes: dict[str, tuple[int, str]] = {}
        given = [position for position, each in enumerate(arguments) if each is not None]
        count = len(kernel.inputs)
        # The requirements may read any stated size, and a shape that is worked out may rely on them.
        worked_out = [n for n in given if any(isinstance(size, list) for size in kernel.parameters[n].shape or ())]
        for position in given:
            self._check_type(position, kernel.parameters[position], arguments[position])
        for position in (each for each in given if each not in worked_out):
            self._check_shape(position)
        if (unmet := unmet_requirement(kernel, arguments[:count])) is not None:
            raise ArgumentError(f"{kernel.name} needs {spell_requirement(kernel, unmet)}, but {self._found(unmet)}")
        self.fold: Fold = _FOLDS[kernel.fold](kernel, arguments[:count])
        for position in worked_out:
            self._check_shape(position)
        self.missing: dict[int, Layout] = {}  # the results to allocate
        for position, each in enumerate(kernel.parameters):
            if (view := arguments[position]) is not None:
                if position >= count or each.is_updated or each.result is not None:
                    check_output(
                        self._names[position], view, self._folded(each, view)[0] if each.shape is None else view.shape
                    )
            elif position >= count and not each.is_returned:
                self.missing[position] = self._layout(each)

    def _check_type(self, position: int, parameter: Parameter, given: Any) -> None:
        label, name, expected = self._kernel.name, self._names[position], DTYPES[parameter.dtype]
        if isinstance(given, View):
            fits, found = not parameter.is_scalar and given.dtype is expected, f"an array of {given.dtype}"
        else:
            fits = parameter.is_scalar and _SCALAR_KINDS[type(given)] <= expected.kind
            found = f"a Python {type(given).__name__}"
        if not fits:
            wanted = f"a Python {expected.kind.name.lower()}" if parameter.is_scalar else f"an array of {expected}"
            raise ArgumentError(f"{label} takes {wanted} for {name}, but got {found}")
        if parameter.is_size and not -(2 ** (expected.bits - 1)) <= given < 2 ** (expected.bits - 1):
            raise ArgumentError(f"{name} must fit in {expected.bits} signed bits")

    def _stated(self, parameter: Parameter) -> list[Any]:
        known = list(map(placed, self._arguments))
        return [evaluate(size, known) if isinstance(size, list) else size for size in parameter.shape or ()]

    def _check_shape(self, position: int) -> None:
        label, name, parameter = self._kernel.name, self._names[position], self._kernel.parameters[position]
        if parameter.shape is None:
            return
        expected, shape = self._stated(parameter), self._arguments[position].shape
        if parameter.role in ("flat", "count"):
            if math.prod(shape) != (count := math.prod(expected)):
                wanted = "one element" if count == 1 else f"{count:,} elements"
                raise ArgumentError(f"{label} takes {wanted} for {name}, but got shape {shape}")
            return
        expected[:1] = ["any"] if parameter.role == "room" else expected[:1]
        pairs = list(zip(expected, shape, strict=False))
        if len(expected) != len(shape) or any(size != found for size, found in pairs if isinstance(size, int)):
            wanted = str(tuple(expected)).replace("'", "")
            raise ArgumentError(f"{label} takes shape {wanted} for {name}, but got {shape}")
        for axis, (size, found) in enumerate(pairs):
            place = f"axis {axis} of {name}"
            if isinstance(size, str) and size != "any" and self._sizes.setdefault(size, (found, place))[0] != found:
                first, there = self._sizes[size]
                raise ArgumentError(f"{label} needs equal sizes, but {there} is {first} and {place} is {found}")

    def _found(self, requirement: Formula) -> str:
        found = [f"{name} = {size} ({place})" for name, (size, place) in self._sizes.items()]
        for position in dict.fromkeys(leaf[1] for leaf in leaves_of(requirement)):
            name, given = self._names[position], self._arguments[position]
            if not isinstance(given, View):
                found.append(f"{name} = {given}")
            elif not self._sizes:
                found.append(
                    f"{name} has shape {given.shape}" + f" and strides {given.strides}" * (not given.is_contiguous)
                )
        return ", ".join(found)

    def _folded(self, result: Parameter, given: View | None = None) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shape and strides of a result that states no shape."""
        return (
            self.fold.layout_of(result, given) if isinstance(self.fold, Rows) else (self.fold.shape, self.fold.strides)
        )

    def _layout(self, parameter: Parameter) -> Layout:
        if parameter.shape is None:
            return Layout(DTYPES[parameter.dtype], *self._folded(parameter))
        shape = tuple(
            self._sizes.get(size, (None,))[0] if isinstance(size, str) else size for size in self._stated(parameter)
        )
        if None in shape:
            raise ArgumentError(f"the shape of {parameter.name} does not follow from the inputs; pass out=")
        return Layout(DTYPES[parameter.dtype], shape, dense_strides(shape))  # type: ignore[arg-type]
