"""Shapes, views, out=, large arrays and bad arguments."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import wavesmith as ws
from quantize.support import (
    assert_is_reference,
    assert_same_bits,
    check_round_trip,
    dequantize,
    mapped,
    quantize,
    to_numpy,
    to_torch,
    weights,
)
from wavesmith.bundle.conventions import flat
from wavesmith.dtypes import BY_LONG_NAME
from wavesmith.ops.kernel_list import read_entry
from wavesmith.ops.quantize import kernels
from wavesmith.runtime.arrays import empty_on_host
from wavesmith.runtime.loading import Kernels
from wavesmith.targets import Target


def test_the_block_is_not_tied_to_the_wave(every_place):
    x = np.float32([1, -4, 2]).repeat(32)
    q = quantize(every_place, x, "nf4", 32)
    assert (q.absmax.tolist(), q.data.tobytes().hex()) == ([1, 4, 2], "ff" * 16 + "00" * 16 + "ff" * 16)
    assert quantize(every_place, x, "nf4", 64).absmax.tolist() == [4, 2]


def test_nothing_is_stored_past_the_last_scale(every_place):
    x, absmax, data = map(
        every_place.put,
        (torch.tensor([1.0, 2, 4]).repeat_interleave(64), torch.full((99,), 7.0), torch.zeros(999).byte()),
    )
    every_place.call(ws.quantize, x, "nf4", 64, out=ws.Quantized("nf4", 64, (192,), "f32", data[:96], absmax[:3]))
    assert absmax.tolist() == [1, 2, 4] + [7] * 96
    assert data.tolist() == [255] * 96 + [0] * 903


@pytest.mark.parametrize("nested", [False, True])
def test_a_shape_is_kept(place, nested):
    for shape in [(130,), (3,), (), (0,), (4, 0, 2), (1, 1, 7), (5, 3, 11)]:
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        q, restored = check_round_trip(place, x, "nf4", 64, nested=nested)
        assert q.shape == restored.shape == shape


@pytest.mark.parametrize("name, dtype", [("nf4", "bf16"), ("nf4", "f32"), ("int8", "f16")])
def test_every_length_around_a_run_and_a_tile(place, name, dtype):
    for length in [
        1,
        2,
        3,
        7,
        8,
        9,
        15,
        17,
        31,
        33,
        63,
        65,
        *(tile + more for tile in (4096, 8192, 65536) for more in (-1, 0, 1)),
    ]:
        check_round_trip(place, weights(dtype, 64, length), name, 64)


VIEWS = {
    "misaligned": lambda t: t.view(-1)[1:-2],
    "transposed": lambda t: t.T,
    "stepped": lambda t: t[1::2, 3::5],
    "expanded": lambda t: t[:1].expand(9, -1),
    "seven dimensions": lambda t: t.view(-1)[:2187].view([3] * 7)[(slice(2),) * 7].permute(6, 4, 5, 0, 2, 1, 3),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_is_quantized_in_row_major_order(place, view):
    x = view(to_torch(weights("bf16", 64, 50 * 70)).view(50, 70))
    assert_is_reference(mapped(to_numpy, place.call(ws.quantize, place.put(x), "nf4", 64)), to_numpy(x))


@pytest.mark.parametrize("view", [VIEWS[name] for name in ("misaligned", "transposed", "stepped")])
def test_dequantizing_into_a_view_touches_nothing_else(place, view):
    room, expected = place.put(torch.full((50, 70), 7.0)), torch.full((50, 70), 7.0)
    q = quantize(place, weights("f32", 64, view(room).numel()).reshape(view(room).shape), "nf4", 64)
    view(expected)[...] = to_torch(dequantize(place, q))
    out = view(room)
    assert place.call(ws.dequantize, mapped(lambda array: place.put(to_torch(array)), q), out=out) is out
    assert torch.equal(room.cpu(), expected)


@pytest.mark.parametrize("step", [1, 2])
def test_quantized_arrays_may_be_views(place, step):
    x = weights("bf16", 64)
    expected = quantize(place, x, "nf4", 64, nested=True)
    out = mapped(lambda a: place.put(to_torch(np.zeros(a.size * step + 1, a.dtype)))[1::step], expected)
    q = place.call(ws.quantize, place.put(to_torch(x)), "nf4", 64, nested=True, out=out)
    assert q.data is out.data
    for name, array in expected.arrays.items():
        assert_same_bits(to_numpy(out.arrays[name]), array.ravel())
    assert_same_bits(to_numpy(place.call(ws.dequantize, out)), dequantize(place, expected))


def test_every_array_may_be_misaligned_where_vectors_may_not(tmp_path, monkeypatch):
    """CUDA's rule, applied to the CPU. Nested scales are stored as vectors too."""
    monkeypatch.setenv("WAVESMITH_CACHE", str(tmp_path))
    kernels.quantizer.cache_clear(), kernels.dequantizer.cache_clear()
    monkeypatch.setattr(Target, "needs_aligned_vectors", True)

    def misaligned(array):
        room = empty_on_host(BY_LONG_NAME[array.dtype.name], (array.size + 1,))
        room[1:] = array.ravel()
        return room[1:].reshape(array.shape)

    x = weights("f32", 64)
    aligned = ws.quantize(x, nested=True)
    q = ws.quantize(misaligned(x), nested=True, out=mapped(lambda array: misaligned(np.zeros_like(array)), aligned))
    assert_is_reference(q, x)
    assert_same_bits(ws.dequantize(q, out=misaligned(x)), ws.dequantize(aligned))


