"""The dispatches that follow the routing: the products, and the sum over each token's experts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from wavesmith.codegen.emitter import Groups, divide, divide_up, smaller, vector_of, widen
from wavesmith.codegen.expression.conversions import from_storage, to_storage
from wavesmith.codegen.expression.lowering import operation
from wavesmith.codegen.tiles.product import Epilogue, Matrix
from wavesmith.codegen.tiles.tile_program import ask_for_workgroups, tile_of_workgroup
from wavesmith.codegen.values import Value, at_least, at_most, fma, where
from wavesmith.dtypes import I32, DType
from wavesmith.ops.experts.routing import read_slot
from wavesmith.ops.experts.spec import Gate, Spec, Stack
from wavesmith.ops.quantized_linear.products import describe, write_product
from wavesmith.ops.quantized_linear.reordering import reorder_octet
from wavesmith.ops.quantized_linear.shapes import Shape, Site
from wavesmith.ops.thread_programs import ThreadProgram
from wavesmith.ops.weights.octets import Octets
from wavesmith.ops.weights.reader import OCTET, Weights, alternating_row
from wavesmith.targets import Target

_BAND = 8  # slots whose workgroups start together, so that an expert's tiles find its weights in the cache
_CHOICES_IN_FLIGHT = 4


def _rows_by(program: ThreadProgram, name: str, end_row: Value) -> Callable[[Value], Value] | None:
    """From a sorted row to what the routing wrote for it, if the program is to look rows up."""
    if f"{name}_offset" not in program.call.arguments:
        return None
    code = program.code
    return lambda row: code.load_constant(
        code.advance(program.start(name), widen(smaller(row, end_row - 1)) * 4), "i32", 4
    )


def _x(program: ThreadProgram, spec: Spec, end_row: Value, is_regular: bool) -> Matrix:
    return replace(
        program.matrix("x", spec.x, (0, None, 1 if is_regular else None)), rows=_rows_by(program, "sources", end_row)
    )


def write_reordering(program: ThreadProgram, spec: Spec) -> None:
    """Each sorted row gets a copy, with its columns in its expert's order."""
    code, (slots, tile, experts, k) = program.code, program.words("slots tile_rows experts k")

    def copy(place: Value, column: Value) -> None:
        slot, more = divide(place, tile)
        expert, first_row, end_row = read_slot(program, slot)
        order = Octets(code, program.matrix("order", I32, (k, 0, 1), expert), k, False)
        target = Octets(code, program.matrix("copy", spec.x, (0, k, 1)), k, False)
        work = partial(reorder_octet, code, _x(program, spec, end_row, False), order, target, first_row + more, column)
        code.when((first_row + more < end_row) & (expert < experts), work)

    program.for_each_run(slots * tile, k, OCTET, copy)


