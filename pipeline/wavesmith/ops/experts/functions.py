"""ws.grouped_linear and ws.moe."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from wavesmith.dtypes import DType
from wavesmith.errors import ArgumentError
from wavesmith.jit import Compiling, precompilable
from wavesmith.ops.experts.family import FAMILY
from wavesmith.ops.experts.spec import GROUPED, MOE, Gate, Spec, Stack
from wavesmith.ops.quantize.kernels import described
from wavesmith.ops.quantize.quantized import Quantized
from wavesmith.ops.weights.schemes import Scheme
from wavesmith.runtime.binding import Given
from wavesmith.runtime.kernel import Runnable
from wavesmith.runtime.views import View
from wavesmith.schedules import Overrides, ScheduleOption, TransformOption, overrides_from

Described = tuple[str, Scheme | None, tuple[int, ...]]  # a stack's name, scheme and shape


def _stack(name: str, weights: Any) -> tuple[Described, Sequence[Any]]:
    """And its arrays."""
    if isinstance(weights, Quantized):
        (scheme, parts), shape = weights.factor, weights.shape
    else:
        scheme, parts, shape = None, (weights,), tuple(described(name, weights).shape)
    if len(shape) != 3:
        raise ArgumentError(f"{name} must be a stack of matrices, [experts, N, K], and its shape is {shape}")
    return (name, scheme, shape), parts


def _spec(
    stacks: Sequence[Described], gate: Gate | None, names: Sequence[str], given: Sequence[Given], out: tuple[DType, ...]
) -> Spec:
    views = {name: each for name, each in zip(names, given, strict=True) if isinstance(each, View)}
    for name in (name for name in names[: -2 if gate else -1] if name not in views):
        raise ArgumentError(f"{name} must be an array, not a number")
    x, (first, _, shape) = views["x"], stacks[0]
    if len(x.shape) != 2 or x.shape[1] != shape[2]:
        raise ArgumentError(
            f"x must have shape (rows, {shape[2]}) to go with {first}, which is {shape}, but it is {x.shape}"
        )
    if not gate and views["offsets"].shape != shape[:1]:
        raise ArgumentError(
            f"offsets must have an end for each of w's {shape[0]} matrices, not shape {views['offsets'].shape}"
        )
    types = {name: view.dtype for name, view in views.items()}
    own = [
        Stack.of(name, scheme, shape[2], types.get(f"{name}_bias" if gate else "bias"))
        for name, scheme, shape in stacks
    ]
    is_transposed = any(
        views[name].strides[1] == 1 != views[name].strides[2] for name, scheme, _ in stacks if not scheme
    )
    return Spec(x.dtype, tuple(own), types["ids" if gate else "offsets"], is_transposed, gate, types.get("weights"))


@lru_cache(1024)
def _kernel(
    stacks: tuple[Described, ...], gate: Gate | None, biases: tuple[str, ...], overrides: Overrides
) -> Runnable:
    sizes = ("experts", "intermediate") if gate else ("n",)
    if gate:
        (_, _, first), (_, _, (experts, hidden, intermediate)) = stacks
        if first != (experts, 2 * intermediate, hidden):
            raise ArgumentError(
                f"down is {stacks[1][2]}, so gate_up must be {(experts, 2 * intermediate, hidden)}, not {first}"
            )
    weights = [each for name, scheme, _ in stacks for each in Stack.of(name, scheme, 0, None).array_names]
    names = ("x", *weights, *(("ids", "weights") if gate else ("offsets",)), *biases, *sizes)
    return Runnable(
        Compiling(FAMILY, MOE if gate else GROUPED, names, partial(_spec, stacks, gate, names), overrides, sizes)
    )


def _given(biases: Mapping[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in biases.items() if each is not None}


@precompilable
def grouped_linear(
    x: Any,
    w: Any,
    offsets: Any,
    bias: Any = None,
    *,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
    launcher: str | None = None,
    schedule: ScheduleOption = None,
    transform: TransformOption = None,
) -> Any:
    """`x[offsets[e - 1]:offsets[e]] @ w[e].T + bias[e]` for each e. Rows after the last run give zeros."""
    (stack, parts), biases = _stack("w", w), _given({"bias": bias})
    kernel = _kernel((stack,), None, tuple(biases), overrides_from(FAMILY.name, schedule, transform))
    return kernel(
        x, *parts, offsets, *biases.values(), stack[2][1], out=out, device=device, stream=stream, launcher=launcher
    )


@precompilable
def moe(
    x: Any,
    gate_up: Any,
    down: Any,
    ids: Any,
    weights: Any,
    *,
    gate_up_bias: Any = None,
    down_bias: Any = None,
    activation: str = "silu",
    interleaved: bool = False,
    limit: float | None = None,
    alpha: float = 1.0,
    shift: float = 0.0,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
    launcher: str | None = None,
    schedule: ScheduleOption = None,
    transform: TransformOption = None,
) -> Any:
    """For each token, the sum of its experts' gated layers, each times its weight. See docs/experts.md."""
    (first, first_parts), (second, second_parts) = _stack("gate_up", gate_up), _stack("down", down)
    biases, gate = (
        _given({"gate_up_bias": gate_up_bias, "down_bias": down_bias}),
        Gate(activation, bool(interleaved), limit, alpha, shift),
    )
    try:
        kernel = _kernel((first, second), gate, tuple(biases), overrides_from(FAMILY.name, schedule, transform))
    except TypeError:  # an option that cannot be a key; this says which
        gate.check()
        raise
    values = x, *first_parts, *second_parts, ids, weights, *biases.values(), *second[2][::2]
    return kernel(*values, out=out, device=device, stream=stream, launcher=launcher)
