"""The family through the command line, and from a bundle where there is no compiler."""

from functools import partial

import numpy as np
import pytest

import wavesmith as ws
from building import verified
from selecting import assert_same
from wavesmith.cli import main
from wavesmith.compiler import iree
from wavesmith.jit import cache
from wavesmith.ops.checking import Mismatch
from wavesmith.runtime.loading import read_bundle

KERNELS = """
[kernels.above]
op = "select"
where = "x > limit"
dtype = "f32"
scalars = { limit = "float" }

[kernels.joined]
op = "partition"
layout = "joined"
dtype = "i8"
"""
MORE_KERNELS = """
[kernels.sums]
op = "cumsum"
dtype = "f16"

[kernels.thirds]
op = "partition"
where = ["x % 3 == 0", "x > limit"]
dtype = "i16"
broadcast = { limit = "item" }

[kernels.runs]
op = "unique_consecutive"
columns = ["keys", "values"]
types = { keys = "f64", values = "u8" }

[kernels.places]
op = "nonzero"
dtype = "bool"
axes = 2
"""
X = np.random.default_rng(0).standard_normal(6000, np.float32)


def _compile(folder, text, targets, *options):
    (folder / "kernels.toml").write_text(text)
    assert not main(["compile", str(folder / "kernels.toml"), "-t", targets, "-qj1", *map(str, options)])


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("select")
    _compile(folder, KERNELS, "cpu,gfx942", "-o", folder / "kernels.wsb")
    return folder / "kernels.wsb"


def test_verify_passes(bundle, capsys):
    assert not main(["verify", str(bundle)])
    assert "4 ok, 0 failed" in capsys.readouterr().out


@pytest.mark.parametrize("target", ["cpu", pytest.param("gfx950,gfx1030,gfx1201", marks=pytest.mark.full)])
def test_verify_passes_for_the_other_ops(tmp_path, target):
    _compile(tmp_path, MORE_KERNELS, target, "-o", tmp_path / "more.wsb")
    assert not main(["verify", str(tmp_path / "more.wsb")])


@pytest.mark.parametrize("entry", ['op = "select"\nwhere = "x > 0"', 'op = "cumsum"'])
def test_verify_notices_a_wrong_item(tmp_path, entry):
    bundle = tmp_path / "one.wsb"
    _compile(tmp_path, f'[kernels.k]\n{entry}\ndtype = "f16"', "cpu", "-o", bundle)

    def spoiled(kernel, **inputs):
        result = kernel(**inputs)
        result[5000:5001] += 8
        return result

    kernels = ws.load(bundle)
    with pytest.raises(Mismatch, match=r"at \[5000\]"):
        verified(read_bundle(bundle), kernels.describe("k"), partial(spoiled, kernels["k"]))


def test_run_writes_each_output(bundle, tmp_path):
    np.save(tmp_path / "x.npy", np.arange(1, 6, dtype=np.int8))
    np.save(tmp_path / "flags.npy", np.arange(1, 6) % 2 == 0)
    x, flags, out, count = (str(tmp_path / f"{name}.npy") for name in ("x", "flags", "out", "count"))
    assert not main(["run", str(bundle), "joined", x, flags, "-o", out, "-o", count, "-d", "sim:gfx942"])
    assert (np.load(out).tolist(), np.load(count).item()) == ([2, 4, 5, 3, 1], 2)


def test_inspect_shows_the_tile_order(bundle, capsys):
    assert not main(["inspect", str(bundle)])
    assert "ticket" in capsys.readouterr().out


@pytest.mark.parametrize("device", ["cpu", "sim:gfx942"])
def test_a_bundle_takes_any_view_with_no_compiler(bundle, device, monkeypatch):
    monkeypatch.setattr(iree, "find_compiler", lambda: None)
    above = ws.load(bundle, device)["above"]
    for view in (X, X[1:], X[::-2], X.reshape(60, 100).T, X.reshape(2, 3, 2, 2, 2, 5, 5, 5).T):
        assert_same(above(view, 0.5), view[view > 0.5])
    with pytest.raises(ws.ArgumentError, match="takes an array of f32 for x"):
        above(X.astype(np.float64), 0.5)


def test_the_functions_find_what_was_compiled_ahead(tmp_path, monkeypatch):
    monkeypatch.setenv("WAVESMITH_CACHE", str(tmp_path / "cache"))
    _compile(tmp_path, '[kernels.k]\nop = "select"\nwhere = "x < -1.5"\ndtype = "f32"', "cpu", "--cache")
    ws.partition.precompile("gfx1100", X, "x < -1.5")
    monkeypatch.setattr(iree, "find_compiler", lambda: None)
    monkeypatch.setattr(cache, "_in_memory", {})
    assert_same(ws.select(X[::3], "x < -1.5"), X[::3][X[::3] < -1.5])
    assert_same(ws.partition(X, "x < -1.5", device="sim:gfx1100"), (X[X < -1.5], X[X >= -1.5]))
