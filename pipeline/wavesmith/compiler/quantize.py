"""Compile a quantize or dequantize kernel for one target."""

from dataclasses import replace

from wavesmith.bundle.manifest import Bundle, FactGuard, Guard, Kernel, ViewGuard
from wavesmith.bundle.quantization import FORMATS, NESTED_BLOCK, U8, Spec
from wavesmith.compiler import iree
from wavesmith.compiler.module import Assignment, Source, compile_module
from wavesmith.dtypes import F32, DType
from wavesmith.ops.elementwise.payload import write_variant
from wavesmith.ops.elementwise.promises import schedule_dispatch
from wavesmith.ops.elementwise.spec import spec_from
from wavesmith.ops.quantize.payload import write_dispatch
from wavesmith.ops.quantize.schedule import Schedule, Tiling, tile_means, tile_values
from wavesmith.schedules import Overrides, elementwise_schedule, shipped_script
from wavesmith.targets import Target


def compile_quantize(
    name: str,
    spec: Spec,
    target: Target,
    schedule: Schedule,
    overrides: Overrides,
    options: iree.Options,
    with_copies: bool,
) -> Bundle:
    """`with_copies` adds the kernels that make any view dense, so that the bundle needs no compiler."""
    if target.generation:  # the dispatches of one module must agree on it
        target = replace(target, generation=replace(target.generation, wave_size=schedule.wave_size))
    is_nesting = spec.nested and spec.op == "quantize"
    first_pass = replace(spec, nested=False) if is_nesting else spec
    tilings: dict[str, Tiling] = {spec.op: tile_values(first_pass, target, schedule)}
    if is_nesting:
        scales = Spec("quantize", FORMATS["int8"], F32, NESTED_BLOCK)
        tilings |= {"mean": tile_means(scales, target, schedule), "nest": tile_values(scales, target, schedule)}

    script = overrides.script or shipped_script("quantize")
    payloads = [write_dispatch(step, tiling, target, is_centered=step == "nest") for step, tiling in tilings.items()]
    assignments = [Assignment(step, script, tiling) for step, tiling in tilings.items()]
    guards: dict[str, Guard] = {step: FactGuard({"dense": True}) for step in tilings}
    for dtype, rank in dict.fromkeys([(spec.dtype, 2), (spec.dtype, 6), (U8, 6), (F32, 6)] if with_copies else []):
        function = f"copy_{dtype}_{rank}d"
        guards[function] = guard = ViewGuard(rank, 1, ("strided", "strided"), aligned=False)
        payloads.append(write_variant(function, spec_from({"expr": "x", "dtype": dtype.name}), guard, target))
        assignments.append(_assign_copy(function, dtype, target))

    source = Source(f"the payload of {name}", "\n".join(payloads).encode())
    compiled = compile_module(f"{name}.{target.name}", source, target, assignments, options)
    variants = tuple(compiled.variants(guards))
    return compiled.bundle([Kernel(name, "quantize", spec.definition(), *spec.signature(), variants)])


def _assign_copy(function: str, dtype: DType, target: Target) -> Assignment:
    schedule = elementwise_schedule(target, Overrides())
    scheduled = schedule_dispatch(
        function, [(dtype.size, "strided")], [(dtype.size, "strided")], target, schedule, run=1, vector=1
    )
    return Assignment(function, shipped_script("elementwise"), scheduled)
