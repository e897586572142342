"""Compile a matrix product's variants for one target."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from msgspec import structs

from wavesmith.bundle.manifest import Bundle, Kernel, merge
from wavesmith.compiler import iree
from wavesmith.compiler.module import Assignment, Source, compile_module
from wavesmith.errors import CompileError, SpecError
from wavesmith.ops.gemm.payload import Payload
from wavesmith.ops.gemm.scheduled import ScheduledDispatch
from wavesmith.ops.gemm.spec import Spec
from wavesmith.ops.gemm.variants import Variant
from wavesmith.schedules import Script, shipped_script
from wavesmith.targets import Target


def compile_gemm(
    name: str, spec: Spec, target: Target, variants: Sequence[Variant], script: Script | None, options: iree.Options
) -> Bundle:
    """Each variant is a module of its own, so that they compile side by side."""

    def build(variant: Variant) -> Bundle:
        payload = Payload(variant.name, spec, variant.facts, target)
        shipped = shipped_script("gemm")
        assignments = [
            Assignment(
                each.name, script or shipped, ScheduledDispatch(payload, each, variant.schedule, variant.is_chosen)
            )
            for each in payload.dispatches
        ]
        source = Source(f"the payload of {name}", payload.text().encode())
        try:
            compiled = compile_module(f"{name}.{target.name}.{variant.name}", source, target, assignments, options)
        except CompileError as error:
            # IREE drops an input that nothing uses before the script can hand it to the tile program.
            if "mismatch between number of function arguments" not in str(error):
                raise
            raise SpecError(
                f"the epilogue {spec.epilogue.text!r} does not depend on one of its operands; leave that one out"
            ) from None
        facts, numbers = variant.facts, compiled.module.dispatches[0].schedule
        if target.driver != "cpu" and numbers:  # a tile that spilled has been made smaller
            facts = structs.replace(facts, tile_m=numbers["tile_m"], tile_n=numbers["tile_n"])
        stored = tuple(compiled.variants({variant.name: facts.guard}))
        return compiled.bundle([Kernel(name, "gemm", spec.definition(), *spec.signature(), stored)])

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return merge(list(pool.map(build, {variant.name: variant for variant in variants}.values())))
