"""Fill mlir/quantize/ in for one dispatch."""

from dataclasses import dataclass
from typing import Any

from wavesmith.bundle.quantization import FORMATS, NESTED_BLOCK, TABLE_LENGTH, U8, Spec
from wavesmith.dtypes import F32, DType
from wavesmith.ops.expression.conversions import from_storage, storage_type
from wavesmith.ops.expression.values import Body, Value
from wavesmith.ops.quantize import codes, tables
from wavesmith.ops.quantize.schedule import SHUFFLE_LANES, VECTOR_BYTES, Tiling
from wavesmith.ops.templates import render
from wavesmith.targets import Target


@dataclass(frozen=True)
class _Array:
    name: str
    dtype: DType
    run: int = 1  # elements that a thread moves at once

    @property
    def element(self) -> str:
        return storage_type(self.dtype)

    @property
    def memory(self) -> str:
        return f"memref<?x{self.element}, #hal.descriptor_type<storage_buffer>>"

    @property
    def tensor(self) -> str:
        return f"tensor<?x{self.dtype.mlir}>"

    @property
    def vector(self) -> str:
        return f"vector<{self.run}x{self.element}>"

    @property
    def words(self) -> str:
        """The same bits, as registers hold them."""
        length = self.run * self.dtype.size
        return f"vector<{length // 4}xi32>" if length >= 4 else "vector<1xi16>"

    @property
    def alignment(self) -> int:
        return min(self.run, VECTOR_BYTES // self.dtype.size)


@dataclass(frozen=True)
class _Table:
    name: str
    values: tables.Table | None  # None: the caller's, in the array of this name

    @property
    def length(self) -> int:
        return TABLE_LENGTH if self.values is None else len(self.values)

    @property
    def literal(self) -> str:
        assert self.values is not None
        return ", ".join(f"0x{bits:08X}" for bits in self.values.view("u4"))


def _scalar_code(*results: Value) -> dict[str, Any]:
    return {"lines": results[0].body.lines, "results": ", ".join(result.name for result in results)}


def _arguments(**types: str) -> list[Value]:
    body = Body()
    return [Value(body, f"%{name}", mlir_type) for name, mlir_type in types.items()]


def _quantize_code(spec: Spec, is_centered: bool) -> dict[str, Any]:
    def element() -> list[Value]:
        stored, center, *factors = _arguments(stored=storage_type(spec.dtype), center="f32", shrink="f32", factor="f32")
        x = from_storage(stored, spec.dtype)
        return [x - center if is_centered else x, *factors]

    x, shrink, factor = element()
    return {
        "key": _scalar_code(codes.magnitude_key(element()[0], spec.format)),
        "key_of_zero": codes.key_of_zero(spec.format),
        "scale": _scalar_code(*codes.block_scale(_arguments(key="i32")[0], spec)),
        "encode": _scalar_code(codes.encode(x, shrink, factor, spec)),
    }


def _dequantize_code(spec: Spec, scale_type: str) -> dict[str, Any]:
    stored, outer, center = _arguments(stored=scale_type, outer="f32", center="f32")
    code, shrink, scale = _arguments(code="i32", shrink="f32", scale="f32")
    factors = codes.read_nested_scale(stored, outer, center) if spec.nested else codes.read_scale(stored, spec.format)
    return {"scale": _scalar_code(*factors), "decode": _scalar_code(codes.decode(code, shrink, scale, spec))}


def write_dispatch(name: str, tiling: Tiling, target: Target, is_centered: bool = False) -> str:
    """A centered dispatch subtracts the array `nested_offset` from its values before it quantizes them."""
    spec, form = tiling.spec, tiling.spec.format
    x, data = _Array("x", spec.dtype, tiling.run), _Array("data", U8, tiling.run * form.bits // 8)
    scales = [_Array(part, dtype) for part, (dtype, _) in spec.parts(0).items() if part != "data"]
    own = [_Array("table", F32)] * spec.has_table
    lookups: list[_Table] = []
    if tiling.kind == "mean":
        inputs, outputs, code = [_Array("x", F32)], [_Array("means", F32)], {}
    elif tiling.kind == "quantize":
        inputs, outputs = [x, *own, *[_Array("nested_offset", F32)] * is_centered], [data, *scales]
        code = _quantize_code(spec, is_centered)
        if not (form.fp8 or form.is_microscaled):
            lookups = [_Table("table", None if own else tables.boundaries(form))]
    else:
        inputs, outputs, code = [data, *scales, *own], [x], _dequantize_code(spec, scales[0].element)
        lookups = [_Table("table", None if own else tables.levels(form))]
        lookups += [_Table("nested_table", tables.levels(FORMATS["int8"]))] * spec.nested

    per_word = 32 // form.bits
    # bitsandbytes puts a byte's first code in the high nibble, and MX in the low.
    swap = int(form.bits == 4 and not form.is_microscaled)
    return render(
        "quantize/kernel.mlir",
        name=name,
        tiling=tiling,
        spec=spec,
        inputs=inputs,
        outputs=outputs,
        words=["count", *["length"] * (tiling.kind == "mean"), *(f"{each.name}_offset" for each in inputs + outputs)],
        x=x,
        data=data,
        absmax=scales[0],
        tables=lookups,
        code=code,
        is_centered=is_centered,
        is_aligned=target.needs_aligned_vectors,
        per_word=per_word,
        word_of=[position // per_word for position in range(tiling.run)],
        shifts=[(position % per_word ^ swap) * form.bits for position in range(tiling.run)],
        shuffle_lanes=SHUFFLE_LANES,
        nested_block=NESTED_BLOCK,
    )
