"""Seeded calls of every kind: the named functions beside PyTorch in f64, and random expressions beside NumPy."""

import ast
import random

import numpy as np
import pytest
import torch
from torch.nn import functional

import wavesmith as ws
from building import GFX
from places import Place
from wavesmith.ops.rowwise.checks import check, inputs_of
from wavesmith.ops.rowwise.spec import spec_from

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
OTHERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, torch.bool)
WIDTHS = (0, 1, 2, 3, 7, 8, 15, 33, 64, 127, 128, 257, 1000, 2880, 4096, 4097, 16384, 16399, 50257, 128256, 200000)
TOLERANCE = {torch.float64: 1e-13, torch.float32: 1e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}
REDUCTIONS = ("sum", "mean", "amax", "amin", "argmax", "argmin", "logsumexp")


def seeds(usual, every):
    return [pytest.param(seed, marks=() if seed < usual else pytest.mark.full) for seed in range(every)]


def viewed(dice, shape, dtype):
    """With its axes in any order, and any of them offset, padded, stepped through or broadcast."""
    order = dice.sample(range(len(shape)), len(shape)) if dice.random() < 0.4 else list(range(len(shape)))
    cuts = [dice.choice([(0, 1, 0)] * 5 + [(1, 1, 2), (0, 2, 0), (0, 1, 8)]) for _ in shape]
    room = [shape[axis] * cuts[axis][1] + cuts[axis][0] + cuts[axis][2] for axis in order]
    values = torch.randn(room, dtype=torch.float64, generator=torch.Generator().manual_seed(dice.getrandbits(32))) * 3
    values = (
        values > 0
        if dtype == torch.bool
        else values.to(dtype)
        if dtype.is_floating_point
        else (values * 9).long().to(dtype)
    )
    whole = values.permute([order.index(axis) for axis in range(len(shape))])
    view = whole[
        tuple(slice(start, start + size * step, step) for size, (start, step, _) in zip(shape, cuts, strict=True))
    ]
    return view[:1].expand(shape) if shape and shape[0] and dice.random() < 0.1 else view


def shape_and_axis(dice, fewest):
    width = dice.choice([each for each in WIDTHS if each >= fewest])
    shape = [dice.choice([1, 2, 3, 5, 8, 67, 300]) for _ in range(dice.randrange(4))]
    while np.prod(shape) * width > 500_000:
        shape[shape.index(max(shape))] //= 2
    shape.insert(axis := dice.choice([len(shape), dice.randint(0, len(shape))]), width)
    return shape, axis


def assert_close(found, exact, dtype, size=None):
    """`size` is what the errors scale with, if that is not the result."""
    assert (found.dtype, found.shape) == (dtype, exact.shape)
    if not dtype.is_floating_point:
        assert torch.equal(found, exact)
        return
    slack = 0 if size is None else size * min(TOLERANCE[dtype], 1e-5)
    allowed = TOLERANCE[dtype] * exact.abs() + slack + torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    is_same = (found == exact.to(dtype)) | (found.isnan() & exact.isnan())
    assert (is_same | ((found.double() - exact).abs() <= allowed)).all()


