"""torch.ops.wavesmith."""

import pytest
import torch

import wavesmith as ws
import wavesmith.pytorch
from hosting import fill_cache, fresh_dynamo, small_integers, torch_device  # noqa: F401

OPS = torch.ops.wavesmith


def cases(device):
    """Each op's arguments, and its result by other means."""
    x, w, bias = (small_integers(*shape).half().to(device) for shape in ((5, 64), (48, 64), (48,)))
    flat, stack, ends = x.flatten(), w.view(2, 24, 64), torch.tensor([2, 5], device=device)
    routing = torch.tensor([[0], [1], [1], [0], [1]], device=device), x[:, :1] / 64
    ones = torch.ones_like(w)[None, None]
    gate_up, down = stack[:, :16], w.view(2, 64, 24)[..., :8]
    return {
        "elementwise": lambda: (("a * b, a > b", [x.T, x[:, 0]]), [x.T * x[:, 0], x.T.gt(x[:, 0])]),
        "select": lambda: ((x, "x > 0"), x[x > 0]),
        "partition": lambda: ((x, None, x > 0), (x[x > 0], x[x <= 0])),
        "unique_consecutive": lambda: ((flat,), flat.unique_consecutive()),
        "nonzero": lambda: ((x,), x.nonzero()),
        "cumsum": lambda: ((x.int(),), flat.int().cumsum(0)),
        "quantize": lambda: ((w, "nf4", 64, True), list(ws.quantize(w, nested=True).arrays.values())),
        "dequantize": lambda: ((OPS.quantize(w), w.shape, w.dtype), ws.dequantize(ws.quantize(w))),
        "matmul": lambda: ((x, w.T, bias, "relu"), (x @ w.T + bias).relu()),
        "linear": lambda: ((x[None], w, bias, "relu"), (x @ w.T + bias).relu()[None]),
        # NF4 holds -1, 0 and 1 exactly.
        "quantized_linear": lambda: ((x, OPS.quantize(w.sign()), 48, bias), x @ w.sign().T + bias),
        "grouped_linear": lambda: ((x, [stack], 24, ends), torch.cat([x[:2] @ stack[0].T, x[2:] @ stack[1].T])),
        "scaled_dot_product_attention": lambda: ((x[None, None], w[None, None] * 0, ones), ones[:, :, :5]),
        "moe": lambda: ((x, [gate_up], [down], *routing, down.shape), ws.moe(x, gate_up, down, *routing)),
    }


@pytest.mark.parametrize("name", cases("cpu"))
def test_an_op_is_right_and_passes_opcheck(real_place, name):
    arguments, expected = cases(torch_device(real_place))[name]()
    op = getattr(OPS, name).default
    torch.testing.assert_close(op(*arguments), expected, rtol=0, atol=0)
    assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def test_every_op_has_a_case():
    defined = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("wavesmith::")]
    assert {name.partition("::")[2] for name in defined} == set(cases("cpu"))


def test_ops_trace_whole_and_export():
    class RoundTrip(torch.nn.Module):
        def forward(self, w):
            return OPS.dequantize(OPS.quantize(w), w.shape, w.dtype)

    w = small_integers(48, 64).half()
    expected = ws.dequantize(ws.quantize(w))
    assert torch.equal(torch.compile(RoundTrip(), backend="wavesmith", fullgraph=True)(w), expected)
    assert torch.equal(torch.export.export(RoundTrip(), (w,)).module()(w), expected)


def test_asking_for_a_gradient_is_an_error():
    (result,) = OPS.elementwise("a * b", [torch.ones(4, requires_grad=True), torch.ones(4)])
    with pytest.raises(RuntimeError, match="no autograd formula"):
        result.sum().backward()
    with pytest.raises(ws.ArgumentError, match="a tensor for each of a, b"):
        OPS.elementwise("a * b", [torch.ones(4)])
