"""Decide what each dispatch of a program takes: one of our schedules, the user's script, or IREE's own."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from wavesmith.bundle.conventions.broadcast import Access
from wavesmith.compiler import ir, library
from wavesmith.compiler.build import Assignment
from wavesmith.compiler.dispatches import contraction
from wavesmith.compiler.dispatches.source import ATTENTION, BY_MLIR_NAME, LOAD, STORE, Dispatch, LeftToIree, Prologue
from wavesmith.compiler.ir import element_of
from wavesmith.errors import CompileError, SpecError, suggest
from wavesmith.ops.elementwise.promises import Scheduled, schedule_dispatch
from wavesmith.ops.elementwise.schedule import Schedule, schedule_for
from wavesmith.ops.gemm.table import table_for
from wavesmith.ops.program import attention, attention_kernel, elementwise, products, reductions
from wavesmith.ops.rowwise import schedule as rowwise
from wavesmith.schedules import Overrides, Script, shipped_script
from wavesmith.targets import Target

_KEEP = "schedule"  # DISPATCH:schedule=iree


@dataclass(frozen=True)
class DispatchInfo:
    name: str
    family: str  # empty if it keeps IREE's schedule, for `reason`
    work: attention.Work | elementwise.Work | products.Work | reductions.Work | None = None
    reason: str = ""


def labels_of(name: str) -> list[str]:
    """Shorter names for main$async_dispatch_3_matmul_...: 3, dispatch_3 and main_dispatch_3."""
    found = re.match(r"(.*?)(?:\$async)?_dispatch_(\d+)", name)
    if not found:
        return []
    own = [f"{found[1]}_dispatch_{found[2]}"]
    return own if "initializer" in found[1] else [found[2], f"dispatch_{found[2]}", *own]


def recognise(dispatch: Dispatch, target: Target) -> DispatchInfo:
    try:
        _check_is_ours_to_schedule(dispatch)
        for op in (each for each in dispatch.ops if each.name == ATTENTION):
            return DispatchInfo(dispatch.name, "attention", attention.describe(dispatch, op, target))
        if any(op.name == "linalg.softmax" or ir.reduces(op) for op in dispatch.ops):
            return _reducing(dispatch, target)
        work = elementwise.describe(dispatch)
        if target.driver == "cpu" and not _plain_op(dispatch):
            raise LeftToIree("on the CPU, ours is only for whole arrays of one shape")
        return DispatchInfo(dispatch.name, "elementwise", work)
    except LeftToIree as reason:
        return DispatchInfo(dispatch.name, "", reason=str(reason))


def _reducing(dispatch: Dispatch, target: Target) -> DispatchInfo:
    """A product with a vector is no matrix product, but it is a sum of each row."""
    reason = None
    if product := contraction.find(dispatch):
        try:
            return DispatchInfo(dispatch.name, "gemm", products.describe(dispatch, product, target))
        except LeftToIree as refusal:
            reason = refusal
    try:
        return DispatchInfo(dispatch.name, "rowwise", reductions.describe(dispatch))
    except LeftToIree as refusal:
        raise reason or refusal from None


def _check_is_ours_to_schedule(dispatch: Dispatch) -> None:
    if "translation_info" in dispatch.function.attributes or any(
        "compilation_info" in op.attributes for op in dispatch.ops
    ):
        raise LeftToIree("it brings a schedule of its own")
    effects = [op for op in dispatch.ops if not op.results and op.name not in (STORE, "func.return")]
    if effects or not dispatch.stores or "workgroup_count_from_slice" not in dispatch.as_scripts_see_it:
        raise LeftToIree("it is written by hand")


def assign(label: str, dispatches: Sequence[Dispatch], target: Target, overrides: Overrides) -> list[Assignment]:
    known = {each: d.name for d in dispatches for each in (d.name, *labels_of(d.name))}
    for unknown in sorted(overrides.dispatch_labels - known.keys()):
        raise SpecError(f"{label} has no dispatch {unknown!r}; {suggest(unknown, known)}")
    # A number that no dispatch would take is checked all the same.
    schedule_for(target, overrides.for_dispatch("", ""))
    own = {each: overrides.for_dispatch(Path(label).stem, each.name, labels_of(each.name)) for each in dispatches}
    assignments = [_assign(each, target, own[each]) for each in dispatches]
    if (script := overrides.script) and not any(script == each.script for each in assignments):
        if not _asks_only_for_facts(script, target):
            raise CompileError(f"{script.label} matched nothing: {label} has no plain elementwise dispatch")
        assignments = [
            each if own[d].named_script else Assignment(d.name, script, otherwise=each)
            for d, each in zip(dispatches, assignments, strict=True)
        ]
    for named in sorted(overrides.dispatch_labels):
        _check_takes_numbers(
            [each for each in assignments if named in (each.name, *labels_of(each.name))], named, overrides
        )
    return assignments


def _asks_only_for_facts(script: Script, target: Target) -> bool:
    return set(library.parameters_of(script)) <= library.facts_of(target).keys()


def _check_takes_numbers(meant: Sequence[Assignment], label: str, overrides: Overrides) -> None:
    given = {
        name.rpartition(":"): value
        for table in overrides.tables
        for numbers in table.values()
        for name, value in numbers.items()
    }
    if (label, ":", _KEEP) in given:
        if given.pop((label, ":", _KEEP)) != "iree":
            raise SpecError(f"{label}:{_KEEP} can only be iree, which leaves that dispatch to IREE")
        if not any(own == label for own, _, _ in given):
            return
    if not any(each.script for each in meant):
        raise SpecError(f"{meant[0].name} takes no numbers: it keeps IREE's schedule, because {meant[0].reason}")
    known = {number for each in meant if each.scheduled for number in each.scheduled.numbers()}
    for number in (number for own, _, number in given if own == label and number not in known):
        raise SpecError(f"{number} is not a number of {meant[0].name}; {suggest(number, sorted(known))}")


def _assign(dispatch: Dispatch, target: Target, overrides: Overrides) -> Assignment:
    """A script for all dispatches goes to the plain elementwise ones, unless it has no parameters."""
    named, script = overrides.named_script, overrides.named_script or overrides.script
    if any(_KEEP in numbers for table in overrides.tables for numbers in table.values()):
        return Assignment(dispatch.name, reason=f"{_KEEP}=iree was set")
    if script and (_asks_only_for_facts(script, target) if named else not library.parameters_of(script)):
        return Assignment(dispatch.name, script, otherwise=_ours(dispatch, target, overrides, None))
    if named and "KERNEL" in library.parameters_of(named):
        return replace(_ours(dispatch, target, overrides, None), script=named, may_give_way=False)
    assignment = _ours(dispatch, target, overrides, script)
    if named and assignment.script != named:
        facts = ", ".join(f"${name}" for name in library.facts_of(target))
        raise CompileError(
            f"{named.label}: {dispatch.name} is not a plain elementwise dispatch, so a script has only {facts}"
        )
    return assignment


def _ours(dispatch: Dispatch, target: Target, overrides: Overrides, script: Script | None) -> Assignment:
    name = dispatch.name
    info = recognise(dispatch, target)
    if info.work is None:
        return Assignment(name, reason=info.reason)
    # A program that IREE can compile is not refused over numbers that the user never chose.
    is_default = not any(numbers for table in overrides.tables for numbers in table.values())
    if isinstance(info.work, products.Work):
        tiles = products.schedule_tiles(
            dispatch, contraction.find(dispatch), info.work, target, table_for(target, overrides)
        )
        return Assignment(name, shipped_script("program"), tiles, may_give_way=is_default)
    if isinstance(info.work, attention.Work):
        scheduled = attention_kernel.schedule_attention(dispatch, info.work, target, overrides)
        return Assignment(name, shipped_script("program"), scheduled)
    if isinstance(info.work, reductions.Work):
        reduction = reductions.schedule_reduction(dispatch, info.work, target, rowwise.schedule_for(target, overrides))
        return Assignment(name, shipped_script("program"), reduction, may_give_way=is_default)
    schedule = schedule_for(target, overrides)
    has_one_type = len({dtype.size for dtype, _ in (*info.work.inputs, *info.work.outputs)}) == 1
    if (script or has_one_type or target.driver == "cpu") and (generic := _plain_op(dispatch)):
        return Assignment(
            name, script or shipped_script("elementwise"), _schedule_plain(name, generic, target, schedule)
        )
    rows = elementwise.schedule_rows(dispatch, info.work, target, schedule)
    return Assignment(name, shipped_script("program"), rows, may_give_way=is_default)


def _plain_op(dispatch: Dispatch) -> ir.Operation | None:
    """Our elementwise script takes one linalg.generic over scalars and whole arrays of one shape."""
    work = [op for op in ir.walk(dispatch.function) if op.name.startswith(("linalg.", "tensor.")) and op.results]
    generic, *others = [op for op in work if op.name not in ("tensor.empty", "tensor.dim")] or [None]
    if others or generic is None or generic.name != "linalg.generic":
        return None
    if any(axes not in ([], list(range(ir.loop_count(generic)))) for axes in ir.loops_of(generic) or ()):
        return None
    if any(element_of(operand) not in BY_MLIR_NAME for operand in generic.operands):
        return None
    if any(each.owner.name == "arith.constant" and _describe(each)[1] == "stream" for each in generic.operands):
        return None
    prologue = Prologue()
    return generic if all(prologue.window(op).is_whole for op in dispatch.ops if op.name in (LOAD, STORE)) else None


def _schedule_plain(name: str, generic: ir.Operation, target: Target, schedule: Schedule) -> Scheduled:
    operands = [_describe(operand) for operand in generic.operands]
    input_count = len(operands) - len(generic.results)
    run = schedule.run_for([size for size, access in operands if access == "stream"])
    shape = generic.results[0].type.shape
    length = math.prod(shape) if min(shape) >= 0 else None
    schedule = elementwise.for_length(schedule, target, run, length)
    inputs, outputs = operands[:input_count], operands[input_count:]
    return schedule_dispatch(name, inputs, outputs, target, schedule, run, run, length)


def _describe(operand: Any) -> tuple[int, Access]:
    return (BY_MLIR_NAME[element_of(operand)].size, "stream") if getattr(operand.type, "rank", 0) else (1, "splat")
