"""Which variants a kernel has: the one that suits a call best, and the list that a bundle carries."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import get_args

from msgspec import structs

from wavesmith.bundle.conventions import Array, numbered
from wavesmith.bundle.conventions.broadcast import Access, Views, Way
from wavesmith.bundle.formula import holds
from wavesmith.codegen.expression.nodes import Weight
from wavesmith.ops.elementwise.schedule import Schedule
from wavesmith.ops.elementwise.spec import IN_SHORT_ROWS, IN_TILES, Spec
from wavesmith.ops.elementwise.tiles import narrow_side
from wavesmith.runtime.folds import Piece
from wavesmith.targets import Target

_ROWS_RANK = 3  # enough for [batch, token, feature] with any of them sliced or broadcast
_GATHERED_RUN = 8  # LLVM builds a longer vector of single elements in scratch memory
_GPU_VECTOR_BYTES = 16
AS_ROWS: dict[Way, Access] = {"transposed": "strided", "dense": "stream", "row": "cached"}


def run_of(spec: Spec, schedule: Schedule) -> int:
    return schedule.run_for([dtype.size for dtype in spec.array_dtypes])


def best_variant(spec: Spec, target: Target, schedule: Schedule, piece: Piece) -> Views:
    aligned, sizes = target.needs_aligned_vectors, piece[-1].sizes
    if target.driver != "cpu" and (found := _generated_for(spec, schedule, aligned, piece, cuts_tiles=True)):
        return found
    access = _best_ways(spec, Views(len(sizes), run_of(spec, schedule), (), aligned), get_args(Access), piece)
    return _in_rows(spec, target, schedule, len(sizes), sizes[-1], access)


def recorded_views(spec: Spec, schedule: Schedule, piece: Piece) -> tuple[int, tuple[Way, ...]]:
    """As a kernel list names them. They do not depend on the target."""
    rank, on_gpu = len(piece[-1].sizes), replace(schedule, vector_bytes=_GPU_VECTOR_BYTES, chosen=())
    found = _generated_for(spec, on_gpu, False, piece, cuts_tiles=False)
    return rank, found.access if found else _best_ways(spec, Views(rank, 1, (), False), get_args(Access), piece)


def _arrays(spec: Spec) -> list[Array]:
    return numbered(spec.signature.inputs, spec.signature.outputs)


def _best_ways(spec: Spec, views: Views, ways: Sequence[Way], piece: Piece) -> tuple[Way, ...]:
    return tuple(
        next(way for way in ways if all(holds(test, piece) for test in views.allows(array, way)))
        for array in _arrays(spec)
    )


def _generated_for(spec: Spec, schedule: Schedule, aligned: bool, piece: Piece, cuts_tiles: bool) -> Views | None:
    """The variant for transposes or short rows that takes the piece, if there is one."""

    def candidates(rank: int, narrow: tuple[int, int]) -> Iterator[Views]:
        ways = _best_ways(spec, Views(rank, 1, (), False), IN_TILES[0], piece)
        if "transposed" in ways and set(ways[len(spec.arrays) :]) == {IN_TILES[1]}:
            yield (tiles := structs.replace(_generated(spec, schedule, aligned, rank, ways), narrow=narrow))
            # Single elements still fill cache lines, as neighbouring lanes take neighbouring ones.
            yield structs.replace(tiles, transposed_bytes=1)
            yield structs.replace(tiles, transposed_bytes=1, run=1)
        ways = _best_ways(spec, Views(rank, run_of(spec, schedule), (), aligned), IN_SHORT_ROWS[0], piece)
        if set(ways[len(spec.arrays) :]) == {IN_SHORT_ROWS[1]}:
            yield _generated(spec, schedule, aligned, rank, ways)

    if len(sizes := piece[-1].sizes) < 2:
        return None
    found = candidates(len(sizes), (narrow_side(sizes[-2]), narrow_side(sizes[-1])) if cuts_tiles else (0, 0))
    return next((each for each in found if all(holds(test, piece) for test in each.requires(_arrays(spec)))), None)


def _generated(spec: Spec, schedule: Schedule, aligned: bool, rank: int, ways: Sequence[Way]) -> Views:
    arrays = zip(spec.array_dtypes, ways, strict=True)
    run = schedule.run_for([dtype.size for dtype, way in arrays if way in ("stream", "cached", "dense")])
    return Views(rank, run, tuple(ways), aligned, schedule.vector_bytes * ("transposed" in ways))


def _in_rows(spec: Spec, target: Target, schedule: Schedule, rank: int, row_length: int, ways: Sequence[Way]) -> Views:
    run, access = run_of(spec, schedule), [AS_ROWS.get(way, way) for way in ways]
    # On a GPU, scattered stores are best made an element a thread: neighbouring lanes then share cache lines.
    scatters = target.driver != "cpu" and "strided" in access[len(spec.arrays) :]
    if scatters or (rank > 1 and row_length < run):
        return _general(spec, rank)
    if target.driver != "cpu" and "strided" in access:
        run = min(run, _GATHERED_RUN)
    return Views(rank, run, tuple(access), target.needs_aligned_vectors)


def bundled_variants(spec: Spec, target: Target, schedule: Schedule) -> list[Views]:
    """Fastest first. The last takes any view."""
    run, aligned, rank = run_of(spec, schedule), target.needs_aligned_vectors, min(_ROWS_RANK, spec.max_rank)
    outputs: list[Way] = ["stream"] * len(spec.results)
    whole: list[Way] = ["splat" if each.weight == Weight.ZERO_DIM else "stream" for each in spec.arrays]
    by_broadcast: dict[str | None, Way] = {"row": "cached", "column": "splat"}
    declared = [by_broadcast.get(each.broadcast, access) for each, access in zip(spec.arrays, whole, strict=True)]
    # Nothing says which arrays an undeclared broadcast reuses, so all of them stay in the cache.
    any_rows: list[Way] = ["cached" if access == "stream" else access for access in whole]
    # A variant takes lower ranks and better accesses too, so the choosiest come first.
    listed = sorted(spec.views, key=lambda views: (views[1].count("strided"), views[0], views[1].count("cached")))
    special = [each for each in listed if target.driver != "cpu" and set(each[1]) & AS_ROWS.keys()]
    named = [_in_rows(spec, target, schedule, rank, run, ways) for rank, ways in listed if (rank, ways) not in special]
    named.sort(key=lambda guard: guard.access.count("strided"))
    special += declared_short_rows(spec) if target.driver != "cpu" else []
    guards = [
        Views(1, run, (*whole, *outputs), aligned),
        *(_generated(spec, schedule, aligned, *each) for each in special),
        *(guard for guard in named if "strided" not in guard.access),
        *([Views(2, run, (*declared, *outputs), aligned)] if declared != whole else []),
        Views(rank, run, (*any_rows, *outputs), aligned),
        *(guard for guard in named if "strided" in guard.access),
        _general(spec, 2),
        _general(spec, spec.max_rank),
    ]
    return [*(guard for guard in dict.fromkeys(guards) if guard != guards[-1]), guards[-1]]


def declared_short_rows(spec: Spec) -> list[tuple[int, tuple[Way, ...]]]:
    """The views for short rows that a kernel's `broadcast` key stands for, if it has that key."""
    by_broadcast: dict[str | None, Way] = {None: "dense", "row": "row"}
    inputs = [
        by_broadcast.get(each.broadcast, "splat") if each.weight == Weight.ARRAY else "splat" for each in spec.arrays
    ]
    is_declared = any(each.broadcast in ("row", "column") for each in spec.arrays)
    return [(2, (*inputs, *[IN_SHORT_ROWS[1]] * len(spec.results)))] if is_declared else []


def _general(spec: Spec, rank: int) -> Views:
    anyhow: Access = "strided"
    return Views(rank, 1, (anyhow,) * len(spec.array_dtypes), aligned=False)


def variant_name(guard: Views, input_count: int) -> str:
    inputs = set(guard.access[:input_count])
    if guard.layout != "rows":
        return f"{'transposed' if guard.layout == 'tiles' else 'short_rows'}_{guard.rank}d"
    if "strided" in guard.access:
        return f"strided_{guard.rank}d"
    if guard.rank == 1:
        return "contiguous"
    return f"{'broadcast' if len(inputs) > 1 and 'stream' in inputs else 'rows'}_{guard.rank}d"
