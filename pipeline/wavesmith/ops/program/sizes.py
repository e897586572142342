"""Find what a function takes for granted about its dynamic sizes. IREE assumes all of it, and checks nothing."""

import re
from collections.abc import Hashable, Iterator, Sequence
from functools import reduce
from typing import Any, cast

from wavesmith.bundle.formula import Formula
from wavesmith.compiler import formulas, ir

_LONGEST = 400  # parts of a formula; a longer one is not worth a check at every call
_NO_LIMIT = 2**40
_SAME_SHAPES = ("arith.", "math.", "tensor.cast", "tensor.bitcast", "hal.tensor.alias", "flow.tensor.tie_shape")
_PASS_THROUGH = ("hal.tensor.barrier", "util.optimization_barrier")


def _key(formula: Formula) -> Hashable:
    return formula if isinstance(formula, int) else tuple(p if isinstance(p, str) else _key(p) for p in formula)


def _parts(formula: Formula) -> Iterator[Formula]:
    yield formula
    if isinstance(formula, list) and not _is_leaf(formula):
        for operand in formula[1:]:
            yield from _parts(operand)


def _is_leaf(formula: Formula) -> bool:
    return isinstance(formula, int) or formula[0] in ("size", "argument", "unknown")


def _is_unknown(formula: Formula) -> bool:
    return isinstance(formula, list) and formula[0] == "unknown"


def _is_tensor(value: Any) -> bool:
    return str(value.type).startswith("tensor<")


def _combined(operation: str, terms: Sequence[Formula]) -> Formula:
    neutral = 1 if operation == "mul" else 0
    return reduce(lambda a, b: [operation, a, b], [term for term in terms if term != neutral] or [neutral])


def _simplified(formula: list[Any]) -> Formula:
    """Front ends spell out broadcasts and reshapes that come to nothing once sizes are known to be equal."""
    match formula:
        case ["maxu" | "maxs" | "minu" | "mins", a, b] if a == b:
            return cast(Formula, a)
        case ["divu" | "divs" | "floordivs", ["mul", a, int(factor)], divisor] if factor == divisor != 0:
            return cast(Formula, a)
        case ["mul", a, 1] | ["add", a, 0] | ["select", 1, a, _] | ["select", 0, _, a]:
            return cast(Formula, a)
        case ["eq", ["mul", a, b], ["mul", c, d]] if (a, b) == (d, c):
            return 1
        case ["eq", a, b] | ["xor", ["lts", a, b], 1] if a == b:
            return 1
    return formula


