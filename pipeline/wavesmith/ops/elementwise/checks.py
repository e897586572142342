"""Check elementwise kernels."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from wavesmith.bundle.conventions.broadcast import Way
from wavesmith.codegen.expression.nodes import Weight
from wavesmith.codegen.expression.reference import Array
from wavesmith.dtypes import DType
from wavesmith.ops.checking import SCALARS, Mismatch, Trial, random_array, require_agreement
from wavesmith.ops.elementwise.spec import Spec, spec_from
from wavesmith.ops.elementwise.variants import declared_short_rows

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
_MATRICES = [(144, 80), (131, 77)]  # several tiles, of whole vectors and not
_SHORT_ROWS = [(1500, 3), (7, 5)]


def _viewed(make: Callable[[tuple[int, ...]], Array], way: Way, shape: tuple[int, ...]) -> Array:
    """An array that broadcasts to `shape`, with that access. Unless it is dense, gaps keep its dimensions apart."""
    if way == "dense":
        return make(shape)
    if way in ("cached", "row"):
        return make(shape[-1:])
    if way == "transposed":
        return _viewed(make, "stream", (*shape[:-2], shape[-1], shape[-2])).swapaxes(-1, -2)
    *outer, length = shape
    last = {"splat": slice(1), "strided": slice(0, 2 * length, 2)}.get(way, slice(length))
    return make((*(size + 1 for size in outer), 256 * -(-length // 128)))[(*map(slice, outer), last)]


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

    for rank, access in (*spec.views, *declared_short_rows(spec)):
        yield f"{rank}d: {' '.join(access)}"
        for inner in _MATRICES if "transposed" in access else _SHORT_ROWS if "dense" in access else [(2, 128)]:
            inputs, shape = inputs_of((), np.asarray), ((2,) * rank + inner)[-rank:]
            for each, way in zip(spec.arrays, access, strict=False):
                if each.weight == Weight.ARRAY:
                    inputs[each.name] = _viewed(partial(random_array, random, each.dtype), way, shape)
            shape = np.broadcast_shapes(*map(np.shape, inputs.values()))
            out = tuple(random_array(random, node.dtype, shape) for node in spec.results)
            compare(spec, inputs, call(**inputs, out=out))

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
        require_agreement(f"result {number}", node, inputs, result)
