"""Parsing and promotion. Nothing here compiles."""

import itertools

import numpy as np
import pytest
import torch

import wavesmith as ws
from oracle import FLOATS, INTEGERS, TORCH_TYPES, by_torch
from wavesmith.codegen.expression.agreement import disagreements
from wavesmith.codegen.expression.nodes import Weight
from wavesmith.codegen.expression.promotion import assign_types
from wavesmith.codegen.expression.syntax import parse
from wavesmith.dtypes import DTYPES, F32
from wavesmith.ops.elementwise.family import FAMILY, written
from wavesmith.ops.elementwise.spec import spec_from
from wavesmith.schedules import Overrides, shipped_script
from wavesmith.targets import TARGETS

TYPES = (*FLOATS, *INTEGERS, "bool")


def test_names_come_in_the_order_that_they_are_written():
    assert parse("b if c else a, clamp(d, max=f, min=e)").names == ("b", "c", "a", "d", "f", "e")


def test_an_expression_may_span_lines():
    assert parse("  a +  # the sum\r\n  b\n").results == parse("a + b").results


@pytest.mark.parametrize(
    "text, message",
    [
        ("a +", "cannot parse"),
        ("", "cannot parse"),
        ("a\0", "cannot parse"),
        ("1 + 2", "names no array"),
        ("__import__('os').getcwd()", "is not allowed"),
        ("a.T", "is not allowed"),
        ("a[0]", "is not allowed"),
        ("a @ b", "is not allowed"),
        ("a in b", "is not allowed"),
        ("a + 1j", "is not allowed"),
        ("(lambda: a)", "is not allowed"),
        ("exp(*a)", "is not allowed"),
        ("gleu(a)", "unknown function 'gleu' at column 1.*did you mean gelu"),
        ("where(a, b)", r"should be where\(x, input, other\)"),
        ("exp(a, b)", r"should be exp\(x\)"),
        ("clamp(a)", "should be clamp"),
        ("cast(a, b)", "type in quotes"),
        ("cast(a, 'bfloat')", "did you mean bfloat16"),
        ("a + out", "option of every call"),
        (" and ".join("a" * 300), "more than 256 operations"),
        ("a" + " " * 4000, "limit is 4,000"),
        ("-" * 3000 + "a", "nested more than 64"),
        ("(" * 1500 + "a" + ")" * 1500, "cannot parse|nested"),
        (", ".join(["a + a + a + a + a"] * 70), "more than 256 operations"),
    ],
    ids=lambda text: text[:24].replace("\0", ""),
)
def test_a_bad_expression_gets_one_line(text, message):
    with pytest.raises(ws.SpecError, match=message) as caught:
        ws.elementwise(text)
    assert "\n" not in str(caught.value)


def test_a_long_sum_is_not_deep():
    assert len(parse(" + ".join(["a * b"] * 30)).results) == 1


@pytest.mark.parametrize(
    "entry, message",
    [
        ({"expr": "a + b", "dtype": "f8e4m3fn"}, "storage type"),
        ({"expr": "a + b", "types": {"a": "u32", "b": "i64"}}, "no common type"),
        ({"expr": "a & b", "dtype": "f32"}, "'&' does not apply to f32"),
        ({"expr": "a - b", "dtype": "bool"}, "'-' does not apply to bool"),
        ({"expr": "a ** -1", "dtype": "i32"}, "negative power"),
        ({"expr": "a", "scalars": {"a": "int"}}, "must be an array"),
        ({"expr": "a + b", "types": {"a": "f32"}}, "'b' has no type"),
        ({"expr": "bias", "dtype": "f32", "broadcast": {"bais": "row"}}, "did you mean bias"),
        ({"expr": "+".join(f"x{i}" for i in range(16)), "dtype": "f32"}, "17 arrays.*limit is 16"),
        (
            {
                "expr": "+".join(f"x{i}" for i in range(30)),
                "dtype": "f32",
                "scalars": {f"x{i}": "float" for i in range(29)},
            },
            "29 scalars; with 2 arrays the limit is 28",
        ),
    ],
)
def test_types_and_limits_are_checked_before_any_compile(entry, message):
    with pytest.raises(ws.SpecError, match=message):
        spec_from(entry).signature()


def operands():
    for name in TYPES:
        yield (DTYPES[name], Weight.ARRAY), torch.ones(2, dtype=TORCH_TYPES[name])
        yield (DTYPES[name], Weight.ZERO_DIM), torch.ones((), dtype=TORCH_TYPES[name])
    yield from [((DTYPES[name], Weight.SCALAR), value) for name, value in (("bool", True), ("i64", 2), ("f64", 2.5))]


@pytest.mark.parametrize("text", ["a + b", "a * b", "a / b", "a < b", "where(a > 0, a, b)", "exp(a) + b"])
def test_promotion_is_pytorchs(text):
    for (a_type, a), (b_type, b) in itertools.product(operands(), repeat=2):
        if isinstance(a, torch.Tensor):
            (node,) = assign_types(parse(text), {"a": a_type, "b": b_type})
            assert TORCH_TYPES[node.dtype.name] == by_torch(text, a=a, b=b).dtype, (a_type, b_type)


def test_no_text_of_the_users_reaches_the_payload():
    spec, target = spec_from({"expr": "größe + c0 + iterations", "dtype": "f32"}), TARGETS["cpu"]
    plain = spec_from({"expr": "a + b + c", "dtype": "f32"})
    design, script = FAMILY.variants(spec, target, Overrides())[0], shipped_script("elementwise")
    assert written("k", spec, design, target, script)[0] == written("k", plain, design, target, script)[0]


def test_the_reference_check_allows_cancellation_but_not_a_wrong_answer():
    (node,) = assign_types(parse("exp(x) - 1"), {"x": (F32, Weight.ARRAY)})
    x = np.array([1e-4, 1.0, 1.0, 1.0], np.float32)
    found = np.array([np.expm1(1e-4), np.e - 1, (np.e - 1) * 1.00001, np.nan], np.float32)
    assert disagreements(node, {"x": x}, found).tolist() == [False, False, True, True]


def test_an_expression_may_be_pasted_from_a_page():
    assert parse("cast(a\u00a0\u00d7\u2009b \u2212 1,\u200b \u2018f16\u2019) \u2264 c") == parse(
        "cast(a * b - 1, 'f16') <= c"
    )
