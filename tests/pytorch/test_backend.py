"""torch.compile(backend="wavesmith") gives eager's results, from few kernels."""

import pytest
import torch
from torch.nn import functional

import wavesmith as ws
from hosting import compiled, fill_cache, fresh_dynamo, obtained_count, small_integers, torch_device  # noqa: F401
from wavesmith.provider import Provider
from wavesmith.pytorch import report
from wavesmith.pytorch.launches import Launch


def check(function, place, *inputs, **settings):
    inputs = [place.put(each) for each in inputs]
    found, expected = compiled(function, place, **settings)(*inputs), function(*inputs)
    torch.testing.assert_close(found, expected, check_stride=True, equal_nan=True)
    return report(reset=True)


def test_a_chain_is_one_kernel(place):
    def chain(x, bias, mask):
        return (2 - functional.silu(x.transpose(0, 1)).add(bias, alpha=3)).masked_fill(mask, -torch.inf).clamp(max=2)

    found = check(chain, place, torch.randn(6, 5, 32), torch.randn(32), torch.rand(6, 1) < 0.3)
    assert (found.ours, found.candidates, found.kernels.total()) == (5, 5, 1)


def test_a_residual_and_its_norm_are_one_kernel(place):
    def norm(x, residual, weight):
        wide = (total := x + residual).float()
        return total, weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    found = check(norm, place, *torch.randn(2, 2, 7, 64).bfloat16(), torch.randn(64).bfloat16())
    assert found.kernels.total() == 1 and found.ours == found.candidates == 8 and not found.left


def test_a_linear_layer_takes_its_epilogue(real_place):
    def layer(x, gate, up, bias):
        return functional.relu(functional.linear(x, gate, bias)) * functional.linear(x, up)

    shapes = (2, 9, 64), (48, 64), (48, 64), (48,)
    found = check(layer, real_place, *(small_integers(*shape, dtype=torch.float16) for shape in shapes))
    assert set(found.kernels) == {"matmul, then (product + x0)", "matmul, then (relu(x0) * product)"}


def test_a_bias_may_be_computed(real_place):
    def layer(x, weight, bias):
        return functional.linear(x, weight, bias * 0.5)

    check(layer, real_place, *(small_integers(*shape, dtype=torch.float16) for shape in ((9, 64), (48, 64), (48,))))


def test_a_linear_layer_runs_under_autocast(real_place):
    def layer(x, weight, bias):
        with torch.autocast(x.device.type, dtype=torch.float16):
            return functional.linear(x, weight, bias)

    found = check(layer, real_place, small_integers(9, 64), small_integers(48, 64), small_integers(48))
    assert found.kernels == {"cast(x0, 'f16')": 3, "matmul, then (product + x0)": 1}


def test_batched_products_keep_their_batches(real_place):
    def scores(q, k, mask):
        return q @ k.transpose(2, 3) * 0.25 + mask

    found = check(
        scores, real_place, small_integers(2, 3, 9, 16), small_integers(2, 3, 11, 16), small_integers(2, 1, 9, 11)
    )
    assert list(found.kernels) == ["matmul, then ((product * s0) + x0)"]


def test_baddbmm_scales_its_terms_and_a_beta_of_0_hides_nan(real_place):
    def scores(c, q, k):
        return torch.baddbmm(c, q, k, beta=2, alpha=0.5), torch.baddbmm(c * torch.nan, q, k, beta=0)

    found = check(scores, real_place, small_integers(9, 11), small_integers(2, 9, 16), small_integers(2, 16, 11))
    assert found.taken["aten.baddbmm.default"] == 2 and not found.left


def test_a_row_times_itself_is_ours(real_place):
    found = check(lambda x: x @ x.T, real_place, small_integers(1, 64))
    assert found.kernels == {"matmul": 1}


def test_an_i8_product_takes_its_scales(real_place):
    def layer(x, weight, scale):
        return (torch._int_mm(x, weight.T) * scale).bfloat16()

    factors = (small_integers(*shape, dtype=torch.int8) for shape in ((24, 64), (40, 64)))
    found = check(layer, real_place, *factors, torch.rand(40))
    assert found.kernels.total() == 1 and not found.left


@pytest.mark.parametrize(
    "device, is_ours", [(None, True), ("sim:gfx942", False), pytest.param("sim:gfx950", True, marks=pytest.mark.full)]
)
def test_a_scaled_product_is_ours_where_the_chip_has_its_type(device, is_ours):
    def layer(x, weight, rows, columns, bias):
        return torch._scaled_mm(x, weight.T, rows, columns, bias, out_dtype=torch.bfloat16).relu()

    x, weight = (small_integers(*shape, dtype=torch.float8_e4m3fn) for shape in ((16, 64), (32, 64)))
    rows, columns, bias = 2 ** small_integers(16, 1), 2 ** small_integers(1, 32), small_integers(32).bfloat16()
    found = torch.compile(layer, backend="wavesmith", options={"device": device})(x, weight, rows, columns, bias)
    assert torch.equal(found, (x.float() @ weight.float().T * rows * columns + bias).bfloat16().relu())
    assert report().kernels.total() == 1 and ("cannot multiply f8e4m3fn" in str(report())) != is_ours


