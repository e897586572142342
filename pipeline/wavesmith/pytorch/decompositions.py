"""ATen ops that are written in terms of those with rules, before the graph is split into forward and backward."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.fx.experimental.symbolic_shapes import statically_known_true

from wavesmith.pytorch.steps import aten

# PyTorch has these.
_POINTWISE = """
    silu_backward gelu_backward tanh_backward sigmoid_backward elu_backward leaky_relu_backward softplus_backward
    mish_backward hardswish_backward hardsigmoid_backward native_dropout_backward addcmul addcdiv lerp
"""
_ON_ROWS = """
    _log_softmax _softmax_backward_data _log_softmax_backward_data _safe_softmax native_layer_norm
    native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward nll_loss_forward
"""
_MOST_TERMS = 8
_MEAN, _NO_REDUCTION = 1, 0  # as a loss numbers them


def decompositions() -> Any:
    def pytorchs(names: str) -> Any:
        return get_decompositions([getattr(aten, name) for name in names.split() if hasattr(aten, name)])

    on_rows = pytorchs(_ON_ROWS) | {
        aten.sum.dim_IntList: _short_sum,
        aten.logsumexp.default: _logsumexp,
        aten.var_mean.correction: _var_mean,
        aten.var.correction: partial(_spread, lambda variance: variance),
        aten.std.correction: partial(_spread, torch.sqrt),
        aten.linalg_vector_norm.default: _norm,
        aten.nll_loss_backward.default: _nll_loss_backward,
        aten.max.dim: partial(_with_indices, torch.amax, torch.argmax),
        aten.min.dim: partial(_with_indices, torch.amin, torch.argmin),
    }
    found = pytorchs(_POINTWISE) | {op: partial(_if_floats, function) for op, function in on_rows.items()}
    for op in (aten.hardswish_backward.default, aten.elu_backward.default):
        found[op] = partial(_keeping_nan_on_cpu, found[op])
    return found | {
        aten.detach.default: aten.alias.default,  # the partitioner recomputes nothing that lies behind a detach
        aten.stack.default: _stack,
        aten.slice_backward.default: _slice_backward,
        aten.constant_pad_nd.default: _pad,
        aten.index.Tensor: _index,
        aten.index_put.default: _index_put,
    }


def _keeping_nan_on_cpu(backward: Callable[..., Any], *arguments: Any) -> Any:
    """The last argument is the forward's input. Where that is NaN, only a GPU passes the gradient on."""
    x, gradient = arguments[-1], backward(*arguments)
    return gradient if x.is_cuda else torch.where(x.isnan(), x, gradient)


def _is_empty(x: Any) -> bool:
    return any(isinstance(size, int) and size == 0 for size in x.shape)


def _if_floats(function: Callable[..., Any], x: Any, *args: Any, **named: Any) -> Any:
    tensors = [each for each in (x, *args) if isinstance(each, torch.Tensor)]
    is_usual = x.is_floating_point() and any(each.dim() for each in tensors) and not any(map(_is_empty, tensors))
    return function(x, *args, **named) if is_usual else NotImplemented


def _wide(x: Any) -> Any:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _short_sum(x: Any, dim: Any, keepdim: bool = False, *, dtype: Any = None) -> Any:
    """A few whole rows are added one by one, which needs no reduction and so joins any kernel."""
    size, stride = (x.shape[dim[0]], x.stride(dim[0])) if len(dim or ()) == 1 and x.layout == torch.strided else (0, 0)
    if (
        dtype is not None
        or not isinstance(size, int)
        or not 2 <= size <= _MOST_TERMS
        or statically_known_true(stride == 1)
    ):
        return NotImplemented
    first, *others = (_wide(each) for each in x.unbind(dim[0]))
    total = sum(others, first).to(x.dtype).contiguous()
    return total.unsqueeze(dim[0]) if keepdim else total


def _logsumexp(x: Any, dim: Sequence[int], keepdim: bool = False) -> Any:
    if not dim:
        return NotImplemented
    wide = _wide(x)
    largest = wide.amax(dim, keepdim=True)
    shift = largest.masked_fill(largest.isinf(), 0)
    result = ((wide - shift).exp().sum(dim, keepdim=True).log() + shift).to(x.dtype)
    return result if keepdim else result.squeeze(dim)


