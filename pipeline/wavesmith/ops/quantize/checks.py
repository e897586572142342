"""Check quantize and dequantize kernels."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from wavesmith.ops.checking import Mismatch, Trial, random_array
from wavesmith.ops.quantize import reference
from wavesmith.ops.quantize.reference import Array
from wavesmith.ops.quantize.spec import NESTED_BLOCK, TABLE_LENGTH, Spec

_MARGIN = 64  # elements on each side of a result, which must not change


def _cases(spec: Spec, random: np.random.Generator) -> Iterator[tuple[str, Array, int]]:
    """(name, values, the step between the elements of every other array)."""
    values, block = partial(random_array, random, spec.dtype), spec.block_size
    for length in (0, 1, block - 1, block + 1, 3 * block, 2 * 8192 + 77, *[NESTED_BLOCK * block + 3] * spec.nested):
        yield f"length {length}", values((length,)), 1
    yield "misaligned", values((4200,))[1:-2], 1
    yield "transposed", values((33, 47)).T, 1
    yield "strided", values((3, 5, 9, 31))[:, 1:, ::-2, :29], 3
    special = values((5, block))
    special[0], special[1, 3], special[2, 5], special[3, ::2] = 0, np.nan, -np.inf, 1e-39
    yield "zeros, NaN, infinity and subnormals", special, 1


def verify(trial: Trial) -> Iterator[str]:
    _, kernel, call, random, *_ = trial
    spec = Spec.from_entry(kernel.definition["op"], kernel.definition)
    table = {"table": np.sort(random.uniform(-1, 1, TABLE_LENGTH).astype(np.float32))} if spec.has_table else {}
    for name, x, step in _cases(spec, random):
        yield name
        parts = reference.quantize(x, spec, **table)
        if spec.op == "quantize":
            _check(partial(call, x, **table), parts, step)
        else:
            expected = {"x": reference.dequantize(parts | table, x.size, spec)}
            views = {part: array.ravel().repeat(step)[::step] for part, array in parts.items()}
            _check(partial(call, **views, **table, count=x.size), expected, step)


def _check(call: Callable[..., Any], expected: Mapping[str, Array], step: int) -> None:
    rooms = [np.full(array.size * step + 2 * _MARGIN, 7, array.dtype) for array in expected.values()]
    results = [room[_MARGIN:-_MARGIN:step] for room in rooms]
    call(out=tuple(results))
    for (name, wanted), found, room in zip(expected.items(), results, rooms, strict=True):
        if (wrong := differences(found, wanted.ravel())).size:
            raise Mismatch(
                f"{name} is wrong in {wrong.size} of {found.size} elements;"
                f" at {wrong[0]} it is {found[wrong[0]]}, not {wanted.ravel()[wrong[0]]}"
            )
        found[...] = 7
        if (room != 7).any():
            raise Mismatch(f"it wrote outside {name}")


@np.errstate(invalid="ignore")
def differences(found: Array, wanted: Array) -> Array:
    """Where two flat arrays' bits differ. All NaNs are alike."""
    bits = f"u{found.itemsize}"
    return np.flatnonzero((found.view(bits) != wanted.view(bits)) & ~((found != found) & (wanted != wanted)))
