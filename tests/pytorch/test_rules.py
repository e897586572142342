"""Each ATen op that the backend takes, beside eager. Several are summed in one kernel, to save compiles."""

import pytest
import torch
from torch.nn import functional as F

from hosting import fresh_dynamo  # noqa: F401
from wavesmith.pytorch import report

ON_ONE = "neg abs sign sgn reciprocal floor ceil trunc round sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan"
ON_ONE += " asin acos atan sinh cosh tanh asinh atanh relu sigmoid erf erfc clone"
ON_TWO = "add sub mul div floor_divide remainder fmod copysign hypot minimum maximum atan2 eq ne lt le gt ge"
ACTIVATIONS = [F.silu, F.gelu, F.mish, F.hardsigmoid, F.hardswish, F.softplus, F.elu, F.leaky_relu, F.hardtanh, F.relu6]
GROUPS = {
    "one": lambda x, y, i, j: [getattr(torch, name)(x) for name in ON_ONE.split()],
    "two": lambda x, y, i, j: [getattr(torch, name)(y, x) for name in ON_TWO.split()],
    "activations": lambda x, y, i, j: [*(each(y) for each in ACTIVATIONS), F.gelu(y, approximate="tanh")],
    "parameters": lambda x, y, i, j: [
        *(F.leaky_relu(y, 0.3), F.elu(y, 2.0), y.clamp(-1, 0.5), y.clamp(min=x), y.clamp_min(0.1), y.clamp_max(x)),
        *(x.sub(y, alpha=2), torch.rsub(x, y, alpha=3), 2**y, x**1.5, y**2, x**-1, x**y, (x + 1).acosh()),
    ],
    "decomposed": lambda x, y, i, j: [x.addcmul(x, y, value=2), y.addcdiv(y, x), x.lerp(y, 0.25), (y / i).isinf()],
    "integers": lambda x, y, i, j: [
        *(i & j, i | 5, i ^ j, ~i, i // -3, i % 3, i / 7, i * 2.5, i**2, j.add(i, alpha=100), (y * 9).int()),
        *(i.div(4, rounding_mode="floor"), i.masked_fill(y > 0, 2.7), torch.where(y > 0, i, 0.5), y.log().isnan()),
        *(i.logical_and(j), i.logical_or(y > 0), i.logical_xor(j), j.logical_not()),
    ],
}


@pytest.mark.parametrize("group", GROUPS)
def test_ops_agree_with_eager(group):
    def weighted(*inputs):
        # Weights, so that two rules which are swapped do not cancel.
        parts = [part.double() for part in GROUPS[group](*inputs)]
        total = parts[0]
        for part in parts[1:]:
            total = total * 0.9 + part
        return total

    x, y = torch.rand(500) * 0.8 + 0.1, torch.randn(500) * 2
    inputs = x, y, torch.randint(-9, 9, (500,), dtype=torch.int8), torch.randint(-2, 3, (500,), dtype=torch.int32)
    found = torch.compile(weighted, backend="wavesmith")(*inputs)
    torch.testing.assert_close(found, weighted(*inputs), rtol=1e-5, atol=1e-5)
    assert report().ours == report().candidates, str(report())


def test_activations_gradients_agree_with_eager():
    def total(y):
        return torch.stack([each(y) for each in (*ACTIVATIONS, torch.tanh, torch.sigmoid, F.relu)])

    y, upstream = (torch.randn(200) * 3).requires_grad_(), torch.randn(len(ACTIVATIONS) + 3, 200)
    found, expected = (
        torch.autograd.grad(each(y), y, upstream) for each in (torch.compile(total, backend="wavesmith"), total)
    )
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
    assert report().ours == report().candidates, str(report())
