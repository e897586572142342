"""Whether a kernel's result agrees with the reference, allowing for what rounding can do to that expression."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from wavesmith.codegen.expression.nodes import Node
from wavesmith.codegen.expression.reference import WIDTH, Array, cast, evaluate
from wavesmith.dtypes import Kind

_ULPS = 5  # the promised four, and the reference's own rounding
_SIXTEEN_BIT_ACTIVATIONS = ("sigmoid", "silu", "gelu", "gelu_tanh")
_MOST_TRIALS = 100  # steps' errors often cancel, so among many elements a few need dozens to find their range


def disagreements(
    node: Node, inputs: Mapping[str, Any], result: Array, slack: Mapping[str, float] | None = None
) -> Array:
    """A mask of the wrong elements. `slack` has the absolute error that is allowed in some of the inputs.

    A fixed tolerance is too tight where terms cancel and too loose elsewhere. So each inexact step of
    the reference is moved by its allowed error, again and again, and the result must lie in that range.
    """
    random = np.random.default_rng(0)

    def trial(direction: int) -> Array:
        def disturb(exact: Array, step: Node) -> Array:
            info = np.finfo(step.dtype.compute.numpy)
            is_quick = step.dtype.size == 2 and (
                step.op in _SIXTEEN_BIT_ACTIVATIONS or (step.op == "exp" and WIDTH in inputs)
            )
            error = (2.0**-12 if is_quick else _ULPS * float(info.eps)) * np.abs(exact)
            # A GPU's approximate exp2 flushes. Otherwise a subnormal is off by at most a few of its own steps.
            is_flushed = is_quick & (np.abs(exact) < 2**10 * float(info.tiny))
            error += np.where(is_flushed, np.abs(exact), _ULPS * float(info.smallest_subnormal) * (exact != 0))
            signs = direction or random.choice([-1, 1], np.broadcast_shapes(exact.shape, result.shape))
            return np.where(np.isfinite(exact), exact + signs * error, exact)

        moved = {
            name: inputs[name] + error * (direction or random.uniform(-1, 1, np.shape(inputs[name])))
            for name, error in (slack or {}).items()
        }
        return cast(evaluate(node, {**inputs, **moved}, disturb), node.dtype)

    exact = cast(evaluate(node, inputs), node.dtype)
    wide = np.float64 if node.dtype.kind == Kind.FLOAT else node.dtype.numpy
    found, exact = result.astype(wide), exact.astype(wide)
    wrong = (found != exact) & ~((found != found) & (exact != exact))
    low = high = exact
    for direction in (1, -1, *[0] * _MOST_TRIALS):
        if not wrong.any():
            break
        moved = trial(direction).astype(wide)
        low, high = np.fmin(low, moved), np.fmax(high, moved)
        wrong = wrong & ~((low <= found) & (found <= high)) & ~((found != found) & (moved != moved))
    return np.asarray(wrong)
