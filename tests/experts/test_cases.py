"""Edges, errors, and the ways in other than a Python call."""

import runpy
import sys

import numpy as np
import pytest
import torch

import wavesmith as ws
import wavesmith.pytorch
from building import ROOT
from experts.support import check, run
from quantized_linear.support import put
from wavesmith.ops.experts.spec import Spec

GROUPED, MOE = (Spec.from_entry(op, {"dtype": "f32"}) for op in ("grouped_linear", "moe"))
X, W, ENDS = np.ones((4, 8), "f4"), np.ones((2, 6, 8), "f4"), np.array([1, 4], "i4")
DOWN, IDS, SHARES = np.ones((2, 8, 3), "f4"), np.zeros((4, 2), "i8"), np.ones((4, 2), "f4")


def test_empty_sizes(real_place):
    for shape, offsets, rows in (
        ((2, 5, 3), [0, 0], 0),
        ((0, 5, 3), [], 4),
        ((2, 0, 3), [1, 4], 4),
        ((2, 5, 0), [1, 4], 4),
    ):
        check(real_place, GROUPED, shape, offsets, rows)
    for shape, tokens, top_k in (((2, 5, 3), 0, 2), ((2, 5, 3), 3, 0), ((2, 5, 0), 3, 2)):
        assert not check(real_place, MOE, shape, np.zeros((tokens, top_k)), tokens)[1].any()


def test_a_tokens_result_does_not_depend_on_the_others(real_place):
    shape, ids = (3, 13, 5), np.random.default_rng(0).integers(3, size=(40, 2))
    inputs, result = check(real_place, MOE, shape, ids, 40)
    inputs["x"][0], inputs["weights"][1, 0], inputs["ids"][1, 0] = np.nan, np.nan, 3
    again = run(real_place, MOE, inputs, shape)
    assert np.isnan(again[0]).all() and np.isfinite(again[1]).all() and np.array_equal(again[2:], result[2:])


def test_any_view(real_place):
    inputs, result = check(real_place, MOE, (3, 13, 5), np.arange(14).reshape(7, 2) % 3, 7)
    given = [
        put(real_place, inputs[name].repeat(2, -1))[..., ::2] for name in ("x", "gate_up", "down", "ids", "weights")
    ]
    out = put(real_place, np.zeros((13, 7), "f4")).T
    assert np.array_equal(real_place.call(ws.moe, *given, out=out).cpu().numpy(), result)


@pytest.mark.gpu
def test_routing_is_read_when_a_graph_replays(real_place):
    given = [put(real_place, each) for each in (X, W, np.array([1, 9], "i4"))]
    given[1][1] *= 2
    real_place.call(ws.grouped_linear, *given)
    real_place.require_gpu()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = ws.grouped_linear(*given)
    given[2].copy_(torch.tensor([3, 2]))
    graph.replay()
    assert result[:, 0].tolist() == [8, 8, 8, 0]


@pytest.mark.parametrize(
    "function, given, options, message",
    [
        (ws.grouped_linear, (X, W[0], ENDS), {}, r"w must be a stack of matrices"),
        (ws.grouped_linear, (X[:, :7], W, ENDS), {}, r"x must have shape \(rows, 8\)"),
        (ws.grouped_linear, (X, W, ENDS[:1]), {}, "an end for each of w's 2 matrices"),
        (ws.grouped_linear, (X, W, ENDS.astype("f4")), {}, "offsets must be i32 or i64"),
        (ws.grouped_linear, (X, W, 3), {}, "offsets must be an array"),
        (ws.grouped_linear, (X, W, ENDS[::-1]), {}, "offsets must ascend"),
        (ws.grouped_linear, (X, W, ENDS + 1), {}, "at most the number of x's rows"),
        (ws.grouped_linear, (X, W.astype("f2"), ENDS), {}, "takes an array of f32 for w"),
        (ws.grouped_linear, (X, W, ENDS, X[0]), {}, r"takes shape \(2, 6\) for bias"),
        (ws.moe, (X, W, DOWN.swapaxes(1, 2), IDS, SHARES), {}, r"so gate_up must be \(2, 16, 3\)"),
        (ws.moe, (X, W, DOWN, IDS[:3], SHARES), {}, "axis 0 of x is 4 and axis 0 of ids is 3"),
        (ws.moe, (X, W[:0], DOWN[:0], IDS, SHARES), {}, "needs 0 < experts"),
        (ws.moe, (X, W, DOWN, IDS, SHARES), {"activation": "swish"}, "unknown activation"),
        (ws.moe, (X, W, DOWN, IDS, SHARES), {"limit": [7]}, "limit must be a finite number above 0"),
        (ws.moe, (X, W, DOWN, IDS, SHARES), {"activation": "gelu", "alpha": 2}, "alpha is for silu"),
    ],
)
def test_a_bad_call(function, given, options, message):
    with pytest.raises(ws.WavesmithError, match=message):
        function(*given, **options)


def test_a_definition_gives_the_same_spec():
    entry = {
        "dtype": "f16",
        "format": "nvfp4",
        "down": {},
        "limit": 7.0,
        "biases": ["down_bias"],
        "types": {"down_bias": "f32"},
    }
    spec = Spec.from_entry("moe", entry)
    assert Spec.from_entry("moe", spec.definition()) == spec and not spec.stacks[1].scheme


def test_the_backend_takes_grouped_mm():
    a, b = (torch.randint(-2, 3, each).bfloat16().requires_grad_() for each in ((16, 16), (3, 16, 24)))
    offsets = torch.tensor([8, 8, 16], dtype=torch.int32)

    def results(function):
        y = function(a, b, offsets)
        return y, *torch.autograd.grad(y.square().sum(), (a, b))

    wavesmith.pytorch.report(reset=True)
    compiled = torch.compile(lambda *given: torch._grouped_mm(*given), backend="wavesmith")
    torch.testing.assert_close(results(compiled), results(torch._grouped_mm))
    assert wavesmith.pytorch.report().taken["aten._grouped_mm.default"] == 2  # the weights' gradient is of another form


def test_the_sample(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["sample"])
    runpy.run_path(str(ROOT / "samples" / "quantized_model.py"))["wavesmith"].transformers.disable()
    assert "int4/32" in capsys.readouterr().out
