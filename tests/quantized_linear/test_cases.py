"""Views, edges and special values."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import wavesmith as ws
from quantize.support import TYPES, to_numpy, to_torch
from quantized_linear.support import exact_case, linear, plain, put, quantized
from wavesmith.compiler import iree
from wavesmith.ops.quantized_linear.reference import wrong_elements
from wavesmith.ops.quantized_linear.spec import Spec

BF16 = TYPES["bf16"]
SPEC = Spec.from_entry({"format": "nf4", "dtype": "bf16"})


def exact_layer(shape, n):
    inputs, q = exact_case(SPEC, shape, n, np.random.default_rng(0))
    return inputs["x"], q


def assert_is_product(found, x, q):
    np.testing.assert_array_equal(found.astype("f4"), (x.astype("f8") @ plain(q).T).astype(BF16).astype("f4"))


def test_the_fused_product_is_that_of_dequantizing_first(place):
    q = quantized(np.array([[1.0], [-2.0]]).repeat(64, axis=1))
    assert linear(place, np.ones((8, 64), BF16), q).tolist() == [[64, -128]] * 8


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[0, 0, :64],
        lambda x: x[..., :64],
        lambda x: x[:, -1:, 64:128],
        lambda x: x[::2, 1:4, :64],
        lambda x: x[..., 1:65],
        lambda x: x[..., ::3],
        lambda x: x.view(192, 20)[:64].T,
        lambda x: x[:1, :1, :64].expand(2, 700, 64),
        lambda x: x.view(2, 2, 5, 3, 64).permute(3, 1, 0, 2, 4)[..., :2, :],
    ],
    ids=["vector", "padded", "last token", "batches", "misaligned", "strided", "transposed", "repeated", "permuted"],
)
def test_any_view_of_x(place, view):
    whole, q = exact_layer((4, 5, 192), 1)[0], exact_layer((1, 64), 21)[1]
    x = view(put(place, whole))
    assert_is_product(to_numpy(place.call(ws.linear, x, put(place, q))), to_numpy(x), q)


def test_weights_at_any_address(place):
    x, q = exact_layer((3, 64), 21)
    shifted = {name: put(place, np.pad(array.ravel(), (1, 0)))[1:] for name, array in q.arrays.items()}
    assert_is_product(to_numpy(place.call(ws.linear, put(place, x), replace(q, **shifted))), x, q)


@pytest.mark.full
def test_nvfp4s_scales_may_be_at_an_odd_address(place):
    spec = Spec.from_entry({"format": "nvfp4", "dtype": "bf16"})
    inputs, q = exact_case(spec, (3, 64), 21, np.random.default_rng(0))
    shifted = put(place, np.pad(q.absmax.ravel(), (1, 0)))[1:]
    found = place.call(ws.linear, put(place, inputs["x"]), replace(put(place, q), absmax=shifted))
    assert not wrong_elements(spec, inputs, to_numpy(found)).any()


@pytest.mark.parametrize("m", [3, 600])
def test_out_may_be_a_view_or_x_itself(place, m):
    x, q = exact_layer((m, 64), 64)
    room, same = put(place, np.full((130, m), 7, BF16)), put(place, x)
    place.call(ws.linear, same, put(place, q), out=room[1:129:2].T)
    place.call(ws.linear, same, put(place, q), out=same)
    assert_is_product(to_numpy(room)[1:129:2].T, x, q)
    assert_is_product(to_numpy(same), x, q)
    assert (room[::2] == 7).all()


@pytest.mark.parametrize("m, n, k", [(0, 5, 64), (3, 0, 64), (3, 5, 0), (1, 1, 1)])
def test_empty_and_smallest_products(place, m, n, k):
    x, q = exact_layer((m, k), n)
    found = linear(place, x, q)
    assert found.shape == (m, n)
    assert_is_product(found, x, q)


@pytest.mark.parametrize("m, k", [(2, 192), (13, 192), (170, 192), (600, 192), (13, 77), (600, 77)])
def test_infinity_and_nan_stay_in_their_row_and_column(place, m, k):
    """The last values of a row are the ones that a step past the end of K loads again."""
    q, x = quantized(np.ones((70, k))), np.ones((m, k), BF16)
    x[0, -1] = np.inf
    q.absmax[-1] = np.array(-1, np.int32).view(np.float32)
    expected = np.full((m, 70), float(k))
    expected[0], expected[:, -1] = np.inf, np.nan
    np.testing.assert_array_equal(linear(place, x, q).astype("f8"), expected)


def test_no_count_of_rows_compiles_again(place, monkeypatch):
    x, q = exact_layer((3000, 64), 9)
    linear(place, x[:1], q)
    monkeypatch.setattr(iree.Workspace, "run", lambda *_: pytest.fail("it compiled again"))
    for m in (2, 11, 100, 3000):
        assert_is_product(linear(place, x[:m], q), x[:m], q)


@pytest.mark.full
def test_weights_beyond_2_to_the_32(place):
    n, k = 2**20 + 5, 4096
    data, absmax = np.zeros(n * k // 2, np.uint8), np.zeros(n * k // 64, np.float32)
    data[-k // 2 :], absmax[-k // 64 :] = 0xFF, 2
    q = ws.Quantized("nf4", 64, (n, k), "bf16", *(place.put(torch.from_numpy(each)) for each in (data, absmax)))
    x = put(place, np.ones((1, k), BF16))
    if place.is_simulated:
        found = ws.linear(x, q, device=ws.SimulatedDevice(place.name[4:], workgroups=(-1,)))
    else:
        found = place.call(ws.linear, x, q)
    assert found[0, -5:].tolist() == [0, 0, 0, 0, 2 * k]


@pytest.mark.gpu
def test_a_captured_call_replays_on_new_values(real_place):
    x, q = exact_layer((600, 64), 45)
    held, weights = put(real_place, np.zeros_like(x)), put(real_place, q)
    real_place.call(ws.linear, held[:1], weights)
    real_place.require_gpu()
    graph, counts = torch.cuda.CUDAGraph(), (1, 16, 600)
    with torch.cuda.graph(graph):  # two of the three kernels have never run
        results = [ws.linear(held[:m], weights) for m in counts]
    held.copy_(to_torch(x))
    graph.replay()
    for m, result in zip(counts, results, strict=True):
        assert_is_product(to_numpy(result), x[:m], q)


@pytest.mark.gpu
def test_host_arrays_run_on_a_gpu_by_either_launcher(real_place):
    x, q = exact_layer((5, 64), 45)
    real_place.call(ws.linear, x, q)
    real_place.require_gpu()
    for launcher in ("iree", "plan"):
        assert_is_product(real_place.call(ws.linear, x, q, launcher=launcher), x, q)
