"""Read what a dispatch computes for one row, by following its tensors back to the memory that they came from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from wavesmith.codegen.lanes import Value
from wavesmith.codegen.rows.terms import COLUMN, IDENTITIES, Array, Store, Term
from wavesmith.compiler import ir
from wavesmith.compiler.dispatches.source import LOAD, VIEW_LOAD, LeftToIree, Prologue, Window, groups_of, is_tensor
from wavesmith.compiler.ir import element_of

_UNORDERED = 14  # among arith.cmpf's predicates
_QUICK = '"fastmath" = #arith.fastmath<afn>'


@dataclass(frozen=True)
class Axis:
    """An axis of rows, or one of the `count` axes that together make up a row."""

    number: int
    inner: tuple[Value, ...] = ()  # the sizes of those after it
    count: int = 1


# A sum of products, each of a factor and an axis, a looked-up value or nothing.
Index = tuple[tuple[Axis | Term | None, Value], ...]


def _combination(value: Any) -> tuple[str, list[Any]]:
    """The op that gives it, and that op's operands."""
    name, operands = getattr(value.owner, "name", ""), list(getattr(value.owner, "operands", ()))
    if name == "arith.select":  # the corrections' form of a maximum or a minimum that keeps NaN
        (test, tested), (total, added), (inner, own) = map(_combination, operands)
        is_nan_test = test == "cmpf" and operands[0].owner.attributes["predicate"].value == _UNORDERED
        if (
            is_nan_test
            and total == "addf"
            and inner in ("maxnumf", "minnumf")
            and set(tested) == set(added) == set(own)
        ):
            return f"{inner[:3]}imumf", own
    if name == "arith.truncf" and (wide := _combination(operands[0]))[0] == "maximumf":  # and of one in f16
        widened = list(map(_combination, wide[1]))
        if all(each == "extf" for each, _ in widened):
            return "maximumf", [narrow for _, (narrow,) in widened]
    return name.removeprefix("arith."), operands


