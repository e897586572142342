"""Seeded random expressions, types, shapes and views, against PyTorch."""

import random

import pytest
import torch

import wavesmith as ws
from oracle import FLOATS, INTEGERS, NAMES, TORCH_TYPES, assert_equal, by_torch

EXACT_FORMS = [
    *(
        "({} + {})",
        "({} - {})",
        "({} * {})",
        "({} < {})",
        "({} == {})",
        "({} >= {})",
        "({} & {})",
        "({} ^ {})",
        "(-{})",
    ),
    *("({} // 3)", "({} % 4)", "abs({})", "relu({})", "floor({})", "minimum({}, {})", "maximum({}, {})"),
    *("where({} > 0, {}, {})", "clamp({}, -2, 3)", "cast({}, 'f16')", "cast({}, 'i32')", "({} * s)", "({} + n)"),
]
INEXACT_FORMS = ["({} / {})", "tanh({})", "sigmoid({})", "sqrt(abs({}))", "exp({} / 64)", "silu({} / 2)", "({} ** 3)"]
SIZES = [1, 2, 3, 5, 8, 16, 17, 33, 64, 100]
LENGTHS = [0, 1, 255, 1024, 4096, 4097, 9001]


def random_view(rng, shape, dtype):
    """Quarters up to 4, so that sums and products are exact, seen through slices and a permutation."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.25 else list(range(len(shape)))
    is_plain = rng.random() < 0.5
    cuts = [
        (0, 1, 0) if is_plain else (rng.choice([0, 0, 1, 8]), rng.choice([1, 1, 2]), rng.choice([0, 3])) for _ in shape
    ]
    stored = [start + shape[axis] * step + rest for axis, (start, step, rest) in zip(order, cuts, strict=True)]
    values = torch.randint(-16, 17, stored, generator=torch.Generator().manual_seed(rng.getrandbits(32)))
    room = (values / 4 if dtype.is_floating_point else values > 0 if dtype == torch.bool else values).to(dtype)
    slices = tuple(
        slice(start, start + shape[axis] * step, step) for axis, (start, step, _) in zip(order, cuts, strict=True)
    )
    return room[slices].permute([order.index(axis) for axis in range(len(shape))])


def random_inputs(rng):
    rank = rng.choice([1, 1, 2, 2, 3, 4])
    shape = (
        [rng.choice(LENGTHS)]
        if rank == 1
        else [rng.choice(SIZES[: 22 // rank]) for _ in range(rank - 1)] + [rng.choice(SIZES)]
    )
    inputs = {"s": rng.choice([0.5, -2.0, 1.25]), "n": rng.choice([1, 3, True])}
    for name in "abc":
        own = shape
        if name != "a" and rng.random() < 0.5:
            own = [size if rng.random() < 0.6 else 1 for size in shape][rng.randrange(rank + 1) :]
        inputs[name] = random_view(rng, own, TORCH_TYPES[rng.choice([*FLOATS, *FLOATS, *INTEGERS, "bool"])])
    return shape, inputs


def random_expression(rng, inputs, depth, forms=EXACT_FORMS):
    if depth == 0:
        return rng.choice("abc")
    while True:
        form = rng.choice(forms)
        parts = [random_expression(rng, inputs, rng.randrange(depth)) for _ in range(form.count("{}"))]
        # A fused kernel rounds once and PyTorch after each op, so ask for PyTorch's roundings.
        parts = [
            part if part in "abc" else f"cast({part}, '{NAMES[by_torch(part, **inputs).dtype]}')" for part in parts
        ]
        expression = form.format(*parts)
        try:
            by_torch(expression, **inputs)
        except (RuntimeError, TypeError):  # such as bool - bool
            continue
        if not any(by_torch(part, **inputs).dtype == torch.bool for part in parts) or "<" in form or "*" in form[:5]:
            return expression


@pytest.mark.sampled
@pytest.mark.parametrize(
    "seed", [seed if seed < 12 else pytest.param(seed, marks=pytest.mark.full) for seed in range(120)]
)
def test_agrees_with_pytorch(every_place, seed):
    rng = random.Random(seed)
    shape, inputs = random_inputs(rng)
    exact = [random_expression(rng, inputs, 3) for _ in range(3)]
    expressions = [*exact, random_expression(rng, inputs, 2, INEXACT_FORMS), "a * s + n + (b < c)"]
    expected = [by_torch(expression, **inputs).expand(shape) for expression in expressions]
    kernel = ws.elementwise(", ".join(expressions))
    if rng.random() < 0.5:
        results = every_place.run(kernel, **inputs)
    else:
        outputs = [every_place.put(random_view(rng, shape, each.dtype)) for each in expected]
        every_place.call(kernel, **{name: every_place.put(value) for name, value in inputs.items()}, out=outputs)
        results = [output.cpu() for output in outputs]
    for expression, result, wanted in zip(expressions, results, expected, strict=True):
        if expression in exact:
            assert_equal(result, wanted, expression)
        else:
            loose = {"rtol": 0.02, "atol": 0.26} if wanted.itemsize == 2 and expression is expressions[-1] else {}
            loose = loose or ({"rtol": 0.01, "atol": 1e-3} if wanted.itemsize == 2 else {})
            torch.testing.assert_close({expression: result}, {expression: wanted}, equal_nan=True, **loose)
