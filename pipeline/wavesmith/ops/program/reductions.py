"""Give a dispatch that reduces rows the kernel that the row-wise family writes for the same linalg."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from msgspec import structs

from wavesmith.bundle.conventions.broadcast import Access
from wavesmith.bundle.conventions.rows import Sharing
from wavesmith.codegen.emitter import Emitter, divide_up
from wavesmith.codegen.lanes import Block, Value
from wavesmith.codegen.rows.kernel import write_rows
from wavesmith.codegen.rows.memory import Hints, number_of
from wavesmith.codegen.rows.terms import COLUMN, Array, RowWork
from wavesmith.codegen.templates import render
from wavesmith.compiler.build import Spills
from wavesmith.compiler.dispatches.rows import Axis, Index, RowReader
from wavesmith.compiler.dispatches.source import Dispatch, LeftToIree, Prologue
from wavesmith.isa.summary import CodeSummary
from wavesmith.ops.rowwise.schedule import CPU_TASK, Schedule, power_above
from wavesmith.ops.rowwise.scheduled import broken_promises
from wavesmith.targets import Target

_LONG = 2**20  # stands for a size that is not known
_USUAL_WIDTH = 4096


@dataclass
class _Factoring(Block):
    """It keeps track of what each sum and product is a multiple of."""

    _factors: dict[str, int] = field(default_factory=dict)

    def factor_of(self, value: Value) -> int:
        return self._factors.get(value.name, 1) if value.constant is None else value.constant

    def integer(self, op: str, a: Value, b: Value | int) -> Value:
        result, factors = super().integer(op, a, b), (self.factor_of(a), b if isinstance(b, int) else self.factor_of(b))
        if op in ("muli", "addi"):
            self._factors[result.name] = math.prod(factors) if op == "muli" else math.gcd(*factors)
        return result


@dataclass(frozen=True)
class Work:
    rows: RowWork
    block: _Factoring
    empties: tuple[Value, ...]  # a tensor like each result

    @cached_property
    def loaded(self) -> list[Array]:
        return [term.args[0].detail for term in self.rows.terms if term.kind == "load" and term.is_wide]

    @cached_property
    def arrays(self) -> list[Array]:
        return [term.detail for term in self.rows.terms if term.kind == "row"]

    def streams(self, array: Array) -> bool:
        """Whether no element of it serves twice."""
        sizes = (*self.rows.sizes, self.rows.width)
        return all(
            stride.constant != 0 or size.constant == 1 for size, stride in zip(sizes, array.strides, strict=True)
        )

    @property
    def item_sizes(self) -> list[int]:
        return [each.dtype.size for each in self.arrays if self.streams(each)]


def _prologue() -> Prologue:
    prologue = Prologue()
    prologue.block = _Factoring()
    return prologue


def _row_axes(store: Any) -> list[int] | None:
    """Those of a result's axes that its reductions keep. None if it needs no reduction."""
    reader = RowReader(prologue := _prologue(), 0)
    sizes = prologue.window(store).sizes
    reader.element(
        store.operands[0], [() if size.constant == 1 else reader.along(Axis(n)) for n, size in enumerate(sizes)]
    )
    kept = {
        axis.number
        for _, indices, _ in reader.reductions
        for index in indices
        for axis, _ in index
        if isinstance(axis, Axis)
    }
    return sorted(kept - {COLUMN}) if reader.reductions else None


