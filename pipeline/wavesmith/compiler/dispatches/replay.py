"""Compute some elements of a dispatch's results, by following its tensors back to the memory that they came from."""

import ast
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from wavesmith.bundle.conventions.broadcast import Access
from wavesmith.codegen.lanes import Block, Value
from wavesmith.compiler import ir
from wavesmith.compiler.dispatches.source import (
    LOAD,
    VIEW_LOAD,
    Dispatch,
    LeftToIree,
    Prologue,
    Window,
    copy_of,
    groups_of,
    is_tensor,
)
from wavesmith.compiler.ir import element_of

Indices = Sequence[Value]
_KEEP_RAMPS = {f"arith.{name}" for name in ("addi", "subi", "muli", "divui", "divsi", "remui", "remsi")}
_AFFINE = {ast.Add: "addi", ast.Sub: "subi", ast.Mult: "muli"}
_WIDE = ("index", "i64")


@dataclass(frozen=True)
class Transfer:
    """A load or a store that a replay made."""

    window: Window
    indices: tuple[Value, ...]
    access: Access


@dataclass
class Replay:
    prologue: Prologue
    block: Block
    nontemporal_loads: bool = False
    nontemporal_stores: bool = False
    # Tensors that the caller computes itself, each with the indices that it has them at.
    given: Mapping[Any, tuple[Indices, Value]] = field(default_factory=dict)
    reused: Collection[Value] = ()  # memory whose strides may repeat its elements
    is_aligned: bool = False  # every vector is known to start at a multiple of its size
    is_for_cuda: bool = False
    stage: Callable[["Replay", Window, Indices, bool], Value | None] | None = None  # may read a vector by way of LDS
    is_inside: Value | None = None  # nothing is stored unless it holds
    loads: list[Transfer] = field(default_factory=list)
    stores: list[Transfer] = field(default_factory=list)
    _positions: dict[tuple[Value, ...], tuple[Value, Sequence[Value]]] = field(default_factory=dict)
    _results: dict[Any, list[Value]] = field(default_factory=dict)

    def anew(self, block: Block, **changes: Any) -> "Replay":
        """The same settings, for other elements."""
        return replace(self, block=block, loads=[], stores=[], _positions={}, _results={}, **changes)

    def split(self, position: Value, sizes: Sequence[Value]) -> list[Value]:
        """Like Block.split, but dense memory read at these indices is read at the position itself."""
        indices = self.block.split(position, sizes)
        self._positions[tuple(indices)] = position, sizes
        return indices

    def element(self, tensor: Any, indices: Indices, once: bool = True) -> Value:
        """`once` says that no other element of the result needs this one."""
        if not is_tensor(tensor):
            return self._outer_scalar(tensor)
        if tensor in self.given:
            there, value = self.given[tensor]
            if list(there) != list(indices):
                raise LeftToIree("it rearranges the product before it stores it")
            return value
        op, block = tensor.owner, self.block
        if op.name in (LOAD, VIEW_LOAD):
            return self.load(self.prologue.window(op), indices, once)
        if op.name.startswith("linalg."):
            return self._structured(op, tensor.result_number, indices, once)
        if op.name == "arith.constant" and getattr(op.attributes["value"], "is_splat", False):
            return block.top.write(f"arith.constant {op.attributes['value'].get_splat_value()}", element_of(tensor))
        if op.name.startswith(("arith.", "math.")) and op.name != "arith.constant":
            return self._apply(op, [self.element(operand, indices, once) for operand in op.operands])
        return (
            self.element(op.operands[0], inner, once) if (inner := self._through(op, indices)) is not None else _no(op)
        )

    def _through(self, op: Any, indices: Indices) -> list[Value] | None:
        """The indices into the source of a view."""
        if op.name == "tensor.cast":
            return list(indices)
        if op.name == "tensor.collapse_shape":
            sizes = self.prologue.shape(op.operands[0])
            parts = [self.split(i, [sizes[a] for a in group]) for i, group in zip(indices, groups_of(op), strict=True)]
            return [index for part in parts for index in part] or [self.block.number(0)] * len(sizes)
        if op.name == "tensor.expand_shape":
            sizes = self.prologue.shape(op.result)
            return [self.block.join([indices[a] for a in g], [sizes[a] for a in g]) for g in groups_of(op)]
        if op.name == "tensor.extract_slice":
            inner, _, steps, kept = self.prologue.slice(op, op.result)
            for axis, index in zip(kept, indices, strict=True):
                inner[axis] = self.block.add(self.block.multiply(index, steps[axis]), inner[axis])
            return inner
        return None

    def _outer_scalar(self, value: Any) -> Value:
        op = value.owner
        if getattr(op, "name", "") == "tensor.extract":
            return self.element(op.operands[0], [self._outer_scalar(index) for index in op.operands[1:]], False)
        if getattr(op, "name", "").startswith(("arith.", "math.")) and op.operands:
            return self._apply(op, [self._outer_scalar(operand) for operand in op.operands])
        return self.prologue.scalar(value)

    def _structured(self, op: Any, number: int, indices: Indices, once: bool) -> Value:
        loops = loops_at(op, number, indices)
        if (op, *loops) not in self._results:
            self._results[op, *loops] = self._body(op, loops, once)
        return self._results[op, *loops][number]

    def _body(self, op: Any, loops: list[Value], once: bool) -> list[Value]:
        body, known = op.regions[0].blocks[0], {}
        moving = {loop for loop, index in enumerate(loops) if index.constant is None}
        for argument, operand, axes in zip(body.arguments, op.operands, ir.loops_of(op) or (), strict=False):
            if not any(argument.uses):
                continue
            indices = [loops[axis] if isinstance(axis, int) else self._affine(_parsed(axis), loops) for axis in axes]
            known[argument] = self.element(operand, indices, once and moving <= set(axes))

        def value_of(operand: Any) -> Value:
            return known[operand] if operand in known else self._outer_scalar(operand)

        *steps, ending = ir.children(op)
        for step in steps:
            if step.name == "linalg.index":
                known[step.result] = loops[step.attributes["dim"].value]
            elif step.name == "tensor.extract":
                known[step.result] = self.element(step.operands[0], list(map(value_of, step.operands[1:])), False)
            elif step.name in ("arith.constant", "tensor.dim"):
                known[step.result] = self.prologue.scalar(step.result)
            else:
                known[step.result if len(step.results) == 1 else _no(step)] = self._apply(
                    step, list(map(value_of, step.operands))
                )
        return list(map(value_of, ending.operands))

    def _affine(self, term: ast.expr, loops: list[Value]) -> Value:
        match term:
            case ast.Constant(int(number)):
                return self.block.number(number)
            case ast.Name(name) if name.startswith("d"):
                return loops[int(name[1:])]
            case ast.UnaryOp(ast.USub(), operand):
                return self.block.multiply(self._affine(operand, loops), -1)
            case ast.BinOp(left, op, right) if type(op) in _AFFINE:
                return self.block.integer(_AFFINE[type(op)], self._affine(left, loops), self._affine(right, loops))
        raise LeftToIree("it divides an index in an indexing map")

    def _apply(self, op: Any, operands: list[Value]) -> Value:
        block, element = self.block, element_of(op.results[0])
        if op.regions or len(op.results) != 1 or element.startswith("complex"):
            _no(op)
        spreads = {operand.spread for operand in operands}
        if "ramp" in spreads and element in _WIDE:
            if op.name in _KEEP_RAMPS:
                return block.integer(op.name.removeprefix("arith."), *operands)
            if op.name in ("arith.index_cast", "arith.index_castui") and operands[0].type in _WIDE:
                first = self._apply(op, [block.lane(operands[0], 0)])
                return replace(first, spread="ramp", is_aligned=operands[0].is_aligned)
        if spreads <= {"same"}:
            text = self._copy(op, operands, [each.type for each in operands], element)
            return block.write(text, element, operands)
        if not op.name.startswith(("arith.", "math.")):
            lanes = range(block.lanes)
            return block.gather([self._apply(op, [block.lane(each, lane) for each in operands]) for lane in lanes])
        vectors = [block.vector(operand) for operand in operands]
        types = [block.vector_type(each.type) for each in vectors]
        return block.write(self._copy(op, vectors, types, block.vector_type(element)), element, vectors, "each")

    def _copy(self, op: Any, operands: list[Value], types: list[str], result: str) -> str:
        # For CUDA, IREE would spell out bf16 rounding and exp2, though the chip has an instruction for each.
        if self.is_for_cuda and operands and operands[0].type == "f32":
            if op.name == "arith.truncf" and element_of(op.result) == "bf16":
                return f"llvm.fptrunc {operands[0]} : {types[0]} to {result}"
            if op.name == "math.exp2" and "afn" in str(op.attributes["fastmath"]):
                return f'llvm.call_intrinsic "llvm.exp2"({operands[0]}) : ({result}) -> {result}'
        return copy_of(op.operation, list(map(str, operands)), types, [result])

    def _offset(self, window: Window, indices: Indices) -> Value | None:
        """None unless the lanes are one element, or consecutive ones."""
        position, sizes = self._positions.get(tuple(indices), (None, ()))
        if position and position.spread != "each" and window.is_dense and tuple(sizes[1:]) == window.sizes[1:]:
            return self.block.add(position, window.offset)
        spread = [
            (i.spread, stride.constant) for i, stride in zip(indices, window.strides, strict=True) if i.spread != "same"
        ]
        if spread not in ([], [("ramp", 1)]):
            return None
        offset = window.offset
        for index, stride in zip(indices, window.strides, strict=True):
            offset = self.block.add(offset, self.block.multiply(index, stride))
        return offset

    def _lane_offset(self, window: Window, indices: Indices, lane: int) -> Value:
        offset = self._offset(window, [self.block.lane(index, lane) for index in indices])
        assert offset
        return offset

    def _read(self, window: Window, offset: Value, nontemporal: bool) -> Value:
        alignment = window.dtype.size * self.block.lanes * self.is_aligned
        return self.block.load(window.memory, offset, window.dtype.mlir, nontemporal, alignment)

    def load(self, window: Window, indices: Indices, once: bool) -> Value:
        offset, once = self._offset(window, indices), once and window.memory not in self.reused
        access: Access = "stream" if once else "cached"
        if offset is None:
            access = "strided"
        elif offset and offset.spread == "same" and not (once and self.block.lanes == 1):
            access = "splat"
        self.loads.append(Transfer(window, tuple(indices), access))
        return self._read_at(window, indices, once)

    def _read_at(self, window: Window, indices: Indices, once: bool) -> Value:
        block, hint, lanes = self.block, once and self.nontemporal_loads, range(self.block.lanes)
        if self.stage and (staged := self.stage(self, window, indices, once)):
            return staged
        if offset := self._offset(window, indices):
            return self._read(window, offset, hint and offset.spread == "ramp")
        return block.gather([self._read(window, self._lane_offset(window, indices, lane), False) for lane in lanes])

    def store_all(self, dispatch: Dispatch, indices: Indices) -> None:
        """Compute and store every result, at these indices into the first."""
        first = dispatch.stores[0].operands[0]
        for store in dispatch.stores:
            there = self._beside(first, indices, store.operands[0])
            window = self.prologue.window(store)
            self._write_at(window, there, self.element(store.operands[0], there))
            self.stores.append(Transfer(window, tuple(there), "stream" if self._offset(window, there) else "strided"))
        for read in self.loads:
            if any(read.window.memory == each.window.memory and not _same_place(read, each) for each in self.stores):
                raise LeftToIree("it reads other elements of an array that it writes")

    def _beside(self, first: Any, indices: Indices, other: Any) -> Indices:
        """The indices into `other` that go with these into `first`."""
        a, b = producer_of(first), producer_of(other)
        if a == b:
            return indices
        if a.owner == b.owner and a.owner.name.startswith("linalg."):
            return indices_at(b.owner, b.result_number, loops_at(a.owner, a.result_number, indices))
        if self.prologue.shape(first) != self.prologue.shape(other):
            raise LeftToIree("its results have different shapes")
        return indices

    def _write_at(self, window: Window, indices: Indices, value: Value) -> None:
        block, offset = self.block, self._offset(window, indices)
        if offset and offset.spread == "ramp":
            alignment = window.dtype.size * block.lanes * self.is_aligned
            block.store(block.vector(value), window.memory, offset, self.is_inside, self.nontemporal_stores, alignment)
        else:
            for lane in range(block.lanes):
                offset = self._lane_offset(window, indices, lane)
                block.store(block.lane(value, lane), window.memory, offset, self.is_inside)


