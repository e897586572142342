"""Check kernels of the select family."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from wavesmith.codegen.expression.nodes import Weight
from wavesmith.codegen.expression.reference import Array, cast
from wavesmith.compiler import iree
from wavesmith.dtypes import DTYPES, Kind
from wavesmith.ops.checking import SCALARS, Mismatch, Trial, random_array
from wavesmith.ops.select import reference
from wavesmith.ops.select.spec import Spec, spec_from

_DEFINED = "against its definition in linalg"
View = Callable[[Array], Array]
# (name, the shape to allocate, the view of it that a kernel gets). Between them they reach every variant.
_VIEWS: list[tuple[str, tuple[int, ...], View]] = [
    ("misaligned", (9001,), lambda a: a[1:]),
    ("every third, reversed", (9001,), lambda a: a[::-3]),
    ("transposed", (67, 131), lambda a: a.T),
    ("four dimensions", (5, 4, 7, 66), lambda a: a[:4, 1:, ::2, 3:]),
]


def verify(trial: Trial) -> Iterator[str]:
    bundle, kernel, call, random, *_ = trial
    spec = spec_from(kernel.definition["op"], kernel.definition)
    schedules = [
        dispatch.schedule
        for variant in kernel.variants
        for dispatch in bundle.module(variant.module).dispatches
        if dispatch.name == "contiguous"
    ]
    tiles = {int(each["threads"]) * int(each["items_per_thread"]) for each in schedules}
    lengths = sorted({0, 1, 63, 65, *(n for tile in tiles for n in (tile, tile + 1)), 3 * max(tiles) - 77})

    def inputs_of(shape: tuple[int, ...], view: View) -> dict[str, Any]:
        inputs: dict[str, Any] = {each.name: SCALARS[each.dtype.kind] for each in spec.scalars}
        for each in spec.arrays:
            if each.weight == Weight.ZERO_DIM:
                inputs[each.name] = random_array(random, each.dtype, ())
                continue
            array = view(random_array(random, each.dtype, shape))
            array[random.random(array.shape) < 0.4] = 0  # so that there are zeros, and runs of equal items
            inputs[each.name] = _with_axes(array, spec.axes) if spec.axes else array
        return inputs

    whole: list[tuple[str, tuple[int, ...], View]] = [(f"length {n}", (n,), np.asarray) for n in lengths]
    defined: list[tuple[str, tuple[int, ...], View]] = [(_DEFINED, (4099,), np.asarray)] * bool(iree.find_compiler())
    for name, shape, view in whole + _VIEWS + defined:
        yield name
        inputs = inputs_of(shape, view)
        returned = call(**inputs)
        found = list(returned) if isinstance(returned, tuple) else [returned]
        expected, counts = reference.results(spec, inputs, *[reference.by_definition] * (name == _DEFINED))
        if spec.layout == "joined":
            compare_counts(found.pop(), counts)
        compare(spec, inputs, found, expected)

    for name, step, shortfall in (("out=", 1, 0), ("strided out=", -2, 0), ("too little room", 1, 7)):
        if not (shortfall and spec.is_whole):
            yield name
            _check_into(spec, call, inputs_of((9001,), np.asarray), step, shortfall, random)


def _with_axes(array: Array, axes: int) -> Array:
    """The same items in a given number of dimensions."""
    return array.reshape((*(1,) * axes, *array.shape)[-axes:] if array.ndim <= axes else (*array.shape[: axes - 1], -1))


def _check_into(
    spec: Spec, call: Callable[..., Any], inputs: dict[str, Any], step: int, shortfall: int, random: np.random.Generator
) -> None:
    """The results go into views of larger arrays, whose other elements must not change."""
    expected, counts = reference.results(spec, inputs)
    expected = [each[: max(0, len(each) - shortfall)] for each in expected]
    rooms = [
        random_array(random, dtype, (abs(step) * len(each) + 64, *each.shape[1:]))
        for dtype, each in zip(spec.output_dtypes, expected, strict=True)
    ]
    before = [room.copy() for room in rooms]
    out = [room[3:-61][::step] for room in rooms]
    returned = call(**inputs, out=tuple(out))
    if counts:
        compare_counts(returned[1], counts)
    compare(spec, inputs, out, expected)
    for room, old, result in zip(rooms, before, out, strict=True):
        old[3:-61][::step] = result
        if room.tobytes() != old.tobytes():
            raise Mismatch("it wrote outside its result")


def compare_counts(found: Array, expected: list[int]) -> None:
    if found.ravel().tolist() != expected:
        raise Mismatch(f"it counted {found.ravel().tolist()}, not {expected}")


def compare(spec: Spec, inputs: Mapping[str, Any], results: Sequence[Array], expected: Sequence[Array]) -> None:
    for number, (result, right) in enumerate(zip(results, expected, strict=True)):
        if result.shape != right.shape:
            raise Mismatch(f"result {number} has shape {result.shape}, not {right.shape}")
        if spec.op == "cumsum" and spec.summed_as.kind == Kind.FLOAT:
            wrong = ~(np.abs(result.astype(np.float64) - right) <= _sum_tolerance(spec, inputs, right))
        else:
            bits = DTYPES[f"u{8 * result.itemsize}"].numpy
            wrong = result.view(bits) != right.view(bits)
        if wrong.any():
            first = tuple(map(int, np.argwhere(wrong)[0]))
            raise Mismatch(
                f"result {number} is wrong in {wrong.sum()} of {wrong.size} items;"
                f" at {list(first)} it is {result[first]}, not {right[first]}"
            )


def _sum_tolerance(spec: Spec, inputs: Mapping[str, Any], sums: Array) -> Array:
    """One rounding of the result, and those of its additions, whose errors grow as a random walk."""
    dtype = spec.summed_as
    terms = cast(inputs[spec.inputs[0].name].ravel(), dtype).astype(np.float64)
    largest = np.maximum.accumulate(np.maximum(np.abs(sums), np.abs(terms)))
    additions = np.sqrt(np.arange(1, sums.size + 1)) * 4 * np.finfo(dtype.compute.numpy).eps * largest
    return np.asarray(float(ml_dtypes.finfo(dtype.numpy).eps) * np.abs(sums) + additions)
