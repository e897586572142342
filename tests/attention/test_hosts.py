"""Attention from the PyTorch backend, the provider, users' programs and the command line."""

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from attention.support import by_token, randoms, sdpa
from building import OPTIONS
from hosting import compiled, fill_cache, fresh_dynamo  # noqa: F401
from wavesmith.cli import main
from wavesmith.ops.kernel_list import read_entry
from wavesmith.provider import Graph, Node, Provider, Tensor
from wavesmith.pytorch import attention
from wavesmith.runtime.loading import Kernels
from wavesmith.schedules import NO_OVERRIDES
from wavesmith.targets import find_target


@pytest.fixture
def calls(monkeypatch):
    """The devices that the backend's attention ran on."""
    seen, usual = [], attention.attention

    def noted(*args, **named):
        seen.append(str(named["device"]))
        return usual(*args, **named)

    monkeypatch.setattr(attention, "attention", noted)
    return seen


def layer(q, k, v, mask=None):
    found = scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
    tokens = found.transpose(1, 2)  # PyTorch lays f32 out by head on CUDA, and by token on the CPU
    return (tokens.view if q.is_cpu else tokens.reshape)(len(q), q.shape[2], -1)


def test_the_backend_keeps_pytorchs_alignment_and_layout(real_place, calls):
    function = compiled(layer, real_place, dynamic=None)
    for queries, keys, has_mask in ((40, 40, False), (20, 70, False), (70, 20, False), (20, 70, True)):
        given = [*map(by_token, randoms(torch.float32, queries=queries, keys=keys))]
        given += [torch.rand(queries, keys) < 0.7] * has_mask
        torch.testing.assert_close(function(*map(real_place.put, given)).cpu(), layer(*given))
    assert len(calls) == 4


def test_the_backend_runs_it_on_a_simulated_chip_but_by_default_not_on_the_cpu(calls):
    given = [*map(by_token, randoms(torch.bfloat16, queries=40, keys=40))]
    for options in ({}, {"device": "sim:gfx942"}):
        found = torch.compile(layer, backend="wavesmith", options=options)(*given)
        torch.testing.assert_close(found, layer(*given), atol=0.02, rtol=0.01)
    assert calls == ["sim:gfx942"]


def test_a_gradient_or_an_odd_head_size_stays_with_pytorch(real_place, calls):
    q, k, v = (real_place.put(by_token(each)) for each in randoms(torch.float32))
    gradients = [
        torch.autograd.grad(each(q.requires_grad_(), k, v).sum(), q) for each in (compiled(layer, real_place), layer)
    ]
    torch.testing.assert_close(*gradients)
    narrow = [each.detach()[..., :20] for each in (q, k, v)]
    torch.testing.assert_close(compiled(layer, real_place)(*narrow), layer(*narrow))
    assert not calls


def graph_of(q, k, v, op="causal_attention"):
    arrays = {
        name: Tensor("bf16", tuple(each.shape), each.stride()) for name, each in zip("qkv", (q, k, v), strict=True)
    }
    return Graph(arrays, (Node(op, ("q", "k", "v", 0.1), "y"),), {"y": Tensor("bf16", tuple(q.shape))})


def test_the_provider(place):
    q, k, v = randoms(torch.bfloat16, queries=1, keys=300)
    plan = Provider(place.name).build(graph_of(q, k, v).to_json())
    tensors = dict(zip("qkvy", map(place.put, (q, k, v, torch.zeros_like(q))), strict=True))
    room = place.put(torch.empty(plan.workspace_size, dtype=torch.uint8))
    plan.execute({name: each.data_ptr() for name, each in tensors.items()}, room.data_ptr())
    torch.testing.assert_close(tensors["y"].cpu().double(), sdpa(q, k, v, scale=0.1), atol=0.01, rtol=0.01)
    assert "consecutive" in Provider(place.name).supports(graph_of(q, k.mT.contiguous().mT, v)).reason
    assert "axis 2 of v is 9" in Provider(place.name).supports(graph_of(q, k, v[:, :, :9])).reason


EXPORTED = """
!array = !torch.vtensor<[?,4,?,64],f16>
func.func @main(%q: !array, %k: !array, %v: !array) -> !array attributes {torch.assume_strict_symbolic_shapes} {
  %none = torch.constant.none
  %zero = torch.constant.float 0.0
  %false = torch.constant.bool false
  %causal = torch.constant.bool CAUSAL
  %result = torch.aten.scaled_dot_product_attention %q, %k, %v, %none, %zero, %causal, %none, %false
      : !array, !array, !array, !torch.none, !torch.float, !torch.bool, !torch.none, !torch.bool -> !array
  return %result : !array
}
"""


@pytest.mark.parametrize(
    "device, causal",
    [
        ("cpu", True),
        ("sim:gfx942", False),
        *(pytest.param(f"sim:{chip}", True, marks=pytest.mark.full) for chip in ("gfx950", "gfx1100")),
    ],
)
def test_a_program_with_dynamic_lengths_takes_our_kernel(tmp_path, device, causal):
    (tmp_path / "p.mlir").write_text(EXPORTED.replace("CAUSAL", str(causal).lower()))
    target = find_target(device.removeprefix("sim:"))
    bundle = read_entry("k", {"file": str(tmp_path / "p.mlir")}).build(target, NO_OVERRIDES, OPTIONS)
    assert [bool(each.script) for each in bundle.manifest.modules[0].dispatches if "attention" in each.name] == [True]
    for queries, keys in ((1, 3), (70, 135)):
        arrays = randoms(torch.float16, 4, 4, queries, keys, batch=2)
        found = Kernels(bundle, device)["k"](*(each.numpy() for each in arrays))
        np.testing.assert_allclose(found, sdpa(*arrays, is_causal=causal), atol=3e-3)


LIST = """format = 1
[kernels.decode]
op = "paged_attention"
dtype = "bf16"
size = 64
page_size = 16
causal = true
"""


def test_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kernels.toml").write_text(LIST)
    commands = ["compile kernels.toml -t gfx942 -o k.wsb --set split_tile_n=64", "verify k.wsb", "inspect k.wsb"]
    for command in (*commands, "export k.wsb -o exported"):
        assert main(command.split()) == 0, command
    assert "tile_n" in capsys.readouterr().out and list((tmp_path / "exported").rglob("*.c"))
