"""Run launch plans over any driver."""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

from wavesmith.bundle.formula import Formula, Placed, evaluate, leaves_of
from wavesmith.bundle.plan import Copy, Launch, Place
from wavesmith.dtypes import F32, F64, DType, Kind
from wavesmith.errors import DeviceError
from wavesmith.runtime.code import Code
from wavesmith.runtime.drivers import Driver, Parameters
from wavesmith.runtime.invocation import Buffer, Invocation, Run, Scalar

Step = Callable[[Code, Sequence[str], str], None]  # it writes itself, as `Steps.write` does


def check_launch(name: str, grid: Sequence[int], block: Sequence[int]) -> None:
    """HIP's limits, on every driver. One version of HIP wraps the first of them in silence."""
    if any(count * threads >= 2**32 for count, threads in zip(grid, block, strict=True)) or grid[0] >= 2**31:
        raise DeviceError(f"{name} needs {tuple(grid)} workgroups of {tuple(block)}; the limit is 2^32 threads a side")
    if max(grid[1:]) >= 2**16 or math.prod(block) > 1024:
        raise DeviceError(f"{name} needs {tuple(grid)} workgroups of {tuple(block)}, which is more than HIP launches")


def _bits_of(dtype: DType) -> Callable[[Any], int]:
    if dtype.kind != Kind.FLOAT:
        return int
    as_float, as_integer = (struct.Struct(code) for code in {F64: "dq", F32: "fi"}[dtype])
    return lambda number: as_integer.unpack(as_float.pack(number))[0]


def _known(invocation: Invocation) -> list[Any]:
    return [Placed(each.shape) if isinstance(each, Buffer) else each for each in invocation.arguments]


def allocations_of(invocation: Invocation) -> list[int]:
    assert invocation.function.plan
    return [evaluate(each, _known(invocation)) for each in invocation.function.plan.allocations]


class BoundPlan:
    """An invocation's plan, with everything worked out but the addresses and the constants that scalars give."""

    def __init__(self, invocation: Invocation) -> None:
        assert invocation.function.plan
        self.invocation, self._plan, self._known = invocation, invocation.function.plan, _known(invocation)
        self._open = {
            n: (each.value, _bits_of(each.dtype)) for n, each in enumerate(self._known) if isinstance(each, Scalar)
        }

    def value(self, formula: Formula) -> int:
        return evaluate(formula, self._known)

    def locate(self, place: Place) -> tuple[int, int]:
        """(slot, bytes from that slot's address)."""
        arguments = self.invocation.arguments
        if place.buffer >= len(arguments):
            return self.invocation.slots[place.buffer - len(arguments)], self.value(place.offset)
        buffer = arguments[place.buffer]
        assert isinstance(buffer, Buffer)
        return buffer.slot, buffer.shift + self.value(place.offset)

    def result(self, number: int) -> tuple[int, int, tuple[int, ...]]:
        """Its place and its shape."""
        result = self._plan.results[number]
        return *self.locate(result.place), tuple(map(self.value, result.shape))

    def steps(self, driver: Driver) -> list[Step]:
        steps = [self._copy(s, driver) if isinstance(s, Copy) else self._launch(s, driver) for s in self._plan.steps]
        return [step for step in steps if step]

    def _copy(self, step: Copy, driver: Driver) -> Step | None:
        source, destination, length = self.locate(step.source), self.locate(step.destination), self.value(step.length)

        def write(code: Code, addresses: Sequence[str], arguments: str) -> None:
            places = ", ".join(code.plus(addresses[slot], shift) for slot, shift in (destination, source))
            code.add(f"{code.named(driver.copy)}({places}, {code.named(length)}, handle)")

        return write if length else None

    def _launch(self, step: Launch, driver: Driver) -> Step | None:
        grid = tuple(map(self.value, step.grid))
        if 0 in grid:  # HIP calls that an error
            return None
        bundle, module = self.invocation.bundle, self.invocation.module
        dispatch = next(each for each in module.dispatches if each.name == step.dispatch)
        check_launch(dispatch.name, grid, dispatch.block)
        function = driver.load(bundle.code_object(module, dispatch.code_object), bundle.assembly(module), dispatch)
        sizes = (*grid, *dispatch.block, dispatch.shared_bytes)

        pointers = list(map(self.locate, step.bindings))
        constants = dict(enumerate(step.constants, len(pointers)))
        changing = {i: f for i, f in constants.items() if any(leaf[1] in self._open for leaf in leaves_of(f))}
        fixed = [0 if i in changing else self.value(formula) & 0xFFFFFFFF for i, formula in constants.items()]

        def fresh() -> tuple[Any, ...]:
            parameters = Parameters([0] * len(pointers) + fixed)
            return parameters.values, driver.launcher(function, sizes, parameters), {}

        def pass_scalars(arguments: Sequence[Any], values: Any, last_bits: dict[int, int]) -> None:
            bits = {position: bits_of(value(arguments)) for position, (value, bits_of) in self._open.items()}
            if bits != last_bits:
                last_bits.update(bits)
                for index, formula in changing.items():
                    values[index] = evaluate(formula, dict(enumerate(self._known)) | bits) & 0xFFFFFFFF

        spare = [fresh()]  # the driver reads the parameters while other threads run, so each takes a set for itself

        def write(code: Code, addresses: Sequence[str], arguments: str) -> None:
            taken, kept = "values, launch, last_bits = taken", code.named(spare)
            code.add(f"try: {taken} = {kept}.pop()", f"except IndexError: {taken} = {code.named(fresh)}()")
            code.add(
                *(f"values[{n}] = {code.plus(addresses[slot], shift)}" for n, (slot, shift) in enumerate(pointers))
            )
            if changing:
                once = "if not last_bits: " * code.has_fixed_scalars
                code.add(f"{once}{code.named(pass_scalars)}({arguments}, values, last_bits)")
            code.add("launch(handle)", f"{kept}.append(taken)")

        return write


class Steps:
    """Plans' copies and launches, in order. It is a `Run`, and can also be written into a longer function."""

    def __init__(self, plans: Sequence[BoundPlan], driver: Driver) -> None:
        self._steps = [step for plan in plans for step in plan.steps(driver)]
        self._run: Run | None = None

    def write(self, code: Code, addresses: Sequence[str], arguments: str) -> None:
        """The expressions give the addresses by slot and the call's arguments. The stream is in `handle`."""
        for step in self._steps:
            step(code, addresses, arguments)

    def __call__(self, addresses: Sequence[int], arguments: Sequence[Any], stream: int) -> None:
        if not self._run:
            code = Code("addresses, arguments, handle")
            self.write(code, [f"addresses[{slot}]" for slot in range(len(addresses))], "arguments")
            self._run = code.function()
        self._run(addresses, arguments, stream)
