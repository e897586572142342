"""Values that stand for a vector of elements, with the arithmetic of scalars."""

from collections.abc import Callable, Sequence

from wavesmith.codegen.emitter import Emitter, names, vector_of
from wavesmith.codegen.expression.exponentials import LN2, LOG2_E
from wavesmith.codegen.expression.lowering import math_op
from wavesmith.codegen.values import Body, Value, copysign, fma, is_nan, where

_LN2_HIGH = 0.693147182464599609375  # the nearest f32
Combine = Callable[[Value, Value], Value]


class Vectors(Body):
    """Its values have `lanes` elements each, and go by the type of one."""

    def __init__(self, code: Emitter, lanes: int) -> None:
        self.code, self.lanes = code, lanes

    def spell(self, mlir_type: str) -> str:
        return vector_of(self.lanes, mlir_type)

    def emit(self, operation: str, result_type: str) -> Value:
        return Value(self, Body.emit(self.code, operation, self.spell(result_type)).name, result_type)

    def literal(self, text: str, mlir_type: str) -> Value:
        return self.of(self.code.literal(text, mlir_type))

    def of(self, value: Value) -> Value:
        """From a scalar, or from a value that is one of these already."""
        if value.spelled == self.spell(value.type):
            return Value(self, value.name, value.type)
        return self.emit(f"vector.broadcast {value.name} : {value.type} to {self.spell(value.type)}", value.type)

    def wrap(self, whole: Value) -> Value:
        """From a value that goes by its whole type, as the emitter's do."""
        return Value(self, whole.name, whole.type if self.lanes == 1 else whole.type[:-1].partition("x")[2])

    def unwrap(self, value: Value) -> Value:
        return Value(self.code, value.name, value.spelled)

    def split(self, value: Value) -> list[Value]:
        if self.lanes == 1:
            return [self.unwrap(value)]
        types = f"{value.type} from {value.spelled}"
        return [self.code.emit(f"vector.extract {value.name}[{n}] : {types}", value.type) for n in range(self.lanes)]

    def join(self, elements: Sequence[Value]) -> Value:
        return self.wrap(self.code.vector(elements))

    def counting_from(self, first: Value) -> Value:
        return self.of(first) + self.join([self.code.number(lane, first.type) for lane in range(self.lanes)])

    def copy(self, op: tuple[str, str], operands: Sequence[Value], result_type: str) -> Value:
        """An elementwise op, in the form that this target does best. `op` is its name and attributes."""
        (name, attributes), target, first = op, self.code.target, operands[0]
        is_quick = target.driver != "cpu" and first.type == "f32" and "afn" in attributes
        if name == "math.exp" and is_quick:
            return self.copy(("math.exp2", attributes), [first * LOG2_E], result_type)
        if name == "math.exp2" and is_quick:
            return self.join([each.apply(name, flags="fastmath<afn>") for each in self.split(first)])
        if (name, first.type, target.driver) == ("math.exp", "f32", "cuda"):
            return self._corrected_exp(first)
        if name == "math.exp" and (own := math_op(name, first.type, target)):
            return own(first)
        if (name, first.type, result_type) == ("arith.truncf", "f32", "bf16") and target.driver != "cpu":
            return self.emit(f"llvm.fptrunc {first.name} : {first.spelled} to {self.spell('bf16')}", "bf16")
        if name in ("arith.maximumf", "arith.minimumf") and target.driver == "hip":  # IREE would drop a NaN
            name, attributes = f"llvm.intr.{name[6:-1]}", ""
        types = f"({', '.join(each.spelled for each in operands)}) -> {self.spell(result_type)}"
        return self.emit(f'"{name}"({names(operands)}) {{{attributes}}} : {types}', result_type)

    def divided(self, x: Value, by: Value) -> Value:
        """By an f32 that many elements share. One step on the remainder makes a product with its reciprocal exact."""
        scale = where(abs(by) < 2.0**-64, 2.0**64, where(abs(by) > 2.0**64, 2.0**-64, by.like(1)))
        size = abs(by) * scale  # whose reciprocal is a normal number
        x, size, reciprocal = x * self.of(copysign(scale, by)), self.of(size), self.of(1 / size)
        near = x * reciprocal
        exact = fma(-fma(near, size, -x), reciprocal, near)
        return where(is_nan(exact), near, exact)

    def _corrected_exp(self, x: Value) -> Value:
        """The hardware's exp2, times what rounding its argument lost. It flushes, so a small result is scaled."""
        x = x.apply("arith.maximumf", -105).apply("arith.minimumf", 89)
        power = x * LOG2_E
        lost = fma(power, _LN2_HIGH - LN2, fma(power, -_LN2_HIGH, x))
        scale, inside = where(power < -64, 2.0**-64, x.like(1)), where(power < -64, power + 64, power)
        return self.copy(("math.exp2", "afn"), [inside], "f32") * fma(lost, scale, scale)


def pairwise(values: Sequence[Value], combine: Combine) -> Value:
    half = len(values) // 2
    return combine(pairwise(values[:half], combine), pairwise(values[half:], combine)) if half else values[0]
