"""Fill mlir/elementwise/ in for one variant. No text of the user's reaches the MLIR: inputs go by number."""

from dataclasses import dataclass

from wavesmith.bundle.conventions.broadcast import Views, Way
from wavesmith.bundle.manifest import FunctionCall
from wavesmith.codegen.expression.conversions import from_storage, to_storage
from wavesmith.codegen.expression.lowering import lower
from wavesmith.codegen.interface import GLOBAL_MEMORY, Binding, words_of
from wavesmith.codegen.templates import render
from wavesmith.codegen.values import Body, Value
from wavesmith.ops.elementwise.spec import Spec
from wavesmith.targets import Target


@dataclass(frozen=True)
class _Array(Binding):
    access: Way
    guard: Views

    @property
    def alignment(self) -> int:
        """In elements."""
        return self.guard.run if self.guard.aligned and self.access in ("stream", "cached") else 1

    @property
    def indexing_map(self) -> str:
        return f"affine_map<(i) -> ({0 if self.access == 'splat' else 'i'})>"

    @property
    def block_argument(self) -> str:
        return f"%{self.name}_element: {self.storage}"

    def slice(self, length: int | str) -> str:
        size, stride = 1 if self.access == "splat" else length, "?" if self.access == "strided" else 1
        return f"memref<{size}x{self.storage}, strided<[{stride}], offset: ?>, {GLOBAL_MEMORY}>"


class _View(_Array):
    """As views.mlir takes it."""

    @property
    def axes(self) -> list[int]:
        """Those of the result that it has, in its own order."""
        *outer, rows, columns = range(self.guard.rank)
        own = {"transposed": [*outer, columns, rows], "splat": [*outer, rows], "row": [columns]}
        return own.get(self.access, [*outer, rows, columns])

    @property
    def given_strides(self) -> list[int]:
        return self.guard.strides(self.access)

    @property
    def strides(self) -> list[str]:
        given = {axis: f"%{self.name}_step{axis}" for axis in self.given_strides}
        return [f"%dense{axis}" if self.access == "dense" else given.get(axis, "1") for axis in self.axes]

    @property
    def is_reused(self) -> bool:
        """The guard lets a transposed input repeat in every batch."""
        return self.access in ("cached", "transposed")

    @property
    def whole(self) -> str:
        return f"tensor<{'?x' * len(self.axes)}{self.storage}>"

    @property
    def view(self) -> str:
        strides = ", ".join("1" if each == "1" else "?" for each in self.strides)
        return f"memref<{'?x' * len(self.axes)}{self.storage}, strided<[{strides}], offset: ?>, {GLOBAL_MEMORY}>"


def write_variant(call: FunctionCall, spec: Spec, guard: Views, target: Target) -> str:
    kind, template = (_Array, "kernel") if guard.layout == "rows" else (_View, "views")
    arrays = [
        kind(name, dtype, access, guard)
        for name, dtype, access in zip(call.arguments, spec.array_dtypes, guard.access, strict=False)
    ]
    body = Body()
    inputs: dict[str, Value] = {}
    for each, array in zip(spec.arrays, arrays, strict=False):
        inputs[each.name] = from_storage(Value(body, f"%{array.name}_element", array.storage), each.dtype)
    inputs |= spec.passed.inputs([Value(body, *word) for word in spec.passed.words])
    results = [to_storage(lower(node, inputs, body, target), node.dtype).name for node in spec.results]

    return render(
        f"elementwise/{template}.mlir",
        name=call.function,
        rank=guard.rank,
        run=guard.run,
        arrays=arrays,
        inputs=arrays[: len(spec.arrays)],
        outputs=arrays[len(spec.arrays) :],
        words=words_of(call),
        body=body.lines,
        results=results,
    )