def _parsed(expression: str) -> ast.expr:
    """An affine expression is Python, but for its three kinds of division."""
    return ast.parse(re.sub("floordiv|ceildiv|mod", "/", expression), mode="eval").body


def _no(op: Any) -> Any:
    raise LeftToIree("it has a constant array inside it" if op.name == "arith.constant" else f"it holds {op.name}")


def _same_place(a: Transfer, b: Transfer) -> bool:
    return (a.window.offset, a.window.strides, a.indices) == (b.window.offset, b.window.strides, b.indices)


def producer_of(tensor: Any) -> Any:
    """The tensor before the casts that IREE puts around booleans."""
    while tensor.owner.name in ("arith.extui", "arith.trunci", "tensor.cast"):
        tensor = tensor.owner.operands[0]
    return tensor


def indices_into(tensor: Any, source: Any, indices: Indices) -> Indices | None:
    """Those of the one element of `tensor` that the element of `source` at `indices` goes into."""
    tensor = producer_of(tensor)
    if tensor == source:
        return indices
    op = tensor.owner
    for operand, axes in zip(op.operands, ir.loops_of(op) or (), strict=False):
        is_permutation = set(axes) == set(range(ir.loop_count(op))) and len(axes) == ir.loop_count(op)
        if is_permutation and (inner := indices_into(operand, source, indices)) is not None:
            return indices_at(op, tensor.result_number, [inner[axes.index(loop)] for loop in range(len(axes))])
    return None


def _result_axes(op: Any, number: int, reduces: bool = False) -> list[int]:
    axes = (ir.loops_of(op) or _no(op))[len(op.operands) - len(op.results) + number]
    if len(axes) < ir.loop_count(op) and not reduces:
        raise LeftToIree("it reduces")
    if len({axis for axis in axes if isinstance(axis, int)}) < len(axes):
        raise LeftToIree("it scatters its result")
    return list(map(int, axes))


def loops_at(op: Any, number: int, indices: Indices) -> list[Value]:
    """The point of a linalg op's loops that writes these indices of a result."""
    return [index for _, index in sorted(zip(_result_axes(op, number), indices, strict=True), key=lambda pair: pair[0])]


def indices_at(op: Any, number: int, loops: Indices, reduces: bool = False) -> list[Value]:
    return [loops[axis] for axis in _result_axes(op, number, reduces)]
