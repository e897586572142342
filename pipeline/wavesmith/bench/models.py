"""Decoder layers of Llama 8B's shape with random weights, under the PyTorch and bitsandbytes backends."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from wavesmith.bench import Row, Unavailable
from wavesmith.bench.timing import gpu_times, gpu_torch, require
from wavesmith.ops import ahead_of_time as recording
from wavesmith.targets import Target

_LAYERS = 4  # their weights far outweigh the L2 cache, in NF4 too
_TOKENS, _CONTEXT, _BATCHES = 2048, 512, (1, 8)


def _decoder(device: str, count: int, nf4: bool) -> Any:
    import torch

    from wavesmith.bench.decoder import Decoder, Sizes

    def linear(inputs: int, outputs: int) -> Any:
        weight = torch.empty(outputs, inputs, dtype=torch.bfloat16, device=device).normal_(0, inputs**-0.5)
        if not nf4:
            layer = torch.nn.Linear(inputs, outputs, bias=False, device="meta")
            layer.weight = torch.nn.Parameter(weight)
            return layer
        from bitsandbytes import nn

        layer = nn.Linear4bit(inputs, outputs, False, torch.bfloat16, quant_type="nf4", device="meta")
        layer.weight = nn.Params4bit(weight, False, quant_type="nf4", module=layer).to(device)
        return layer

    return Decoder(Sizes(), count, linear)


def _inputs(device: str, batch: int, tokens: int, past_layers: int = 0) -> tuple[Any, ...]:
    import torch

    from wavesmith.bench.decoder import Sizes

    sizes, random = Sizes(), partial(torch.randn, dtype=torch.bfloat16, device=device)
    angles = random(1, 1, tokens, sizes.head)
    pasts = [tuple(random(2, batch, sizes.shared_heads, _CONTEXT, sizes.head)) for _ in range(past_layers)]
    return random(batch, tokens, sizes.hidden), angles.cos(), angles.sin(), pasts or None


def _compiled(model: Any, **options: Any) -> Any:
    import torch

    return torch.compile(model, backend="wavesmith", dynamic=False, options=options)


def _require_close(found: Any, expected: Any, work: str) -> None:
    require((found.float() - expected.float()).norm() < 0.03 * expected.float().norm(), work)


def precompile(target: Target) -> None:
    """Records a short run on the CPU."""
    if not importlib.util.find_spec("torch"):
        return
    import torch

    with torch.no_grad():
        _compiled(_decoder("cpu", 1, nf4=False))(*_inputs("cpu", 1, 2))
        if importlib.util.find_spec("bitsandbytes"):
            from wavesmith import bitsandbytes

            bitsandbytes.enable()  # it also quantizes far sooner
            model = _decoder("cpu", 1, nf4=True)
            for batch in _BATCHES:
                _compiled(model)(*_inputs("cpu", batch, 1, 1))
            bitsandbytes.disable()
    recording.precompile(target)


def _forward(torch: Any, where: str) -> Iterator[Row]:
    from wavesmith.pytorch import report

    work = f"{_LAYERS} decoder layers, bf16, {_TOKENS:,} tokens"
    model, inputs = _decoder("cuda", _LAYERS, nf4=False), _inputs("cuda", 1, _TOKENS)
    report(reset=True)
    rivals = [partial(each, *inputs) for each in (_compiled(model), model, torch.compile(model, dynamic=False))]
    _require_close(rivals[0](), rivals[1](), work)
    timings = report().timings
    note = f"our matmul won {sum(ours <= theirs for *_, ours, theirs in timings)} of {len(timings)} timings"
    ours, eager, inductor = gpu_times(rivals, calls=5)
    yield Row(work, where, ours, "PyTorch eager", eager, note=note)
    yield Row(work, where, ours, "Inductor", inductor)


def _captured(torch: Any, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
    """A replay of `work`, and the tensor that it writes."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    graph.replay()
    return graph.replay, result


def _decode(torch: Any, where: str) -> Iterator[Row]:
    from wavesmith import bitsandbytes

    bitsandbytes.disable()
    model = _decoder("cuda", _LAYERS, nf4=True)
    for batch in _BATCHES:
        work = f"{_LAYERS} decoder layers, NF4, captured decode, batch {batch}"
        inputs = _inputs("cuda", batch, 1, _LAYERS)
        stock, expected = _captured(torch, partial(model, *inputs))
        bitsandbytes.enable()
        try:
            ours = [_captured(torch, partial(each, *inputs)) for each in (model, _compiled(model))]
        finally:
            bitsandbytes.disable()
        for _, found in ours:
            _require_close(found, expected, work)
        theirs, alone, both = gpu_times([stock, *(replay for replay, _ in ours)])
        yield Row(work, where, alone, "stock bitsandbytes", theirs, note="the bitsandbytes backend")
        yield Row(work, where, both, "stock bitsandbytes", theirs, note="and the torch.compile backend")


def _on_gpu() -> Iterator[Row]:
    torch = gpu_torch()
    with torch.no_grad():
        yield from _forward(torch, torch.cuda.get_device_name())
        if not importlib.util.find_spec("bitsandbytes"):
            raise Unavailable("its NF4 rows need bitsandbytes")
        yield from _decode(torch, torch.cuda.get_device_name())


SECTIONS = {"gpu": _on_gpu}
