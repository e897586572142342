"""A 4-bit layer as the torch.compile backend sees it: a product, which can take the ops that follow it."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import fx

from wavesmith.bitsandbytes.ops import NotOurs, format_of
from wavesmith.bitsandbytes.products import FEW_ROWS
from wavesmith.pytorch.steps import Left, Source, Step, value_of


def gemm_4bit(
    calls: Counter[str],
    step: Step,
    A: fx.Node,
    B: fx.Node,
    shapeB: Sequence[Any],
    absmax: fx.Node,
    blocksize: Any,
    quant_type: str,
    bias: fx.Node | None = None,
    absmax_8bit: fx.Node | None = None,
    absmax_code: fx.Node | None = None,
    absmax_offset: fx.Node | None = None,
) -> str:
    """The op itself runs our kernel in the cases that this leaves, only without an epilogue."""
    if not all(isinstance(each, int) for each in (*shapeB, blocksize)) or value_of(A).dim() < 2:
        raise Left("its sizes are not those of a fixed layer")
    if value_of(B).dtype != torch.uint8 or value_of(B).numel() * 2 != shapeB[0] * shapeB[1] or shapeB[1] % 2:
        raise Left("its codes are not rows of bytes")

    def may_run(*tables: Any) -> bool:
        with suppress(NotOurs):
            if all(format_of(table) == "int8" for table in tables):
                calls["gemm_4bit"] += 1
                return True
        return False

    step.guard = may_run, () if absmax_8bit is None else (absmax_code,)
    step.untimed_rows = FEW_ROWS
    scales = [absmax] if absmax_8bit is None else [absmax_8bit, absmax, absmax_offset]
    parts = [Source(B, "flat", (shapeB[0], shapeB[1] // 2))]
    parts += [Source(each, "flat", (1, int(value_of(each).numel()))) for each in scales]
    product = step("quantized_linear", Source(A, "a"), *parts, format=quant_type, block_size=blocksize)
    return product if bias is None else step("add", product, step.operand(bias))
