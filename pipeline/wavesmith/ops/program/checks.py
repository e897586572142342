"""Check users' own MLIR files against stock IREE on the CPU."""

import math
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import ml_dtypes
import numpy as np

from wavesmith.bundle.formula import Formula, Placed
from wavesmith.bundle.manifest import PAYLOAD, Bundle, Kernel, Parameter, Use
from wavesmith.compiler import iree
from wavesmith.compiler.build import Source
from wavesmith.dtypes import DTYPES, Kind
from wavesmith.errors import CompileError, DeviceError
from wavesmith.ops.checking import CannotVerify, Mismatch, Trial
from wavesmith.ops.program.family import FAMILY, STOCK
from wavesmith.runtime.loading import Kernels
from wavesmith.runtime.signature import spell_requirement, unmet_requirement
from wavesmith.runtime.weights import Parameters
from wavesmith.schedules import NO_OVERRIDES
from wavesmith.targets import TARGETS

_ELEMENTS = 2**17  # in the largest array of the largest case: past a few workgroups, and quick to simulate
_SCALARS = {Kind.FLOAT: 1.5, Kind.INT: 1, Kind.BOOL: True}


@lru_cache(maxsize=1)
def _stock(payload: bytes) -> Bundle:
    return FAMILY.build(
        "stock", Source("the stored payload", payload), TARGETS["cpu"], NO_OVERRIDES, iree.Options(), [STOCK]
    )


def _reference(bundle: Bundle, kernel: Kernel, parameters: Parameters | None) -> tuple[Kernel, Callable[..., Any]]:
    """The same function as the CPU runs it under IREE's own schedules. Each has its own state, if it keeps any."""
    payload = bundle.files.get(kernel.variants[0].module + PAYLOAD)
    if payload is None or not iree.find_compiler():
        raise CannotVerify("a program is compared with stock IREE, which needs its source and the compiler")
    with _blaming_the_reference():
        stock = _stock(payload)
    twin = next(each for each in stock.manifest.kernels if each.definition == kernel.definition)
    program = Kernels(stock, parameters=made_up_parameters(bundle) if parameters is None else parameters)[twin.name]
    return twin, _blaming_the_reference()(program)


@contextmanager
def _blaming_the_reference() -> Iterator[None]:
    try:
        yield
    except (CompileError, DeviceError) as error:
        cause = str(error).partition("\n")[0]
        raise CannotVerify(
            f"its reference, stock IREE on the CPU, fails ({cause}); pass --input and --expected"
        ) from None


def verify(trial: Trial) -> Iterator[str]:
    """Its call must have been loaded with the given parameters, or else with `made_up_parameters`."""
    bundle, kernel, call, random, _, given = trial
    tolerance = given.tolerance or _tolerance(bundle, kernel)
    if given.inputs is not None and given.expected is not None:
        yield "the given arrays"
        results = _outcome(kernel, call, given.inputs)
        for parameter, wanted in zip(kernel.outputs, given.expected, strict=True):
            _compare(parameter, results[parameter], wanted, wanted, tolerance, "the expected array")
        return
    (twin, reference), (_, nudged_reference) = (_reference(bundle, kernel, given.parameters) for _ in range(2))
    has_numbers = False
    for name, inputs in _cases(twin, random) if given.inputs is None else [("the given arrays", given.inputs)]:
        yield name
        results, expected = _outcome(kernel, call, inputs), _outcome(kernel, reference, inputs)
        nudged = (
            expected if given.tolerance else _outcome(kernel, nudged_reference, [_nudge(random, x) for x in inputs])
        )
        for parameter, wanted in expected.items():
            _compare(parameter, results[parameter], wanted, nudged[parameter], tolerance, "stock IREE on the CPU")
            has_numbers |= bool(np.isfinite(wanted.astype(np.float64)).any())
    if not has_numbers:
        raise CannotVerify("on these inputs it gives no finite number to compare; pass others with --input")


def _outcome(kernel: Kernel, call: Callable[..., Any], inputs: Sequence[Any]) -> dict[Parameter, Any]:
    """The results, and the arguments that it changes."""
    copies = [each.copy() if isinstance(each, np.ndarray) else each for each in inputs]
    returned = call(*copies)
    results = zip(kernel.outputs, returned if isinstance(returned, tuple) else (returned,), strict=True)
    changed = [pair for pair in zip(kernel.passed, copies, strict=True) if pair[0].is_updated]
    return {parameter: np.asarray(array) for parameter, array in (*results, *changed)}


