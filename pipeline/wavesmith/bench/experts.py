"""Experts beside torch._grouped_mm, and a quantized layer beside transformers' plain one."""

import importlib.util
from collections.abc import Iterator
from functools import partial
from typing import Any

import wavesmith as ws
from wavesmith.bench import Row, Unavailable
from wavesmith.bench.timing import cold_times, gpu_torch, graph_times, require
from wavesmith.bench.weight_formats import SCHEMES, blank
from wavesmith.dtypes import BF16, I32, I64
from wavesmith.runtime.arrays import empty_on_host
from wavesmith.targets import Target

_GROUPED = ((64, (8, 14336, 4096)), (512, (128, 1536, 2048)), (32768, (128, 1536, 2048)))
_EXPERTS, _TOP_K, _HIDDEN, _INTERMEDIATE = 128, 8, 2048, 768  # of Qwen3-30B-A3B
_ROUTINGS = 32  # a graph takes them in turn, so that it does not find its experts in the cache


def precompile(target: Target) -> None:
    x, shapes = empty_on_host(BF16, (1, 128)), ((1, 256, 128), (1, 128, 128))
    ws.grouped_linear.precompile(target.name, x, empty_on_host(BF16, shapes[0]), empty_on_host(I32, (1,)))
    routing = empty_on_host(I64, (1, 1)), empty_on_host(BF16, (1, 1))
    ws.moe.precompile(target.name, x, *(blank(SCHEMES["int4"], each) for each in shapes), *routing)


def _agree(found: Any, wanted: Any) -> bool:
    return bool((found.float() - wanted.float()).norm() < 0.02 * wanted.float().norm())


def _grouped(torch: Any, random: Any) -> Iterator[Row]:
    for rows, shape in _GROUPED:
        x, w, work = random(rows, shape[2]), random(shape), f"bf16, {rows} rows, {'x'.join(map(str, shape))}"
        offsets = torch.randint(shape[0], (rows,)).bincount(minlength=shape[0]).cumsum(0).int().cuda()
        rivals = partial(ws.grouped_linear, x, w, offsets), partial(torch._grouped_mm, x, w.mT, offsets)
        require(_agree(*(each() for each in rivals)), work)
        ours, theirs = graph_times(rivals)
        yield Row(work, torch.cuda.get_device_name(), ours, "torch._grouped_mm", theirs)


def _layer(torch: Any, random: Any) -> Iterator[Row]:
    if not importlib.util.find_spec("transformers"):
        raise Unavailable("the whole layer's rival is in transformers")
    from transformers.integrations import moe
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    with torch.device("meta"):
        module = Qwen3MoeExperts(
            Qwen3MoeConfig(num_experts=_EXPERTS, hidden_size=_HIDDEN, moe_intermediate_size=_INTERMEDIATE)
        )
    stacks = {name: ws.quantize(random(each.shape) / 32, "int4") for name, each in module.named_parameters()}
    for name, q in stacks.items():
        setattr(module, name, torch.nn.Parameter(ws.dequantize(q), requires_grad=False))
    for tokens in (1, 16):
        x, work = random(tokens, _HIDDEN), f"Qwen3-30B-A3B's experts in int4, {tokens} token{'s' * (tokens > 1)}"
        routings = [random(tokens, _EXPERTS).softmax(-1).topk(_TOP_K)[::-1] for _ in range(_ROUTINGS)]
        layers = [partial(ws.moe, x, stacks["gate_up_proj"], stacks["down_proj"])]
        layers += [
            partial(each, module, x) for each in (moe.batched_mm_experts_forward, moe.grouped_mm_experts_forward)
        ]
        require(_agree(layers[0](*routings[0]), layers[1](*routings[0])), work)
        ours, *theirs = cold_times(
            [(partial(lambda layer, routing: layer(*routing), each), routings) for each in layers]
        )
        yield Row(work, torch.cuda.get_device_name(), ours, "transformers' fastest in bf16", min(theirs))


def _on_gpu() -> Iterator[Row]:
    torch = gpu_torch()
    random = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    yield from _grouped(torch, random)
    yield from _layer(torch, random)


SECTIONS = {"gpu": _on_gpu}
