"""Special values, accuracy, aliasing and bad calls."""

import math
import runpy

import numpy as np
import pytest
import torch
from torch.nn import functional

import wavesmith as ws
from building import ROOT

# In registers, in a loop, and split.
WIDTHS = [(100, {}), (9000, {"registers_up_to": 0, "split_below": 0}), (70_001, {})]
EVERY_STRATEGY = pytest.mark.parametrize("width, schedule", WIDTHS, ids=["registers", "loop", "split"])


def special_rows(width):
    x = torch.randn(9, width, generator=torch.Generator().manual_seed(0))
    x[1], x[2, : width - 3], x[3, 5], x[4, 7::50], x[5] = -math.inf, -math.inf, math.inf, math.nan, 2.5
    x[6], x[7], x[8, ::2] = x[6] - 1e4, 0.0, 1e30
    x[7, ::2] = -0.0
    return x


@EVERY_STRATEGY
@pytest.mark.parametrize(
    "op",
    [
        "softmax",
        "logsumexp",
        "argmax",
        "amax",
        *(pytest.param(each, marks=pytest.mark.full) for each in ("log_softmax", "argmin", "amin", "sum")),
    ],
)
def test_infinities_nan_and_ties_are_as_in_pytorch(place, op, width, schedule):
    x = special_rows(width)
    found, exact = place.run(getattr(ws, op), x, -1, schedule=schedule), getattr(torch, op)(x.double(), -1)
    torch.testing.assert_close(found, exact.to(found.dtype), rtol=2e-5, atol=1e-4 * (op == "sum"), equal_nan=True)


@pytest.mark.parametrize("width", [768, pytest.param(200_000, marks=pytest.mark.full)])
def test_variance_survives_a_large_mean(place, width):
    x = torch.randn(3, width) + 1e4
    found = place.run(ws.layer_norm, x)
    torch.testing.assert_close(found.double(), functional.layer_norm(x.double(), (width,)), rtol=0, atol=5e-3)


def test_exp_of_f32_is_within_four_ulp(place):
    x = torch.cat([torch.linspace(-110, 88.72, 99_997), torch.tensor([-math.inf, 89, math.inf])]).view(-1, 1000)
    torch.testing.assert_close(place.run(ws.rowwise("exp(x)"), x), x.double().exp().float(), rtol=2**-21, atol=2**-148)


def test_a_division_by_one_value_a_row_is_exact(place):
    special = torch.tensor([0, -0.0, math.inf, -math.inf, math.nan, 1e-44, 3e38, -1e-30, 1e30, 3])
    values = torch.cat([special, torch.randn(502) * 10.0 ** torch.randint(-15, 15, (502,))])
    found, exact = (
        place.run(ws.rowwise("x / y"), values.expand(512, 512).contiguous(), values[:, None]),
        values / values[:, None],
    )
    torch.testing.assert_close(found, exact, rtol=2**-23, atol=2**-149, equal_nan=True)
    assert torch.equal(found[10:, 10:], exact[10:, 10:])
    assert torch.equal(found.nan_to_num().signbit(), exact.nan_to_num().signbit())


def test_sixteen_bit_sums_are_wider_inside(place):
    ones = torch.ones(2, 60_000, dtype=torch.float16)
    assert place.run(ws.sum, ones, 1).tolist() == [60_000] * 2
    assert place.run(ws.mean, ones * 1000) == 1000


def test_the_order_in_which_workgroups_run_changes_no_bit():
    x = np.random.default_rng(0).standard_normal((2, 70_001), "f4")
    first, second = (
        ws.softmax(x, device=ws.SimulatedDevice("gfx942", order="shuffled", resident=2, seed=n)) for n in (1, 2)
    )
    assert first.tobytes() == second.tobytes()


def test_the_sample_adds_normalises_and_quantizes_in_one_launch():
    done = runpy.run_path(ROOT / "samples" / "fused_norm.py")
    assert (done["h"] == done["x"] + done["residual"]).all()
    np.testing.assert_allclose(done["scale"], abs(done["exact"]).max(-1, keepdims=True) / 240, rtol=1e-5)
    step = done["scale"].max() * 2**-10
    np.testing.assert_allclose(done["codes"].astype("f8") * done["scale"], done["exact"], rtol=2**-4, atol=step)
    assert done["counters"].nontemporal_bytes_loaded == 2 * done["x"].nbytes


@EVERY_STRATEGY
def test_in_place(place, width, schedule):
    x = special_rows(width)[[0, 5, 6] * 3]
    own = place.put(x.clone())
    assert place.call(ws.softmax, own, out=own, schedule=schedule) is own
    torch.testing.assert_close(own.cpu(), x.softmax(-1))


def test_out_may_be_any_view_for_any_axes(real_place):
    x, room = torch.randn(4, 5, 6), real_place.put(torch.zeros(6, 10, 4))
    out = room.permute(2, 1, 0)[:, ::2]
    assert real_place.call(ws.softmax, real_place.put(x), (0, 2), out=out) is out
    torch.testing.assert_close(out.cpu(), (x - x.logsumexp((0, 2), keepdim=True)).exp())
    real_place.call(ws.sum, real_place.put(x), 1, keepdims=True, out=room[:, 1:2].permute(2, 1, 0))
    torch.testing.assert_close(room[:, 1].cpu(), x.sum(1).T)
    assert not room[:, 3::2].any()


