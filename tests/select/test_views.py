"""Any view goes in, any view takes the result, and out= never makes the call wait or overflow."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import wavesmith as ws
from selecting import assert_same, run, signed_items

VIEWS = {
    "misaligned": lambda a: a[1:],
    "every third": lambda a: a[::3],
    "rows": lambda a: a.view(96, 128)[:, 3:100],
    "transposed": lambda a: a.view(96, 128).T,
    "broadcast": lambda a: a[:100].expand(70, 100),
    "contiguous in three dimensions": lambda a: a.view(8, 12, 128),
    "more dimensions than a kernel takes": lambda a: a.view(2, 2, 2, 2, 2, 3, 4, 32).permute(7, 6, 5, 4, 3, 2, 1, 0),
    "no dimensions": lambda a: a[5],
    "empty": lambda a: a.view(96, 128)[:, :0],
}


@pytest.fixture
def x():
    return torch.from_numpy(signed_items(np.random.default_rng(0), 96 * 128, 0.5, np.int16))


@pytest.mark.parametrize("view", VIEWS)
def test_items_come_in_row_major_order(place, x, view):
    x = VIEWS[view](x)
    assert_same(run(place, ws.select, x, "x > 0"), x[x > 0])


def test_strided_inputs_of_the_other_ops(place, x):
    x = (x // 100)[::2]
    assert_same(run(place, ws.unique_consecutive, x), torch.unique_consecutive(x))
    assert_same(run(place, ws.cumsum, x), x.cumsum(0))


@pytest.mark.parametrize("device", ["cpu", "sim:gfx942"])
def test_numpys_own_kinds_of_view(x, device):
    x = x.numpy()
    unaligned = np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1)
    for view in (x[::-1], x.astype(">i2"), unaligned):
        assert_same(ws.select(view, "x > 0", device=device), view[view > 0].astype(np.int16))
    out = np.zeros(len(x), ">i2")
    _, count = ws.select(x, "x > 0", out=out[::-1], device=device)
    assert out[::-1].tolist() == x[x > 0].tolist() + [0] * (len(x) - count)


@pytest.mark.parametrize("start, step", [(0, 1), (1, 1), (3, 1), (1, 2)])
@pytest.mark.parametrize("length", [0, 1, 1001, 7000])
def test_out_takes_what_fits_and_the_count_says_how_many_there_were(place, x, start, step, length):
    rooms = [place.put(torch.zeros(15_000, dtype=x.dtype)) for _ in range(2)]
    out = tuple(room[start::step][:length] for room in rooms)
    returned, counts = place.call(ws.partition, place.put(x), "x > 0", out=out)
    assert returned is out
    assert counts.device == rooms[0].device
    for room, part, count in zip(rooms, (x[x > 0], x[x <= 0]), counts.tolist(), strict=True):
        expected = torch.zeros(15_000, dtype=x.dtype)
        expected[start::step][: min(length, len(part))] = part[:length]
        assert_same(room.cpu(), expected)
        assert count == len(part)


def test_the_caller_may_bring_the_count(place, x):
    counts = place.put(torch.full((3,), -1))
    place.call(ws.select, place.put(x), "x > 0", out=place.put(torch.empty_like(x)), count=counts[1])
    assert counts.tolist() == [-1, (x > 0).sum(), -1]


@pytest.mark.parametrize("shift", [0, 32])
def test_out_may_overlap_the_input(place, x, shift):
    room = place.put(x.repeat(20))
    x = room[: len(room) - shift]
    expected = torch.cat([x[x > 0], x[x <= 0].flip(0)]).cpu()
    place.call(ws.partition, x, "x > 0", layout="joined", out=room[shift:])
    assert_same(room[shift:].cpu(), expected)


class _Foreign:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_arrays_of_any_dlpack_library(place, x):
    out, count = place.put(torch.zeros_like(x)), place.put(torch.tensor(0))
    place.call(ws.select, _Foreign(place.put(x)), "x > 0", out=_Foreign(out), count=_Foreign(count))
    assert_same(out[:count].cpu(), x[x > 0])


def test_threads_do_not_share_state(real_place, x):
    x = real_place.put(x.repeat(30))

    def work(limit):
        return all(torch.equal(real_place.call(ws.select, x, "x > t", t=limit), x[x > limit]) for _ in range(10))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(-40, 40, 10)))
