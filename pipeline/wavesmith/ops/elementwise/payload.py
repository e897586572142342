"""Fill mlir/elementwise/ in for one variant. No text of the user's reaches the MLIR: inputs go by number."""

from dataclasses import dataclass

from wavesmith.bundle.conventions.broadcast import Access, Views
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
    access: Access
    alignment: int  # in elements

    @property
    def indexing_map(self) -> str:
        return f"affine_map<(i) -> ({0 if self.access == 'splat' else 'i'})>"

    @property
    def block_argument(self) -> str:
        return f"%{self.name}_element: {self.storage}"

    def slice(self, length: int | str) -> str:
        size, stride = 1 if self.access == "splat" else length, "?" if self.access == "strided" else 1
        return f"memref<{size}x{self.storage}, strided<[{stride}], offset: ?>, {GLOBAL_MEMORY}>"


def write_variant(call: FunctionCall, spec: Spec, guard: Views, target: Target) -> str:
    arrays = [
        _Array(name, dtype, access, guard.run if guard.aligned and access in ("stream", "cached") else 1)
        for name, dtype, access in zip(call.arguments, spec.array_dtypes, guard.access, strict=False)
    ]
    body = Body()
    inputs: dict[str, Value] = {}
    for each, array in zip(spec.arrays, arrays, strict=False):
        inputs[each.name] = from_storage(Value(body, f"%{array.name}_element", array.storage), each.dtype)
    inputs |= spec.passed.inputs([Value(body, *word) for word in spec.passed.words])
    results = [to_storage(lower(node, inputs, body, target), node.dtype).name for node in spec.results]

    return render(
        "elementwise/kernel.mlir",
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