def test_a_result_may_overwrite_its_input(place):
    values = weights("f32", 64, 64 * 3000)
    x = place.put(to_torch(values))
    out = ws.Quantized("nf4", 64, x.shape, "f32", x.view(torch.uint8)[-96000:].view(-1, 1), x[:3000])
    assert_is_reference(mapped(to_numpy, place.call(ws.quantize, x, "nf4", 64, out=out)), values)


def test_odd_numpy_arrays():
    x = weights("f32", 64)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1)
    for odd in (x[::-1].copy()[::-1], x.astype(">f4"), unaligned, np.frombuffer(x.tobytes(), np.float32)):
        assert_is_reference(ws.quantize(odd), x)


def test_any_dlpack_array_serves(place):
    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    x = weights("f32", 64)
    out = mapped(lambda array: place.put(to_torch(np.zeros_like(array))), quantize(place, x, nested=True))
    place.call(ws.quantize, Foreign(place.put(to_torch(x))), nested=True, out=mapped(Foreign, out))
    assert_is_reference(mapped(to_numpy, out), x)


@pytest.mark.parametrize("dtype", [torch.float16, np.float16, "f16", np.dtype("float16")])
def test_dequantize_rounds_once_to_any_type(dtype):
    q = ws.quantize(weights("f32", 64))
    assert_same_bits(ws.dequantize(q, dtype=dtype), ws.dequantize(q).astype(np.float16))


@pytest.mark.parametrize("launcher", ["iree", "plan"])
@pytest.mark.parametrize("is_on_host", [False, True])
def test_both_launchers_on_a_gpu(real_place, launcher, is_on_host):
    x = weights("bf16", 64, 64 * 5000 + 1)
    expected, values = check_round_trip(real_place, x, nested=True)
    real_place.require_gpu()
    tensor = to_torch(x) if is_on_host else real_place.put(to_torch(x))
    q = real_place.call(ws.quantize, tensor, nested=True, launcher=launcher)
    assert_same_bits(to_numpy(q.absmax), expected.absmax)
    assert_same_bits(to_numpy(real_place.call(ws.dequantize, q, launcher=launcher)), values)


