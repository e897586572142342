"""torch.ops.wavesmith: the families as custom ops, which torch.compile and torch.export can trace."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

import wavesmith as ws
from wavesmith.codegen.expression.nodes import Weight
from wavesmith.codegen.expression.syntax import parse
from wavesmith.dtypes import DType, find_dtype
from wavesmith.errors import ArgumentError
from wavesmith.ops.elementwise.spec import Spec
from wavesmith.ops.inputs import Input
from wavesmith.ops.quantize.spec import Spec as QuantizeSpec
from wavesmith.ops.weights.schemes import MATRIX_FORMATS, Scheme, scheme_of
from wavesmith.pytorch import attention, weight_ops

_kernel = lru_cache(1024)(ws.elementwise)


def _define(name: str, function: Any, fake: Any, backward: Any = None) -> None:
    def without_grad(*args: Any, **named: Any) -> Any:
        with torch.no_grad():  # PyTorch raises if a gradient is ever asked for
            return function(*args, **named)

    schema = torch.library.infer_schema(function, mutates_args=())
    op = torch.library.custom_op(f"wavesmith::{name}", without_grad, mutates_args=(), schema=schema)
    op.register_fake(fake)
    if backward:
        op.register_autograd(backward, setup_context=weight_ops.remember)


def _ours(dtype: Any) -> DType:
    return find_dtype(str(dtype))


def _theirs(dtype: DType) -> Any:
    return getattr(torch, dtype.long_name)


def _elementwise(expression: str, inputs: Sequence[Tensor]) -> list[Tensor]:
    results = _elementwise_results(expression, inputs)
    _kernel(expression)(*inputs, out=results)
    return results


@lru_cache(1024)
def _result_types(expression: str, kinds: tuple[tuple[Any, bool], ...]) -> list[Any]:
    parsed = parse(expression)
    if len(kinds) != len(parsed.names):
        raise ArgumentError(f"{expression!r} takes a tensor for each of {', '.join(parsed.names)}; it got {len(kinds)}")
    inputs = [
        Input(name, _ours(dtype), Weight.ARRAY if has_dimensions else Weight.ZERO_DIM)
        for name, (dtype, has_dimensions) in zip(parsed.names, kinds, strict=True)
    ]
    return [_theirs(node.dtype) for node in Spec(parsed, tuple(inputs)).results]


def _elementwise_results(expression: str, inputs: Sequence[Tensor]) -> list[Tensor]:
    dtypes = _result_types(expression, tuple((each.dtype, each.dim() > 0) for each in inputs))
    shape = torch.broadcast_shapes(*(each.shape for each in inputs))
    return [inputs[0].new_empty(shape, dtype=dtype) for dtype in dtypes]


def _select(x: Tensor, predicate: str | None = None, flags: Tensor | None = None) -> Tensor:
    return ws.select(x, predicate, flags=flags)


def _partition(x: Tensor, predicate: str | None = None, flags: Tensor | None = None) -> tuple[Tensor, Tensor]:
    selected, rejected = ws.partition(x, *([] if predicate is None else [predicate]), flags=flags)
    return selected, rejected


def _unique_consecutive(x: Tensor) -> Tensor:
    return ws.unique_consecutive(x)


def _nonzero(x: Tensor) -> Tensor:
    return ws.nonzero(x)


def _cumsum(x: Tensor) -> Tensor:
    return ws.cumsum(x)


def _some_of(x: Tensor, predicate: str | None = None, flags: Tensor | None = None) -> Tensor:
    return x.new_empty(torch.library.get_ctx().new_dynamic_size())


def _coordinates(x: Tensor) -> Tensor:
    return x.new_empty((torch.library.get_ctx().new_dynamic_size(), max(1, x.dim())), dtype=torch.int64)


def _sums(x: Tensor) -> Tensor:
    return x.new_empty(x.numel(), dtype=x.dtype if x.is_floating_point() else _sum_type(x.dtype))


def _sum_type(dtype: Any) -> Any:
    from wavesmith.ops.select.spec import Spec as SelectSpec

    return _theirs(SelectSpec("cumsum", (Input("x", _ours(dtype)),)).summed_as)


def _quantize(x: Tensor, format: str = "nf4", block_size: int | None = None, nested: bool = False) -> list[Tensor]:
    return list(ws.quantize(x, format, block_size, nested=nested).arrays.values())


def _parts(x: Tensor, format: str = "nf4", block_size: int | None = None, nested: bool = False) -> list[Tensor]:
    if format in MATRIX_FORMATS:
        parts = scheme_of(Scheme(format=format, block_size=block_size, nested=nested, scale_dtype=str(x.dtype))).parts(
            x.shape
        )
    else:
        parts = QuantizeSpec.of("quantize", format, _ours(x.dtype), block_size, nested, False).parts(x.numel())
    return [x.new_empty(shape, dtype=_theirs(dtype)) for dtype, shape in parts.values()]


def _values(parts: Sequence[Tensor], shape: Sequence[int], dtype: Any, *options: Any, **named: Any) -> Tensor:
    return parts[0].new_empty(shape, dtype=dtype)


def _product_like(a: Tensor, shape: Sequence[int]) -> Tensor:
    return a.new_empty(shape, dtype=torch.int32 if a.dtype == torch.int8 else a.dtype)


def _matmul(a: Tensor, b: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    return ws.matmul(a, b, bias=bias, activation=activation, out=_matmul_result(a, b))


def _matmul_result(a: Tensor, b: Tensor, *options: Any, **named: Any) -> Tensor:
    batches = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return _product_like(a, (*batches, *a.shape[-2:-1], *(b.shape[-1:] if b.dim() > 1 else ())))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    return ws.linear(x, weight, bias, activation=activation, out=_linear_result(x, weight))


def _linear_result(x: Tensor, weight: Tensor, *options: Any, **named: Any) -> Tensor:
    return _product_like(x, (*x.shape[:-1], weight.shape[0]))


_define("elementwise", _elementwise, _elementwise_results)
_define("select", _select, _some_of)
_define("partition", _partition, lambda x, *options, **named: (_some_of(x), _some_of(x)))
_define("unique_consecutive", _unique_consecutive, _some_of)
_define("nonzero", _nonzero, _coordinates)
_define("cumsum", _cumsum, _sums)
_define("quantize", _quantize, _parts)
_define("dequantize", weight_ops.dequantize, _values)
_define("matmul", _matmul, _matmul_result)
_define("linear", _linear, _linear_result)
_define("quantized_linear", weight_ops.quantized_linear, weight_ops.product_result, weight_ops.linear_backward)
_define("grouped_linear", weight_ops.grouped_linear, weight_ops.product_result, weight_ops.grouped_backward)
_define("moe", weight_ops.moe, lambda x, *others, **named: x.new_empty(x.shape))
_define("scaled_dot_product_attention", attention.attention, attention.result_of)