class Sizes:
    """A function's sizes as formulas of its arguments. A size that depends on data is ["unknown", number]."""

    def __init__(self, function: ir.Operation) -> None:
        self._numbers: dict[Any, Formula] = {}
        self._shapes: dict[Any, list[Formula]] = {}
        self._stands_for: dict[Hashable, Formula] = {}
        self._conditions: list[Formula] = []
        self._unknowns = 0
        self._positions = {argument: n for n, argument in enumerate(function.regions[0].blocks[0].arguments)}
        for argument, position in self._positions.items():
            if _is_tensor(argument):
                self._shapes[argument] = [
                    ["size", position, axis] if size < 0 else size for axis, size in enumerate(argument.type.shape)
                ]
            elif re.fullmatch(r"index|i\d+", str(argument.type)):
                self._numbers[argument] = ["argument", position]
        for op in function.regions[0].blocks[0].operations:
            self._learn(op.operation)

    def shape(self, tensor: Any) -> list[Formula]:
        """Sizes that must be equal have the same formula."""
        return [self._resolved(size) for size in self._axes(tensor)]

    def requirements(self) -> tuple[Formula, ...]:
        """What must hold beyond that."""
        found = {}
        for condition in map(self._resolved, self._conditions):
            parts = list(_parts(condition))
            is_about_arguments = any(isinstance(part, list) and _is_leaf(part) for part in parts)
            if is_about_arguments and not any(map(_is_unknown, parts)):
                found[_key(condition)] = condition
        return tuple(found.values())

    def _unknown(self) -> Formula:
        self._unknowns += 1
        return ["unknown", self._unknowns]

    def _number(self, value: Any) -> Formula:
        if value not in self._numbers:
            self._numbers[value] = self._unknown()
        return self._numbers[value]

    def _axes(self, tensor: Any) -> list[Formula]:
        if tensor not in self._shapes:
            static = tensor.type.shape if _is_tensor(tensor) else []
            self._shapes[tensor] = [self._unknown() if size < 0 else size for size in static]
        return self._shapes[tensor]

    def _resolved(self, formula: Formula) -> Formula:
        while isinstance(formula, list) and _is_leaf(formula) and _key(formula) in self._stands_for:
            formula = self._stands_for[_key(formula)]
        if isinstance(formula, int) or _is_leaf(formula):
            return formula
        return _simplified([formula[0], *map(self._resolved, formula[1:])])

    def _equate(self, a: Formula, b: Formula) -> None:
        def rank(formula: Formula) -> int:
            return 0 if isinstance(formula, int) else {"size": 1, "unknown": 3}.get(formula[0], 2)

        kept, other = sorted((self._resolved(a), self._resolved(b)), key=rank)
        if kept == other:
            return
        match kept, other:
            case ["mul", one, int(factor)], ["mul", another, same] if factor == same != 0:
                return self._equate(one, another)
        if rank(other) == 1 or (rank(other) == 3 and other not in _parts(kept)):
            self._stands_for[_key(other)] = kept
        else:
            self._conditions.append(["eq", kept, other])

    def _equate_all(self, a: Sequence[Formula], b: Sequence[Formula]) -> None:
        for one, other in zip(a, b, strict=True):
            self._equate(one, other)

    def _at_most(self, a: Formula, b: Formula) -> None:
        self._conditions.append(["xor", ["lts", b, a], 1])

    def _mixed(self, static: Sequence[int], dynamic: Sequence[Any]) -> list[Formula]:
        rest = iter(dynamic)
        return [self._number(next(rest)) if number == ir.DYNAMIC else number for number in static]

    def _learn(self, op: Any) -> None:
        operands, results, name = list(op.operands), list(op.results), op.name
        tensors = [value for value in (*operands, *results) if _is_tensor(value)]
        if name == "cf.assert":
            match self._resolved(self._number(operands[0])):
                case ["eq", a, b]:
                    self._equate(a, b)
                case condition:
                    self._conditions.append(condition)
        elif name == "hal.buffer_view.dim" and operands[0] in self._positions:
            self._numbers[op.result] = ["size", self._positions[operands[0]], op.attributes["index"].value]
        elif not tensors:
            self._learn_arithmetic(op)
        elif name == "tensor.dim" and isinstance(axis := self._numbers.get(operands[1]), int):
            self._numbers[op.result] = self._axes(operands[0])[axis]
        elif name == "hal.tensor.import" and operands[0] in self._positions:
            sizes = [["size", self._positions[operands[0]], axis] for axis in range(op.result.type.rank)]
            self._equate_all(self._axes(op.result), sizes)
        elif name in _PASS_THROUGH:
            for operand, result in zip(operands, results, strict=False):
                self._equate_all(self._axes(operand), self._axes(result))
        elif name.startswith(_SAME_SHAPES) and len({each.type.rank for each in tensors}) == 1:
            for tensor in tensors[1:]:
                self._equate_all(self._axes(tensors[0]), self._axes(tensor))
        elif results and (loops := ir.loops_of(op)):
            by_loop: dict[int, Formula] = {}
            for operand, axes in zip(operands, loops, strict=True):
                for size, loop in zip(self._axes(operand), axes, strict=False):
                    if isinstance(loop, int):
                        self._equate(by_loop.setdefault(loop, size), size)
            for operand, result in zip(operands[-len(results) :], results, strict=True):
                self._equate_all(self._axes(operand), self._axes(result))
            self._learn_lookups(op, by_loop)
        elif len(results) == 1 and _is_tensor(op.result) and (shape := self._result_shape(op, operands)) is not None:
            self._equate_all(self._axes(op.result), shape)

    def _learn_lookups(self, op: Any, loops: dict[int, Formula]) -> None:
        """An array that a body reads at a loop's own index must be as long as that loop."""
        body = ir.children(op)
        indices = {step.result: step.attributes["dim"].value for step in body if step.name == "linalg.index"}
        for step in (step for step in body if step.name == "tensor.extract"):
            for index, size in zip(step.operands[1:], self._axes(step.operands[0]), strict=True):
                if indices.get(index) in loops:
                    self._at_most(loops[indices[index]], size)

    def _learn_arithmetic(self, op: Any) -> None:
        if not formulas.is_arithmetic(op):
            return
        formulas.follow(op, self._numbers)
        for result in op.results:
            if len(str(self._numbers.get(result))) > 8 * _LONGEST:
                del self._numbers[result]
        if op.name == "util.assume.int":
            for operand, cases in zip(op.operands, op.attributes["assumptions"], strict=True):
                facts = dict(re.findall(r"(umin|umax|udiv) = (\d+)", str(cases))) if len(cases) == 1 else {}
                number = self._number(operand)
                if least := int(facts.get("umin", 0)):
                    self._at_most(least, number)
                if (most := int(facts.get("umax", _NO_LIMIT))) < _NO_LIMIT:
                    self._at_most(number, most)
                if (divisor := int(facts.get("udiv", 1))) > 1:
                    self._conditions.append(["eq", ["remu", number, divisor], 0])

    def _result_shape(self, op: Any, operands: list[Any]) -> list[Formula] | None:
        name, static = op.name, op.result.type.shape
        source = self._axes(operands[0]) if operands else []
        if name in ("tensor.empty", "flow.tensor.reshape"):
            shape = self._mixed(static, operands[len(operands) - static.count(ir.DYNAMIC) :])
            if source and shape:
                self._equate(_combined("mul", source), _combined("mul", shape))
            return shape
        if name == "tensor.reshape" and getattr(listed := operands[1].owner, "name", "") == "tensor.from_elements":
            shape = list(map(self._number, listed.operands))
            self._equate(_combined("mul", source), _combined("mul", shape))
            return shape
        if name in ("tensor.collapse_shape", "tensor.expand_shape"):
            groups = [[axis.value for axis in group] for group in op.attributes["reassociation"]]
            if name == "tensor.collapse_shape":
                return [_combined("mul", [source[axis] for axis in group]) for group in groups]
            shape = self._mixed(op.attributes["static_output_shape"], operands[1:])
            for size, group in zip(source, groups, strict=True):
                self._equate(size, _combined("mul", [shape[axis] for axis in group]))
            return shape
        if name == "tensor.extract_slice":
            return self._slice(op, source, static)
        if name == "tensor.insert_slice":
            self._equate_all(source, self._slice(op, self._axes(operands[1]), operands[0].type.shape))
            return self._axes(operands[1])
        if name == "tensor.concat":
            along, shapes = op.attributes["dim"].value, list(map(self._axes, operands))
            for shape in shapes[1:]:
                self._equate_all(source[:along] + source[along + 1 :], shape[:along] + shape[along + 1 :])
            return [*source[:along], _combined("add", [shape[along] for shape in shapes]), *source[along + 1 :]]
        if name == "tensor.pad":
            _, low, high = ir.segments(op)
            margins = self._mixed(op.attributes["static_low"], low), self._mixed(op.attributes["static_high"], high)
            return [_combined("add", terms) for terms in zip(source, *margins, strict=True)]
        if name == "linalg.softmax" or name.startswith("iree_linalg_ext."):
            return self._axes(operands[-1]) if operands[-1].type == op.result.type else None
        return None

    def _slice(self, op: Any, whole: list[Formula], part: Sequence[int]) -> list[Formula]:
        """The part's shape. It must lie inside the whole."""
        *_, offsets, sizes, _ = ir.segments(op)
        static = list(op.attributes["static_sizes"])
        starts, lengths = self._mixed(op.attributes["static_offsets"], offsets), self._mixed(static, sizes)
        for start, length, size in zip(starts, lengths, whole, strict=True):
            self._at_most(length if start == 0 else ["add", start, length], size)
        return [lengths[axis] for axis in ir.kept_axes(static, part)]
