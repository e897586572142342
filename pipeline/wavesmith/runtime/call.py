"""A call on a device, worked out once for all calls whose arrays differ only in address."""

import itertools
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from wavesmith.dtypes import U8
from wavesmith.errors import ArgumentError
from wavesmith.runtime import arrays
from wavesmith.runtime.binding import Bound, Source
from wavesmith.runtime.devices import device_for
from wavesmith.runtime.executor import BoundPlan, allocations_of
from wavesmith.runtime.invocation import Operand, Run
from wavesmith.runtime.returned import Returned, placed_weights
from wavesmith.runtime.signature import check_output
from wavesmith.runtime.views import HOST, View


class Hazard(NamedTuple):
    """Two arrays may overlap if the written one's address less the other's lies between `low` and `high`."""

    other: int
    written: int
    low: int
    high: int
    may_coincide: bool


class Call:
    """Shapes, types and devices are checked when it is made. Overlap depends on addresses, so each run checks that."""

    def __init__(
        self, source: Source, values: Sequence[Any], out_count: int | None, device: Any, launcher: Any
    ) -> None:
        self.bound = bound = Bound(source, values, out_count)
        held, parameters, first_result = bound.by_position(values), bound.kernel.parameters, len(bound.kernel.inputs)
        self.device, self.place = device_for(device, [bound.names[n] for n in bound.views], list(bound.views.values()))
        like = arrays.leader([held[n] for n in bound.views] or [np.empty(0)])
        self.leader = next((n for n in bound.views if held[n] is like), None)
        self.adapter, self._launcher = arrays.adapter_of(like), launcher
        is_copied = self.place == HOST and self.device.copies_host_arrays
        unplain = [n for n, view in bound.views.items() if arrays.needs_copy(held[n]) or (is_copied and view.has_gaps)]
        launches = bound.launches(self.device.target, self.device.units, self.place, unplain)
        self.staged, self._copies = launches.staged, dict[tuple[int, bool], Call]()
        self.written = [
            n for n in bound.views if n >= first_result or parameters[n].is_updated or parameters[n].result is not None
        ]
        # The arrays whose use depends on values that the host can check.
        self.inspected = [
            n
            for n in bound.views
            if self.place == HOST and ({"levels", "ends"} & {*parameters[n].uses} or parameters[n].looks_up)
        ]
        self.hazards = list(filter(None, (self._hazard(*pair) for pair in itertools.permutations(bound.views, 2))))

        operands = {
            n: Operand(bound.names[n], view, self._role(n))
            for n, view in enumerate(launches.arguments)
            if isinstance(view, View) and not parameters[n].is_returned
        }
        invocations = [replace(each, weights=source.weights) for each in launches.invocations]
        by_plan = self.device.choose_launcher(launcher, invocations, self.place) == "plan"
        self.temporaries = [launches.scratch_bytes] * bool(launches.scratch_bytes)  # their lengths, in bytes
        for number, each in enumerate(invocations if by_plan else ()):
            lengths, start = allocations_of(each), len(parameters) + len(self.temporaries)
            invocations[number] = replace(each, slots=tuple(range(start, start + len(lengths))))
            self.temporaries += lengths
        for n, length in enumerate(self.temporaries, len(parameters)):
            operands[n] = Operand("scratch", View(0, U8, (length,), (1,), self.place), "scratch")
        weights: list[int] = []
        if by_plan and invocations and invocations[0].module.weights:
            (only,), start = invocations, len(parameters) + len(self.temporaries)
            shared = dict(enumerate(placed_weights(only, self.device, like), start))
            invocations, operands = [replace(only, slots=(*only.slots, *shared))], operands | shared
            weights = [each.view.address for each in shared.values()]
        self.operands = operands
        self.plans = list(map(BoundPlan, invocations)) if by_plan else []
        self.returned = Returned(bound.kernel, self.plans, self.device, operands, weights)
        run = self.device.by_plan(self.plans, operands) if by_plan else self.device.by_iree(invocations, operands)
        self.launch: Run = self.returned.with_fixed_addresses(run)

    def _role(self, position: int) -> Any:
        parameter, is_result = self.bound.kernel.parameters[position], position >= len(self.bound.kernel.inputs)
        if is_result and parameter.role not in ("room", "table"):
            return "result"
        return "updated" if is_result or position in self.written or parameter.is_overwritten else "input"

    def _hazard(self, other: int, written: int) -> Hazard | None:
        view, result, parameters = self.bound.views[other], self.bound.views[written], self.bound.kernel.parameters
        if other in self.written:
            is_apart = other > written
        else:  # a copy is made before any launch, or after all
            is_apart = other in self.staged or written in self.staged or parameters[written].is_returned
        if is_apart or written not in self.written or not (view.size and result.size):
            return None
        is_alike = (view.dtype.size, view.size, view.steps) == (result.dtype.size, result.size, result.steps)
        may_coincide = is_alike and other not in self.written and parameters[other].name in parameters[written].reads
        return Hazard(other, written, view.span[0] - result.span[1], view.span[1] - result.span[0], may_coincide)

    def overlapped(self, addresses: Sequence[int]) -> set[int]:
        """The inputs that a result would overwrite too soon."""
        found, views, names = set(), self.bound.views, self.bound.names
        for other, written, low, high, may_coincide in self.hazards:
            distance = addresses[written] - addresses[other]
            is_near = low < distance < high and (distance or not may_coincide)
            if is_near and views[other].at(addresses[other]).may_overlap(views[written].at(addresses[written])):
                if other in self.written:
                    raise ArgumentError(f"{names[other]} and {names[written]} share memory")
                found.add(other)
        return found

    def run(self, values: Sequence[Any], stream: int | None) -> list[Any]:
        """The outputs, of which those that were not brought are new."""
        bound, held = self.bound, self.bound.by_position(values)
        like = np.empty(0) if self.leader is None else held[self.leader]
        if stream is not None and self.place == HOST:
            raise ArgumentError("stream= is for arrays on a GPU, and these are on the host")
        handle = 0 if self.place == HOST else self.adapter.current_stream(like) if stream is None else stream
        for position, layout in bound.missing.items():
            held[position] = self.adapter.empty(like, *layout, stream)
        addresses = [arrays.address_of(each) if type(each) in arrays.ADAPTERS else 0 for each in held]
        for position in self.inspected:
            self._inspect(position, held)

        with ExitStack() as stack:

            def temporary(dtype: Any, shape: tuple[int, ...]) -> Any:
                return stack.enter_context(self.device.temporary(dtype, shape, like, handle))

            for position in self.overlapped(addresses):
                view = bound.views[position].at(addresses[position])
                addresses[position] = stack.enter_context(self.device.duplicate(view, like, handle))
            stand_ins = {n: temporary(bound.views[n].dtype, bound.views[n].shape) for n in sorted(self.staged)}
            for position, stand_in in stand_ins.items():
                addresses[position] = arrays.address_of(stand_in)
                if self._role(position) != "result":
                    self._copy(position, held[position], stand_in, False, handle)
            rooms = [
                self.adapter.empty(like, U8, (n,), (1,), stream) if self.returned.numbers else temporary(U8, (n,))
                for n in self.temporaries
            ]
            addresses += map(arrays.address_of, rooms)
            made = self.returned.collect(self.launch(addresses, held, handle), addresses, rooms, like, handle)
            for position in (each for each in stand_ins if each in self.written):
                self._copy(position, stand_ins[position], held[position], True, handle)
        for position, result in made.items():
            if held[position] is None:
                held[position] = result
            else:
                check_output(bound.names[position], bound.views[position], arrays.view_of(result).shape)
                self.adapter.assign(held[position], result, stream)
        for position in self.written:
            arrays.adapter_of(held[position]).note_written(held[position])
        return held[len(bound.kernel.inputs) :]

    def _inspect(self, position: int, held: Sequence[Any]) -> None:
        parameter, names, array = (
            self.bound.kernel.parameters[position],
            self.bound.names,
            arrays.as_numpy(held[position]),
        )
        if "levels" in parameter.uses and not (np.isfinite(array).all() and (np.diff(array) >= 0).all()):
            raise ArgumentError(f"{names[position]} must hold finite levels in ascending order")
        if "ends" in parameter.uses and (np.diff(array, prepend=0, append=self.bound.views[0].shape[0]) < 0).any():
            raise ArgumentError(f"{names[position]} must ascend from 0 to at most the number of {names[0]}'s rows")
        for name in parameter.looks_up:
            ids = arrays.as_numpy(held[names.index(name)])
            for outside in ids[(ids < 0) | (ids >= len(array))][:1]:
                raise ArgumentError(f"{name} holds {outside}, and {names[position]} has {len(array)} entries")

    def _copy(self, position: int, source: Any, destination: Any, is_back: bool, handle: int) -> None:
        stream = None if self.place == HOST else handle
        if (position, is_back) not in self._copies:
            if not (copier := self.bound.copier(self.device.target, self.bound.views[position].dtype)):
                return self.adapter.assign(destination, source, stream)
            self._copies[position, is_back] = Call(copier, (source, destination), 1, self.device, self._launcher)
        self._copies[position, is_back].run((source, destination), stream)
        return None

    def deliver(self, outputs: Sequence[Any], out: Any, count: Any, stream: int | None) -> Any:
        """What the call returns. With out= it never waits; without, results are cut to their counts."""
        kernel = self.bound.kernel
        if out is not None and kernel.outputs[-1].role == "count":
            return out, outputs[-1] if count is None else count
        if out is not None:
            outputs = out if isinstance(out, tuple | list) else (out,)
        elif len(kernel.returned) < len(outputs):
            *outputs, counts = outputs
            lengths = self.adapter.numbers(counts, stream)
            outputs = [each[: lengths[n * len(lengths) // len(outputs)]] for n, each in enumerate(outputs)]
        elif count is not None:
            outputs = [*outputs[:-1], count]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)