class RowReader:
    def __init__(self, prologue: Prologue, rank: int) -> None:
        self._prologue, self._block, self._rank = prologue, prologue.block, rank
        self._terms: dict[Any, Term] = {}
        self._elements: dict[Any, Term] = {}
        self.reductions: list[tuple[Any, list[Index], Value]] = []  # each op, the indices of its result, and its width
        self.equal_sizes: list[set[Value]] = []

    def along(self, axis: Axis | Term) -> Index:
        return ((axis, self._block.number(1)),)

    def columns(self, sizes: Sequence[Value]) -> list[Index]:
        """For axes of these sizes that together make up a row."""
        long = {n: size for n, size in enumerate(sizes) if size.constant != 1}
        axes = {n: Axis(COLUMN, tuple(size for later, size in long.items() if later > n), len(long)) for n in long}
        return [self.along(axes[n]) if n in axes else () for n in range(len(sizes))]

    def store(self, window: Window, indices: Sequence[Index], tensor: Any) -> Store:
        return Store(self._row(window, indices), self.element(tensor, indices))

    def stores_inside(self, op: Any, loops: Sequence[Index]) -> list[Store]:
        """Those that the body of a linalg op makes itself."""
        known = self._body(op, loops)
        stores = [step for step in ir.children(op) if step.name == "memref.store"]
        return [
            Store(
                self._row(self._prologue.window(step), self._indices(step.operands[2:], known)), known[step.operands[0]]
            )
            for step in stores
        ]

    def _term(self, kind: Any, mlir_type: str, detail: Any, *args: Term) -> Term:
        if (key := (kind, mlir_type, detail, args)) not in self._terms:
            is_wide = kind == "op" and any(arg.is_wide for arg in args)
            is_wide |= (
                args[0].detail.strides[COLUMN].constant != 0 if kind == "load" else (kind, detail) == ("index", COLUMN)
            )
            self._terms[key] = Term(kind, mlir_type, detail, args, is_wide, len(self._terms))
        return self._terms[key]

    def _uniform(self, value: Value) -> Term:
        return self._term("uniform", value.type, value.name)

    def _op(self, name: str, *args: Term, to: str = "", attributes: str = "") -> Term:
        return self._term("op", to or args[0].type, (name, attributes), *args)

    def _copy(self, op: Any, args: Sequence[Term]) -> Term:
        if not op.name.startswith(("arith.", "math.")) or len(op.results) != 1 or element_of(op.results[0])[0] == "c":
            raise LeftToIree(f"it holds {op.name}")
        attributes = ", ".join(f'"{name}" = {op.attributes[name]}' for name in op.attributes)
        return self._op(op.name, *args, to=element_of(op.results[0]), attributes=attributes)

    def element(self, tensor: Any, indices: Sequence[Index]) -> Term:
        if (key := (tensor, *indices)) not in self._elements:
            self._elements[key] = self._element(tensor, indices) if is_tensor(tensor) else self._scalar(tensor)
        return self._elements[key]

    def _scalar(self, value: Any) -> Term:
        op = value.owner
        if getattr(op, "name", "") == "tensor.extract":
            return self.element(op.operands[0], self._indices(op.operands[1:], {}))
        if getattr(op, "name", "").startswith(("arith.", "math.")) and op.operands and str(value.type) != "index":
            return self._copy(op, [self.element(each, ()) for each in op.operands])
        return self._uniform(self._prologue.scalar(value))

    def _element(self, tensor: Any, indices: Sequence[Index]) -> Term:
        op, block = tensor.owner, self._block
        if op.name in (LOAD, VIEW_LOAD):
            return self._term("load", element_of(tensor), None, self._row(self._prologue.window(op), indices))
        if op.name == "linalg.softmax":
            return self._softmax(op, indices)
        if op.name.startswith("linalg."):
            return self._structured(op, tensor.result_number, indices)
        if op.name == "arith.constant":
            if not getattr(op.attributes["value"], "is_splat", False):
                raise LeftToIree("it has a constant array inside it")
            return self._uniform(
                block.write(f"arith.constant {op.attributes['value'].get_splat_value()}", element_of(tensor))
            )
        if op.name == "tensor.cast":
            return self.element(op.operands[0], indices)
        if op.name == "tensor.expand_shape":
            sizes = self._prologue.shape(tensor)
            inner = [
                sum(
                    (
                        self._scaled(indices[axis], block.product([sizes[n] for n in group if n > axis]))
                        for axis in group
                    ),
                    (),
                )
                for group in groups_of(op)
            ]
            return self.element(op.operands[0], inner)
        if op.name == "tensor.extract_slice":
            offsets, _, steps, kept = self._prologue.slice(op, tensor)
            inner = [((None, offset),) for offset in offsets]
            for axis, index in zip(kept, indices, strict=True):
                inner[axis] += self._scaled(index, steps[axis])
            return self.element(op.operands[0], inner)
        if not op.name.startswith(("arith.", "math.")):
            raise LeftToIree(f"it holds {op.name}")
        return self._copy(op, [self.element(each, indices) for each in op.operands])

    def _scaled(self, index: Index, factor: Value) -> Index:
        return tuple((axis, self._block.multiply(each, factor)) for axis, each in index)

    def _row(self, window: Window, indices: Sequence[Index]) -> Term:
        block, zero = self._block, self._block.number(0)
        steps: dict[Axis | Term | None, Value] = {None: window.offset}
        bounds = {}
        for index, size, stride in zip(indices, window.sizes, window.strides, strict=True):
            for axis, step in self._scaled(index, stride):
                steps[axis], bounds[axis] = block.add(steps.get(axis, zero), step), size
        columns = [axis for axis in steps if isinstance(axis, Axis) and axis.number == COLUMN]
        along = next((steps[axis] for axis in columns if not axis.inner), zero)
        if any(
            axis.count != len(columns) or steps[axis] != block.product([along, *reversed(axis.inner)])
            for axis in columns
        ):
            raise LeftToIree("a row's elements are not evenly spaced in one of its arrays")
        lookups = [axis for axis in steps if isinstance(axis, Term)]
        strides = (*(steps.get(Axis(number), zero) for number in range(self._rank)), along)
        array = Array(
            window.memory,
            window.dtype,
            steps[None],
            strides,
            window.alignment,
            tuple((bounds[n], steps[n]) for n in lookups),
        )
        return self._term("row", "", array, *lookups)

    def _structured(self, op: Any, number: int, indices: Sequence[Index]) -> Term:
        maps, first_result = ir.loops_of(op), len(op.operands) - len(op.results)
        if maps is None or any(isinstance(axis, str) and axis != "0" for axes in maps for axis in axes):
            raise LeftToIree(f"it holds {op.name}" if maps is None else "it reduces over windows")
        sizes: dict[Any, list[Value]] = {}
        for operand, axes in zip(op.operands, maps, strict=True):
            for axis, size in zip(axes, self._prologue.shape(operand) if axes else (), strict=True):
                sizes.setdefault(axis, []).append(size)
        self.equal_sizes += [set(each) for axis, each in sizes.items() if axis != "0"]
        loops: dict[Any, Index] = dict(zip(maps[first_result + number], indices, strict=True))
        reduced = [loop for loop in range(ir.loop_count(op)) if loop not in loops]
        loops |= zip(reduced, self.columns([sizes[loop][0] for loop in reduced]), strict=True)
        places, yielded = [loops[loop] for loop in range(ir.loop_count(op))], ir.children(op)[-1].operands[number]
        if not reduced:
            known = self._body(op, places)
            return known.get(yielded) or self.element(yielded, ())
        total = op.regions[0].blocks[0].arguments[first_result + number]
        combiner, combined = _combination(yielded)
        others = [each for each in combined if each != total]
        known = self._body(op, places, reduces=True)
        if combiner not in IDENTITIES or len(others) != 1 or len(combined) != 2 or known.get(others[0], True) is None:
            raise LeftToIree("its reduction is not one sum, product, maximum, minimum or bitwise op")
        self.reductions.append((op, list(indices), self._block.product([sizes[loop][0] for loop in reduced])))
        start = self.element(op.operands[first_result + number], indices)
        return self._reduced(combiner, known.get(others[0]) or self.element(others[0], ()), start)

    def _reduced(self, combiner: str, value: Term, start: Term | None = None) -> Term:
        """In 32 bits or more."""
        if value.type == "index":
            raise LeftToIree("it reduces indices")
        if value.type[-2:] in ("32", "64"):
            total = self._term("reduce", value.type, combiner, value)
            return self._op(f"arith.{combiner}", total, start) if start else total
        kind = "f" if combiner[-1] == "f" else "si" if combiner.endswith("si") else "ui"
        wide = [
            self._op(f"arith.ext{kind}", each, to="f32" if kind == "f" else "i32") for each in (value, start) if each
        ]
        return self._op(f"arith.trunc{kind[-1]}", self._reduced(combiner, *wide), to=value.type)

    def _body(self, op: Any, loops: Sequence[Index], reduces: bool = False) -> dict[Any, Any]:
        """The term of each value inside it, or None for one that follows from a reduction's running total."""
        known: dict[Any, Any] = {}
        operands = zip(op.regions[0].blocks[0].arguments, op.operands, ir.loops_of(op) or (), strict=False)
        for number, (argument, operand, axes) in enumerate(operands):
            if reduces and number >= len(op.operands) - len(op.results):
                known[argument] = None
            elif any(argument.uses):
                known[argument] = self.element(operand, [loops[axis] if isinstance(axis, int) else () for axis in axes])
        for step in (step for step in ir.children(op)[:-1] if step.name != "memref.store"):
            if step.name == "linalg.index":
                known[step.result] = self._index_term(loops[step.attributes["dim"].value])
            elif any(known.get(each, True) is None for each in step.operands):
                known |= dict.fromkeys(step.results)
            elif step.name == "tensor.extract":
                known[step.result] = self.element(step.operands[0], self._indices(step.operands[1:], known))
            elif step.name in ("arith.constant", "tensor.dim"):
                known[step.result] = self._uniform(self._prologue.scalar(step.result))
            else:
                term = self._copy(step, [known.get(each) or self.element(each, ()) for each in step.operands])
                known[step.result] = term
        return known

    def _index_term(self, index: Index) -> Term:
        if not index:
            return self._uniform(self._block.number(0))
        (axis, factor), *others = index
        if others or factor.constant != 1 or not isinstance(axis, Axis) or axis.count > 1:
            raise LeftToIree("it computes with the index of a reshaped axis")
        return self._term("index", "index", axis.number)

    def _indices(self, values: Sequence[Any], known: dict[Any, Any]) -> list[Index]:
        def index_of(term: Term) -> Index:
            if term.kind == "index":
                return self.along(Axis(term.detail))
            if term.is_wide:
                raise LeftToIree("it gathers single elements")
            return self.along(term)

        return [index_of(known[n]) if n in known else ((None, self._prologue.scalar(n)),) for n in values]

    def _softmax(self, op: Any, indices: Sequence[Index]) -> Term:
        axis, source = op.attributes["dimension"].value, op.operands[0]
        size, narrow = self._prologue.shape(source)[axis], element_of(source) in ("f16", "bf16")
        self.equal_sizes += map(set, zip(*map(self._prologue.shape, op.operands), strict=True))
        self.reductions.append((op, [*indices[:axis], *indices[axis + 1 :]], size))

        def value_at(index: Index) -> Term:
            value = self.element(source, [*indices[:axis], index, *indices[axis + 1 :]])
            return self._op("arith.extf", value, to="f32") if narrow else value

        def power_of(value: Term) -> Term:
            return self._op("math.exp", self._op("arith.subf", value, maximum), attributes=_QUICK * narrow)

        row = value_at(self.columns([size])[0])
        maximum = self._reduced("maximumf", row)
        one = self._uniform(self._block.write(f"arith.constant 1.0 : {row.type}", row.type))
        share = self._op("arith.divf", one, self._reduced("addf", power_of(row)))
        result = self._op("arith.mulf", power_of(value_at(indices[axis])), share)
        return self._op("arith.truncf", result, to=element_of(source)) if narrow else result
