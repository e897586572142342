"""Fill mlir/quantize/ in for one dispatch."""

from dataclasses import dataclass
from typing import Any

from wavesmith.bundle.manifest import FunctionCall
from wavesmith.codegen.expression.conversions import from_storage, storage_type
from wavesmith.codegen.interface import Binding, words_of
from wavesmith.codegen.templates import render
from wavesmith.codegen.values import Body, Value
from wavesmith.dtypes import F32, U8
from wavesmith.ops.quantize import codes, nesting, tables
from wavesmith.ops.quantize.schedule import SHUFFLE_LANES, VECTOR_BYTES, Tiling
from wavesmith.ops.quantize.spec import FORMATS, NESTED_BLOCK, TABLE_LENGTH, Spec
from wavesmith.targets import Target


@dataclass(frozen=True)
class _Array(Binding):
    run: int = 1  # elements that a thread moves at once

    @property
    def vector(self) -> str:
        return f"vector<{self.run}x{self.storage}>"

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
        floats = dict.fromkeys(("center", "shrink", "factor"), "f32")
        stored, *rest = _arguments(stored=storage_type(spec.dtype), **floats, lowest="i32", highest="i32")
        return [from_storage(stored, spec.dtype), *rest]

    def ends() -> tuple[Value, Value, Value, Spec]:
        key, low, center = _arguments(key="i32", low="i32", center="f32")
        return key.apply("arith.shrui", 1).reinterpret(), (~low).reinterpret(), center, spec

    x, center, shrink, factor, lowest, highest = element()
    code = codes.encode(x - center if is_centered else x, shrink, factor, spec)
    keys, ranges = {"key": _scalar_code(codes.magnitude_key(element()[0], spec.format))}, {}
    if is_centered:
        code = code.apply("arith.minsi", highest).apply("arith.maxsi", lowest)
        keys["low"] = _scalar_code(~element()[0].reinterpret())  # the largest of these is the least scale's
        ranges = {each.__name__: _scalar_code(*each(*ends())) for each in (nesting.plain_range, nesting.safe_range)}
    return ranges | {
        "reductions": keys,
        "key_of_zero": codes.key_of_zero(spec.format),
        "scale": _scalar_code(*codes.block_scale(_arguments(key="i32")[0], spec)),
        "encode": _scalar_code(code),
    }


def _dequantize_code(spec: Spec, scale_type: str) -> dict[str, Any]:
    stored, outer, center = _arguments(stored=scale_type, outer="f32", center="f32")
    code, shrink, scale = _arguments(code="i32", shrink="f32", scale="f32")
    if spec.nested:
        factors = outer.like(1.0), codes.read_nested_scale(stored.to("extui", "i32"), outer, center)
    else:
        factors = codes.read_scale(stored, spec.format)
    return {"scale": _scalar_code(*factors), "decode": _scalar_code(codes.decode(code, shrink, scale, spec))}


def write_dispatch(call: FunctionCall, tiling: Tiling, target: Target) -> str:
    """A centered dispatch nests scales: it quantizes them less the array `nested_offset`."""
    spec, form, is_centered = tiling.spec, tiling.spec.format, call.function == "nest"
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
        inputs, outputs, code = [data, *scales, *own], [x], _dequantize_code(spec, scales[0].storage)
        lookups = [_Table("table", None if own else tables.levels(form))]
    if is_centered or spec.nested:
        lookups.append(_Table("nested_table", tables.levels(FORMATS["int8"])))

    per_word = 32 // form.bits
    # bitsandbytes puts a byte's first code in the high nibble, and MX in the low.
    swap = int(form.bits == 4 and not form.is_microscaled)
    return render(
        "quantize/kernel.mlir",
        name=call.function,
        tiling=tiling,
        spec=spec,
        inputs=inputs,
        outputs=outputs,
        words=words_of(call),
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