def test_a_graph_binds_once_for_each_set_of_sizes(real_place, monkeypatch):
    def pair(x, y):
        return x * 2.5, y.flip(0) * 2.5

    built, build = [], Provider.build
    monkeypatch.setattr(Provider, "build", lambda self, graph: built.append(graph) or build(self, graph))
    monkeypatch.setattr(Provider, "build_together", lambda *_: None)
    function, x = compiled(pair, real_place, dynamic=True), real_place.put(torch.randn(80))
    for y in (x[:48], x[:48], x[:32], x[:48]):
        torch.testing.assert_close(function(x, y.clone()), pair(x, y))
    assert sum(graph.inputs["x0"].shape == (32,) for graph in built) == 1 and len(built) <= 4


def test_matmuls_can_be_left_to_pytorch():
    layer = torch.compile(lambda a: (a @ a).relu(), backend="wavesmith", options={"matmul": "never"})
    a = small_integers(8, 8)
    assert torch.equal(layer(a), (a @ a).relu())
    assert 'aten.mm.default: the matmul option is "never"' in str(report())
    assert "took 1 of 2 pointwise and linear nodes (50%)" in str(report())


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
@pytest.mark.parametrize("select", [lambda x: x[x > 0.25], lambda x: torch.masked_select(x, x > 0.25)])
def test_a_masked_select_takes_its_mask(place, select):
    found = check(lambda x: select(x) * 2.5, place, torch.randn(50, 70), fullgraph=True)
    assert set(found.kernels) == {"select where (x > s0)", "(x0 * s0)"}


def test_new_sizes_compile_nothing(real_place):
    def layer(x, weight, bias):
        return (functional.linear(x, weight).relu() * 0.5).softmax(-1) * bias / x.shape[0]

    function, weight, bias = compiled(layer, real_place, dynamic=True), small_integers(48, 64), torch.randn(48)
    counts = set()
    for rows in (5, 7, 6, 3):
        inputs = [real_place.put(each) for each in (small_integers(rows, 64), weight, bias)]
        torch.testing.assert_close(function(*inputs), layer(*inputs))
        counts.add(obtained_count())
    assert len(counts) == report().graphs == 1 and report().ours == report().candidates


def test_one_training_step_gives_eagers_gradients(real_place):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = torch.nn.Linear(32, 32), torch.nn.Linear(32, 32, bias=False)

        def forward(self, x, target):
            return (self.last(functional.gelu(self.first(x))).tanh() - target).pow(2).mean()

    device = torch_device(real_place)
    model, x, target = Model().to(device), torch.randn(3, 8, 32, device=device), torch.randn(32, device=device)
    found, expected = (
        torch.autograd.grad(each(x, target), list(model.parameters())) for each in (compiled(model, real_place), model)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-7)
    assert report().graphs == 2 and report().ours == report().candidates and report().taken["aten.mm.default"] == 4


def test_views_mutations_and_empty_tensors(real_place):
    def update(x, y):
        x.mul_(2.5)
        return y[1:] * 2.5, y[:0] * 2.5, (y[3] * 2.5).view(-1)

    x, y = real_place.put(torch.randn(64)), real_place.put(torch.randn(33))
    original = x.clone()
    torch.testing.assert_close(compiled(update, real_place)(x, y), update(original, y))
    assert torch.equal(x, original) and report().ours == 3
    assert report().left == {("aten.mul.Tensor", "it has no elements"): 1}


def test_a_new_integer_needs_no_new_binding(place, monkeypatch):
    def positions(x, y, start):
        return x + start, y * start

    bound, bind, counts = [], Launch.bind, set()
    monkeypatch.setattr(Launch, "bind", lambda *given: bound.append(given) or bind(*given))
    function, x = compiled(positions, place, dynamic=True), place.put(torch.arange(48))
    for start in (5, 7, 1000):
        torch.testing.assert_close(function(x, x[:32] * 2, start), positions(x, x[:32] * 2, start))
        counts.add(len(bound))
    assert report().graphs == len(counts) == 1 and bound


def test_python_floats_may_change(real_place):
    function, x = compiled(lambda x, factor: x * factor, real_place, dynamic=True), real_place.put(torch.randn(64))
    for factor in (2.5, -0.125):
        assert torch.equal(function(x, factor), x * factor)
    assert report().graphs == 1


def test_the_rest_stays_with_pytorch_and_the_report_says_why():
    def others(x, z):
        return x.digamma(), z * z, x.div(3, rounding_mode="trunc")

    inputs = torch.rand(40), torch.randn(4, dtype=torch.complex64)
    torch.testing.assert_close(torch.compile(others, backend="wavesmith")(*inputs), others(*inputs))
    reasons = dict(report().left.keys())
    assert "no rule" in reasons["aten.digamma.default"]
    assert "complex64" in reasons["aten.mul.Tensor"] and "towards zero" in reasons["aten.div.Tensor_mode"]


def test_a_chain_past_one_kernels_limits_is_split():
    def total(*parts):
        return sum(parts[1:], parts[0])

    parts = list(small_integers(20, 64))
    assert torch.equal(torch.compile(total, backend="wavesmith")(*parts), total(*parts))
    assert (report().ours, report().kernels.total()) == (19, 2)


@pytest.mark.parametrize(
    "settings", [{"options": {"matmuls": 1}}, {"options": {"matmul": 1}}, {"mode": "max-autotune"}]
)
def test_unknown_options_are_refused(settings):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed) as error:
        torch.compile(lambda x: x + 1, backend="wavesmith", **settings)(torch.ones(3))
    assert isinstance(error.value.inner_exception, ws.ArgumentError)
