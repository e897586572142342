"""Compile from tests, and run the command line."""

import functools
from pathlib import Path

from wavesmith.compiler import iree
from wavesmith.compiler.elementwise import compile_elementwise
from wavesmith.isa.summary import summarize
from wavesmith.ops.elementwise.spec import spec_from
from wavesmith.ops.elementwise.variants import bundled_variants
from wavesmith.schedules import Overrides, elementwise_schedule
from wavesmith.targets import TARGETS, find_target

ROOT = Path(__file__).parents[1]
GFX = [name for name in TARGETS if name.startswith("gfx")]
OPTIONS = iree.Options(timeout=120)


def build(target, expr="a + b", dtype="bf16", variants=slice(1), script=None, entry=None, **numbers):
    """By default only the contiguous variant."""
    spec, target = spec_from({"expr": expr, "dtype": dtype, **(entry or {})}), find_target(target)
    overrides = Overrides().with_numbers(numbers)
    overrides = overrides.with_script(script) if script else overrides
    guards = bundled_variants(spec, target, elementwise_schedule(target, overrides))[variants]
    return compile_elementwise("k", spec, target, overrides, OPTIONS, guards)


def assembly_of(bundle):
    return bundle.assembly(bundle.manifest.modules[0])


def code_of(bundle, name="contiguous"):
    return summarize(assembly_of(bundle), find_target(bundle.targets[0]))[name]


@functools.cache
def bias_add(target):
    """Every variant of a bf16 add whose second input is declared a row."""
    return build(target, variants=slice(None), entry={"broadcast": {"b": "row"}})
