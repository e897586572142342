"""Calling an exported program: its signature, the sizes that must agree, and its weights."""

import pickle
import struct

import iree.runtime as rt
import numpy as np
import pytest
import safetensors.numpy
import torch

import wavesmith as ws
from building import ROOT
from exported import compiled, loaded
from wavesmith.dtypes import DTYPES
from wavesmith.runtime.arrays import empty_on_host
from wavesmith.runtime.loading import Kernels

KEPT = ROOT / "tests" / "data" / "format2"
SCALE = np.arange(12, dtype="f4") % 5


def ones(*shape, dtype="bfloat16"):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    "name, arguments, message",
    [
        ("transpose_add_dyn", [ones(4, 3), ones(4, 3)], "axis 1 of input0 is 3 and axis 0 of input1 is 4"),
        ("mm_alldyn", [ones(2, 4, dtype="f2"), ones(3, 2, dtype="f2")], "input0 is 4 and axis 0 of input1 is 3"),
        ("flatadd", [ones(4, 6), ones(23)], r"needs n1 == n0 \* 6, but n0 = 4 \(axis 0 of input0\), n1 = 23"),
        ("gather", [ones(2, 64), ones(3, 32, dtype="i8")], "needs n1 <= n0"),
        ("last", [ones(2, 0, 1536)], "needs .* <= n1"),
        ("loose", [*[ones(3, 24, dtype="f4")] * 2, 1.0, ones(1, dtype="i4"), ones(dtype="f4")], "needs n1 % 16 == 0"),
        ("loose", [*[ones(101, 16, dtype="f4")] * 2, 1.0, ones(1, dtype="i4"), ones(dtype="f4")], "needs n0 <= 100"),
    ],
)
def test_sizes_that_must_agree_are_checked_before_a_launch(name, arguments, message):
    with pytest.raises(ws.ArgumentError, match=message):
        loaded(name)(*arguments)


def test_unsigned_and_scalar_arguments_keep_their_types():
    scaled, more = loaded("u8")(np.full((2, 300), 255, "u1"))
    assert ((scaled == 1).all(), more.dtype, more.max()) == (True, "uint8", 0)
    x = ones(2, 16, dtype="f4")
    assert (loaded("loose")(x, x, 1.5, ones(0, dtype="i4"), np.array(2, "f4")) == 6).all()


@pytest.mark.parametrize("target", ["cpu", "gfx942"])
def test_an_argument_that_pytorch_changes_in_place_is_changed(target):
    x = torch.ones(1536, 3, dtype=torch.bfloat16).T
    assert (loaded("inplace", target)(x, torch.ones(3, 1536, dtype=torch.bfloat16)) == 4).all()
    assert (x == 2).all()


def test_an_argument_that_iree_reuses_is_left_as_it_was():
    c = torch.ones(3, 24, dtype=torch.half)
    result = Kernels(compiled("linalg"), "sim:gfx942")["linalg.acc"](
        torch.ones(3, 5).half(), torch.ones(5, 24).half(), c
    )
    assert (result.unique().tolist(), c.unique().tolist()) == ([6], [1])


def test_state_lasts_from_call_to_call_but_not_from_load_to_load():
    first, x = loaded("state", "cpu"), ones(8, dtype="f4")
    assert [first(x)[0], first(x)[0], loaded("state", "cpu")(x)[0]] == [2, 4, 2]
    with pytest.raises(ws.DeviceError, match="no launch plan, because it keeps state"):
        loaded("state")(x)


def as_safetensors(folder, scale=SCALE):
    safetensors.numpy.save_file({"scale": scale, "other": ones(2, dtype="f4")}, folder / "w.safetensors")
    return folder / "w.safetensors"


def as_archive(folder):
    index = rt.ParameterIndex()
    index.add_buffer("scale", SCALE)
    index.create_archive_file(str(folder / "w.irpa"))
    return [str(folder / "w.irpa")]