def test_it_can_be_captured_in_a_graph(real_place):
    x = weights("bf16", 64, 64 * 5000)
    _, values = check_round_trip(real_place, x, nested=True)
    real_place.require_gpu()
    tensor, graph = torch.zeros(x.size, dtype=torch.bfloat16, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        restored = ws.dequantize(ws.quantize(tensor, nested=True))
    tensor.copy_(to_torch(x))
    graph.replay()
    assert_same_bits(to_numpy(restored), values)


def test_a_long_array_is_split_between_launches(monkeypatch):
    monkeypatch.setattr(flat, "MAX_ELEMENTS", 32 * 256 * 2)
    x, device = weights("f16", 32, 32 * 256 * 5 + 77), ws.SimulatedDevice("gfx942")
    entry = {"op": "quantize", "format": "fp4", "dtype": "f16", "block_size": 32, "nested": True}
    parts = Kernels(read_entry("k", entry).build(device.target), device)["k"](x)
    assert [name for name, _ in device.launches].count("quantize") == 3
    assert_is_reference(ws.Quantized("fp4", 32, x.shape, "f16", *parts), x)


@pytest.mark.full
def test_past_two_to_the_31_elements(real_place):
    check_round_trip(real_place, weights("bf16", 64), "nf4", 64)
    x = torch.zeros(2**31 + 67, dtype=torch.bfloat16, device="cuda" if real_place.is_gpu else "cpu")
    x[2**30], x[-1] = 3, -5
    q = real_place.call(ws.quantize, x, "nf4", 64)
    assert q.absmax.nonzero().ravel().tolist() == [2**24, 2**25 + 1] and q.absmax[[2**24, -1]].tolist() == [3, 5]
    real_place.call(ws.dequantize, q, out=x.fill_(1))
    assert (x[2**30].item(), x[-1].item(), sum(part.count_nonzero().item() for part in x.split(2**27))) == (3, -5, 2)


X = np.ones(100, np.float32)
Q = ws.Quantized("nf4", 64, (100,), "f32", np.zeros((50, 1), np.uint8), np.ones(2, np.float32))
REFUSALS = {
    "did you mean nf4": lambda: ws.quantize(X, "nf5"),
    "power of two from 32 to 4096, not 48": lambda: ws.quantize(X, "nf4", 48),
    "not 64.0": lambda: ws.quantize(X, "nf4", 64.0),
    "always has blocks of 32": lambda: ws.quantize(X, "mxfp4", 64),
    "cannot be nested": lambda: ws.quantize(X, "mxfp8", nested=True),
    "not f64": lambda: ws.quantize(X.astype("f8")),
    "not i32": lambda: ws.dequantize(Q, dtype="i32"),
    "not list": lambda: ws.quantize([1.0]),
    "not a number": lambda: ws.quantize(1.0),
    "requires grad": lambda: ws.quantize(torch.ones(3, requires_grad=True)),
    "only int8 takes a table": lambda: ws.quantize(X, "nf4", table=X),
    "256,. for table": lambda: ws.quantize(X, "int8", table=X),
    "ascending": lambda: ws.quantize(X, "int8", table=np.linspace(1, -1, 256, dtype="f4")),
    "takes a Quantized, not ndarray": lambda: ws.dequantize(X),
    "out= takes a Quantized": lambda: ws.quantize(X, out=X),
    "cannot take": lambda: ws.quantize(X, "fp4", out=Q),
    "takes 2 elements for absmax": lambda: ws.dequantize(replace(Q, absmax=Q.absmax[:1])),
    "takes 51 elements for data": lambda: ws.dequantize(replace(Q, shape=(101,))),
    "takes 100 elements for out": lambda: ws.dequantize(Q, out=np.ones(101, "f4")),
    "read-only": lambda: ws.dequantize(Q, out=np.broadcast_to(X, (100,))),
    "share memory": lambda: ws.quantize(X, out=replace(Q, absmax=Q.data.ravel()[:8].view("f4"))),
    "need both": lambda: replace(Q, nested_absmax=X),
    "tuple of sizes": lambda: replace(Q, shape=(-1,)),
    "stream= is for": lambda: ws.quantize(X, stream=0),
    "wave_size must be 64 on gfx942": lambda: ws.quantize(X, device="sim:gfx942", schedule={"wave_size": 32}),
    "threads = 96": lambda: ws.quantize(X, device="sim:gfx1201", schedule={"threads": 96}),
    "for AMD targets": lambda: ws.quantize(X, schedule={"nontemporal_loads": True}),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_arguments_are_named(message):
    with pytest.raises(ws.WavesmithError, match=message) as caught:
        REFUSALS[message]()
    assert "\n" not in str(caught.value)
