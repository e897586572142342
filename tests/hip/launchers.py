"""The C launchers, through the stand-in library into the simulator. test_hip.py gives these their own process."""

import ctypes
import os
import re
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import pytest

import wavesmith as ws
from building import ROOT
from hip.stand_in import StandIn
from launching_from_c import SAMPLE, cc, export, sample_kernels
from wavesmith.cli import main
from wavesmith.ops.experts.checks import sample_inputs
from wavesmith.ops.experts.reference import wrong_rows
from wavesmith.ops.experts.spec import Spec
from wavesmith.runtime.loading import read_bundle

NULL, BAD_SIZE, TOO_LARGE, BAD_SCALAR, MISALIGNED, OVERLAP, SCRATCH = range(-1, -8, -1)
SMALL = {"tile_m": 32, "tile_n": 32, "waves_m": 1, "waves_n": 1}
THIN = {"from": 0, "tile_m": 16, "tile_n": 64, "tile_k": 128, "waves_m": 1, "waves_n": 4, "stages": 1}
KERNELS = {
    "biased": {"expr": "x * item + bias", "dtype": "f32", "broadcast": {"bias": "row", "item": "item"}},
    "int": {"expr": "x // (for_ * 2 - 1)", "dtype": "i8", "scalars": {"for_": "int"}},
    "where": {"op": "nonzero", "dtype": "f32", "axes": 2},
    "nest": {"op": "quantize", "format": "nf4", "dtype": "f32", "nested": True},
    "expand": {"op": "dequantize", "format": "nf4", "dtype": "f32", "nested": True},
    "layer": {"op": "quantized_linear", "format": "nf4", "dtype": "f16", "nested": True},
    "experts": {"op": "moe", "format": "int4", "block_size": 32, "dtype": "f16", "k": 1, "schedule": {"tiles": [THIN]}},
    "attend": {"op": "attention", "dtype": "f16", "size": 32, "causal": True},
    "norm": {
        "op": "rowwise",
        "expr": "x / sum(abs(x)) * w, amax(x)",
        "dtype": "f32",
        "broadcast": {"w": "row"},
        "widths": [64],
    },
    "split": {"op": "matmul", "dtype": "f32", "schedule": SMALL | {"split_k": 2}},
}
TYPES = {"double": ctypes.c_double, "int64_t": ctypes.c_int64}
RANDOM = np.random.default_rng(0)


class Launchers:
    """Calls take NumPy arrays, which get the results too."""

    def __init__(self, folder):
        self.hip, self.folder = StandIn(os.environ["HIP_STAND_IN"]), folder
        sources = export(folder, sample_kernels() | KERNELS, "gfx942")
        kept = ROOT / "tests" / "data" / "format2" / "weighted.wsb"
        assert main(["export", str(kept), "-t", "gfx942", "-o", str(folder / "c")]) == 0
        sources += [SAMPLE, folder / "c" / "weighted.gfx942.c", os.environ["HIP_STAND_IN"]]
        self.library = ctypes.CDLL(cc(folder / "k.so", "-shared", "-fPIC", "-I", folder / "c", *sources))
        self.kernels = {**ws.load(folder / "k.wsb", "hip:0")}
        for path in (folder / "k.wsb", kept):
            self.hip.knows(read_bundle(path))

    def typed(self, name, values):
        header = (self.folder / "c" / f"{name}.h").read_text()
        declared = re.search(r"_scratch_bytes\((.*), size_t", header)[1].split(", ")
        return [TYPES.get(text.rpartition(" ")[0], c_void_p)(each) for text, each in zip(declared, values, strict=True)]

    def room(self, length):
        return self.hip.array(np.zeros(length, np.uint8)).memory.ctypes.data if length else None

    def status(self, name, *values, missing=0):
        arguments, length = self.typed(name, values), c_size_t()
        status = getattr(self.library, f"wavesmith_{name}_scratch_bytes")(*arguments, byref(length))
        scratch = c_void_p(self.room(length.value)), c_size_t(length.value - missing)
        return status or getattr(self.library, f"wavesmith_{name}")(None, *arguments, *scratch)

    def __call__(self, name, *values):
        held = [self.hip.array(each).memory if isinstance(each, np.ndarray) else each for each in values]
        assert self.status(name, *(each.ctypes.data if isinstance(each, np.ndarray) else each for each in held)) == 0
        for value, copy in zip(values, held, strict=True):
            if isinstance(value, np.ndarray):
                value[...] = copy


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return Launchers(tmp_path_factory.mktemp("c"))


