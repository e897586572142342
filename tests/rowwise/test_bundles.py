"""Row-wise kernels in kernel lists: verified, recorded, served and tuned."""

import tomllib

import numpy as np
import pytest

import wavesmith as ws
from building import OPTIONS, verified
from wavesmith.cli import main
from wavesmith.ops.kernel_list import read_entry
from wavesmith.ops.rowwise.family import FAMILY
from wavesmith.runtime.devices import find_device
from wavesmith.runtime.loading import Kernels

LOOKUP = {"dtype": "f32", "types": {"ids": "i32"}, "broadcast": {"ids": "column"}, "widths": [64]}
ENTRIES = {
    "rms_norm": {"op": "rms_norm", "dtype": "bf16", "widths": [768]},
    "softmax": {"op": "softmax", "dtype": "f16"},
    "layer_norm": {"op": "layer_norm", "dtype": "f32"},
    "cross_entropy": {"op": "cross_entropy", "dtype": "bf16", "widths": [50257]},
    "argmin": {"op": "argmin", "dtype": "i8"},
    "any": {"op": "amax", "dtype": "bool", "widths": [100]},
    "take": {"op": "rowwise", "expr": "take(table, ids) / sum(x * x)", **LOOKUP},
    "put": {"op": "rowwise", "expr": "put(x - amin(x), ids)", **LOOKUP},
}


@pytest.mark.parametrize(
    "name", [each if each == "rms_norm" else pytest.param(each, marks=pytest.mark.full) for each in ENTRIES]
)
def test_a_bundle_verifies(place, name):
    bundle = read_entry("k", ENTRIES[name]).build(find_device(place.name).target, options=OPTIONS)
    assert len(verified(bundle, bundle.manifest.kernels[0], Kernels(bundle, place.name)["k"], place.name)) > 7


def test_a_recording_gives_the_variants_that_the_calls_took(tmp_path):
    """For another chip, whose numbers give other variants."""
    x = np.ones((40, 3000), "f2")
    ws.rms_norm(x, x[0], out=np.empty(x.shape, "f4")), ws.amin(x, 0)
    ws.record(tmp_path / "k.toml")
    tables = [
        each
        for each in tomllib.loads((tmp_path / "k.toml").read_text())["kernels"].values()
        if each.get("op") == "rowwise"
    ]
    entries = {
        each["expr"][:5]: read_entry("k", each)
        for each in tables
        if (each["types"]["x"] == "f16" and "3071 wide" in str(each)) or "across 2048" in str(each)
    }
    device = ws.SimulatedDevice("gfx942")
    for entry, arguments, name in (
        (entries["cast("], (x, 1e-6, x[0]), "rows_to_3072_2d"),
        (entries["amin("], (x.T,), "across_loop_2d"),
    ):
        first = FAMILY.variants(entry.spec, device.target, entry.overrides)[:1]
        result = Kernels(FAMILY.build("k", entry.spec, device.target, entry.overrides, OPTIONS, first), device)["k"](
            *arguments
        )
        assert [each for each, _ in device.launches] == [name] and (result == 1).all()


def test_it_can_be_tuned(tmp_path, capsys):
    (tmp_path / "k.toml").write_text('[kernels.norm]\nop = "rms_norm"\ndtype = "bf16"\nwidths = [768]\n')
    assert (
        main(["tune", str(tmp_path / "k.toml"), "-t", "gfx942", "--candidates", "2", "-o", str(tmp_path / "t.toml")])
        == 0
    )
    (record,) = tomllib.loads((tmp_path / "t.toml").read_text())["records"]
    assert (record["family"], record["figures"]) == ("rowwise", "estimated") and "width = 768" in record["work"]


@pytest.mark.parametrize(
    "entry, message",
    [
        ({"op": "softmax"}, "needs a dtype"),
        ({"op": "softmax", "dtype": "f32", "expr": "x"}, "has an expression already"),
        ({"op": "sum", "dtype": "f32", "widths": [0]}, "positive number"),
        ({"op": "sum", "dtype": "f32", "views": ["2d: stream splat"]}, "each of views is a rank"),
        ({"op": "rms_norm", "dtype": "f32", "scalars": 3}, "scalars"),
    ],
)
def test_a_bad_entry_says_why(entry, message):
    with pytest.raises(ws.SpecError, match=message):
        read_entry("k", entry)
