"""Python scalars of every size and sign, against arrays of every type, beside Python's own arithmetic."""

import random
import re

import numpy as np
import pytest

import wavesmith as ws
from wavesmith.cli import main
from wavesmith.dtypes import DTYPES

BYTES = np.array([0, 44, 200, 255], np.uint8)
INTEGERS = [name for name in DTYPES if name[0] in "iu"]
EDGES = [0, 1, 3, 7, *(2**bits + step for bits in (7, 8, 15, 16, 31, 32, 63, 64) for step in (-1, 0, 1)), 10**30]
# A kernel gives Python's value, wrapped, or refuses. It never refuses those of the first list.
ALWAYS = ["x < {}", "x >= {}", "{} < x", "x == {}", "x != {}", "x + {}", "{} - x", "x * {}", "x & {}", "x ^ {}"]
OTHERS = ["min(x, {})", "max(x, {})", "x // {}", "x % {}", "{} // (x | 1)", "x >> {}", "x if x > 9 else {}"]
AMONG_SCALARS = ["n", "-n", "n * m", "n + m", "n - m", "n // 3", "n ** 2", "n >> 2", "(m << 40) % 1000003"]


def by_python(text, x, scalars):
    return [eval(text, {"x": int(each), **scalars}) for each in x]


def wrapped(values, dtype):
    low, high = dtype.limits
    return [(value - low) % (high - low + 1) + low for value in values]


def items(dtype):
    low, high = dtype.limits
    return np.array([low, low + 1, 0, 1, 44, 127, high // 2, high - 1, high] * 9, dtype.numpy)


def seeds(sampled):
    return [seed if seed < sampled else pytest.param(seed, marks=pytest.mark.full) for seed in range(48)]


@pytest.mark.sampled
@pytest.mark.parametrize("seed", seeds(4))
def test_integer_arrays_meet_scalars_by_value(every_place, seed):
    rng, dtype = random.Random(seed), DTYPES[INTEGERS[seed * 3 % 8]]
    x, is_literal = items(dtype), seed % 3 == 2
    groups = [[form.format(f"({rng.choice(AMONG_SCALARS)})") for form in rng.sample(ALWAYS, 5)]]
    groups.append([rng.choice(OTHERS).format(f"({rng.choice(AMONG_SCALARS[:2])})")])
    for texts in groups:
        for _ in range(2 if is_literal else 12):
            scalars = {name: rng.choice(EDGES) * rng.choice([1, 1, -1]) for name in "nm"}
            text = ", ".join(texts)
            given = {name: value for name, value in scalars.items() if name in ws.elementwise(text).source.names}
            for name in list(given) * is_literal:
                text = re.sub(rf"\b{name}\b", f"({given.pop(name)})", text)
            try:
                expected = [by_python(each, x, scalars) for each in texts]
            except (ZeroDivisionError, ValueError):
                continue
            try:
                found = every_place.run(ws.elementwise(text), x=x, **given)
            except (ws.ArgumentError, ws.SpecError):
                low, high = dtype.limits
                assert len(texts) == 1 and not low <= min(-scalars["n"], scalars["n"]) <= abs(scalars["n"]) <= high
                continue
            for each, result, wanted in zip(texts, found if len(texts) > 1 else [found], expected, strict=True):
                exact = result.dtype == np.bool_ or "min(" in each or "max(" in each or " if " in each
                assert result.tolist() == (wanted if exact else wrapped(wanted, dtype)), (each, scalars)


@pytest.mark.parametrize("dtype", ["f32", "f64", "bf16"])
def test_float_arrays_meet_scalars_as_python_works_them_out(place, dtype):
    rng, x = random.Random(0), np.ones(8, DTYPES[dtype].numpy)
    texts = [
        "x * (n * m)",
        "x * 2 ** -(m % 99)",
        "x * (n - m)",
        "x / (1 << m % 99)",
        "x * (n / 2**64)",
        "x * sin(m % 10**9)",
    ]
    for _ in range(12):
        scalars = {name: rng.choice(EDGES[:-1]) * rng.choice([1, -1]) for name in "nm"}
        for text, found in zip(texts, place.run(ws.elementwise(", ".join(texts)), x=x, **scalars), strict=True):
            with np.errstate(over="ignore"):
                expected = np.float64(eval(text, {"x": 1.0, "sin": np.sin, **scalars})).astype(x.dtype)
            assert float(found[0]) == pytest.approx(float(expected), rel=1e-15, abs=0), (text, scalars)


def test_comparisons_and_bounds_go_by_value(place):
    assert place.run(ws.select, BYTES, "x < 256").tolist() == BYTES.tolist()
    assert place.run(ws.select, BYTES, "x > t", t=-1).tolist() == BYTES.tolist()
    assert ws.clamp(BYTES, 0, 300, device=place.name).tolist() == BYTES.tolist()
    assert place.run(ws.lt, np.array([1700000000, 1700000001]), 1700000001.0).tolist() == [True, False]


@pytest.mark.parametrize("dtype", ["u8", "u64"])
def test_a_0d_array_counts_by_value_too(place, dtype):
    kernel, x = ws.elementwise("x < n, minimum(x, maximum(n, 0))"), BYTES.astype(DTYPES[dtype].numpy)
    for n in (300, -1, 44):
        below, bounded = place.run(kernel, x, np.array(n))
        assert below.tolist() == [each < n for each in BYTES.tolist()]
        assert bounded.tolist() == [min(each, max(n, 0)) for each in BYTES.tolist()]


def test_arithmetic_among_scalars_does_not_wrap(place):
    h = np.array([2**63], np.uint64)
    assert place.run(ws.elementwise("h / 2**64"), h).item() == place.run(ws.div, h, 2**64).item() == 0.5
    assert place.run(ws.elementwise("x * 2**-n"), np.ones(1, np.float32), 7).item() == 0.0078125
    assert place.run(ws.bitwise_and, h + 5, 0xFF00000000000000).item() == 2**63


def test_an_epilogue_takes_scalars_the_same_way(real_place):
    a = np.full((8, 16), 100, np.int8)
    found = real_place.run(ws.matmul, a, a.T, epilogue="where(product < n * n, product, 0)", operands={"n": 2**16})
    assert (found == 160000).all()


def test_a_bundle_takes_scalars_the_same_way(tmp_path):
    command = ["compile", "--expr", "x * 2**-n, h & mask, h < mask", "--dtype", "f32", "--dtype", "h=u64", "-q"]
    assert not main([*command, "--scalar", "n=int", "--scalar", "mask=int", "-t", "cpu", "-o", str(tmp_path / "k.wsb")])
    found = ws.load(tmp_path / "k.wsb")["k"](np.ones(1, np.float32), 7, np.array([2**63 + 5], np.uint64), 2**64 - 2)
    assert [each.item() for each in found] == [0.0078125, 2**63 + 4, True]


@pytest.mark.parametrize(
    "text, n, message",
    [
        ("maximum(x, n)", 300, "is 300.*takes 0 to 255"),
        ("where(x > 0, x, n)", -1, "is -1.*takes 0 to 255"),
        ("x * 2**-n", 7, "0.0078125 where an integer is needed"),
        ("x ** n", -1, "is -1"),
        ("x + (1 << n)", -1, "negative shift"),
        ("x + 9**n", 10**9, "more than 4,096 bits"),
    ],
)
def test_a_scalar_that_has_no_right_answer_is_refused(text, n, message):
    with pytest.raises(ws.ArgumentError, match=message):
        ws.elementwise(text)(BYTES, n)
