"""Write a graph's tasks as one straight Python function, which allocates, launches, calls PyTorch and frees."""

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch._C._dynamo import guards

from wavesmith.bundle.formula import ALIGNMENT
from wavesmith.provider import Provider
from wavesmith.pytorch.buffers import Buffer, View
from wavesmith.pytorch.kernels import Kernel
from wavesmith.pytorch.launches import Launch, Unserved
from wavesmith.pytorch.products import Rivals
from wavesmith.pytorch.sizes import NAMESPACE, Size, source, symbols_in
from wavesmith.pytorch.steps import aten
from wavesmith.pytorch.tasks import Call, Formula, Product, Shared, Task
from wavesmith.pytorch.templates import template_of
from wavesmith.runtime.code import Code, as_tuple

Symbols = Sequence[tuple[Any, str]]  # each with the attribute of a variable that has its value
# PyTorch's own functions read their arguments microseconds sooner than its ops do.
_QUICK = "mm bmm addmm baddbmm cat _scaled_dot_product_flash_attention _scaled_dot_product_cudnn_attention"
_FUNCTIONS = {getattr(aten, name).default: getattr(torch, name) for name in _QUICK.split()}


class Program:
    """What the functions of one graph share."""

    def __init__(self, provider_for: Callable[[Any], Provider], is_timed: bool, warn: Callable[[str], None]) -> None:
        self._provider_for, self._is_timed, self._warn = provider_for, is_timed, warn
        self._alike: dict[Any, Launch] = {}  # layers that do the same share a launch, and so its bindings
        self.launches: dict[Task, Launch] = {}
        self.rivals: dict[Product, Rivals] = {}
        self.gpu: int | None = None  # the only one, which is then current while the functions run

    def function(
        self, tasks: Sequence[Task], inputs: Sequence[Buffer], symbols: Sequence[Symbols], checks_inputs: bool
    ) -> Callable[[list[Any]], Any]:
        """It empties its list of arguments, so that each is freed after its last use."""
        buffers = [each for task in tasks for each in (*task.reads, *(buffer for buffer, _ in task.writes))]
        gpus = {each.device.index for each in buffers if each.device and each.device.type == "cuda"}
        self.gpu = gpus.pop() if len(gpus) == 1 else None
        body = _Body(self, "arguments", tasks)
        code = body.code
        if self.gpu is not None:
            code.add(f"if {code.named(torch._C._cuda_getDevice)}() != {self.gpu}:")
            code.add(f"    with {code.named(torch.cuda.device)}({self.gpu}): return function(arguments)")
        code.add(f"{as_tuple(map(body.define, inputs))} = arguments", "arguments.clear()")
        for buffer, own in zip(inputs, symbols, strict=True):
            body.reveal(buffer, own)
        for buffer in inputs if checks_inputs else ():
            body.conform(buffer)
        return body.finish()

    def launch(self, task: Kernel | Shared) -> tuple[Launch, list[Buffer]]:
        kernels, arguments = task.kernels if isinstance(task, Shared) else (task,), list[Buffer]()
        templates = tuple(template_of(kernel, arguments) for kernel in kernels)
        ops = tuple(step.op.target for kernel in kernels for step in kernel.steps)
        key = templates, ops, kernels[0].device, tuple(each.origin for each in arguments)
        if key not in self._alike:
            self._alike[key] = Launch(kernels, templates, arguments, self._provider_for(kernels[0].device), self._warn)
        self.launches[task] = self._alike[key]
        return self._alike[key], arguments

    def rivals_for(self, product: Product) -> tuple[Rivals, list[str]]:
        """And the symbols that they take."""
        views = [view for each in product.rival.given for view in _views_of(each)]
        views += [buffer.whole for buffer in (product.rival.result, product.writes[0][0])]
        sizes = [size for view in views for size in (view.offset, *view.sizes, *view.strides)]
        sizes += [
            each for kernel in (product.fused, product.epilogue) if kernel for each in template_of(kernel, []).symbols
        ]
        symbols = list(map(str, symbols_in(sizes)))

        def function_of(tasks: list[Task]) -> Callable[..., Any]:
            result = Call(product.rival.op, None, product.writes[0][0].whole, {}, Buffer("pytorch"))
            body = _Body(self, ", ".join(["sizes", *(f"b{n}" for n in range(len(product.reads)))]), [*tasks, result])
            for buffer in product.reads:
                body.define(buffer)
            body.code.add(f"{as_tuple(symbols)} = sizes")
            if (guard := product.step.guard) and product.fused in tasks:
                given = body.text(tuple(product.rival.argument(node) for node in guard[1]))
                body.code.add(f"if not {body.code.named(guard[0])}{given}: raise {body.code.named(Unserved)}")
            return body.finish()

        provider = self._provider_for(product.fused.device)
        self.rivals[product] = Rivals(product, symbols, function_of, provider, self._is_timed)
        return self.rivals[product], symbols


def _views_of(given: View | Buffer) -> list[View]:
    return [given, given.buffer.whole] if isinstance(given, View) else []


