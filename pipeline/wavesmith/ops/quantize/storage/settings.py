"""What a checkpoint's config says of its quantized layers, in each publisher's words."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from wavesmith.errors import ArgumentError
from wavesmith.ops.quantize.storage.folders import Model, read_json

KEY = "quantization_config"
COMPRESSED_TENSORS = "compressed-tensors"
METHODS = (COMPRESSED_TENSORS, "awq", "gptq", "fp8", "mxfp4")
_OWN_METHODS = ("bitsandbytes", "wavesmith")  # whose tensors describe themselves
_OLDER_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_KNOWN = "wavesmith reads int4 (AWQ, GPTQ, compressed-tensors), fp8, MXFP4, MXFP8, NVFP4 and 4-bit bitsandbytes"
Read = TypeVar("Read")


@dataclass(frozen=True)
class Claim:
    """How the config says that a layer is stored. A size of 0 is the whole of its axis, and None is left open."""

    format: str
    block_size: int | None
    block_rows: int | None = 1
    has_zeros: bool | None = False
    quantizes_x: bool = False
    zero_shift: int = 0  # the first version of GPTQ stores zero points less one


class _Arguments(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None


class _Group(msgspec.Struct):
    targets: list[str] = []
    weights: _Arguments | None = None
    input_activations: _Arguments | None = None
    format: str | None = None


class _Integers(msgspec.Struct):
    bits: int = 4
    group_size: int = 128


def _read(document: Any, kind: type[Read]) -> Read:
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        raise ArgumentError(f"{KEY}: {str(error).replace('`$', '`')}") from None


def _unknown(what: str) -> ArgumentError:
    return ArgumentError(f"{what} is not supported; {_KNOWN}")


def _matches(pattern: str, module: str) -> bool:
    try:
        return bool(re.match(pattern, module))
    except re.error as error:
        raise ArgumentError(f"{KEY}: {pattern!r:.80} is not a pattern: {error}") from None


def settings_in(config: Mapping[str, Any] | None) -> dict[str, Any]:
    """A multimodal model may have them in its text model's config."""
    parts = [each for each in (config, *(config or {}).values()) if isinstance(each, Mapping)]
    return _read(
        next((each[key] for each in parts for key in (KEY, "compression_config") if each.get(key)), {}), dict[str, Any]
    )


class Settings:
    """Making one raises ArgumentError for a scheme that wavesmith does not know."""

    def __init__(self, document: Mapping[str, Any]) -> None:
        self._document, self.method = document, str(document.get("quant_method") or "").lower()
        if document.get("load_in_8bit"):
            raise _unknown("bitsandbytes' 8-bit scheme")
        if self.method not in ("", *METHODS, *_OWN_METHODS):
            raise _unknown(f"the quant_method {self.method!r:.40}")
        layout = next((document[key] for key in ("checkpoint_format", "version", "format") if document.get(key)), None)
        self._layout = "marlin" if document.get("is_marlin_format") else str(layout or self.method).lower()
        if self._layout not in {"awq": ("awq", "gemm"), "gptq": ("gptq", "gptq_v2")}.get(self.method, [self._layout]):
            raise _unknown(f"{self.method} in the layout {self._layout!r:.40}")
        if document.get("transform_config"):
            raise _unknown("a transform_config, which rotates activations,")
        if (sparsity := _read(document.get("sparsity_config") or {}, dict[str, Any]).get("format", "dense")) != "dense":
            raise _unknown(f"the sparse format {sparsity!r:.40}")
        self._groups = [
            each for each in _read(document.get("config_groups") or {}, dict[str, _Group]).values() if each.weights
        ]
        for group in self._groups:
            self._claim_of(group)

    @staticmethod
    def of(model: Model) -> "Settings":
        document = settings_in(model.config)
        for name, method in _OLDER_FILES.items():
            if not document and (path := model.path / name).is_file():
                document = {"quant_method": method, **read_json(path.read_bytes(), path)}
        return Settings(document)

    def claims(self, module: str) -> Iterator[Claim]:
        """Several, where the config names classes or modules that the checkpoint does not."""
        if self.method in ("awq", "gptq"):
            yield self._integer_claim(module)
        elif self.method == COMPRESSED_TENSORS:
            named = [each for each in self._groups if module in each.targets]
            named += [g for g in self._groups if any(t[:3] == "re:" and _matches(t[3:], module) for t in g.targets)]
            yield from map(self._claim_of, named[:1] or self._groups)
        elif self.method == "fp8":
            rows, size = _read(self._document.get("weight_block_size") or (None, 0), tuple[int | None, int])
            yield Claim("fp8_block", size, rows, quantizes_x=True)
        else:  # there is no config, so the shapes decide
            yield Claim("fp8_block", 0, None)
            yield Claim("fp8_block", 128, 128)
            yield from (Claim("int4", None, has_zeros=None), Claim("nvfp4", 16), Claim("mxfp4", 32), Claim("mxfp8", 32))

    def _integer_claim(self, module: str) -> Claim:
        numbers = {{"w_bit": "bits", "q_group_size": "group_size"}.get(k, k): v for k, v in self._document.items()}
        overrides = _read(numbers.get("dynamic") or {}, dict[str, dict[str, Any]])
        own = [each for key, each in overrides.items() if key[:2] != "-:" and _matches(key.removeprefix("+:"), module)]
        given = _read(numbers | (own[0] if own else {}), _Integers)
        if given.bits != 4:
            raise _unknown(f"{given.bits}-bit {self.method}")
        return Claim("int4", max(given.group_size, 0), has_zeros=True, zero_shift=self._layout == "gptq")

    def _claim_of(self, group: _Group) -> Claim:
        weights, x = group.weights, group.input_activations
        assert weights
        strategy = weights.strategy or {None: "tensor", -1: "channel"}.get(weights.group_size, "group")
        sizes = {"tensor": (0, 0), "channel": (1, 0), "block": weights.block_structure or (128, 128)}
        rows, size = sizes.get(strategy, (1, weights.group_size or 0))
        kind, layout = f"{weights.type}{weights.num_bits}", group.format or self._layout
        format = {("float4", 16): "nvfp4", ("float4", 32): "mxfp4"}.get((kind, size))
        format = format or {"int4": "int4", "float8": "mxfp8" if "mxfp8" in layout else "fp8_block"}.get(kind)
        if (
            not format
            or "marlin" in layout
            or (format != "int4" and not weights.symmetric)
            or (rows > 1 and kind != "float8")
        ):
            raise _unknown(f"{COMPRESSED_TENSORS} with {kind} weights by {strategy} in the format {layout!r:.40}")
        is_alike = x is not None and f"{x.type}{x.num_bits}" == kind and format in ("fp8_block", "mxfp4", "mxfp8")
        return Claim(format, size, rows, not weights.symmetric, is_alike)
