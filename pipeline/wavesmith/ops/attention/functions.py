"""ws.attention and ws.paged_attention."""

import math
import numbers
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from msgspec import structs

from wavesmith.bundle.formula import holds
from wavesmith.dtypes import DType, find_dtype
from wavesmith.errors import ArgumentError
from wavesmith.jit import Compiling, precompilable
from wavesmith.ops.attention.family import FAMILY
from wavesmith.ops.attention.spec import LONGEST, PAGED, PLAIN, Definition, Spec, check_size, usual_scale
from wavesmith.ops.attention.variants import views
from wavesmith.ops.quantize.kernels import described
from wavesmith.runtime.binding import Given
from wavesmith.runtime.folds import placed
from wavesmith.runtime.kernel import Runnable
from wavesmith.runtime.signature import Checked
from wavesmith.runtime.views import View
from wavesmith.schedules import Overrides, ScheduleOption, TransformOption, overrides_from
from wavesmith.targets import Target

_SCALARS = ("window", "scale", "v_scale")


class _Options(NamedTuple):
    causal: bool
    softcap: float | None
    score: str | None
    lse: bool


def _spec(op: str, options: _Options, names: Sequence[str], given: Sequence[Given], out: tuple[DType, ...]) -> Spec:
    arrays = {name: each for name, each in zip(names, given, strict=True) if isinstance(each, View)}
    for name in (name for name in names if name not in arrays and name not in _SCALARS):
        raise ArgumentError(f"{name} must be an array, not a number")
    for name in (name for name in "qkv" if len(arrays[name].shape) != 4):
        axes = "pages, heads, page size" if op == PAGED and name != "q" else "batch, heads, length"
        raise ArgumentError(f"{name} must be [{axes}, size], and its shape is {arrays[name].shape}")
    q, k, v = (arrays[name] for name in "qkv")
    check_size("v", v.shape[3])
    keys: dict[str, Any] = {
        key: arrays[key].dtype.name for key in ("mask", "sinks", "lengths", "table") if key in arrays
    }
    keys |= {"ends": arrays["query_ends"].dtype.name} if "query_ends" in arrays else {}
    keys |= {"mask_rank": len(arrays["mask"].shape)} if "mask" in arrays else {}
    keys |= {"page_size": k.shape[2], "cache": k.dtype.name} if op == PAGED else {}
    keys |= {"size": q.shape[3], "v_size": v.shape[3], "window": "window" in names}
    return Spec.of(op, Definition(dtype=q.dtype.name, **keys, **options._asdict()))


@lru_cache(1024)
def _kernel(op: str, options: _Options, names: tuple[str, ...], overrides: Overrides) -> Runnable:
    sizes = ["window"] * ("window" in names)
    return Runnable(Compiling(FAMILY, op, names, partial(_spec, op, options, names), overrides, sizes))


def _finite(name: str, number: Any) -> float:
    if isinstance(number, bool) or not isinstance(number, numbers.Real) or not math.isfinite(number):
        raise ArgumentError(f"{name} must be a finite number, not {number!r:.40}")
    return float(number)


def _scale(scale: Any, q: Any) -> float:
    return usual_scale(max(1, (1, *described("q", q).shape)[-1])) if scale is None else _finite("scale", scale)


def _window(window: Any) -> int | None:
    if window is not None and (isinstance(window, bool) or not isinstance(window, numbers.Integral) or window < 1):
        raise ArgumentError(f"window must be a number of keys, at least 1, not {window!r:.40}")
    return None if window is None else min(int(window), LONGEST)


def _call(op: str, inputs: Mapping[str, Any], options: _Options, overrides: Overrides, **how: Any) -> Any:
    if not isinstance(options.score, str | None):
        raise ArgumentError(
            f'score must be an expression such as "score - abs(q_idx - kv_idx)", not {options.score!r:.40}'
        )
    softcap = None if options.softcap is None else _finite("softcap", options.softcap)
    given = {name: each for name, each in inputs.items() if each is not None or name in ("q", "k", "v")}
    return _kernel(op, options._replace(softcap=softcap), tuple(given), overrides)(*given.values(), **how)


def check_views(arrays: Mapping[str, View], out: View, target: Target, causal: bool, scale: Any) -> None:
    """Raises unless `attention` takes these without a copy. It compiles nothing."""
    given: list[Given] = [*arrays.values(), _finite("scale", scale)]
    spec = _spec(PLAIN, _Options(causal, None, None, False), [*arrays, "scale"], given, ())
    Checked(structs.replace(spec.signature, name=PLAIN), [*given, out])
    if not all(holds(each, list(map(placed, [*given, out]))) for each in views(spec, target)):
        raise ArgumentError(f"each head's elements must be consecutive{' and aligned' * target.needs_aligned_vectors}")


@precompilable
def attention(
    q: Any,
    k: Any,
    v: Any,
    causal: bool = False,
    scale: float | None = None,
    *,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    mask: Any = None,
    score: str | None = None,
    lengths: Any = None,
    query_ends: Any = None,
    key_ends: Any = None,
    return_lse: bool = False,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
    launcher: str | None = None,
    schedule: ScheduleOption = None,
    transform: TransformOption = None,
) -> Any:
    """`softmax(q @ k.mT * scale) @ v` on [batch, heads, length, size]. See docs/attention.md."""
    if key_ends is not None and query_ends is None:
        raise ArgumentError("key_ends needs query_ends")
    inputs = {"q": q, "k": k, "v": v, "lengths": lengths, "query_ends": query_ends}
    inputs |= {"key_ends": query_ends if key_ends is None else key_ends, "mask": mask, "sinks": sinks}
    inputs |= {"window": _window(window), "scale": _scale(scale, q)}
    options = _Options(bool(causal), softcap, score, bool(return_lse))
    overrides = overrides_from(FAMILY.name, schedule, transform)
    return _call(PLAIN, inputs, options, overrides, out=out, device=device, stream=stream, launcher=launcher)


@precompilable
def paged_attention(
    q: Any,
    k: Any,
    v: Any,
    table: Any,
    lengths: Any,
    causal: bool = True,
    scale: float | None = None,
    *,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    mask: Any = None,
    score: str | None = None,
    query_ends: Any = None,
    return_lse: bool = False,
    out: Any = None,
    device: Any = None,
    stream: Any = None,
    launcher: str | None = None,
    schedule: ScheduleOption = None,
    transform: TransformOption = None,
) -> Any:
    """Attention to a cache of [pages, heads, page size, size]. A row of `table` lists one sequence's pages."""
    if table is None or lengths is None:
        raise ArgumentError("paged_attention needs a table and lengths")
    is_fp8, factors = (
        find_dtype(str(described("k", k).dtype)).is_fp8,
        (_finite("k_scale", k_scale), _finite("v_scale", v_scale)),
    )
    if not is_fp8 and factors != (1, 1):
        raise ArgumentError("k_scale and v_scale are for an fp8 cache")
    inputs = {"q": q, "k": k, "v": v, "table": table, "lengths": lengths, "query_ends": query_ends, "mask": mask}
    inputs |= {"sinks": sinks, "window": _window(window), "scale": _scale(scale, q) * factors[0]}
    inputs |= {"v_scale": factors[1] if is_fp8 else None}
    options = _Options(bool(causal), softcap, score, bool(return_lse))
    overrides = overrides_from(FAMILY.name, schedule, transform)
    return _call(PAGED, inputs, options, overrides, out=out, device=device, stream=stream, launcher=launcher)
