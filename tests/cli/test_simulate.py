"""`simulate`, and `--time` on it, on `run` and on `inspect`."""

import json
from pathlib import Path

import numpy as np
import pytest

from sim.scaling import scaling_text

LAUNCH = "--grid", 2, "--block", 64, "--shared-bytes", 256
X = np.arange(128, dtype=np.float32)


@pytest.fixture
def simulate(wavesmith):
    Path("scale.s").write_text(scaling_text())
    np.save("x.npy", X)
    return lambda *words, out="zeros:f32:128": wavesmith("simulate", "scale.s", "x.npy", out, *words, *LAUNCH)


def test_it_saves_or_prints_what_the_kernel_wrote(simulate):
    assert simulate("f32:3", "-o", "1=out.npy").status == 0
    np.testing.assert_array_equal(np.load("out.npy"), 3 * X)
    printed = simulate("2.0", "--stats").out
    assert "argument 1: float32[128]" in printed and "254." in printed and "argument 0" not in printed
    assert "bytes stored" in printed


@pytest.mark.parametrize(
    "words, message",
    [
        (["f64:3"], "factor takes 4 bytes"),
        (["u8:300"], "u8 cannot hold 300"),
        (["3.0", "-o", "2=out.npy"], "argument N, counted from 0, is an array"),
        (["3.0", "-o", "1=x.npy"], "x.npy"),
        (["3.0", "-o", "1=out.npy", "--time"], "takes neither -o nor --stats"),
        (["3.0", "--timeline", "scale.s"], "scale.s"),
        (["3.0", "--ignore", "hang"], "cannot be ignored"),
        (["3.0", "-t", "gfx1100"], "gfx942"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_lost(simulate, words, message):
    simulate(*words).assert_fails_with(message)
    assert Path("scale.s").read_text() == scaling_text() and (np.load("x.npy") == X).all()


def test_a_fault_names_its_line(simulate):
    line = 1 + scaling_text().splitlines().index("\tglobal_store_dword v1, v3, s[6:7]")
    simulate("3.0", out="zeros:f32:100").assert_fails_with(f"line {line}: global_store_dword")


def test_an_estimate_and_its_timeline(simulate):
    for _ in range(2):  # a timeline may replace a timeline
        done = simulate("3.0", "--timeline", "waves.json")
        assert "µs, estimated" in done.out and "bound by the launch" in done.out and "s_waitcnt vmcnt(0)" in done.out
    assert any(
        each["name"] == "global_load_dword" for each in json.loads(Path("waves.json").read_text())["traceEvents"]
    )


def test_inspect_and_run_estimate_the_same_time(wavesmith):
    assert (
        wavesmith(
            "compile", "--expr", "a + b", "--dtype", "f32", "--name", "add", "-t", "gfx942", "-t", "cpu", "-o", "k.wsb"
        ).status
        == 0
    )
    (kernel,) = json.loads(wavesmith("inspect", "k.wsb", "--time", "--size", "1024x4096", "--json").out)["kernels"]
    ((launch,),) = (each["launches"] for each in kernel["estimates"])
    words = "run", "k.wsb", "add", *["zeros:f32:1024x4096"] * 2, "--time"
    for done in (wavesmith(*words, "-d", "sim:gfx942"), wavesmith("inspect", "k.wsb", "--time", "--size", "1024x4096")):
        assert f"{launch['seconds'] * 1e6:.1f} µs, estimated" in done.out
    wavesmith(*words).assert_fails_with("--time takes a device such as")
    wavesmith("inspect", "k.wsb", "--time", "-t", "cpu").assert_fails_with("only code for cpu")


def test_every_kernel_of_a_kept_bundle_gets_an_estimate_or_the_reason_for_none(wavesmith, kept):
    path = kept.parents[1] / "format2/families.wsb"
    done = wavesmith("inspect", path, "--time", "--size", "256x256x256", "--json")
    assert done.status == 0, done.err
    estimates = [each for kernel in json.loads(done.out)["kernels"] for each in kernel.get("estimates", [])]
    assert any("launches" in each for each in estimates)
    assert all(each.get("launches") or each["reason"] for each in estimates)
