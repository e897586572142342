"""An elementwise dispatch whose kernel is generated from its linalg: its numbers, and what its code must show."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from wavesmith.compiler.build import Spills
from wavesmith.compiler.dispatches.replay import Replay
from wavesmith.compiler.dispatches.source import MARK, VIEW_LOAD, Dispatch, MarkedPrologue, Prologue
from wavesmith.isa.summary import CodeSummary
from wavesmith.ops.elementwise.rows import Cut, RowsKernel
from wavesmith.ops.elementwise.schedule import Schedule
from wavesmith.ops.elementwise.tiles import fit_tile
from wavesmith.targets import Target


@dataclass(frozen=True)
class Rows:
    """A dispatch of a user's program."""

    dispatch: Dispatch
    cut: Cut
    schedule: Schedule
    target: Target

    def numbers(self) -> dict[str, int | bool | str]:
        return {**self.schedule.numbers(), "layout": self.cut.layout}

    def with_whole_tile(self, loaded: int) -> Self:
        """With any sides of a tile that were left open. All inputs together have `loaded` bytes an element."""
        if not self.cut.tile:
            return self
        tile, schedule = fit_tile(self.cut.tile, self.cut.run, loaded, self.schedule, self.target)
        return replace(self, cut=replace(self.cut, tile=tile), schedule=schedule)

    def lighter(self) -> Self:
        schedule, cut = self.schedule, self.cut
        elements, run = schedule.elements_per_thread, cut.run // 2
        if elements == 1 or "elements_per_thread" in schedule.chosen:
            raise Spills(self.dispatch.name, "elements_per_thread or threads")
        lighter = replace(schedule, elements_per_thread=elements // 2)
        if elements == cut.run:
            cut, lighter = replace(cut, run=run), replace(lighter, vector_bytes=max(1, schedule.vector_bytes // 2))
        return replace(
            self, cut=replace(cut, tile=cut.tile and (cut.tile.halved(cut.run) or cut.tile)), schedule=lighter
        )

    def script_parameters(self, target: Target) -> dict[str, str]:
        return self.dispatch.script_parameters(self.schedule.threads, self._kernel.text())

    def broken_promises(self, code: CodeSummary, target: Target, parameters: Collection[str]) -> Iterator[str]:
        kernel = self._kernel
        if code.threads != self.schedule.threads:
            yield f"workgroups have {code.threads} threads, not {self.schedule.threads}"
        if target.needs_aligned_vectors and not self._blank.is_aligned:  # a vector's width depends on where rows start
            return
        loads = code.loads if self._checks_loads else ()
        for kind, found, promised in (("load", loads, kernel.loads), ("store", code.stores, kernel.stores)):
            widest = max((16 if access.width == 12 else access.width for access in found), default=0)
            if found and widest < min(promised, default=0):
                yield f"it has no {min(promised)}-byte {kind}; the widest is {widest} bytes"
        if loads and kernel.streams and self.schedule.nontemporal_loads and not any(each.nontemporal for each in loads):
            yield "its loads are not nontemporal"

    @property
    def _checks_loads(self) -> bool:
        return True

    def _replay(self, prologue: Prologue, **settings: Any) -> Replay:
        hints = self.schedule.nontemporal_loads, self.schedule.nontemporal_stores
        return Replay(prologue, prologue.block, *hints, is_for_cuda=self.target.driver == "cuda", **settings)

    @cached_property
    def _blank(self) -> Replay:
        return self._replay(Prologue())

    @cached_property
    def _kernel(self) -> RowsKernel:
        return RowsKernel(self.dispatch, self.cut, self.schedule, self.target, self._blank)


class VariantRows(Rows):
    """A dispatch of mlir/elementwise/views.mlir, whose guard has checked the alignment where that matters."""

    def script_parameters(self, target: Target) -> dict[str, str]:
        return {"THREADS": str(self.schedule.threads), "KERNEL": self._kernel.text(self._prologue.arguments)}

    @property
    def _checks_loads(self) -> bool:
        """LLVM drops an input that the result does not depend on, as in `x * 0 + bias`, and the others remain."""
        return len(self._kernel.accesses) == 1

    @cached_property
    def _prologue(self) -> MarkedPrologue:
        return MarkedPrologue(next(op for op in self.dispatch.ops if op.name == MARK), "i32")

    @cached_property
    def _blank(self) -> Replay:
        loads = [op for op in self.dispatch.ops if op.name == VIEW_LOAD and "reused" in op.attributes]
        reused = [self._prologue.window(op).memory for op in loads]
        return self._replay(self._prologue, reused=reused, is_aligned=self.target.needs_aligned_vectors)
