"""A Llama decoder layer, op for op as transformers writes it, so that the benchmark needs only PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional


@dataclass(frozen=True)
class Sizes:
    """Llama 3 8B's."""

    hidden: int = 4096
    inner: int = 14336
    heads: int = 32
    shared_heads: int = 8  # of keys and values

    @property
    def head(self) -> int:
        return self.hidden // self.heads


def _norm(x: Any, weight: Any) -> Any:
    wide = x.to(torch.float32)
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def _rotated(x: Any, cos: Any, sin: Any) -> Any:
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin


class Layer(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, sizes: Sizes, linear: Callable[[int, int], Any]) -> None:
        """`linear` makes a layer from its numbers of inputs and outputs."""
        super().__init__()
        hidden, shared, self.head = sizes.hidden, sizes.shared_heads * sizes.head, sizes.head
        self.q, self.k, self.v, self.o = (linear(hidden, width) for width in (hidden, shared, shared, hidden))
        self.gate, self.up = linear(hidden, sizes.inner), linear(hidden, sizes.inner)
        self.down = linear(sizes.inner, hidden)
        device = self.q.weight.device
        self.norms = torch.nn.ParameterList(torch.ones(hidden, dtype=torch.bfloat16, device=device) for _ in range(2))

    def attention_inputs(self, x: Any, cos: Any, sin: Any) -> tuple[Any, Any, Any]:
        normed = _norm(x, self.norms[0])
        q, k, v = (each(normed).view(*x.shape[:2], -1, self.head).transpose(1, 2) for each in (self.q, self.k, self.v))
        return _rotated(q, cos, sin), _rotated(k, cos, sin), v

    def forward(self, x: Any, cos: Any, sin: Any, past: Any = None) -> Any:
        """`past` holds the keys and values of earlier tokens."""
        q, k, v = self.attention_inputs(x, cos, sin)
        if past is not None:
            k, v = torch.cat((past[0], k), dim=2), torch.cat((past[1], v), dim=2)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=past is None, enable_gqa=True)
        x = x + self.o(attended.transpose(1, 2).reshape(x.shape))
        normed = _norm(x, self.norms[1])
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Decoder(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, sizes: Sizes, count: int, linear: Callable[[int, int], Any]) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(Layer(sizes, linear) for _ in range(count))

    def forward(self, x: Any, cos: Any, sin: Any, pasts: Any = None) -> Any:
        for number, layer in enumerate(self.layers):
            x = layer(x, cos, sin, None if pasts is None else pasts[number])
        return x
