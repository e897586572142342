"""Write a kernel's stored formulas and plans as C. docs/c-launcher.md describes what comes of it."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from wavesmith.bundle.formula import LEAVES, TURN, UNITS
from wavesmith.bundle.manifest import VMFB, Bundle, Kernel, Parameter, Word
from wavesmith.bundle.plan import Plan
from wavesmith.bundle.scalars import Passed
from wavesmith.codegen.templates import render
from wavesmith.dtypes import DTYPES
from wavesmith.errors import BundleError
from wavesmith.files import shipped
from wavesmith.runtime.signature import names_of
from wavesmith.targets import find_target

_SUPPORT = "wavesmith_launcher.h"
_MOST_EMBEDDED, _MOST_AXES = 2**26, 16
_SCALARS = {"f64": "double", "f32": "float", "bool": "int", "u64": "uint64_t"}
_SPREADS = {"row": "0, 0, 1", "column": "dim_m, 1, 0", "item": "0, 0, 0"}


class NoLauncher(Exception):
    """It says why, unless the kernel's plan has done so."""


class _Declared(NamedTuple):
    type: str
    name: str
    remark: str = ""

    @property
    def text(self) -> str:
        return self.type + " " * (self.type[-1] != "*") + self.name


def _identifier(text: str) -> str:
    """All of the user's text that reaches the C passes through here."""
    return re.sub(r"\W", "_", text, flags=re.ASCII)


def _c(part: Any, prefix: str = "ws_") -> str:
    match part:
        case Word():
            return _c(part.formula)
        case Passed():
            return f"ws_as_{_identifier(part.dtype)}({_c(part.formula, 'ws_scalar_')})"
        case int() | float() if prefix != "ws_":
            return f"{part.hex() if isinstance(part, float) else f'{part:d}.0'}L"
        case int():
            return str(int(part)) if abs(part) < 2**31 else f"(int64_t)UINT64_C({part % 2**64})"
        case ["argument", str(name)]:
            return {UNITS: "c->units", TURN: "turn"}[name]
        case ["scalar", int(position)]:
            return f"v[{position}].number"
        case [name, *place] if name in LEAVES:
            return f"ws_{name}(v + {', '.join(map(_c, place))})"
    return f"{prefix}{_identifier(part[0])}(c, {', '.join(_c(each, prefix) for each in part[1:])})"