def describe(dispatch: Dispatch) -> Work:
    """Raises LeftToIree unless it reduces rows, and does nothing else that a row's threads could not."""
    found = list(map(_row_axes, dispatch.stores))
    prologue, usual = _prologue(), next((each for each in found if each is not None), [])
    windows = list(map(prologue.window, dispatch.stores))
    reader, stores, shapes = RowReader(prologue, max(1, len(usual))), [], []
    for store, window, own in zip(dispatch.stores, windows, found, strict=True):
        kept = usual if own is None else own
        if len(kept) != len(usual) or max(kept, default=-1) >= len(window.sizes):
            raise LeftToIree("its results have different rows")
        others = [size for n, size in enumerate(window.sizes) if n not in kept]
        columns = iter(reader.columns(others))
        indices: list[Index] = [
            reader.along(Axis(kept.index(n))) if n in kept else next(columns) for n in range(len(window.sizes))
        ]
        stores.append(reader.store(window, indices, store.operands[0]))
        shapes.append([*(window.sizes[n] for n in kept), prologue.block.product(others)])
    widths = [width for *_, width in reader.reductions] + [each[-1] for each in shapes if each[-1].constant != 1]
    if not reader.reductions or any(
        getattr(axis, "number", 0) == COLUMN for _, own, _ in reader.reductions for index in own for axis, _ in index
    ):
        raise LeftToIree("it reduces along several different axes")
    if not all(
        _are_equal(sizes, reader.equal_sizes) for sizes in (widths, *zip(*(each[:-1] for each in shapes), strict=True))
    ):
        raise LeftToIree("its rows may have different sizes")
    assert isinstance(prologue.block, _Factoring)
    work = Work(
        RowWork(tuple(shapes[0][:-1]) or (prologue.block.number(1),), widths[0], tuple(stores)),
        prologue.block,
        tuple(prologue.empty_like(each.operands[0]) for each in dispatch.stores),
    )
    _check_memory(work)
    return work


def _are_equal(sizes: Sequence[Value], equal: Sequence[set[Value]]) -> bool:
    alike = {sizes[0]}
    for _ in equal:
        alike = alike.union(*(each for each in equal if each & alike))
    return alike >= set(sizes)


def _check_memory(work: Work) -> None:
    if not any(map(work.streams, work.loaded)):
        raise LeftToIree("every array that it reduces serves several rows")
    has_wide_results = any(store.is_wide for store in work.rows.stores)
    for load in (term.args[0] for term in work.rows.terms if term.kind == "load"):
        for store in (each for each in work.rows.stores if each.row.detail.memory == load.detail.memory):
            if store.row is not load or (has_wide_results and not store.is_wide):
                raise LeftToIree("it reads other elements of an array that it writes")


