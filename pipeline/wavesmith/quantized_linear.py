"""ws.linear for 4-bit weights, with kernels that are compiled on first use."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from wavesmith import cache
from wavesmith.bundle import quantization
from wavesmith.bundle.manifest import Bundle, Kernel
from wavesmith.bundle.quantized_linear import ANY_K
from wavesmith.dtypes import F32, DType, dtype_from
from wavesmith.errors import ArgumentError, SpecError
from wavesmith.gemm_jit import describe_operand
from wavesmith.ops.gemm.spec import EpilogueSpec, operand_order
from wavesmith.ops.quantized_linear.schedule import CpuSchedule, GpuSchedule, Schedule
from wavesmith.ops.quantized_linear.spec import OP, Spec, check_format
from wavesmith.products import KeyedOverrides, named_operands
from wavesmith.quantized import Quantized
from wavesmith.records import keys
from wavesmith.runtime.call import Given, describe, views_by_name
from wavesmith.runtime.gemm.layout import Frame
from wavesmith.runtime.quantized_linear import QuantizedLinear, Typed
from wavesmith.runtime.views import View
from wavesmith.schedules import Overrides, numbers_for, overrides_from
from wavesmith.targets import Target, find_target


def schedule_for(target: Target, overrides: Overrides, spec: Spec | None = None) -> Schedule:
    numbers, chosen = numbers_for(OP, target, overrides, keys.of_quantized_linear(spec) if spec else None)
    return CpuSchedule(**numbers) if target.driver == "cpu" else GpuSchedule(**numbers, is_chosen="tiles" in chosen)


def cache_path(spec: Spec, target: Target, overrides: Overrides, k_multiples: tuple[int, ...] = ()) -> Path:
    """With no `k_multiples`, the entry that holds a bundle's whole list of variants."""
    script, schedule = overrides.script and overrides.script.text, schedule_for(target, overrides, spec)
    return cache.path_for(target, spec.definition(), spec.result, k_multiples or spec.k_multiples, schedule, script)


@dataclass(frozen=True)
class _Typer:
    weights: quantization.Spec
    activation: str
    epilogue: str
    dtype: DType | None
    overrides: Overrides

    def __call__(self, frame: Frame, x: View, given: dict[str, Given], out: DType | None) -> Typed:
        if out and self.dtype and out is not self.dtype:
            raise ArgumentError(f"dtype= is {self.dtype}, but out= is an array of {out}")
        operands = tuple(describe_operand(name, each, frame, True) for name, each in given.items())
        epilogue = EpilogueSpec(operands, self.activation, self.epilogue)
        spec = Spec.of(self.weights, x.dtype, epilogue, out or self.dtype, frame.n, frame.k)
        spreads = [each.spread for each in operands if each.spread]
        return Typed(spec.operands, spreads, spec.out, partial(self._obtain, spec))

    def _obtain(self, spec: Spec, target: Target, is_regular: bool) -> tuple[Bundle, Kernel]:
        overrides, wanted = self.overrides, (spec.k_multiple if is_regular else ANY_K,)

        def build() -> Bundle:
            from wavesmith.compiler import iree
            from wavesmith.compiler.quantized_linear import compile_quantized_linear

            schedule = schedule_for(target, overrides, spec)
            return compile_quantized_linear("linear", spec, target, schedule, overrides.script, iree.Options(), wanted)

        path, whole = (cache_path(spec, target, overrides, each) for each in (wanted, ()))
        bundle = cache.obtain(path, build, f"{spec} for {target.name}", instead=whole)
        return bundle, bundle.manifest.kernels[0]


class _Layer(QuantizedLinear):
    def precompile(self, target: str, values: tuple[Any, ...], out: Any) -> None:
        outputs = self._allocate(values, None, None) if out is None else (out,)
        given = describe(self._adopt(values + outputs, None))
        views = views_by_name((*self._names, "out"), given)
        self.invocations(*self.check(given[:-1], views["out"].dtype), find_target(target), views)


@lru_cache(maxsize=1024)
def _layer(
    format: str,
    block_size: int,
    nested: bool,
    shape: tuple[int, ...],
    names: tuple[str, ...],
    activation: str = "",
    epilogue: str = "",
    dtype: Any = None,
    keyed: KeyedOverrides | None = None,
) -> tuple[_Layer, list[str]]:
    """Each shape has its own, so that the calls of a model's different layers are each like the one before."""
    if not all(isinstance(each, str) for each in (*names, activation, epilogue)):
        raise SpecError("activation=, epilogue= and the names of operands must be strings")
    if len(shape) != 2:
        raise ArgumentError(f"a linear layer's weights are a matrix of N by K, and these have shape {shape}")
    weights = quantization.Spec.of("dequantize", format, F32, block_size, nested, False)
    order = sorted(names, key=operand_order)
    check_format(weights, order)
    typer = _Typer(
        weights,
        activation,
        epilogue,
        None if dtype is None else dtype_from(dtype),
        keyed.overrides if keyed else Overrides(),
    )
    return _Layer("linear", weights, *shape, order, typer), order


def _prepare(
    x: Any,
    q: Quantized,
    *,
    activation: str | None = None,
    epilogue: str | None = None,
    operands: Mapping[str, Any] | None = None,
    format: str | None = None,
    dtype: Any = None,
    schedule: Any = None,
    transform: Any = None,
    **usual: Any,
) -> tuple[_Layer, tuple[Any, ...]]:
    if format:
        raise ArgumentError(f"format= is for plain arrays of codes; these weights know that they are {q.format}")
    named, nested = named_operands("linear", usual, operands), q.nested_absmax is not None
    keyed = KeyedOverrides(overrides_from(OP, schedule, transform)) if schedule is not None or transform else None
    layer, order = _layer(
        q.format, q.block_size, nested, q.shape, tuple(named), activation or "", epilogue or "", dtype, keyed
    )
    return layer, (x, *_arrays_of(q), *[named[name] for name in order])


def _arrays_of(q: Quantized) -> tuple[Any, ...]:
    return (q.data, q.absmax) if q.nested_absmax is None else (q.data, q.absmax, q.nested_absmax, q.nested_offset)


def linear(
    x: Any,
    q: Quantized,
    bias: Any = None,
    *,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
    launcher: str | None = None,
    **options: Any,
) -> Any:
    """`x @ w.T` for the weights that `q` stands for. See docs/quantized-linear.md."""
    if options:
        layer, values = _prepare(x, q, bias=bias, **options)
    else:  # a model makes this call hundreds of times a token, and the kernel takes microseconds
        names, values = ((), (x, *_arrays_of(q))) if bias is None else (("bias",), (x, *_arrays_of(q), bias))
        layer, _ = _layer(q.format, q.block_size, q.nested, q.shape, names)
    return layer(*values, out=out, device=device, stream=stream, launcher=launcher)


def precompile(target: str, /, x: Any, q: Quantized, bias: Any = None, *, out: Any = None, **options: Any) -> None:
    """Fill the disk cache with what this call would need on `target`. The arrays may be anywhere."""
    layer, values = _prepare(x, q, bias=bias, **options)
    layer.precompile(target, values, out)
