"""Where a fused kernel could part from eager: roundings, scalars, default types, strides and writes to inputs."""

import random

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from hosting import compiled, fresh_dynamo, small_integers, torch_device  # noqa: F401
from wavesmith.compiler import iree
from wavesmith.jit import cache
from wavesmith.pytorch import backend, report


def assert_same(function, place, *inputs, **settings):
    inputs = [place.put(each) for each in inputs]
    found, expected = compiled(function, place, **settings)(*inputs), function(*inputs)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True, check_stride=True)
    return found


def test_a_value_is_rounded_before_it_decides_anything(place):
    def ties(x):
        return (x / 3 == (x / 3).amax(-1, keepdim=True)).sum(-1)

    assert assert_same(ties, place, torch.tensor([[1, 2, 5], [7, 1, 0.5]]).bfloat16()).tolist() == [1, 1]
    assert assert_same(lambda x: (x * x).float(), place, torch.tensor([300.0]).half()).item() == torch.inf


def test_a_product_is_rounded_before_a_cast(real_place):
    a = torch.full((8, 16), 100.0).half()
    assert assert_same(lambda a: (a @ a.T).float(), real_place, a).isinf().all()


STEPS = [
    *(lambda x, y, s: x + y, lambda x, y, s: x - y, lambda x, y, s: x * y, lambda x, y, s: x / y),
    *(lambda x, y, s: x + s, lambda x, y, s: s - x, lambda x, y, s: x * s, lambda x, y, s: x / 4),
    *(lambda x, y, s: x**2, lambda x, y, s: x**3, lambda x, y, s: x.abs().sqrt(), lambda x, y, s: x.clamp(max=s)),
    *(lambda x, y, s: functional.leaky_relu(x, s), lambda x, y, s: x.where(x > y, s), lambda x, y, s: x * 300),
]
DECISIONS = [
    *(lambda x, y, s: x == y, lambda x, y, s: x < y, lambda x, y, s: x >= s, lambda x, y, s: x.isinf()),
    *(lambda x, y, s: x.floor(), lambda x, y, s: x.round(), lambda x, y, s: x.ceil(), lambda x, y, s: x.sign()),
    *(lambda x, y, s: x % s, lambda x, y, s: x.clamp(-99, 99).fmod(y), lambda x, y, s: x.logical_not()),
    *(lambda x, y, s: x.float(), lambda x, y, s: x.nan_to_num().clamp(-99, 99).int(), lambda x, y, s: x.argmax()),
    *(lambda x, y, s: x == x.amax(), lambda x, y, s: (x, x - y)),
]


@pytest.mark.sampled
@pytest.mark.parametrize("seed", [s if s < 4 else pytest.param(s, marks=pytest.mark.full) for s in range(60)])
def test_graphs_of_16_bit_ops_give_eagers_bits(every_place, seed):
    rng, dtype = random.Random(seed), (torch.bfloat16, torch.float16)[seed % 2]

    def draw(forms, count):
        return (
            rng.choice(forms),
            rng.randrange(max(0, count - 3), count),
            rng.randrange(count),
            rng.choice([0.3, -1.7, 7]),
        )

    steps, decisions = [draw(STEPS, count) for count in range(2, 8)], [draw(DECISIONS, 8) for _ in range(4)]

    def graph(*values):
        for step, first, second, number in steps:
            values += (step(values[first], values[second], number),)
        return [decide(values[first], values[second], number) for decide, first, second, number in decisions]

    assert_same(graph, every_place, *(torch.randn(2, 2048) * 3).to(dtype))


def test_a_scalar_is_rounded_where_eager_rounds_it(place):
    x = torch.tensor([0.3, -0.3, 30]).bfloat16()
    assert assert_same(lambda x: x % 0.3, place, x).tolist() == [0, 0, 0.22265625]


@pytest.mark.parametrize(
    "function, value, dtype",
    [(lambda x: functional.threshold(x, 0.3, 0), 0.3, torch.bfloat16), (functional.relu6, torch.nan, torch.float32)],
    ids=["threshold", "relu6"],
)
def test_gradients_at_the_edges_are_eagers(real_place, function, value, dtype):
    x = torch.full((64,), value, dtype=dtype, device=torch_device(real_place), requires_grad=True)
    found, expected = (torch.autograd.grad(each(x).sum(), x) for each in (compiled(function, real_place), function))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert any("_backward" in op for op in report().taken)