@dataclass
class Product:
    program: ThreadProgram
    spec: Spec
    stack: Stack
    shape: Shape

    def write(self) -> None:
        program, code, shape = self.program, self.program.code, self.shape
        describe(program, shape)
        slots, experts, n, k = program.words("slots experts n k")
        ask_for_workgroups(code, slots * divide_up(n, shape.columns), code.number(1))
        slot, across = tile_of_workgroup(code, slots, divide_up(n, shape.columns), _BAND)
        expert, first_row, end_row = map(code.uniform, read_slot(program, slot))
        site = Site(first_row, end_row, across * shape.columns, n, k)
        out = replace(program.matrix("out", self.spec.x, (0, None, None)), rows=_rows_by(program, "choices", end_row))
        has_expert = bool(self.spec.gate) or expert < experts
        multiply, clear = partial(self._multiply, site, expert, out), partial(self._clear, site, out)
        code.when(first_row < end_row, lambda: code.when(has_expert, multiply, clear))

    def _clear(self, site: Site, out: Matrix) -> None:
        """The rows that belong to no run."""
        program, code, shape = self.program, self.program.code, self.shape

        def clear(turn: Value, _: Groups) -> None:
            down, across = divide(turn * program.threads + program.thread, shape.columns)
            row, column = site.first_row + down, site.first_column + across
            store = partial(code.store, code.zeros(out.storage), out.at(code, row, column), out.dtype.size)
            code.when((down < shape.rows) & (row < site.end_row) & (column < site.n), store)

        code.loop(-(-shape.rows * shape.columns // program.threads), clear)

    def _multiply(self, site: Site, expert: Value, out: Matrix) -> None:
        program, code, spec, stack = self.program, self.program.code, self.spec, self.stack
        gate, is_regular = spec.gate if stack.name == "gate_up" else None, not self.shape.is_loose
        alternates = bool(gate and not gate.interleaved)

        def row_of(column: Value) -> Value:
            column = smaller(column, site.n - 1)
            return alternating_row(column, site.n) if alternates else column

        def merge(sums: Sequence[Value], row: Value, column: Value) -> Value:
            if stack.bias:
                bias = program.matrix("bias", stack.bias, (None, 0, None), expert)
                places = [bias.at(code, 0, row_of(column + i)) for i in range(len(sums))]
                stored = [code.load_constant(place, bias.storage, bias.dtype.size) for place in places]
                sums = [total + from_storage(each, bias.dtype) for total, each in zip(sums, stored, strict=True)]
            return gated(gate, sums, spec.x, program.target) if gate else sums[0]

        weights: Weights | Matrix
        if stack.scheme:
            weights = replace(Weights.of(program, stack.scheme, site.n, site.k), matrix=expert, alternates=alternates)
        else:
            strides = (
                (None, None, None) if not is_regular else (None, 1, None) if spec.is_transposed else (None, None, 1)
            )
            weights = replace(program.matrix("w", spec.x, strides, expert), rows=row_of if alternates else None)
        epilogue = Epilogue((), out, lambda total, _: to_storage(total, spec.x), merge=merge, span=2 if gate else 1)
        write_product(program, self.shape, site, weights, _x(program, spec, site.end_row, is_regular), epilogue)


def gated(how: Gate, sums: Sequence[Value], dtype: DType, target: Target) -> Value:
    """It need only be as exact as `dtype`."""
    gate, up = sums
    if how.limit:
        gate, up = at_most(gate, how.limit), at_most(at_least(up, -how.limit), how.limit)
    activation = operation(how.activation, dtype, target)
    return activation(gate * how.alpha) * (1 / how.alpha) * (up + how.shift if how.shift else up)


def write_weighted_sum(program: ThreadProgram, spec: Spec, is_regular: bool) -> None:
    """In the order of a token's choices. One whose id is out of range adds nothing."""
    assert spec.shares
    code, (tokens, hidden, top_k, experts) = program.code, program.words("tokens hidden top_k experts")
    ids, shares = (program.matrix(name, program.type_of(name), (0, None, None)) for name in ("ids", "weights"))
    results = Octets(code, program.matrix("results", spec.x, (0, hidden, 1)), hidden, is_regular)
    out = Octets(code, program.matrix("out", spec.x, (0, None, 1 if is_regular else None)), hidden, is_regular)

    def add_up(token: Value, column: Value) -> None:
        def look_up(number: Value) -> tuple[Value, Value]:
            """Whether the choice counts, and its weight."""
            places = [(each, each.at(code, token, smaller(number, top_k - 1))) for each in (ids, shares)]
            chosen, share = (code.load(place, each.storage, each.dtype.size) for each, place in places)
            counts = (number < top_k) & widen(chosen).compare("ult", widen(experts))
            return counts, where(counts, from_storage(share, shares.dtype), 0.0)

        def load(number: Value) -> list[Value]:
            return [code.vector(results.load(token * top_k + number, column))]

        def add_some(turn: Value, carried: Groups) -> Groups:
            (sums,), numbers = carried, [turn * _CHOICES_IN_FLIGHT + i for i in range(_CHOICES_IN_FLIGHT)]
            choices, zeros = list(map(look_up, numbers)), [code.zeros(vector_of(OCTET, results.matrix.storage))]
            loaded = [
                code.when(counts, partial(load, n), lambda: zeros)
                for n, (counts, _) in zip(numbers, choices, strict=True)
            ]
            for (vector,), (_, share) in zip(loaded, choices, strict=True):
                values = (from_storage(each, spec.x) for each in code.elements(vector))
                sums = [fma(value, share, total) for value, total in zip(values, sums, strict=True)]
            return [sums]

        (sums,) = code.loop(divide_up(top_k, _CHOICES_IN_FLIGHT), add_some, [[code.zeros("f32")] * OCTET])
        out.store([to_storage(total, spec.x) for total in sums], token, column)

    program.for_each_run(tokens, hidden, OCTET, add_up)
