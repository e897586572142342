"""The family in kernels.toml, bundles, the cache and the machine code."""

import numpy as np
import pytest
import safetensors.numpy

import wavesmith as ws
from quantize.support import assert_is_reference, assert_same_bits, weights
from sim.llvm import skipping_if_unavailable
from wavesmith.bench.bitsandbytes_rocm import quantize_nf4
from wavesmith.cli import main
from wavesmith.compiler import iree
from wavesmith.files import shipped
from wavesmith.isa.summary import summarize
from wavesmith.jit import cache
from wavesmith.ops.quantize import kernels, reference
from wavesmith.runtime.loading import read_bundle
from wavesmith.targets import TARGETS

ENTRIES = {
    "nested": 'format = "nf4"\ndtype = "f16"\nnested = true',
    "own": 'format = "int8"\ndtype = "f32"\nblock_size = 256\ntable = true',
}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    entries = [
        f'[kernels.{op}_{name}]\nop = "{op}"\n{keys}'
        for op in ("quantize", "dequantize")
        for name, keys in ENTRIES.items()
    ]
    (folder / "kernels.toml").write_text("\n".join(entries))
    assert main(["compile", str(folder / "kernels.toml"), "-t", "cpu,gfx1201", "-o", str(folder / "k.wsb"), "-q"]) == 0
    return folder / "k.wsb"


def compile_entry(folder, keys, *options):
    (folder / "k.toml").write_text(f"[kernels.k]\n{keys}")
    return main(["compile", str(folder / "k.toml"), "-q", *map(str, options)])


def test_verify_passes(bundle, capsys):
    assert main(["verify", str(bundle)]) == 0
    assert "8 ok, 0 failed" in capsys.readouterr().out


def test_verify_sees_a_wrong_code(bundle, capsys, monkeypatch):
    right = reference._codes
    monkeypatch.setattr(reference, "_codes", lambda *args: right(*args) ^ 1)
    assert main(["verify", str(bundle), "--device", "cpu"]) == 1
    assert "data is wrong" in capsys.readouterr().out


def test_inspect_names_each_step(bundle, capsys):
    assert main(["inspect", str(bundle)]) == 0
    shown = capsys.readouterr().out
    assert all(word in shown for word in ("quantize_nested", "mean", "nest", "wave_size"))


@pytest.mark.parametrize("device", ["cpu", "sim:gfx1201"])
def test_a_bundle_takes_any_view_with_no_compiler(bundle, device, monkeypatch):
    monkeypatch.setattr(iree, "find_compiler", lambda: None)
    kernels = ws.load(bundle, device)
    x = weights("f16", 64, 3**8).reshape([3] * 8)[(slice(None, None, -2),) * 8].T
    q = ws.Quantized("nf4", 64, x.shape, "f16", *kernels["quantize_nested"](x))
    assert_is_reference(q, x)
    out = np.zeros(x.shape, np.float16).T
    kernels["dequantize_nested"](**q.arrays, count=q.size, out=out)
    assert_same_bits(out.ravel(), reference.dequantize(q.arrays, q.size, q.spec))
    with pytest.raises(ws.ArgumentError, match="takes an array of f16 for x"):
        kernels["quantize_nested"](x.astype(np.float32))


def test_run_goes_there_and_back(bundle, tmp_path):
    x, parts, restored = weights("f16", 64), str(tmp_path / "q.safetensors"), str(tmp_path / "y.npy")
    np.save(tmp_path / "x.npy", x)
    assert main(["run", str(bundle), "quantize_nested", str(tmp_path / "x.npy"), "-o", parts]) == 0
    assert main(["run", str(bundle), "dequantize_nested", parts, f"count={x.size}", "-o", restored]) == 0
    q = ws.Quantized("nf4", 64, x.shape, "f16", **safetensors.numpy.load_file(parts))
    assert_is_reference(q, x)
    assert_same_bits(np.load(restored), reference.dequantize(q.arrays, x.size, q.spec))


