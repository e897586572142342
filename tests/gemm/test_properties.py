"""Products of small integers are exact, so every device must give PyTorch's f64 result, rounded once."""

import random
import zlib

import pytest
import torch
from torch.nn import functional

import wavesmith as ws
from places import Place
from products import LARGEST, SMALLEST, assert_same, exact, factors, integers, laid_out, one_tile, run, target_of
from wavesmith.bundle.conventions.matrix import LAYOUTS, Facts
from wavesmith.bundle.formula import Placed
from wavesmith.ops.gemm.spec import spec_from
from wavesmith.runtime import choice
from wavesmith.runtime.folds import matrix
from wavesmith.targets import TARGETS

TYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "i8": torch.int8}
FP8 = {"fnuz": (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz), "ocp": (torch.float8_e4m3fn, torch.float8_e5m2)}
EDGES = (1, 2, 7, 8, 15, 16, 17, 31, 33, 48, 63, 64, 65, 100, 127, 128, 129, 200, 255, 257, 300)


def check_awkward_sizes(place, name, layout, tile, count):
    dtypes = (TYPES[name],) * 2 if name in TYPES else FP8[target_of(place).fp8 or "ocp"]
    choose = random.Random(zlib.crc32(f"{name}{layout}{tile}".encode())).choice
    sizes = [(272, 288, 400), (48, 80, 16), *((choose(EDGES), choose(EDGES), choose(EDGES)) for _ in range(count))]
    for m, n, k in sizes:
        a, b = (factors(m, n, k, dtype, layout)[i] for i, dtype in enumerate(dtypes))
        assert_same(run(place, ws.matmul, a, b, tile=(name, tile)), exact(a, b))


def _cases():
    """The default sample has each type in two layouts, with the largest tile and the smallest."""
    for i, name in enumerate([*TYPES, "fp8"]):
        for j, layout in enumerate(LAYOUTS):
            for tile in (LARGEST, 1, 2, SMALLEST) if "16" in name else (LARGEST, SMALLEST):
                is_sampled = (j, tile) in ((i % 4, LARGEST), (3 - i % 4, SMALLEST))
                yield pytest.param(name, layout, tile, marks=() if is_sampled else pytest.mark.full)


@pytest.mark.sampled
@pytest.mark.parametrize("name, layout, tile", list(_cases()))
def test_every_type_and_layout_at_awkward_sizes(every_place, name, layout, tile, full):
    if name == "fp8" and target_of(every_place).driver != "cpu" and not target_of(every_place).fp8:
        with pytest.raises(ws.SpecError, match="cannot multiply f8e4m3fn"):
            run(every_place, ws.matmul, *factors(16, 16, 16, torch.float8_e4m3fn))
        return
    check_awkward_sizes(every_place, name, layout, tile, 8 if full else 4)


def _other_chips():
    names = [name for name, target in TARGETS.items() if target.driver == "hip"]
    for i, chip in enumerate(name for name in names if name not in ("gfx942", "gfx950", "gfx1100", "gfx1201")):
        for j, name in enumerate(TYPES):
            yield pytest.param(chip, name, LAYOUTS[(i + j) % 4], marks=() if j == (i + 1) % 4 else pytest.mark.full)


@pytest.mark.parametrize("chip, name, layout", list(_other_chips()))
@pytest.mark.thinned
def test_every_other_chip(chip, name, layout):
    check_awkward_sizes(Place(f"sim:{chip}"), name, layout, LARGEST, 0)


@pytest.mark.parametrize(
    "chip, name, layout, changes",
    [
        ("gfx950", "bf16", "tn", {"instruction": "mfma_32x32"}),
        (
            "gfx942",
            "i8",
            "nn",
            {"instruction": "mfma_32x32", "stages": 2, "order": "compiler", "group_m": 2, "xcds": 3},
        ),
        ("gfx950", "f16", "tt", {"direct_to_lds": False, "swizzle": False, "tile_k": 32, "order": "L9 R9 M9"}),
        ("gfx950", "f16", "nt", {"tile_m": 64, "tile_n": 64, "stages": 4, "order": "M R | L2 M R"}),
        (
            "gfx1201",
            "bf16",
            "nt",
            {"tile_m": 64, "order": "R M | M R L", "nontemporal_a": True, "nontemporal_stores": True},
        ),
        pytest.param(
            "gfx1100", "f16", "nn", {"tile_m": 64, "stages": 1, "order": "R M | M R L9"}, marks=pytest.mark.full
        ),
    ],
)
def test_schedules_that_no_table_has(chip, name, layout, changes):
    a, b = factors(300, 417, 200, TYPES[name], layout, pad=0)
    assert_same(
        run(Place(f"sim:{chip}"), ws.matmul, a, b[:, :416], tile=(name, LARGEST, changes)), exact(a, b[:, :416])
    )


