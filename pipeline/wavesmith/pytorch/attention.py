"""scaled_dot_product_attention, as a custom op and in a compiled graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd import forward_ad

import wavesmith as ws
from wavesmith.ops.attention.spec import takes_size
from wavesmith.pytorch import choices
from wavesmith.runtime.devices import Device

_THEIRS = torch.nn.functional.scaled_dot_product_attention
_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")
_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_FROM_THE_FIRST = "where(kv_idx <= q_idx, score, -inf)"


def result_of(q: Tensor, k: Tensor, v: Tensor, order: Sequence[int] | None = None, *others: Any, **named: Any) -> Any:
    return torch.empty_permuted((*q.shape[:3], v.shape[3]), order or (0, 1, 2, 3), dtype=q.dtype, device=q.device)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    order: Sequence[int] | None = None,
    mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    device: str | None = None,
) -> Tensor:
    """As in PyTorch, `is_causal` lets the first query see the first key. `order` is that of the result's axes."""
    out, length = result_of(q, k, v, order), q.shape[2]
    if is_causal and length < k.shape[2]:
        k, v, mask = k[:, :, :length], v[:, :, :length], None if mask is None else mask[..., :length]
    score = _FROM_THE_FIRST if is_causal and length > k.shape[2] else None
    options = {"mask": mask, "softcap": softcap, "sinks": sinks, "score": score}
    ws.attention(q, k, v, is_causal and not score, scale, **options, out=out, device=device)
    return out


def _is_ours(given: dict[str, Any], result: Tensor) -> bool:
    arrays = q, k, v = [given[name] for name in _PARAMETERS[:3]]
    if result.requires_grad or given.get("dropout_p") or not isinstance(given.get("scale"), float | None):
        return False
    if any(each.dim() != 4 or each.dtype != result.dtype or each.is_nested for each in arrays):
        return False
    has_sizes = all(isinstance(each.shape[3], int) and takes_size(each.shape[3]) for each in arrays)
    has_heads = k.shape[1] == v.shape[1] and (given.get("enable_gqa") or k.shape[1] == q.shape[1])
    return result.dtype in _TYPES and has_sizes and has_heads and q.shape[0] == k.shape[0] == v.shape[0]


def _stand_in(order: list[int], **given: Any) -> Any:
    if forward_ad._current_level >= 0:
        return _THEIRS(**given)
    options = given.get("attn_mask"), bool(given.get("is_causal")), given.get("scale")
    return torch.ops.wavesmith.scaled_dot_product_attention(*map(given.get, _PARAMETERS[:3]), order, *options)


def take_attention(module: fx.GraphModule, is_wanted: Callable[[Any], bool]) -> None:
    """In Dynamo's graph, because further down it has become one of several ops, with its mask converted."""
    for node in [each for each in module.graph.nodes if each.target is _THEIRS]:
        given, result = dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs, node.meta.get("example_value")
        examples = fx.map_arg(given, lambda each: each.meta.get("example_value"))
        if result is not None and _is_ours(examples, result) and is_wanted(result.device):
            node.target, node.args, node.kwargs = _stand_in, (list(result.dim_order()),), given
            module.recompile()


@dataclass(eq=False)
class Attention:
    """It stands in for our op, to run it on the backend's device, and only where it is the faster."""

    device: Device
    is_timed: bool

    def __post_init__(self) -> None:
        self._chooser = choices.Chooser(self.device)

    def __call__(self, q: Any, k: Any, v: Any, order: Any = None, *others: Any, **named: Any) -> Any:
        options = dict(zip(("mask", "is_causal", "scale", "softcap", "sinks", "device"), others, strict=False)) | named
        q, k, v = (each.detach() for each in (q, k, v))
        options = {name: each.detach() if isinstance(each, Tensor) else each for name, each in options.items()}
        options["device"] = options.get("device") or self.device
        ours = partial(attention, q, k, v, order, **options)
        if not self.is_timed or options.get("softcap") or options.get("sinks") is not None:
            return ours()
        mask, is_causal = options.get("mask"), options.get("is_causal", False)
        if is_causal and mask is not None:
            return ours()
        theirs = partial(_THEIRS, q, k, v, mask, 0.0, is_causal, scale=options.get("scale"), enable_gqa=True)
        sizes = map(choices.rounded_up, (q.shape[0], q.shape[2], k.shape[2]))
        work = "attention", q.dtype, *sizes, q.shape[1], k.shape[1], q.shape[3], v.shape[3], is_causal, mask is None
        if self._chooser.takes_ours(work, ours, theirs):
            return ours()
        found, wanted = theirs(), result_of(q, k, v, order)
        return found if found.stride() == wanted.stride() else wanted.copy_(found)