@pytest.fixture
def c(built):
    built.hip.launches.clear()
    yield built
    assert built.hip.error is None
    assert built.hip.take_breach() == ""


def integers(*shape, dtype=np.float32):
    return RANDOM.integers(-3, 4, shape).astype(dtype)


def test_several_threads_may_make_the_first_call(c):
    xs = [integers(3000 + n) for n in range(8)]
    outs = [np.empty_like(x) for x in xs]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda x, out: c("saxpy", 0.5, x, x, out, x.size), xs, outs))
    assert all((out == 1.5 * x).all() for x, out in zip(xs, outs, strict=True))


def test_the_sample(c, capfd):
    assert c.library.main() == 0
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out.count(" ok\n") == 5


def launched(c):
    found = [(each.name, each.sizes) for each in c.hip.launches]
    c.hip.launches.clear()
    return sorted(found)


@pytest.mark.parametrize("columns", [256, 259])
def test_rows_take_the_launches_that_python_makes(c, columns):
    x, item, bias = integers(9, columns), integers(), integers(columns)
    c("biased", x, item, bias, out := np.empty_like(x), 9, columns)
    ours = launched(c)
    assert (out == x * item + bias).all()
    c.kernels["biased"](x, item, bias)
    theirs = launched(c)
    assert ours == theirs and len(ours) == 1 + (columns % 4 > 0)


@pytest.mark.parametrize("rows, columns", [(9, 61), (2, 0), (0, 8), (1, 40_000)])
def test_a_reduction_takes_the_launches_that_python_makes(c, rows, columns):
    x, w, largest = integers(rows, columns), integers(columns), np.zeros((rows, 1), np.float32)
    c("norm", x, w, out := np.empty_like(x), largest, rows, columns)
    ours = launched(c)
    np.testing.assert_allclose(out, x / abs(x).sum(1, keepdims=True) * w, rtol=1e-6)
    assert (largest == x.max(1, keepdims=True, initial=-np.inf)).all()
    c.kernels["norm"](x, w)
    assert ours == launched(c) or not columns  # NumPy gives an empty array other strides


