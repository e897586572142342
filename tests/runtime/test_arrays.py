"""The kinds of array that a call takes, and what it refuses."""

import copy
import multiprocessing
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch

import wavesmith as ws
from oracle import assert_equal, by_torch
from wavesmith.errors import DeviceError
from wavesmith.runtime.executor import check_launch

X = np.arange(1000, dtype=np.float32)


class Foreign:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_the_result_is_of_the_inputs_kind():
    assert type(ws.add(X, X)) is np.ndarray
    assert type(ws.add(X, torch.from_numpy(X))) is torch.Tensor
    assert ws.add(X.astype(ml_dtypes.bfloat16), 1).dtype == ml_dtypes.bfloat16


@pytest.mark.parametrize("start", [0, 1, 3])
def test_ordinary_and_read_only_arrays_are_not_copied(start):
    x, out = np.ones(2**22, np.float32)[start:], np.empty(2**22, np.float32)[start:]
    x.flags.writeable = False
    ws.add(x, x, out=out)
    tracemalloc.start()
    ws.add(x, x, out=out.__imul__(0))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100_000
    assert out.min() == out.max() == 2


def test_misaligned_arrays_and_a_row_broadcast_take_vectors():
    device, x = ws.SimulatedDevice("gfx942"), np.ones((64, 1025), np.float32)
    ws.add(x[:, 1:], x[0, :-1], device=device)
    ((name, counters),) = device.launches
    assert name == "broadcast_2d"
    assert counters.instructions["vmem"] == 3 * 64 * 1024 // (4 * 64)
    assert counters.nontemporal_bytes_loaded == counters.bytes_loaded // 2


def test_any_dlpack_array_serves_as_an_input_or_as_out():
    out, frozen = np.zeros(2000, np.float32), X.copy()
    frozen.flags.writeable = False
    ws.add(Foreign(frozen[::-1]), Foreign(torch.from_numpy(X)), out=Foreign(out[::2]))
    assert (set(out[::2]), set(out[1::2])) == ({999}, {0})
    with pytest.raises(ws.ArgumentError, match="read-only"):
        ws.add(X, X, out=Foreign(frozen))


def test_byte_swapped_and_packed_arrays_give_the_same_result():
    records = np.zeros(1000, [("tag", "u1"), ("value", "f4"), ("sum", "f4")])
    records["value"] = X
    ws.add(records["value"], X.astype(">f4"), out=records["sum"])
    np.testing.assert_array_equal(records["sum"], 2 * X)
    assert not records["tag"].any()


def test_numpy_scalars_count_as_python_scalars():
    assert ws.mul(X, np.float64(0.5)).dtype == np.float32


def test_a_repeated_call_notices_every_change():
    room = torch.arange(200, dtype=torch.float32)
    square = room[:100].view(10, 10)
    for x in (square, square.clone(), square.T, room[1:101].view(10, 10), square.int(), square[:5], square):
        for other in (2, 2, 2.5, x):
            assert_equal(ws.add(x, other), x + other)
    with pytest.raises(ws.ArgumentError, match="requires grad"):
        ws.add(square.clone().requires_grad_(), square)


def test_autograd_notices_a_tensor_that_was_overwritten():
    weight, x = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (weight * x).sum()
    ws.add(x, x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "name",
    [name for name in ws.__all__ if hasattr(torch, name) and hasattr(getattr(ws, name), "_source") and name != "where"],
)
def test_named_functions_mean_what_pytorchs_do(name):
    x = torch.arange(1, 9) if "bitwise" in name else torch.linspace(0.3, 4, 8)
    args = (x, x.flip(0))[: len(getattr(ws, name)._source.names)]
    torch.testing.assert_close(getattr(ws, name)(*args), getattr(torch, name)(*args))


def test_the_other_named_functions():
    x = torch.linspace(-3, 3, 9)
    for name in ("silu", "gelu", "gelu_tanh"):
        torch.testing.assert_close(getattr(ws, name)(x), by_torch(f"{name}(x)", x=x))
    assert_equal(ws.where(x > 0, x, 0), x.relu())
    assert_equal(ws.clamp(x, max=1), x.clamp(max=1))
    assert_equal(ws.clamp(x, -x, 2), torch.minimum(x.abs(), torch.tensor(2)))
    assert {ws.cast(x, dtype).dtype for dtype in ("f16", torch.float16, np.float16, np.dtype("f2"))} == {torch.float16}


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: ws.add(X, X[:3]), r"do not broadcast together: a is \(1000,\), b is \(3,\)"),
        (lambda: ws.add(X, X, out=X[:3].copy()), r"out has shape \(3,\)"),
        (lambda: ws.add(X, X, out=np.broadcast_to(X[0], 1000)), "read-only"),
        (lambda: ws.add(X, X, out=torch.zeros(1).expand(1000)), "elements that share memory"),
        (lambda: ws.add(X, X, out=X.astype(int)), "would lose it"),
        (lambda: ws.add(X, X, out=3), "take arrays, not scalars"),
        (lambda: ws.elementwise("-x, +x")(X, out=(X, X)), r"out\[0\] and out\[1\] share memory"),
        (lambda: ws.elementwise("-x, +x")(X, out=X), "2 results, but out= holds 1"),
        (lambda: ws.add(X), "is missing b"),
        (lambda: ws.add(X, X, X), "takes 2 inputs"),
        (lambda: ws.add(X, a=X), "got 'a' twice"),
        (lambda: ws.add(X, c=X), "has no input 'c'"),
        (lambda: ws.add(X, [1]), "b must be an array or a real number, not list"),
        (lambda: ws.add(1, 2), "must be an array"),
        (lambda: ws.add(X, 2**1024), "too large to convert to float"),
        (lambda: ws.add(X.astype(complex), 1), "complex128 are not supported"),
        (lambda: ws.add(np.ma.array(X), 1), "masked array"),
        (lambda: ws.add(torch.ones(2, device="meta"), 1), "on meta are not supported"),
        (lambda: ws.add(torch.ones(2).to_sparse(), 1), "only dense tensors"),
        (lambda: ws.add(X, X, device="tpu"), "unknown device 'tpu'"),
        (lambda: ws.add(X, X, device="sim:cuda"), "runs gfx targets"),
        (lambda: ws.add(X, X, stream=7), "on the host"),
        (lambda: ws.add(X, X, launcher="plan"), "cpu has no 'plan' launcher"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ws.WavesmithError, match=message):
        call()
    assert X[-1] == 999


def test_several_threads_share_one_new_kernel():
    kernel, x = ws.elementwise("x * n + 17"), np.arange(300_000)
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda n: np.array_equal(kernel(x[n:], n), x[n:] * n + 17), range(64)))


def test_a_used_kernel_can_be_copied_and_pickled():
    ws.add(X, X)
    for clone in (copy.deepcopy(ws.add), pickle.loads(pickle.dumps(ws.add))):
        np.testing.assert_array_equal(clone(X, X), 2 * X)


def large_sum():
    assert ws.add(np.ones(2**20, np.float32), 1.0).sum() == 2**21


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_run_kernels():
    large_sum()
    child = multiprocessing.get_context("fork").Process(target=large_sum, daemon=True)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize(
    "grid, block", [((2**24, 1, 1), (256, 1, 1)), ((1, 65536, 1), (64, 1, 1)), ((1, 1, 1), (64, 32, 1))]
)
def test_launches_past_hips_limits_are_refused(grid, block):
    check_launch("k", (2**24 - 1, 65535, 1), (256, 1, 1))
    with pytest.raises(DeviceError, match="k needs"):
        check_launch("k", grid, block)
