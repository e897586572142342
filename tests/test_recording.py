"""Record a run's kernels, compile the list for other chips, and serve them where there is no compiler."""

import os
import subprocess
import sys
import tomllib

import numpy as np
import pytest

import wavesmith as ws
from building import ROOT
from wavesmith.cli import main
from wavesmith.ops.kernel_list import read_entry

PROGRAM = """
import sys
import numpy as np
import wavesmith as ws

device = sys.argv[1]
if sys.argv[2:]:
    import wavesmith.compiler.iree
    wavesmith.compiler.iree.find_compiler = lambda: None
    ws.serve(sys.argv[2])
x = np.arange(-96, 96, dtype="f2").reshape(3, 64)
simulator = ws.SimulatedDevice(device[4:]) if device != "cpu" else device
assert (ws.mul(x, x[:, :1], out=np.empty((3, 64), "f4"), device=simulator) == x.astype("f4") * x[:, :1]).all()
print(*[name for name, _ in getattr(simulator, "launches", ())])
"""
RECORDED = 'format = 1\n\n[kernels.elementwise_1]\nexpr = "-x"\n\n[kernels.elementwise_1.types]\nx = "f32"\n'


def run(*arguments, cache):
    environment = {**os.environ, "WAVESMITH_CACHE": str(cache)}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=300)


def test_a_recorded_run_is_served_on_another_chip_with_no_compiler(tmp_path):
    program, listed, bundle = (tmp_path / name for name in ("program.py", "kernels.toml", "kernels.wsb"))
    program.write_text(PROGRAM)
    done = run("-m", "wavesmith", "record", "-o", listed, program, "--", "cpu", cache=os.environ["WAVESMITH_CACHE"])
    assert done.returncode == 0, done.stderr
    assert list(tomllib.loads(listed.read_text())["kernels"].values()) == [
        {"expr": "cast(a * b, 'f32')", "types": {"a": "f16", "b": "f16"}, "views": ["2d: stream splat stream"]}
    ]
    assert main(["compile", str(listed), "-q", "--target", "gfx1201", "-o", str(bundle)]) == 0
    assert main(["verify", str(bundle)]) == 0
    served = run(program, "sim:gfx1201", bundle, cache=tmp_path / "empty")
    assert served.stdout.split() == ["broadcast_2d"], served.stderr  # the recorded views keep their vectors
    missing = run(program, "sim:gfx942", bundle, cache=tmp_path / "empty")
    assert "for gfx942 is not in a served bundle or the cache" in missing.stderr


def test_a_bundle_of_the_first_release_can_be_served(tmp_path):
    program = (
        "import sys, numpy as np, wavesmith as ws, wavesmith.compiler.iree as iree; iree.find_compiler = lambda: None;"
        "ws.serve(sys.argv[1]); x = np.arange(9, dtype='f4');"
        "print(ws.elementwise('a * x + y')(2.0, x, x.astype('i2'), device='sim:gfx942')[-1])"
    )
    bundle = ROOT / "tests" / "data" / "format1" / "kernels.wsb"
    done = run("-c", program, bundle, cache=tmp_path)
    assert done.stdout.strip() == "24.0", done.stderr


def test_a_product_in_another_layout_is_served_only_when_nothing_can_compile(tmp_path):
    (listed := tmp_path / "k.toml").write_text('[kernels.k]\nop="matmul"\ndtype="f32"\nlayouts=["nt"]')
    assert main(["compile", str(listed), "-q", "--target", "cpu", "-o", str(tmp_path / "k.wsb")]) == 0
    program = (
        "import sys, numpy as np, wavesmith as ws, wavesmith.compiler.iree as iree; ws.serve(sys.argv[1])\n"
        "if sys.argv[2:]: iree.find_compiler = lambda: None\n"
        "x = np.arange(64, dtype='f4').reshape(8, 8)\n"
        "assert (ws.matmul(x, x.T) == x @ x.T).all() and (ws.matmul(x, x) == x @ x).all()"
    )
    for flags, compiles in ((["no compiler"], 0), ([], 1)):
        done = run("-c", program, tmp_path / "k.wsb", *flags, cache=tmp_path / "cache")
        assert done.returncode == 0, done.stderr
        assert len(list(tmp_path.glob("cache/*.wsb"))) == compiles


def test_every_family_is_recorded_as_a_valid_entry(tmp_path):
    x = np.ones((16, 64), "f4")
    ws.select(x, "x > limit", limit=0.5), ws.linear(x, ws.quantize(x)), ws.matmul(x, x.T, activation="relu")
    assert ws.record(tmp_path / "kernels.toml") >= 4
    tables = tomllib.loads((tmp_path / "kernels.toml").read_text())["kernels"]
    assert {"select", "quantize", "gemm"} <= {read_entry(*each, tmp_path).family for each in tables.items()}


@pytest.mark.parametrize("views", ["stream stream", "2d: stream", "9d: stream stream", "2d: stream splat", "2d: a b"])
def test_views_that_do_not_fit_the_kernel_are_refused(views):
    with pytest.raises(ws.SpecError, match="each of views is a rank"):
        read_entry("k", {"expr": "-x", "dtype": "f32", "views": [views]}, ROOT)


def test_a_program_that_runs_no_kernel_leaves_the_list_alone(tmp_path):
    (program := tmp_path / "idle.py").write_text("pass")
    (listed := tmp_path / "kernels.toml").write_text(RECORDED)
    done = run("-m", "wavesmith", "record", "-o", listed, program, cache=tmp_path)
    assert done.returncode == 1 and "no kernel has run" in done.stderr and listed.read_text() == RECORDED


@pytest.mark.parametrize("is_signed", [False, True])
@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text + "# mine\n",
        lambda text: text.replace("elementwise_1", "mine"),
        lambda text: text.replace("\nexpr", '\nschedule = "mine.toml"\nexpr'),
        lambda text: text.replace("format = 1", 'format = 1\nrecords = "tuned.toml"'),
    ],
)
def test_a_list_is_recorded_again_only_until_it_is_edited(tmp_path, is_signed, edit):
    ws.neg(np.ones(3, "f4"))
    (listed := tmp_path / "kernels.toml").write_text(RECORDED)
    for _ in range(2 * is_signed):
        assert ws.record(listed) >= 1
    listed.write_text(edited := edit(listed.read_text()))
    with pytest.raises(ws.SpecError, match="not a kernel list just as it was recorded"):
        ws.record(listed)
    assert listed.read_text() == edited


def test_a_list_that_was_not_named_is_not_replaced(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "program.py").write_text(PROGRAM)
    (listed := tmp_path / "kernels.toml").write_text("mine")
    assert main(["record", "program.py", "cpu"]) == 1
    assert "kernels.toml exists" in capsys.readouterr().err and listed.read_text() == "mine"


def test_variants_that_differ_only_in_caching_are_both_kept(tmp_path):
    (listed := tmp_path / "k.toml").write_text(
        '[kernels.k]\nexpr="a * b"\ndtype="f32"\nviews=["3d: stream cached stream"]'
    )
    assert main(["compile", str(listed), "-q", "--target", "gfx942", "-o", str(tmp_path / "k.wsb")]) == 0
    device, x = ws.SimulatedDevice("gfx942"), np.arange(4 * 3 * 64, dtype="f4").reshape(4, 3, 64)
    for a, b, variant in ((x, x[0, :, :], "broadcast_3d"), (x[0], x, "rows_3d")):
        assert (ws.load(tmp_path / "k.wsb", device)["k"](a, b) == a * b).all()
        assert [name for name, _ in device.launches] == [variant]
