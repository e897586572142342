"""Every op against NumPy, with none, some and all items kept, at the lengths where a kernel changes its path."""

import numpy as np
import pytest
import torch

import wavesmith as ws
from oracle import TORCH_TYPES
from selecting import assert_same, default_tile, edge_lengths, run, run_small, signed_items


def _runs(x):
    """Runs that start where x is positive."""
    return (np.cumsum(x > 0) % 100).astype(x.dtype)


def _first_of_runs(x):
    return x[np.concatenate([[True], x[1:] != x[:-1]])[: len(x)]]


# (function, arguments, options, what to give it for x, NumPy's answer)
OPS = {
    "select": (ws.select, ("x > 0",), {}, None, lambda x: x[x > 0]),
    "partition": (ws.partition, ("x > 0",), {}, None, lambda x: (x[x > 0], x[x <= 0])),
    "three ways": (
        ws.partition,
        ("x > 60", "x > 0"),
        {},
        None,
        lambda x: (x[x > 60], x[(x > 0) & (x <= 60)], x[x <= 0]),
    ),
    "joined": (
        ws.partition,
        ("x > 0",),
        {"layout": "joined"},
        None,
        lambda x: (np.concatenate([x[x > 0], x[x <= 0][::-1]]), np.array((x > 0).sum())),
    ),
    "unique": (ws.unique_consecutive, (), {}, _runs, _first_of_runs),
    "nonzero": (ws.nonzero, (), {}, lambda x: np.maximum(x, 0), np.argwhere),
    "cumsum": (ws.cumsum, (), {}, None, lambda x: np.cumsum(x, dtype=np.int64)),
}


def _check(runner, place, op, x, note):
    function, arguments, options, prepare, answer = OPS[op]
    x = prepare(x) if prepare else x
    assert_same(runner(place, function, torch.from_numpy(x), *arguments, **options), answer(x), note)


@pytest.mark.parametrize("op", OPS)
def test_lengths_around_every_edge(every_place, op, full):
    random, shares = np.random.default_rng(list(OPS).index(op)), (0, 0.5, 1)
    for number, length in enumerate(edge_lengths(every_place)):
        # Each edge has three lengths, so the sample still sees each edge with each share.
        for share in shares if full or not every_place.is_simulated else [shares[number % 3]]:
            _check(run_small, every_place, op, signed_items(random, length, share, np.int32), (length, share))


@pytest.mark.parametrize(
    "op, dtype",
    [
        pytest.param(op, dtype, marks=[pytest.mark.full] * (row % 4 != column))
        for row, op in enumerate(OPS)
        for column, dtype in enumerate((np.int8, np.int16, np.int64, np.int32))
    ],
)
def test_each_item_size_with_the_targets_own_tiles(place, op, dtype):
    random, tile = np.random.default_rng(1), default_tile(place, np.dtype(dtype).itemsize)
    for length, share in ((tile, 1), (tile + 1, 0), (2 * tile - 1, 0.03), (3 * tile + 77, 0.5)):
        _check(run, place, op, signed_items(random, length, share, dtype), (length, share))


@pytest.mark.parametrize("op, dtype", [("partition", np.int8), ("unique", np.int64), ("select", np.int16)])
@pytest.mark.thinned
def test_each_chips_own_tiles(every_place, op, dtype):
    length = 3 * default_tile(every_place, np.dtype(dtype).itemsize) + 77
    _check(run, every_place, op, signed_items(np.random.default_rng(2), length, 0.5, dtype), length)


def test_columns_of_every_type_move_bit_for_bit(place):
    """Random bits include NaNs with payloads and subnormals, which any arithmetic would change."""
    random = np.random.default_rng(3)
    mask = torch.from_numpy(random.random(9001) < 0.5)
    columns = tuple(
        torch.from_numpy(random.integers(0, 256, 9001 * TORCH_TYPES[name].itemsize, np.uint8)).view(TORCH_TYPES[name])
        for name in ("f8e5m2", "f64", "f16", "bf16", "f32")
    )
    expected = tuple(each.view(getattr(torch, f"int{8 * each.itemsize}"))[mask].view(each.dtype) for each in columns)
    assert_same(run(place, ws.select, columns, flags=mask), expected)


def test_any_flag_but_zero_is_true(place):
    x = torch.arange(5)
    assert run(place, ws.select, x, flags=torch.tensor([0, 256, -1, 0, 2**31 - 1]).int()).tolist() == [1, 2, 4]
    assert run(place, ws.select, x, flags=torch.tensor([0.5, -0.0, torch.nan, 0.0, -2.0])).tolist() == [0, 2, 4]


