"""Our kernels under bitsandbytes' ops."""

import os
import subprocess
import sys

import bitsandbytes as bnb
import pytest
import torch
from bitsandbytes import functional

import wavesmith as ws
from hosting import compiled, fill_cache, fresh_dynamo, small_integers, torch_device  # noqa: F401
from wavesmith import bitsandbytes as backend
from wavesmith.pytorch import report
from wavesmith_hooks import on_bitsandbytes_import


@pytest.fixture(autouse=True)
def restored():
    backend.calls.clear()
    yield
    backend.disable()


def enable(place):
    backend.enable(place.name if place.is_simulated else None)


@pytest.mark.parametrize(
    "quant_type, storage", [("nf4", torch.uint8), pytest.param("fp4", torch.bfloat16, marks=pytest.mark.full)]
)
def test_4_bit_values_read_back_as_bitsandbytes_reads_them(place, quant_type, storage):
    x = place.put(torch.randn(24, 128).bfloat16())
    enable(place)
    packed, state = functional.quantize_4bit(x, quant_type=quant_type, quant_storage=storage, compress_statistics=True)
    found = functional.dequantize_4bit(packed, state)
    assert torch.equal(functional.dequantize_4bit(packed, state, out=torch.empty_like(x)), found)
    ops = {"quantize_4bit", "quantize_blockwise", "dequantize_blockwise", "dequantize_4bit", "dequantize_4bit.out"}
    assert set(backend.calls) == ops
    backend.disable()
    count = backend.calls.total()
    theirs, _ = functional.quantize_4bit(x, quant_type=quant_type, quant_storage=storage)
    assert (packed.shape, packed.dtype) == (theirs.shape, theirs.dtype)
    assert torch.equal(found, functional.dequantize_4bit(packed, state)) and backend.calls.total() == count
    assert (found - x).abs().mean() < 0.11


@pytest.mark.parametrize("nested", [True, pytest.param(False, marks=pytest.mark.full)])
def test_a_4_bit_layer_gives_its_dequantized_product(place, nested):
    device = torch_device(place)
    layer = bnb.nn.Linear4bit(128, 48, quant_type="nf4", compress_statistics=nested).to(device)
    layer.support_avx512bf16_for_cpu = False
    x = torch.randn(2, 3, 128, device=device, dtype=torch.bfloat16, requires_grad=True)
    state = layer.weight.quant_state
    weight = functional.dequantize_4bit(layer.weight.data, state).float()
    enable(place)
    found = layer(x)
    close = {"rtol": 2**-6, "atol": 2**-6}
    torch.testing.assert_close(found.float(), x.float() @ weight.T + layer.bias.float(), **close)
    found.sum().backward()
    torch.testing.assert_close(x.grad.float(), weight.sum(0).expand(x.shape), **close)
    row = x.detach()[0, :1]
    product = functional.gemv_4bit(row, layer.weight.data.t(), state=state)
    torch.testing.assert_close(product.float(), row.float() @ weight.T, **close)
    assert backend.calls["gemm_4bit"] == backend.calls["gemv_4bit"] == 1


@torch.no_grad()
def test_layers_of_one_shape_keep_their_own_weights_and_views(real_place):
    backend.enable()
    for start in (0, 0, 8):
        x = real_place.put(small_integers(4, 256).bfloat16())[:, start : start + 128]
        weight = real_place.put(small_integers(48, 128).sign().bfloat16())  # NF4 holds these exactly
        bias = real_place.put(small_integers(48).bfloat16())
        found = bnb.matmul_4bit(x, *functional.quantize_4bit(weight, quant_type="nf4"), bias=bias)
        assert torch.equal(found, (x.float() @ weight.float().T + bias).bfloat16())
    packed, state = functional.quantize_4bit(weight, quant_type="nf4")
    with pytest.raises(ws.ArgumentError, match="3,072 elements for data"):
        bnb.matmul_4bit(x, packed[:-64], state, bias=bias)


@pytest.mark.parametrize("nested", [True, pytest.param(False, marks=pytest.mark.full)])
@torch.no_grad()
def test_a_compiled_layer_takes_its_epilogue(real_place, nested):
    layer = bnb.nn.Linear4bit(128, 48, compute_dtype=torch.bfloat16, quant_type="nf4", compress_statistics=nested)
    layer = layer.bfloat16().to(torch_device(real_place))
    layer.support_avx512bf16_for_cpu = False

    def gated(x, up):
        return torch.nn.functional.silu(layer(x)) * up

    inputs = [real_place.put(torch.randn(2, 3, width).bfloat16()) for width in (128, 48)]
    expected = gated(*inputs)
    backend.enable()
    torch.testing.assert_close(compiled(gated, real_place, fullgraph=True)(*inputs), expected, rtol=2**-5, atol=2**-6)
    assert list(report().kernels) == ["quantized_linear, then (silu((product + x0)) * x1)"]
    assert backend.calls == {"gemm_4bit": 1}


def test_a_call_that_we_cannot_take_goes_back_with_a_warning():
    x, code = torch.randn(96), functional.create_dynamic_map()
    expected = torch.ops.bitsandbytes.quantize_blockwise(x, code, 48)
    backend.enable()
    with pytest.warns(UserWarning, match="leaves a call of quantize_blockwise to bitsandbytes: block_size"):
        torch.testing.assert_close(torch.ops.bitsandbytes.quantize_blockwise(x, code, 48), expected)
    assert not backend.calls


def imported_with(setting):
    program = (
        "import sys, torch, bitsandbytes as bnb; print('wavesmith_hooks' in sys.modules, 'wavesmith' in sys.modules);"
        "bnb.functional.quantize_4bit(torch.ones(64).bfloat16(), quant_type='nf4');"
        "from wavesmith.bitsandbytes import calls; print(calls.total())"
    )
    environment = {**os.environ, "WAVESMITH_BITSANDBYTES": setting}
    return subprocess.check_output([sys.executable, "-c", program], env=environment, text=True, timeout=300).split()


@pytest.mark.parametrize("setting, expected", [("", ["True", "False", "0"]), ("1", ["True", "True", "1"])])
def test_the_entry_point_loads_wavesmith_only_if_asked(setting, expected):
    assert imported_with(setting) == expected


@pytest.mark.parametrize("is_broken", [False, True])
@pytest.mark.filterwarnings("error")
def test_the_entry_point_never_raises(monkeypatch, is_broken):
    shown = []
    monkeypatch.setattr("warnings._showwarnmsg_impl", lambda message: shown.append(str(message.message)))
    monkeypatch.setenv("WAVESMITH_BITSANDBYTES", "1" if is_broken else "sim:gfx1")
    if is_broken:
        monkeypatch.delattr(ws, "bitsandbytes")
        monkeypatch.setitem(sys.modules, "wavesmith.bitsandbytes", None)
    on_bitsandbytes_import()
    assert len(shown) == 1 and "bitsandbytes keeps its kernels" in shown[0]
