"""attn_implementation="wavesmith". It takes the masks that PyTorch's attention would, and reads them likewise."""

import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import masking_utils
from transformers.integrations.sdpa_attention import create_position_bias_mask, sdpa_attention_forward
from transformers.utils import logging

from wavesmith.errors import ArgumentError
from wavesmith.transformers.layers import Options

_BY_TOKEN = (0, 2, 1, 3)
_SPARSE = ("indices", "block_indices")
_logger: Any = logging.get_logger("transformers.wavesmith")


@cache
def _knows_sdpa(config_module: str) -> bool:
    """Code that is laid out otherwise than transformers' own is taken to follow the usual way."""
    name = config_module.replace(".configuration_", ".modeling_")
    if ".modeling_" not in name or name not in sys.modules:
        return True
    names = vars(sys.modules[name])
    if "ALL_ATTENTION_FUNCTIONS" not in names:
        raise ArgumentError(f"{name} has attention of its own, so it cannot use wavesmith's")
    return any(
        each._supports_sdpa for each in names.values() if hasattr(each, "_supports_sdpa") and each.__module__ == name
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _leaves_causality_to_us(config_module: str) -> bool:
    """A model that does not know PyTorch's attention needs every mask spelled out."""
    return _knows_sdpa(config_module)


def make_mask(*args: Any, config: Any, **named: Any) -> Any:
    is_usual = _leaves_causality_to_us(type(config).__module__)
    return (masking_utils.sdpa_mask if is_usual else masking_utils.eager_mask)(*args, config=config, **named)


def _with_gradients(q: Tensor, k: Tensor, v: Tensor, mask: Any, is_causal: bool, scale: Any, *more: Any) -> Any:
    """For what PyTorch's fused attention lacks."""
    (softcap, sinks, dropout), (k, v) = more, (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = (q @ k.mT).float() * (q.shape[3] ** -0.5 if scale is None else scale)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    mask = torch.ones_like(scores[0, 0], dtype=torch.bool).tril() if is_causal else mask
    if mask is not None:
        scores = scores.where(mask, torch.finfo(scores.dtype).min) if mask.dtype == torch.bool else scores + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    return nn.functional.dropout(scores.softmax(-1)[..., : k.shape[2]], dropout).to(v.dtype) @ v


def forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Any = None,
    softcap: float | None = None,
    **named: Any,
) -> Any:
    if any(named.get(name) is not None for name in _SPARSE):
        raise ArgumentError(f"{type(module).__name__} picks keys by index, which wavesmith's attention cannot do")
    mask, sinks = attention_mask, named.get("sinks") if named.get("s_aux") is None else named["s_aux"]
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    is_causal = bool(
        is_causal and mask is None and query.shape[2] > 1 and _leaves_causality_to_us(_config_module(module))
    )
    if position_bias is not None:
        mask, is_causal = create_position_bias_mask(position_bias, mask, is_causal, query, key), False
    arrays = [each for each in (query, key, value, mask, sinks) if each is not None]
    if dropout or (torch.is_grad_enabled() and any(each.requires_grad for each in arrays)):
        if not torch.compiler.is_compiling():
            _logger.warning_once(
                "wavesmith's attention has no gradient or dropout, so PyTorch's runs where one is needed"
            )
        if not softcap and sinks is None:
            return sdpa_attention_forward(module, query, key, value, mask, dropout, scaling, is_causal)
        found = _with_gradients(query, key, value, mask, is_causal, scaling, softcap, sinks, dropout)
        return found.transpose(1, 2).contiguous(), None
    kind = query.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else value.dtype
    batch = max(query.shape[0], key.shape[0])
    q, k, v = (each.to(dtype).expand(batch, -1, -1, -1) for each in (query, key, value))
    options = _BY_TOKEN, mask, is_causal, scaling, softcap, sinks, Options.device
    return torch.ops.wavesmith.scaled_dot_product_attention(q, k, v, *options).transpose(1, 2), None


def _config_module(module: nn.Module) -> str:
    return type(getattr(module, "config", module)).__module__
