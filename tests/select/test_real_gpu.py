"""Streams, graphs and the largest inputs. Run with --device cuda:0 or --device hip:0."""

import numpy as np
import pytest
import torch

import wavesmith as ws

pytestmark = pytest.mark.gpu


@pytest.fixture
def x(real_place):
    values = torch.randint(-100, 100, (2**22,), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    for view in (values[:64], values[1:64]):
        real_place.run(ws.select, view, "x > t", t=0)
    real_place.run(ws.select, values[:64].to(torch.uint8), "x > 0")
    real_place.require_gpu()
    return real_place.put(values)


def test_eight_streams_of_a_thousand_calls_of_mixed_sizes(x):
    random, streams = np.random.default_rng(0), [torch.cuda.Stream() for _ in range(8)]
    checked = 0
    for _ in range(20):
        starts, lengths = random.integers(0, 8, (50, 8)) * 2, (2 ** random.uniform(0, 22, (50, 8))).astype(int) - 1
        cases = [
            (x[start : start + length], int(random.integers(-110, 110)), stream)
            for row in zip(starts, lengths, strict=True)
            for start, length, stream in zip(*row, streams, strict=True)
        ]
        outs, counts = [torch.full_like(view, 999) for view, _, _ in cases], x.new_full((400,), -1, dtype=torch.int64)
        torch.cuda.synchronize()
        # The calls queue up behind this, and then all run at once.
        torch.cuda._sleep(200_000_000)
        for stream in streams:
            stream.wait_stream(torch.cuda.current_stream())
        for (view, limit, stream), out, count in zip(cases, outs, counts, strict=True):
            ws.select(view, "x > t", t=limit, out=out, count=count, stream=stream)
        torch.cuda.synchronize()
        for (view, limit, _), out, count in zip(cases, outs, counts.tolist(), strict=True):
            assert torch.equal(out[:count], view[view > limit])
            checked += 1
    assert checked == 8 * 1000


def test_a_call_with_out_does_not_wait(x):
    side, late, out = torch.cuda.Stream(), torch.zeros_like(x), torch.empty_like(x)
    with torch.cuda.stream(side):
        ws.select(late, "x > t", t=0, out=out)  # loading code and growing PyTorch's pool may wait
        torch.cuda.synchronize()
        torch.cuda._sleep(400_000_000)
        late.copy_(x)
        _, count = ws.select(late, "x > t", t=0, out=out)
    assert not side.query()
    side.synchronize()
    assert torch.equal(out[:count], x[x > 0])


def test_a_call_without_out_waits_for_the_stream_that_it_is_given(x):
    side, late = torch.cuda.Stream(), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        late.copy_(x)
    assert torch.equal(ws.select(late, "x > t", t=0, stream=side), x[x > 0])


def test_a_graph_replays_the_call_on_new_data(x):
    out, graph = torch.zeros_like(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _, count = ws.select(x, "x > t", t=0, out=out)
    assert not out.any(), "the capture ran the kernel"
    for _ in range(3):
        x -= 20
        graph.replay()
        assert torch.equal(out[:count], x[x > 0])


def test_more_than_2_to_the_32_items_are_kept(x):
    items = torch.randint(1, 256, (2**32 + 5,), dtype=torch.uint8, device=x.device)
    items[[3, 2**31]] = 0
    kept = ws.select(items, "x > 0")
    assert len(kept) == 2**32 + 3
    assert torch.equal(kept, torch.cat([items[:3], items[4 : 2**31], items[2**31 + 1 :]]))


@pytest.mark.parametrize("launcher", ["iree", "plan"])
def test_either_launcher_takes_host_and_gpu_arrays(real_place, x, launcher):
    assert torch.equal(ws.select(x[4:], "x > t", t=0, launcher=launcher), x[4:][x[4:] > 0])
    host = x.cpu().numpy()[::2]
    assert np.array_equal(ws.select(host, "x > t", t=0, device=real_place.name, launcher=launcher), host[host > 0])
