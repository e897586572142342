"""A dispatch that is one iree_linalg_ext.attention takes the attention family's kernel."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from wavesmith.bundle.conventions.matrix import REACH
from wavesmith.bundle.manifest import FunctionCall
from wavesmith.codegen import lanes
from wavesmith.codegen.emitter import divide_up
from wavesmith.codegen.templates import render
from wavesmith.codegen.tiles.product import CHUNK
from wavesmith.codegen.tiles.tile_program import ask_for_workgroups
from wavesmith.codegen.values import Value
from wavesmith.compiler import ir
from wavesmith.compiler.dispatches.matmul import first_element, number_of
from wavesmith.compiler.dispatches.source import LOAD, Dispatch, LeftToIree, Prologue, Window, is_tensor
from wavesmith.dtypes import DType
from wavesmith.errors import SpecError
from wavesmith.isa.summary import CodeSummary
from wavesmith.ops.attention.cpu import CpuTask, most_rows
from wavesmith.ops.attention.family import FAMILY
from wavesmith.ops.attention.gpu import Workgroup
from wavesmith.ops.attention.schedule import Tile, lighter_tiles, tiles_for
from wavesmith.ops.attention.spec import LARGEST_SIZE, PLAIN, Definition, Spec
from wavesmith.ops.thread_programs import Numbers, ThreadProgram
from wavesmith.schedules import Overrides
from wavesmith.targets import Target


@dataclass
class Work:
    """Each array as [batch, head, row, column], whatever the order of its axes."""

    spec: Spec
    prologue: Prologue
    windows: dict[str, Window]
    scale: lanes.Value
    results: list[lanes.Value]  # the empty tensor that a CPU's kernel gives


def _arranged(window: Window, axes: Sequence[int | str], wanted: Sequence[Any], block: lanes.Block) -> Window:
    """`axes` has the loop of each of its axes. A loop that it lacks broadcasts."""
    if not set(axes) <= set(wanted):
        raise LeftToIree("its attention indexes an array in an unusual way")
    sizes, strides = (
        tuple(own[axes.index(loop)] if loop in axes else block.number(otherwise) for loop in wanted)
        for own, otherwise in ((window.sizes, 1), (window.strides, 0))
    )
    return replace(window, sizes=sizes, strides=strides)


def describe(dispatch: Dispatch, op: Any, target: Target) -> Work:
    (q, k, v, scale, *masks, _), (of_q, of_k, of_v, _, *of_mask, of_out) = op.operands, ir.loops_of(op) or []
    (store, *others), body = dispatch.stores, ir.children(op)
    if others or store.operands[0] != op.results[0] or any(each.owner.name != LOAD for each in (q, k, v, *masks)):
        raise LeftToIree("other ops are fused with its attention")
    if len(body) > 1 or is_tensor(scale) or body[0].operands[0] != op.regions[0].blocks[0].arguments[0]:
        raise LeftToIree("its attention changes the scores in a region")
    batches = [loop for loop in of_q if loop in of_k and loop in of_out]
    kinds = [[loop for loop in own if loop in other and loop not in batches] for own, other in
             ((of_q, of_out), (of_q, of_k), (of_k, of_v), (of_v, of_out))]  # fmt: skip
    if len(batches) > 2 or any(len(each) != 1 for each in kinds):
        raise LeftToIree("its attention has more axes than batch, head, length and size")
    prologue, outer, ((row,), (depth,), (key,), (column,)) = Prologue(), [None, None, *batches][-2:], kinds
    arrays = {"q": (q.owner, of_q, row, depth), "k": (k.owner, of_k, key, depth), "v": (v.owner, of_v, key, column)}
    arrays |= {"out": (store, of_out, row, column)} | (
        {"mask": (masks[0].owner, of_mask[0], row, key)} if masks else {}
    )
    windows = {
        name: _arranged(prologue.window(transfer), axes, [*outer, *inner], prologue.block)
        for name, (transfer, axes, *inner) in arrays.items()
    }
    for name, window in windows.items():
        *_, step, last = (each.constant for each in window.strides)
        is_aligned = not target.needs_aligned_vectors or (window.is_dense and window.alignment >= CHUNK)
        is_near = name not in ("k", "v") or (step or REACH) * window.dtype.size * LARGEST_SIZE < REACH
        if last != 1 or (name != "mask" and not (is_aligned and is_near and window.dtype is windows["q"].dtype)):
            raise LeftToIree(f"its attention's {name} has an unusual layout or type")
    size, v_size = (windows[name].sizes[3].constant for name in "qv")
    if not (size and v_size):
        raise LeftToIree("its attention's head size is dynamic")
    try:
        mask = windows["mask"].dtype.name if masks else ""
        spec = Spec.of(PLAIN, Definition(dtype=windows["q"].dtype.name, size=size, v_size=v_size, mask=mask))
    except SpecError as error:
        raise LeftToIree(str(error)) from None
    results = [prologue.empty_like(op.results[0])] if target.driver == "cpu" else []
    return Work(spec, prologue, windows, prologue.scalar(scale), results)


@dataclass(eq=False)
class _InDispatch(ThreadProgram):
    """Its words and arrays are the dispatch's own."""

    work: Work = field(kw_only=True)
    tile_m: int = field(kw_only=True)
    passes: int = field(default=1, kw_only=True)

    def _number(self, value: lanes.Value, mlir_type: str = "i32") -> Value:
        return self.code.number(number_of(self.code, value, mlir_type), mlir_type)

    def word(self, name: str) -> Value:
        (array, _, axis), windows, scale = name.partition("_stride"), self.work.windows, self.work.scale
        if axis:
            return self._number(windows[array].strides[int(axis)], "i32" if axis == "3" else "i64")
        if name == "scale":
            own = Value(self.code, scale.name, scale.type)
            return own if own.type == "f64" else own.to("extf", "f64")
        batches, heads, queries, keys = map(self._number, (*windows["q"].sizes[:3], windows["k"].sizes[2]))
        slots, one = divide_up(queries, self.tile_m), self.code.number(1)
        words = {"kv_heads": heads, "queries": queries, "keys": keys, "slots": slots, "group": one, "splits": one}
        return words.get(name) or batches * heads * slots * self.passes

    def type_of(self, name: str) -> DType:
        return self.work.windows[name].dtype

    def start(self, name: str) -> Value:
        window = self.work.windows[name]
        return first_element(self.code, window, number_of(self.code, window.offset))

    def workgroup_of(self, count: Value, batches: Value | int = 1) -> Value:
        ask_for_workgroups(self.code, count, self.code.number(batches))
        return self.code.index("hal.interface.workgroup.id[0] : index")


