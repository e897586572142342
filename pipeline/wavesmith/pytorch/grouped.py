"""torch._grouped_mm in a compiled graph."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx

import wavesmith as ws
from wavesmith.pytorch import choices
from wavesmith.pytorch.steps import Left, value_of
from wavesmith.runtime.devices import Device, Gpu

_TYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(eq=False)
class GroupedProduct:
    """It stands in for the op."""

    device: Device
    row_stride: int  # PyTorch pads the result's rows
    is_timed: bool

    def __post_init__(self) -> None:
        self._chooser = choices.Chooser(self.device)

    @staticmethod
    def of(node: fx.Node, device: Device, is_timed: bool) -> "GroupedProduct":
        given = dict(zip(("a", "b", "offs", "bias"), node.args, strict=False)) | node.kwargs
        result, a, b = map(value_of, (node, given["a"], given["b"]))
        if (a.dim(), b.dim()) != (2, 3) or not given.get("offs") or given.get("bias"):
            raise Left("it does not multiply runs of rows by a stack of matrices")
        if a.dtype not in _TYPES or {b.dtype, result.dtype} != {a.dtype} or not isinstance(result.stride(0), int):
            raise Left("its types or its widths are not those of a layer")
        return GroupedProduct(device, result.stride(0), is_timed and isinstance(device, Gpu))

    def __call__(self, a: Any, b: Any, offs: Any, *unused: Any, **also_unused: Any) -> Any:
        ours, theirs = partial(self._ours, a, b, offs), partial(torch._grouped_mm, a, b, offs)
        if not self.is_timed:
            return ours()
        work = "grouped", a.dtype, choices.rounded_up(len(a)), tuple(b.shape), b.stride()
        return ours() if self._chooser.takes_ours(work, ours, theirs) else theirs()

    def _ours(self, a: Any, b: Any, offsets: Any) -> Any:
        out = a.new_empty_strided((len(a), b.shape[2]), (self.row_stride, 1))
        return ws.grouped_linear(a.detach(), b.detach().mT, offsets, out=out, device=self.device)
