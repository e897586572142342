"""The launches of an attention as formulas: with each row's keys in one workgroup, or split among many."""

from collections.abc import Iterator, Mapping
from typing import Any

from wavesmith.bundle.conventions import Array, arrays_of, tests
from wavesmith.bundle.conventions.matrix import REACH
from wavesmith.bundle.formula import Formula, formula
from wavesmith.bundle.manifest import FunctionCall, Variant, Word
from wavesmith.bundle.scalars import as_given
from wavesmith.codegen.tiles.product import CHUNK
from wavesmith.ops.attention.results import MOST_SPLITS, QUAD, TEAM, part_bytes
from wavesmith.ops.attention.spec import LARGEST_SIZE, Spec
from wavesmith.ops.thread_programs import MAX_THREADS, Scratch, call_of
from wavesmith.targets import Target

WHOLE, SPLIT = "whole", "split"
_LINES = ("q", "k", "v", "out")
_WIDE_STRIDES = {"q": 1, "out": 1, "k": 2, "v": 2, "mask": 2}  # how many of each one's first axes
_LEAST_KEYS = 32  # in a split
_MANY_KEYS = 1024  # from here on, splitting pays wherever whole rows would leave most of the chip idle


def _arrays(spec: Spec) -> dict[str, Array]:
    return {each.name: each for each in arrays_of(spec.signature.parameters)}


def views(spec: Spec, target: Target) -> Iterator[Formula]:
    """The runtime copies an array that fails these."""
    arrays, alignment = _arrays(spec), CHUNK if target.needs_aligned_vectors else 1
    for name in _LINES:
        array, unit = arrays[name], min(alignment, 8) if arrays[name].dtype.is_fp8 else alignment
        steps = "".join(f" and (size(x, {n}) == 1 or stride(x, {n}) * item % unit == 0)" for n in range(3))
        yield array.formula(f"count(x) == 0 or stride(x, 3) == 1 and misalignment(x) % unit == 0{steps}", unit=unit)
    for name in ("k", "v") * (target.driver != "cpu" and not spec.given.page_size):
        near = "size(x, 2) < 2 or stride(x, 2) >= 0 and stride(x, 2) * item * rows < reach"
        yield arrays[name].formula(near, rows=LARGEST_SIZE, reach=REACH)
    for word in (word for array in arrays.values() for _, word in _steps(spec, array) if word.dtype == "i32"):
        yield formula("max(word, -word) < reach", word=word.formula, reach=REACH)
    if spec.given.mask:
        yield arrays["mask"].formula("max(stride(x, -1), -stride(x, -1)) * item * size(x, -1) < reach", reach=REACH)


def has_few_rows(spec: Spec, numbers: Mapping[str, Any]) -> Formula:
    are_few = "queries * group <= few * sequences"
    leave_it_idle = "keys >= many and window >= many and batches * heads * queries <= few * units"
    lanes = spec.v_size // QUAD * TEAM
    test = f"({are_few} or {leave_it_idle}) and batches * heads * queries * lanes < {MAX_THREADS - 2**20}"
    return formula(test, **spec.sizes, few=numbers["few_rows"], many=_MANY_KEYS, lanes=lanes)  # type: ignore[no-any-return]


def _steps(spec: Spec, array: Array) -> Iterator[tuple[str, Word]]:
    """Its offset and strides. IREE passes a dispatch at most 64 words, so only those that may be huge take two."""
    rank = 4 if array.name == "mask" else len(spec.signature.parameters[array.position].shape or ())
    wide = _WIDE_STRIDES.get(array.name)
    yield f"{array.name}_offset", Word("i64" if wide else "i32", array.formula("offset(x)"))
    for axis in range(rank - (array.name in _LINES)):
        stride = array.formula("stride(x, axis) * (size(x, axis) > 1)", axis=axis - rank)  # an axis of one broadcasts
        yield f"{array.name}_stride{axis}", Word("i64" if axis < (wide or 0) else "i32", stride)


def _call(spec: Spec, name: str, arrays: list[Any], words: dict[str, Formula]) -> FunctionCall:
    steps = dict(step for each in arrays if isinstance(each, Array) for step in _steps(spec, each))
    scalars = {each: as_given(spec.names.index(each), "f64") for each in ("scale", "v_scale") if each in spec.names}
    times = formula("batches * heads * queries > 0", **spec.sizes)
    return FunctionCall(name, call_of(name, arrays, **words, **scalars).arguments | steps, times)


def variant_of(
    spec: Spec, target: Target, numbers: Mapping[str, Any], tile_m: int, is_split: bool = False, passes: int = 1
) -> Variant:
    sizes, arrays, requires = spec.sizes, _arrays(spec), list(views(spec, target))
    results = [arrays.pop(each.name) for each in spec.signature.outputs]
    slots = "queries * group // tile + sequences + 1" if spec.given.ends else "cdiv(queries * group, tile)"
    words = {"slots": formula(slots, **sizes, tile=tile_m), "splits": 1}
    tasks = formula("batches * kv_heads * slots * passes", **sizes, **words, passes=passes)
    if is_split:
        wanted = "max(1, min(most, cdiv(min(keys, 2 * window), least), units * waves // max(1, tasks)))"
        known = {"most": MOST_SPLITS, "least": _LEAST_KEYS, "waves": numbers["waves_per_cu"], "tasks": tasks}
        words["splits"] = formula(wanted, **sizes, **known)
    words["tasks"] = formula("tasks * splits", tasks=tasks, splits=words["splits"])
    used = ["kv_heads", "group", "queries", "keys", *["heads"] * is_split, *["window"] * spec.given.window]
    used += ["sequences"] * bool(spec.given.ends) + ["pages"] * bool(spec.given.page_size)
    words |= {name: sizes[name] for name in used}
    guard = {"type": "facts", "facts": {"splits_keys": is_split}}
    if not is_split:
        return Variant(WHOLE, (_call(spec, WHOLE, [*arrays.values(), *results], words),), tests(*requires), guard=guard)
    scratch, rows = Scratch(len(spec.signature.parameters)), formula("batches * heads * queries", **sizes)
    parts = {"parts_offset": scratch.take(formula("rows * splits * size", **words, rows=rows, size=part_bytes(spec)))}
    sinks = [arrays.pop("sinks")] if spec.given.sinks else []
    merging = {name: words[name] for name in ("heads", "queries", "splits")} | parts | {"rows": rows}
    calls = (
        _call(spec, SPLIT, [*arrays.values(), scratch.memory], words | parts),
        _call(spec, "merge", [*sinks, scratch.memory, *results], merging),
    )
    return Variant(SPLIT, calls, tests(*requires, has_few_rows(spec, numbers)), scratch=scratch.size, guard=guard)
