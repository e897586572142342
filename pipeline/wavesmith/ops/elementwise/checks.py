"""Check elementwise kernels."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from wavesmith.codegen.expression.agreement import disagreements
from wavesmith.codegen.expression.nodes import Weight
from wavesmith.codegen.expression.reference import Array, evaluate
from wavesmith.dtypes import DType
from wavesmith.ops.checking import SCALARS, Mismatch, Trial, random_array
from wavesmith.ops.elementwise.spec import Spec, spec_from

View = Callable[[Array], Array]
# (name, the shape to allocate, the view of it that a kernel gets). Between them they reach every variant.
_LAYOUTS: list[tuple[str, tuple[int, ...], View]] = [
    *((f"length {n}", (n + 64,), lambda a: a[:-64]) for n in (0, 1, 63, 65, 1023, 4096, 2 * 4096 + 77)),
    ("misaligned", (4200,), lambda a: a[1:-2]),
    ("every third", (3001,), lambda a: a[::3]),
    ("reversed", (1001,), lambda a: a[::-1]),
    ("rows", (70, 128), lambda a: a[:, :96]),
    ("ragged rows", (3, 9, 128), lambda a: a[:, 1:, :101]),
    ("six dimensions", (3, 3, 3, 3, 3, 5), lambda a: a[:2, 1:, :2, 1:, ::2, ::2]),
]
_BROADCASTS: dict[str | None, View] = {"row": lambda a: a[(0,) * (a.ndim - 1)], "column": lambda a: a[..., :1]}
# Of rows of 256. The gaps keep dimensions from merging.
_ACCESSES: dict[str, View] = {
    "stream": lambda a: a[(*[slice(2)] * (a.ndim - 1), slice(128))],
    "cached": lambda a: a[(0,) * (a.ndim - 1)][:128],
    "splat": lambda a: a[(*[slice(2)] * (a.ndim - 1), slice(1))],
    "strided": lambda a: a[(*[slice(2)] * (a.ndim - 1), slice(None, None, 2))],
}


def verify(trial: Trial) -> Iterator[str]:
    _, kernel, call, random, *_ = trial
    spec = spec_from(kernel.definition)

    def inputs_of(shape: tuple[int, ...], view: View) -> dict[str, Any]:
        inputs: dict[str, Any] = {each.name: SCALARS[each.dtype.kind] for each in spec.scalars}
        for each in spec.arrays:
            is_item = each.weight == Weight.ZERO_DIM
            inputs[each.name] = (
                random_array(random, each.dtype, ()) if is_item else view(random_array(random, each.dtype, shape))
            )
        return inputs

    whole = [each for each in spec.arrays if each.weight == Weight.ARRAY]
    if not whole:
        yield "one element"
        compare(spec, inputs := inputs_of((), np.asarray), call(**inputs))
        return
    for name, shape, view in _LAYOUTS:
        yield name
        _check_into_views(spec, call, inputs_of(shape, view), partial(random_array, random, shape=shape), view)

    yield "broadcast"
    inputs = inputs_of((67, 128), np.asarray)
    declared = {each.name: each.broadcast for each in whole if each.broadcast}
    for name, kind in (declared or {each.name: "row" for each in whole[1:]}).items():
        inputs[name] = _BROADCASTS[kind](inputs[name])
    compare(spec, inputs, call(**inputs))

    yield "transposed"
    inputs = inputs_of((33, 47), np.asarray)
    inputs[whole[-1].name] = np.asfortranarray(inputs[whole[-1].name])
    compare(spec, inputs, call(**inputs))

    for rank, access in spec.views:
        yield f"{rank}d: {' '.join(access)}"
        inputs = inputs_of((), np.asarray)
        for each, way in zip(spec.arrays, access, strict=False):
            if each.weight == Weight.ARRAY:
                inputs[each.name] = _ACCESSES[way](random_array(random, each.dtype, (3,) * (rank - 1) + (256,)))
        compare(spec, inputs, call(**inputs))

    if reusable := [each.name for each in whole if each.dtype is spec.results[0].dtype]:
        yield "in place"
        inputs = inputs_of((5000,), np.asarray)
        before = {**inputs, reusable[0]: inputs[reusable[0]].copy()}
        others = [random_array(random, node.dtype, (5000,)) for node in spec.results[1:]]
        compare(spec, before, call(**inputs, out=(inputs[reusable[0]], *others)))


def _check_into_views(
    spec: Spec, call: Callable[..., Any], inputs: dict[str, Any], room: Callable[[DType], Array], view: View
) -> None:
    """The results go into views of larger arrays, whose other elements must not change."""
    rooms = [room(node.dtype) for node in spec.results]
    expected = [each.copy() for each in rooms]
    compare(spec, inputs, call(**inputs, out=tuple(map(view, rooms))))
    for after, before in zip(rooms, expected, strict=True):
        view(before)[...] = view(after)
        if before.tobytes() != after.tobytes():
            raise Mismatch("it wrote outside its result")


def compare(spec: Spec, inputs: dict[str, Any], results: Any) -> None:
    for number, (node, result) in enumerate(
        zip(spec.results, results if isinstance(results, tuple) else (results,), strict=True)
    ):
        if (wrong := disagreements(node, inputs, result)).any():
            first = tuple(map(int, np.argwhere(wrong)[0]))
            expected = np.broadcast_to(evaluate(node, inputs), result.shape)[first]
            raise Mismatch(
                f"result {number} is wrong in {wrong.sum()} of {wrong.size} elements;"
                f" at {list(first)} it is {result[first]}, not {expected}"
            )
