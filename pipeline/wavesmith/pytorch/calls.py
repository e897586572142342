"""What a compiled graph calls in place of a group of ATen ops. PyTorch owns all memory, and the stream."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch

from wavesmith.dtypes import DTYPES
from wavesmith.errors import CompileError
from wavesmith.jit import recording
from wavesmith.provider import Graph, Plan, Provider, Tensor
from wavesmith.provider.plan import BUFFER_ALIGNMENT
from wavesmith.pytorch import choices
from wavesmith.pytorch.steps import type_name
from wavesmith.pytorch.templates import COUNT, RESULT, Template
from wavesmith.runtime.arrays import require_storage

_REMEMBERED = 1024  # layouts, for each call
_TorchTensor = torch.Tensor


def _layouts(arguments: Sequence[Any]) -> Hashable:
    return tuple(
        [
            (each.shape, each.stride(), each.dtype, each.data_ptr() % BUFFER_ALIGNMENT)
            if isinstance(each, _TorchTensor)
            else repr(each)  # 0.0 equals -0.0
            for each in arguments
        ]
    )


def _described(argument: Any) -> Any:
    if not isinstance(argument, _TorchTensor):
        return argument
    offset = argument.data_ptr() % BUFFER_ALIGNMENT // argument.element_size()
    return Tensor(type_name(argument.dtype), tuple(argument.shape), argument.stride(), offset)


def _runner(plan: Plan, graph: Graph, arguments: Sequence[str], device: Any) -> Callable[..., Any]:
    inputs = [(name, arguments.index(name)) for name in graph.inputs]
    reaches = [(arguments.index(name), tensor.view(0, "").reach) for name, tensor in graph.inputs.items()]
    result, is_select = graph.outputs[RESULT], COUNT in graph.outputs
    dtype = getattr(torch, DTYPES[result.dtype].long_name)
    allocate = partial(torch.empty_strided, result.shape, result.strides, dtype=dtype, device=device)
    stream = partial(torch._C._cuda_getCurrentRawStream, device.index) if device.type == "cuda" else lambda: None

    def run(*given: Any) -> Any:
        for position, reach in reaches:
            require_storage(given[position], reach)
        buffers = {name: given[position].data_ptr() & -BUFFER_ALIGNMENT for name, position in inputs}
        out = allocate()
        buffers[RESULT] = out.data_ptr()
        if is_select:
            count = torch.empty((), dtype=torch.int64, device=device)
            buffers[COUNT] = count.data_ptr()
        if plan.workspace_size:
            workspace = torch.empty(plan.workspace_size, dtype=torch.uint8, device=device)
            plan.execute(buffers, workspace.data_ptr(), stream())
        else:
            plan.execute(buffers, 0, stream())
        # A tensor's size is the host's to know, so a select waits, as PyTorch's own does.
        return out[: count.item()] if is_select else out

    return run


class Fused:
    """One kernel. New sizes need a new plan, but no new code."""

    __name__ = "wavesmith_kernel"  # FX names what it calls

    def __init__(
        self, template: Template, provider: Provider, device: Any, eager: Any, warn: Callable[[str], None]
    ) -> None:
        """`eager` runs the same ops in PyTorch, for calls that the kernel cannot serve."""
        self._template, self._provider, self._device, self._eager, self._warn = template, provider, device, eager, warn
        self._runners: dict[Hashable, Callable[..., Any]] = {}
        self._missing = ""

    @property
    def why_left(self) -> str:
        return self._missing

    def __call__(self, *arguments: Any) -> Any:
        key = _layouts(arguments)
        if not (run := self._runners.get(key)):
            run, is_settled = self._prepare_or_leave(arguments)
            if len(self._runners) >= _REMEMBERED:
                self._runners.clear()
            if is_settled:
                self._runners[key] = run
        return run(*arguments)

    def _prepare_or_leave(self, arguments: Sequence[Any]) -> tuple[Callable[..., Any], bool]:
        """What to run, and whether that holds for later calls with these layouts."""
        if not all(allowed.holds(arguments[position]) for position, allowed in self._template.ranges):
            return self._eager, True
        try:
            return self._prepare(arguments)
        except CompileError as error:
            self._missing = str(error).partition("\n")[0]
            self._warn(self._missing)
            return self._eager, True

    def _prepare(self, arguments: Sequence[Any]) -> tuple[Callable[..., Any], bool]:
        return self.build(list(map(_described, arguments))), True

    def build(self, described: Sequence[Any]) -> Callable[..., Any]:
        graph = self._template.graph(described)
        return _runner(self._provider.build(graph), graph, self._template.arguments, self._device)


class Product(Fused):
    """A matmul with its epilogue. Its rival is PyTorch's matmul, followed by the epilogue as a kernel of ours."""

    __name__ = "wavesmith_matmul"

    def __init__(
        self,
        fused: Fused,
        operands: Sequence[int],
        epilogue: Fused | None,
        epilogue_arguments: Sequence[int | None],
        is_timed: bool,
    ) -> None:
        """`operands` are the positions of a, b and any bias. In `epilogue_arguments`, None is the product."""
        super().__init__(fused._template, fused._provider, fused._device, self._rival, fused._warn)
        self._operands, self._epilogue, self._epilogue_arguments = operands, epilogue, epilogue_arguments
        self._is_timed, self._is_rival_recorded = is_timed, False
        self.choices: dict[str, choices.Choice] = {}  # by the sizes that each is for

    @property
    def why_left(self) -> str:
        has_lost = self.choices and not any(choice.is_ours for choice in self.choices.values())
        return "PyTorch's matmul is faster; what follows it is one kernel of ours" if has_lost else self._missing

    def _rival(self, *arguments: Any) -> Any:
        a, b, *bias = [arguments[position] for position in self._operands]
        if bias:
            product = torch.addmm(bias[0], a.flatten(0, -2), b).view(*a.shape[:-1], b.shape[-1])
        else:
            product = torch.matmul(a, b)
        if self._epilogue is None:
            return product
        return self._epilogue(*[product if at is None else arguments[at] for at in self._epilogue_arguments])

    def _prepare(self, arguments: Sequence[Any]) -> tuple[Callable[..., Any], bool]:
        described = list(map(_described, arguments))
        self._record_rival(described)
        a, b = (arguments[position] for position in self._operands[:2])
        if not self._is_timed or not a.numel() or not b.numel():
            return self.build(described), True
        sizes = choices.product_sizes(a, b)
        choice = choices.choose(
            (self._template.nodes, sizes, [getattr(each, "dtype", None) for each in described]),
            self._provider.device,
            lambda: partial(self.build(described), *arguments),
            partial(self._rival, *arguments),
        )
        if choice is None:
            return self._rival, False
        self.choices[sizes] = choice
        return self.build(described) if choice.is_ours else self._rival, True

    def _record_rival(self, described: Sequence[Any]) -> None:
        """On another chip the rival may win, so a recording must hold its kernel too."""
        if self._is_rival_recorded or not (epilogue := self._epilogue):
            return
        self._is_rival_recorded = True
        product = Tensor(described[self._operands[0]].dtype, self._template.graph(described).outputs[RESULT].shape)
        recording.also(
            partial(epilogue.build, [product if at is None else described[at] for at in self._epilogue_arguments])
        )
