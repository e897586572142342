"""Read launch plans out of a module's host code, as it stands after IREE's HAL stage."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from wavesmith.bundle.formula import Formula, evaluate, leaves_of
from wavesmith.bundle.plan import Copy, Launch, Place, Plan, Result, Weight
from wavesmith.compiler import formulas, ir


class NoPlan(Exception):
    """The function does something that a plan cannot say."""


# One stream keeps launches in order, and the caller has checked its arrays, so these need no record.
_BOOKKEEPING = (
    "hal.buffer_view.assert", "hal.buffer.assert", "hal.command_buffer.create", "hal.command_buffer.finalize",
    "hal.command_buffer.execution_barrier", "hal.device.queue.execute", "hal.device.queue.dealloca",
    "hal.device.queue.barrier", "hal.device.allocator", "hal.allocator.select", "hal.fence.", "hal.element_type",
    "hal.encoding_type", "hal.memory_type", "hal.buffer_usage", "hal.executable.lookup.function", "util.null",
    "util.status.check_ok", "hal.allocator.resolve_memory_properties", "util.buffer.constant",
    "hal.ex.file.from_memory",
)  # fmt: skip
_ALLOCATIONS = ("hal.device.queue.alloca", "hal.allocator.allocate")


class HostCode:
    """A module's functions, and the weights that it sets up before any is called."""

    def __init__(self, text: str, constants: Mapping[str, int]) -> None:
        """`constants` gives, by its text, the number of each block of data in the vmfb."""
        self._root, self.constants = ir.parse(text), constants
        ops = ir.children(self._root)
        self._functions = {ir.symbol(op): op for op in ops if op.name == "util.func"}
        self.changing = {ir.symbol(op) for op in ops if op.name == "util.global" and "is_mutable" in op.attributes}
        self.weights: list[Weight] = []
        self.setup: list[Launch | Copy] = []
        self.globals: dict[str, Place | Formula] = {}
        self.failure = ""
        self._initializers = [op for op in ops if op.name == "util.initializer" and _sets_up_data(op)]
        for initializer in self._initializers:
            tracer = _Tracer(self, None)
            try:
                tracer.run(initializer)
            except NoPlan as cause:
                self.failure = f"to set up its weights, {cause}"
                break
            self.setup += tracer.steps

    def dispatches(self, name: str) -> list[str]:
        """Those that set up the module's weights, and those that a function launches."""
        found = [each for op in self._initializers for each in self._launched(op, ())]
        return list(dict.fromkeys([*found, *self._launched(self._functions[name], (name,))]))

    def _launched(self, function: ir.Operation, callers: tuple[str, ...]) -> Iterator[str]:
        for op in ir.walk(function):
            if op.name == "hal.executable.lookup.function":
                yield op.attributes["entry_point"].value[-1]
            elif op.name == "util.call" and (callee := op.attributes["callee"].value) not in callers:
                yield from self._launched(self._functions[callee], (*callers, callee))

    def plan(self, name: str) -> Plan:
        if self.failure:
            raise NoPlan(self.failure)
        count = len(self._functions[name].regions[0].blocks[0].arguments)
        # A function from PyTorch only waits for its twin, which takes two fences more.
        function = self._functions.get(f"{name}$async", self._functions[name])
        tracer = _Tracer(self, count, [0 for op in ir.walk(function) if op.name in _ALLOCATIONS])
        for position, argument in enumerate(list(function.regions[0].blocks[0].arguments)[:count]):
            if str(argument.type) == "!hal.buffer_view":
                tracer.positions[argument] = position
            elif str(argument.type) == "!hal.buffer":
                tracer.buffers[argument] = Place(position)
            else:
                tracer.numbers[argument] = ["argument", position]
        returned = tracer.run(function)
        if not all(value in tracer.views for value in returned):
            raise NoPlan("it returns something other than arrays that its kernels wrote")
        return Plan(tuple(tracer.allocations), tuple(tracer.steps), tuple(tracer.views[value] for value in returned))


