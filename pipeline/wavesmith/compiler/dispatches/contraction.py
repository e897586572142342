"""Recognise a dispatch that is one matrix product and whatever elementwise work follows it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from wavesmith.codegen import values
from wavesmith.codegen.lanes import Step, Value
from wavesmith.compiler import ir
from wavesmith.compiler.corrections import WIDENINGS, is_plain_product
from wavesmith.compiler.dispatches.replay import Indices, Replay, indices_at, indices_into
from wavesmith.compiler.dispatches.source import BY_MLIR_NAME, Dispatch, LeftToIree, Prologue, ViewPrologue, Window
from wavesmith.compiler.ir import element_of
from wavesmith.dtypes import F32, DType

SUM = "%sum"


@dataclass(frozen=True)
class Array:
    """A window, with its stride along each of the product's loops."""

    window: Window
    offset: Value
    strides: tuple[Value, ...]


@dataclass(frozen=True)
class Factor:
    """One that is computed has its tensor and that tensor's loops. Its array is then the largest that it reads."""

    array: Array
    dtype: DType
    tensor: Any = None
    loops: Sequence[int] = ()


@dataclass
class _Follower(Replay):
    """Leaves the loads and the store that a tile program can make for it, and names their values instead."""

    loops: Sequence[Value] = ()
    arrays: list[Array] = field(default_factory=list)
    result: tuple[Array, Value] | None = None
    applied: list[str] = field(default_factory=list)

    def _as_array(self, window: Window, indices: Indices) -> Array | None:
        top = self.prologue.block
        offset, strides = window.offset, [top.number(0)] * len(self.loops)
        for index, stride in zip(indices, window.strides, strict=True):
            if index.constant is not None:
                offset = top.add(offset, top.multiply(index, stride))
            elif index in self.loops:
                strides[self.loops.index(index)] = top.add(strides[self.loops.index(index)], stride)
            else:
                return None
        return Array(window, offset, tuple(strides))

    def _apply(self, op: Any, operands: list[Value]) -> Value:
        self.applied.append(op.name)
        return super()._apply(op, operands)

    def _read_at(self, window: Window, indices: Indices, once: bool) -> Value:
        if (array := self._as_array(window, indices)) is None:
            return super()._read_at(window, indices, once)
        if array not in self.arrays:
            self.arrays.append(array)
        return Value(f"%element{self.arrays.index(array)}", window.dtype.mlir)

    def _write_at(self, window: Window, indices: Indices, value: Value) -> None:
        if self.result is None and (array := self._as_array(window, indices)):
            self.result = array, value
        else:
            super()._write_at(window, indices, value)


def find(dispatch: Dispatch) -> Any:
    """The op that multiplies, if there is one."""
    reductions = list(filter(ir.reduces, dispatch.ops))
    return reductions[0] if len(reductions) == 1 and is_plain_product(reductions[0]) else None


def computes(op: Any, multiply_add: Callable[[Sequence[values.Value], values.Value], values.Value]) -> bool:
    """Whether a reduction's body does just that with its inputs' elements and the sum so far."""
    body = values.Body()
    given = [values.Value(body, f"%given{n}", element_of(each)) for n, each in enumerate(op.operands)]
    total, declared = multiply_add(given[:-1], given[-1]), ", ".join(f"{each.name}: {each.type}" for each in given)
    ending = f"func.return {total.name} : {total.type}"
    model = ir.parse("\n".join([f"func.func @model({declared}) -> {total.type} {{", *body.lines, ending, "}"]))
    wanted, found = (ir.computation(ir.children(each)[-1].operands[0]) for each in (model, op))
    return bool(wanted == found)


