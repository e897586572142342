"""Read launch plans out of a module's host code, as it stands after IREE's HAL stage."""

from dataclasses import dataclass, field
from typing import Any

from wavesmith.bundle.plan import Copy, Formula, Launch, Place, Plan, Result
from wavesmith.compiler import ir


class NoPlan(Exception):
    """The function does something that a plan cannot say."""


_SIGNED = {
    "addi": "add", "subi": "sub", "muli": "mul", "divsi": "divs", "remsi": "rems", "ceildivsi": "ceildivs",
    "floordivsi": "floordivs", "minsi": "mins", "maxsi": "maxs", "andi": "and", "ori": "or", "xori": "xor",
    "shli": "shl", "shrsi": "shrs",
}  # fmt: skip
_UNSIGNED = {
    "divui": "divu", "remui": "remu", "ceildivui": "ceildivu", "minui": "minu", "maxui": "maxu", "shrui": "shru",
}  # fmt: skip
# arith.cmpi's predicates in their order, as (test, operands swapped, result negated).
_PREDICATES = [
    ("eq", False, False), ("eq", False, True),
    ("lts", False, False), ("lts", True, True), ("lts", True, False), ("lts", False, True),
    ("ltu", False, False), ("ltu", True, True), ("ltu", True, False), ("ltu", False, True),
]  # fmt: skip
# One stream keeps launches in order, and the caller has checked its arrays, so these need no record.
_BOOKKEEPING = (
    "hal.buffer_view.assert", "hal.buffer.assert", "hal.command_buffer.create", "hal.command_buffer.finalize",
    "hal.command_buffer.execution_barrier", "hal.device.queue.execute", "hal.device.queue.dealloca",
    "hal.device.queue.barrier", "hal.device.allocator", "hal.allocator.select", "hal.fence.", "hal.element_type",
    "hal.encoding_type", "hal.memory_type", "hal.buffer_usage", "hal.executable.lookup.function", "util.null",
    "util.status.check_ok", "util.global.load", "hal.allocator.resolve_memory_properties",
)  # fmt: skip


def _width(value: Any) -> int:
    name = str(value.type)
    return 64 if name == "index" else int(name.lstrip("bfi"))


def _wrapped(formula: Formula, bits: int, how: str = "sign_extend") -> Formula:
    """Narrow values are kept sign-extended, except i1, which is 0 or 1."""
    return formula if bits == 64 else ["zero_extend" if bits == 1 else how, formula, bits]