@pytest.mark.parametrize("how", ["precompile", "compile --cache"])
def test_a_filled_cache_needs_no_compiler(how, tmp_path, monkeypatch):
    monkeypatch.setenv("WAVESMITH_CACHE", str(tmp_path))
    kernels.quantizer.cache_clear(), kernels.dequantizer.cache_clear()
    x = weights("f16", 64, 40 * 50).reshape(40, 50).T
    if how == "precompile":
        ws.quantize.precompile("gfx1100", x, "fp4")
    else:
        assert (
            compile_entry(tmp_path, 'op = "quantize"\nformat = "fp4"\ndtype = "f16"', "-t", "gfx1100", "--cache") == 0
        )
    monkeypatch.setattr(cache, "_in_memory", {})
    monkeypatch.setattr(iree, "find_compiler", lambda: None)
    assert_is_reference(ws.quantize(x, "fp4", device="sim:gfx1100"), x)
    with pytest.raises(ws.CompileError, match="is not in the cache"):
        ws.quantize(x, "nf4", device="sim:gfx1100")


@pytest.mark.parametrize("target, options", [("gfx942", []), ("cuda", []), ("gfx1201", ["--set", "wave_size=64"])])
def test_loads_are_16_bytes_and_stores_are_packed(target, options, tmp_path):
    entry = 'op = "quantize"\nformat = "nf4"\ndtype = "bf16"'
    assert compile_entry(tmp_path, entry, "-t", target, "-o", tmp_path / "k.wsb", *options) == 0
    compiled = read_bundle(tmp_path / "k.wsb")
    code = summarize(compiled.assembly(compiled.manifest.modules[0]), TARGETS[target])["quantize"]
    assert max(load.width for load in code.loads) == 16 and max(store.width for store in code.stores) >= 8
    assert code.wave_size == (None if target == "cuda" else 64) and not code.scratch_bytes


def test_a_lone_vmfb_runs(tmp_path):
    assert (
        compile_entry(
            tmp_path, 'op = "quantize"\nformat = "mxfp4"\ndtype = "f32"', "-t", "cpu", "-o", tmp_path / "k.vmfb"
        )
        == 0
    )
    x = weights("f32", 32)
    assert_is_reference(ws.Quantized("mxfp4", 32, x.shape, "f32", *ws.load(tmp_path / "k.vmfb")["k"](x)), x)


@pytest.mark.parametrize(
    "old, new, complaint",
    [
        ("[$THREADS, 1, 1]", "[128, 1, 1]", "128 threads in a workgroup, not 256"),
        ("subgroup_size = $WAVE", "subgroup_size = 64", "64 lanes in a wave, not 32"),
        ('transform.annotate %loads "nontemporal"', 'transform.annotate %loads "ignored"', "loads are not nontemporal"),
    ],
)
def test_a_schedule_that_did_not_take_is_an_error(old, new, complaint, tmp_path):
    (tmp_path / "script.mlir").write_text(shipped("transforms/quantize.mlir").read_text().replace(old, new))
    with pytest.raises(ws.CompileError, match=complaint):
        options = {"schedule": {"nontemporal_loads": True}, "transform": tmp_path / "script.mlir"}
        ws.quantize.precompile("gfx1201", np.ones(1, np.float32), **options)


def test_a_bad_entry_is_named(tmp_path, capsys):
    assert compile_entry(tmp_path, 'op = "quantize"\nformat = "nf4"', "-t", "cpu", "--cache") == 1
    assert "missing required field `dtype`" in capsys.readouterr().err


@pytest.mark.parametrize("chip", ["gfx942", "gfx1201"])
def test_one_pass_and_under_half_the_instructions_of_bitsandbytes(chip):
    x, device = np.random.default_rng(0).standard_normal(2**14).astype(np.float16), ws.SimulatedDevice(chip)
    q = ws.quantize(x, "nf4", 64, device=device)
    ((_, ours),) = device.launches
    assert x.nbytes <= ours.bytes_loaded < 1.01 * x.nbytes and ours.bytes_stored == q.data.nbytes + q.absmax.nbytes
    with skipping_if_unavailable():
        data, _, theirs = quantize_nf4(x, 64, device.target)
    assert_same_bits(q.data.ravel(), data)
    ours, theirs = (each.total_instructions - each.instructions["wait"] for each in (ours, theirs))
    assert ours <= theirs / 2