@pytest.mark.sampled
@pytest.mark.parametrize("layout", ["nn", pytest.param("tt", marks=pytest.mark.full)])
def test_a_ragged_edge_across_the_consecutive_elements(every_place, layout):
    """The last load of a row moves back to end at the edge, so its sums belong elsewhere."""
    for m, n in ((10, 70), (138, 130), (66, 12)):
        (a, b), bias = factors(m, n, 72, torch.float16, layout), integers((n,), torch.float16)
        c = integers((m, n), torch.float16)
        assert_same(run(every_place, ws.matmul, a, b, bias=bias, c=c, tile=("f16", 2)), exact(a, b) + bias + c)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "activation, function",
    [
        ("relu", functional.relu),
        ("gelu", functional.gelu),
        pytest.param("gelu_tanh", lambda x: functional.gelu(x, approximate="tanh"), marks=pytest.mark.full),
        pytest.param("silu", functional.silu, marks=pytest.mark.full),
    ],
)
def test_alpha_beta_bias_and_an_activation(every_place, activation, function):
    for m, n, k in ((70, 96, 40), (33, 45, 64)):
        (a, b), c, bias = factors(m, n, k, torch.bfloat16, "nt"), integers((m, n), torch.bfloat16), integers((n,))
        options = {"alpha": 0.125, "beta": -0.5, "c": c, "bias": bias.bfloat16(), "activation": activation}
        found = run(every_place, ws.matmul, a, b, **options, tile=("bf16", 2))
        torch.testing.assert_close(found.double(), function(exact(a, b) / 8 - c / 2 + bias), rtol=2**-8, atol=1e-6)


@pytest.mark.sampled
def test_an_expression_over_every_kind_of_operand(every_place):
    x, w = integers((2, 37, 64), torch.float16), integers((48, 64), torch.float16)
    up, rows, item = integers((2, 37, 48), torch.float16), integers((2, 37, 1)), torch.tensor(5, dtype=torch.int32)
    operands = {"up": up, "rows": rows, "item": item, "step": 2}
    expression = "where(product > rows, product * up, item - step)"
    found = run(every_place, ws.linear, x, w, epilogue=expression, operands=operands, tile=("f16", 2))
    product = exact(x, w.T)
    assert_same(found, torch.where(product > rows, product * up, 3.0))


@pytest.mark.sampled
def test_scales_turn_integer_sums_into_floats(every_place):
    (a, b), rows, columns = factors(40, 48, 160, torch.int8, "nt"), 2.0 ** integers((40, 1)), 2.0 ** integers((48,))
    found = run(every_place, ws.matmul, a * 40, b * 40, scale_a=rows, scale_b=columns, tile=("i8", SMALLEST))
    assert found.dtype == torch.float32
    assert_same(found, exact(a * 40, b * 40) * rows * columns)


@pytest.mark.sampled
@pytest.mark.parametrize("parts", [0, pytest.param(11, marks=pytest.mark.full)])
def test_split_k_adds_the_epilogue_once(every_place, parts):
    for batch, m, n, k in (((), 5, 70, 3000), ((3,), 20, 64, 2048), ((), 1, 16, 40)):
        (a, b), bias = factors(m, n, k, torch.bfloat16, "nt", batch), integers((n,))
        found = run(every_place, ws.matmul, a, b, bias=bias, dtype="f32", tile=("bf16", SMALLEST, {"split_k": parts}))
        assert_same(found, exact(a, b) + bias)


