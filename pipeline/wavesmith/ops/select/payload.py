"""Fill mlir/select/ in. No text of the user's reaches the MLIR: inputs go by number."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from wavesmith.bundle.conventions.flat import Walk
from wavesmith.bundle.manifest import FunctionCall
from wavesmith.codegen.expression.conversions import convert, from_storage, storage_type, to_storage
from wavesmith.codegen.expression.lowering import lower
from wavesmith.codegen.interface import words_of
from wavesmith.codegen.templates import render
from wavesmith.codegen.values import Body, Value
from wavesmith.dtypes import DType, Kind
from wavesmith.ops.select.schedule import Schedule, staged_bytes, staged_sizes, sum_count, widest_item
from wavesmith.ops.select.spec import Spec
from wavesmith.targets import Target

_TICKET_WORDS = 16  # a cache line of its own


class _Values(list[tuple[str, str]]):
    """(name, type) of some SSA values, in the spellings that calls and signatures need."""

    def __add__(self, other: Iterable[Any]) -> "_Values":  # type: ignore[override]
        return _Values([*self, *other])

    @property
    def names(self) -> str:
        return ", ".join(name for name, _ in self)

    @property
    def types(self) -> str:
        return ", ".join(mlir_type for _, mlir_type in self)

    @property
    def declared(self) -> str:
        return ", ".join(map(": ".join, self))

    def results(self, group: str) -> str:
        return ", ".join(f"{group}#{number}" for number in range(len(self)))


@dataclass(frozen=True)
class _Staged:
    """A column in a wave's LDS."""

    source: str
    type: str
    size: int
    offset: int


@dataclass(frozen=True)
class _Array:
    name: str
    size: int
    view: _Values  # what a function needs to reach its items

    @property
    def bits(self) -> str:
        return f"i{8 * self.size}"


@dataclass(frozen=True)
class _Output(_Array):
    part: int
    column: int
    staged: _Staged
    value: str  # the type that it is given to store
    reads_backward: bool
    pack: int  # items in a store


@dataclass(frozen=True)
class _Code:
    lines: list[str]
    results: list[str]


def dispatch_names(name: str, target: Target) -> list[str]:
    """In the order that they run. The last moves the items."""
    return [f"{name}_sum", f"{name}_scan", name] if target.driver == "cpu" else [f"{name}_reset", name]


def write_payload(spec: Spec, target: Target, variants: Iterable[tuple[Walk, Schedule, FunctionCall]]) -> str:
    """Each schedule is fitted to its variant already."""
    partial, total = sum_types(spec)
    is_float = total == "f64"
    shared = {
        "driver": target.driver,
        "partial": partial,
        "total": total,
        "is_float": is_float,
        "add": "arith.addf" if is_float else "arith.addi",
        "nothing": "-0.0" if is_float else "0",  # adding +0.0 would change a sum of -0.0
    }
    functions = [
        render("select/kernel.mlir", **shared, **_operands(spec, target, *each), **_tiling(spec, target, *each[:2]))
        for each in variants
    ]
    return "\n".join([render("select/types.mlir", **shared), *functions])


def sum_types(spec: Spec) -> tuple[str, str]:
    if spec.op != "cumsum":
        return "i32", "i64"
    letter = "f" if spec.summed_as.kind == Kind.FLOAT else "i"
    return f"{letter}{max(32, spec.summed_as.bits)}", f"{letter}64"