@pytest.mark.parametrize("default", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_the_default_type_counts(place, default):
    def mixed(i):
        return i < 1700000001.0, i * 0.5, i / i.flip(0)

    torch.set_default_dtype(default)
    try:
        found = assert_same(mixed, place, torch.tensor([1700000000, 1700000001]))
    finally:
        torch.set_default_dtype(torch.float32)
    assert found[0].tolist() == [default == torch.float64, False] and report().ours == report().candidates


def test_subnormals_count(place):
    x = place.put(torch.tensor([1e-38]))
    assert compiled(torch.log, place)(x).item() == pytest.approx(-87.498, abs=1e-3)


SCALAR_OPS = [
    *(torch.lt, torch.eq, torch.add, torch.mul, torch.floor_divide, torch.remainder, torch.pow, torch.bitwise_and),
    *(torch.clamp_min, torch.clamp_max, lambda x, n: x.masked_fill(x > 9, n), lambda x, n: x.add(x, alpha=n)),
]
SCALARS = [0, 3, -1, 127, 128, 256, -129, 300, 70000, 2**31, -(2**31) - 1, 2**63 - 1, 2**63, 2**64, 1e9, 0.3]


@pytest.mark.parametrize("seed", [s if s < 3 else pytest.param(s, marks=pytest.mark.full) for s in range(60)])
def test_a_scalar_of_any_size_gives_or_raises_what_eager_does(real_place, seed):
    rng = random.Random(seed)
    dtype = (torch.uint8, torch.int32, torch.float16, torch.int8, torch.int64)[seed % 5]
    x, op = real_place.put(torch.tensor([1, 44, 100, 127] * 16, dtype=dtype)), SCALAR_OPS[seed % len(SCALAR_OPS)]
    function = compiled(lambda x, n: op(x, n), real_place)  # from its second integer on, that is symbolic
    for number in [3, *rng.sample(SCALARS, 6)]:
        try:
            expected = op(x, number)
        except (RuntimeError, OverflowError):
            with pytest.raises((RuntimeError, OverflowError)):
                function(x, number)
        else:
            torch.testing.assert_close(function(x, number), expected, equal_nan=True, msg=f"{op} with {number}")


def test_a_0d_integer_wraps_as_in_eager(place):
    x = torch.tensor([0, 44, 200, 255], dtype=torch.uint8)
    assert_same(lambda x, n: (x < n, x.minimum(n), x < 256), place, x, torch.tensor(300))


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_have_the_strides_that_were_traced(real_place, dynamic):
    def layer(x, w):
        return functional.conv2d((x - 0.5) * 2, w).permute(0, 2, 3, 1).reshape(-1, 4)

    x = small_integers(2, 6, 6, 1).permute(0, 3, 1, 2)
    assert_same(layer, real_place, x, small_integers(4, 1, 3, 3), dynamic=dynamic)


def test_a_node_that_the_backend_cannot_read_is_pytorchs():
    def widened(a):
        return torch.mm(a, a, out_dtype=torch.float32).view(2, 1, 2)

    a = torch.ones(2, 2, dtype=torch.float16)
    with pytest.raises(NotImplementedError, match="aten::mm"):  # only GPUs have it, but the graph compiles
        torch.compile(widened, backend="wavesmith")(a)
    assert "no rule for its dtype form" in dict(report().left.keys())["aten.mm.dtype"]


class Traffic(TorchDispatchMode):
    """The largest tensor that PyTorch makes or copies."""

    largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        is_copy = op is torch.ops.aten.copy_.default and not args[0].is_set_to(args[1])
        if isinstance(result, torch.Tensor) and (is_copy or not (op.is_view or op._schema.is_mutable)):
            self.largest = max(self.largest, result.numel())
        return result


WRITES = {
    "index_copy": lambda cache, at, k: cache.index_copy_(2, at, k * 2),
    "index": lambda cache, at, k: cache.__setitem__((slice(None), slice(None), at), k * 2),
    "slice": lambda cache, at, k: cache[:, :, 5:6].copy_(k * 2),
    "layer": lambda cache, at, k: cache[1].index_add_(1, at, k[0] * 2),
    "flat": lambda cache, at, k: cache.view(-1, 8).index_copy_(0, at, k[0, 0] * 2),
    "twice": lambda cache, at, k: cache.index_copy_(2, at, k * 2).index_fill_(2, at + 1, 7),
    "scatter": lambda cache, at, k: cache.scatter_(2, at.expand(2, 3, 1, 8), k * 2),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_cache_touches_only_its_part(real_place, write, monkeypatch):
    def step(cache, at, k):
        before = cache[:, :, 5].sum()
        WRITES[write](cache, at, k)
        return before, cache[:, :, 4:7] + 1

    traffic, compile_aten = Traffic(), backend._compile_aten

    def watched(*graph):
        run = compile_aten(*graph)

        def watching(*given):
            with traffic:
                return run(list(given))

        return watching

    monkeypatch.setattr(backend, "_compile_aten", watched)

    cache, at, k = map(real_place.put, (small_integers(2, 3, 64, 8), torch.tensor([5]), small_integers(2, 3, 1, 8)))
    eagers = cache.clone()
    torch.testing.assert_close((compiled(step, real_place)(cache, at, k), cache), (step(eagers, at, k), eagers))
    assert traffic.largest <= 2 * 3 * 3 * 8 and max(launch.bytes for launch in report()._ours) < cache.nbytes / 4


def test_what_was_read_before_a_write_keeps_its_old_value(real_place):
    def step(cache, at, k):
        old = cache * 2
        cache.index_copy_(0, at, k)
        cache[:2] = cache[2:4]
        return old + cache

    cache, at, k = map(real_place.put, (small_integers(8, 8), torch.tensor([3]), torch.full((1, 8), 9.0)))
    eagers = cache.clone()
    torch.testing.assert_close((compiled(step, real_place)(cache, at, k), cache), (step(eagers, at, k), eagers))


def test_forward_mode_gradients_are_eagers():
    with forward_ad.dual_level(), pytest.warns(UserWarning, match="forward-mode"):
        x = forward_ad.make_dual(torch.ones(4), torch.ones(4))
        assert forward_ad.unpack_dual(torch.compile(lambda x: x * 2 + x, backend="wavesmith")(x)).tangent.eq(3).all()


def test_small_f16_gradients_survive_on_gfx90a():
    x, w = (each.half().requires_grad_() for each in small_integers(2, 32, 32))
    upstream = torch.full((32, 32), 2.0**-20).half()
    layer = torch.compile(functional.linear, backend="wavesmith", options={"device": "sim:gfx90a"})
    found, expected = (torch.autograd.grad(each(x, w), (x, w), upstream) for each in (layer, functional.linear))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert expected[0].any() and report().taken["aten.mm.default"] == 1


def test_a_result_with_other_strides_than_were_traced_is_read_right():
    @torch.library.custom_op("tests::untrue", mutates_args=())
    def untrue(x: torch.Tensor) -> torch.Tensor:
        return x.T.contiguous().T

    untrue.register_fake(torch.empty_like)
    x = small_integers(8, 8)
    assert torch.equal(torch.compile(lambda x: untrue(x) * 2.5, backend="wavesmith")(x), x * 2.5) and report().ours == 1


def test_a_kernel_that_cannot_be_had_is_left_to_pytorch(tmp_path, monkeypatch):
    def layer(x, w):
        return ((x @ w).cosh() * 0 + 1.25).sum(0).hypot(x[0]) - 2

    monkeypatch.setenv("WAVESMITH_CACHE", str(tmp_path))
    monkeypatch.setattr(iree, "find_compiler", lambda: None)
    monkeypatch.setattr(cache, "_in_memory", {})
    x, w = small_integers(2, 8, 8) / 8
    with pytest.warns(UserWarning, match="leaves work to PyTorch") as warned:
        assert torch.equal(torch.compile(layer, backend="wavesmith")(x, w), layer(x, w))
    assert len(warned) == 1 and report().ours == 0 and "iree-base-compiler is not installed" in str(report())


def test_gpu_graphs_replay_a_training_step_and_a_cache(real_place):
    def step(x, w, cache, at):
        cache.index_copy_(0, at, x[:1].detach() * 2)
        return (functional.linear(x, w).relu() * 0.5).sum()

    function, device = torch.compile(step, backend="wavesmith", mode="reduce-overhead"), torch_device(real_place)
    w, cache = torch.nn.Parameter(small_integers(16, 32).to(device)), torch.zeros(8, 32, device=device)
    torch._dynamo.mark_static_address(cache)
    for token in range(5):
        x, at = small_integers(4, 32).to(device), torch.tensor([token], device=device)
        torch.compiler.cudagraph_mark_step_begin()
        (found,) = torch.autograd.grad(function(x, w, cache, at), w)
        assert torch.equal(cache[token], x[0] * 2)
        assert torch.equal(found, torch.autograd.grad(step(x, w, cache.clone(), at), w)[0])
    if real_place.is_gpu:
        assert torch._inductor.cudagraph_trees.get_manager(device.index).new_graph_id().id == 2
