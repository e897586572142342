"""The reductions that have names, as expressions. Each gives what PyTorch's function of that name does."""

from collections.abc import Mapping
from typing import Any

from wavesmith.codegen.expression.syntax import REDUCTIONS
from wavesmith.dtypes import DType, Kind, find_dtype
from wavesmith.errors import SpecError

# {T} is the type of x.
EXPRESSIONS = {
    **{name: f"{name}(x)" for name in REDUCTIONS},
    "logsumexp": "log(sum(exp(x - (shift := where(isinf(amax(x)), 0, amax(x)))))) + shift",
    "softmax": "(power := exp(x - amax(x))) * reciprocal(sum(power))",
    "log_softmax": "(shifted := x - amax(x)) - log(sum(exp(shifted)))",
    "rms_norm": "cast(x * rsqrt(mean(x * x) + eps){weight}, '{T}')",
    "layer_norm": "cast((centred := x - mean(x)) * rsqrt(mean(centred * centred) + eps){weight}{bias}, '{T}')",
    # Each row's loss. A target that is no class gives NaN.
    "cross_entropy": "cast(where(target == ignore_index, 0, where(0 <= target < width(x),"
    " log(sum(exp(x - amax(x)))) + (amax(x) - sum(where(position(x) == target, x, 0))), nan)), '{loss}')",
}
_OTHER_INPUTS: dict[str, dict[str, Any]] = {
    "rms_norm": {"scalars": {"eps": "float"}, "broadcast": {"weight": "row"}},
    "layer_norm": {"scalars": {"eps": "float"}, "broadcast": {"weight": "row", "bias": "row"}},
    "cross_entropy": {
        "scalars": {"ignore_index": "int"},
        "broadcast": {"target": "column"},
        "types": {"target": "i64"},
    },
}


def expression_of(op: str, dtype: DType, weight: bool = True, bias: bool = True, loss: DType | None = None) -> str:
    if op not in (*REDUCTIONS, "logsumexp") and dtype.kind != Kind.FLOAT:
        raise SpecError(f"{op} takes floats, not {dtype}")
    text = EXPRESSIONS[op].format(T=dtype, weight=" * weight" * weight, bias=" + bias" * bias, loss=loss or dtype)
    return text.replace("(x", "(cast(x, 'f32')") if op == "logsumexp" and dtype.kind != Kind.FLOAT else text


def entry_of(op: str, entry: Mapping[str, Any]) -> dict[str, Any]:
    """The row-wise entry of a kernel list that a named one stands for."""
    if "expr" in entry:
        raise SpecError(f'{op} has an expression already; write op = "rowwise" for one of your own')
    tables = {
        key: {**table, **entry.get(key, {})}
        for key, table in _OTHER_INPUTS.get(op, {}).items()
        if isinstance(entry.get(key, {}), Mapping)
    }
    types = entry.get("types")
    if not (dtype := (types.get("x") if isinstance(types, Mapping) else None) or entry.get("dtype")):
        raise SpecError(f"{op} needs a dtype")
    return {**entry, **tables, "expr": expression_of(op, find_dtype(str(dtype)))}
