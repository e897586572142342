"""Fill mlir/gemm/ in for one variant. No text of the user's reaches the MLIR: operands go by number."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from wavesmith.bundle.conventions.matrix import PADDING, Facts
from wavesmith.codegen.expression.conversions import from_storage, to_storage
from wavesmith.codegen.expression.lowering import lower
from wavesmith.codegen.expression.nodes import Node
from wavesmith.codegen.expression.scalars import Scalars
from wavesmith.codegen.interface import Extent, Strided
from wavesmith.codegen.templates import render
from wavesmith.codegen.tiles.product import MX_BLOCK
from wavesmith.codegen.values import Body, Value
from wavesmith.dtypes import DTYPES
from wavesmith.ops.gemm.spec import PRODUCT, EpilogueSpec, Spec
from wavesmith.targets import Target


@dataclass(frozen=True)
class Array(Strided):
    words: tuple[str, ...] = ()  # its offset and open strides, as the kernel is given them


@dataclass(frozen=True)
class Dispatch:
    """`kind` is "whole", or one of split K's two: "part" sums a part of K, and "finish" adds the parts up."""

    name: str
    kind: str
    factors: tuple[Array, ...]
    operands: tuple[Array, ...]
    out: Array
    scalars: tuple[tuple[str, str], ...]  # name and type

    @property
    def arrays(self) -> tuple[Array, ...]:
        return (*self.factors, *self.operands, self.out)

    @property
    def words(self) -> list[tuple[str, str]]:
        sizes = [("m", "i32"), ("n", "i32"), ("k", "i32"), ("batches", "i32")] + [("k_step", "i32")] * (
            self.kind != "whole"
        )
        return [*self.scalars, *sizes, *((word, "i64") for array in self.arrays for word in array.words)]


def scalar_words(passed: Scalars) -> tuple[tuple[str, str], ...]:
    return tuple((name.removeprefix("%"), mlir_type) for name, mlir_type in passed.words)


def apply_epilogue(
    epilogue: EpilogueSpec,
    result: Node,
    target: Target,
    total: Value,
    elements: Sequence[Value],
    scalars: Sequence[Value],
) -> Value:
    """From a sum and the operands' stored elements to the result's stored element."""
    inputs = {
        each.name: from_storage(stored, each.dtype) for each, stored in zip(epilogue.arrays, elements, strict=True)
    }
    inputs |= epilogue.passed(result).inputs(scalars)
    return to_storage(lower(result, {**inputs, PRODUCT: total}, total.body, target), result.dtype)


@dataclass(frozen=True)
class Payload:
    name: str
    spec: Spec
    facts: Facts
    target: Target

    @cached_property
    def dispatches(self) -> list[Dispatch]:
        spec, facts = self.spec, self.facts
        is_split, sums = facts.split_k != 1, spec.product(facts).sums
        sizes: dict[str, Extent] = {"batch": "%batches", "m": facts.m or "%m", "n": facts.n or "%n", "part": "%parts"}
        sizes["k"] = "%k" if is_split else facts.k or "%k"
        dtypes = [
            *(DTYPES[each.dtype] for each in spec.factors),
            *(each.dtype for each in spec.epilogue.arrays),
            spec.result.dtype,
        ]
        names = [
            *("a", "b", "scale_a", "scale_b")[: len(spec.factors)],
            *(f"in{i}" for i in range(len(spec.epilogue.arrays))),
            "out",
        ]
        arrays = []
        for name, dtype, role in zip(names, dtypes, spec.roles, strict=True):
            is_factor = role in ("a", "b", "scale")
            dimensions = ("batch", "m" if name[-1] == "a" else "n", "k") if is_factor else ("batch", "m", "n")
            strides = [
                f"{name}_stride{axis}" if known is None else known for axis, known in enumerate(facts.strides(role))
            ]
            words = (f"{name}_offset", *(stride for stride in strides if isinstance(stride, str)))
            kept = [
                (each, f"%{stride}" if isinstance(stride, str) else stride)
                for each, stride in zip(dimensions, strides, strict=True)
                if stride
            ]
            dimensions, steps = zip(*kept, strict=True)
            arrays.append(Array(name, dtype, dimensions, tuple(sizes[each] for each in dimensions), steps, words))
        factors, (*operands, out) = (
            tuple(map(self._in_blocks, arrays[: len(spec.factors)])),
            arrays[len(spec.factors) :],
        )
        scalars = scalar_words(spec.passed)
        if not is_split:
            return [Dispatch(self.name, "whole", factors, tuple(operands), out, scalars)]
        part = Array("partial", sums, out.dimensions, out.sizes, ("%partial_stride0", "%partial_stride1", 1))
        parts = replace(
            part,
            dimensions=("part", *out.dimensions),
            sizes=("%parts", *out.sizes),
            strides=("%part_size", *part.strides),
        )
        return [
            Dispatch(self.name, "part", factors, (), part, ()),
            Dispatch(f"{self.name}_finish", "finish", (parts,), tuple(operands), out, scalars),
        ]

    def _in_blocks(self, array: Array) -> Array:
        """With MX scales, K is blocks by the elements in one."""
        if not self.spec.mx:
            return array
        sizes: tuple[Extent, ...] = (*array.sizes[:2], "%blocks")
        if array.name.startswith("scale"):
            return replace(array, dimensions=(*array.dimensions[:2], "block"), sizes=sizes)
        *outer, step = array.strides
        leap = step * self._block if isinstance(step, int) else f"%{array.name}_leap"
        return replace(
            array,
            dimensions=(*array.dimensions[:2], "block", "k"),
            sizes=(*sizes, self._block),
            strides=(*outer, leap, step),
        )

    @property
    def _block(self) -> int:
        return MX_BLOCK // self.spec.product(self.facts).values_per_element

    def text(self) -> str:
        words = dict(word for dispatch in self.dispatches for word in dispatch.words)
        arrays = {array.name: array for dispatch in self.dispatches for array in dispatch.arrays}
        given = sorted(arrays.values(), key=lambda array: array.name == "partial")
        first = [*scalar_words(self.spec.passed), *self.dispatches[0].words[len(self.dispatches[0].scalars) :]]
        return render(
            "gemm/kernel.mlir",
            name=self.name,
            dispatches=self.dispatches,
            arrays=given,
            words=list((dict(first) | words).items()),
            sums=self.spec.product(self.facts).sums.mlir,
            block=self._block if self.spec.mx else 0,
            padding=PADDING,
            decoded=self._decoded,
            epilogue=self._epilogue,
        )

    def _decoded(self, dispatch: Dispatch) -> tuple[list[str], list[list[Value]]]:
        body = Body()
        stored = [Value(body, f"%{array.name}_element", array.storage) for array in dispatch.factors]
        return body.lines, self.spec.product(self.facts).decoded(stored)

    def _epilogue(self, dispatch: Dispatch) -> tuple[list[str], str]:
        body = Body()
        total = Value(body, "%sum", self.spec.product(self.facts).sums.mlir)
        elements = [Value(body, f"%{array.name}_element", array.storage) for array in dispatch.operands]
        scalars = [Value(body, f"%{name}", mlir_type) for name, mlir_type in dispatch.scalars]
        if dispatch.kind != "part":
            total = apply_epilogue(self.spec.epilogue, self.spec.result, self.target, total, elements, scalars)
        return body.lines, total.name
