"""Write straight-line MLIR for a few neighbouring elements at once, one in each lane of a vector."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

# same: a scalar that all lanes share. ramp: a scalar for the first lane, and one more for each next. each: a vector.
Spread = Literal["same", "ramp", "each"]


@dataclass(frozen=True)
class Value:
    name: str
    type: str = "index"  # of one lane
    spread: Spread = "same"
    constant: int | None = None
    is_aligned: bool = False  # a ramp that starts on a multiple of its length, and not below zero
    depth: int = 0  # loads that must finish, one after another, before it is known

    def __str__(self) -> str:
        return self.name


class Step(NamedTuple):
    """One op. One with no result has no name."""

    text: str
    name: str = ""
    type: str = ""
    is_load: bool = False
    depth: int = 0

    def __str__(self) -> str:
        return f"{self.name} = {self.text}" if self.name else self.text


@dataclass
class Block:
    """Lines of one region. An op that it, or a block around it, already has is not written again."""

    lanes: int = 1
    outer: "Block | None" = None
    index_type: str = "index"  # i32 is faster, where offsets are known to fit
    _numbers: Iterator[int] = field(default_factory=itertools.count)
    _names: dict[str, str] = field(default_factory=dict)
    _steps: list[Step] = field(default_factory=list)
    _effects: list[Step] = field(default_factory=list)

    def inner(self, lanes: int) -> "Block":
        return Block(lanes, self, self.index_type, self._numbers)

    @property
    def top(self) -> "Block":
        return self.outer.top if self.outer else self

    def steps(self) -> list[Step]:
        """Each load as early as its address allows, then the remaining math, and the stores."""
        return sorted(self._steps, key=lambda step: (step.depth, step.is_load)) + self._effects

    def lines(self, fence: str = "") -> list[str]:
        """`fence` follows the last load."""
        steps = self.steps()
        after_loads = max((number + 1 for number, step in enumerate(steps) if step.is_load), default=0)
        return list(map(str, [*steps[:after_loads], *[fence] * bool(fence and after_loads), *steps[after_loads:]]))

    def write(
        self, text: str, type: str, operands: Sequence[Value] = (), spread: Spread = "same", is_load: bool = False
    ) -> Value:
        depth = max((operand.depth for operand in operands), default=0)
        return Value(self.name_for(text, depth, is_load, type=type), type, spread, depth=depth + is_load)

    def name_for(self, text: str, depth: int, is_load: bool = False, results: int = 1, type: str = "") -> str:
        if text not in self._names:
            self._names[text] = name = f"%u{next(self._numbers)}"
            self._steps.append(Step(text, f"{name}:{results}" if results > 1 else name, type, is_load, depth))
        return self._names[text]

    def effect(self, text: str) -> None:
        self._effects.append(Step(text))

    def load(self, memory: Value, offset: Value, element: str, nontemporal: bool = False, alignment: int = 0) -> Value:
        """A vector if `offset` is a ramp. `alignment` is a vector's, in bytes, where it is known."""
        is_vector, place = offset.spread == "ramp", [memory, self.cast(offset, "index")]
        type = self.vector_type(element) if is_vector else element
        text = f"{_access('load', place, is_vector, nontemporal, alignment)} -> {type}"
        return self.write(text, element, place, "each" if is_vector else "same", is_load=True)

    def store(
        self, value: Value, memory: Value, at: Value, when: Value | None, nontemporal: bool = False, alignment: int = 0
    ) -> None:
        is_vector = value.spread == "each"
        stored = replace(value, type=self.vector_type(value.type)) if is_vector else value
        text = f"{_access('store', [stored, memory, self.cast(at, 'index')], is_vector, nontemporal, alignment)} -> ()"
        self.effect(f"scf.if {when} {{ {text} }}" if when else text)

    def vector_type(self, element: str) -> str:
        return f"vector<{self.lanes}x{element}>"

    def number(self, value: int) -> Value:
        return replace(self.top.write(f"arith.constant {value} : {self.index_type}", self.index_type), constant=value)

    def cast(self, value: Value, type: str) -> Value:
        """A scalar that is not negative, to or from `index`."""
        text = f"arith.index_castui {value} : {value.type} to {type}"
        return value if value.type == type else self.write(text, type, [value])

    def ramp(self, first: Value, is_aligned: bool) -> Value:
        return first if self.lanes == 1 else Value(first.name, first.type, "ramp", None, is_aligned, first.depth)

    def vector(self, value: Value) -> Value:
        if value.spread == "each":
            return value
        if value.spread == "ramp":
            return self.gather([self.lane(value, lane) for lane in range(self.lanes)])
        text = f"vector.broadcast {value} : {value.type} to {self.vector_type(value.type)}"
        return self.write(text, value.type, [value], "each")

    def gather(self, scalars: Sequence[Value]) -> Value:
        element = scalars[0].type
        text = f"vector.from_elements {', '.join(map(str, scalars))} : {self.vector_type(element)}"
        return self.write(text, element, scalars, "each")

    def lane(self, value: Value, lane: int) -> Value:
        if value.spread == "each":
            text = f"vector.extract {value}[{lane}] : {value.type} from {self.vector_type(value.type)}"
            return self.write(text, value.type, [value])
        if value.spread == "same":
            return value
        first = Value(value.name, value.type, depth=value.depth)
        step = self.top.write(f"arith.constant {lane} : {value.type}", value.type)
        return self.write(f"arith.addi {first}, {step} : {value.type}", value.type, [first]) if lane else first

    def integer(self, op: str, a: Value, b: Value | int) -> Value:
        """An arith op on two integers. Ramps stay ramps where they can, because only they make vector loads."""
        b = self.number(b) if isinstance(b, int) else b
        if op in ("addi", "muli") and (b.spread == "ramp" or a.constant is not None):
            a, b = b, a
        if a.type == self.index_type and a.constant is not None and b.constant and op in _FOLDS and a.constant >= 0:
            return self.number(_FOLDS[op](a.constant, b.constant))
        if b.constant == {"addi": 0, "subi": 0, "muli": 1, "divui": 1, "ceildivui": 1}.get(op, "none"):
            return a
        if op == "muli" and b.constant == 0:
            return b
        is_whole_vectors = self._is_whole_vectors(a, b)
        if b.spread == "same" and (a.spread == "same" or (a.spread == "ramp" and op in ("addi", "subi"))):
            scalar = self.write(f"arith.{op} {a}, {b} : {a.type}", a.type, [a, b], a.spread)
            return replace(scalar, is_aligned=is_whole_vectors and op == "addi")
        if is_whole_vectors and op in ("divui", "divsi", "remui", "remsi"):
            scalar = self.write(f"arith.{op} {a}, {b} : {a.type}", a.type, [a, b])
            return self.ramp(scalar, True) if op.startswith("rem") else scalar
        a, b = self.vector(a), self.vector(b)
        return self.write(f"arith.{op} {a}, {b} : {self.vector_type(a.type)}", a.type, [a, b], "each")

    def _is_whole_vectors(self, ramp: Value, size: Value) -> bool:
        return ramp.is_aligned and (size.constant or -1) > 0 and (size.constant or 1) % self.lanes == 0

    def add(self, a: Value, b: Value | int) -> Value:
        return self.integer("addi", a, b)

    def multiply(self, a: Value, b: Value | int) -> Value:
        return self.integer("muli", a, b)

    def product(self, factors: Sequence[Value]) -> Value:
        total = self.number(1)
        for factor in factors:
            total = self.multiply(total, factor)
        return total

    def is_below(self, a: Value, b: Value) -> Value:
        return self.write(f"arith.cmpi ult, {a}, {b} : {a.type}", "i1", [a, b])

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        return self.write(f"arith.select {condition}, {a}, {b} : {a.type}", a.type, [condition, a, b])

    def join(self, indices: Sequence[Value], sizes: Sequence[Value]) -> Value:
        """The row-major position of `indices`."""
        position = self.number(0)
        for index, size in zip(indices, sizes, strict=True):
            position = self.add(self.multiply(position, size), index)
        return position

    def split(self, position: Value, sizes: Sequence[Value]) -> list[Value]:
        """The indices at a row-major position."""
        indices: list[Value] = []
        for axis, size in reversed(list(enumerate(sizes))[1:]):
            if position.spread == "ramp" and size.constant != 1 and not self._is_whole_vectors(position, size):
                return [*self._count_on(position, sizes[: axis + 1]), *reversed(indices)]
            indices.append(self.number(0) if size.constant == 1 else self.integer("remui", position, size))
            position = self.integer("divui", position, size)
        return [position, *reversed(indices)] if sizes else []

    def _count_on(self, ramp: Value, sizes: Sequence[Value]) -> list[Value]:
        """Only the first lane divides. Each next lane adds one, and carries."""
        lanes = [self.split(self.lane(ramp, 0), sizes)]
        for _ in range(1, self.lanes):
            indices, carry = lanes[-1].copy(), self.number(1)
            for axis in (axis for axis in reversed(range(1, len(sizes))) if sizes[axis].constant != 1):
                moved = self.add(indices[axis], carry)
                fits = self.is_below(moved, sizes[axis])
                indices[axis] = self.select(fits, moved, self.number(0))
                carry = self.select(fits, self.number(0), self.number(1))
            lanes.append([self.add(indices[0], carry), *indices[1:]])
        return [each[0] if len(set(each)) == 1 else self.gather(each) for each in zip(*lanes, strict=True)]


def _access(kind: str, operands: Sequence[Value], is_vector: bool, nontemporal: bool, alignment: int) -> str:
    hints = ["nontemporal = true"] * nontemporal + [f"alignment = {alignment} : i64"] * (is_vector and alignment > 0)
    names, types = ", ".join(map(str, operands)), ", ".join(each.type for each in operands)
    properties = f" <{{{', '.join(hints)}}}>" if hints else ""
    return f'"{"vector" if is_vector else "memref"}.{kind}"({names}){properties} : ({types})'


_FOLDS: dict[str, Callable[[int, int], int]] = {
    "addi": int.__add__,
    "subi": int.__sub__,
    "muli": int.__mul__,
    "divui": int.__floordiv__,
    "remui": int.__mod__,
    "ceildivui": lambda a, b: -(-a // b),
}
