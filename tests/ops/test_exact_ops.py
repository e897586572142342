"""Every op that has one right answer, on every type."""

import math

import numpy as np
import pytest
import torch

import wavesmith as ws
from oracle import FLOATS, FP8, INTEGERS, TORCH_TYPES, WIDE_UNSIGNED, assert_equal, batches, by_torch
from places import Place
from wavesmith.dtypes import DTYPES
from wavesmith.targets import TARGETS

COMPARISONS = ["a == b", "a != b", "a < b", "a <= b", "a > b", "a >= b"]
ON_BOOL = [*COMPARISONS, "a + b", "a * b", "a & b", "a | b", "a ^ b", "~a", "minimum(a, b)", "maximum(a, b)"]
ON_NUMBERS = [
    *(*COMPARISONS, "a + b", "a - b", "a * b", "-a", "abs(a)", "sign(a)", "square(a)", "relu(a)", "a // b", "a % b"),
    *("fmod(a, b)", "minimum(a, b)", "maximum(a, b)", "where(a > b, a, b)", "clamp(a, 1, 5)", "floor(a)", "ceil(a)"),
    *("trunc(a)", "round(a)", "isnan(a)", "isinf(a)", "isfinite(a)"),
]
ON_INTEGERS = [*ON_NUMBERS, "a & b", "a | b", "a ^ b", "~a", "a << b", "a >> b", "a ** b", "a ** 5", "a / b"]
ON_FLOATS = [*ON_NUMBERS, "a / b", "copysign(a, b)", "leaky_relu(a, 0.25)", "a ** 2"]


def all_pairs(values):
    return values.repeat_interleave(len(values)), values.repeat(len(values))


def float_values(dtype):
    ordinary = [0.0, 0.1, 0.5, 1.0, 1.5, 2.5, 3.0, 7.25, 100.0, 2049.0, 60000.0, math.inf]
    return torch.tensor([*ordinary, *(-value for value in ordinary), math.nan]).to(dtype)


