"""The attention family's kernel, on a dispatch's own sizes and arrays."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import mul

from wavesmith.bundle.manifest import FunctionCall
from wavesmith.codegen import lanes
from wavesmith.codegen.emitter import divide, divide_up, widen
from wavesmith.codegen.templates import render
from wavesmith.codegen.tiles.tile_program import ask_for_workgroups
from wavesmith.codegen.values import Value
from wavesmith.compiler import ir
from wavesmith.compiler.dispatches.matmul import first_element, number_of
from wavesmith.compiler.dispatches.source import Dispatch
from wavesmith.dtypes import BOOL, DType
from wavesmith.isa.summary import CodeSummary
from wavesmith.ops.attention.cpu import CpuTask, most_rows
from wavesmith.ops.attention.family import FAMILY
from wavesmith.ops.attention.gpu import Workgroup
from wavesmith.ops.attention.schedule import Tile, lighter_tiles, tiles_for
from wavesmith.ops.attention.tasks import Row
from wavesmith.ops.program.attention import Work, following_lines
from wavesmith.ops.thread_programs import Numbers, ThreadProgram
from wavesmith.schedules import Overrides
from wavesmith.targets import Target


@dataclass(eq=False)
class _InDispatch(ThreadProgram):
    """Its words and arrays are the dispatch's own. Its batches may be several axes, so `start` goes to its own."""

    work: Work = field(kw_only=True)
    tile_m: int = field(kw_only=True)
    passes: int = field(default=1, kw_only=True)

    def _number(self, value: lanes.Value, mlir_type: str = "i32") -> Value:
        return self.code.number(number_of(self.code, value, mlir_type), mlir_type)

    def word(self, name: str) -> Value:
        (array, _, axis), windows, scale = name.partition("_stride"), self.work.windows, self.work.scale
        if axis == "0":
            return self.code.number(0, "i64")
        if axis:
            return self._number(windows[array].strides[int(axis) - 4], "i32" if axis == "3" else "i64")
        if name == "scale":
            own = Value(self.code, scale.name, scale.type)
            return own if own.type == "f64" else own.to("extf", "f64")
        *batches, heads, queries, _ = map(self._number, self._sizes)
        slots, one, keys = divide_up(queries, self.tile_m), self.code.number(1), self._number(windows["k"].sizes[-2])
        words = {"kv_heads": heads, "queries": queries, "keys": keys, "slots": slots, "group": one, "splits": one}
        words["tasks_in_a_batch"] = heads * slots * self.passes
        return words.get(name) or reduce(mul, batches, words["tasks_in_a_batch"])

    @property
    def _sizes(self) -> list[lanes.Value]:
        """Of the result's loops."""
        work = self.work
        sizes = dict(zip((ir.loops_of(work.op) or [])[-1], work.prologue.shape(work.op.results[0]), strict=True))
        return [work.prologue.block.number(1) if loop is None else sizes[loop] for loop in work.loops]

    def _batch(self) -> list[Value]:
        """The workgroup's index along each of those axes."""
        rest, indices = divide(self._workgroup, self.word("tasks_in_a_batch").apply("arith.maxui", 1))[0], []
        for size in reversed(self._sizes[:-3]):
            rest, index = divide(rest, self._number(size).apply("arith.maxui", 1))
            indices.append(self.code.uniform(index))
        return indices[::-1]

    def type_of(self, name: str) -> DType:
        return BOOL if name == "mask" and self.work.spec.given.mask == BOOL.name else self.work.windows[name].dtype

    def start(self, name: str) -> Value:
        window = self.work.windows[name]
        steps = (
            widen(index) * self._number(stride, "i64")
            for index, stride in zip(self._batch(), window.strides, strict=False)
        )
        return first_element(self.code, window, sum(steps, self._number(window.offset, "i64")))

    @property
    def _workgroup(self) -> Value:
        return self.code.index("hal.interface.workgroup.id[0] : index")

    def workgroup_of(self, count: Value, batches: Value | int = 1) -> Value:
        ask_for_workgroups(self.code, count, self.code.number(batches))
        return self._workgroup

    def store_results(self, _: ThreadProgram, row: Row, column: Value, stored: Sequence[Value]) -> None:
        code, kind = self.code, self.work.spec.dtype.mlir
        places = (*self._batch(), row.head, row.query, column)
        indices = [lanes.Value(each.to("index_castui", "index").name) for each in places]
        results = code.vector([each if each.type == kind else each.to("bitcast", kind) for each in stored])
        code.lines += following_lines(self.work, indices, results.name, len(stored), self.target)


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
            CpuTask(program, work.spec, self.task_rows, program.store_results).write()
            return program
        tile = self.tiles[0]
        program = _InDispatch(call, self.target, tile.threads, work=work, tile_m=tile.tile_m, passes=tile.passes)
        Workgroup(program, tile, program.store_results).write()
        return program

    def numbers(self) -> Numbers:
        return self._program.schedule

    def lighter(self) -> "Scheduled":
        return replace(self, tiles=lighter_tiles(self.tiles, self.dispatch.name))

    def script_parameters(self, target: Target) -> dict[str, str]:
        prologue, lines = self.work.prologue, self._program.code.lines
        results = [prologue.empty_like(self.dispatch.stores[0].operands[0])] if target.driver == "cpu" else []
        kernel = render("program/kernel.mlir", lines=[*prologue.block.lines(), *lines], results=results)
        return self.dispatch.script_parameters(self._program.threads, kernel)

    def broken_promises(self, code: CodeSummary, target: Target, parameters: Collection[str]) -> Iterator[str]:
        return self._program.broken_promises(code, target, parameters)


def schedule_attention(dispatch: Dispatch, work: Work, target: Target, overrides: Overrides) -> Scheduled:
    """A dispatch is one launch, so its keys are never split."""
    _, numbers, chosen = FAMILY.variants(work.spec, target, overrides)[-1]
    if target.driver == "cpu":
        return Scheduled(dispatch, work, target, (), min(numbers["task_rows"], most_rows(work.spec)))
    return Scheduled(dispatch, work, target, tiles_for(work.spec, target, numbers, chosen, is_split=False))
