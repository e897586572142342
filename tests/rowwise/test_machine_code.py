"""What the AMD kernels of RMSNorm and softmax load and store, counted in the simulator."""

import dataclasses

import numpy as np
import pytest

import wavesmith as ws
from building import OPTIONS
from wavesmith.isa.summary import summarize
from wavesmith.ops.kernel_list import read_entry
from wavesmith.ops.rowwise.family import FAMILY
from wavesmith.targets import TARGETS

WIDTHS = (128, 1000, 2880, 4096, 4097, 16384, 50257, 128256)
USUAL = {("gfx942", "rms_norm"): (2880, 50257), ("gfx1201", "softmax"): (128, 4097)}


def code_for(target, op, width):
    """Of the variant that such rows take first."""
    entry = read_entry("k", {"op": op, "dtype": "bf16", "widths": [width]})
    first = FAMILY.variants(entry.spec, target, entry.overrides)[:1]
    bundle = FAMILY.build("k", entry.spec, target, entry.overrides, OPTIONS, first)
    (code,) = summarize(bundle.assembly(bundle.manifest.modules[0]), target).values()
    return code


@pytest.mark.parametrize(
    "target, op, width",
    [
        pytest.param(target, op, width, marks=() if width in USUAL.get((target, op), ()) else pytest.mark.full)
        for target in ("gfx942", "gfx1201")
        for op in ("rms_norm", "softmax")
        for width in WIDTHS
    ],
)
def test_the_bulk_of_a_row_moves_sixteen_bytes_at_a_time(target, op, width):
    code = code_for(TARGETS[target], op, width)
    assert not code.scratch_bytes and not code.spills
    for accesses in (code.loads, code.stores):
        assert sum(each.width for each in accesses if each.width == 16) > 0.8 * sum(each.width for each in accesses)

    device, x = ws.SimulatedDevice(target), np.ones((64 if width < 4096 else 2, width), "bfloat16")
    getattr(ws, op)(x, device=device)
    counters = [each for _, each in device.launches]
    assert sum(each.bytes_stored for each in counters) < 1.01 * x.nbytes
    if width <= 16384:  # a thread with nothing left to load reads the row's last vector again
        assert len(counters) == 1 and counters[0].bytes_loaded < 1.5 * x.nbytes


def test_a_number_in_the_chips_file_changes_the_code():
    usual = TARGETS["gfx942"]
    own = {**usual.files["gfx942"], "rowwise": {"nontemporal_loads": False, "vector_bytes": 8, "threads": 1024}}
    before, after = (
        code_for(each, "softmax", 4096)
        for each in (usual, dataclasses.replace(usual, files={**usual.files, "gfx942": own}))
    )
    assert (before.threads, before.loads[0].width, before.loads[0].nontemporal) == (128, 16, True)
    assert (after.threads, after.loads[0].width, after.loads[0].nontemporal) == (512, 8, False)


def test_a_weight_stays_in_the_cache():
    device, x = ws.SimulatedDevice("gfx942"), np.ones((4, 4096), "bfloat16")
    ws.rms_norm(x, x[0].copy(), device=device)
    assert device.launches[0][1].nontemporal_bytes_loaded == x.nbytes


def test_another_axis_is_read_in_whole_cache_lines():
    device, x = ws.SimulatedDevice("gfx942"), np.ones((96, 512), "bfloat16")
    assert (ws.sum(x, 0, device=device) == 96).all()
    assert sum(each.cache_lines_loaded for _, each in device.launches) < 1.5 * x.nbytes / 128
