"""What the torch.compile backend took, and why it left the rest."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx

from wavesmith.pytorch.calls import Fused, Product
from wavesmith.pytorch.fusion import Group
from wavesmith.pytorch.steps import VIEWS, is_pointwise_or_linear, value_of


@dataclass
class Report:
    """Counts are of nodes in the compiled graphs, not of calls."""

    graphs: int = 0
    taken: Counter[str] = field(default_factory=Counter)  # by ATen op
    left: Counter[tuple[str, str]] = field(default_factory=Counter)  # by ATen op and reason; views are not listed
    kernels: Counter[str] = field(default_factory=Counter)  # by what they compute
    candidates: int = 0  # the pointwise and linear nodes
    _candidates_taken: int = 0
    _products: Counter[tuple[str, Product]] = field(default_factory=Counter)

    @property
    def ours(self) -> int:
        """Of `candidates`. A product counts unless PyTorch's has won every timing of it."""
        lost = [
            count
            for (_, product), count in self._products.items()
            if product.choices and not any(choice.is_ours for choice in product.choices.values())
        ]
        return self._candidates_taken - sum(lost)

    @property
    def timings(self) -> list[tuple[str, str, float, float]]:
        """(kernel, sizes, our seconds, PyTorch's) for each product that was timed."""
        return [
            (kernel, sizes, choice.ours, choice.theirs)
            for kernel, product in self._products
            for sizes, choice in product.choices.items()
        ]

    def __str__(self) -> str:
        if not self.graphs:
            return "wavesmith has compiled no graph"
        share = f" ({self.ours / self.candidates:.0%})" if self.candidates else ""
        graphs = f"{self.graphs} graph{'s' * (self.graphs != 1)}"
        sections = {
            "Kernels": [f"{count:6}  {kernel}" for kernel, count in self.kernels.most_common()],
            "Timed against PyTorch's matmul": [
                f"  {'ours' if ours <= theirs else 'theirs':6}  {kernel} ({sizes}):"
                f" {ours * 1e6:.1f} us, against {theirs * 1e6:.1f}"
                for kernel, sizes, ours, theirs in self.timings
            ],
            "Left to PyTorch": [f"{count:6}  {op}: {reason}" for (op, reason), count in self.left.most_common()],
        }
        lines = [f"wavesmith took {self.ours} of {self.candidates} pointwise and linear nodes{share} in {graphs}"]
        lines += [line for heading, rows in sections.items() if rows for line in ("", heading, *rows)]
        return "\n".join(lines)


_current = Report()


def report(reset: bool = False) -> Report:
    """On all that has been compiled since the start, or since the last call with `reset`."""
    global _current
    found = _current
    if reset:
        _current = Report()
    return found


def add_graph(groups: Sequence[Group], calls: Sequence[Fused], left: Mapping[fx.Node, str]) -> None:
    total = _current
    total.graphs += 1
    taken = {step.op for group in groups for step in group.steps}
    total.taken.update(str(node.target) for node in taken)
    total.left.update(
        (str(node.target), reason)
        for node, reason in left.items()
        if not (node.target.is_view or node.target in VIEWS) and isinstance(value_of(node), torch.Tensor | tuple | list)
    )
    total.candidates += sum(map(is_pointwise_or_linear, {*taken, *left}))
    total._candidates_taken += sum(map(is_pointwise_or_linear, taken))
    for group, call in zip(groups, calls, strict=True):
        total.kernels[kernel := group.support().kernel] += 1
        if isinstance(call, Product):
            total._products[kernel, call] += 1
