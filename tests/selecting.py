"""What the tests of the select family share: small tiles, awkward lengths, and exact comparison."""

import numpy as np
import torch

from wavesmith.runtime.devices import find_device
from wavesmith.schedules import Overrides, numbers_for
from wavesmith.targets import find_target


def target_of(place):
    return find_target(place.also_compile_for) if place.also_compile_for else find_device(place.name).target


def small_tiles(place):
    """Two waves of two rows, so that a few thousand items span several look-back windows."""
    target = target_of(place)
    if target.driver == "cpu":
        return {"items_per_thread": 256}
    return {"threads": 2 * target.wave_size, "items_per_thread": 8, "loads_in_flight": 1}


def run_small(place, function, *args, **named):
    if place.also_compile_for:
        function.precompile(place.also_compile_for, *args, **named, schedule=small_tiles(place))
        return function(*args, **named)
    return run(place, function, *args, **named, schedule=small_tiles(place))


def run(place, function, *args, **named):
    """Like `place.run`, for arguments and results that are nested in tuples."""
    args, named = _each(place.put, args), {name: _each(place.put, value) for name, value in named.items()}
    return _each(lambda array: array.cpu(), place.call(function, *args, **named))


def _each(change, value):
    return tuple(_each(change, each) for each in value) if isinstance(value, tuple) else change(value)


def edge_lengths(place):
    """Around a wave, a wave's share, a tile, one look-back window and two, for `small_tiles`."""
    wave = max(32, target_of(place).wave_size)
    tile = 16 * wave
    edges = (wave, tile // 2, tile, wave * tile, (wave + 1) * tile, (2 * wave + 1) * tile)
    return [0, 1, *(edge + step for edge in edges for step in (-1, 0, 1))]


def default_tile(place, item_size):
    """Of a select on one contiguous column, or an upper bound on it."""
    target = target_of(place)
    numbers, _ = numbers_for("select", target, Overrides())
    return min(numbers["threads"] * numbers["items_per_thread"], numbers["tile_bytes"] // item_size)


def signed_items(random, length, share, dtype=np.float32):
    """About this share is positive. Neighbours differ, so a misplaced item shows."""
    sizes = random.integers(1, 120, length)
    return np.where(random.random(length) < share, sizes, -sizes).astype(dtype)


def assert_same(result, expected, note=""):
    """Bit for bit. Either may be a tensor, a NumPy array or a tuple of them."""
    if isinstance(expected, tuple):
        assert len(result) == len(expected), note
        for pair in zip(result, expected, strict=True):
            assert_same(*pair, note)
        return
    result, expected = (torch.from_numpy(a.copy()) if isinstance(a, np.ndarray) else a for a in (result, expected))
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape), note
    bits = getattr(torch, f"int{8 * result.itemsize}")
    np.testing.assert_array_equal(result.view(bits).numpy(), expected.view(bits).numpy(), err_msg=str(note))
