"""From the product of a query and a key to its weight. The CPU and the GPUs share this."""

import math
from dataclasses import dataclass

import numpy as np

from wavesmith.codegen.emitter import Emitter, smaller
from wavesmith.codegen.expression import exponentials
from wavesmith.codegen.expression.conversions import from_storage, storage_type
from wavesmith.codegen.expression.lowering import lower, operation
from wavesmith.codegen.values import Value, fma, where
from wavesmith.dtypes import BOOL, DTYPES, F32
from wavesmith.ops.attention.tasks import Row, Task, element

# A row's maximum starts here, and not at -inf, so that a hidden score less the maximum is never NaN.
LOWEST = float(np.finfo(np.float32).min)
LOG2_E = 1 / math.log(2)
_LEAST_SCALE = 2.0**-100  # stands in for 0, which would turn a hidden score into NaN
_NEAR, _NEAR_IN_F32 = 1024, 16
_QUICK_CAP = 256  # a sigmoid's error grows with the cap that multiplies it


def highest(first: Value, second: Value | float) -> Value:
    """It drops NaN, which still reaches the row's total through its own weight."""
    return first.apply("arith.maxnumf", second)


def power_of_two(code: Emitter, x: Value) -> Value:
    """One instruction on a GPU, where a subnormal result is zero."""
    if code.target.driver == "hip":
        return code.intrinsic("amdgcn.exp2", [x], "f32")
    return exponentials.exp2(x) if code.target.driver == "cpu" else x.apply("math.exp2", flags="fastmath<afn>")


@dataclass
class Scores:
    """Unless options change them, scores stay unscaled: `unit` times one is the true score."""

    task: Task

    def __post_init__(self) -> None:
        program, given = self.task.program, self.task.spec.given
        scale = program.word("scale").to("truncf", "f32")
        self.negates_queries, self._scale = scale < 0, abs(scale)
        self._are_changed = bool(given.softcap or given.score or given.mask not in ("", BOOL.name))
        self.unit = scale.like(1) if self._are_changed else where(self._scale < _LEAST_SCALE, _LEAST_SCALE, self._scale)
        self.to_bits = self.unit * LOG2_E

    def weight(self, score: Value, top: Value) -> Value:
        return power_of_two(self.task.program.code, (score - top) * self.to_bits)

    def is_far(self, top: Value) -> Value:
        """Whether `quick_weight` needs the maximum taken from the scores first, as rounding it would be felt."""
        return abs(top * self.to_bits) > (_NEAR if self.task.spec.dtype.size == 2 else _NEAR_IN_F32)

    def quick_weight(self, score: Value, top: Value) -> Value:
        """With one fused multiply-add."""
        shift = where(self.is_far(top), 0.0, -(top * self.to_bits))
        return power_of_two(self.task.program.code, fma(score, self.to_bits, shift))

    def mask_row(self, row: Row) -> Value:
        return element(self.task.program, "mask", row.batch, row.head, row.query, self.task.first_key)

    def mask_at(self, row: Row, key: Value) -> Value | None:
        task, code = self.task, self.task.program.code
        if not task.spec.given.mask:
            return None
        dtype = DTYPES[task.spec.given.mask]
        step = task.program.word("mask_stride3") * dtype.size
        pointer = code.advance(self.mask_row(row), smaller(key, task.end - 1) * step)
        return from_storage(code.load_constant(pointer, storage_type(dtype), dtype.size), dtype)

    @staticmethod
    def lets_through(mask: Value) -> Value:
        return mask.compare("une", -math.inf) if mask.is_float else mask

    def _capped(self, score: Value, cap: float) -> Value:
        spec, target = self.task.spec, self.task.program.target
        if spec.dtype is F32 or cap > _QUICK_CAP:
            return operation("tanh", F32, target)(score * (1 / cap)) * cap
        return operation("sigmoid", spec.dtype, target)(score * (2 / cap)) * (2 * cap) - cap

    def changed(self, score: Value, row: Row, key: Value, mask: Value | None) -> Value:
        task, spec = self.task, self.task.spec
        score = score * self._scale if self._are_changed else score
        if spec.given.softcap:
            score = self._capped(score, spec.given.softcap)
        if spec.score:
            inputs = {"score": score, "batch": task.sequence, "head": row.head, "q_idx": row.query - task.first_query}
            inputs |= {"kv_idx": key, "q_len": task.queries, "kv_len": task.keys}
            score = lower(spec.score, inputs, task.program.code, task.program.target)
        if mask is None:
            return score
        return where(self.lets_through(mask), score + mask if mask.is_float else score, -math.inf)

    def within_reach(self, score: Value, row: Row, first: Value, more: int = 0) -> Value:
        """For key `first + more`."""
        low, high = self.task.reach(row.query)
        is_seen = (
            (first - low + more).compare("ult", high - low) if self.task.spec.given.window else high - first > more
        )
        return where(is_seen, score, -math.inf)
