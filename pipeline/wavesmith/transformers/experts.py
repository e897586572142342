"""The forward pass of transformers' modules of experts, with plain weights or with quantized ones."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import moe

from wavesmith.pytorch import weight_ops
from wavesmith.transformers.layers import Options, is_direct

HELD = "_wavesmith_held"  # a module's attribute: what stands for each of its quantized weights
APART = ("gate_proj", "up_proj")  # the weights in gate_up_proj's place, where they cannot be one
_ACTIVATIONS = {
    "SiLU": "silu", "SiLUActivation": "silu", "ReLU": "relu", "GELUActivation": "gelu", "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}  # fmt: skip


def _weights(module: nn.Module, name: str) -> tuple[list[Tensor], str, tuple[int, ...]]:
    """Its arrays, its format, and its shape as [experts, N, K]."""
    if held := getattr(module, HELD, {}).get(name):
        return held.parts(module), held.format, held.shape
    plain = getattr(module, name).mT if module.is_transposed else getattr(module, name)
    return [plain], "", tuple(plain.shape)


def _gate(module: nn.Module) -> tuple[Any, ...] | None:
    """As the moe op takes it, unless the module gates in a way of its own."""
    if not module.has_gate or getattr(module, "has_post_expert_norm", False) or APART[0] in getattr(module, HELD, {}):
        return None
    if type(module).__name__ == "GptOssExperts":
        return "silu", True, float(module.limit), float(module.alpha), 1.0
    is_usual = type(module)._apply_gate is moe._default_apply_gate and type(module.act_fn).__name__ in _ACTIVATIONS
    return (_ACTIVATIONS[type(module.act_fn).__name__], False, None, 1.0, 0.0) if is_usual else None


def forward(module: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    x, ids, shares = hidden_states, top_k_index, top_k_weights
    needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in (x, shares, *module.parameters()))
    if needs_gradient or not (gate := _gate(module)):
        return _step_by_step(module, x, ids, shares)
    (gate_up, first_format, _), (down, second_format, shape) = (
        _weights(module, name) for name in ("gate_up_proj", "down_proj")
    )
    biases = (module.gate_up_proj_bias, module.down_proj_bias) if module.has_bias else (None, None)
    layer: Any = weight_ops.moe if is_direct() else torch.ops.wavesmith.moe
    return layer(x, gate_up, down, ids, shares, shape, first_format, second_format, *biases, *gate, Options.device)


def _step_by_step(module: nn.Module, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
    """Only the products are ours, so PyTorch can follow the gradient and the module can gate as it likes."""
    count = _weights(module, "down_proj")[2][0]
    is_valid = (ids >= 0) & (ids < count)
    chosen, order = ids.where(is_valid, count).flatten().sort(stable=True)
    offsets = torch.searchsorted(chosen, torch.arange(count, device=ids.device, dtype=ids.dtype), right=True)
    chosen = chosen.clamp(max=count - 1)

    def product(rows: Tensor, name: str) -> Tensor:
        if name == "gate_up_proj" and APART[0] in getattr(module, HELD, {}):
            sums = torch.cat([multiply(rows, each) for each in APART], dim=-1)
        else:
            sums = multiply(rows, name)
        return sums + getattr(module, f"{name}_bias")[chosen] if module.has_bias else sums

    def multiply(rows: Tensor, name: str) -> Tensor:
        parts, format, shape = _weights(module, name)
        return torch.ops.wavesmith.grouped_linear(rows, parts, shape[1], offsets, format, None, Options.device)

    rows = x[order // ids.shape[1]]
    inner = (
        module._apply_gate(product(rows, "gate_up_proj"))
        if module.has_gate
        else module.act_fn(product(rows, "up_proj"))
    )
    results = product(inner, "down_proj")
    if getattr(module, "has_post_expert_norm", False):
        results = module._apply_post_expert_norm(results, chosen)
    terms = results[order.argsort()].view(*ids.shape, x.shape[1]) * shares.where(is_valid, 0).unsqueeze(-1)
    return terms.sum(dim=1).to(x.dtype)