@dataclass(frozen=True)
class Scheduled:
    dispatch: Dispatch
    work: Work
    target: Target
    tiles: Sequence[Tile]  # the first is taken; the CPU has none
    task_rows: int = 0

    @cached_property
    def _program(self) -> ThreadProgram:
        call, work = FunctionCall(self.dispatch.name, {}), self.work
        if not self.tiles:
            program = _InDispatch(call, self.target, 1, work=work, tile_m=self.task_rows)
            CpuTask(program, work.spec, self.task_rows).write()
            return program
        tile = self.tiles[0]
        program = _InDispatch(call, self.target, tile.threads, work=work, tile_m=tile.tile_m, passes=tile.passes)
        Workgroup(program, tile).write()
        return program

    def numbers(self) -> Numbers:
        return self._program.schedule

    def lighter(self) -> "Scheduled":
        return replace(self, tiles=lighter_tiles(self.tiles, self.dispatch.name))

    def script_parameters(self, target: Target) -> dict[str, str]:
        lines = [*self.work.prologue.block.lines(), *self._program.code.lines]
        kernel = render("program/kernel.mlir", lines=lines, results=self.work.results)
        return self.dispatch.script_parameters(self._program.threads, kernel)

    def broken_promises(self, code: CodeSummary, target: Target, parameters: Collection[str]) -> Iterator[str]:
        return self._program.broken_promises(code, target, parameters)


def schedule_attention(dispatch: Dispatch, work: Work, target: Target, overrides: Overrides) -> Scheduled:
    """A dispatch is one launch, so its keys are never split."""
    _, numbers, chosen = FAMILY.variants(work.spec, target, overrides)[-1]
    if target.driver == "cpu":
        return Scheduled(dispatch, work, target, (), min(numbers["task_rows"], most_rows(work.spec)))
    return Scheduled(dispatch, work, target, tiles_for(work.spec, target, numbers, chosen, is_split=False))