def test_scalars_are_worked_out_as_python_would(c):
    x = integers(100, dtype=np.int8) * 30
    c("int", x, -3, out := np.empty_like(x), x.size)
    assert (out == x // -7).all()
    assert {c.status("int", c.room(100), n, c.room(100), 100) for n in (2**40, 2**63 - 1)} == {BAD_SCALAR}


def test_coordinates_with_too_little_room(c):
    x, out, count = integers(37, 90), np.zeros((1000, 2), np.int64), np.zeros((), np.int64)
    c("where", x, out, count, 37, 90, 1000)
    assert count == np.count_nonzero(x) and (out == np.argwhere(x)[:1000]).all()


def test_nested_scales_there_and_back_and_in_a_layer(c):
    w, x = RANDOM.standard_normal((70, 256), np.float32), integers(3, 256, dtype=np.float16)
    expected = c.kernels["nest"](w)
    theirs, parts = launched(c), [np.zeros_like(each) for each in expected]
    c("nest", w, *parts, w.size)
    assert launched(c) == theirs and all((a == b).all() for a, b in zip(parts, expected, strict=True))
    c("expand", *parts, w.size, restored := np.empty(w.size, np.float32))
    assert (restored == c.kernels["expand"](*parts, w.size)).all()
    c("layer", x, None, *parts, 70, out := np.empty((3, 70), np.float16), 3, 256)
    assert (out == c.kernels["layer"](x, *parts, 70)).all() and out.any()


def test_a_layer_of_experts(c):
    spec = Spec.from_entry("moe", KERNELS["experts"])
    inputs = sample_inputs(spec, (3, 40, 34), [[0, 2], [2, 7], [1, 0]], 3, RANDOM)
    c("experts", *(inputs[name] for name in spec.names), out := np.empty_like(inputs["x"]), 3, 40, 2)
    assert not wrong_rows(spec, inputs, out).any()


def test_attention_with_split_keys(c):
    q, k, v = (
        RANDOM.standard_normal((2, heads, length, 32)).astype(np.float16)
        for heads, length in ((4, 1), (2, 150), (2, 150))
    )
    c("attend", q, k, v, 0.2, out := np.empty_like(q), 2, 4, 1, 2, 150)
    assert (out == c.kernels["attend"](q, k, v, 0.2)).all() and out.any()


def test_batches_share_a_transposed_factor_and_k_is_split(c):
    a, w, out = integers(2, 33, 200), integers(36, 200), np.empty((2, 33, 36), np.float32)
    c("split", a, None, w, np.array([0, 1, 200]), out, 2, 33, 200, 36)
    assert (out == a @ w.T).all()
    c("split", a, None, np.stack([w.T, w.T]), None, out := np.empty_like(out), 2, 33, 200, 36)
    assert (out == a @ w.T).all() and launched(c)[-1][0].endswith("_finish")


def test_a_program_of_format_2_with_weights(c):
    x, scale = integers(5, 12), integers(12)
    c.library.wavesmith_weighted_weights_bytes.restype = c_size_t
    weights = c.room(c.library.wavesmith_weighted_weights_bytes())
    assert c.library.wavesmith_weighted_set_up(None, c_void_p(weights), None) == NULL
    assert c.library.wavesmith_weighted_set_up(None, c_void_p(weights), (c_void_p * 1)(scale.ctypes.data)) == 0
    c("weighted", x, x.ravel().copy(), out := np.empty(60, np.float32), 5, 60, 60, weights)
    kept = ws.load(Path(ROOT, "tests/data/format2/weighted.wsb"), "sim:gfx942", {"scale": scale})
    assert (out == kept["weighted"](x, x.ravel())).all() and out.any()
    memory = [c.room(256) for _ in range(3)]
    assert {c.status("weighted", *memory, *sizes, weights) for sizes in ((5, 59, 60), (5, 60, 59))} == {BAD_SIZE}


def test_bad_calls_give_their_codes_and_launch_nothing(c):
    x, y, count = (c.room(4096) for _ in range(3))
    assert c.status("saxpy", 1, x, None, y, 10) == NULL
    assert c.status("saxpy", 1, x, x, y, -1) == BAD_SIZE
    assert c.status("saxpy", 1, x, x, y, 2**62) == TOO_LARGE
    assert c.status("saxpy", 1, x + 1, x, y, 10) == MISALIGNED
    assert c.status("saxpy", 1, x, x, x + 4, 10) == OVERLAP
    assert c.status("keep_above", x, 0, x, count, 10, 10) == OVERLAP
    assert c.status("keep_above", x, 0, y, count, 10, 10, missing=1) == SCRATCH
    assert c.status("my_op", x + 4, x, y, count, 2, 2, None) == MISALIGNED
    assert c.status("split", x, None, x, None, y, 2**16, 1, 1, 1) == TOO_LARGE
    assert c.status("saxpy", 1, None, None, None, 0) == 0
    assert c.hip.launches == []
    assert c.status("saxpy", 1, x, x, x, 10) == 0 and len(c.hip.launches) == 1


def test_a_long_array_is_split_between_launches(c):
    with c.hip.capture(stream := c.hip.stream(0)):  # so that nothing runs
        arguments = c.typed("saxpy", [1, 2**40, 2**40, 2**41, 2**31 + 6])
        assert c.library.wavesmith_saxpy(c_void_p(stream), *arguments, None, c_size_t(0)) == 0
    starts = [each.pointers[0] - 2**40 for each in c.hip.launches]
    lengths = [each.constants[2] for each in c.hip.launches]
    assert sum(lengths) == 2**31 + 6 and max(lengths) <= 2**30
    assert starts == [4 * sum(lengths[:n]) for n in range(len(lengths))]
