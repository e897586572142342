"""On a GPU, the backends follow PyTorch's stream, never wait, and can be captured."""

import bitsandbytes as bnb
import pytest
import torch
from torch.nn import functional

from hosting import compiled, fill_cache, fresh_dynamo, small_integers, torch_device  # noqa: F401
from wavesmith import bitsandbytes
from wavesmith.pytorch import choices, report

pytestmark = pytest.mark.gpu


def layer(x, weight, residual):
    return (functional.linear(x, weight).relu() + residual).cumsum(0) * 0.5


def inputs_on(place):
    return [place.put(small_integers(*shape).half()) for shape in ((24, 4096), (40, 4096), (24, 40))]


def check_on_a_side_stream_and_in_a_graph(function, expected, x):
    side, fresh = torch.cuda.Stream(), small_integers(*x.shape).to(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        function()  # so that the allocator has what it needs
        torch.cuda._sleep(10**9)
        x.copy_(fresh)  # a launch on another stream would read the old values
        found = function()
        assert not side.query()
    side.synchronize()
    torch.testing.assert_close(found, expected())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = function()
    for _ in range(2):
        x.copy_(small_integers(*x.shape))
        graph.replay()
        torch.testing.assert_close(found, expected())


@pytest.mark.parametrize("matmul", ["always", "faster"])
def test_a_compiled_function_follows_the_stream(real_place, matmul):
    inputs, function = inputs_on(real_place), compiled(layer, real_place, matmul)
    function(*inputs)
    real_place.require_gpu()
    check_on_a_side_stream_and_in_a_graph(lambda: function(*inputs), lambda: layer(*inputs), inputs[0])
    assert len(report().timings) == (matmul == "faster")


def test_a_float_that_dynamo_makes_a_tensor_does_not_split_a_kernel(real_place):
    def norm(x, eps):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)

    function, x = compiled(norm, real_place, dynamic=True), real_place.put(torch.randn(5, 64))
    for eps in (0.25, 1e-6):
        torch.testing.assert_close(function(x, eps), norm(x, eps))
    real_place.require_gpu()
    assert report().graphs == report().kernels.total() == 1 and report().taken["aten.add.Tensor"] == 1


@pytest.mark.parametrize("rows", [8, 300])
@torch.no_grad()
def test_a_4_bit_layer_follows_the_stream(real_place, rows):
    x, weight = real_place.put(small_integers(rows, 256).half()), small_integers(48, 256).sign().half()
    linear = bnb.nn.Linear4bit(
        256, 48, bias=False, compute_dtype=torch.float16, compress_statistics=False, quant_type="nf4"
    )
    linear.load_state_dict({"weight": weight})
    linear, weight = linear.to(torch_device(real_place)), real_place.put(weight)
    bitsandbytes.enable()
    try:
        linear(x)
        real_place.require_gpu()
        check_on_a_side_stream_and_in_a_graph(lambda: linear(x), lambda: x @ weight.T, x)
    finally:
        bitsandbytes.disable()


def test_a_choice_is_timed_once_and_never_during_a_capture(real_place, monkeypatch, tmp_path):
    inputs = inputs_on(real_place)
    compiled(layer, real_place)(*inputs)
    real_place.require_gpu()
    layer(*inputs)
    timed, seconds = [], choices._seconds
    monkeypatch.setattr(choices, "_seconds", lambda *given: timed.append(given) or seconds(*given))
    monkeypatch.setattr(choices, "_path_for", lambda *key: tmp_path / "choice")

    def as_a_new_process():
        torch._dynamo.reset()
        monkeypatch.setattr(choices, "_known", {})
        return compiled(layer, real_place, "faster")

    function, graph = as_a_new_process(), torch.cuda.CUDAGraph()
    with monkeypatch.context() as patch:  # PyTorch cannot trace during a capture, so this one is only pretended
        patch.setattr(choices, "_is_capturing", lambda: True)
        function(*inputs)
    with torch.cuda.graph(graph):
        found = function(*inputs)
    graph.replay()
    torch.testing.assert_close(found, layer(*inputs))
    assert not timed
    function(*inputs)
    count = len(timed)
    torch.testing.assert_close(as_a_new_process()(*inputs), layer(*inputs))
    assert len(timed) == count > 0
