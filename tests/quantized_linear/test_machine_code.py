"""What the default schedules' code must show, for a layer of Llama 8B."""

from dataclasses import replace

import numpy as np
import pytest

import wavesmith as ws
from building import GFX, OPTIONS, assembly_of
from quantized_linear.support import exact_case
from wavesmith.isa.summary import summarize
from wavesmith.ops.quantized_linear.family import FAMILY, Design
from wavesmith.ops.quantized_linear.schedule import schedule_for
from wavesmith.ops.quantized_linear.spec import Spec
from wavesmith.runtime.loading import Kernels
from wavesmith.schedules import Overrides
from wavesmith.targets import TARGETS, find_target

LLAMA = {"format": "nf4", "nested": True, "dtype": "bf16", "n": 14336, "k": 4096, "bias": True, "activation": "gelu"}


def build_with(spec, target, schedule):
    return FAMILY.build("layer", spec, target, Overrides(), OPTIONS, [Design(spec.k_multiple, spec.n, schedule)])


def build(name, **entry):
    spec, target = Spec.from_entry(LLAMA | entry), TARGETS[name]
    schedule = schedule_for(target, Overrides())
    bundle = build_with(spec, target, schedule)
    return spec, bundle, summarize(assembly_of(bundle), target)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "gfx950" else pytest.mark.full) for name in (*GFX, "cuda")],
)
def test_weights_go_from_wide_loads_to_matrix_instructions(name):
    spec, bundle, kernels = build(name)
    assert {kernel.partition("_")[0] for kernel in kernels} - {"shared"} == {"rows", "tiles"}
    for kernel, code in kernels.items():
        assert not code.spills
        assert not code.scratch_bytes
        takes_dots = kernel == "rows_1" and name.startswith("gfx1")
        assert code.main_loop.has_matrix_instructions == (
            name == "cuda" or bool(TARGETS[name].matrix and not takes_dots)
        )
        if kernel.startswith("rows"):  # the rest are the two parts of each nested scale
            widths = code.main_loop.global_load_widths
            assert widths.keys() == {16, 4, 1}
            assert widths[1] == widths[4] < widths[16]
    if name == "cuda" or not TARGETS[name].matrix:
        return
    device = ws.SimulatedDevice(name, workgroups=(0,))
    Kernels(bundle, device)["layer"](**exact_case(spec, (1, 4096), 128, np.random.default_rng(0))[0])
    ((kernel, counters),) = device.launches
    numbers = next(each.schedule for each in bundle.manifest.modules[0].dispatches if each.name == kernel)
    weights = 4096 * numbers["fragments"] * (8 if name.startswith("gfx1") else 16)
    assert (counters.total_instructions - counters.instructions["wait"]) * device.target.wave_size < 4.5 * weights
    if numbers["table_copies"] * 4 == device.target.lds_bank_bytes:
        assert counters.lds_bank_conflicts < 0.2 * counters.lds_passes


@pytest.mark.full
@pytest.mark.parametrize("name", ["gfx908", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1201"])
@pytest.mark.parametrize("entry", [{"dtype": "f32"}, {"dtype": "f16", "n": 32768, "block_size": 32}, {"k": 1}])
def test_a_long_epilogue_does_not_spill(name, entry):
    _, _, kernels = build(name, **entry, epilogue="tanh(product) * up + silu(gate) * other")
    assert not any(code.spills or code.scratch_bytes for code in kernels.values())


@pytest.mark.full
def test_a_tile_that_spills_is_left_out_unless_the_user_chose_it():
    spec, target = Spec.from_entry(LLAMA), TARGETS["gfx1030"]
    usual = schedule_for(target, Overrides())
    heavy = {"tiles": [usual.tiles[0], usual.tiles[1] | {"tile_n": 128, "waves_m": 2, "waves_n": 4}]}
    bundle = build_with(spec, target, replace(usual, **heavy))
    assert [each.name for each in bundle.manifest.modules[0].dispatches] == ["rows_1", "rows_4", "tiles_64x64"]
    chosen = schedule_for(target, Overrides().with_numbers(heavy))
    with pytest.raises(ws.CompileError, match="tiles_128x128 spills registers"):
        build_with(spec, target, chosen)


@pytest.mark.parametrize(
    "n, wanted",
    [
        (14336, {32: "shared_32x64x256", 64: "shared_64x64x256", 128: "shared_128x128x256", 0: "tiles_256x128"}),
        (4096, {32: "shared_32x32x1024", 64: "shared_32x64x512", 256: "shared_64x64x256", 512: "shared_128x128x256"}),
    ],
)
def test_each_count_of_rows_gets_a_kernel_that_fills_the_chip(n, wanted):
    spec, target = Spec.from_entry(LLAMA | {"n": n}), TARGETS["cuda"]
    variants = schedule_for(target, Overrides()).variants(spec, 128, target)
    names = {facts.max_rows: shape.name for facts, shape in variants.items() if not shape.name.startswith("rows")}
    assert names == wanted | {0: "tiles_256x128"}


@pytest.mark.parametrize("copies, shares", [(16, True), (32, False)])
def test_a_larger_table_displaces_the_targets_shared_kernel(copies, shares):
    target, overrides = TARGETS["gfx942"], Overrides().with_numbers({"table_copies": copies})
    variants = schedule_for(target, overrides).variants(Spec.from_entry(LLAMA), 128, target)
    assert any(shape.name.startswith("shared") for shape in variants.values()) == shares


@pytest.mark.parametrize("level, shuffle", [("x86-64-v3", "vpshufb"), ("aarch64", "tbl")])
def test_the_cpu_decodes_with_byte_shuffles(level, shuffle):
    spec, target = Spec.from_entry(LLAMA), find_target(f"cpu:{level}")
    bundle = build_with(spec, target, schedule_for(target, Overrides()))
    assert assembly_of(bundle).count(shuffle) >= 16
