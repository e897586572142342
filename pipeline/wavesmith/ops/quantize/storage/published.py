"""Find the quantized weights of a checkpoint as its publisher saved it, and repack them for the kernels."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wavesmith.dtypes import BF16, BY_LONG_NAME, F32
from wavesmith.errors import ArgumentError, WavesmithError
from wavesmith.ops.quantize.spec import VALUE_TYPES
from wavesmith.ops.quantize.storage.folders import Model
from wavesmith.ops.quantize.storage.settings import METHODS, Claim, Settings
from wavesmith.ops.quantize.storage.stored import StoredQuantized, find_quantized
from wavesmith.ops.quantize.storage.tensor_files import Stored
from wavesmith.ops.weights.nibbles import packed, unpacked
from wavesmith.ops.weights.schemes import MIDDLE_CODE, Scheme, scheme_of

Array = NDArray[Any]
Parts = dict[str, Array]
_FLOATS, _EXPONENTS = ("F32", "F16", "BF16"), ("U8", "F8_E8M0")
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight columns lies in a word
_REPACKED_AT_ONCE = 2**22  # codes
_COMPANION = re.compile(r"(.+\.)(?:qweight|qzeros|g_idx)|(.*(?:weight|proj))_(?:packed|blocks|scales?|scale_inv)")
_OF_ACTIVATIONS = ("input_scale", "input_zero_point", "input_global_scale", "activation_scale")


@dataclass(frozen=True)
class Published:
    """Found and checked, and not read yet."""

    name: str  # of the plain weight
    scheme: Scheme
    shape: tuple[int, ...]
    dtype: str
    tensors: dict[str, Stored]  # all that belong to it
    scales_key: str
    read_parts: Callable[[], Parts]
    order: Array | None = None

    @property
    def format(self) -> str:
        return self.scheme.format

    def read(self) -> dict[str, Any]:
        """The fields of a Quantized."""
        keys = {key: getattr(self.scheme, key) for key in ("format", "block_size", "block_rows", "quantizes_x")}
        shapes = self.scheme.parts(self.shape)
        parts = {name: each.reshape(shapes[name][1]) for name, each in self.read_parts().items()}
        return {**keys, "shape": self.shape, "dtype": self.dtype, **parts}


@dataclass
class _Layer:
    """It notes which tensors have been asked for."""

    model: Model
    name: str
    used: dict[str, Stored] = field(default_factory=dict)

    def key(self, part: str) -> str:
        """A part such as _scale follows the weight's name, and one such as qzeros stands in its place."""
        return self.name + part if part[:1] in ("", "_") else self.name.removesuffix("weight") + part

    def has(self, part: str) -> bool:
        return self.key(part) in self.model.tensors

    def take(self, part: str, types: Collection[str], *shapes: Sequence[int], why: object = "") -> Stored:
        if not self.has(part):
            raise ArgumentError(f"{self.key(part)} is missing from {self.model.path}")
        stored = self.used[self.key(part)] = self.model.tensors[self.key(part)]
        if stored.slot.type_name not in types:
            raise ArgumentError(f"{self.key(part)} holds {stored.slot.type_name}, not {' or '.join(types)}")
        if shapes and stored.slot.shape not in map(tuple, shapes):
            raise ArgumentError(f"{self.key(part)} has shape {stored.slot.shape}, but {why} needs {tuple(shapes[0])}")
        return stored

    def codes(self, part: str, types: Collection[str], ranks: Collection[int] = (2, 3)) -> Stored:
        if len((stored := self.take(part, types)).slot.shape) not in ranks:
            raise ArgumentError(f"{self.key(part)} has shape {stored.slot.shape}, which is not that of weights")
        return stored

    def scheme(self, claim: Claim, k: int, **keys: Any) -> Scheme:
        size = 0 if claim.format == "int4" and claim.block_size == k and k % 32 else claim.block_size
        try:
            return scheme_of(Scheme(format=claim.format, block_size=size, quantizes_x=claim.quantizes_x, **keys))
        except WavesmithError as error:
            raise ArgumentError(f"{self.name}: {error}") from None

    def found(self, scheme: Scheme, shape: Sequence[int], scales: str, read: Callable[[], Parts]) -> Published:
        if scheme.bits == 4 and shape[-1] % 2:
            raise ArgumentError(f"{self.name} has rows of {shape[-1]}, and 4-bit weights need an even length")
        for part in filter(self.has, _OF_ACTIVATIONS):  # activations get scales of their own at each call
            self.used[self.key(part)] = self.model.tensors[self.key(part)]
        stated = BY_LONG_NAME.get(self.model.stated_dtype or "")
        dtype = scheme.scale_type if scheme.format == "int4" else stated if stated in VALUE_TYPES else BF16
        assert dtype
        return Published(self.name, scheme, tuple(shape), dtype.name, self.used, self.key(scales), read)


