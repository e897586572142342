"""Which ops become one kernel, and that random graphs of views, cats, reductions and writes keep their meaning."""

import random
import warnings

import pytest
import torch
from torch.nn import functional

from hosting import compiled, fill_cache, fresh_dynamo, small_integers  # noqa: F401
from wavesmith.errors import CompileError
from wavesmith.provider import Provider
from wavesmith.pytorch import backend, report


@pytest.fixture
def no_kernels(monkeypatch):
    """PyTorch then runs each fused kernel's ops on that kernel's views, which checks the fusion with no compile."""

    def refuse(*_):
        raise CompileError("this test compiles nothing")

    monkeypatch.setattr(Provider, "build", refuse)
    with warnings.catch_warnings(action="ignore"):
        yield


@pytest.fixture
def launches(monkeypatch):
    """For each graph, the kind of each of its tasks but the last, which returns."""
    found, share = [], backend.share_launches

    def watched(tasks):
        tasks = share(tasks)
        found.append([type(task).__name__ for task in tasks[:-1]])
        return tasks

    monkeypatch.setattr(backend, "share_launches", watched)
    return found


def norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rotated(x, cos, sin):
    return x * cos + torch.cat((-x[..., 8:], x[..., :8]), -1) * sin


def add_and_norm(x, y):
    total = x + y
    return total, norm(total, y[0, 0])


def cache_step(x, y):
    at = torch.arange(5)
    x.index_copy_(1, at[1:3], rotated(y[:, :2], y[0, 3], y[0, 4]))


def loss(x, y):
    return functional.cross_entropy(x[0].float(), y[0, :, 0].long().abs(), reduction="none")


SHAPES = {
    "add and norm": (add_and_norm, ["Kernel"]),
    "softmax of masked scores": (lambda x, y: (x * 0.5).masked_fill(y > 1, -9).softmax(-1).float(), ["Kernel"]),
    "layer norm": (lambda x, y: functional.layer_norm(x + y, (16,), y[0, 0], y[0, 1]).relu(), ["Kernel"]),
    "column sums": (lambda x, y: (x * y).sum((0, 1)) * 2, ["Kernel"]),
    "halves": (lambda x, y: functional.silu((x + y).chunk(2, -1)[0]) * x.chunk(2, -1)[1], ["Kernel"]),
    "rope": (lambda x, y: rotated(x.transpose(0, 1), y[0, :3], y[1, :3]), ["Kernel"]),
    "two ropes": (lambda x, y: (rotated(x, y[0], y[1]), rotated(y[:2], x[0], x[1])), ["Shared"]),
    "cat": (lambda x, y: torch.cat((x.exp(), y[:1] * 2)), ["Shared"]),
    "embedding": (lambda x, y: norm(functional.embedding(torch.arange(4), x[0]) + y[0, :4], y[1, 0]), ["Kernel"] * 2),
    "cache": (cache_step, ["Kernel"] * 2),
    "loss": (loss, ["Kernel"] * 3),
}


@pytest.mark.parametrize("name", SHAPES)
def test_ops_fuse(name, launches, no_kernels):
    function, expected = SHAPES[name]
    eagers = [small_integers(3, 5, 16).bfloat16() for _ in range(2)]
    ours = [each.clone() for each in eagers]
    torch.testing.assert_close((torch.compile(function, backend="wavesmith")(*ours), ours), (function(*eagers), eagers))
    assert launches == [expected]


def attention_inputs(ids, table, weight, angles, keys, values, at):
    x = norm(functional.embedding(ids, table), weight)
    q, k, v = x.view(*ids.shape, 3, 2, 16).permute(2, 0, 3, 1, 4)
    keys.index_copy_(2, at, rotated(k, *angles))
    values[:, :, at] = v
    return rotated(q, *angles)


def attention_arguments(place):
    ids, table, weight = torch.randint(9, (1, 3)), small_integers(9, 96).sign(), small_integers(96)
    floats = [table + (table == 0), weight, small_integers(2, 3, 16), *torch.zeros(2, 1, 2, 8, 16)]
    return [place.put(each.clone()) for each in (ids, *(each.bfloat16() for each in floats), torch.tensor([5, 0, 2]))]


def test_a_layers_lookups_and_cache_writes_are_ours(place):
    eagers = attention_arguments(place)
    ours = [each.clone() for each in eagers]
    found, expected = compiled(attention_inputs, place)(*ours), attention_inputs(*eagers)
    torch.testing.assert_close((found, ours), (expected, eagers), rtol=0, atol=0, check_stride=True)
    assert not report().left
    assert report().kernels.total() == 6 and ("makes 2 of 2 launches" in str(report())) == (place.name != "cpu")


@pytest.mark.parametrize("index", [-1, 9])
def test_an_index_out_of_range_raises(index):
    with pytest.raises(IndexError, match=f"index {index} is out of range for 9 rows"):
        torch.compile(functional.embedding, backend="wavesmith")(torch.tensor([0, index]), torch.ones(9, 16))


def test_a_cat_that_grows_is_pytorchs_and_a_rope_of_any_length_is_one_kernel(launches, no_kernels):
    def step(past, x):
        return torch.cat((past, rotated(x, x[0], x[1])), 1)

    function = torch.compile(step, backend="wavesmith")
    for length in (5, 7):
        past, x = small_integers(3, length + 4, 16), small_integers(3, length, 16)
        for each in (past, x):
            torch._dynamo.mark_dynamic(each, 1)
        assert torch.equal(function(past, x), step(past, x))
    assert launches == [["Kernel", "Call"]]


