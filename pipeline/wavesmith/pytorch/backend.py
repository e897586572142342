"""The backend that `torch.compile(model, backend="wavesmith")` finds. docs/pytorch.md is its manual."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache, partial
from typing import Any

from torch import fx
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from wavesmith.errors import ArgumentError, DeviceError, suggest
from wavesmith.provider import Provider
from wavesmith.pytorch.calls import Fused, Product
from wavesmith.pytorch.fusion import Group, find_groups
from wavesmith.pytorch.reports import add_graph
from wavesmith.pytorch.steps import DECOMPOSED, VIEWS, Left, Step, value_of
from wavesmith.runtime.devices import Device, Gpu, find_device

_MATMULS = ("faster", "always", "never")
_provider = cache(Provider)
# Layers that do the same share a call, and so its plans.
_calls: dict[tuple[Any, ...], Any] = {}


@dataclass(frozen=True)
class _Options:
    matmul: str = "faster"
    device: Device | None = None  # runs CPU tensors

    @staticmethod
    def read(options: Mapping[str, Any]) -> "_Options":
        known = [each.name for each in fields(_Options)]
        for name in options.keys() - known:
            raise ArgumentError(f"the wavesmith backend has no option {name!r}; {suggest(name, known)}")
        if (matmul := options.get("matmul", "faster")) not in _MATMULS:
            raise ArgumentError(f"unknown choice {matmul!r} for matmul; {suggest(str(matmul), _MATMULS)}")
        device = None if options.get("device") is None else find_device(options["device"])
        if isinstance(device, Gpu):
            raise ArgumentError("the device option is for the simulator; to use a GPU, move the model there")
        return _Options(matmul, device)

    def provider_for(self, place: Any) -> Provider:
        if self.device and place.type != "cpu":
            raise ArgumentError(f"the tensors are on {place}, so they cannot run on {self.device}")
        try:
            return _provider(self.device or find_device(place))
        except DeviceError as error:
            raise Left(str(error)) from None

    def refuse(self, step: Step, uses_gpu: bool) -> str:
        if uses_gpu and not value_of(step.result).is_cuda:  # most are Python's numbers, which PyTorch made tensors
            return "it runs on the host, in a graph for a GPU"
        return 'the matmul option is "never"' if step.kind == "matmul" and self.matmul == "never" else ""


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Any:
    if mode:
        raise ArgumentError(f"mode={mode!r} is Inductor's; the wavesmith backend has only options=")
    compiler = partial(_compile_aten, _Options.read(options or {}))
    backend = aot_autograd(fw_compiler=compiler, bw_compiler=compiler, decompositions=get_decompositions(DECOMPOSED))
    return backend(module, inputs)


def _compile_aten(options: _Options, original: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    # AOTAutograd goes on reading the graph that it gave us.
    graph = fx.Graph()
    graph.output(graph.graph_copy(original.graph, {}))
    uses_gpu = any(getattr(value_of(node), "is_cuda", False) for node in graph.nodes)
    groups, left = find_groups(graph.nodes, options.provider_for, partial(options.refuse, uses_gpu=uses_gpu))
    calls = [_call_for(group, options) for group in groups]
    add_graph(groups, calls, left)

    replaced = {node for group in groups for step in group.steps for node in (step.op, step.result)}
    for group, call in zip(groups, calls, strict=True):  # last first, so a group's sources are still the old nodes
        with graph.inserting_after(group.result):
            node = graph.call_function(call, tuple(group.sources))
        node.meta = dict(group.result.meta)
        group.result.replace_all_uses_with(node)
    for node in reversed(list(graph.nodes)):
        if not node.users and (node in replaced or node.target in VIEWS):
            graph.erase_node(node)
    return make_boxed_func(fx.GraphModule(original, graph).forward)  # type: ignore[no-any-return]


def _fused(group: Group) -> Fused:
    template, device = group.template(), value_of(group.result).device
    key = repr(template), group.provider, device
    return _calls.setdefault(key, Fused(template, group.provider, device))  # type: ignore[no-any-return]


def _call_for(group: Group, options: _Options) -> Fused:
    fused = _fused(group)
    product = next((step for step in group.steps if step.kind == "matmul"), None)
    if product is None:
        return fused
    sources, names = group.sources, [node.name for node in group.sources]
    operands = [names.index(name) for node in product.nodes for name in node.sources if name in product.sources]
    rest = Group([step for step in group.steps if step is not product], group.provider)
    epilogue = _fused(rest) if rest.steps else None
    arguments = [None if node is product.result else sources.index(node) for node in rest.sources]
    is_timed = options.matmul == "faster" and isinstance(group.provider.device, Gpu)
    call = Product(fused, operands, epilogue, arguments, is_timed)
    return _calls.setdefault((fused, epilogue, is_timed), call)  # type: ignore[no-any-return]
