"""What the tests of the provider, and of all that is built on it, share."""

import pytest
import torch

from wavesmith.jit import cache
from wavesmith.ops import ahead_of_time as recording
from wavesmith.pytorch import report
from wavesmith.targets import find_target


@pytest.fixture(autouse=True, scope="module")
def fill_cache(request):
    """Under --fill-cache, what a module's tests needed on the CPU is compiled for that target too."""
    yield
    if target := request.config.getoption("--fill-cache"):
        recording.precompile(find_target(target))


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
    torch.manual_seed(0)
    report(reset=True)


def compiled(function, place, matmul="always", **settings):
    options = {"matmul": matmul} | ({"device": place.name} if place.is_simulated else {})
    return torch.compile(function, backend="wavesmith", options=options, **settings)


def torch_device(place):
    return place.put(torch.empty(1)).device


def obtained_count():
    return len(cache._in_memory)


def small_integers(*shape, dtype=torch.float32):
    """Sums of their products are exact."""
    return torch.randint(-3, 4, shape).to(dtype)