def _sets_up_data(initializer: ir.Operation) -> bool:
    stored = [op.operands[0] for op in ir.walk(initializer) if op.name == "util.global.store"]
    return any(str(value.type) == "!hal.buffer" for value in stored)


def _text_of(constant: Any) -> str:
    return str(constant.owner.attributes["value"].value)


@dataclass
class _Tracer:
    host: HostCode
    argument_count: int | None  # None in an initializer, where every buffer is a weight
    allocations: list[Formula] = field(default_factory=list)
    allocated: int = 0
    numbers: dict[Any, Formula] = field(default_factory=dict)
    buffers: dict[Any, Place] = field(default_factory=dict)
    views: dict[Any, Result] = field(default_factory=dict)
    positions: dict[Any, int] = field(default_factory=dict)
    steps: list[Launch | Copy] = field(default_factory=list)

    def run(self, function: ir.Operation) -> list[Any]:
        """The values that it returns."""
        block = function.regions[0].blocks[0]
        for _ in function.regions[0].blocks:
            *body, ending = (each.operation for each in block.operations)
            for op in body:
                self._follow(op)
            if ending.name == "util.return":
                return list(ending.operands)
            # IREE tries to use its data where it lies, and else copies it. To a plan the two are the same.
            is_import = ending.name == "cf.cond_br" and self.numbers.get(ending.operands[0]) == 1
            if not is_import and ending.name != "cf.br":
                break
            block = ending.successors[0]
            passed = ir.segments(ending)[1] if is_import else ending.operands
            for argument, value in zip(block.arguments, passed, strict=True):
                if value in self.buffers:
                    self.buffers[argument] = self.buffers[value]
        raise NoPlan("its host code has branches")

    def number(self, value: Any) -> Formula:
        if value not in self.numbers:
            raise NoPlan("it computes a launch's numbers from something other than sizes and integers")
        return self.numbers[value]

    def fixed(self, value: Any) -> int:
        if any(leaves_of(self.number(value))):
            raise NoPlan("it reads a part of its weights that depends on the call")
        return evaluate(self.number(value), ())

    def place(self, buffer: Any, offset: Any) -> Place:
        if buffer not in self.buffers:
            raise NoPlan("it uses memory that a plan cannot name")
        start, more = self.buffers[buffer], self.number(offset)
        return Place(start.buffer, more if start.offset == 0 else ["add", start.offset, more])

    def _weight(self, weight: Weight) -> Place:
        self.host.weights.append(weight)
        return self._among_weights(Place(len(self.host.weights) - 1))

    def _among_weights(self, place: Place) -> Place:
        return Place((self.argument_count or 0) + len(self.allocations) + place.buffer, place.offset)

    def _constant(self, data: Any, start: int, length: Any) -> Place:
        number = self.host.constants.get(str(data.owner.attributes["value"]))
        if number is None:
            raise NoPlan("its weights could not be found in the vmfb")
        return self._weight(Weight(self.fixed(length), start, constant=number))

    def _parameters(self, scope: list[Any], keys: list[Any], starts: list[Any], lengths: list[Any]) -> list[Place]:
        names = [f"{''.join(map(_text_of, scope))}::{_text_of(key)}" for key in keys]
        parts = zip(names, starts, lengths, strict=True)
        return [self._weight(Weight(self.fixed(n), self.fixed(start), parameter=name)) for name, start, n in parts]

    def _follow(self, op: Any) -> None:
        operands, name = list(op.operands), op.name
        if formulas.is_arithmetic(op):
            formulas.follow(op, self.numbers)
        elif name == "hal.buffer_view.dim" and operands[0] in self.positions:
            self.numbers[op.result] = ["size", self.positions[operands[0]], op.attributes["index"].value]
        elif name == "hal.buffer_view.assert" and operands[0] in self.positions:
            self.views[operands[0]] = Result(Place(self.positions[operands[0]]), tuple(map(self.number, operands[3:])))
        elif name == "hal.buffer_view.buffer" and operands[0] in self.positions:
            self.buffers[op.result] = Place(self.positions[operands[0]])
        elif name == "hal.buffer.subspan":
            self.buffers[op.result] = self.place(*operands[:2])
        elif name in _ALLOCATIONS and self.argument_count is None:
            self.buffers[op.result] = self._weight(Weight(self.fixed(operands[-1])))
        elif name in _ALLOCATIONS and self.argument_count is not None:
            self.buffers[op.result] = Place(self.argument_count + self.allocated)
            self.allocations[self.allocated] = self.number(operands[-1])
            self.allocated += 1
        elif name == "hal.buffer_view.create":
            self.views[op.result] = Result(self.place(*operands[:2]), tuple(map(self.number, operands[5:])))
        elif name == "hal.command_buffer.dispatch":
            self._launch(op)
        elif name in ("hal.command_buffer.copy_buffer", "hal.device.queue.copy"):
            rest = operands[1 if "command" in name else 4 :]
            self.steps.append(Copy(self.place(*rest[:2]), self.place(*rest[2:4]), self.number(rest[4])))
        elif name == "cf.assert":  # it is among the requirements that a call is checked against
            self.number(operands[0])
        elif not name.startswith(_BOOKKEEPING):
            self._follow_weights(op, operands)

    def _follow_weights(self, op: Any, operands: list[Any]) -> None:
        name = op.name
        if name in ("util.global.load", "util.global.store"):
            self._global(op, op.attributes["global"].value)
        elif name == "hal.allocator.import":
            self.numbers[op.results[0]] = 1
            self.buffers[op.results[1]] = self._constant(operands[4], self.fixed(operands[5]), operands[6])
        elif name == "hal.device.queue.read" and operands[4].owner.name == "hal.ex.file.from_memory":
            data, start = operands[4].owner.operands[2:4]
            source = self._constant(data, self.fixed(start) + self.fixed(operands[5]), operands[8])
            self.steps.append(Copy(source, self.place(*operands[6:8]), self.number(operands[8])))
        elif name == "io_parameters.load":
            *_, scope, keys, starts, _, _, lengths = ir.segments(op)
            self.buffers.update(zip(op.results, self._parameters(scope, keys, starts, lengths), strict=True))
        elif name == "io_parameters.gather":
            *_, scope, keys, starts, (buffer,), offsets, lengths = ir.segments(op)
            sources = self._parameters(scope, keys, starts, lengths)
            for source, offset, length in zip(sources, offsets, lengths, strict=True):
                self.steps.append(Copy(source, self.place(buffer, offset), self.number(length)))
        else:
            raise NoPlan(f"its host code uses {name}")

    def _global(self, op: Any, name: str) -> None:
        if name in self.host.changing:
            if self.argument_count is not None:
                raise NoPlan("it keeps state from one call to the next")
        elif op.operands and op.operands[0] in self.buffers:
            self.host.globals[name] = self.buffers[op.operands[0]]
        elif op.operands and op.operands[0] in self.numbers:
            self.host.globals[name] = self.numbers[op.operands[0]]
        elif op.results and isinstance(value := self.host.globals.get(name), Place):
            self.buffers[op.result] = self._among_weights(value)
        elif op.results and isinstance(value, int | list):
            self.numbers[op.result] = value

    def _launch(self, op: Any) -> None:
        _, _, (function,), *grid, constants, buffers, offsets, _ = ir.segments(op)
        x, y, z = (self.number(count) for (count,) in grid)
        dispatch, bindings = function.owner.attributes["entry_point"].value[-1], map(self.place, buffers, offsets)
        self.steps.append(Launch(dispatch, (x, y, z), tuple(bindings), tuple(map(self.number, constants))))
