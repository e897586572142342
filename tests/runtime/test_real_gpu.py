"""Streams, graphs and both launchers. Run with --device cuda:0 or --device hip:0."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import wavesmith as ws
from wavesmith.compiler import iree
from wavesmith.jit import cache
from wavesmith.ops.kernel_list import read_kernel_list
from wavesmith.runtime.devices import find_device
from wavesmith.runtime.loading import Kernels
from wavesmith.schedules import Overrides
from wavesmith.targets import find_target

pytestmark = pytest.mark.gpu
SAXPY = ws.elementwise("a * x + y")
SAMPLES = Path(__file__).parents[2] / "samples" / "kernels.toml"


@pytest.fixture
def x(real_place):
    values = torch.arange(100_003, dtype=torch.float32) % 1000
    real_place.run(SAXPY, 2.0, values, values)
    real_place.require_gpu()
    return real_place.put(values)


def test_a_launch_follows_earlier_work_on_the_current_stream(x):
    side, late = torch.cuda.Stream(), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        late.copy_(x)
        result = SAXPY(2.0, late, late)
    assert not side.query(), "the call waited for the GPU"
    side.synchronize()
    assert torch.equal(result, 3 * x)


def test_a_launch_goes_to_the_stream_that_it_is_given(x):
    side, late = torch.cuda.Stream(), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        late.copy_(x)
    result = SAXPY(2.0, late, late, stream=side)
    side.synchronize()
    assert torch.equal(result, 3 * x)


def test_a_graph_replays_the_launch_and_the_copy_for_an_overlap(x):
    expected, graph = x.cpu(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        SAXPY(2.0, x[:-4], x[:-4], out=x[4:])
        fresh = SAXPY(1.0, x, x)
    assert torch.equal(x.cpu(), expected), "the capture ran the kernel"
    for _ in range(2):
        graph.replay()
        expected[4:] = 3 * expected[:-4]
    assert torch.equal(x.cpu(), expected)
    assert torch.equal(fresh.cpu(), 2 * expected)


def test_threads_with_streams_of_their_own(x):
    def work(factor):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(torch.equal(SAXPY(float(factor), x, x), (factor + 1) * x) for _ in range(200))

    torch.cuda.synchronize()
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_a_thread_that_has_never_used_the_gpu(x):
    out = torch.empty_like(x)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(SAXPY, 2.0, x, x, out=out).result()
    assert torch.equal(out, 3 * x)


@pytest.mark.parametrize("launcher", ["iree", "plan"])
def test_either_launcher_takes_host_and_gpu_arrays(real_place, x, launcher):
    assert torch.equal(SAXPY(2.0, x[4:], x[4:], launcher=launcher), 3 * x[4:])
    host = x.cpu().numpy()
    assert np.array_equal(SAXPY(2.0, host, host, device=real_place.name, launcher=launcher), 3 * host)


def test_cupy_arrays_serve_as_inputs_and_as_out(x):
    cupy = pytest.importorskip("cupy")
    theirs = cupy.asarray(x.cpu().numpy())
    assert torch.equal(SAXPY(2.0, theirs, x), 3 * x)
    SAXPY(2.0, theirs[:-4], theirs[:-4], out=theirs[4:])
    assert np.array_equal(theirs[4:].get(), 3 * x[:-4].cpu().numpy())


@pytest.mark.parametrize("launcher", ["iree", "plan"])
def test_a_program_runs_on_gpu_tensors(real_place, launcher):
    target = (
        find_target(real_place.also_compile_for) if real_place.also_compile_for else find_device(real_place.name).target
    )
    listed = next(entry for entry in read_kernel_list(SAMPLES) if entry.name == "my_op")
    bundle = cache.obtain(
        cache.path_for(target, "my_op"), lambda: listed.build(target, Overrides(), iree.Options()), "my_op"
    )
    real_place.require_gpu()
    x, y = (torch.randint(-9, 9, (70, 333), device="cuda").float() for _ in range(2))
    squares, sums = Kernels(bundle)["my_op"](x, y.T.contiguous().T, launcher=launcher)
    assert torch.equal(squares, (x - y) ** 2)
    assert torch.equal(sums, x.sum(dim=1))