class _Signature:
    """The function's parameters, and how they become the views that the kernel's fold would give."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._arrays, self._sizes = kernel, list[_Declared](), dict[str, str]()
        self._spreads = kernel.definition.get("broadcast", {})
        views = {n: self._view(n, each) for n, each in enumerate(kernel.parameters) if not each.is_storage}
        self.views = sorted(views.items(), key=lambda each: "v + " in each[1])  # a formula reads the others
        self.declared = self._arrays + [_Declared("int64_t", name) for name in self._sizes.values()]
        self.declared += [_Declared("const void *", "weights")] * (kernel.family == "program")

    def _unique(self, name: str) -> str:
        taken = {*self._sizes.values(), *(each.name for each in self._arrays)}
        return next(each for n in itertools.count() if (each := _identifier(name) + "_" * n) not in taken)

    def _size(self, size: Any) -> str:
        if isinstance(size, str):
            return self._sizes.get(size) or self._sizes.setdefault(size, self._unique(f"dim_{size}"))
        return _c(size)

    def _shape(self, position: int, parameter: Parameter) -> tuple[list[Any], str]:
        """Its sizes, and its strides if it is not dense."""
        kernel, role = self._kernel, parameter.role
        if kernel.fold == "broadcast":
            kind = "item" if parameter.shape == () else self._spreads.get(parameter.name)
            if not {"row", "column"} & set(self._spreads.values()):
                return ["n"], "0" * (kind == "item")
            return ["rows", "columns"], {"row": "0, 1", "column": "1, 0", "item": "0, 0"}.get(kind or "", "")
        if kernel.fold == "rows":
            kind = (
                "item" if parameter.shape == () else "column" if role == "column" else self._spreads.get(parameter.name)
            )
            if role == "table":
                return [f"entries_{parameter.name}", "rows", "columns"], "dim_columns, 0, 1"
            return ["rows", "columns"], {"row": "0, 1", "column": "1, 0", "item": "0, 0"}.get(kind or "", "")
        if parameter.shape is not None:
            return ["room", *parameter.shape[1:]] if role == "room" else list(parameter.shape), ""
        if kernel.fold == "flat":
            axes = kernel.definition.get("axes", 1)
            return ["n"] if axes == 1 else [f"n{axis}" for axis in range(axes)], ""
        sizes: list[Any] = [["argument", n] for n, each in enumerate(kernel.inputs) if each.is_size]
        batches, n, k = 1 if sizes else "batches", (sizes or ["n"])[0], "k" if position < 2 else "blocks"
        return [batches, *{"a": ("m", k), "b": (k, n), "w": (n, k)}.get(role, ("m", n))], _SPREADS.get(role, "")

    def _view(self, position: int, parameter: Parameter) -> str:
        is_result, fold = position >= len(self._kernel.inputs), self._kernel.fold
        name = self._unique(
            re.sub(r"[][]", "", names_of(self._kernel)[position]) if is_result else f"in_{parameter.name}"
        )
        if parameter.is_scalar:
            kind = _SCALARS.get(parameter.dtype) or ("int32_t" if parameter.dtype == "i32" else "int64_t")
            self._arrays.append(_Declared(kind, name))
            return f".number = {'!!' * (kind == 'int')}{name}"
        shape, strides = self._shape(position, parameter)
        if len(shape) > _MOST_AXES:
            raise NoLauncher(f"an array has more than {_MOST_AXES} dimensions")
        sizes, is_written = list(map(self._size, shape)), is_result or _is_written(parameter)
        steps = strides.split(", ") if strides else ["1"] * len(sizes)
        shown = ["..." if "(" in size else size for size, step in zip(sizes, steps, strict=True) if step != "0"]
        self._arrays.append(
            _Declared(f"{'const ' * (not is_written)}void *", name, f"{parameter.dtype}[{', '.join(shown)}]")
        )
        strides = f"(const int64_t[]){{{strides}}}" if strides else "NULL"
        if parameter.role in ("a", "b", "w"):
            strides = self._unique(f"{name}_strides")
            self._arrays.append(_Declared("const int64_t *", strides, "three, in elements; null if it is dense"))
        item, listed = DTYPES[parameter.dtype].size, f"(const int64_t[]){{{', '.join(sizes) or 0}}}"
        view = f"ws_array(c, (uintptr_t){name}, {item}, {len(sizes)}, {listed}, {strides})"
        if fold == "rows":
            view = f"ws_rows({view}, {int(parameter.role == 'column')})"
        elif parameter.shape is None and fold != "broadcast":
            view = (
                f"ws_matrix(c, {view}, {int(parameter.role == 'b')})" if fold == "matrix" else f"ws_flattened({view})"
            )
        return f" = {view}"


def _is_written(parameter: Parameter) -> bool:
    return parameter.is_updated or parameter.result is not None


def _pairs(kernel: Kernel) -> Iterator[tuple[int, int, bool]]:
    """Arrays that must not overlap, and whether they may be the very same."""
    arrays = [(n, each) for n, each in enumerate(kernel.parameters) if not each.is_scalar and not each.is_storage]
    for (first, one), (second, other) in itertools.combinations(arrays, 2):
        if second >= len(kernel.inputs) or _is_written(one) or _is_written(other):
            yield first, second, one.name in other.reads or one.result == second - len(kernel.inputs)


def _words(data: bytes) -> str:
    """Aligned for the driver, and ending in the zero that PTX needs."""
    words = [f"{word:#x}," for word in np.frombuffer(data + bytes(8 - len(data) % 8), "<u8").tolist()]
    return "\n".join("".join(words[start : start + 6]) for start in range(0, len(words), 6))


def write(bundle: Bundle, kernel: Kernel, target: str, files: dict[str, bytes]) -> str:
    """Add its header and its source to `files`, and give the source's name."""
    variants, name = bundle.on(target, kernel.variants), _identifier(kernel.name)
    if kernel.fold == "rows":  # a dense array's rows are never side by side
        variants = [each for each in variants if each.row_multiple == 1]
    functions, dispatches, blobs = dict[Any, Any](), dict[Any, Any](), dict[bytes, int]()
    for module, call in ((bundle.module(variant.module), call) for variant in variants for call in variant.calls):
        if not (plan := module.functions[call.function].plan):
            raise NoLauncher
        functions[module.name, call.function] = module, len(call.arguments), plan
        launched = {getattr(step, "dispatch", "") for step in (*plan.steps, *module.setup)}
        for each in (each for each in module.dispatches if each.name in launched):
            described = {
                "number": len(dispatches),
                "blob": blobs.setdefault(bundle.code_object(module, each.code_object), len(blobs)),
                "symbol": re.sub(
                    rb"\W", lambda found: b"\\%03o" % found[0][0], (each.symbol or each.name).encode()
                ).decode(),
            }
            dispatches.setdefault(
                (module.name, each.name), described | {"block": each.block, "shared_bytes": each.shared_bytes}
            )
    if sum(length for _, length in module.constants) > _MOST_EMBEDDED:
        raise NoLauncher(f"it holds more than {_MOST_EMBEDDED:,} bytes of weights; have it load them by name")
    named, sources = [each.name for each in module.parameters], []
    for weight in module.weights:
        if weight.constant is not None:
            start, length = module.constants[weight.constant]
            sources.append(
                f"blob{blobs.setdefault(bundle.files[module.name + VMFB][start : start + length], len(blobs))}"
            )
        else:
            sources.append(weight.parameter and f"parameters[{named.index(weight.parameter)}]")

    def result_in(plan: Plan, buffer: int) -> int | None:
        held = [n for n, each in enumerate(plan.results) if each.place.buffer == buffer]
        return held[0] if len(held) == 1 and plan.results[held[0]].place.offset == 0 else None

    signature = _Signature(kernel)
    shared = {"name": name, "declared": signature.declared, "has_weights": kernel.family == "program"}
    shared["named"] = list(map(_identifier, named))
    if (source := f"{name}.{target}.c") in files or f"{name}.h" == _SUPPORT:
        raise BundleError(f"two files would both be named {name}; rename the kernel {kernel.name}")
    files[_SUPPORT] = shipped(f"launcher/{_SUPPORT}").read_bytes()
    files[f"{name}.h"] = render("kernel.h", **shared).encode()
    files[source] = render(
        "kernel.c",
        **shared,
        c=_c,
        listed=lambda formulas: ", ".join(map(_c, formulas)) or "0",
        identifier=_identifier,
        kernel=kernel,
        target=find_target(target),
        variants=variants,
        groups=[each.group for each in variants],
        functions=functions,
        dispatches=dispatches,
        blobs=list(map(_words, blobs)),
        first=module,
        weights=list(zip(module.weights, sources, strict=True)),
        weight_starts=list(
            itertools.accumulate((each.length + -each.length % 256 for each in module.weights), initial=0)
        ),
        views=signature.views,
        pairs=list(_pairs(kernel)),
        result_in=result_in,
    ).encode()
    return source