@dataclass
class _Tracer:
    argument_count: int
    numbers: dict[Any, Formula] = field(default_factory=dict)
    buffers: dict[Any, Place] = field(default_factory=dict)
    views: dict[Any, Result] = field(default_factory=dict)
    positions: dict[Any, int] = field(default_factory=dict)
    allocations: list[Formula] = field(default_factory=list)
    steps: list[Launch | Copy] = field(default_factory=list)

    def number(self, value: Any) -> Formula:
        if value not in self.numbers:
            raise NoPlan("it computes a launch's numbers from something other than sizes and integers")
        return self.numbers[value]

    def place(self, buffer: Any, offset: Any) -> Place:
        if buffer not in self.buffers:
            raise NoPlan("it keeps weights or other data of its own")
        start, more = self.buffers[buffer], self.number(offset)
        return Place(start.buffer, more if start.offset == 0 else ["add", start.offset, more])

    def follow(self, op: Any) -> None:
        operands, name = list(op.operands), op.name
        if name.startswith("arith.") or name in ("util.assume.int", "util.align"):
            self._arithmetic(op, operands)
        elif name == "hal.buffer_view.dim" and operands[0] in self.positions:
            self.numbers[op.result] = ["size", self.positions[operands[0]], op.attributes["index"].value]
        elif name == "hal.buffer_view.assert" and operands[0] in self.positions:
            self.views[operands[0]] = Result(Place(self.positions[operands[0]]), tuple(map(self.number, operands[3:])))
        elif name == "hal.buffer_view.buffer" and operands[0] in self.positions:
            self.buffers[op.result] = Place(self.positions[operands[0]])
        elif name == "hal.buffer.subspan":
            self.buffers[op.result] = self.place(*operands[:2])
        elif name in ("hal.device.queue.alloca", "hal.allocator.allocate"):
            self.buffers[op.result] = Place(self.argument_count + len(self.allocations))
            self.allocations.append(self.number(operands[-1]))
        elif name == "hal.buffer_view.create":
            self.views[op.result] = Result(self.place(*operands[:2]), tuple(map(self.number, operands[5:])))
        elif name == "hal.command_buffer.dispatch":
            self._launch(op, operands)
        elif name == "hal.command_buffer.copy_buffer":
            self.steps.append(Copy(self.place(*operands[1:3]), self.place(*operands[3:5]), self.number(operands[5])))
        elif not name.startswith(_BOOKKEEPING):
            raise NoPlan(f"its host code uses {name}")

    def _launch(self, op: Any, operands: list[Any]) -> None:
        *_, constant_count, binding_count, _, _ = op.attributes["operandSegmentSizes"]
        dispatch = operands[2].owner.attributes["entry_point"].value[-1]
        x, y, z, *constants = map(self.number, operands[3 : 6 + constant_count])
        rest = operands[6 + constant_count :]
        bindings = map(self.place, rest[:binding_count], rest[binding_count : 2 * binding_count])
        self.steps.append(Launch(dispatch, (x, y, z), tuple(bindings), tuple(constants)))

    def _arithmetic(self, op: Any, operands: list[Any]) -> None:
        """A result that cannot be followed is left out; that matters only if a launch needs it."""
        name = op.name.rpartition(".")[2]
        if not all(operand in self.numbers for operand in operands):
            return
        args = [self.numbers[operand] for operand in operands]
        if name == "int":
            self.numbers.update(zip(op.results, args, strict=True))
        elif name == "constant":
            if isinstance(value := getattr(op.attributes["value"], "value", None), int):
                self.numbers[op.result] = int(value)
        elif name in _SIGNED:
            self.numbers[op.result] = _wrapped([_SIGNED[name], *args], _width(op.result))
        elif name in _UNSIGNED:
            bits = _width(op.result)
            self.numbers[op.result] = _wrapped(
                [_UNSIGNED[name], *(_wrapped(a, bits, "zero_extend") for a in args)], bits
            )
        elif name in ("extui", "index_castui"):
            self.numbers[op.result] = _wrapped(_wrapped(args[0], _width(operands[0]), "zero_extend"), _width(op.result))
        elif name in ("extsi", "index_cast", "trunci", "bitcast"):
            is_bit = name != "trunci" and _width(operands[0]) == 1
            self.numbers[op.result] = ["sub", 0, args[0]] if is_bit else _wrapped(args[0], _width(op.result))
        elif name == "cmpi":
            test, swapped, negated = _PREDICATES[op.attributes["predicate"].value]
            truth = [test, *(reversed(args) if swapped else args)]
            self.numbers[op.result] = ["xor", truth, 1] if negated else truth
        elif name == "select":
            self.numbers[op.result] = ["select", *args]
        elif name == "align":
            self.numbers[op.result] = ["mul", ["ceildivu", *args], args[1]]


def trace(function: ir.Operation) -> Plan:
    blocks = list(function.regions[0].blocks)
    if len(blocks) != 1:
        raise NoPlan("its host code has branches")
    arguments = list(blocks[0].arguments)
    tracer = _Tracer(len(arguments))
    for position, argument in enumerate(arguments):
        if str(argument.type) == "!hal.buffer_view":
            tracer.positions[argument] = position
        elif str(argument.type) == "!hal.buffer":
            tracer.buffers[argument] = Place(position)
        else:
            tracer.numbers[argument] = ["argument", position]
    *body, ending = ir.children(function)
    for op in body:
        tracer.follow(op)
    if not all(value in tracer.views for value in ending.operands):
        raise NoPlan("it returns something other than arrays that its kernels wrote")
    return Plan(tuple(tracer.allocations), tuple(tracer.steps), tuple(tracer.views[v] for v in ending.operands))
