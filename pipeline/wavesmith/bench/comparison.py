"""A Hugging Face model with and without wavesmith."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from wavesmith.dtypes import DTYPES
from wavesmith.errors import SpecError, WavesmithError
from wavesmith.pytorch.reports import report
from wavesmith.runtime.devices import Gpu, SimulatedDevice, find_device

# Of the outputs' root mean square. A fused kernel rounds once where eager rounds after each op, in every layer.
_LIMITS = {"f32": 1e-4, "f16": 1e-2, "bf16": 8e-2}
_ROUNDS = 5
_Side = Callable[[], AbstractContextManager[None]]


@dataclass(frozen=True)
class Comparison:
    """In each pair, the run without wavesmith comes first."""

    device: str
    dtype: str
    error: float
    limit: float
    texts: tuple[str, ...]  # empty if the model does not generate
    seconds: dict[str, tuple[float, ...]]
    first_seconds: float
    taken: str

    @property
    def agrees(self) -> bool:
        return self.error <= self.limit


def load(name: str, dtype: str, place: Any, nf4: bool) -> tuple[Any, Any]:
    """The model and its tokenizer. Code that comes with a model is never run."""
    settings: dict[str, Any] = {"dtype": getattr(torch, DTYPES[dtype].long_name), "trust_remote_code": False}
    if nf4:
        four_bits = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=settings["dtype"]
        )
        settings |= {"quantization_config": four_bits, "device_map": {"": place}}
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.is_encoder_decoder:
            raise SpecError(f"{name} is an encoder with a decoder; only models that are one of the two can be compared")
        generates = set(config.architectures or ()) & set(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
        kind = transformers.AutoModelForCausalLM if generates else transformers.AutoModel
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model = kind.from_pretrained(name, **settings)
    except WavesmithError:
        raise
    except (OSError, ValueError) as error:
        raise SpecError(f"cannot load {name} as a model of text: {str(error).strip().splitlines()[0]}") from None
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # or bitsandbytes repacks its weights for itself alone
            module.support_avx512bf16_for_cpu = False
    return (model if nf4 else model.to(place)).eval(), tokenizer


@contextmanager
def _under_bitsandbytes(simulator: Any) -> Iterator[None]:
    from wavesmith import bitsandbytes

    bitsandbytes.enable(simulator)
    try:
        yield
    finally:
        bitsandbytes.disable()


@contextmanager
def _with_forward(model: Any, forward: Callable[..., Any]) -> Iterator[None]:
    """`generate` calls the model itself, and would pass a compiled wrapper by."""
    original, model.forward = model.forward, forward
    try:
        yield
    finally:
        model.forward = original


def _run(model: Any, prompt: Any, count: int) -> tuple[Any, list[int]]:
    """The logits of each greedy step, and its token. A model that does not generate gives its output alone."""
    if not model.can_generate():
        return model(input_ids=prompt)[0], []
    lengths = {"min_new_tokens": count, "max_new_tokens": count}
    wanted = {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True, "pad_token_id": 0}
    output = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), do_sample=False, num_beams=1, **lengths, **wanted
    )
    return torch.cat(output.logits), output.sequences[0, prompt.numel() :].tolist()


def _timed(side: _Side, work: Callable[[], Any], place: Any) -> tuple[float, Any]:
    """Changing sides is not part of the time."""
    with side():
        start, result = time.perf_counter(), work()
        if place.type == "cuda":
            torch.cuda.synchronize(place)
        return time.perf_counter() - start, result


def _medians(sides: Sequence[_Side], work: Callable[[], Any], place: Any) -> tuple[float, ...]:
    rounds = [[_timed(side, work, place)[0] for side in sides] for _ in range(_ROUNDS)]
    return tuple(map(statistics.median, zip(*rounds, strict=True)))


@torch.no_grad()  # type: ignore[untyped-decorator]
def compare(name: str, prompt: str, count: int, dtype: str | None, where: Any, nf4: bool, matmul: str) -> Comparison:
    device = find_device(where or torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    simulator = device if isinstance(device, SimulatedDevice) else None
    if isinstance(device, Gpu) and not torch.cuda.is_available():
        raise SpecError(f"this PyTorch cannot use {device}; install a build for it")
    place = torch.device("cuda", device.driver.index) if isinstance(device, Gpu) else torch.device("cpu")
    dtype = dtype or ("bf16" if isinstance(device, Gpu) else "f32")
    model, tokenizer = load(name, dtype, place, nf4)
    tokens = tokenizer(prompt, return_tensors="pt").input_ids.to(place)
    generates = model.can_generate()
    room = getattr(model.config, "max_position_embeddings", None) or float("inf")
    if not tokens.numel() or tokens.numel() + (count - 1) * generates > room:
        raise SpecError(f"the prompt has {tokens.numel()} tokens; with those to generate, {name} takes 1 to {room}")

    run = partial(_run, model, tokens)
    sides: list[_Side] = [nullcontext]
    if nf4:
        from wavesmith import bitsandbytes

        bitsandbytes.disable()
        bitsandbytes.calls.clear()
        sides.append(partial(_under_bitsandbytes, simulator))
    else:
        report(reset=True)
        compiled = torch.compile(model.forward, backend="wavesmith", options={"matmul": matmul, "device": simulator})
        sides.append(partial(_with_forward, model, compiled))
    _, (expected, their_tokens) = _timed(sides[0], partial(run, count), place)
    first_seconds, (found, our_tokens) = _timed(sides[1], partial(run, count), place)
    # After the first token that differs, the two read different texts.
    steps = next((step for step, token in enumerate(our_tokens, 1) if token != their_tokens[step - 1]), None)
    found, expected = found[:steps].double(), expected[:steps].double()
    error = float((found - expected).norm() / expected.norm())
    texts = tuple(map(tokenizer.decode, (their_tokens, our_tokens))) if generates else ()
    taken = str(report())
    if nf4:
        taken = "\n".join(["Calls that wavesmith took", *(f"{n:6}  {op}" for op, n in bitsandbytes.calls.items())])

    works = {f"read {tokens.numel()} tokens": 1} | ({f"and generate {count}": count} if generates and count > 1 else {})
    seconds = {work: _medians(sides, partial(run, length), place) for work, length in works.items() if not simulator}
    return Comparison(device.name, dtype, error, _LIMITS[dtype], texts, seconds, first_seconds, taken)