def test_a_predicate_takes_other_arrays_and_scalars(place):
    x, key = torch.arange(7000, dtype=torch.int16), torch.randn(7000, generator=torch.Generator().manual_seed(0))
    for limit, step in ((0.5, 2), (-1.25, 7)):
        result = run(place, ws.select, x, "key > limit and x % step == 0", key=key, limit=limit, step=step)
        assert_same(result, x[(key > limit) & (x % step == 0)])
    assert_same(run(place, ws.select, x, "key > limit", key=key, limit=torch.tensor(0.25)), x[key > 0.25])


def test_a_partition_keeps_its_columns_together(place):
    a, b = torch.arange(5003, dtype=torch.int64), torch.arange(5003).to(torch.uint8)
    masks = a % 3 == 0, (a % 3 != 0) & (b > 100), (a % 3 != 0) & (b <= 100)
    parts = run(place, ws.partition, (a, b), "x0 % 3 == 0", "x1 > 100")
    assert_same(parts, tuple((a[mask], b[mask]) for mask in masks))


def test_the_joined_layout_is_rocprims(place):
    array, count = run(place, ws.partition, torch.tensor([1, 2, 3, 4, 5]), "x % 2 == 0", layout="joined")
    assert (array.tolist(), count.item()) == ([2, 4, 5, 3, 1], 2)


def test_unique_compares_values_and_carries_others_along(place):
    keys = torch.tensor([0.0, -0.0, 1, 1, torch.nan, torch.nan, 1, 1] * 900, dtype=torch.bfloat16)
    values = torch.arange(len(keys))
    firsts = values[torch.tensor([1, 0, 1, 0, 1, 1, 1, 0] * 900).bool()]
    assert_same(run(place, ws.unique_consecutive, keys, values=values), (keys[firsts], firsts))


def test_nonzero_gives_coordinates_or_flat_indices(place):
    x = torch.rand(7, 33, 41, generator=torch.Generator().manual_seed(0)) < 0.3
    assert_same(run(place, ws.nonzero, x), x.nonzero())
    assert_same(run(place, ws.nonzero, x.permute(2, 0, 1)), x.permute(2, 0, 1).nonzero())
    assert_same(run(place, ws.nonzero, x, flat=True), np.flatnonzero(x.numpy()))


@pytest.mark.parametrize("name", ["f64", "f32", "f16", "bf16"])
def test_a_sum_of_floats_is_rounded_once(place, name):
    """Every sum of these is exact in f32, and most are not in 16 bits."""
    x = torch.from_numpy(signed_items(np.random.default_rng(4), 40_000, 0.6) / 8).to(TORCH_TYPES[name])
    assert_same(run_small(place, ws.cumsum, x), x.double().cumsum(0).to(x.dtype))


def test_a_long_sum_of_floats_does_not_stall(place):
    """In f32 alone, 2^24 + 1 is 2^24, and the sum would stay there."""
    x = torch.zeros(100_000)
    x[0], x[2048::2048] = 2.0**24, 1
    assert abs(run_small(place, ws.cumsum, x)[-1].item() - (2**24 + 48)) <= 2


def test_a_sum_keeps_infinity_and_negative_zero(place):
    x = torch.full((3000,), -0.0)
    x[1500], x[1501:] = torch.inf, 1
    assert_same(run_small(place, ws.cumsum, x), torch.cat([x[:1500], torch.full((1500,), torch.inf)]))


def test_a_sum_of_integers_uses_all_its_bits_and_then_wraps(place):
    x = np.random.default_rng(5).integers(-(2**63), 2**63, 40_000)
    assert_same(run_small(place, ws.cumsum, torch.from_numpy(x)), np.cumsum(x))
    assert_same(run_small(place, ws.cumsum, torch.from_numpy(x), dtype="i8"), np.cumsum(x, dtype=np.int8))
    assert_same(run_small(place, ws.cumsum, torch.from_numpy(x > 0), dtype=np.int32), np.cumsum(x > 0, dtype=np.int32))


def test_a_subnormal_is_not_zero_or_its_neighbour(place):
    x = torch.tensor([0, 1, 1, 2, 0, -(2**31)], dtype=torch.int32).view(torch.float32)
    assert run(place, ws.nonzero, x, flat=True).tolist() == [1, 2, 3]
    assert_same(run(place, ws.unique_consecutive, x), x[[0, 1, 3, 4]])


@pytest.mark.parametrize(
    "op, dtype, numbers",
    [
        ("three ways", np.int8, {"threads": 64, "items_per_thread": 7}),
        ("cumsum", np.int16, {"threads": 192, "vector_bytes": 4, "status_bytes": 8, "back_off": 0}),
        ("unique", np.int64, {"threads": 1024, "vector_bytes": 2}),
    ],
)
def test_unusual_schedules(op, dtype, numbers):
    function, arguments, options, _, answer = OPS[op]
    x = signed_items(np.random.default_rng(6), 20_001, 0.5, dtype)
    for device, schedule in (("sim:gfx942", numbers), ("cpu", {"items_per_thread": 77})):
        assert_same(function(x, *arguments, **options, device=device, schedule=schedule), answer(x), device)
