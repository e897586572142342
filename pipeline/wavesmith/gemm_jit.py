"""Matrix products that are compiled on first use: all the tiles for one layout at once, so that no size recompiles."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from wavesmith import cache
from wavesmith.bundle.gemm import Facts, values_per_element
from wavesmith.bundle.manifest import Bundle
from wavesmith.dtypes import F64, DType, Kind
from wavesmith.errors import ArgumentError
from wavesmith.ops.elementwise.spec import SCALAR_TYPES
from wavesmith.ops.gemm import variants
from wavesmith.ops.gemm.spec import SCALE_NAMES, EpilogueSpec, Operand, Spec
from wavesmith.ops.gemm.variants import Variant
from wavesmith.runtime.call import Given, describe, views_by_name
from wavesmith.runtime.gemm.kernel import GemmKernel, Typed, best_variant, frame_of, plan_invocations
from wavesmith.runtime.gemm.layout import Batch, Frame
from wavesmith.runtime.invocation import Code
from wavesmith.runtime.views import View
from wavesmith.schedules import Overrides, gemm_table
from wavesmith.targets import Target

# Where a size of 1 makes several fit, the first is taken. Loads along K need the least of the chip.
_LAYOUTS = ("nt", "nn", "tt", "tn")


def cache_path(spec: Spec, target: Target, overrides: Overrides, wanted: Sequence[Variant] = ()) -> Path:
    """With none `wanted`, the entry that holds a bundle's whole list of variants."""
    wanted = wanted or variants.bundled_variants(spec, target, gemm_table(target, overrides))
    script = overrides.script and overrides.script.text
    return cache.path_for(target, spec.definition(), spec.result, list(wanted), script)


def describe_operand(name: str, given: Given, frame: Frame, sums_are_floats: bool) -> Operand:
    if not isinstance(given, View):
        is_factor = sums_are_floats and name in ("alpha", "beta", *SCALE_NAMES)  # so that 2 and 2.5 share a kernel
        return Operand(name, F64 if is_factor else SCALAR_TYPES[given.__name__])
    if name in SCALE_NAMES and frame.varies(name, given)[name == "scale_a"]:
        wanted = f"{(frame.m, 1)}, one for each row" if name == "scale_a" else f"{(frame.n,)}, one for each column"
        raise ArgumentError(f"{name} has shape {given.shape}; it must be one number, or {wanted}")
    return Operand(name, given.dtype, frame.spread(name, given))


@dataclass
class CompilingSource:
    label: str  # the op
    names: tuple[str, ...]  # the factors', their MX scales', and then the epilogue's operands' in order
    activation: str
    epilogue: str
    dtype: DType | None
    mx: str
    overrides: Overrides
    _specs: dict[Spec, Spec] = field(default_factory=dict)  # so that each works its expression out once
    _obtained: dict[tuple[Spec, Target, tuple[Variant, ...]], Bundle] = field(default_factory=dict)

    def typed(self, given: Sequence[Given], out_dtype: DType | None) -> Typed:
        if out_dtype and self.dtype and out_dtype is not self.dtype:
            raise ArgumentError(f"dtype= is {self.dtype}, but out= is an array of {out_dtype}")
        frame, count = frame_of(self.label, self.mx, self.names, given), 4 if self.mx else 2
        a, b = (each.dtype for each in given[:2] if isinstance(each, View))
        operands = [
            describe_operand(name, each, frame, a.kind == Kind.FLOAT or bool(self.mx))
            for name, each in zip(self.names[count:], given[count:], strict=True)
        ]
        epilogue = EpilogueSpec(tuple(operands), self.activation, self.epilogue)
        spec = Spec(self.label, a, b, epilogue, out_dtype or self.dtype, self.mx)
        spec = self._specs.setdefault(spec, spec)
        for parameter, each in zip(spec.factors[2:], given[2:], strict=False):
            if isinstance(each, View) and each.dtype.name != parameter.dtype:
                raise ArgumentError(f"{parameter.name} holds E8M0 scales, so it must be viewed as u8, not {each.dtype}")
        return Typed(frame, spec.signature()[0], spec.result.dtype, spec.roles, partial(self._choose, spec))

    def _choose(self, spec: Spec, target: Target, batch: Batch) -> Code:
        layout, wanted = next(
            (layout, tuple(group))
            for layout, group in self._groups(spec, target, batch)
            if any(batch.passes(each.facts, target) for each in group)
        )
        spec = replace(spec, layouts=(layout,), out=spec.result.dtype)
        if (spec, target, wanted) not in self._obtained:
            self._obtained[spec, target, wanted] = self._obtain(spec, target, wanted)
        bundle = self._obtained[spec, target, wanted]
        return best_variant(bundle, bundle.manifest.kernels[0], target, batch)

    def _groups(self, spec: Spec, target: Target, batch: Batch) -> Iterator[tuple[str, list[Variant]]]:
        table = gemm_table(target, self.overrides)
        layouts = [layout for layout in _LAYOUTS if all(array.has_strides(Facts(layout)) for array in batch.arrays[:2])]
        for layout in layouts if batch.size.k else ():
            sized = replace(spec, n=batch.size.n, k=batch.size.k * values_per_element(spec.mx))
            for variant in variants.exact_variants(sized, target, table, layout):
                yield layout, [variant]
        for choose in (variants.general_variants, variants.unaligned_variants):
            for layout in layouts:
                yield layout, choose(spec, target, table, layout)
        yield (layouts or _LAYOUTS)[0], [variants.any_view_variant(spec, target, table)]

    def _obtain(self, spec: Spec, target: Target, wanted: Sequence[Variant]) -> Bundle:
        def build() -> Bundle:
            from wavesmith.compiler import gemm, iree

            return gemm.compile_gemm("kernel", spec, target, wanted, self.overrides.script, iree.Options())

        label = f"{spec.op} ({spec.a}, {wanted[0].name}) for {target.name}"
        path, whole = (cache_path(spec, target, self.overrides, each) for each in (wanted, ()))
        return cache.obtain(path, build, label, instead=whole)


class Gemm(GemmKernel):
    def precompile(self, target: Target, values: tuple[Any, ...], out: Any = None) -> None:
        """Fill the disk cache with what this call would need on `target`. The arrays may be anywhere."""
        outputs = self._allocate(values, None, None) if out is None else (out,)
        *given, result = describe(self._adopt(values + outputs, None))
        assert isinstance(result, View)
        views = views_by_name(self._names, given) | {"out": result}
        plan_invocations(self._source.typed(given, result.dtype), target, list(views), list(views.values()))
