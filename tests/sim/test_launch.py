"""Anyone's code, as text, a code object or a file that holds one."""

import struct
import zlib

import numpy as np
import pytest
import torch
import zstandard

import wavesmith as ws
from conftest import MAIN_TARGETS
from sim.compiled import compile_mlir
from sim.handwritten import make_text
from sim.llvm import find_tool
from sim.scaling import assembled, scaling_text
from wavesmith.sim import SimulationError

X = np.arange(128, dtype=np.float32)


def scaled(code, factor=np.float32(3), target="gfx942", **more):  # noqa: B008
    out = np.zeros_like(X)
    ws.SimulatedDevice(target).launch(code, 2, 64, [X, out, factor], **{"shared_bytes": 256} | more)
    return out


def bundled(*objects):
    """A Clang offload bundle, of which only the code objects matter here."""
    return b"__CLANG_OFFLOAD_BUNDLE__" + b"".join(bytes(40) + each for each in objects)


FORMS = {
    "text": lambda: scaling_text().encode(),
    "text from Windows": lambda: scaling_text().replace("\n", "\r\n").encode("utf-8-sig"),
    "macros": lambda: find_tool("llvm-mc") and scaling_text(".rept 2\ns_nop 0\n.endr").encode(),
    "a loose spelling": lambda: find_tool("llvm-mc") and scaling_text("ds_write_b32 v2, v0 offset: 0").encode(),
    "a code object": assembled,
    "a bundle for two chips": lambda: bundled(assembled("gfx950"), assembled()),
    "zlib": lambda: b"CCOB" + struct.pack("<HH16x", 2, 0) + zlib.compress(bundled(assembled())),
    "zstd": lambda: b"CCOB" + struct.pack("<HH24x", 3, 1) + zstandard.compress(bundled(assembled())),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_code_runs_with_its_hidden_arguments_and_dynamic_lds(form, tmp_path):
    (path := tmp_path / "code").write_bytes(FORMS[form]())
    for code in (path, str(path), path.read_bytes()):
        np.testing.assert_array_equal(scaled(code), 3 * X)


def test_tensors_and_python_numbers():
    x, out = torch.arange(128.0), torch.zeros(128)
    counters = ws.SimulatedDevice("gfx942").launch(scaling_text().encode(), (2, 1), [64], [x, out, 0.5], 256)
    assert torch.equal(out, x / 2)
    assert (counters.workgroups, counters.bytes_stored) == (2, 512)


@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_stock_irees_code_object(target):
    find_tool("llvm-objdump")
    source = """func.func @f(%a: tensor<512xf32>) -> tensor<512xf32> {
        %0 = math.sqrt %a : tensor<512xf32>
        return %0 : tensor<512xf32> }"""
    compiled, device = compile_mlir(source, target), ws.SimulatedDevice(target)
    kernel, x, out = compiled.kernel("f"), np.arange(512, dtype=np.float32), np.zeros(512, np.float32)
    device.launch(compiled.code_object, compiled.grids[kernel.name], kernel.required_block, [x * x, out])
    np.testing.assert_array_equal(out, x)


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"factor": np.float64(3)}, ws.ArgumentError, "factor takes 4 bytes, but this float64 has 8"),
        ({"factor": X}, ws.ArgumentError, "factor takes a scalar of 4 bytes, not an array"),
        ({"factor": 2**40}, ws.ArgumentError, "does not fit factor"),
        ({"kernel": "shift"}, ws.SpecError, "no kernel 'shift'"),
        ({"target": "gfx950"}, SimulationError, "code for gfx942 cannot run on gfx950"),
        ({"shared_bytes": 128}, SimulationError, "out-of-bounds"),
        ({"shared_bytes": 2**17}, SimulationError, "launch: .*LDS"),
    ],
)
def test_a_wrong_launch_is_refused(changes, error, message):
    with pytest.raises(error, match=message):
        scaled(scaling_text().encode(), **changes)


def test_wrong_code_and_arrays_are_refused():
    device, text = ws.SimulatedDevice("gfx942"), scaling_text().encode()
    with pytest.raises(ws.ArgumentError, match=r"takes 3 arguments \(pointer, pointer, 4 bytes\), but was given 1"):
        device.launch(text, 1, 64, [X])
    with pytest.raises(SimulationError, match="out-of-bounds: a write"):
        device.launch(text, 2, 64, [X, np.broadcast_to(X.copy(), 128), 1.0], 256)
    with pytest.raises(ws.SpecError, match="holds no AMDGPU code object"):
        device.launch(bytes(100), 1, 64, [])
    with pytest.raises(ws.SpecError, match="is for gfx950, not gfx942"):
        scaled(assembled("gfx950"))


def test_every_missing_instruction_is_named_before_any_runs():
    body = (
        "v_mov_b32 v1, 0\nglobal_store_dword v1, v1, s[4:5]\nv_cubeid_f32 v1, v0, v0, v0\nv_cubema_f32 v1, v0, v0, v0"
    )
    out = np.ones(1, np.uint32)
    with pytest.raises(SimulationError, match=r"(?s)unsupported: .*v_cubeid_f32.*v_cubema_f32"):
        ws.SimulatedDevice("gfx942").launch(make_text(body).encode(), 1, 64, [out])
    assert out[0] == 1
