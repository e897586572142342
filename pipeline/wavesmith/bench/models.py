"""A few layers of real models with random weights, under the PyTorch and bitsandbytes backends."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from wavesmith.bench import Row, Unavailable
from wavesmith.bench.timing import gpu_times, gpu_torch, require, skip
from wavesmith.compiler.iree import find_compiler
from wavesmith.ops import ahead_of_time as recording
from wavesmith.targets import Target

_LAYERS = 4  # their weights far outweigh the L2 cache, in NF4 too
_TOKENS, _CONTEXT, _BATCHES = 2048, 512, (1, 8)
_CALLS, _ROUNDS = 5, 21
_ROOM = 512  # in a static cache, for the steps that are timed
_TRANSFORMERS = {
    "Llama 8B": (
        "Llama",
        {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32},
    ),
    "Qwen3 0.6B": (
        "Qwen3",
        {
            "vocab_size": 151936,
            "hidden_size": 1024,
            "intermediate_size": 3072,
            "num_attention_heads": 16,
            "tie_word_embeddings": True,
        },
    ),
}


def _decoder(device: str, count: int) -> Any:
    import torch
    from bitsandbytes import nn

    from wavesmith.bench.decoder import Decoder, Sizes

    def linear(inputs: int, outputs: int) -> Any:
        weight = torch.empty(outputs, inputs, dtype=torch.bfloat16, device=device).normal_(0, inputs**-0.5)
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
    if not (importlib.util.find_spec("torch") and importlib.util.find_spec("bitsandbytes")):
        return
    import torch

    from wavesmith import bitsandbytes

    with torch.no_grad():
        bitsandbytes.enable()  # it also quantizes far sooner
        model = _decoder("cpu", 2)  # the second layer's first norm also adds the residual
        for batch in _BATCHES:
            _compiled(model)(*_inputs("cpu", batch, 1, 2))
        bitsandbytes.disable()
    recording.precompile(target)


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
    model = _decoder("cuda", _LAYERS)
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


def _transformer(name: str, has_head: bool = False) -> Any:
    import torch
    import transformers

    kind, sizes = _TRANSFORMERS[name]
    config = getattr(transformers, f"{kind}Config")(
        num_hidden_layers=_LAYERS, num_key_value_heads=8, head_dim=128, **sizes
    )
    with torch.device("cuda"):
        maker = transformers.AutoModelForCausalLM if has_head else transformers.AutoModel
        return maker.from_config(config, dtype=torch.bfloat16)


def _launches(torch: Any, work: Callable[[], Any]) -> int:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())


def _beside_inductor(torch: Any, model: Any) -> list[Any]:
    torch._dynamo.reset()
    return [_compiled(model), torch.compile(model, dynamic=False)]


class Inference:
    """A prefill, or a step of decoding after one with a static or a dynamic cache. Making it compiles both rivals."""

    def __init__(self, name: str, phase: str) -> None:
        import transformers

        self._torch, self._work = (torch := gpu_torch()), f"{name}, {_LAYERS} layers, {phase}"
        model, tokens = _transformer(name).eval(), torch.randint(1000, (1, _TOKENS + 1), device="cuda")
        is_static = "static" in phase
        self._cache = (
            transformers.StaticCache(model.config, _TOKENS + _ROOM) if is_static else transformers.DynamicCache()
        )
        with torch.no_grad():
            model(tokens[:, :-1], past_key_values=self._cache)
        past = [(layer.keys, layer.values) for layer in self._cache.layers]

        @torch.no_grad()  # type: ignore[untyped-decorator]
        def run(function: Any, given: Any = tokens[:, :-1] if phase == "prefill" else tokens[:, -1:]) -> Any:
            if phase == "prefill":
                return function(given, use_cache=True).last_hidden_state
            for layer, held in zip(self._cache.layers, past, strict=True):
                layer.keys, layer.values = held
            return function(given, past_key_values=self._cache).last_hidden_state

        self.rivals = [partial(run, each) for each in _beside_inductor(torch, model)]
        found, _, expected = (self._rewound(each)() for each in (*self.rivals, partial(run, model)))
        _require_close(found, expected, self._work)

    def _rewound(self, work: Callable[[], Any]) -> Callable[[], Any]:
        for layer in self._cache.layers:
            if isinstance(length := getattr(layer, "cumulative_length", None), self._torch.Tensor):
                length.fill_(_TOKENS)
        return work

    def rows(self) -> Iterator[Row]:
        torch = self._torch
        replays = [_captured(torch, self._rewound(each)) for each in self.rivals]
        note = "{} launches, against {}".format(*(_launches(torch, each) for each in self.rivals))
        for how, rivals in (("no GPU graph", self.rivals), ("GPU graph", [replay for replay, _ in replays])):
            ours, theirs = gpu_times(rivals, _CALLS, _ROUNDS)
            self._rewound(rivals[0])
            yield Row(f"{self._work}, {how}", torch.cuda.get_device_name(), ours, "Inductor", theirs, note=note)


class Training:
    """The loss of a batch, and its gradients."""

    def __init__(self, name: str) -> None:
        self._torch, self._work = (torch := gpu_torch()), f"{name}, {_LAYERS} layers, training step"
        model, tokens = _transformer(name, has_head=True), torch.randint(1000, (1, _TOKENS), device="cuda")
        weights = list(model.parameters())

        def run(function: Any) -> Any:
            return torch.autograd.grad(function(tokens, labels=tokens, use_cache=False).loss, weights)

        self.rivals = [partial(run, each) for each in _beside_inductor(torch, model)]
        found, _, expected = (each() for each in (*self.rivals, partial(run, model)))
        found, expected = (torch.cat([each.flatten() for each in side]) for side in (found, expected))
        _require_close(found, expected, self._work)

    def _peak_bytes(self, work: Callable[[], Any]) -> int:
        """Beyond the weights."""
        self._torch.cuda.reset_peak_memory_stats()
        before = self._torch.cuda.memory_allocated()
        work()
        return int(self._torch.cuda.max_memory_allocated() - before)

    def rows(self) -> Iterator[Row]:
        where, (ours, theirs) = self._torch.cuda.get_device_name(), gpu_times(self.rivals, _CALLS, _ROUNDS)
        note = "{} launches, against {}".format(*(_launches(self._torch, each) for each in self.rivals))
        yield Row(self._work, where, ours, "Inductor", theirs, note=note)
        ours, theirs = map(self._peak_bytes, self.rivals)
        yield Row(f"{self._work}, peak memory", where, ours / 1e6, "Inductor", theirs / 1e6, unit="MB")


_PHASES = ("prefill", "decode with a static cache", "decode with a dynamic cache")
CASES: list[Callable[[], Inference | Training]] = [
    *(partial(Inference, name, phase) for name in _TRANSFORMERS for phase in _PHASES),
    partial(Training, "Qwen3 0.6B"),
]


def _on_gpu() -> Iterator[Row]:
    torch = gpu_torch()
    if importlib.util.find_spec("transformers") and find_compiler():
        for case in CASES:
            yield from case().rows()
    else:
        skip("the rows beside Inductor", "they need transformers and the compiler")
    if not importlib.util.find_spec("bitsandbytes"):
        raise Unavailable("its NF4 rows need bitsandbytes")
    with torch.no_grad():
        yield from _decode(torch, torch.cuda.get_device_name())


SECTIONS = {"gpu": _on_gpu}
