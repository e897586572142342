"""Gather an ATen graph's steps into groups, each of which the provider makes one kernel."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import fx

from wavesmith.provider import Graph, Provider, Support, Tensor
from wavesmith.pytorch.steps import Left, Step, is_operator, step_for, type_name, value_of
from wavesmith.pytorch.templates import Template

# A group that broadcasts a value computes it again for each element, which only these are worth.
_CHEAP = {"add", "sub", "mul", "div", "neg", "abs", "cast", "copy", "where", "minimum", "maximum", "sqrt", "rsqrt"}
_CHEAP |= {"eq", "ne", "lt", "le", "gt", "ge", "bitwise_and", "bitwise_or", "bitwise_not", "logical_not"}
_TYPICAL_SIZE = 1009  # stands for one that depends on data


def _example(number: Any) -> Any:
    """A value that a symbolic number may have. Asking adds no guard, so the graph serves other values too."""
    if not hasattr(number, "node"):
        return number
    if number.node.hint is not None:
        return number.node.pytype(number.node.hint)
    expression = number.node.expr
    return number.node.pytype(abs(expression.subs(dict.fromkeys(expression.free_symbols, _TYPICAL_SIZE))))


def _shape(node: fx.Node) -> tuple[int, ...]:
    return tuple(map(_example, value_of(node).shape))


@dataclass(eq=False)
class Group:
    """The last step gives its one result."""

    steps: list[Step]
    provider: Provider

    @property
    def result(self) -> fx.Node:
        return self.steps[-1].result

    @property
    def sources(self) -> list[fx.Node]:
        own = {step.result for step in self.steps}
        return list(dict.fromkeys(node for step in self.steps for node in step.sources.values() if node not in own))

    def template(self) -> Template:
        result = value_of(self.result)
        # Later views depend on the strides that PyTorch would have given it.
        order = sorted(range(result.dim()), key=lambda axis: -_example(result.stride(axis)))
        nodes = [node for step in self.steps for node in step.nodes]
        return Template.of([node.name for node in self.sources], nodes, type_name(result.dtype), tuple(order))

    def support(self) -> Support:
        arguments = []
        for source in self.sources:
            value = value_of(source)
            if isinstance(value, torch.Tensor):
                arguments.append(Tensor(type_name(value.dtype), _shape(source)))
            elif isinstance(value, torch.SymInt | torch.SymFloat | int | float):
                arguments.append(_example(value))
            else:
                return Support(reason=f"it takes a {type(value).__name__}")
        try:
            return _ask(self.provider, self.template().graph(arguments).to_json())
        except ValueError as refusal:
            return Support(reason=str(refusal))

    def absorb(self, step: Step) -> bool:
        """`step` comes before all that the group has."""
        # PyTorch's matmul may stand in for ours, and needs the bias in memory.
        if any(each.kind == "matmul" and step.result in each.sources.values() for each in self.steps):
            return False
        is_broadcast = _shape(step.result) != _shape(self.result) and self.steps[-1].kind != "select"
        if is_broadcast and not all(node.op in _CHEAP for node in step.nodes):
            return False
        larger = Group([step, *self.steps], self.provider)
        if not larger.support():
            return False
        self.steps = larger.steps
        return True


@lru_cache(4096)  # a model's layers ask the same questions
def _ask(provider: Provider, graph: str) -> Support:
    return provider.supports(Graph.read(graph))


def _is_free(step: Step) -> bool:
    """Whether each user had better do it again than read its result: a constant, or a cast that widens."""
    tensors = [value for value in map(value_of, step.sources.values()) if isinstance(value, torch.Tensor)]
    size = value_of(step.result).element_size()
    return [node.op for node in step.nodes] == ["cast"] and all(each.element_size() < size for each in tensors)


def find_groups(
    nodes: Iterable[fx.Node], provider_for: Callable[[Any], Provider], refuse: Callable[[Step], str]
) -> tuple[list[Group], dict[fx.Node, str]]:
    """The groups, last first, and the reason for each op that none has.

    A step joins the group of its users if they are all in one. So a value is stored only if several kernels, or
    PyTorch, need it, and of several products that feed a chain the last takes the chain as its epilogue.
    """
    groups: list[Group] = []
    left: dict[fx.Node, str] = {}
    groups_of: dict[fx.Node, list[Group]] = defaultdict(list)
    for node in reversed([node for node in nodes if is_operator(node)]):
        try:
            step = step_for(node)
            alone = Group([step], provider_for(value_of(node).device))
            is_constant = not any(isinstance(value_of(source), torch.Tensor) for source in step.sources.values())
            if reason := refuse(step) or ("" if is_constant else alone.support().reason):
                raise Left(reason)
        except Left as reason:
            left[node] = str(reason)
            continue
        users = list(dict.fromkeys(group for user in step.result.users for group in groups_of[user]))
        is_needed_outside = not all(groups_of[user] for user in step.result.users)
        if _is_free(step) or (len(users) == 1 and not is_needed_outside):
            groups_of[node] = [group for group in users if group.absorb(step)]
        if is_needed_outside or len(groups_of[node]) < len(users):
            if is_constant:
                left[node], groups_of[node] = "it is a constant", []
            else:
                groups.append(alone)
                groups_of[node].append(alone)
    return groups, left
