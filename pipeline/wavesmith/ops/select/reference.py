"""What the select family should give. It checks kernels; it never stands in for one."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from wavesmith.bundle.scalars import evaluator
from wavesmith.codegen.expression.reference import Array, cast, evaluate
from wavesmith.dtypes import Kind
from wavesmith.ops.program.family import definition
from wavesmith.ops.select.payload import sum_types, terms_of
from wavesmith.ops.select.spec import Spec
from wavesmith.targets import TARGETS


def _numpy(spec: Spec, inputs: Mapping[str, Any]) -> list[Array]:
    first = inputs[spec.inputs[0].name]
    values = first.astype(spec.inputs[0].dtype.compute.numpy).ravel()
    if spec.op == "cumsum":
        wide = np.float64 if spec.summed_as.kind == Kind.FLOAT else spec.summed_as.numpy
        return [np.cumsum(cast(values, spec.summed_as).astype(wide), dtype=wide)]
    if spec.op == "unique_consecutive":
        masks = [np.concatenate([[True], values[1:] != values[:-1]])[: values.size]]
    else:
        masks = [np.broadcast_to(evaluate(test, inputs), first.shape).ravel() for test in spec.tests] or [values]
    if spec.op == "partition":
        masks = [masks[0], *(second & ~masks[0] for second in masks[1:]), ~(masks[0] | masks[-1])]
    return list(map(np.flatnonzero, masks))


def by_definition(spec: Spec, inputs: Mapping[str, Any]) -> list[Array]:
    """From mlir/select/definition.mlir, whose time grows with the square of the length."""
    (partial, total), shape = sum_types(spec), inputs[spec.inputs[0].name].shape
    arrays = [np.broadcast_to(inputs[each.name], shape).ravel().view(f"i{each.dtype.size}") for each in spec.arrays]
    given = [inputs[each.name] for each in spec.inputs]
    scalars = [evaluator(each.formula)(given) for each in spec.passed.arguments(spec.signature).values()]
    described = {"op": spec.op, "partial": partial, "total": total, "terms": terms_of(spec, TARGETS["cpu"])}
    parts, items = len(spec.predicates) + 1 if spec.op == "partition" else 1, [f"i{8 * x.itemsize}" for x in arrays]
    run = definition("select", **described, parts=parts, items=items, scalars=spec.passed.words)
    found = run(*arrays, *scalars, arrays[0].size)
    if spec.op == "cumsum":
        return [found if total == "f64" else found.astype(spec.summed_as.numpy)]
    return [sources[sources < sources.size] for sources in (found if parts > 1 else [found])]


def results(spec: Spec, inputs: Mapping[str, Any], find: Any = _numpy) -> tuple[list[Array], list[int]]:
    """Each part's columns, and the counts. `find` gives where each part's items are, or the sums, not yet rounded."""
    found, columns = find(spec, inputs), [inputs[each.name] for each in spec.inputs[: spec.columns]]
    counts = list(map(len, found))[: spec.counts]
    if spec.op in ("cumsum", "nonzero"):
        return [np.stack(np.unravel_index(found[0], columns[0].shape or 1), -1)] if spec.axes else found, counts
    if spec.layout == "joined":
        found = [np.concatenate([found[0], found[1][::-1]])]
    return [column.ravel()[sources] for sources in found for column in columns], counts
