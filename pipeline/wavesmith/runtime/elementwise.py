"""Call an elementwise kernel. What depends only on the arrays' kinds is worked out once and remembered."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from wavesmith.bundle.manifest import Bundle, Kernel, ViewGuard
from wavesmith.dtypes import DTYPES, DType
from wavesmith.errors import ArgumentError, BundleError
from wavesmith.runtime import arrays
from wavesmith.runtime.arguments import bind, check_type, outputs_of
from wavesmith.runtime.arrays import ADAPTERS, SCALAR_TYPES
from wavesmith.runtime.devices import device_for
from wavesmith.runtime.elementwise_call import Call, Given, Source, Typed, describe, input_views
from wavesmith.runtime.invocation import Code, variants_for
from wavesmith.runtime.layout import Piece, broadcast_shape, result_strides
from wavesmith.runtime.memo import Found, Memo
from wavesmith.runtime.views import HOST, View
from wavesmith.targets import Target

_Layout = tuple[DType, tuple[int, ...], tuple[int, ...]]  # type, shape and strides


class ElementwiseKernel:
    def __init__(self, source: Source, device: Any = None) -> None:
        self._source, self._device = source, device
        self._input_count = len(source.names)
        self._calls: Memo[Call] = Memo()
        self._results: Memo[tuple[int, list[_Layout]]] = Memo()

    def __repr__(self) -> str:
        return f"<wavesmith kernel {self._source.label} of {', '.join(self._source.names)}>"

    def __call__(
        self, /, *args: Any, out: Any = None, device: Any = None, stream: Any = None, launcher: Any = None, **named: Any
    ) -> Any:
        source = self._source
        if named or len(args) != self._input_count:
            args = bind(source.label, source.names, args, named)
        if stream is not None:
            stream = arrays.stream_handle(stream)
        if device is None:
            device = self._device
        if out is None:
            outputs = self._allocate(args, device, stream)
        elif type(out) in ADAPTERS and source.result_count == 1:
            outputs = (out,)
        else:
            outputs = outputs_of(source.label, out, source.result_count)
        values, options = args + outputs, (device, launcher)
        call, operands, addresses, scalars = self._calls.latest(values, options) or self._find(values, options, stream)
        if call.needs_repacking:
            self._run_repacked(call, values, operands, options, stream)
        else:
            call.run(operands, addresses, scalars, stream)
        if out is not None:
            for output in outputs:
                if adapter := ADAPTERS.get(type(output)):
                    adapter.note_written(output)
        return outputs[0] if len(outputs) == 1 else outputs

    def _adopt(self, values: tuple[Any, ...], stream: int | None) -> tuple[Any, ...]:
        if all(type(value) in ADAPTERS or type(value) in SCALAR_TYPES for value in values):
            return values
        return tuple(arrays.adopt((*self._source.names, *["out"] * (len(values) - self._input_count)), values, stream))

    def _find(self, values: tuple[Any, ...], options: tuple[Any, Any], stream: int | None) -> Found[Call]:
        """`values` is the inputs, then the outputs."""
        values, count = self._adopt(values, stream), self._input_count
        return self._calls.find(values, options, lambda: Call(self._source, values[:count], values[count:], *options))

    def _run_repacked(
        self, call: Call, values: tuple[Any, ...], operands: Sequence[Any], options: tuple[Any, Any], stream: int | None
    ) -> None:
        plain, write_back = call.repack(operands)
        stand_ins = iter(plain)
        values = tuple(next(stand_ins) if type(value) in ADAPTERS else value for value in self._adopt(values, stream))
        call, operands, addresses, scalars = self._find(values, options, stream)
        call.run(operands, addresses, scalars, stream)
        write_back()

    def _allocate(self, values: tuple[Any, ...], device: Any, stream: int | None) -> tuple[Any, ...]:
        found = self._results.latest(values, None)
        if found is None:
            values = self._adopt(values, stream)
            found = self._results.find(values, None, lambda: self._plan_results(values, device))
        leader, results = found[0]
        like = values[leader]
        empty = ADAPTERS[type(like)].empty
        return tuple([empty(like, dtype, shape, strides, stream) for dtype, shape, strides in results])

    def _plan_results(self, values: Sequence[Any], device: Any) -> tuple[int, list[_Layout]]:
        given = describe(values)
        typed, views = self._source.typed(given, ()), input_views(self._source, given)
        device_for(device, list(views), list(views.values()))
        shape = broadcast_shape(list(views), list(views.values()))
        strides = result_strides(shape, list(views.values()))
        like = arrays.leader([value for value in values if type(value) in ADAPTERS])
        position = next(position for position, value in enumerate(values) if value is like)
        return position, [(DTYPES[output.dtype], shape, strides) for output in typed.outputs]


class BundledSource:
    """A kernel of a loaded bundle: one set of types, and a fixed list of variants."""

    def __init__(self, bundle: Bundle, kernel: Kernel) -> None:
        self._bundle, self._kernel = bundle, kernel
        self.label = kernel.name
        self.names = tuple(parameter.name for parameter in kernel.inputs)
        self.result_count = len(kernel.outputs)

    def typed(self, given: Sequence[Given], out_dtypes: tuple[DType, ...]) -> Typed:
        for parameter, each in zip(self._kernel.inputs, given, strict=True):
            check_type(self.label, parameter, each)
            if parameter.shape == () and isinstance(each, View) and each.size != 1:
                raise ArgumentError(f"{self.label} takes one element for {parameter.name}, but got shape {each.shape}")
        for parameter, dtype in zip(self._kernel.outputs, out_dtypes, strict=False):
            check_type(self.label, parameter, View(0, dtype, (), (), HOST))
        guards = partial(guarded_variants, self._bundle, self._kernel)
        return Typed(
            self._kernel.inputs,
            self._kernel.outputs,
            max_rank=lambda target: guards(target)[-1][0].rank,
            choose=lambda target, piece: first_passing(guards(target), piece),
        )


def open_kernel(bundle: Bundle, kernel: Kernel, device: Any) -> ElementwiseKernel:
    return ElementwiseKernel(BundledSource(bundle, kernel), device)


def guarded_variants(bundle: Bundle, kernel: Kernel, target: Target) -> list[tuple[ViewGuard, Code]]:
    variants = [(code.variant.guard, code) for code in variants_for(bundle, kernel, target)]
    return [(guard, code) for guard, code in variants if isinstance(guard, ViewGuard)]


def first_passing(variants: Sequence[tuple[ViewGuard, Code]], piece: Piece) -> tuple[ViewGuard, Code]:
    for guard, code in variants:
        if piece.passes(guard):
            return guard, code
    raise BundleError("the bundle has no variant that takes these views")
