"""take and put, and several calls in one launch."""

import numpy as np
import pytest
import torch

import wavesmith as ws
from wavesmith.ops.rowwise.together import together
from wavesmith.runtime.arrays import address_of
from wavesmith.runtime.kernel import Holding
from wavesmith.sim import SimulationError

LOOK_UP = ws.rowwise("(row := take(table, ids)), row * rsqrt(mean(row * row))")
WRITE = ws.rowwise("put(x * 2, ids)")


def test_an_embedding_and_its_norm_are_one_kernel(place):
    table, ids = torch.randn(50, 72), torch.tensor([[3, 49, 0], [7, 7, 1]])
    rows, normed = place.run(LOOK_UP, table=table, ids=ids[..., None])
    assert torch.equal(rows, table[ids])
    torch.testing.assert_close(normed, torch.nn.functional.rms_norm(table[ids], (72,), eps=0))


def test_a_cache_write_changes_only_its_rows(place):
    cache, x, ids = torch.randn(2, 3, 9, 16), torch.randn(2, 3, 2, 16), torch.tensor([8, 2], dtype=torch.int32)
    expected, cache = cache.index_copy(2, ids.long(), x * 2), place.put(cache)
    place.call(WRITE, place.put(x), place.put(ids[:, None]), out=cache.movedim(2, 0).unsqueeze(3))
    assert torch.equal(cache.cpu(), expected)


@pytest.mark.parametrize("index", [-1, 50])
def test_an_index_out_of_range_is_refused_on_the_host(index):
    with pytest.raises(ws.ArgumentError, match=f"ids holds {index}, and table has 50 entries"):
        LOOK_UP(table=np.ones((50, 72), "f4"), ids=np.array([[[0], [index], [0]]] * 2))


def bound(kernel, device, *arguments, out):
    kernel(*arguments, out=out, device=(holding := Holding(device)))
    return holding.call, holding.call.bound.by_position(holding.values)


def addresses(values):
    return [address_of(each) if isinstance(each, np.ndarray) else 0 for each in values]


def test_where_the_host_cannot_see_the_ids_the_kernel_traps():
    arrays = np.ones((50, 72), "f4"), np.array([[[0], [50], [0]]] * 2)
    call, values = bound(LOOK_UP, "sim:gfx942", *arrays, out=[np.empty((2, 3, 72), "f4") for _ in range(2)])
    with pytest.raises(SimulationError) as caught:
        call.launch(addresses(values), values, 0)
    assert caught.value.kind == "trap"


def test_independent_calls_share_a_launch():
    device, random = ws.SimulatedDevice("gfx942"), np.random.default_rng(0)
    x, y, whole = (
        random.standard_normal((37, 64), "f4"),
        random.standard_normal((3, 9000), "f4"),
        np.zeros((3, 9064), "f4"),
    )
    sums = np.zeros((37, 1), "f4")
    parts = [
        bound(ws.rowwise("sum(x) * a"), device, x, 2.0, out=sums),
        bound(ws.rowwise("x + b"), device, y, 3.0, out=whole[:, :9000]),
        bound(ws.rowwise("x + b"), device, x[:3], 4.0, out=whole[:, 9000:]),
    ]
    values = [each for _, own in parts for each in own]
    together([call for call, _ in parts])(addresses(values), values, 0)
    assert len(device.launches) == 1
    np.testing.assert_allclose(sums, x.sum(1, keepdims=True) * 2, atol=1e-5)
    np.testing.assert_array_equal(whole, np.hstack([y + 3, x[:3] + 4]))