def test_packed_and_byte_swapped_arrays():
    records = np.zeros((3, 4), [("flag", "u1"), ("x", "f4"), ("y", ">f4")])
    records["x"] = records["y"] = plain = np.arange(12, dtype="f4").reshape(3, 4)
    assert ws.sum(records["x"], 0).tolist() == ws.sum(records["y"], 0).tolist() == plain.sum(0).tolist()
    ws.sum(plain, 0, out=records["x"][1])
    assert records["x"][1].tolist() == plain.sum(0).tolist()


def test_nothing_and_single_values():
    empty = np.zeros((3, 0), "f4")
    assert ws.sum(empty, 1).tolist() == [0] * 3 and ws.logsumexp(empty, 1).tolist() == [-math.inf] * 3
    assert np.isnan(ws.mean(empty)) and ws.softmax(empty).shape == (3, 0) and ws.amax(empty, 0).shape == (0,)
    assert ws.sum(np.array(2.5, "f4")) == 2.5 and ws.softmax(np.array(2.5, "f4")) == 1


def test_norms_take_several_axes_and_pytorchs_defaults():
    x, w = torch.randn(3, 4, 8) * 1e-4, torch.randn(4, 8)
    torch.testing.assert_close(ws.rms_norm(x, w), functional.rms_norm(x, (4, 8), w))
    torch.testing.assert_close(ws.rms_norm(x.half()), functional.rms_norm(x.half(), (8,)))
    torch.testing.assert_close(ws.layer_norm(x, None, w), functional.layer_norm(x, (4, 8), None, w))


def test_the_last_rows_of_more_than_2_32_elements():
    x, out = np.zeros((2**20 + 3, 4096), "i1"), np.zeros(2**20 + 3, "i8")
    x[-1, -1] = 7
    ws.sum(x, 1, out=out, device=ws.SimulatedDevice("gfx942", workgroups=(-1,)))
    assert out[-1] == 7


@pytest.mark.full
def test_a_row_of_more_than_2_32_elements(real_place):
    x = (
        torch.from_numpy(np.zeros(2**32 + 77, "i1"))
        if not real_place.is_gpu
        else torch.zeros(2**32 + 77, dtype=torch.int8, device="cuda")
    )
    x[5], x[2**31 + 1], x[-2] = 1, 2, 4
    assert (real_place.call(ws.sum, x), real_place.call(ws.argmax, x)) == (7, 2**32 + 75)
    assert real_place.call(ws.sum, x[: 2**32 + 76].view(2, -1), 0)[-1] == 4


X, IDS = np.ones((3, 4), "f4"), np.zeros((3, 1), "i8")


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: ws.sum(X, 2), "axis 2 is out of range"),
        (lambda: ws.sum(X, (1, -1)), "names an axis twice"),
        (lambda: ws.sum(X, 1.5), "axis takes an integer"),
        (lambda: ws.sum([1, 2]), "x must be an array"),
        (lambda: ws.sum(X, 1, out=np.ones(4, "f4")), r"out has shape \(4,\), but the result has shape \(3,\)"),
        (lambda: ws.amax(X[:, :0], 1), "amax of nothing has no value"),
        (lambda: ws.softmax(IDS), "softmax takes floats, not i64"),
        (lambda: ws.rms_norm(X, X[0, :3]), r"weight has shape \(3,\)"),
        (lambda: ws.cross_entropy(X, IDS[:, 0] + 4), "target holds 4, and there are 4 classes"),
        (lambda: ws.cross_entropy(X, IDS), "cannot have targets"),
        (lambda: ws.cross_entropy(X, X[:, 0]), "target must hold class numbers"),
        (lambda: ws.cross_entropy(X, IDS[:, 0], reduction="avg"), "unknown reduction 'avg'"),
        (lambda: ws.elementwise("sum(x)"), "only ws.rowwise has it"),
        (lambda: ws.rowwise("x + (x := 1)"), "has a meaning already"),
        (lambda: ws.rowwise("sum(x) + y")(X, X.T), "do not broadcast"),
        (lambda: ws.rowwise("argmax(x)")(X[:, :0]), r"needs .*size\(x, -1\)"),
        (lambda: ws.rowwise("take(t, i) + t")(X, IDS), "only take can read it"),
        (lambda: ws.rowwise("take(t, i)")(X, IDS[:, 0]), "needs a last size of 1"),
        (lambda: ws.rowwise("put(x, i)")(X, IDS), "pass it as out="),
        (lambda: ws.rowwise("put(x, i) + 1")(X, IDS), "must be a whole result"),
        (lambda: ws.rowwise(" + ".join(f"sum(x + {n})" for n in range(17)))(X), "the limit is 16"),
        (lambda: ws.softmax(X, schedule={"threads": 64}), "threads = 64 must be"),
    ],
)
def test_a_bad_call_says_why(call, message):
    with pytest.raises(ws.WavesmithError, match=message):
        call()


def test_a_named_value_is_worked_out_once_however_often_it_is_used():
    text = "(v0 := x)" + "".join(f" + (v{n + 1} := v{n} + v{n}) * 0" for n in range(50)) + " + v50"
    assert ws.elementwise(text)(np.ones(3)).tolist() == [2.0**50 + 1] * 3