def check_named(place, seed):
    dice = random.Random(f"{seed} {place.name}")
    op = (*REDUCTIONS, "softmax", "log_softmax", "rms_norm", "layer_norm", "cross_entropy")[dice.randrange(12)]
    dtype = dice.choice(FLOATS + OTHERS * (op in REDUCTIONS and op not in ("mean", "logsumexp")))
    shape, axis = shape_and_axis(dice, op[0] in "ac")
    x = viewed(dice, shape, dtype)
    wide = (
        x.double() if dtype.is_floating_point else x.to(torch.uint8) if dtype == torch.bool and op[:3] == "arg" else x
    )
    print(op, dtype, shape, x.stride(), axis)
    if op in REDUCTIONS:
        several = tuple({axis, dice.randrange(len(shape))}) if op[:3] != "arg" else axis
        axis, keepdims = dice.choice([axis, axis, several, None]), dice.random() < 0.5
        dims = tuple(range(len(shape))) if axis is None and op[:3] != "arg" else axis
        exact = getattr(torch, op)(wide, dim=dims, keepdim=keepdims)
        size = (
            getattr(torch, op)(wide.abs(), dims, keepdims) if op in ("sum", "mean") and dtype.is_floating_point else 1
        )
        found = place.run(getattr(ws, op), x, axis, keepdims=keepdims)
        assert_close(found, exact, dtype if exact.is_floating_point() else exact.dtype, size)
    elif op.endswith("softmax"):
        assert_close(
            place.run(getattr(ws, op), x, axis), getattr(torch, op)(wide, axis), dtype, 1 if op[0] == "l" else None
        )
    elif op == "cross_entropy":
        x, wide = (each.movedim(axis, min(1, len(shape) - 1)) for each in (x, wide))
        target = torch.randint(shape[axis], shape[:axis] + shape[axis + 1 :])
        target, way = target.masked_fill(torch.rand(target.shape) < 0.2, -100), dice.choice(["mean", "sum", "none"])
        exact = functional.cross_entropy(wide, target, reduction=way)
        assert_close(place.run(ws.cross_entropy, x, target, reduction=way), exact, dtype, 1)
    else:
        x, wide = x.movedim(axis, -1), wide.movedim(axis, -1)
        others = [viewed(dice, [shape[axis]], dtype) for _ in range(dice.randint(0, 1 + (op == "layer_norm")))]
        exact = getattr(functional, op)(wide, x.shape[-1:], *(each.double() for each in others), eps=1e-2)
        assert_close(place.run(getattr(ws, op), x, *others, eps=1e-2), exact, dtype, 10)


@pytest.mark.parametrize("seed", seeds(3, 150))
def test_named_functions(every_place, seed):
    check_named(every_place, seed)


def expression(dice, depth):
    if not depth:
        return dice.choice(["x", "x", "y", "w", "c", "s"])
    a, b = expression(dice, depth - 1), expression(dice, dice.randrange(depth))
    forms = [
        "{} + {}",
        "{} - {}",
        "{} * {}",
        "maximum({}, {})",
        "where({} > 0, {}, 1)",
        "where(position(x) % 3 == 0, {}, {})",
    ]
    forms += ["sum({} * x) + {}", "mean({} - y) * {}", "amax({} + x) - {}", "amin(y * {}) + {}"]
    forms += ["sum(exp((x - {0}) - amax(x - {0}))) + {1}"] * (depth == 1)
    return f"({dice.choice(forms).format(a, b)})"


def check_expression(place, seed):
    dice, generator = random.Random(f"{seed} {place.name}"), np.random.default_rng(seed)
    text = ", ".join(
        [f"{expression(dice, dice.randint(1, 3))} + {dice.choice(['x', 'amax(x)'])}" for _ in range(dice.randint(1, 2))]
    )
    names = {node.id for node in ast.walk(ast.parse(text)) if hasattr(node, "id")}
    types = {name: dice.choice(["f32", "f32", "bf16", "f16", "f64", "i32", "i8"]) for name in "xywc" if name in names}
    entry = {"expr": text, "types": types, "scalars": {"s": "float"} if "s" in names else {}}
    spec = spec_from({**entry, "broadcast": {k: v for k, v in {"w": "row", "c": "column"}.items() if k in names}})
    shape, axis = shape_and_axis(dice, 2)
    shape, layout = (
        (*shape[:axis], *shape[axis + 1 :], shape[axis]),
        dice.choice(["dense", "dense", "padded", "misaligned", "transposed", "reversed and strided"]),
    )
    print(text, types, shape, layout)

    def call(**arguments):
        if place.also_compile_for:
            kernel.precompile(place.also_compile_for, **arguments)
        kernel(**arguments, device=place.name, launcher="plan" if place.is_gpu else None)

    kernel = ws.rowwise(text)
    check(spec, call, inputs_of(spec, generator, shape, layout), generator, layout)


@pytest.mark.parametrize("seed", seeds(2, 100))
def test_expressions(every_place, seed):
    check_expression(every_place, seed)


@pytest.mark.parametrize(
    "target", [each if each in ("gfx90a", "gfx1030") else pytest.param(each, marks=pytest.mark.full) for each in GFX]
)
def test_every_chip(target, full):
    for seed in range(3 if full else 1):
        check_named(Place(f"sim:{target}"), seed)
        check_expression(Place(f"sim:{target}"), seed)