def schedule_reduction(dispatch: Dispatch, work: Work, target: Target, schedule: Schedule) -> "Reduction":
    rows, sizes = work.rows, work.item_sizes
    width, leader = rows.width.constant, next(filter(work.streams, work.loaded))
    count = sum(term.kind == "reduce" for term in rows.terms)
    if leader.strides[-2].constant == 1 != leader.strides[COLUMN].constant and not any(
        each.lookups for each in work.arrays
    ):
        sharing = schedule.across(target, sizes, rows.sizes[-1].constant or _LONG, width or _LONG, count)
        run = math.gcd(sharing.run, work.block.factor_of(rows.sizes[-1]))
        return Reduction(dispatch, work, schedule, target, (structs.replace(sharing, run=run),))

    def is_odd(run: int) -> bool:
        return work.block.factor_of(rows.width) % run > 0

    run = schedule.run_for(
        sizes,
        None if width is None else width // (1 + target.needs_aligned_vectors * is_odd(schedule.run_for(sizes, width))),
    )
    loaded = sum(each.dtype.size for each in work.loaded)
    if width is None:  # the kernel chooses
        longest = [
            team * schedule.loads_in_flight * run
            for team in (target.wave_size // 4, target.wave_size, schedule.threads)
        ]
        held = [schedule.in_registers(target, each, run, 2) for each in longest]
        sharings = [
            *(structs.replace(each, threads=schedule.threads) for each in held if each),
            schedule.looping(run, loaded, schedule.threads),
        ]
    else:
        sharings = [
            schedule.in_registers(target, width, run, count) or schedule.looping(run, loaded, power_above(width // run))
        ]
    peels = run > 1 and target.needs_aligned_vectors and not _is_aligned(work, leader, run, COLUMN)
    fitted = (structs.replace(each, edges=peels or is_odd(run), peels=peels) for each in sharings)
    return Reduction(dispatch, work, schedule, target, tuple(dict.fromkeys(fitted)))


def _is_aligned(work: Work, array: Array, run: int, axis: int) -> bool:
    others = [stride for n, stride in enumerate(array.strides, -len(array.strides)) if n != axis]
    multiples = (array.offset, *others, *(stride for _, stride in array.lookups))
    return array.alignment >= min(16, run * array.dtype.size) and not any(
        work.block.factor_of(n) % run for n in multiples
    )


@dataclass(frozen=True)
class Reduction:
    """With a width that is not known, the kernel takes the first of `sharings` that suits the call."""

    dispatch: Dispatch
    work: Work
    schedule: Schedule
    target: Target
    sharings: tuple[Sharing, ...]

    def numbers(self) -> dict[str, int | bool | str]:
        return self.schedule.numbers(self.sharings[-1], True)

    def lighter(self) -> "Reduction":
        *held, last = self.sharings
        if not (lighter := (*held[:-1], last) if held else tuple(filter(None, [last.lighter()]))):
            raise Spills(self.dispatch.name, "vector_bytes or threads_per_row")
        return replace(self, sharings=lighter)

    @cached_property
    def _hints(self) -> Hints:
        work, sharing = self.work, self.sharings[-1]
        axis, leader = COLUMN - sharing.across, next(filter(work.streams, work.loaded))

        def access_of(array: Array) -> Access:
            if sharing.peels:
                fits = array.alignment >= 64 and (array.offset, array.strides, array.lookups) == (
                    leader.offset,
                    leader.strides,
                    (),
                )
            else:
                fits = not self.target.needs_aligned_vectors or _is_aligned(work, array, sharing.run, axis)
            return (
                "strided"
                if array.strides[axis].constant != 1 or not fits
                else "stream"
                if work.streams(array)
                else "cached"
            )

        access = {each: access_of(each) for each in work.arrays}
        return Hints(access, self.schedule.nontemporal_loads, self.schedule.nontemporal_stores)

    def script_parameters(self, target: Target) -> dict[str, str]:
        code, rows, block = Emitter(target=target), self.work.rows, self.work.block
        group, width = code.index("hal.interface.workgroup.id[0] : index"), number_of(code, rows.width)
        tiles = block.integer("divui", block.product(rows.sizes), self.sharings[-1].rows_per_team)
        elements = (rows.width.constant or _USUAL_WIDTH) * self.sharings[-1].rows_per_team
        batch = max(1, CPU_TASK // elements) if target.driver == "cpu" else 1

        def write(sharing: Sharing, *others: Sharing) -> None:
            def own() -> None:
                has_rows = group < divide_up(number_of(code, tiles, "i32"), sharing.teams * batch)
                code.when(
                    has_rows,
                    partial(
                        write_rows,
                        code,
                        rows,
                        sharing,
                        self._hints,
                        group,
                        None,
                        code.number(batch) if target.driver == "cpu" else None,
                    ),
                )

            if others:
                code.when((width >= sharing.shortest) & (width <= sharing.longest), own, partial(write, *others))
            else:
                own()

        write(*self.sharings)
        groups = block.integer("ceildivui", tiles, batch * min(each.teams for each in self.sharings))
        lines = [*block.lines(), f"iree_codegen.workgroup_count_hint({groups})", *code.lines]
        return self.dispatch.script_parameters(
            self.sharings[-1].threads,
            render("program/kernel.mlir", lines=lines, results=self.work.empties * (target.driver == "cpu")),
        )

    def broken_promises(self, code: CodeSummary, target: Target, parameters: Collection[str]) -> Iterator[str]:
        return broken_promises(code, target, self.work.rows, self.sharings[-1], self._hints, True)
