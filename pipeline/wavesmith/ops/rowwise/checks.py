"""Check row-wise kernels."""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import numpy as np

from wavesmith.bundle.conventions.rows import RowViews
from wavesmith.codegen.expression.nodes import Weight
from wavesmith.codegen.expression.reference import WIDTH, Array
from wavesmith.dtypes import Kind
from wavesmith.ops.checking import SCALARS, Mismatch, Trial, random_array, require_agreement
from wavesmith.ops.rowwise.spec import Spec, spec_from

_ENTRIES = 80  # of a table
Shape = tuple[int, ...]
# It gives the shape to allocate for an array of some shape, and the view of that which has the shape.
Layout = Callable[[Shape], tuple[Shape, Callable[[Array], Array]]]
_LAYOUTS: dict[str, Layout] = {
    "dense": lambda shape: (shape, lambda a: a),
    "padded": lambda shape: (
        (*(size + 1 for size in shape[:-1]), shape[-1] + 32 - shape[-1] % 16),
        lambda a: a[tuple(map(slice, shape))],
    ),
    "misaligned": lambda shape: ((*shape[:-1], shape[-1] + 3), lambda a: a[..., 1:-2]),
    "transposed": lambda shape: (shape[::-1], lambda a: a.T),
    "reversed and strided": lambda shape: ((*shape[:-1], 2 * shape[-1]), lambda a: np.flip(a[..., ::2])),
}


def _cases(trial: Trial) -> Iterator[tuple[str, Shape]]:
    """Between them they reach every variant, at both ends of what it takes."""
    for variant in trial.bundle.on(trial.device.target.name, trial.kernel.variants):
        views = msgspec.convert(variant.guard, RowViews)
        sharing, outer = views.sharing, (2,) * (views.rank - 1)
        if sharing.across:
            yield (
                "transposed",
                (sharing.run * sharing.teams + 3, sharing.trip * (5 if sharing.strategy == "split" else 1) + 1),
            )
        elif sharing.strategy == "registers":
            yield from (
                ("padded", (*outer, sharing.teams + 1, width)) for width in (sharing.trip, sharing.trip // 2 + 1)
            )
        else:
            yield (
                "dense" if sharing.peels else "padded",
                (*outer, 2, sharing.trip * (5 if sharing.strategy == "split" else 2) + 3),
            )
    yield from (("dense", shape) for shape in ((0, 8), (3, 1), (67, 3), *[(3, 0)] * (not trial.kernel.requires)))
    yield from ((layout, (2, 3, 77)) for layout in ("misaligned", "transposed", "reversed and strided"))


def inputs_of(spec: Spec, random: np.random.Generator, shape: Shape, layout: str = "dense") -> dict[str, Any]:
    inputs: dict[str, Any] = {each.name: SCALARS[each.dtype.kind] for each in spec.scalars}
    ids = {name for names in spec.tables.values() for name in names}
    for each in spec.arrays:
        own = {"row": shape[-1:], "column": (*shape[:-1], 1)}.get(each.broadcast or "", shape)
        own = () if each.weight == Weight.ZERO_DIM else (_ENTRIES, shape[-1]) if each.name in spec.tables else own
        room, view = _LAYOUTS[layout if own == shape else "dense"](own)
        inputs[each.name] = array = view(random_array(random, each.dtype, room))
        if each.name in ids:  # no two alike, so that no two rows are put in one place
            array[...] = (random.permutation(max(array.size, _ENTRIES))[: array.size] % _ENTRIES).reshape(array.shape)
        elif each.broadcast == "column" and each.dtype.kind == Kind.INT:  # most likely a position
            array[...] = random.integers(0, min(max(shape[-1], 1), 100), array.shape)
    return inputs


def verify(trial: Trial) -> Iterator[str]:
    spec, random = spec_from(trial.kernel.definition), trial.random
    is_wide = any(role != "column" for role in spec.roles[: len(spec.arrays)])
    for layout, (*outer, width) in dict.fromkeys(_cases(trial)):
        shape = (*(min(size, 3) if "table" in spec.roles else size for size in outer), width if is_wide else 1)
        yield f"{layout} {'x'.join(map(str, shape))}"
        check(spec, trial.call, inputs_of(spec, random, shape, layout), random, layout)


def check(
    spec: Spec, call: Callable[..., Any], inputs: dict[str, Any], random: np.random.Generator, layout: str = "dense"
) -> None:
    """The results go into views of larger arrays, whose other elements must not change."""
    shape = np.broadcast_shapes(*(np.shape(each)[name in spec.tables :] for name, each in inputs.items()), (1,))
    shapes = {"": shape, "column": (*shape[:-1], 1), "table": (_ENTRIES, *[1] * (len(shape) - 1), shape[-1])}
    layouts = [_LAYOUTS[layout](shapes[role]) for role in spec.roles[len(spec.arrays) :]]
    rooms = [random_array(random, node.dtype, room) for node, (room, _) in zip(spec.results, layouts, strict=True)]
    untouched = [each.copy() for each in rooms]
    call(**inputs, out=[view(room) for room, (_, view) in zip(rooms, layouts, strict=True)])
    for number, (node, after, before, (_, view)) in enumerate(
        zip(spec.results, rooms, untouched, layouts, strict=True)
    ):
        written: Any = ...
        if node.op == "put":
            written = (np.broadcast_to(inputs[node.args[1].value], shapes["column"])[..., 0], *[0] * (len(shape) - 1))
        require_agreement(f"result {number}", node, {**inputs, WIDTH: shape[-1]}, view(after)[written])
        view(before)[written] = view(after)[written]
        if before.tobytes() != after.tobytes():
            raise Mismatch("it wrote outside its result")