def test_batches_broadcast_as_in_numpy(place):
    shapes = [
        ((3, 20, 32), (3, 32, 24)), ((2, 3, 20, 32), (32, 24)), ((20, 32), (2, 3, 32, 24)), ((5, 1, 32), (32, 24)),
        ((2, 1, 20, 32), (1, 3, 32, 24)), ((32,), (32, 24)), ((20, 32), (32,)), ((32,), (32,)), ((32,), (2, 32, 24)),
        ((0, 32), (32, 24)), ((20, 0), (0, 24)), ((0, 20, 32), (32, 24)),
    ]  # fmt: skip
    for left, right in shapes:
        a, b = integers(left, torch.float16), integers(right, torch.float16, 1)
        assert_same(run(place, ws.matmul, a, b, tile=("f16", 2)), exact(a, b))
    queries, keys = (integers((2, 20, 3, 32), torch.float16, seed).transpose(1, 2) for seed in (0, 1))
    assert_same(run(place, ws.matmul, queries, keys.mT, tile=("f16", 2)), exact(queries, keys.mT))


def test_any_view_of_any_array(place):
    a, b = integers((45, 150), torch.float16), integers((160, 141), torch.float16)
    for left, right in (
        (a[:, ::2], b[:75, 1::2]),
        (a[1:, 1:76], b[3:78, 1:]),
        (a[:1].expand(45, 150), b[:150, :1].expand(150, 9)),
    ):
        room = torch.full((right.shape[1] + 2, 2 * len(left)), 7.0, dtype=torch.float16)
        found = run(place, ws.matmul, left, right, out=room[1:-1, ::2].T, tile=("f16", 2))
        assert_same(found, exact(left, right))
        assert (room[:, 1::2] == 7).all() and (room[[0, -1]] == 7).all()


def test_negative_strides(place):
    a, b = integers((20, 40)).numpy()[::-1, ::-1], integers((40, 24)).numpy()[::-1]
    assert (place.call(ws.matmul, a, b) == a @ b).all()


def test_out_may_be_c_or_overlap_a_factor(place):
    a, b, c = (laid_out(integers((80, 80), torch.float16, seed), "n", 0) for seed in range(3))
    wanted, (left, right, total) = exact(a, b) + c, map(place.put, (a, b, c.clone()))
    assert_same(run(place, ws.matmul, left, right, c=total, out=total, tile=("f16", 2)), wanted)
    wanted = exact(a, b)
    assert_same(run(place, ws.matmul, left, right, out=left, tile=("f16", 2)), wanted)


def test_a_beta_of_zero_hides_c(place):
    (a, b), c = factors(20, 32, 32, torch.float16), torch.full((20, 32), torch.nan, dtype=torch.float16)
    assert_same(run(place, ws.matmul, a, b, beta=0.0, c=c, tile=("f16", 2)), exact(a, b))


def test_what_lies_past_the_end_of_k_is_never_used(place):
    for layout, k in (("nt", 72), ("nt", 37), ("tn", 37)):
        a, b = factors(32, 48, k + 8, torch.float16, layout)
        a[:, k:], b[k:] = torch.nan, torch.inf
        assert_same(run(place, ws.matmul, a[:, :k], b[:k], tile=("f16", 2)), exact(a[:, :k], b[:k]))


