"""One dispatch under its schedule. Each thread's code is written from the payload's linalg."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NoReturn

from wavesmith.bundle.conventions.rows import Sharing
from wavesmith.codegen import lanes
from wavesmith.codegen.emitter import Emitter
from wavesmith.codegen.rows.kernel import Split, write_rows
from wavesmith.codegen.rows.memory import Hints, start_of
from wavesmith.codegen.rows.terms import RowWork, behind
from wavesmith.codegen.templates import render
from wavesmith.codegen.values import Value
from wavesmith.compiler import ir
from wavesmith.compiler.build import Spills
from wavesmith.compiler.dispatches.rows import Axis, RowReader
from wavesmith.compiler.dispatches.source import VIEW_STORE, LeftToIree, MarkedPrologue
from wavesmith.errors import CompileError
from wavesmith.isa.summary import CodeSummary
from wavesmith.ops.rowwise.payload import Part
from wavesmith.ops.rowwise.schedule import Schedule
from wavesmith.targets import Target


class Reading:
    """What a payload of ours computes."""

    def __init__(self, payload: str, parts: Sequence[Part]) -> None:
        self._root, functions = ir.functions_in(payload)
        ((self.name, function),) = functions.items()
        (mark, *ops), self.parts = ir.children(next(op for op in ir.children(function) if op.name == "scf.if")), parts
        arrays = [
            f"%{each.name}_memory" for side in ("inputs", "outputs") for part in parts for each in getattr(part, side)
        ]
        self.prologue = MarkedPrologue(mark, "index", arrays + [name for part in parts for name, _ in part.words])
        writes = iter(
            op for op in ops if op.name == VIEW_STORE or any(each.name == "memref.store" for each in ir.children(op))
        )
        try:
            self.works = [self._work(part, [next(writes) for _ in part.spec.results]) for part in parts]
        except LeftToIree as reason:
            raise CompileError(f"no kernel can be written for {self.name}: {reason}") from None

    def given(self, name: str) -> lanes.Value:
        return next(each for each in self.prologue.arguments if each.name == f"%{name}")

    def _work(self, part: Part, writes: Sequence[Any]) -> RowWork:
        rank, reader, stores = part.guard.rank, RowReader(self.prologue, part.guard.rank), []
        words = [self.given(part.prefix + name) for name in (*(f"size{n}" for n in range(rank)), "width")]
        *sizes, width = (self.prologue.block.write(f"arith.index_cast {n} : {n.type} to index", "index") for n in words)
        loops = [*(reader.along(Axis(number)) for number in range(rank)), *reader.columns([width])]
        for op in writes:
            if op.name == VIEW_STORE:
                window = self.prologue.window(op)
                stores.append(reader.store(window, loops[: len(window.sizes)], op.operands[0]))
            else:
                stores += reader.stores_inside(op, loops)
        return RowWork(tuple(sizes), width, tuple(stores))


def broken_promises(
    code: CodeSummary, target: Target, work: RowWork, sharing: Sharing, hints: Hints, stores: bool
) -> Iterator[str]:
    """`stores` says that this launch makes the last pass."""
    if code.threads not in (None, sharing.threads):
        yield f"workgroups have {code.threads} threads, not {sharing.threads}"
    if target.driver == "cpu" or sharing.run == 1 or not stores:
        return
    stored = behind((each.value for each in work.stores), [term for term in work.terms if term.kind == "reduce"])
    loaded = [term.args[0].detail for term in stored if term.kind == "load" and term.is_wide]
    written = [store.row.detail for store in work.stores if store.is_wide]
    for kind, found, arrays in (("load", code.loads, loaded), ("store", code.stores, written)):
        promised = min(
            (min(16, each.dtype.size * sharing.run) for each in arrays if hints.access[each] == "stream"), default=0
        )
        if written and found and (widest := max(each.width for each in found)) < promised:
            yield f"it has no {promised}-byte {kind}; the widest is {widest} bytes"
        is_asked = hints.nontemporal_loads if kind == "load" else hints.nontemporal_stores
        if written and promised and found and is_asked != any(each.nontemporal for each in found):
            yield f"its {kind}s are {'not ' * is_asked}nontemporal"


@dataclass(frozen=True)
class ScheduledRows:
    """With a split, it makes pass number `phase`."""

    reading: Reading
    schedule: Schedule
    target: Target
    phase: int = 0

    @property
    def _sharing(self) -> Sharing:
        return self.reading.parts[0].guard.sharing

    def numbers(self) -> dict[str, int | bool | str]:
        return self.schedule.numbers(self._sharing, "stream" in self.reading.parts[0].guard.access)

    def _hints(self, part: Part, work: RowWork) -> Hints:
        by_memory = {f"%{view.name}_memory": access for view, access in zip(part.views, part.guard.access, strict=True)}
        access = {term.detail: by_memory[term.detail.memory.name] for term in work.terms if term.kind == "row"}
        return Hints(access, self.schedule.nontemporal_loads, self.schedule.nontemporal_stores, checks_indices=True)

    @cached_property
    def _kernel(self) -> str:
        code, reading = Emitter(target=self.target), self.reading
        group = code.index("hal.interface.workgroup.id[0] : index")

        def write(part: Part, work: RowWork, group: Value) -> None:
            words = {name.removeprefix(f"%{part.prefix}"): Value(code, name, kind) for name, kind in part.words}
            partials = (
                start_of(code, reading.given(part.outputs[-1].name + "_memory"), "i8", 1)
                if "partials" in part.call.arguments
                else None
            )
            split = Split(self.phase, words["parts"], words["part_length"], partials) if "parts" in words else None
            write_rows(code, work, part.guard.sharing, self._hints(part, work), group, split, words.get("batch"))

        for part, work in zip(reading.parts, reading.works, strict=True):
            count = Value(code, f"%{part.prefix}groups", "i32")
            code.when(len(reading.parts) == 1 or group.compare("ult", count), partial(write, part, work, group))
            group -= count
        arguments = [f"{each.name}: {each.type}" for each in reading.prologue.arguments]
        return render("rowwise/threads.mlir", arguments=arguments, lines=[*reading.prologue.block.lines(), *code.lines])

    def script_parameters(self, target: Target) -> dict[str, str]:
        return {"THREADS": str(self._sharing.threads), "KERNEL": self._kernel}

    def broken_promises(self, code: CodeSummary, target: Target, parameters: Collection[str]) -> Iterator[str]:
        if "KERNEL" in parameters and len(self.reading.parts) == 1:
            (part,), (work,) = self.reading.parts, self.reading.works
            is_last = self._sharing.strategy != "split" or self.phase == len(work.rounds(True)[0])
            yield from broken_promises(code, target, work, self._sharing, self._hints(part, work), is_last)

    def lighter(self) -> NoReturn:
        raise Spills(self.reading.name, "registers_up_to, loads_in_flight or threads_per_row")
