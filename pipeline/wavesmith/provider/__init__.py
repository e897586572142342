"""Kernels for any host that can describe an op graph and has buffers to run it on. See docs/provider.md."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from wavesmith.errors import ArgumentError, CompileError, SpecError
from wavesmith.provider.graph import Graph, Node, Tensor
from wavesmith.provider.kernels import kernel_for
from wavesmith.provider.plan import Plan, SharedPlan
from wavesmith.runtime.devices import find_device

__all__ = ["Graph", "Node", "Plan", "Provider", "Support", "Tensor"]


@dataclass(frozen=True)
class Support:
    """True if the graph is supported, and then `kernel` says what would run. If it is not, `reason` says why."""

    kernel: str = ""
    reason: str = ""
    max_rank: int = 0  # the most axes, after neighbours are merged, that one launch takes

    def __bool__(self) -> bool:
        return not self.reason


class Provider:
    """For one device. A GPU's buffers are in its memory, and those of `cpu` and `sim:` in the host's."""

    def __init__(self, device: Any = "cpu") -> None:
        self.device = find_device(device)

    def supports(self, graph: Graph | Mapping[str, Any] | str | bytes) -> Support:
        """Compiles nothing. What is not a graph at all raises SpecError."""
        graph = Graph.read(graph)
        try:
            kernel = kernel_for(graph, self.device.target)
        except (SpecError, ArgumentError) as refusal:
            return Support(reason=str(refusal))
        return Support(kernel.description, max_rank=kernel.max_rank)

    def build(self, graph: Graph | Mapping[str, Any] | str | bytes) -> Plan:
        """Takes the kernel from a served bundle or the cache, or compiles it, and loads it."""
        graph = Graph.read(graph)
        return Plan(graph, kernel_for(graph, self.device.target), self.device)

    def build_together(self, graphs: Sequence[Graph]) -> SharedPlan | None:
        """One launch for graphs that do not depend on each other. None if these cannot share one."""
        if self.device.target.driver == "cpu":
            return None
        try:
            plans = [Plan(each, kernel_for(each, self.device.target, by_rows=True), self.device) for each in graphs]
            return SharedPlan.of(plans)
        except (SpecError, CompileError):
            return None