def _conformed(tensor: Any, sizes: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Any:
    """With the strides that it was traced with. PyTorch's description of an op does not always foretell them."""
    if tensor.shape != sizes:
        raise RuntimeError(f"a tensor was traced with the shape {sizes}, but it has the shape {tuple(tensor.shape)}")
    copy = torch.empty_strided(sizes, strides, dtype=dtype, device=tensor.device)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    copy[distinct].copy_(tensor[distinct])
    return copy


class _Body:
    def __init__(self, program: Program, parameters: str, tasks: Sequence[Task]) -> None:
        self._program, self._tasks, self.code = program, tasks, Code(parameters)
        self._names: dict[Buffer, str] = {}
        self._addressed = {buffer for task in tasks for buffer in _addressed_by(task)}
        self._reinterpret = self.code.named(guards._reinterpret_tensor)
        self.code.add(*(f"{name} = {self.code.named(module)}" for name, module in NAMESPACE.items()))

    def define(self, buffer: Buffer) -> str:
        return self._names.setdefault(buffer, f"b{len(self._names)}")

    def finish(self) -> Callable[..., Any]:
        last_uses = {each: task for task in self._tasks for each in (*task.reads, *(b for b, _ in task.writes))}
        for task in self._tasks:
            if isinstance(task, Call):
                self._call(task)
            elif isinstance(task, Product):
                rivals, symbols = self._program.rivals_for(task)
                given = ", ".join([as_tuple(symbols), *map(self.text, task.reads)])
                self.code.add(f"{self.define(task.writes[0][0])} = {self.code.named(rivals.run)}({given})")
            else:
                self._launch(task)
            used = dict.fromkeys((*task.reads, *(buffer for buffer, _ in task.writes)))
            if dead := [self._names[each] for each in used if last_uses[each] is task and each in self._names]:
                self.code.add(f"del {', '.join(dead)}")
        return self.code.function()

    def reveal(self, buffer: Buffer, symbols: Symbols) -> None:
        self.code.add(*(f"{symbol} = {self._names[buffer]}{attribute}" for symbol, attribute in symbols))

    def conform(self, buffer: Buffer) -> None:
        if buffer.dtype and buffer in self._addressed:
            name, named = self._names[buffer], self.code.named
            layout, dtype = f"{name}, {_sizes(buffer.sizes)}, {_sizes(buffer.strides)}", named(buffer.dtype)
            self.code.add(f"try: {named(guards.assert_size_stride)}({layout}); is_alike = {name}.dtype is {dtype}")
            self.code.add("except AssertionError: is_alike = False")
            self.code.add(f"if not is_alike: {name} = {named(_conformed)}({layout}, {dtype})")

    def text(self, value: Any) -> str:
        """Python that gives an argument."""
        if isinstance(value, Buffer):
            return self._names[value] if value in self._names else self.code.named(value.table)
        if isinstance(value, View):
            layout = f"{_sizes(value.sizes)}, {_sizes(value.strides)}, {source(value.offset)}"
            name = self.text(value.buffer)
            return name if value == value.buffer.whole else f"{self._reinterpret}({name}, {layout})"
        if isinstance(value, Formula):
            return source(value.size)
        if isinstance(value, list):
            return f"[{', '.join(map(self.text, value))}]"
        if isinstance(value, dict):
            return f"{{{', '.join(f'{self.text(key)}: {self.text(each)}' for key, each in value.items())}}}"
        if isinstance(value, slice):
            return f"slice{self.text((value.start, value.stop, value.step))}"
        if type(value) is tuple:
            return as_tuple(map(self.text, value))
        return repr(value) if value is None or type(value) in (int, bool) else self.code.named(value)

    def _call(self, call: Call) -> None:
        if call is self._tasks[-1]:
            return self.code.add(f"return {self.text(call.args)}")
        if call.function is None:
            text = self.text(call.args)
        elif call.function is operator.getitem:
            text = f"{self.text(call.args[0])}[{self.text(call.args[1])}]"
        else:
            given = [*map(self.text, call.args), *(f"{name}={self.text(each)}" for name, each in call.kwargs.items())]
            text = f"{self.code.named(_FUNCTIONS.get(call.function, call.function))}({', '.join(given)})"
        self.code.add(f"{self.define(call.result)} = {text}")
        self.reveal(call.result, call.symbols)
        return self.conform(call.result)

    def _launch(self, task: Kernel | Shared) -> None:
        named = self.code.named
        for buffer in dict.fromkeys(buffer for buffer, _ in task.writes if buffer not in self._names):
            layout = f"{_sizes(buffer.sizes)}, {_sizes(buffer.strides)}"
            if buffer.device.type == "cuda" and self._program.gpu is not None:
                text = f"{named(guards._empty_strided_cuda)}({layout}, {named(buffer.dtype)})"
            else:
                text = f"{named(partial(torch.empty_strided, dtype=buffer.dtype, device=buffer.device))}({layout})"
            self.code.add(f"{self.define(buffer)} = {text}")
        launch, arguments = self._program.launch(task)
        given = list(map(self.text, arguments))
        numbers = [given[n] for n in launch.numbers]
        key = [*launch.symbols, *(f"{given[n]}.data_ptr() & {ALIGNMENT - 1}" for n in launch.unaligned)]
        key += [f"{named(launch.kind_for(n))}({given[n]})" for n in launch.numbers]
        bind = f"{named(launch.bind)}({', '.join(['key', *numbers])})"
        self.code.add(f"({named(launch.bound.get)}(key := {as_tuple(key)}) or {bind})({', '.join(given)})")


def _sizes(sizes: Iterable[Size]) -> str:
    return as_tuple(map(source, sizes))


def _addressed_by(task: Task) -> Iterable[Buffer]:
    """The buffers that must have their traced strides."""
    if not isinstance(task, Call):
        return [*task.reads, *(buffer for buffer, _ in task.writes)]
    views = [each for each in task.given if isinstance(each, View)]
    return [view.buffer for view in views if view != view.buffer.whole or task.result.base]