def test_a_norms_backward_saves_only_its_input_and_one_number_a_row(no_kernels):
    x, weight = (small_integers(*shape).bfloat16().requires_grad_() for shape in ((40, 64), (64,)))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.nbytes) or each, lambda each: each):
        found = torch.compile(norm, backend="wavesmith")(x, weight)
    assert sorted(saved) == [weight.nbytes, 40 * 4, x.nbytes]
    upstream = small_integers(40, 64).bfloat16()
    torch.testing.assert_close(*(torch.autograd.grad(each, (x, weight), upstream) for each in (found, norm(x, weight))))


class RandomGraph:
    """Its values are small integers in f64, so any order of summing gives the same bits."""

    def __init__(self, seed, writes):
        self._random, self._steps = random.Random(seed), []
        shapes = [(4, 6, 8), (6, 8), (4, 6, 8)]
        self.inputs = [small_integers(*shape, dtype=torch.float64) for shape in shapes]
        self.inputs[2] = self.inputs[2].permute(2, 0, 1).contiguous().permute(1, 2, 0)
        values, makers = [each.clone() for each in self.inputs], [self._view, self._view, self._combine, self._other]
        while len(self._steps) < 24:
            first = max(0, len(values) - 1 - int(self._random.expovariate(0.5)))
            second = self._random.randrange(len(values))
            maker = self._random.choice(makers + [self._write] * (writes and self._random.random() < 0.4))
            try:
                step = maker(values[first], values[second])
                result = step(values[first], values[second])
            except (RuntimeError, IndexError, ValueError):
                continue
            if result.numel() and result.numel() < 4000:
                values.append(result)
                self._steps.append((step, first, second))
        self._results = [len(values) - 1, *self._random.sample(range(3, len(values)), 3)]

    def _view(self, x, y):
        a, b = (self._random.randrange(x.dim()) for _ in range(2))
        start, step = self._random.randrange(x.shape[a]), self._random.choice([1, 1, 1, 2])
        return self._random.choice([
            lambda x, y: x.transpose(a, b),
            lambda x, y: x.flatten(min(a, b), max(a, b)),
            lambda x, y: x.unflatten(a, (2, -1)),
            lambda x, y: x.select(a, start),
            lambda x, y: x.movedim(a, 0)[start::step].movedim(0, a),
            lambda x, y: x.chunk(2, a)[-step],
            lambda x, y: x.unsqueeze(a).expand(*x.shape[:a], 3, *x.shape[a:]),
            lambda x, y: x.diagonal(0, a, b),
        ])  # fmt: skip

    def _combine(self, x, y):
        return self._random.choice([torch.add, torch.maximum, lambda x, y: (x * y).remainder(7), lambda x, y: 1 - x])

    def _other(self, x, y):
        a, b = (self._random.randrange(x.dim()) for _ in range(2))
        keeps, cut, length = self._random.random() < 0.6, self._random.randrange(x.shape[a]), x.shape[a]
        return self._random.choice([
            lambda x, y: x.sum(a, keeps),
            lambda x, y: x - x.amax(a, True),
            lambda x, y: (x * x.sum((a, b), True)).remainder(5),
            lambda x, y: x.argmin(a, keeps).double(),
            lambda x, y: torch.cat((x, y + 1), a),
            lambda x, y: x + torch.cat((-x.narrow(a, cut, length - cut), x.narrow(a, 0, cut)), a),
            lambda x, y: torch.stack((x, x * 2), a),
            lambda x, y: functional.pad(x, (1, 2), value=3),
            lambda x, y: x.index_select(a, (torch.arange(3, device=x.device) * 5 + cut) % length),
            lambda x, y: (x @ x.transpose(-1, -2)).remainder(5),
            lambda x, y: (x.float() @ x.float().transpose(-1, -2) + 1).remainder(5).double(),
            lambda x, y: x.flip(a),
        ])  # fmt: skip

    def _write(self, x, y):
        if 0 in x.stride():
            raise ValueError
        a = self._random.randrange(x.dim())
        return self._random.choice([
            lambda x, y: x.add_(1),
            lambda x, y: x.copy_(y * 2),
            lambda x, y: x.index_copy_(a, torch.arange(1, device=x.device), x.narrow(a, x.shape[a] - 1, 1) - 1),
        ])  # fmt: skip

    def __call__(self, *values):
        for step, first, second in self._steps:
            values += (step(values[first], values[second]),)
        return [values[each] for each in self._results]


def check_random_graph(seed, place):
    graph = RandomGraph(seed, writes=seed % 3 == 0)
    ours, eagers = ([place.put(each.clone()) for each in graph.inputs] for _ in range(2))
    found = compiled(graph.__call__, place, dynamic=seed % 4 == 1, fullgraph=True)(*ours)
    torch.testing.assert_close((found, ours), (graph(*eagers), eagers), rtol=0, atol=0)


@pytest.mark.parametrize(
    "seed", [s if s in (0, 2, 3, 4, 6) else pytest.param(s, marks=pytest.mark.full) for s in range(100)]
)
def test_fusing_keeps_a_random_graphs_meaning(real_place, seed, no_kernels):
    check_random_graph(seed, real_place)


@pytest.mark.full
@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(300, 316))
def test_a_random_graphs_kernels_give_eagers_results(place, seed):
    check_random_graph(seed, place)
