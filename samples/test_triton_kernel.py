"""Test a Triton kernel for four AMD chips with no GPU: `pytest samples/test_triton_kernel.py`."""

import pytest
import torch
import triton
import triton.language as tl

import wavesmith.triton
from wavesmith.sim import SimulationError


@triton.jit
def squared_relu(x, out, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    positive = tl.maximum(tl.load(x + places, places < count), 0)
    tl.store(out + places, positive * positive, places < count)


@pytest.fixture(params=["gfx942", "gfx950", "gfx1100", "gfx1201"])
def amd_gpu(request):
    with wavesmith.triton.simulate(request.param) as device:
        yield device


def test_it_agrees_with_pytorch(amd_gpu):
    x, out = torch.randn(1000), torch.empty(1000)
    squared_relu[(4,)](x, out, 1000, BLOCK=256)
    assert torch.equal(out, x.relu() ** 2)


def test_a_count_that_is_too_large_is_caught(amd_gpu):
    with pytest.raises(SimulationError, match=r"out-of-bounds.*test_triton_kernel\.py:\d+"):
        squared_relu[(4,)](torch.randn(1000), torch.empty(1000), 1001, BLOCK=256)


def test_narrow_blocks_are_estimated_to_be_slower(amd_gpu):
    x, out = torch.zeros(2, 2**22)

    def seconds(block):
        (estimate,) = amd_gpu.estimate(lambda: squared_relu[(2**22 // block,)](x, out, 2**22, BLOCK=block))
        return estimate.seconds

    assert seconds(32) > seconds(2048)
