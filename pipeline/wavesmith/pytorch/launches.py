"""Bind kernels once for each set of sizes, into a function that only launches on PyTorch's memory and stream."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch

from wavesmith.errors import CompileError, DeviceError
from wavesmith.jit import recording
from wavesmith.provider import Graph, Provider
from wavesmith.provider.expressions import Origin
from wavesmith.pytorch.buffers import Buffer
from wavesmith.pytorch.fallback import run_in_eager
from wavesmith.pytorch.kernels import Kernel
from wavesmith.pytorch.sizes import evaluated
from wavesmith.pytorch.templates import Template
from wavesmith.runtime.arrays import kind_of, require_storage
from wavesmith.runtime.code import Code

_REMEMBERED = 1024  # bindings, for each launch


class Unserved(Exception):
    """A product's kernel cannot run this call. Nothing has been launched."""


def _numbers_of(template: Template) -> dict[Origin, str]:
    return {origin: f"t{position}" for origin, position in template.open_numbers.items()}


class Launch:
    """One kernel, or several that may share a launch. New sizes need a new binding, but no new code.

    A key holds the value of each symbol, the misalignment of each of `unaligned`, and then the kind of each number.
    """

    def __init__(
        self,
        kernels: Sequence[Kernel],
        templates: Sequence[Template],
        arguments: Sequence[Buffer],
        provider: Provider,
        warn: Callable[[str], None],
    ) -> None:
        self._kernels, self._templates, self._arguments = kernels, templates, arguments
        self._provider, self._warn = provider, warn
        self.symbols = sorted({str(symbol) for each in templates for symbol in each.symbols})
        self.numbers = sorted({position for each in templates for position, _ in each.numbers})
        # PyTorch's allocators align what we ask them for. Any other tensor may be a view.
        self.unaligned = [n for n, each in enumerate(arguments) if each.dtype and each.origin in ("input", "pytorch")]
        self.bound: dict[Hashable, Callable[..., None]] = {}
        self.why_left = [""] * len(kernels)
        self.is_shared = False

    def kind_for(self, position: int) -> Callable[[Any], Hashable]:
        """Its function gives equal values for the numbers that one binding serves."""
        if f"n{position}" in [node.inputs[1] for each in self._templates for node in each.nodes if node.op == "pow"]:
            return repr  # some exponents have code of their own
        ranges = {allowed: None for each in self._templates for n, allowed in each.ranges if n == position}
        return lambda number: (kind_of(number), *[allowed.holds(number) for allowed in ranges])

    def bind(self, key: tuple[Any, ...], *numbers: Any) -> Callable[..., None]:
        """The function takes the arguments."""
        size = partial(evaluated, symbols=dict(zip(self.symbols, key, strict=False)))
        misaligned = dict(zip(self.unaligned, key[len(self.symbols) :], strict=False))
        shifts = {n: length // self._arguments[n].dtype.itemsize for n, length in misaligned.items()}
        is_split = any(length % self._arguments[n].dtype.itemsize for n, length in misaligned.items())
        given = dict(zip(self.numbers, numbers, strict=True))
        graphs = [each.graph(size, given, shifts) for each in self._templates]
        is_servable = [not is_split and all(r.holds(given[n]) for n, r in each.ranges) for each in self._templates]
        names = ", ".join(f"t{n}" for n in range(len(self._arguments)))
        code = Code(names, has_fixed_scalars=not numbers)
        self._write_preamble(code, graphs, shifts)
        starts = [code.plus(f"a{n}", -misaligned.get(n, 0)) for n in range(len(self._arguments))]
        buffers = [{each.name: starts[each.argument] for each in (*t.inputs, *t.outputs)} for t in self._templates]
        if len(graphs) > 1 and all(is_servable) and (shared := self._provider.build_together(graphs)):
            shared.write(code, buffers, list(map(_numbers_of, self._templates)))
            if not self.is_shared:  # where there is no compiler, they run apart
                recording.also(lambda: [self._provider.build(graph) for graph in graphs])
            self.is_shared = True
        else:
            for number, (kernel, graph) in enumerate(zip(self._kernels, graphs, strict=True)):
                if not (is_servable[number] and self._write_plan(code, number, graph, buffers[number])):
                    code.add(f"{code.named(partial(self._in_eager, kernel, size))}({names})")
        if len(self.bound) >= _REMEMBERED:
            self.bound.clear()
        function = self.bound[key] = code.function()
        return function

    def _write_preamble(self, code: Code, graphs: Sequence[Graph], shifts: dict[int, int]) -> None:
        reaches: dict[int, int] = {}
        for template, graph in zip(self._templates, graphs, strict=True):
            for layout in (*template.inputs, *template.outputs):
                tensor = graph.inputs.get(layout.name) or graph.outputs[layout.name]
                reach = tensor.view(0, "").reach
                reach = reach and reach + tensor.offset - shifts.get(layout.argument, 0)
                reaches[layout.argument] = max(reach, reaches.get(layout.argument, 0))
        for n, reach in reaches.items():
            code.add(f"a{n} = t{n}.data_ptr()")
            if self._arguments[n].origin == "input":
                code.add(f"{code.named(require_storage)}(t{n}, {code.named(reach)})")
        if (device := self._kernels[0].device).type == "cuda":
            code.add(f"handle = {code.named(torch._C._cuda_getCurrentRawStream)}({device.index})")
        else:
            code.add("handle = 0")

    def _write_plan(self, code: Code, number: int, graph: Graph, buffers: dict[str, str]) -> bool:
        try:
            plan = self._provider.build(graph)
        except (CompileError, DeviceError) as error:
            self.why_left[number] = str(error).partition("\n")[0]
            self._warn(self.why_left[number])
            return False
        if plan.workspace_size:
            allocate = partial(torch.empty, plan.workspace_size, dtype=torch.uint8, device=self._kernels[0].device)
            code.add(f"workspace = {code.named(allocate)}(); start = workspace.data_ptr()")
        plan.write(code, buffers, "start", _numbers_of(self._templates[number]))
        return True

    def _in_eager(self, kernel: Kernel, size: Callable[[Any], int], *arguments: Any) -> None:
        if kernel.kind == "product":
            raise Unserved
        given = {each: each.table for each in kernel.reads} | dict(zip(self._arguments, arguments, strict=True))
        run_in_eager(kernel, given, size)
