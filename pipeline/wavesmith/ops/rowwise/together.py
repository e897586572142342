"""Make several independent calls in one launch, whose workgroups are dealt out among them.

A launch costs more than a small kernel does. Nothing depends on this: where it cannot be done, each call has its own.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from typing import Any

import msgspec

from wavesmith.bundle.conventions.rows import RowViews
from wavesmith.bundle.manifest import Bundle, FunctionCall, Kernel, Variant
from wavesmith.compiler.build import Assignment, Unit, build
from wavesmith.compiler.iree import Options
from wavesmith.dtypes import DTYPES
from wavesmith.errors import CompileError
from wavesmith.jit import cache
from wavesmith.ops.inputs import stored_as
from wavesmith.ops.rowwise.family import FAMILY, variant_of
from wavesmith.ops.rowwise.payload import Part, write_dispatch
from wavesmith.ops.rowwise.schedule import schedule_for
from wavesmith.ops.rowwise.scheduled import Reading, ScheduledRows
from wavesmith.ops.rowwise.spec import Spec, spec_from
from wavesmith.runtime.call import Call
from wavesmith.runtime.executor import BoundPlan
from wavesmith.runtime.invocation import Buffer, Invocation, Operand, Run, Scalar
from wavesmith.schedules import NO_OVERRIDES, shipped_script
from wavesmith.targets import Target

_NAME = "together"
_MOST_ARGUMENTS = 256  # of up to 8 bytes; a launch has room for 4 KiB


def together(calls: Sequence[Call]) -> Run | None:
    """It takes the calls' addresses one after another, and their arguments too: one of each for each parameter."""
    if not all(
        len(call.plans) == 1 and not (call.staged or call.temporaries or call.bound.kernel.family != FAMILY.name)
        for call in calls
    ):
        return None
    invocations, device = [call.plans[0].invocation for call in calls], calls[0].device
    described = tuple(map(_described, invocations))
    if sum(len(each.arguments) for each in invocations) > _MOST_ARGUMENTS or not (
        bundle := _bundle(described, device.target)
    ):
        return None
    starts = list(accumulate((len(call.bound.kernel.parameters) for call in calls), initial=0))
    inputs, outputs, words, operands = list[Any](), list[Any](), list[Any](), dict[int, Operand]()
    for call, invocation, start in zip(calls, invocations, starts, strict=False):
        for each in invocation.arguments:
            if isinstance(each, Buffer):
                (inputs if each.slot < len(call.bound.kernel.inputs) else outputs).append(
                    replace(each, slot=start + each.slot)
                )
            else:
                words.append(_from(start, each) if isinstance(each, Scalar) else each)
        operands |= {start + slot: operand for slot, operand in call.operands.items()}
    whole = Invocation(bundle, bundle.manifest.modules[0], _NAME, (*inputs, *outputs, *words))
    return device.by_plan([BoundPlan(whole)], operands)


def _from(start: int, scalar: Scalar) -> Scalar:
    return replace(scalar, value=lambda arguments: scalar.value(arguments[start:]))


def _described(invocation: Invocation) -> bytes:
    """What its code was compiled from."""
    (kernel,) = invocation.bundle.manifest.kernels
    variant = next(each for each in kernel.variants if each.module == invocation.module.name)
    definition = {key: value for key, value in kernel.definition.items() if key not in ("views", "widths")}
    return msgspec.json.encode((definition, [each.dtype for each in kernel.outputs], variant.guard))


def _part(number: int, described: bytes, target: Target) -> Part:
    definition, types, views = msgspec.json.decode(described, type=tuple[dict[str, Any], list[str], RowViews])
    spec: Spec = spec_from(definition)
    spec = replace(spec, stored_as=stored_as(spec.results, tuple(DTYPES[each] for each in types)))
    return Part(spec, views, variant_of(spec, views, [_NAME]).calls[0], target, f"part{number}_")


@lru_cache(1024)
def _bundle(described: tuple[bytes, ...], target: Target) -> Bundle | None:
    parts = [_part(number, each, target) for number, each in enumerate(described)]
    if len({part.guard.sharing.threads for part in parts}) > 1:
        return None
    schedule = schedule_for(target, NO_OVERRIDES)

    def compile_it() -> Bundle:
        payload, variant = write_dispatch(_NAME, parts), Variant(_NAME, (FunctionCall(_NAME, {}),))
        scheduled = ScheduledRows(Reading(payload, parts), schedule, target)
        kernel, assignment = (
            Kernel(_NAME, FAMILY.name, {}, (), (), (variant,)),
            Assignment(_NAME, shipped_script(FAMILY.name), scheduled),
        )
        return build(_NAME, [Unit.of(kernel, [payload], [assignment])], target, Options())

    try:
        return cache.obtain(cache.path_for(target, _NAME, described, schedule), compile_it, "a shared launch")
    except CompileError:  # there is no compiler, or the parts spill
        return None
