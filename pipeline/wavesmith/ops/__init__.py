"""The op families. Each is a package here; docs/new-family.md walks through one."""

import importlib
from typing import Any

from wavesmith.errors import BundleError

# Each family's package, and the names in its `functions` that become wavesmith's own.
FAMILIES = {
    "elementwise": "elementwise add sub mul div floor_divide remainder pow neg abs minimum maximum eq ne lt le gt ge"
    " bitwise_and bitwise_or bitwise_xor bitwise_not where clamp cast sqrt rsqrt exp log sin cos tanh erf sigmoid"
    " relu silu gelu gelu_tanh",
    "rowwise": "rowwise sum mean amax amin argmax argmin logsumexp softmax log_softmax rms_norm"
    " layer_norm cross_entropy",
    "select": "select partition unique_consecutive nonzero cumsum",
    "quantize": "quantize dequantize Quantized",
    "quantize_matrix": "",
    "gemm": "matmul",
    "quantized_linear": "linear",
    "experts": "grouped_linear moe",
    "attention": "attention paged_attention",
    "program": "",
}


def part_of(family: str, module: str) -> Any:
    """A family's `family`, `checks` or `tuning`."""
    if family not in FAMILIES:
        raise BundleError(f"this wavesmith does not know {family!r} kernels; upgrade it")
    return importlib.import_module(f"{__name__}.{family}.{module}")
