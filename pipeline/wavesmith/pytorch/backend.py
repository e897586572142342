"""The backend that `torch.compile(model, backend="wavesmith")` finds. docs/pytorch.md is its manual.

An ATen graph goes through `lowering`, `inlining`, `fusion` and `sharing`. Then `program` writes it as a function.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cache, partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.autograd import forward_ad

from wavesmith.errors import ArgumentError, DeviceError, suggest
from wavesmith.provider import Provider
from wavesmith.pytorch import reports
from wavesmith.pytorch.attention import Attention, take_attention
from wavesmith.pytorch.decompositions import decompositions
from wavesmith.pytorch.fusion import Fusion
from wavesmith.pytorch.gpu_graphs import GpuGraphs
from wavesmith.pytorch.grouped import GroupedProduct
from wavesmith.pytorch.inlining import inline
from wavesmith.pytorch.kernels import Kernel
from wavesmith.pytorch.lowering import Lowered
from wavesmith.pytorch.mutations import write_in_place
from wavesmith.pytorch.program import Program
from wavesmith.pytorch.rewrites import merge_repeats, pass_host_numbers
from wavesmith.pytorch.sharing import share_launches
from wavesmith.pytorch.steps import Left, value_of
from wavesmith.pytorch.templates import support
from wavesmith.runtime.devices import Device, Gpu, find_device

_MATMULS = ("faster", "always", "never")
_MODES: dict[str, dict[str, Any]] = {"default": {}, "reduce-overhead": {"gpu_graphs": True}}
_provider = cache(Provider)


@dataclass(frozen=True)
class _Options:
    matmul: str = "faster"
    device: Device | None = None  # runs CPU tensors
    gpu_graphs: bool = False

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
        return _Options(matmul, device, bool(options.get("gpu_graphs")))

    def provider_for(self, place: Any) -> Provider:
        if self.device and place.type != "cpu":
            raise ArgumentError(f"the tensors are on {place}, so they cannot run on {self.device}")
        try:
            return _provider(self.device or find_device(place))
        except DeviceError as error:
            raise Left(str(error)) from None

    def check(self, kernel: Kernel, uses_gpu: bool, phase: str) -> None:
        """Raises Left unless the kernel of one op is to be ours."""
        if uses_gpu and kernel.device.type != "cuda":  # most are Python's numbers, which PyTorch made tensors
            raise Left("it runs on the host, in a graph for a GPU")
        provider = self.provider_for(kernel.device)
        if kernel.kind == "product":
            self._check_product([load.buffer.dtype for load in kernel.loads if load.extra], provider, phase)
        if reason := support(kernel, provider).reason:
            raise Left(reason)

    def _check_product(self, factors: Sequence[Any], provider: Provider, phase: str) -> None:
        if torch.float16 in factors and phase == "backward" and provider.device.target.flushes_in_matrix_units:
            raise Left("this chip's f16 matrix instructions would flush small gradients to zero")
        if self.matmul == "never":
            raise Left('the matmul option is "never"')

    def wants_attention(self, place: Any) -> bool:
        """On a real CPU, ours gains too little to pay for its compile."""
        with suppress(Left):
            is_cpu = self.provider_for(place).device.target.driver == "cpu"
            return self.matmul == "always" or (self.matmul == "faster" and not is_cpu)
        return False

    def stand_in(self, node: fx.Node, phase: str) -> GroupedProduct | Attention:
        provider = self.provider_for(value_of(node).device)
        if node.target is not torch.ops.aten._grouped_mm.default:
            return Attention(provider.device, self.matmul == "faster" and isinstance(provider.device, Gpu))
        self._check_product([value_of(node).dtype], provider, phase)
        return GroupedProduct.of(node, provider.device, self.matmul == "faster")

    def fits(self, kernel: Kernel) -> bool:
        """Whether several ops are one kernel, with no loop on the host."""
        found = support(kernel, self.provider_for(kernel.device))
        return bool(found) and len(kernel.sizes) <= found.max_rank

    def describe(self, kernel: Kernel) -> str:
        return support(kernel, self.provider_for(kernel.device), rounds=False).kernel


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Any:
    if mode and mode not in _MODES:
        raise ArgumentError(f"the wavesmith backend has no mode {mode!r}; {suggest(mode, _MODES)}")
    chosen = _Options.read({**_MODES[mode or "default"], **(options or {})})
    graphs = GpuGraphs()
    take_attention(module, chosen.wants_attention)

    def compiler(phase: str, aten: fx.GraphModule, given: Sequence[Any]) -> Any:
        run = _compile_aten(chosen, aten, phase)
        return graphs.capturing(run, aten, given, phase) if chosen.gpu_graphs else run

    compiled = aot_autograd(
        fw_compiler=partial(compiler, "forward"),
        bw_compiler=partial(compiler, "backward"),
        inference_compiler=partial(compiler, "inference"),
        partition_fn=min_cut_rematerialization_partition,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )(module, inputs)

    def run(*arguments: Any) -> Any:
        if forward_ad._current_level < 0:
            return compiled(*arguments)
        reports.warn_once("its kernels carry no forward-mode gradients")
        return module(*arguments)

    return run


def _compile_aten(options: _Options, module: fx.GraphModule, phase: str) -> Callable[..., Any]:
    # AOTAutograd goes on reading the graph that it gave us.
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    merge_repeats(graph)
    pass_host_numbers(graph)
    write_in_place(graph, saves_tensors=phase == "forward")
    uses_gpu = any(getattr(value_of(node), "is_cuda", False) for node in graph.nodes)
    lowered = Lowered(
        module, graph, partial(options.check, uses_gpu=uses_gpu, phase=phase), partial(options.stand_in, phase=phase)
    )
    tasks = inline(lowered.tasks, lowered.changes, options.fits)
    tasks = share_launches(Fusion(tasks, lowered.changes, options.fits).tasks)
    program = Program(options.provider_for, options.matmul == "faster", reports.warn_once)
    # Dynamo has checked the strides of a forward graph's inputs.
    run: Any = program.function(tasks, lowered.inputs, lowered.input_symbols, checks_inputs=phase == "backward")
    reports.add_graph(tasks, program, lowered.left, options.describe)
    run._boxed_call = True
    return run  # type: ignore[no-any-return]