def _cases(kernel: Kernel, random: np.random.Generator) -> Iterator[tuple[str, list[Any]]]:
    largest = 4099
    for shape in (parameter.shape or () for parameter in (*kernel.inputs, *kernel.outputs)):
        fixed = [size for size in shape if isinstance(size, int)]
        if count := len(shape) - len(fixed):
            largest = min(largest, max(5, int((_ELEMENTS / max(1, math.prod(fixed))) ** (1 / count)) + 3))
    cases = {
        str(sizes): sizes for size in (1, largest // 4 + 2, largest) for sizes in [sizes_near(kernel, size, random)]
    }
    for sizes in cases.values():
        name = ", ".join(f"{name} = {size}" for name, size in sizes.items()) or "its fixed shapes"
        yield name, sample_inputs(kernel, sizes, random)
    for kind, (applies, draw) in _EXTREMES.items():
        if any(map(applies, arrays := [each for each in kernel.passed if not each.is_scalar])):
            usual = zip(kernel.passed, sample_inputs(kernel, sizes, random), strict=True)
            yield kind, [draw(random, x) if each in arrays and applies(each) else x for each, x in usual]


def _any_integers(random: np.random.Generator, like: Any) -> Any:
    limits = np.iinfo(like.dtype)
    anything = random.integers(limits.min, limits.max, like.shape, like.dtype, endpoint=True)
    return np.asarray(
        anything >> (random.integers(limits.bits, size=like.shape) * _coin(random, like)).astype(like.dtype)
    )


def _coin(random: np.random.Generator, like: Any) -> Any:
    return random.integers(2, size=like.shape)


def _large_angles(random: np.random.Generator, like: Any) -> Any:
    largest = min(1e10, float(ml_dtypes.finfo(like.dtype).max) / 16)
    return np.asarray(like * largest ** random.random(like.shape)).astype(like.dtype)


def _is_float_for(use: Use, parameter: Parameter) -> bool:
    return DTYPES[parameter.dtype].kind == Kind.FLOAT and use in parameter.uses and "index" not in parameter.uses


def _may_be_any_integer(parameter: Parameter) -> bool:
    return DTYPES[parameter.dtype].kind == Kind.INT and "index" not in parameter.uses


# Each is one more case: which inputs it is about, and what takes the place of their usual values.
_EXTREMES: dict[str, tuple[Callable[[Parameter], bool], Callable[[np.random.Generator, Any], Any]]] = {
    "integers of any size": (_may_be_any_integer, _any_integers),
    "large angles": (partial(_is_float_for, "angle"), _large_angles),
    "whole powers": (
        partial(_is_float_for, "power"),
        lambda _, x: np.asarray(np.ceil(abs(x) * 2) * np.sign(x), x.dtype),
    ),
}


def _shape(parameter: Parameter, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(n if isinstance(n, int) else sizes[str(n)] for n in parameter.shape or ())


def unmet_by(kernel: Kernel, sizes: Mapping[str, int]) -> Formula | None:
    return unmet_requirement(kernel, [1 if p.is_scalar else Placed(_shape(p, sizes)) for p in kernel.inputs])


def sizes_near(kernel: Kernel, size: int, random: np.random.Generator) -> dict[str, int]:
    """Dynamic sizes that the program accepts. They differ from each other where they may."""
    names = sorted({each for parameter in kernel.passed for each in parameter.shape or () if isinstance(each, str)})
    sizes = {name: size + 2 * number for number, name in enumerate(names)}
    numbers = {int(text) for text in re.findall(r"\d+", str(kernel.requires)) if 0 < int(text) <= 4096}
    for attempt in range(5000):
        if (unmet := unmet_by(kernel, sizes)) is None:
            return sizes
        # Start from small sizes, and derive some from the others and from the numbers that the program names.
        start = size if attempt < 500 else 1
        sizes = {name: start + int(random.integers(8)) for name in names}
        for name in (name for name in names if random.random() < 0.5):
            a, b = (int(each) for each in random.choice([*sizes.values(), *numbers], 2))
            sizes[name] = min(2**16, max(1, int(random.choice([a, a + b, a - b, a * b, -(-size // a) * a]))))
    assert unmet is not None
    raise CannotVerify(
        f"no sizes were found for which {spell_requirement(kernel, unmet):.100}; pass arrays with --input"
    )


def sample_inputs(kernel: Kernel, sizes: Mapping[str, int], random: np.random.Generator) -> list[Any]:
    return [
        _SCALARS[DTYPES[each.dtype].kind] if each.is_scalar else _random_array(random, each, _shape(each, sizes), 0, 1)
        for each in kernel.passed
    ]


def made_up_parameters(bundle: Bundle) -> dict[str, Any]:
    """Weights of the usual size, the same each time. A vector may be a variance, so it is positive."""
    made = {}
    for parameter in (parameter for module in bundle.manifest.modules for parameter in module.parameters):
        random = np.random.default_rng(zlib.crc32(parameter.name.encode()))
        shape = _shape(parameter, {})
        mean, spread = (0, max(1, math.prod(shape[1:])) ** -0.5) if len(shape) > 1 else (1, 0.1)
        usual = _random_array(random, parameter, shape, mean, spread)
        made[parameter.name] = _any_integers(random, usual) if _may_be_any_integer(parameter) else usual
    return made


def _random_array(
    random: np.random.Generator, parameter: Parameter, shape: tuple[int, ...], mean: float, spread: float
) -> Any:
    dtype = DTYPES[parameter.dtype]
    # An integer may be an index or a divisor, so keep it small and positive.
    whole = random.integers(1, 3, shape) if dtype.kind == Kind.INT else random.integers(0, 2, shape)
    return np.asarray(random.normal(mean, spread, shape) if dtype.kind == Kind.FLOAT else whole).astype(dtype.numpy)


def _nudge(random: np.random.Generator, value: Any) -> Any:
    """Moves each float by about its last bit."""
    if not isinstance(value, np.ndarray) or value.dtype.name not in ("bfloat16", "float16", "float32", "float64"):
        return value
    step = float(ml_dtypes.finfo(value.dtype).eps) * random.integers(-1, 2, value.shape)
    return np.asarray(value.astype(np.float64) * (1 + step)).astype(value.dtype)


def _tolerance(bundle: Bundle, kernel: Kernel) -> float:
    """By the narrowest float that it computes in, which IREE puts in its dispatches' names."""
    function = bundle.module(kernel.variants[0].module).functions[kernel.definition["function"]]
    names = " ".join([*(each.dtype for each in kernel.parameters), *function.dispatches])
    narrow = [float(ml_dtypes.finfo(DTYPES[name].numpy).eps) for name in re.findall(r"b?f16", names)]
    return max(1e-5, 4 * max(narrow, default=0))


def _compare(parameter: Parameter, result: Any, wanted: Any, nudged: Any, tolerance: float, source: str) -> None:
    dtype = DTYPES[parameter.dtype]
    if result.shape != wanted.shape:
        raise Mismatch(f"{parameter.name} has shape {result.shape}, and {source} has {wanted.shape}")
    if dtype.kind == Kind.FLOAT:
        result, wanted, nudged = (each.astype(np.float64) for each in (result, wanted, nudged))
        # Sums may be taken in another order, so errors go by the size of the whole result. A program that magnifies
        # the last bit of its inputs may magnify its own rounding as much.
        finite = np.isfinite(wanted) & np.isfinite(nudged)
        scale = np.abs(wanted[finite]).mean() if finite.any() else 0
        noise = np.quantile(np.abs(wanted[finite] - nudged[finite]), 0.99) if finite.any() else 0
        tolerance = max(tolerance, float(ml_dtypes.finfo(dtype.numpy).eps))
        agrees = np.isclose(result, wanted, tolerance, tolerance * scale + 2 * noise, equal_nan=True)
    else:
        agrees = result == wanted
    if not agrees.all():
        first = tuple(map(int, np.argwhere(np.atleast_1d(~agrees))[0]))[: result.ndim]
        raise Mismatch(
            f"{parameter.name} differs from {source} in {np.sum(~agrees):,} of {agrees.size:,} elements;"
            f" at {list(first)} it is {result[first]:.6g}, not {wanted[first]:.6g}"
        )
