"""Inputs that have broken other libraries' select."""

import numpy as np
import pytest
import torch

import wavesmith as ws
from selecting import assert_same, default_tile, run


@pytest.mark.parametrize("chip", ["gfx942", "gfx1201"])
def test_no_barrier_is_missing(chip):
    x, device = np.arange(100_000, dtype=np.int32), ws.SimulatedDevice(chip, order="reversed", resident=8)
    parts = ws.partition(x, "x % 3 == 0", "x % 3 == 1", device=device)
    assert [len(part) for part in parts] == [33334, 33333, 33333]
    assert_same(parts, (x[0::3], x[1::3], x[2::3]))


def test_nothing_is_written_past_the_end(place):
    length = 65 * default_tile(place, 4) + 1
    x, room = torch.arange(1, length + 1, dtype=torch.int32), place.put(torch.full((length + 64,), -7).int())
    _, count = place.call(ws.select, place.put(x), "x > 0", out=room[:length])
    assert count.item() == length
    assert_same(room.cpu(), torch.cat([x, torch.full((64,), -7).int()]))


def _zeros(place, length):
    if place.is_gpu:
        return torch.zeros(length, dtype=torch.uint8, device="cuda")
    return torch.from_numpy(np.zeros(length, np.uint8))  # its pages are mapped only when touched


@pytest.mark.parametrize("length", [2**31 + 1, 2**32 + 5])
def test_a_length_does_not_wrap(real_place, length):
    x = _zeros(real_place, 64 if real_place.also_compile_for else length)
    x[-1] = 7
    assert real_place.call(ws.select, x, "x > 0").tolist() == [7]
    out, count = real_place.call(ws.nonzero, x, flat=True, out=real_place.put(torch.zeros(2, dtype=torch.int64)))
    assert (out.tolist(), count.item()) == ([len(x) - 1, 0], 1)


def test_a_count_does_not_wrap(real_place):
    x = _zeros(real_place, 64 if real_place.also_compile_for else 2**32 + 5)
    x[-1] = 7
    out = tuple(real_place.put(torch.ones(2, dtype=torch.uint8)) for _ in range(2))
    (selected, rejected), counts = real_place.call(ws.partition, x, "x == 0", out=out)
    assert (selected.tolist(), rejected.tolist(), counts.tolist()) == ([0, 0], [7, 1], [len(x) - 1, 1])


def test_strides_past_32_bits(place):
    x = _zeros(place, 3 * (2**31 + 64)).view(3, -1)[:, :64]
    x.copy_(torch.arange(192).view(3, 64))
    assert place.call(ws.select, x, "x % 2 == 1").tolist() == list(range(1, 192, 2))


def test_the_padding_of_a_last_tile_is_never_kept(place):
    """It repeats the last item, which passes this predicate."""
    assert run(place, ws.select, torch.tensor([-1, 5], dtype=torch.int32), "x > 0").tolist() == [5]


@pytest.mark.parametrize("predicate, count", [("x < 0", 0), ("x >= 0", 300)])
def test_a_predicate_that_the_compiler_can_decide(place, predicate, count):
    assert run(place, ws.select, torch.ones(300, dtype=torch.uint8), predicate).tolist() == [1] * count
