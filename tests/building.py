"""Compile from tests, and run the command line."""

import functools
from pathlib import Path

import numpy as np

from wavesmith.compiler import iree
from wavesmith.isa.summary import summarize
from wavesmith.ops import part_of
from wavesmith.ops.checking import Trial
from wavesmith.ops.elementwise.family import FAMILY
from wavesmith.ops.elementwise.spec import spec_from
from wavesmith.runtime.devices import find_device
from wavesmith.schedules import Overrides
from wavesmith.targets import TARGETS, find_target

ROOT = Path(__file__).parents[1]
GFX = [name for name in TARGETS if name.startswith("gfx")]
OPTIONS = iree.Options(timeout=120)


def build(target, expr="a + b", dtype="bf16", variants=slice(1), script=None, entry=None, **numbers):
    """By default only the contiguous variant."""
    spec, target = spec_from({"expr": expr, "dtype": dtype, **(entry or {})}), find_target(target)
    overrides = Overrides().with_numbers(numbers)
    overrides = overrides.with_script(script) if script else overrides
    return FAMILY.build("k", spec, target, overrides, OPTIONS, FAMILY.variants(spec, target, overrides)[variants])


def assembly_of(bundle):
    return bundle.assembly(bundle.manifest.modules[0])


def code_of(bundle, name="contiguous"):
    return summarize(assembly_of(bundle), find_target(bundle.targets[0]))[name]


@functools.cache
def bias_add(target):
    """Every variant of a bf16 add whose second input is declared a row."""
    return build(target, variants=slice(None), entry={"broadcast": {"b": "row"}})


def verified(bundle, kernel, call, device="cpu"):
    """The names of the cases that `wavesmith verify` runs."""
    trial = Trial(bundle, kernel, call, np.random.default_rng(0), find_device(device))
    return list(part_of(kernel.family, "checks").verify(trial))
