"""Scalar SSA values that append MLIR to a body as Python's operators are applied to them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass
class Body:
    """The lines of one block. An operation that is asked for twice is written once."""

    lines: list[str] = field(default_factory=list)
    _written: dict[str, "Value"] = field(default_factory=dict)

    def emit(self, operation: str, result_type: str) -> "Value":
        if operation not in self._written:
            stem = re.split(r"[ [(]", operation, maxsplit=1)[0].rpartition(".")[2].lstrip("0123456789").strip('"')
            self._written[operation] = Value(self, f"%{stem}_{len(self.lines)}", result_type)
            self.lines.append(f"{self._written[operation].name} = {operation}")
        return self._written[operation]

    def spell(self, mlir_type: str) -> str:
        """The type of a value whose elements have this type."""
        return mlir_type

    def literal(self, text: str, mlir_type: str) -> "Value":
        return self.emit(f"arith.constant {text} : {mlir_type}", mlir_type)

    def constant(self, number: float, mlir_type: str) -> "Value":
        bits = int(mlir_type[1:])
        if mlir_type[0] == "i":
            return self.literal(str(int(number) % 2**bits), mlir_type)
        with np.errstate(over="ignore"):
            rounded = np.array(float(number), f"float{bits}")
        # MLIR has no decimal spelling for infinities and NaN.
        literal = f"{float(rounded):.17e}" if np.isfinite(rounded) else f"0x{int(rounded.view(f'uint{bits}')):X}"
        return self.literal(literal, mlir_type)


@dataclass(frozen=True, eq=False)
class Value:
    """Integers count as signed here; unsigned operations are asked for by name with `apply`."""

    body: Body
    name: str
    type: str

    @property
    def is_float(self) -> bool:
        return self.type[0] != "i"

    @property
    def bits(self) -> int:
        return int(self.type.lstrip("bfi"))

    @property
    def spelled(self) -> str:
        return self.body.spell(self.type)

    def like(self, other: "Operand") -> "Value":
        return other if isinstance(other, Value) else self.body.constant(other, self.type)

    def apply(self, op: str, *others: "Operand", flags: str = "") -> "Value":
        operands = ", ".join(value.name for value in (self, *map(self.like, others)))
        return self.body.emit(f"{op} {operands}{flags and ' ' + flags} : {self.spelled}", self.type)

    def to(self, op: str, mlir_type: str) -> "Value":
        return self.body.emit(f"arith.{op} {self.name} : {self.spelled} to {self.body.spell(mlir_type)}", mlir_type)

    def compare(self, predicate: str, other: "Operand") -> "Value":
        op = "arith.cmpf" if self.is_float else "arith.cmpi"
        return self.body.emit(f"{op} {predicate}, {self.name}, {self.like(other).name} : {self.spelled}", "i1")

    def reinterpret(self) -> "Value":
        """A float's bits as an integer, or the reverse."""
        return self.to("bitcast", f"{'i' if self.is_float else 'f'}{self.bits}")

    def equals(self, other: "Operand") -> "Value":
        return self.compare("oeq" if self.is_float else "eq", other)

    def _arithmetic(self, stem: str, other: "Operand") -> "Value":
        return self.apply(f"arith.{stem}{'f' if self.is_float else 'i'}", other)

    def _order(self, relation: str, other: "Operand") -> "Value":
        return self.compare(("o" if self.is_float else "s") + relation, other)

    def __add__(self, other: "Operand") -> "Value":
        return self._arithmetic("add", other)

    def __sub__(self, other: "Operand") -> "Value":
        return self._arithmetic("sub", other)

    def __mul__(self, other: "Operand") -> "Value":
        return self._arithmetic("mul", other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self.apply("arith.divf", other)

    def __radd__(self, other: float) -> "Value":
        return self + other

    def __rsub__(self, other: float) -> "Value":
        return self.like(other) - self

    def __rmul__(self, other: float) -> "Value":
        return self * other

    def __rtruediv__(self, other: float) -> "Value":
        return self.like(other) / self

    def __neg__(self) -> "Value":
        return self.apply("arith.negf") if self.is_float else 0 - self

    def __abs__(self) -> "Value":
        return self.apply("math.absf") if self.is_float else self.apply("arith.maxsi", -self)

    def __and__(self, other: "Operand") -> "Value":
        return self.apply("arith.andi", other)

    def __or__(self, other: "Operand") -> "Value":
        return self.apply("arith.ori", other)

    def __xor__(self, other: "Operand") -> "Value":
        return self.apply("arith.xori", other)

    def __invert__(self) -> "Value":
        return self ^ -1

    def __lshift__(self, other: "Operand") -> "Value":
        return self.apply("arith.shli", other)

    def __rshift__(self, other: "Operand") -> "Value":
        return self.apply("arith.shrsi", other)

    def __lt__(self, other: "Operand") -> "Value":
        return self._order("lt", other)

    def __le__(self, other: "Operand") -> "Value":
        return self._order("le", other)

    def __gt__(self, other: "Operand") -> "Value":
        return self._order("gt", other)

    def __ge__(self, other: "Operand") -> "Value":
        return self._order("ge", other)


Operand = Value | float


def where(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    """At least one of the two choices must be a Value, to give the type."""
    model = chosen if isinstance(chosen, Value) else otherwise
    assert isinstance(model, Value)
    names = ", ".join(value.name for value in (condition, model.like(chosen), model.like(otherwise)))
    types = model.spelled if condition.spelled == "i1" else f"{condition.spelled}, {model.spelled}"
    return model.body.emit(f"arith.select {names} : {types}", model.type)


def fma(a: Value, b: Operand, c: Operand) -> Value:
    return a.apply("math.fma", b, c)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def at_most(x: Value, limit: float) -> Value:
    """Keeps NaN."""
    return where(x > limit, limit, x)


def at_least(x: Value, limit: float) -> Value:
    """Keeps NaN."""
    return where(x < limit, limit, x)


def is_nan(x: Value) -> Value:
    return x.compare("uno", x)


def has_sign_bit(x: Value) -> Value:
    return x.reinterpret() < 0


def copysign(magnitude: Value, sign: Value) -> Value:
    return magnitude.apply("math.copysign", sign)


def sqrt(x: Value) -> Value:
    return x.apply("math.sqrt")
