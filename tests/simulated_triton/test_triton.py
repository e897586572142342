"""Unmodified Triton kernels in the simulator, beside PyTorch."""

import inspect

import pytest
import torch
from torch.nn import functional

triton = pytest.importorskip("triton")

from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

from conftest import MAIN_TARGETS  # noqa: E402
from simulated_triton import kernels  # noqa: E402
from wavesmith.sim import SimulationError  # noqa: E402
from wavesmith.triton import simulate  # noqa: E402


@pytest.fixture(params=MAIN_TARGETS)
def chip(request):
    torch.manual_seed(0)
    with simulate(request.param) as device:
        yield device


def types(*usual, more=()):
    return pytest.mark.parametrize(
        "dtype", [*usual, *(pytest.param(each, marks=pytest.mark.full) for each in more)], ids=str
    )


@types(torch.float32, more=(torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.uint8))
def test_add(chip, dtype):
    x, y, out = (torch.randn(3, 3001) * 20).to(dtype)
    kernels.add[(3,)](x, y, out, 3001, BLOCK=1024)
    assert torch.equal(out, x + y)
    assert chip.launches[0][1].bytes_stored == out.nbytes


def test_a_missing_mask_is_reported_with_its_source_line(chip):
    lines, first = inspect.getsourcelines(kernels.add_without_a_mask.fn)
    number = first + next(n for n, line in enumerate(lines) if "the fault" in line)
    with pytest.raises(SimulationError, match=rf"out-of-bounds: a read .* of 'y'.* kernels\.py:{number}\b"):
        kernels.add_without_a_mask[(3,)](*(torch.ones(3001) for _ in range(3)), 3001, BLOCK=1024)


@types(torch.float32, more=(torch.bfloat16,))
def test_softmax(chip, dtype):
    x, out = torch.randn(2, 9, 781).to(dtype)
    kernels.softmax[(4,)](x, out, 9, 781, BLOCK=1024)
    torch.testing.assert_close(out, x.softmax(-1))


@types(torch.float16, more=(torch.float32, torch.bfloat16))
def test_layer_norm(chip, dtype):
    (x, out), (weight, bias) = torch.randn(2, 5, 1200).to(dtype), torch.randn(2, 1200).to(dtype)
    kernels.layer_norm[(5,)](x, weight, bias, out, 1200, 1e-5, BLOCK=512)
    torch.testing.assert_close(out, functional.layer_norm(x.float(), (1200,), weight.float(), bias.float()).to(dtype))


@pytest.mark.parametrize("is_transposed", [False, pytest.param(True, marks=pytest.mark.full)])
@types(torch.bfloat16, more=(torch.float16, torch.float32, torch.int8, torch.float8_e4m3fn, torch.float8_e5m2))
def test_matmul(chip, dtype, is_transposed):
    a, b = (torch.randint(-4, 5, shape).to(dtype) for shape in ((80, 208), (208, 112)))
    b, out = b.T.contiguous().T if is_transposed else b, torch.empty(80, 112)
    kernels.matmul[2, 2](a, b, out, 80, 112, 208, *b.stride(), 64, 64, 64 // (1 + (dtype == torch.float32)))
    assert torch.equal(out, a.float() @ b.float())


@types(torch.float16, more=(torch.bfloat16,))
def test_flash_attention(chip, dtype):
    q, k, v, out = torch.randn(4, 2, 100, 32).to(dtype)
    kernels.causal_attention[2, 2](q, k, v, out, 100, 32**-0.5, SIZE=32, ROWS=64, KEYS=32)
    expected = functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True)
    torch.testing.assert_close(out.double(), expected, rtol=0, atol=4 * torch.finfo(dtype).eps)


@types(torch.bfloat16, more=(torch.float32, torch.float16, torch.int32, torch.float64))
def test_atomics(chip, dtype):
    x, buckets = torch.randint(-8, 9, (20, 512)).to(dtype), torch.randint(3, (20,))
    sums, largest = torch.zeros(3, 512, dtype=dtype), torch.full((3,), -99.0)
    kernels.add_rows_atomically[(20,)](x, buckets, sums, largest, WIDTH=512)
    assert torch.equal(sums, torch.zeros_like(sums).index_add(0, buckets, x))
    assert largest.tolist() == [x[buckets == each].max() for each in range(3)]


def test_a_lock(chip):
    x, sums = torch.randint(9, (6, 256)).float(), torch.zeros(256)
    kernels.add_rows_under_a_lock[(6,)](x, sums, torch.zeros(1, dtype=torch.int32), WIDTH=256)
    assert torch.equal(sums, x.sum(0))


@pytest.mark.parametrize(
    "small", [torch.float8_e4m3fn, pytest.param(torch.float8_e5m2, marks=pytest.mark.full)], ids=str
)
@types(torch.float32, more=(torch.float16, torch.bfloat16))
def test_8_bit_floats_round_and_saturate(chip, dtype, small):
    x = (torch.randn(1024) * 2.0 ** torch.randint(-8, 12, (1024,))).to(dtype)
    narrow, back, largest = torch.empty(1024, dtype=small), torch.empty_like(x), torch.finfo(small).max
    x[(x.abs() > 464) & (x.abs() < 480)] = 500  # the code that Triton writes for f16 makes these NaN
    kernels.convert[(1,)](x, narrow, "rtne", 1024)
    kernels.convert[(1,)](narrow, back, None, 1024)
    assert torch.equal(back, x.float().clamp(-largest, largest).to(small).to(dtype))


def test_rounding_towards_zero(chip):
    x, out = torch.randn(256), torch.empty(256, dtype=torch.float16)
    kernels.convert[(1,)](x, out, "rtz", 256)
    assert torch.equal(out.view(torch.int16), x.half().view(torch.int16) - (x.half().abs() > x.abs()).short())


@pytest.mark.full
def test_dropout(chip):
    x, out = torch.ones(2, 4096)
    kernels.dropout[(4,)](x.clone(), out, 0.5, 7, BLOCK=1024)
    assert set(out.tolist()) == {0, 2} and 0.9 < out.mean() < 1.1


def test_tensors_behind_pointers_must_be_named():
    rows, out = [torch.randn(64), torch.randn(64)], torch.empty(2, 64)
    table = torch.tensor([each.data_ptr() for each in rows])
    with simulate("gfx942"), pytest.raises(SimulationError, match="out-of-bounds"):
        kernels.copy_through_pointers[(2,)](table, out, BLOCK=64)
    with simulate("gfx942", reachable=rows):
        kernels.copy_through_pointers[(2,)](table, out, BLOCK=64)
    assert torch.equal(out, torch.stack(rows))


def test_descriptors_and_tuples():
    x, out = torch.randn(16, 32), torch.empty(16, 16)
    with simulate("gfx1201"):
        kernels.scale_tile[(1,)](TensorDescriptor.from_tensor(x, [16, 16]), (out, 3.0))
    assert torch.equal(out, x[:, :16] * 3)


def test_autotuning_ranks_by_estimates_and_keeps_them_to_itself():
    tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (16, 1024)], ["count"])(kernels.add)
    x, y = torch.randn(2, 2**18)
    expected, before = x + y, triton.runtime.driver._active
    with simulate("gfx1100"):
        tuned[lambda numbers: (2**18 // numbers["BLOCK"],)](x, y, x, 2**18)
    assert tuned.best_config.kwargs == {"BLOCK": 1024}
    assert torch.equal(x, expected), "the trials must leave no trace in x"
    assert (tuned.cache, triton.runtime.driver._active) == ({}, before)
