"""Exact inputs for matrix products, and a way to run one tile of a target's table, which is one compile."""

import torch

from wavesmith.ops.gemm.table import table_for
from wavesmith.runtime.devices import find_device
from wavesmith.schedules import Overrides
from wavesmith.targets import find_target

LARGEST, SMALLEST = 0, -1


def integers(shape, dtype=torch.float32, seed=0, low=-3, high=4):
    """Their sums are exact in f32, in any order."""
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randint(low, high, shape, generator=generator).to(dtype)


def padded(matrix, pad):
    """The same values, with a leading dimension. What lies between the rows would show in a result."""
    room = torch.full((*matrix.shape[:-1], -(-matrix.shape[-1] // 16) * 16 + pad), 100.0).to(matrix.dtype)
    room[..., : matrix.shape[-1]] = matrix
    return room[..., : matrix.shape[-1]]


def laid_out(matrix, letter, pad=16):
    return padded(matrix, pad) if letter == "n" else padded(matrix.mT, pad).mT


def factors(m, n, k, dtype, layout="nn", batch=(), pad=16):
    a, b = integers((*batch, m, k), dtype, 1), integers((*batch, k, n), dtype, 2)
    return laid_out(a, layout[0], pad), laid_out(b, layout[1], pad)


def exact(a, b):
    return a.double() @ b.double()


def target_of(place):
    """The chip whose code a test is about."""
    return find_target(place.also_compile_for) if place.also_compile_for else find_device(place.name).target


def one_tile(target, type_name, which=SMALLEST, **changes):
    if target.driver == "cpu":
        return None
    schedules = table_for(target, Overrides()).all_tiles(type_name, "nn")
    numbers = schedules[which % len(schedules)].numbers() | {"split_k": 1} | changes
    return {"tiles": [numbers], "shapes": []}


def run(place, function, *args, tile=None, **named):
    """`tile` is the arguments of `one_tile` after the target. With none, the call takes the default schedules."""

    def schedule(target):
        return one_tile(target, *tile[:2], **(tile[2] if tile[2:] else {})) if tile else None

    args = list(map(place.put, args))
    named = {
        name: {key: place.put(each) for key, each in value.items()} if name == "operands" else place.put(value)
        for name, value in named.items()
    }
    if place.also_compile_for:
        function.precompile(place.also_compile_for, *args, **named, schedule=schedule(target_of(place)))
    return function(*args, **named, schedule=schedule(find_device(place.name).target), device=place.name).cpu()


def assert_same(found, wanted):
    """`wanted` is exact, and rounds once."""
    torch.testing.assert_close(found.double(), wanted.to(found.dtype).double(), rtol=0, atol=0, equal_nan=True)
