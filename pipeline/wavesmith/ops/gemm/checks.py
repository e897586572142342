"""Check matrix products."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from wavesmith.bundle.conventions.matrix import ANY_LAYOUT, Facts, Size, best_fit
from wavesmith.bundle.manifest import Bundle, Kernel
from wavesmith.codegen.expression.reference import Array
from wavesmith.codegen.tiles.product import MX_BLOCK, values_per_element
from wavesmith.dtypes import DTYPES, DType
from wavesmith.ops.checking import SCALARS, Mismatch, Trial
from wavesmith.ops.gemm.reference import wrong_elements
from wavesmith.ops.gemm.spec import Spec, spec_from
from wavesmith.runtime.arrays import empty_on_host
from wavesmith.runtime.devices import Device, SimulatedDevice
from wavesmith.targets import Target

_MARGIN = 16  # columns beside a result, which must not change
_UNTOUCHED = 1
_MOST_SIMULATED = 2**28  # multiply-adds, which take about a second
_MOST_COMPARED = 2**17  # elements
_SAMPLED_WORKGROUPS = (0, 9, -1)


def small_integers(random: np.random.Generator, dtype: DType, shape: tuple[int, ...]) -> Array:
    """Their sums are exact in any order. Any byte is such an i8, or two such MXFP4 values."""
    array: Array = empty_on_host(dtype, shape)
    low, high = dtype.limits if dtype.name in ("i8", "u8") else (-3 * dtype.is_signed, 3)
    array[...] = random.integers(low, high, shape, np.int16, endpoint=True)
    return array


def sample_inputs(spec: Spec, size: Size, layout: str, random: np.random.Generator) -> dict[str, Any]:
    """`size` counts stored elements. With the layout "any", no factor has consecutive elements."""
    batch = (size.batches,) * (size.batches > 1)
    inputs: dict[str, Any] = {}
    for i, factor in enumerate(spec.factors):
        outer, is_b = size.n if i % 2 else size.m, i % 2 == 1
        if i > 1:
            array = random.integers(
                126, 129, (*batch, outer, size.k * values_per_element(spec.mx) // MX_BLOCK), np.uint8
            )
        elif Facts(layout).along_k("b" if is_b else "a"):
            step = 2 if layout == ANY_LAYOUT else 1
            array = small_integers(random, DTYPES[factor.dtype], (*batch, outer, size.k * step))[..., ::step]
        else:
            array = small_integers(random, DTYPES[factor.dtype], (*batch, size.k, outer)).swapaxes(-1, -2)
        inputs[factor.name] = array.swapaxes(-1, -2) if is_b and spec.op == "matmul" else array
    shapes = {"matrix": (*batch, size.m, size.n), "row": (size.n,), "column": (size.m, 1), "item": ()}
    for each in spec.epilogue.operands:
        inputs[each.name] = (
            small_integers(random, each.dtype, shapes[each.spread]) if each.spread else SCALARS[each.dtype.kind]
        )
    return inputs


def _cases(bundle: Bundle, kernel: Kernel, spec: Spec, device: Device) -> dict[tuple[Size, str], bool]:
    """For each variant, the smallest of some ragged sizes that would take it, and whether it splits K."""
    cases: dict[tuple[Size, str], bool] = {}
    guards = [Facts.of(variant) for variant in bundle.on(device.target.name, kernel.variants)]
    sides, depths = (16, 80, 272, 1040, 2064, 3088, 4112), (96, 1120) if spec.mx else (80, 1104)
    for facts in guards:
        rivals = [each for each in guards if each.group == facts.group]
        sizes = {Size(facts.m or m, facts.n or n, facts.k or k) for m in sides for n in sides for k in depths}
        if taken := [size for size in sizes if rivals[best_fit(rivals, size, device.units)] == facts]:
            cases[min(taken, key=lambda size: (size.m * size.n * size.k, size)), facts.layout] = facts.split_k != 1
    for layout in spec.layouts:
        cases[Size(37, 45, 32 if spec.mx else 29, 3), layout] = cases[Size(1, 24, 0), layout] = False
    return cases


def _wrong(spec: Spec, inputs: Mapping[str, Any], result: Array, is_partial: bool, target: Target) -> Array:
    """A mask. The reference for a long epilogue is slow, so of a large result it takes rows spread over the whole."""
    is_slow = bool(spec.epilogue.activation or spec.epilogue.text) and result.size > _MOST_COMPARED
    if not (is_partial or is_slow):
        return wrong_elements(spec, inputs, result, target)
    written = result != _UNTOUCHED if is_partial else np.ones(result.shape, np.bool_)
    if not len(rows := np.flatnonzero(written.any(axis=1))):
        raise Mismatch("it wrote nothing")
    rows = np.unique(rows[np.linspace(0, len(rows) - 1, max(_MOST_COMPARED // result.shape[1], 16), dtype=int)])
    by_row = [each.name for each in spec.factors[::2]]
    by_row += [each.name for each in spec.epilogue.arrays if each.spread in ("matrix", "column")]
    wrong: Array = np.zeros_like(written)
    wrong[rows] = wrong_elements(
        spec, {**inputs, **{name: inputs[name][rows] for name in by_row}}, result[rows], target
    )
    wrong &= written
    return wrong


def verify(trial: Trial) -> Iterator[str]:
    bundle, kernel, call, random, device, _ = trial
    spec = spec_from(kernel.definition["op"], kernel.definition)
    for (size, layout), is_split in _cases(bundle, kernel, spec, device).items():
        sampled = {}
        if isinstance(device, SimulatedDevice) and math.prod(size) > _MOST_SIMULATED and not is_split:
            sampled["device"] = SimulatedDevice(device.target.name, workgroups=_SAMPLED_WORKGROUPS)
        name = f"{size.m}x{size.n}x{size.k}, layout {layout}" + f", {size.batches} batches" * (size.batches > 1)
        yield name + ", a sample of its workgroups" * bool(sampled)
        inputs = sample_inputs(spec, size, layout, random)
        room = empty_on_host(spec.result.dtype, (*(size.batches,) * (size.batches > 1), size.m, size.n + _MARGIN))
        room[...] = _UNTOUCHED
        result = call(**inputs, **sampled, out=room[..., : size.n])
        if (wrong := np.argwhere(_wrong(spec, inputs, result, bool(sampled), device.target))).size:
            raise Mismatch(f"{len(wrong)} of {result.size} elements are wrong, the first at {tuple(wrong[0].tolist())}")
        if (room[..., size.n :] != _UNTOUCHED).any():
            raise Mismatch("it wrote outside the result")