@pytest.mark.parametrize("device", ["cpu", "sim:gfx950"])
@pytest.mark.parametrize("form", ["mxfp8", "mxfp4"])
def test_mx_scales_apply_to_their_own_blocks(device, form):
    fp4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])

    def operand(rows, k, dtype, seed):
        scales = integers((rows, k // 32), torch.uint8, seed, 125, 130)
        stored = (
            integers((rows, k), dtype, seed) if form == "mxfp8" else integers((rows, k // 2), torch.uint8, seed, 0, 256)
        )
        values = (
            stored.double() if form == "mxfp8" else fp4[torch.stack([stored & 15, stored >> 4], -1).long()].flatten(1)
        )
        return stored, scales, values * (2.0 ** (scales.double() - 127)).repeat_interleave(32, 1)

    for m, n, k in ((140, 136, 544), (3, 20, 32), (260, 40, 2304)):  # the last has whole tiles of K
        (x, x_scales, left), (w, w_scales, right) = (
            operand(m, k, torch.float8_e4m3fn, 0),
            operand(n, k, torch.float8_e5m2, 1),
        )
        options = {"scale_a": x_scales, "scale_b": w_scales, "format": form, "dtype": "f32"}
        assert_same(run(Place(device), ws.linear, x, w, **options, tile=(form, LARGEST)), exact(left, right.T))


@pytest.mark.parametrize("form, per_byte", [("mxfp4", 2), pytest.param("mxfp8", 1, marks=pytest.mark.full)])
def test_the_scales_of_a_large_mx_product_go_straight_to_lds_unless_their_view_forbids_it(form, per_byte):
    device, dtype = ws.SimulatedDevice("gfx950", compute_units=1), torch.uint8 if per_byte > 1 else torch.float8_e4m3fn
    x, scales = integers((250, 1280 // per_byte), dtype, low=0), integers((250, 44), torch.uint8, 0, 125, 130)
    for view, is_dense in ((scales[:, 4:].contiguous(), True), (scales[:, 4:], False)):
        options = {"scale_a": view, "scale_b": view, "format": form, "dtype": "f32"}
        assert_same(ws.linear(x, x, **options, device=device), ws.linear(x, x, **options, device="cpu"))
        assert ("dense_256x256" in device.launches[0][0]) == is_dense


@pytest.mark.parametrize("chip", [pytest.param("gfx942", marks=pytest.mark.full), "gfx950"])
def test_only_a_product_of_few_rows_streams_its_weights(chip):
    device, w = ws.SimulatedDevice(chip, compute_units=4), integers((256, 256), torch.bfloat16)
    for rows, streamed in ((8, w.nbytes), (256, 0)):
        assert_same(ws.linear(w[:rows], w, device=device), exact(w[:rows], w.T))
        assert device.launches[0][1].nontemporal_bytes_loaded == streamed


@pytest.mark.sampled
def test_lines_that_start_anywhere(every_place):
    for layout, (m, n, k) in (("nt", (70, 131, 133)), ("nn", (33, 257, 72))):
        a, b = (
            integers((rows, columns + 1), torch.float16)[:, 1:]
            for rows, columns in ((m, k), (k, n) if layout == "nn" else (n, k))
        )
        b = b if layout == "nn" else b.T
        assert_same(run(every_place, ws.matmul, a, b, tile=("f16", 2)), exact(a, b))


def test_no_variant_takes_a_grid_too_large_for_one_launch():
    kernel = spec_from("linear", {"dtype": "f16"}).signature
    variant = Facts("nt", tile_m=16, tile_n=64).variant("", kernel, {}, TARGETS["gfx942"])
    for m, is_taken in ((2**25, True), (2**26, False)):
        piece = [Placed((1, rows, 8), (0, 8, 1), 2) for rows in (m, 8, m)]
        assert bool(choice.choose([variant], choice.known_of(piece, 304))) == is_taken


def test_a_grid_too_large_for_one_launch_is_cut_up(monkeypatch):
    choose = choice.choose
    monkeypatch.setattr(
        choice,
        "choose",
        lambda each, known: choose(each, known) if max(known[0].sizes + known[1].sizes) < 1024 else None,
    )
    monkeypatch.setattr(matrix, "_CUT_FROM", 1)
    (a, b), bias, rows = factors(1030, 1040, 8, torch.float16), integers((1040,)), integers((1030, 1))
    device, schedule = ws.SimulatedDevice("gfx942"), one_tile(TARGETS["gfx942"], "f16", 1)
    assert_same(ws.matmul(a, b, bias=bias, c=rows, device=device, schedule=schedule), exact(a, b) + bias + rows)
    assert len(device.launches) == 4


def test_more_batches_than_a_grid_has_rows(real_place):
    a, b = integers((70_000, 2, 4)), integers((70_000, 4, 4), seed=1)
    assert_same(run(real_place, ws.matmul, a, b, tile=("f32", SMALLEST)), exact(a, b))


@pytest.mark.parametrize("launcher", ["iree", "plan"])
def test_both_launchers_take_host_and_device_arrays(real_place, launcher):
    (a, b), bias, tile = factors(5, 70, 3000, torch.bfloat16, "nt"), integers((70,)), ("bf16", SMALLEST, {"split_k": 0})
    options = {"bias": bias, "dtype": "f32", "alpha": 0.5}
    if not real_place.is_gpu:
        run(real_place, ws.matmul, a, b, **options, tile=tile)
    real_place.require_gpu()
    wanted, schedule = exact(a, b) / 2 + bias, one_tile(target_of(real_place), *tile[:2], **tile[2])
    assert_same(run(real_place, ws.matmul, a, b, **options, launcher=launcher, tile=tile), wanted)
    assert_same(ws.matmul(a, b, **options, launcher=launcher, schedule=schedule, device=real_place.name), wanted)
