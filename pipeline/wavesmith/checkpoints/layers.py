"""Which of a model's tensors are linear layers that transformers expects in 4 bits. Only names and shapes are known."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from wavesmith.bundle.quantization import VALUE_TYPES, Spec
from wavesmith.checkpoints.folders import Model
from wavesmith.checkpoints.stored import BITSANDBYTES_FORMATS
from wavesmith.errors import ArgumentError

_WEIGHT = ".weight"
# A head that is tied to the embedding is not in the file, so these are named whatever it holds.
_HEADS = ("lm_head", "embed_out", "cls.predictions.decoder")
_NOT_LINEAR = re.compile(
    r"(^|\.)(\w*embed(?!ding_projection)\w*|\w*_emb|wte|wpe|shared|relative_attention_bias|score|classifier|gate|router)$"
    r"|\.experts\.|\.router\."  # transformers fuses a mixture's experts into one parameter as it loads them
)
_STORED_TRANSPOSED = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")  # their layers are Conv1D
_KEPT_IN_F32 = dict.fromkeys(("t5", "mt5", "umt5"), ("wo",))


def _model_type(model: Model) -> str:
    return str((model.config or {}).get("model_type"))


def is_stored_transposed(model: Model, name: str) -> bool:
    """A Conv1D weight is [in, out], but it is quantized as [out, in] like any other."""
    return _model_type(model) in _STORED_TRANSPOSED and bool(re.search(r"\.(c_attn|q_attn|c_proj|c_fc)\.weight$", name))


def choose_layers(model: Model, skip: Sequence[str]) -> tuple[list[str], list[str]]:
    """The tensors to quantize, and the modules that transformers must be told to leave alone."""
    for pattern in skip:
        if not any(_matches(name, pattern) for name in model.tensors):
            raise ArgumentError(f"--skip {pattern} matches no tensor of {model.path}")
    matrices = {name: stored.slot for name, stored in model.tensors.items() if len(stored.slot.shape) == 2}
    if model.config is not None:
        matrices = {name: slot for name, slot in matrices.items() if name.endswith(_WEIGHT)}
    kept = [*_HEADS, *_KEPT_IN_F32.get(_model_type(model), ())]
    for name, slot in matrices.items():
        module = name.removesuffix(_WEIGHT)
        if slot.dtype not in VALUE_TYPES or _NOT_LINEAR.search(module) or any(_matches(name, each) for each in skip):
            kept.append(module)
    # transformers leaves a module alone if its name starts or ends with a listed one.
    starts, ends = tuple(f"{module}." for module in kept), tuple(kept)
    chosen = [name for name in matrices if not (name.startswith(starts) or name.removesuffix(_WEIGHT).endswith(ends))]
    return chosen, list(dict.fromkeys(kept))


def _matches(name: str, pattern: str) -> bool:
    """Whole parts of the name, anywhere in it."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def quantization_config(spec: Spec, kept: list[str]) -> dict[str, Any]:
    if spec.format.name not in BITSANDBYTES_FORMATS:
        return {"quant_method": "wavesmith", "format": spec.format.name, "block_size": spec.block_size}
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "load_in_8bit": False,
        "bnb_4bit_quant_type": spec.format.name,
        "bnb_4bit_use_double_quant": spec.nested,
        "bnb_4bit_compute_dtype": spec.dtype.long_name,
        "bnb_4bit_quant_storage": "uint8",
        "llm_int8_skip_modules": kept,
    }
