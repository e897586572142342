"""What a compiled graph does, in order: kernels, products, and calls that stay with PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import fx

from wavesmith.pytorch.buffers import Buffer, View
from wavesmith.pytorch.kernels import Kernel
from wavesmith.pytorch.steps import Step


@dataclass(frozen=True, eq=False)
class Call:
    """Its arguments hold a View or a Buffer for each of the graph's values."""

    op: fx.Node
    function: Callable[..., Any] | None  # None gives the graph's results, or a Formula's value
    args: Any
    kwargs: dict[str, Any]
    result: Buffer
    changed: tuple[Buffer, ...] = ()
    symbols: tuple[tuple[Any, str], ...] = ()  # that the result reveals, each with the attribute that has it

    def argument(self, node: fx.Node) -> Any:
        """What stands for one of the op's own arguments."""
        pairs = zip((*self.op.args, *self.op.kwargs.values()), (*self.args, *self.kwargs.values()), strict=True)
        return next(ours for theirs, ours in pairs if theirs is node)

    @cached_property
    def given(self) -> list[View | Buffer]:
        leaves: list[Any] = []
        fx.node.map_aggregate((self.args, self.kwargs), leaves.append)
        return [each for each in leaves if isinstance(each, View | Buffer)]

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(each if isinstance(each, Buffer) else each.buffer for each in self.given))

    @property
    def writes(self) -> tuple[tuple[Buffer, fx.Node], ...]:
        return tuple((each, self.op) for each in (self.result, *self.changed))


@dataclass(frozen=True)
class Formula:
    """As a call's argument: an integer that follows from the graph's sizes."""

    size: Any


@dataclass(frozen=True, eq=False)
class Product:
    """Either `fused` runs, or else PyTorch's `rival` and then the epilogue as a kernel of its own."""

    fused: Kernel
    rival: Call
    epilogue: Kernel | None = None

    @property
    def step(self) -> Step:
        return next(step for step in self.fused.steps if step.kind == "product")

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys((*self.fused.reads, *self.rival.reads)))

    @property
    def writes(self) -> tuple[tuple[Buffer, fx.Node], ...]:
        return self.fused.writes


@dataclass(frozen=True, eq=False)
class Shared:
    """Kernels that do not depend on each other, and so may share a launch."""

    kernels: tuple[Kernel, ...]

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(each for kernel in self.kernels for each in kernel.reads))

    @property
    def writes(self) -> tuple[tuple[Buffer, fx.Node], ...]:
        return tuple(each for kernel in self.kernels for each in kernel.writes)


Task = Kernel | Call | Product | Shared


def must_follow(later: Task, earlier: Task) -> bool:
    """PyTorch's calls keep their order, for they may have effects that the graph does not show."""
    calls = [each for each in (later, earlier) if isinstance(each, Call)]
    if len(calls) == 2 or any(call.symbols for call in calls):
        return True
    for writer, other in ((earlier, later), (later, earlier)):
        for buffer, op in writer.writes:
            memory = buffer.memory
            if any(each.memory is memory for each in other.reads):
                return True
            if any(each.memory is memory and other_op is not op for each, other_op in other.writes):
                return True
    return False
