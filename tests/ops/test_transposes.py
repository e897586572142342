"""Transposed inputs go through LDS, and short rows are read in vectors that run on into the next row."""

import re

import jinja2
import numpy as np
import pytest
import torch

import wavesmith as ws
from building import assembly_of, build, code_of, verified
from wavesmith.errors import SpecError
from wavesmith.jit import recording
from wavesmith.ops.elementwise.spec import spec_from
from wavesmith.runtime.loading import Kernels

BF16, F32, F64, I8, U8 = torch.bfloat16, torch.float32, torch.float64, torch.int8, torch.uint8
COPY, THREE = ws.elementwise("x"), ws.elementwise("a + b * c")


def numbers(*shape, dtype=BF16):
    """Small enough that every type holds their sums and products."""
    return torch.randint(0, 11, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def turned(*shape, dtype=BF16):
    return numbers(*shape[:-2], shape[-1], shape[-2], dtype=dtype).mT


def cases(usual, **all):
    return [pytest.param(each, id=name, marks=() if name in usual else pytest.mark.full) for name, each in all.items()]


def check(place, variant, kernel, *inputs):
    """Into a dense result inside a larger array, whose other elements must not change."""
    expected = inputs[0] + inputs[1] * inputs[2] if kernel is THREE else sum(inputs[1:], inputs[0])
    room = place.put(torch.full((expected.numel() + 128,), 99, dtype=expected.dtype))
    device = ws.SimulatedDevice(place.name[4:]) if place.is_simulated else place.name
    kernel(*map(place.put, inputs), out=room[64:-64].view(expected.shape), device=device)
    assert torch.equal(room.cpu(), torch.nn.functional.pad(expected.flatten(), (64, 64), value=99))
    if place.is_simulated:
        ((name, counters),) = device.launches
        assert (name, counters.lds_bank_conflicts) == (variant, 0)
        assert bool(counters.lds_passes) == variant.startswith("transposed")


TRANSPOSES = cases(
    ("ragged", "mixed", "to_nchw"),
    whole=lambda: (ws.add, numbers(128, 192), turned(128, 192)),
    partial=lambda: (ws.add, numbers(72, 200), turned(72, 200)),
    ragged=lambda: (ws.add, numbers(131, 77), turned(131, 77)),
    odd_input=lambda: (COPY, turned(49, 256)),
    odd_result=lambda: (COPY, turned(256, 49)),
    misaligned=lambda: (ws.add, numbers(80, 104)[:, 3:99], turned(88, 96)[5:85]),
    sliced_ragged=lambda: (COPY, turned(136, 80)[:131]),
    bytes=lambda: (ws.add, numbers(144, 208, dtype=I8), turned(144, 208, dtype=I8)),
    ragged_bytes=lambda: (COPY, turned(141, 203, dtype=U8)),
    words=lambda: (ws.add, numbers(72, 100, dtype=F32), turned(72, 100, dtype=F32)),
    ragged_words=lambda: (COPY, turned(71, 101, dtype=F32)),
    doubles=lambda: (ws.add, numbers(70, 50, dtype=F64), turned(70, 50, dtype=F64)),
    ragged_doubles=lambda: (COPY, turned(71, 51, dtype=F64)),
    mixed=lambda: (THREE, turned(144, 72, dtype=U8), turned(144, 72, dtype=F32), numbers(72)),
    narrow_input=lambda: (ws.add, numbers(144, 70, dtype=F64), turned(144, 70, dtype=I8)),
    column=lambda: (THREE, numbers(96, 1), turned(96, 80), numbers(96, 160)[:, ::2]),
    same_twice=lambda: (ws.add, turned(96, 80), turned(96, 80)),
    to_nhwc=lambda: (COPY, numbers(3, 40, 8, 9).permute(0, 2, 3, 1)),
    to_nhwc_24=lambda: (COPY, numbers(3, 24, 16, 16).permute(0, 2, 3, 1)),
    to_nchw=lambda: (COPY, numbers(2, 24, 30, 3).permute(0, 3, 1, 2)),
    to_nchw_bytes=lambda: (COPY, numbers(2, 24, 30, 4, dtype=U8).permute(0, 3, 1, 2)),
    to_nchw_8=lambda: (COPY, numbers(2, 24, 30, 8).permute(0, 3, 1, 2)),
    to_nchw_12=lambda: (COPY, numbers(2, 24, 30, 12, dtype=F32).permute(0, 3, 1, 2)),
    to_nchw_32=lambda: (COPY, numbers(2, 24, 30, 32).permute(0, 3, 1, 2)),
    both_narrow=lambda: (COPY, turned(5, 32, 32)),
    reversed_axes=lambda: (COPY, numbers(40, 3, 48).permute(2, 1, 0)),
    two_ways=lambda: (ws.add, numbers(40, 3, 48).permute(2, 1, 0), turned(48, 3, 40)),
    every_batch=lambda: (ws.add, numbers(3, 40, 48), turned(40, 48)),
)


@pytest.mark.sampled
@pytest.mark.parametrize("case", TRANSPOSES)
def test_a_transpose_has_no_bank_conflict(every_place, case):
    kernel, *inputs = case()
    check(every_place, f"transposed_{min(3, max(each.dim() for each in inputs))}d", kernel, *inputs)


SHORT_ROWS = cases(
    ("rows_of_3", "columns"),
    **{f"rows_of_{n}": lambda n=n: (ws.add, numbers(2111, n), numbers(n)) for n in (2, 3, 5, 7, 12, 31)},
    few=lambda: (ws.add, numbers(2, 3), numbers(3)),
    bytes=lambda: (ws.add, numbers(3001, 3, dtype=U8), numbers(3, dtype=U8)),
    columns=lambda: (THREE, numbers(1500, 5, dtype=F32), numbers(1500, 1), numbers(5, dtype=U8)),
    outer=lambda: (ws.add, numbers(1500, 1), numbers(3)),
    sliced=lambda: (ws.add, numbers(1500, 4)[:, :3], numbers(1500, 3)),
    misaligned=lambda: (ws.add, numbers(1501, 3)[1:], numbers(4)[1:]),
    channels=lambda: (ws.add, numbers(70, 6, 9), numbers(6, 1)),
    to_nhwc=lambda: (COPY, numbers(2, 3, 25, 31).permute(0, 2, 3, 1)),
)


@pytest.mark.sampled
@pytest.mark.parametrize("case", SHORT_ROWS)
def test_short_rows_take_one_launch(every_place, case):
    kernel, *inputs = case()
    check(every_place, f"short_rows_{min(3, max(each.dim() for each in inputs))}d", kernel, *inputs)


@pytest.mark.parametrize("shape", [(131, 77), (2111, 3)])
def test_in_place(place, shape):
    x, other = place.put(numbers(*shape)), turned(*shape) if shape[1] > 3 else numbers(3)
    place.call(ws.add, x, place.put(other), out=x)
    assert torch.equal(x.cpu(), numbers(*shape) + other)


@pytest.mark.full
@pytest.mark.parametrize(
    "schedule", [{"threads": 192}, {"threads": 1024, "vector_bytes": 8}, {"elements_per_thread": 64}]
)
def test_any_numbers_with_several_results_and_a_scalar(place, schedule):
    kernel = ws.elementwise("a * s + b, b > 4", schedule=schedule if place.name != "cpu" else None)
    for a, b in ((numbers(136, 72), turned(136, 72)), (numbers(2111, 3), numbers(3))):
        total, is_large = place.run(kernel, a, 2.0, b)
        assert torch.equal(total, a * 2 + b) and torch.equal(is_large, (b > 4).expand_as(a))


@pytest.mark.full
def test_as_many_transposed_inputs_as_a_kernel_takes(place):
    arrays = {f"x{i}": turned(40, 48, dtype=F64) + i for i in range(14)}
    assert torch.equal(
        place.run(ws.elementwise(" + ".join(["y", *arrays])), y=numbers(40, 48, dtype=F64), **arrays),
        numbers(40, 48) + sum(arrays.values()),
    )


@pytest.mark.full
def test_negative_strides(place):
    x = np.arange(2 * 72 * 80, dtype="f4").reshape(2, 72, 80)
    for a, b in ((x[::-1, ::-1], x.reshape(2, 80, 72)[::-1, ::-1].mT), (x.reshape(-1, 3), x[0, 0, 2::-1])):
        assert (ws.add(a, b, out=np.empty(a.shape, "f4"), device=place.name) == a + b).all()


@pytest.mark.full
def test_an_input_that_the_result_does_not_depend_on(place):
    for a, b in (
        (numbers(48, 48, dtype=I8), turned(48, 48, dtype=I8)),
        (numbers(99, 3, dtype=I8), numbers(3, dtype=I8)),
    ):
        assert torch.equal(place.run(ws.elementwise("a * 0 + b"), a, b), b.expand_as(a))


@pytest.mark.full
@pytest.mark.parametrize("dtype", [BF16, F64, torch.float8_e4m3fn], ids=str)
def test_long_math_does_not_spill(every_place, dtype):
    kernel = ws.elementwise("gelu(sin(cast(a, 'f32')) ** 2 + b)" if dtype.itemsize == 1 else "gelu(sin(a) ** 2 + b)")
    for a, b in ((turned(136, 72, dtype=dtype), numbers(72)), (numbers(211, 3, dtype=dtype), numbers(3))):
        expected = torch.nn.functional.gelu(a.double().sin() ** 2 + b)
        out = every_place.put(torch.empty(a.shape, dtype=F64 if dtype is F64 else BF16))
        every_place.call(kernel, every_place.put(a), every_place.put(b), out=out)
        assert torch.allclose(out.cpu().double(), expected, 2**-7, 1e-6)


VIEWS = {"views": ["2d: stream transposed stream", "2d: dense row dense"]}


def listed(target):
    return build(target, "a * b", entry=VIEWS, variants=slice(None))


@pytest.mark.parametrize(
    "target", ["cuda", "gfx1201", *(pytest.param(t, marks=pytest.mark.full) for t in ("gfx942", "gfx950", "gfx1100"))]
)
def test_global_accesses_are_whole_vectors(target):
    bundle = build(target, "a * b", entry=VIEWS, variants=slice(1, 3))
    tiles, short = (code_of(bundle, name) for name in ("transposed_2d", "short_rows_2d"))
    vectors = 64 * 64 // 8 // tiles.threads  # and one more of each, for the rows that are left over
    assert [sum(each.width == 16 for each in kind) for kind in (tiles.loads, tiles.stores)] == [
        2 * vectors + 1,
        vectors + 1,
    ]
    assert all(any(each.width == 16 for each in kind) for kind in (short.loads, short.stores))
    assert not tiles.scratch_bytes and not short.scratch_bytes
    assert target != "cuda" or "cvt.rn.bf16x2.f32" in assembly_of(bundle)


def test_verify_reaches_both_and_sees_other_math(monkeypatch):
    def launched(bundle):
        device, names = ws.SimulatedDevice("gfx942"), set()

        def call(**inputs):
            result = Kernels(bundle, device)["k"](**inputs)
            names.update(name for name, _ in device.launches)
            return result

        verified(bundle, bundle.manifest.kernels[0], call, "sim:gfx942")
        return names

    assert {"transposed_2d", "short_rows_2d"} <= launched(listed("gfx942"))
    render = jinja2.Template.render

    def changed(self, *given):
        return re.sub("mulf", "subf" if self.name == "elementwise/views.mlir" else "mulf", render(self, *given))

    monkeypatch.setattr(jinja2.Template, "render", changed)
    kernel = Kernels(build("gfx942", "a * b", entry=VIEWS, variants=slice(1, 3)), "sim:gfx942")["k"]
    for a, b in ((numbers(40, 48), turned(40, 48)), (numbers(99, 3), numbers(3))):
        assert torch.equal(kernel(a, b), a - b)


def test_a_run_on_the_cpu_records_them():
    kernel = ws.elementwise("maximum(first, second)")
    for a, b in ((numbers(40, 48), turned(40, 48)), (numbers(99, 3), numbers(3))):
        assert torch.equal(kernel(a, b), torch.maximum(a, b))
    (entry,) = (each for each in recording.entries().values() if each.get("expr") == "maximum(first, second)")
    assert sorted(entry["views"]) == sorted(VIEWS["views"])


@pytest.mark.parametrize(
    "views",
    [
        "1d: stream transposed stream",
        "2d: stream transposed strided",
        "2d: stream row stream",
        "2d: dense transposed dense",
    ],
)
def test_accesses_that_do_not_go_together_are_refused(views):
    with pytest.raises(SpecError, match="have a rank from 2d"):
        spec_from({"expr": "a * b", "dtype": "f32", "views": [views]})


def test_clamp_and_cast_can_be_precompiled(monkeypatch):
    x = numbers(9, dtype=torch.int16)
    assert ws.clamp.precompile("gfx942", x, max=4) is ws.cast.precompile("gfx942", x, "f16") is None
    monkeypatch.setattr("wavesmith.compiler.iree.find_compiler", lambda: None)
    assert torch.equal(ws.clamp(x, max=4, device="sim:gfx942"), x.clamp(max=4))
    assert torch.equal(ws.cast(x, "f16", device="sim:gfx942"), x.half())