def _moments(x: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> tuple[Any, Any]:
    """The mean is subtracted first, so that the variance survives a large one."""
    dims, wide = list(dim or range(x.dim())), _wide(x)
    mean = wide.mean(dims, keepdim=True)
    freedom = math.prod(x.shape[each] for each in dims) - (1 if correction is None else correction)
    variance = (wide - mean).square().sum(dims, keepdim) / torch.sym_max(freedom, 0)
    return variance, mean if keepdim else mean.squeeze(dims)


def _var_mean(x: Any, *args: Any, **named: Any) -> Any:
    return tuple(each.to(x.dtype) for each in _moments(x, *args, **named))


def _spread(finish: Callable[[Any], Any], x: Any, *args: Any, **named: Any) -> Any:
    return finish(_moments(x, *args, **named)[0]).to(x.dtype)


def _norm(x: Any, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if ord != 2 or dtype is not None:
        return NotImplemented
    return _wide(x).square().sum(dim, keepdim).sqrt().to(x.dtype)


def _with_indices(extreme: Any, position: Any, x: Any, dim: int, keepdim: bool = False) -> Any:
    return extreme(x, dim, keepdim), position(x, dim, keepdim)


def _nll_loss_backward(
    gradient: Any, x: Any, target: Any, weight: Any, reduction: int, ignore_index: int, total_weight: Any
) -> Any:
    """A comparison in place of a scatter, so that it joins the softmax's kernel."""
    if x.dim() != 2 or weight is not None:
        return NotImplemented
    gradient = gradient[:, None] if reduction == _NO_REDUCTION else gradient
    gradient, target = -(gradient / total_weight if reduction == _MEAN else gradient), target[:, None].long()
    is_target = torch.arange(x.shape[1], device=x.device) == target
    return torch.where(is_target, torch.where(target != ignore_index, gradient, 0), 0).contiguous()


def _stack(tensors: Sequence[Any], dim: int = 0) -> Any:
    is_plain = all(each.layout == torch.strided for each in tensors)
    return torch.cat([each.unsqueeze(dim) for each in tensors], dim).contiguous() if is_plain else NotImplemented


def _padded(x: Any, dim: int, before: int, after: int, value: Any) -> Any:
    def filling(length: int) -> list[Any]:
        return [x.new_full((*x.shape[:dim], length, *x.shape[dim + 1 :]), value)] if length else []

    return torch.cat([*filling(before), x, *filling(after)], dim).contiguous()


def _slice_backward(gradient: Any, sizes: Sequence[Any], dim: int, start: Any, end: Any, step: Any) -> Any:
    dim %= len(sizes)
    is_fixed = all(isinstance(each, int) for each in (sizes[dim], gradient.shape[dim], start, end, step))
    if not is_fixed or step != 1 or _is_empty(gradient):
        return NotImplemented
    before = range(sizes[dim])[start:end].start
    return _padded(gradient, dim, before, sizes[dim] - before - gradient.shape[dim], 0)


def _pad(x: Any, pad: Sequence[Any], value: Any = 0) -> Any:
    """Of the last axis alone."""
    is_fixed = len(pad) == 2 and all(isinstance(each, int) and each >= 0 for each in (*pad, x.shape[-1]))
    return _padded(x, x.dim() - 1, pad[0], pad[1], value) if is_fixed and x.is_contiguous() else NotImplemented


def _only_index(x: Any, indices: Sequence[Any]) -> tuple[int, Any] | None:
    """The axis, and its indices with none negative, if they choose rows."""
    given = [(dim, each) for dim, each in enumerate(indices) if each is not None]
    if len(given) != 1 or _is_empty(x) or not x.is_contiguous():
        return None
    ((dim, ids),) = given
    if dim == x.dim() - 1 or ids.dtype != torch.int64 or ids.device != x.device or not ids.is_contiguous():
        return None
    return dim, torch.where(ids < 0, ids + x.shape[dim], ids)


def _index(x: Any, indices: Sequence[Any]) -> Any:
    if not (found := _only_index(x, indices)):
        return NotImplemented
    dim, ids = found
    return x.index_select(dim, ids.reshape(-1)).view((*x.shape[:dim], *ids.shape, *x.shape[dim + 1 :]))


def _index_put(x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    is_usual = (values.device, values.dtype) == (x.device, x.dtype) and values.dim() <= x.dim() and not accumulate
    if not (
        is_usual and all(each is None or each.dim() == 1 for each in indices) and (found := _only_index(x, indices))
    ):
        return NotImplemented
    dim, ids = found
    return x.index_copy(dim, ids, values.expand((*x.shape[:dim], ids.shape[0], *x.shape[dim + 1 :])))