def integer_values(name):
    info = np.iinfo(DTYPES[name].numpy)
    chosen = {0, 1, 2, 3, 7, 8, 31, 63, 64, 100, info.bits, info.max // 3, info.max - 1, info.max, info.min}
    chosen |= {-1, -2, -7, -100, info.min + 1} if info.min else set()
    return torch.from_numpy(np.array(sorted(chosen), info.dtype))


def check(place, expressions, expected_of, a, b):
    for batch in batches(expressions, inputs=3):
        # The last result makes every batch name both inputs.
        results = place.run(ws.elementwise(", ".join([*batch, "a == b"])), a=a, b=b)
        for expression, result in zip(batch, results, strict=False):
            assert_equal(result, expected_of(expression), expression)


def check_floats(place, name):
    a, b = all_pairs(float_values(TORCH_TYPES[name]))

    def expected_of(expression):
        wide = torch.float64 if name == "f64" else torch.float32
        value = by_torch(expression, a=a.to(wide), b=b.to(wide))
        return value.to(a.dtype) if value.is_floating_point() else value

    check(place, ON_FLOATS, expected_of, a, b)


def by_python(expression, x, y, dtype):
    """Exact arithmetic on Python's integers, wrapped to the type."""
    if y == 0 and expression in ("a // b", "a % b", "fmod(a, b)"):
        return 0
    special = {
        "a << b": lambda: x << y if 0 <= y < dtype.bits else 0,
        "a >> b": lambda: x >> (y if 0 <= y < dtype.bits else dtype.bits),
        "a ** b": lambda: pow(x, y, 2**dtype.bits) if y >= 0 else x ** (y % 2) if abs(x) == 1 else 0,
        "fmod(a, b)": lambda: abs(x) % abs(y) * (-1 if x < 0 else 1),
    }
    functions = {
        **dict.fromkeys(("floor", "ceil", "trunc", "round"), int),
        "minimum": min,
        "maximum": max,
        "isnan": math.isnan,
        "isinf": math.isinf,
        "isfinite": math.isfinite,
        "sign": lambda v: (v > 0) - (v < 0),
        "square": lambda v: v * v,
        "relu": lambda v: max(v, 0),
        "where": lambda condition, p, q: p if condition else q,
        "clamp": lambda v, low, high: min(max(v, low), high),
    }
    return special[expression]() if expression in special else eval(expression, functions, {"a": x, "b": y})


def check_integers(place, name):
    a, b = all_pairs(integer_values(name))

    def expected_of(expression):
        if expression == "a / b":
            return a.float() / b.float()
        exact = [by_python(expression, x, y, DTYPES[name]) for x, y in zip(a.tolist(), b.tolist(), strict=True)]
        if isinstance(exact[0], bool):
            return torch.tensor(exact)
        return torch.from_numpy(np.array([value % 2**64 for value in exact], np.uint64).astype(DTYPES[name].numpy))

    check(place, ON_INTEGERS, expected_of, a, b)


@pytest.mark.sampled
@pytest.mark.parametrize("name", FLOATS)
def test_on_floats(every_place, name):
    check_floats(every_place, name)


@pytest.mark.sampled
@pytest.mark.parametrize("name", INTEGERS + WIDE_UNSIGNED)
def test_on_integers(every_place, name):
    check_integers(every_place, name)


@pytest.mark.parametrize("name", INTEGERS)
def test_the_integer_oracle_agrees_with_pytorch(name):
    a, b = all_pairs(integer_values(name))
    safe = (b != 0) & (b.long() != -1)  # PyTorch raises on the first, and may trap on the second
    a, b = a[safe], b[safe]
    for expression in ON_INTEGERS[:-1]:
        exact = [by_python(expression, x, y, DTYPES[name]) for x, y in zip(a.tolist(), b.tolist(), strict=True)]
        modulus = 2 ** DTYPES[name].bits
        assert [v % modulus for v in by_torch(expression, a=a, b=b).tolist()] == [v % modulus for v in exact], (
            expression
        )


@pytest.mark.sampled
def test_on_bool(every_place):
    a, b = all_pairs(torch.tensor([False, True] * 20))
    logical = {"a and b": a & b, "a or b": a | b, "not a": ~a, "a if b else True": a | ~b}
    check(
        every_place,
        [*ON_BOOL, *logical],
        lambda text: logical[text] if text in logical else by_torch(text, a=a, b=b),
        a,
        b,
    )


@pytest.mark.parametrize("target", [name for name in TARGETS if name.startswith("gfx")])
@pytest.mark.thinned
def test_a_sample_on_every_chip(target):
    place = Place(f"sim:{target}")
    a, b = all_pairs(float_values(torch.bfloat16))
    count = torch.arange(len(a), dtype=torch.int16)
    expressions = ["a + b", "a < b", "cast(a, 'f16')", "count // 7", "cast(count, 'u8') * 3", "gelu(a)", "exp(b)"]
    results = place.run(ws.elementwise(", ".join(expressions)), a=a, b=b, count=count)
    for expression, result in zip(expressions[:5], results, strict=False):
        assert_equal(result, by_torch(expression, a=a, b=b, count=count), expression)
    finite = a.isfinite()
    torch.testing.assert_close(results[5][finite], by_torch("gelu(a)", a=a.double()).bfloat16()[finite])
    torch.testing.assert_close(results[6], b.double().exp().bfloat16(), equal_nan=True)


def cast_by_torch(x, name):
    wide = x.float() if x.dtype.is_floating_point and x.itemsize == 1 else x
    if name == "f8e4m3fn":
        wide = wide.float().clamp(-448, 448)  # PyTorch before 2.13 gives NaN past the largest value
    return (wide.float() if name in FP8 else wide).to(TORCH_TYPES[name])


@pytest.mark.sampled
@pytest.mark.parametrize("source", DTYPES)
def test_casts(every_place, source):
    if source in FP8:
        x = torch.arange(256, dtype=torch.uint8).view(TORCH_TYPES[source])
    elif source in FLOATS:
        # Every f16, which includes every fp8 value and every midpoint between two of them.
        x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).to(TORCH_TYPES[source])
        x = torch.cat([x, (x[::7].double() * 1.0003).to(x.dtype)])
    else:
        x = torch.tensor([False, True] * 9) if source == "bool" else integer_values(source).repeat(3)
    for batch in (list(DTYPES)[:8], list(DTYPES)[8:]):
        results = every_place.run(ws.elementwise(", ".join(f"cast(x, '{name}')" for name in batch)), x)
        for name, result in zip(batch, results, strict=True):
            keep = torch.ones(len(x), dtype=torch.bool)
            if x.dtype.is_floating_point and name in INTEGERS + WIDE_UNSIGNED:
                info = torch.iinfo(TORCH_TYPES[name])
                keep = (x.double() > info.min - 1.0) & (x.double() < info.max + 1.0)  # C leaves the rest undefined
            as_bits = lambda t: t.view(TORCH_TYPES[f"i{8 * t.itemsize}"])[keep].view(t.dtype)  # noqa: B023, E731
            assert_equal(as_bits(result), as_bits(cast_by_torch(x, name)), f"{source} to {name}")


def test_floats_beyond_an_integer_type_saturate(place):
    x = torch.tensor([1e30, -1e30, math.inf, math.nan, -3.9, 3e9])
    as_i32, as_u32, as_i64 = place.run(ws.elementwise("cast(x, 'i32'), cast(x, 'u32'), cast(x, 'i64')"), x)
    assert as_i32.tolist() == [2**31 - 1, -(2**31), 2**31 - 1, 0, -3, 2**31 - 1]
    assert as_u32.tolist() == [2**32 - 1, 0, 2**32 - 1, 0, 0, 3_000_000_000]
    assert as_i64.tolist() == [2**63 - 1, -(2**63), 2**63 - 1, 0, -3, 3_000_000_000]