def as_gguf(folder):
    header = b"GGUF" + struct.pack("<IQQQ", 3, 1, 0, 5) + b"scale" + struct.pack("<IQIQ", 1, 12, 0, 0)
    (folder / "w.gguf").write_bytes(header.ljust(64, b"\0") + SCALE.tobytes().ljust(64, b"\0"))
    return folder / "w.gguf"


def cut_short(folder):
    (path := as_safetensors(folder)).write_bytes(path.read_bytes()[:-9])
    return path


@pytest.mark.parametrize(
    "file, device", [("weighted.wsb", "cpu"), ("weighted.wsb", "sim:gfx942"), ("weighted.vmfb", "sim:gfx1201")]
)
@pytest.mark.parametrize(
    "parameters",
    [
        as_safetensors,
        as_archive,
        as_gguf,
        lambda _: {"model::scale": torch.nn.Parameter(torch.tensor(SCALE.repeat(2)))[::2]},
    ],
    ids=["safetensors", "irpa", "gguf", "dict"],
)
def test_a_kept_bundle_of_format_2_runs_on_its_weights(file, device, parameters, tmp_path):
    weighted = ws.load(KEPT / file, device, parameters(tmp_path))["weighted"]
    x, y = np.arange(60, dtype="f4").reshape(5, 12), np.arange(60, dtype="f4")
    for _ in range(2):
        np.testing.assert_array_equal(weighted(x, y), (x * SCALE * np.arange(12)).ravel() + y)
    with pytest.raises(ws.ArgumentError, match=r"needs n1 == n0 \* 12"):
        weighted(x, y[1:])


@pytest.mark.parametrize("device", ["cpu", "sim:gfx942"])
@pytest.mark.parametrize(
    "parameters, message",
    [
        (lambda _: None, "loads 'scale' from a parameter file; pass parameters="),
        (lambda _: {"scales": SCALE}, "lack 'scale'; did you mean scales"),
        (lambda folder: as_safetensors(folder, SCALE.view("i4")), r"takes f32\[12\] .* but got i32\[12\]"),
        (lambda folder: as_safetensors(folder, SCALE.reshape(3, 4)), r"but got f32\[3, 4\]"),
        (lambda folder: [as_safetensors(folder)] * 2, "and so does an earlier parameter file"),
        (lambda folder: folder / "none.irpa", "cannot read"),
        (lambda _: KEPT / "weighted.mlir", "is not a parameter file"),
        (cut_short, "truncated or damaged"),
    ],
)
def test_weights_that_do_not_fit_are_refused(device, parameters, message, tmp_path):
    with pytest.raises(ws.ArgumentError, match=message):
        ws.load(KEPT / "weighted.wsb", device, parameters(tmp_path))["weighted"](
            ones(1, 12, dtype="f4"), ones(12, dtype="f4")
        )


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_a_repeated_call_reads_its_own_arrays_and_keeps_earlier_results(kind):
    weighted, results = ws.load(KEPT / "weighted.wsb", "sim:gfx942", {"scale": SCALE})["weighted"], []
    for rows, value in ((2, 1), (2, 2), (3, 3), (2, 4)):
        x, y = (empty_on_host(DTYPES["f32"], shape) for shape in ((rows, 12), (rows * 12,)))
        x[...], y[...] = 0, value
        results.append(weighted(kind(x), kind(y)))
    assert [result.tolist() for result in results] == [[1] * 24, [2] * 24, [3] * 36, [4] * 24]
    assert (pickle.loads(pickle.dumps(loaded("add1d_dyn", "cpu")))(ones(3), ones(3)) == 2).all()


def test_work_on_weights_alone_is_done_once():
    device, x = ws.SimulatedDevice("gfx942"), ones(2, 64, dtype="f2")
    hoist = loaded("hoist", parameters={"w": ones(64, 32, dtype="f4") / 2, "g": np.zeros(32, "f4")})
    assert len(compiled("hoist").manifest.modules[0].setup) == 1
    assert (hoist(x, device=device) == 32).all()
    assert ["matmul" in name for name, _ in device.launches] == [True]
