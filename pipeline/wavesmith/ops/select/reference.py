"""What the select family should give, computed by NumPy. It checks kernels; it never stands in for one."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from wavesmith.dtypes import Kind
from wavesmith.ops.expression.reference import Array, cast, evaluate
from wavesmith.ops.select.spec import Spec


def results(spec: Spec, inputs: Mapping[str, Any]) -> tuple[list[Array], list[int]]:
    """Each part's columns, and the counts. A running sum of floats is in f64, not yet rounded."""
    first = inputs[spec.inputs[0].name]
    values = first.astype(spec.inputs[0].dtype.compute.numpy).ravel()
    if spec.op == "cumsum":
        wide = np.float64 if spec.summed_as.kind == Kind.FLOAT else spec.summed_as.numpy
        return [np.cumsum(cast(values, spec.summed_as).astype(wide), dtype=wide)], []
    if spec.op == "nonzero":
        found = np.argwhere(values.reshape(first.shape or 1)) if spec.axes else np.flatnonzero(values)
        return [found], [len(found)]
    columns = [inputs[each.name].ravel() for each in spec.inputs[: spec.columns]]
    if spec.op == "unique_consecutive":
        masks = [np.concatenate([[True], values[1:] != values[:-1]])[: values.size]]
    else:
        masks = [np.broadcast_to(evaluate(test, inputs), first.shape).ravel() for test in spec.tests]
    if spec.layout == "joined":
        return [np.concatenate([each[masks[0]], each[~masks[0]][::-1]]) for each in columns], [int(masks[0].sum())]
    if spec.op == "partition":
        masks = [masks[0], *(second & ~masks[0] for second in masks[1:]), ~(masks[0] | masks[-1])]
    return [column[mask] for mask in masks for column in columns], [int(mask.sum()) for mask in masks]
