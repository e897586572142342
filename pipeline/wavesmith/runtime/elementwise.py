"""Call an elementwise kernel. What depends only on the arrays' kinds is worked out once and remembered."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from wavesmith.bundle.manifest import Bundle, Kernel, ViewGuard
from wavesmith.dtypes import DTYPES, DType
from wavesmith.errors import ArgumentError, BundleError
from wavesmith.runtime import arrays
from wavesmith.runtime.arguments import bind, check_integer, check_type, outputs_of
from wavesmith.runtime.arrays import ADAPTERS, SCALAR_TYPES
from wavesmith.runtime.devices import device_for
from wavesmith.runtime.elementwise_call import Call, Given, Source, Typed, describe, input_views
from wavesmith.runtime.invocation import Code, variants_for
from wavesmith.runtime.layout import Piece, broadcast_shape, result_strides
from wavesmith.runtime.views import HOST, View
from wavesmith.targets import Target

_REMEMBERED = 1024  # layouts for each kernel


class ElementwiseKernel:
    def __init__(self, source: Source, device: Any = None) -> None:
        self._source, self._device = source, device
        self._calls: dict[Hashable, Call] = {}
        self._allocators: dict[Hashable, tuple[int, list[tuple[DType, tuple[int, ...], tuple[int, ...]]]]] = {}

    def __repr__(self) -> str:
        return f"<wavesmith kernel {self._source.label} of {', '.join(self._source.names)}>"

    def __call__(
        self, /, *args: Any, out: Any = None, device: Any = None, stream: Any = None, launcher: Any = None, **named: Any
    ) -> Any:
        source = self._source
        values = args if len(args) == len(source.names) and not named else bind(source.label, source.names, args, named)
        if stream is not None:
            stream = arrays.stream_handle(stream)
        if device is None:
            device = self._device
        if out is None:
            outputs = self._allocate(self._adopt(values, (), stream), device, stream)
        else:
            outputs = outputs_of(source.label, out, source.result_count)
        self._call(values, outputs, device, stream, launcher)
        if out is not None:
            for output in outputs:
                if adapter := ADAPTERS.get(type(output)):
                    adapter.note_written(output)
        return outputs[0] if len(outputs) == 1 else outputs

    def _adopt(self, values: Sequence[Any], outputs: Sequence[Any], stream: int | None) -> Sequence[Any]:
        everything = (*values, *outputs)
        if all(type(value) in ADAPTERS or type(value) in SCALAR_TYPES for value in everything):
            return everything
        return arrays.adopt((*self._source.names, *["out"] * len(outputs)), everything, stream)

    def _call(
        self, values: Sequence[Any], outputs: Sequence[Any], device: Any, stream: int | None, launcher: Any
    ) -> None:
        keys, operands, addresses, scalars = [device, launcher], [], [], []
        for value in (*values, *outputs):
            kind = type(value)
            if adapter := ADAPTERS.get(kind):
                address, key = adapter.probe(value)
                keys.append(key)
                operands.append(value)
                addresses.append(address)
            elif kind in SCALAR_TYPES:
                if kind is int:
                    check_integer(value)
                keys.append(kind)
                scalars.append(value)
            else:
                adopted = self._adopt(values, outputs, stream)
                self._call(adopted[: len(values)], adopted[len(values) :], device, stream, launcher)
                return
        key = tuple(keys)
        call = self._calls.get(key) or _remember(
            self._calls, key, Call(self._source, values, outputs, device, launcher)
        )
        if not call.needs_repacking:
            call.run(operands, addresses, scalars, stream)
            return
        plain, write_back = call.repack(operands)
        replacements = iter(plain)
        repacked = [next(replacements) if type(value) in ADAPTERS else value for value in (*values, *outputs)]
        self._call(repacked[: len(values)], repacked[len(values) :], device, stream, launcher)
        write_back()

    def _allocate(self, values: Sequence[Any], device: Any, stream: int | None) -> tuple[Any, ...]:
        key: tuple[Any, ...] = tuple(
            [ADAPTERS[type(v)].probe(v)[1] if type(v) in ADAPTERS else type(v) for v in values]
        )
        leader, results = self._allocators.get(key) or _remember(
            self._allocators, key, self._plan_results(values, device)
        )
        like = values[leader]
        return tuple(
            [ADAPTERS[type(like)].empty(like, dtype, shape, strides, stream) for dtype, shape, strides in results]
        )

    def _plan_results(self, values: Sequence[Any], device: Any) -> tuple[int, list[Any]]:
        given = describe(values)
        typed, views = self._source.typed(given, ()), input_views(self._source, given)
        device_for(device, list(views), list(views.values()))
        shape = broadcast_shape(list(views), list(views.values()))
        strides = result_strides(shape, list(views.values()))
        like = arrays.leader([value for value in values if type(value) in ADAPTERS])
        position = next(position for position, value in enumerate(values) if value is like)
        return position, [(DTYPES[output.dtype], shape, strides) for output in typed.outputs]


def _remember(memory: dict[Hashable, Any], key: Hashable, value: Any) -> Any:
    if len(memory) >= _REMEMBERED:
        memory.clear()
    memory[key] = value
    return value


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
