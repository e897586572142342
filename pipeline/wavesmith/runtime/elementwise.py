"""Elementwise kernels, and those of them that come from a bundle."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from wavesmith.bundle.manifest import Bundle, Kernel, ViewGuard
from wavesmith.dtypes import DTYPES, DType
from wavesmith.errors import ArgumentError, BundleError
from wavesmith.runtime.arguments import check_type
from wavesmith.runtime.call import Given, views_by_name
from wavesmith.runtime.elementwise_call import Call, Source, Typed
from wavesmith.runtime.invocation import Code, variants_for
from wavesmith.runtime.kernel import ArrayKernel, Layout
from wavesmith.runtime.layout import Piece, broadcast_shape, result_strides
from wavesmith.runtime.views import HOST, View
from wavesmith.targets import Target


class ElementwiseKernel(ArrayKernel):
    def __init__(self, source: Source, device: Any = None) -> None:
        super().__init__(source.label, source.names, source.result_count, device)
        self._source = source

    def _result_layouts(self, given: Sequence[Given]) -> list[Layout]:
        typed, views = self._source.typed(given, ()), views_by_name(self._names, given)
        shape = broadcast_shape(list(views), list(views.values()))
        strides = result_strides(shape, list(views.values()))
        return [(DTYPES[output.dtype], shape, strides) for output in typed.outputs]

    def _work_out(self, values: Sequence[Any], outputs: Sequence[Any], device: Any, launcher: Any) -> Call:
        return Call(self._source, values, outputs, device, launcher)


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