def _why(claim: Claim, shape: Sequence[int]) -> str:
    blocks = f"blocks of {claim.block_rows or 'all'} by {claim.block_size or 'all'}"
    return f"the config's {claim.format} in {blocks}, for weights of {tuple(shape)},"


def _grid(claim: Claim, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of the scales."""
    *stack, n, k = shape
    return *stack, -(-n // (claim.block_rows or n or 1)), -(-k // (claim.block_size or k or 1))


def _order(layer: _Layer, part: str, k: int, block_size: int) -> Array | None:
    """The columns, sorted by their groups, unless they are so already."""
    if not layer.has(part):
        return None
    groups, usual = (
        layer.take(part, ("I32", "I64"), (k,), why=f"a row of {k}").read(),
        np.arange(k) // (block_size or k),
    )
    if np.array_equal(groups, usual) or (groups == -1).all():
        return None
    if not np.array_equal(np.sort(groups), usual):
        raise ArgumentError(f"{layer.key(part)} does not put {block_size or k} columns in each group")
    return groups.argsort(kind="stable").astype(np.int32)


def _repacked(n: int, k: int, rows: Callable[[slice], Array], order: Array | None) -> Array:
    """`rows` gives a few rows of codes, from a multiple of 8."""
    data, step = np.empty((n, k // 2), np.uint8), max(1, _REPACKED_AT_ONCE // max(k, 1) // 8) * 8
    for start in range(0, n, step):
        codes = rows(slice(start, start + step))[:, :k]
        data[start : start + step] = packed(codes if order is None else codes.take(order, axis=1))
    return data


def _integers(
    layer: _Layer,
    claim: Claim,
    shape: Sequence[int],
    scales: Stored,
    zeros: Callable[[], Array] | None,
    order: Array | None,
) -> tuple[Scheme, Callable[[], Parts]]:
    """The scheme, and a reader of its zero points and its order. Zero points that are all the usual one are dropped."""
    assert scales.slot.dtype
    zeros = zeros if zeros and (zeros() != MIDDLE_CODE).any() else None
    scheme = layer.scheme(
        claim, shape[-1], scale_dtype=scales.slot.dtype.name, zeros=bool(zeros), order=order is not None
    )
    return (
        scheme,
        lambda: ({"zeros": packed(zeros().ravel())} if zeros else {}) | ({} if order is None else {"order": order}),
    )


def _awq_or_gptq(layer: _Layer, claim: Claim, is_awq: bool) -> Published:
    """Their tensors are K by N. AWQ packs codes along N and GPTQ along K, and both pack zero points along N."""
    codes = layer.codes("qweight", ["I32"], [2])
    rows, columns = codes.slot.shape
    shape = n, k = (8 * columns, rows) if is_awq else (columns, 8 * rows)
    groups, why = _grid(claim, shape)[1], _why(claim, shape)
    scales = layer.take("scales", _FLOATS, (groups, n), why=why)
    stored_zeros = layer.take("qzeros", ["I32"], (groups, -(-n // 8)), why=why)

    def along_n(words: Array) -> Array:
        found = unpacked(words)
        return (found.reshape(len(found), -1, 8)[..., _AWQ_NIBBLES].reshape(found.shape) if is_awq else found).T

    def read() -> Parts:
        words = codes.read()

        def some(rows: slice) -> Array:
            return along_n(words[:, rows.start // 8 : rows.stop // 8]) if is_awq else unpacked(words[:, rows].T)

        return {"data": _repacked(n, k, some, order), "absmax": np.ascontiguousarray(scales.read().T), **others()}

    order = _order(layer, "g_idx", k, claim.block_size or 0)
    scheme, others = _integers(
        layer, claim, shape, scales, lambda: (along_n(stored_zeros.read())[:n] + claim.zero_shift) & 15, order
    )
    return replace(layer.found(scheme, shape, "scales", read), order=order)


def _packed_integers(layer: _Layer, claim: Claim) -> Published:
    """compressed-tensors pads each row to whole words, and packs zero points along N."""
    codes = layer.codes("_packed", ["I32"])
    stated = layer.take("_shape", ("I64", "I32"), (len(codes.slot.shape),), why=f"{layer.key('_packed')}")
    *stack, n, k = shape = stated.read().tolist()
    layer.take(
        "_packed",
        ["I32"],
        (*stack, n, -(-k // 8)),
        why=f"4-bit weights of {tuple(shape)}, as {layer.key('_shape')} has it,",
    )
    if claim.block_size is None:
        claim = replace(claim, block_size=k // max(1, *layer.take("_scale", _FLOATS).slot.shape[-1:], 1))
    grid, why = _grid(claim, shape), _why(claim, shape)
    scales, zeros = layer.take("_scale", _FLOATS, grid, *[(1,), ()] * (claim.block_rows == 0), why=why), None
    if claim.has_zeros or (claim.has_zeros is None and layer.has("_zero_point")):
        stored = layer.take("_zero_point", ["I32"], (*stack, -(-n // 8), grid[-1]), why=why)
        zeros = lambda: unpacked(stored.read().swapaxes(-1, -2)).swapaxes(-1, -2)[..., :n, :]  # noqa: E731
    elif layer.has("_zero_point"):
        _require_zero(layer)
    order = None if stack else _order(layer, "_g_idx", k, claim.block_size or 0)
    scheme, others = _integers(layer, claim, shape, scales, zeros, order)

    def read() -> Parts:
        data = codes.raw().reshape(math.prod(stack) * n, 4 * codes.slot.shape[-1])
        if k % 8 or order is not None:
            data = _repacked(len(data), k, partial(lambda held, rows: unpacked(held[rows]), data), order)
        return {"data": data, "absmax": _for_each_row(scales.read(), shape, grid[-1]), **others()}

    return replace(layer.found(scheme, shape, "_scale", read), order=order)


def _require_zero(layer: _Layer) -> None:
    stored = layer.used[layer.key("_zero_point")] = layer.model.tensors[layer.key("_zero_point")]
    if stored.raw().any():
        raise ArgumentError(f"{layer.key('_zero_point')} is not zero, but the config's scheme has no zero points")


def _for_each_row(scales: Array, shape: Sequence[int], blocks: int = 1) -> Array:
    """From one for the tensor, for each matrix of it, or for each row already."""
    *stack, n, _ = shape
    each = scales.reshape(*stack, -1, blocks) if scales.size > 1 else scales.reshape(1)
    return np.array(np.broadcast_to(each, (*stack, n, blocks)), order="C")


def _fp8(layer: _Layer, claim: Claim) -> Published:
    codes, part = layer.codes("", ["F8_E4M3"]), "_scale_inv" if layer.has("_scale_inv") else "_scale"
    *stack, n, k = shape = codes.slot.shape
    if not layer.has(part):
        raise ArgumentError(f"{layer.name} has no scale: {layer.key('_scale')} or {layer.key('_scale_inv')} is missing")
    shapes = [_grid(claim, shape)] * bool(claim.block_rows)
    shapes += [(*stack, n, 1), (*stack, n)] * (claim.block_rows in (None, 1) and not claim.block_size)
    shapes += [(*stack, 1), (*stack, 1, 1), tuple(stack), (1,), ()] * (not claim.block_rows)
    scales = layer.take(part, (*_FLOATS, *_EXPONENTS), *shapes, why=_why(claim, shape))
    if layer.has("_zero_point"):
        _require_zero(layer)
    dtype = scales.slot.dtype if scales.slot.type_name in _FLOATS else F32
    assert dtype
    scheme = layer.scheme(claim, k, scale_dtype=dtype.name, block_rows=claim.block_rows or 1)

    def read() -> Parts:
        values = (
            scales.read()
            if scales.slot.type_name in _FLOATS
            else np.ldexp(np.float32(1), scales.raw().astype(int) - 127)
        )
        return {"data": codes.raw(), "absmax": values if claim.block_rows else _for_each_row(values, shape)}

    return layer.found(scheme, shape, part, read)


def _small_floats(layer: _Layer, claim: Claim) -> Published:
    """MXFP4, MXFP8 and NVFP4. gpt-oss gives each block an axis of its own."""
    if layer.has("_blocks"):
        codes, part = layer.codes("_blocks", ["U8"], (3, 4)), "_scales"
        *leading, blocks, _ = codes.slot.shape
        layer.take("_blocks", ["U8"], (*leading, blocks, 16), why="MXFP4")
        shape = *leading, 32 * blocks
    else:
        codes, part = layer.codes(*(("", ["F8_E4M3"]) if claim.format == "mxfp8" else ("_packed", ["U8"]))), "_scale"
        shape = *codes.slot.shape[:-1], codes.slot.shape[-1] * (1 if claim.format == "mxfp8" else 2)
    is_nvfp4 = claim.format == "nvfp4"
    scales = layer.take(part, ["F8_E4M3"] if is_nvfp4 else _EXPONENTS, _grid(claim, shape), why=_why(claim, shape))
    if not is_nvfp4 and shape[-1] % 32:
        raise ArgumentError(f"{layer.name} has rows of {shape[-1]}, which is not whole blocks of 32")
    divisor = (
        layer.take("_global_scale", _FLOATS, (1,), (), shape[:-2], (*shape[:-2], 1), why="NVFP4") if is_nvfp4 else None
    )

    def read() -> Parts:
        more = {"global_scale": _for_each_row(divisor.read().astype(np.float32), shape)} if divisor else {}
        return {"data": codes.raw(), "absmax": scales.raw(), **more}

    return layer.found(layer.scheme(claim, shape[-1]), shape, part, read)


def _layer_of(model: Model, name: str, settings: Settings) -> Published:
    """By the first claim that it fits. If none does, the error is that of the claim which got furthest."""
    failures: list[tuple[int, ArgumentError]] = []
    layer = _Layer(model, name)
    if any(map(layer.has, ("qweight", "qzeros", "g_idx"))) != (settings.method in ("awq", "gptq")):
        said = f"says {settings.method}" if settings.method else "is needed to read it"
        raise ArgumentError(f"{name} is not stored as its config has it: the {model.path} config {said}")
    is_gpt_oss = layer.has("_blocks") or layer.has("_scales")
    for claim in [Claim("mxfp4", 32)] if is_gpt_oss else settings.claims(name.removesuffix(".weight")):
        layer = _Layer(model, name)
        try:
            if is_gpt_oss:
                layer.take("_blocks", ["U8"])
            if settings.method in ("awq", "gptq"):
                return _awq_or_gptq(layer, claim, settings.method == "awq")
            return {"int4": _packed_integers, "fp8_block": _fp8}.get(claim.format, _small_floats)(layer, claim)
        except ArgumentError as error:
            failures.append((len(layer.used), error))
    raise (
        max(failures, key=lambda each: each[0])[1]
        if failures
        else ArgumentError(f"the config has no scheme for {name}")
    )


def _find_published(model: Model, settings: Settings) -> dict[str, Published]:
    """By the name that each weight had before it was quantized."""
    if settings.method not in ("", *METHODS):
        return {}
    names: dict[str, None] = {}
    for key, stored in model.tensors.items():
        if found := _COMPANION.fullmatch(key):
            name = found[2] or found[1] + "weight"
            plain = model.tensors.get(name)
            # With no config, a name may just happen to look like a scale's.
            if settings.method or not plain or plain.slot.type_name not in _FLOATS:
                names[name] = None
        elif settings.method and stored.slot.type_name == "F8_E4M3" and key.endswith(("weight", "proj")):
            names[key] = None
    return {name: _layer_of(model, name, settings) for name in names}


def find_all(model: Model, settings: Settings | None = None) -> dict[str, Published | StoredQuantized]:
    """With those that describe themselves."""
    return {**_find_published(model, settings or Settings.of(model)), **find_quantized(model.tensors)}