class Contraction:
    """Its loops are sorted into M, N, K and batches, with N along the result's rows where that can be.

    `steps` compute `result` from SUM, an `%elementN` for each of `operands`, and a `%loopN` for each loop.
    Inputs after two factors are their scales. With one input, it only adds up, and its loops are a batch, M, N and K.
    """

    def __init__(self, dispatch: Dispatch, op: Any, prologue: Prologue) -> None:
        self.prologue, self._op = prologue, op
        axes = ir.loops_of(op) or []
        if not all(isinstance(loop, int) for each in axes for loop in each):
            raise LeftToIree("it is a convolution")
        found: dict[Any, Value] = {}
        for operand, loops in zip(op.operands, axes, strict=True):
            for loop, size in zip(loops, self.prologue.shape(operand), strict=True):
                found[loop] = size if loop not in found or size.constant is not None else found[loop]
        self.sizes = [found[loop] for loop in range(ir.loop_count(op))]
        # The caller of a kernel on views has already chosen what is M, even where it is 1.
        zero = None if isinstance(prologue, ViewPrologue) else self.prologue.block.number(0)
        self.loops = [zero if zero and size.constant == 1 else Value(f"%loop{n}") for n, size in enumerate(self.sizes)]

        factors = [self._factor(*each, may_narrow=True) for each in zip(op.operands[:-1], axes, strict=False)]
        self.scales, factors = [each.array for each in factors[2:]], (factors * 2)[:2]
        if factors[0].dtype is not factors[1].dtype and not all(each.dtype.is_fp8 for each in factors):
            factors = [self._factor(op.operands[side], axes[side], may_narrow=False) for side in (0, 1)]
            factors = list(map(self._widened, factors, op.operands, axes))
        self._follow(dispatch, "i32" if element_of(op.result)[0] == "i" else "f32")

        moving = [loop for loop, index in enumerate(self.loops) if index.constant is None]
        parallel = [loop for loop in moving if loop in axes[-1]]
        sides = [[loop for loop in parallel if loop not in axes[1 - side] and loop in axes[side]] for side in (0, 1)]
        if len(op.operands) == 2:
            sides = [parallel[-2:-1], parallel[-1:]]
        if not all(sides):
            raise LeftToIree("it multiplies by a vector")
        if zero and any(self.out.strides[loop].constant == 1 for loop in sides[0]):
            factors.reverse()
            sides.reverse()
        self.a, self.b = factors
        self.m, self.n = (max(reversed(side), key=self._merit) for side in sides)
        self.batches = [loop for loop in parallel if loop not in (self.m, self.n)]
        self.k_loops = [loop for loop in moving if loop not in parallel]
        self.k, self.k_size = self._one_k(self.k_loops)

    def _merit(self, loop: int) -> tuple[bool, float]:
        return self.out.strides[loop].constant == 1, self.sizes[loop].constant or float("inf")

    def _follower(self) -> _Follower:
        return _Follower(self.prologue, self.prologue.block.inner(1), loops=self.loops)

    def _factor(self, tensor: Any, axes: Sequence[int | str], may_narrow: bool) -> Factor:
        """`may_narrow` lets an array that is only widened be multiplied as it is stored, which gives the same sums."""
        follower, loops = self._follower(), list(map(int, axes))
        follower.element(tensor, [self.loops[loop] for loop in loops])
        only_reads = not set(follower.applied) - set(WIDENINGS if may_narrow else ())
        if len(follower.arrays) == len(follower.loads) == 1 and only_reads:
            return Factor(follower.arrays[0], follower.arrays[0].window.dtype)
        if not follower.arrays or element_of(tensor) not in BY_MLIR_NAME:
            raise LeftToIree("it computes a factor from indices")
        largest = max(follower.arrays, key=lambda array: sum(stride.constant != 0 for stride in array.strides))
        return Factor(largest, BY_MLIR_NAME[element_of(tensor)], tensor, loops)

    def _widened(self, factor: Factor, tensor: Any, axes: Sequence[int | str]) -> Factor:
        """To the type of the sums, if the two factors' types differ."""
        if element_of(self._op.operands[0]) == element_of(self._op.operands[1]) or element_of(self._op.result) != "f32":
            return factor
        return factor if factor.dtype is F32 else Factor(factor.array, F32, tensor, list(map(int, axes)))

    def _follow(self, dispatch: Dispatch, sum_type: str) -> None:
        op, follower = self._op, self._follower()
        block, wanted, indices = follower.block, element_of(op.result), indices_at(op, 0, self.loops, reduces=True)
        if wanted not in (("f32", "f16", "bf16") if sum_type == "f32" else ("i32",)):
            raise LeftToIree(f"it adds up in {wanted}")
        total = Value(SUM, sum_type)
        if not _is_zero(op.operands[-1]):
            start = follower.element(op.operands[-1], indices)
            start = (
                start if wanted == sum_type else block.write(f"arith.extf {start} : {wanted} to f32", "f32", [start])
            )
            total = block.write(f"arith.add{sum_type[0]} {total}, {start} : {sum_type}", sum_type, [start])
        if wanted != sum_type:
            total = block.write(f"arith.truncf {total} : f32 to {wanted}", wanted, [total])
        follower.given = {op.result: (indices, total)}
        stored = indices_into(dispatch.stores[0].operands[0], op.result, indices)
        if stored is None:
            raise LeftToIree("it rearranges the product before it stores it")
        follower.store_all(dispatch, stored)
        if follower.result is None:
            raise LeftToIree("it rearranges the product before it stores it")
        (self.out, self.result), self.operands, self.steps = follower.result, follower.arrays, list[Step]()
        needed = {self.result.name}
        for step in reversed(block.steps()):  # most only find places in arrays, which the tile program does itself
            if not step.name or step.name in needed:
                self.steps.insert(0, step)
                needed.update(re.findall(r"%\w+", step.text))
        self.needs_place = any(name.startswith("%loop") for name in needed)

    def _one_k(self, loops: list[int]) -> tuple[int, Value]:
        """The innermost loop of K, and the length of all of them together."""
        if not loops:
            raise LeftToIree("it is an outer product")
        top, inner = self.prologue.block, loops[-1]
        size, stored = self.sizes[inner], [each.array for each in (self.a, self.b) if each.tensor is None]
        for loop in reversed(loops[:-1]):
            if any(each.strides[loop] != top.multiply(each.strides[inner], size) for each in stored):
                raise LeftToIree("it sums along axes that are not one piece of memory")
            size = top.multiply(size, self.sizes[loop])
        return inner, size


def _is_zero(tensor: Any) -> bool:
    op = tensor.owner
    value = getattr(op.operands[0].owner, "attributes", {}) if op.name == "linalg.fill" else {}
    return "value" in value and getattr(value["value"], "value", None) == 0