def _run(spec: Spec, schedule: Schedule) -> int:
    return max(1, schedule.vector_bytes // widest_item(spec))


def _tiling(spec: Spec, target: Target, views: Walk, schedule: Schedule) -> dict[str, Any]:
    status_words, span = 2 if spec.op == "cumsum" else 1, schedule.items_per_thread * target.wave_size
    is_cpu, sums = target.driver == "cpu", sum_count(spec)
    mask_words = 0 if spec.op == "cumsum" else -(-span // 64)
    run, rows_in_flight = _run(spec, schedule), schedule.loads_in_flight // len(spec.arrays)
    # Ranking limits a kernel on bytes, so memory can run ahead. Wider items lose by asking for more than a batch.
    prefetched = span if widest_item(spec) == 1 else rows_in_flight * run * target.wave_size
    return {
        "name": views.name,
        "dispatches": dispatch_names(views.name, target),
        "rank": views.rank,
        "alignment": views.alignment,
        "threads": schedule.threads,
        "wave": target.wave_size,
        "waves": schedule.threads // target.wave_size,
        "run": run,
        "rows_in_flight": rows_in_flight,
        "prefetched": prefetched if schedule.prefetch else 0,
        "span": span,
        "tile_items": schedule.threads * schedule.items_per_thread,
        "stage_bytes": span * staged_bytes(spec),
        "lds_bytes": schedule.lds_bytes(spec, target),
        "tile_order": schedule.tile_order,
        "back_off": schedule.back_off,
        "scope": "agent" if target.driver == "hip" else "device",
        "load_hint": ", nontemporal" if schedule.nontemporal_loads else "",
        "store_hint": ", nontemporal" if schedule.nontemporal_stores else "",
        "status_words": status_words,
        "state_header_words": sums if is_cpu else _TICKET_WORDS,
        "state_words_per_tile": sums * (1 + mask_words)
        if is_cpu
        else max(sums * status_words, schedule.status_bytes // 8),
    }


def _operands(spec: Spec, target: Target, views: Walk, schedule: Schedule, call: FunctionCall) -> dict[str, Any]:
    (partial, total), words = sum_types(spec), _Values(words_of(call))

    def view(name: str, shared: str) -> _Values:
        own = [word for word in words if word[0].startswith((f"%{name}_stride", shared))]
        return _Values([(f"%{name}", "!global"), *own])

    inputs = [_Array(f"in{i}", each.dtype.size, view(f"in{i}", "%size")) for i, each in enumerate(spec.arrays)]
    sizes, slots = staged_sizes(spec), schedule.items_per_thread * target.wave_size * sum_count(spec)
    staged = [
        _Staged(
            "where" if spec.op == "nonzero" else f"in{i}",
            partial if spec.op == "cumsum" else f"i{8 * size}",
            size,
            slots * sum(sizes[:i]),
        )
        for i, size in enumerate(sizes)
    ]
    outputs = []
    for number, dtype in enumerate(spec.output_dtypes):
        part, column = divmod(number, spec.columns)
        name, is_sum = f"out{number}", spec.op == "cumsum"
        value, pack = partial if is_sum else f"i{dtype.bits}", 1 if is_sum or views.rank else max(1, 4 // dtype.size)
        is_rest = part == sum_count(spec)
        outputs.append(
            _Output(name, dtype.size, view(name, "%extent"), part, column, staged[column], value, is_rest, pack)
        )

    key = inputs[0] if spec.op == "unique_consecutive" else None
    scalars = _Values(spec.passed.words)
    sums = _Values((f"%sum{i}", "!partial") for i in range(sum_count(spec)))
    items = _Values((f"%{array.name}_item", array.bits) for array in inputs)
    views_of_inputs = _Values(dict.fromkeys(value for array in inputs for value in array.view))
    return {
        "op": spec.op,
        "axes": spec.axes,
        "count": spec.counts,
        "is_joined": spec.layout == "joined",
        "inputs": inputs,
        "outputs": outputs,
        "written": [*outputs, *([_Array("count", 8, _Values())] if spec.counts else [])],
        "staged": staged,
        "key": key,
        "scalars": scalars,
        "words": words,
        "reading": views_of_inputs + scalars + [("%n", "i64")],
        "runs": _Values((f"%{array.name}_run", f"vector<{_run(spec, schedule)}x{array.bits}>") for array in inputs),
        "sums": sums,
        "carried": sums + ([("%key", key.bits)] if key else []),
        "term_arguments": items + ([("%previous", key.bits), ("%is_origin", "i1")] if key else []) + scalars,
        "shuffled": {partial, total, *([key.bits] if key else [])},
        "terms": terms_of(spec, target),
        "rounding": _rounding(spec),
    }


def _decoded(body: Body, name: str, dtype: DType) -> Value:
    bits = Value(body, name, f"i{dtype.bits}")
    return from_storage(bits if storage_type(dtype) == bits.type else bits.reinterpret(), dtype)


def terms_of(spec: Spec, target: Target) -> _Code:
    body, first = Body(), spec.inputs[0]
    values = {each.name: _decoded(body, f"%in{i}_item", each.dtype) for i, each in enumerate(spec.arrays)}
    values |= spec.passed.inputs([Value(body, *word) for word in spec.passed.words])
    item = values[first.name]
    if spec.op == "cumsum":
        dtype = spec.summed_as
        term = convert(item, first.dtype, dtype)
        if dtype.size < 4 and dtype is not first.dtype and term.is_float:
            term = from_storage(to_storage(term, dtype), dtype)
        return _Code(body.lines, [(term.to("extui", "i32") if term.bits < 32 else term).name])
    if spec.op == "nonzero":
        tests = [~item.equals(0)]
    elif spec.op == "unique_consecutive":
        tests = [~item.equals(_decoded(body, "%previous", first.dtype)) | Value(body, "%is_origin", "i1")]
    else:
        tests = [lower(node, values, body, target) for node in spec.tests]
        tests[1:] = [second & ~tests[0] for second in tests[1:]]
    return _Code(body.lines, [test.to("extui", "i32").name for test in tests])


def _rounding(spec: Spec) -> _Code:
    """From the value that an output is given to the bits that it stores."""
    body = Body()
    value = Value(body, "%value", sum_types(spec)[0])
    if spec.op == "cumsum" and value.is_float:
        value = to_storage(value, spec.summed_as)
        value = value.reinterpret() if value.is_float else value
    elif spec.op == "cumsum" and spec.summed_as.size < 4:
        value = value.to("trunci", spec.summed_as.mlir)
    return _Code(body.lines, [value.name])
