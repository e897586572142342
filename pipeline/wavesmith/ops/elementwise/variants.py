"""Which variants a kernel has: the one that suits a call best, and the list that a bundle carries."""

from collections.abc import Sequence

from wavesmith.bundle.conventions.broadcast import Access, Views
from wavesmith.codegen.expression.nodes import Weight
from wavesmith.ops.elementwise.schedule import Schedule
from wavesmith.ops.elementwise.spec import Spec
from wavesmith.targets import Target

_ROWS_RANK = 3  # enough for [batch, token, feature] with any of them sliced or broadcast
_GATHERED_RUN = 8  # LLVM builds a longer vector of single elements in scratch memory


def run_of(spec: Spec, schedule: Schedule) -> int:
    return schedule.run_for([dtype.size for dtype in spec.array_dtypes])


def best_variant(
    spec: Spec, target: Target, schedule: Schedule, rank: int, row_length: int, access: Sequence[Access]
) -> Views:
    run = run_of(spec, schedule)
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
    outputs: list[Access] = ["stream"] * len(spec.results)
    whole: list[Access] = ["splat" if each.weight == Weight.ZERO_DIM else "stream" for each in spec.arrays]
    by_broadcast: dict[str | None, Access] = {"row": "cached", "column": "splat"}
    declared = [by_broadcast.get(each.broadcast, access) for each, access in zip(spec.arrays, whole, strict=True)]
    # Nothing says which arrays an undeclared broadcast reuses, so all of them stay in the cache.
    any_rows: list[Access] = ["cached" if access == "stream" else access for access in whole]
    # A variant takes lower ranks and better accesses too, so the choosiest come first.
    listed = sorted(spec.views, key=lambda views: (views[1].count("strided"), views[0], views[1].count("cached")))
    named = [best_variant(spec, target, schedule, rank, run, access) for rank, access in listed]
    guards = [
        Views(1, run, (*whole, *outputs), aligned),
        *(guard for guard in named if "strided" not in guard.access),
        *([Views(2, run, (*declared, *outputs), aligned)] if declared != whole else []),
        Views(rank, run, (*any_rows, *outputs), aligned),
        *(guard for guard in named if "strided" in guard.access),
        _general(spec, 2),
        _general(spec, spec.max_rank),
    ]
    return [*(guard for guard in dict.fromkeys(guards) if guard != guards[-1]), guards[-1]]


def _general(spec: Spec, rank: int) -> Views:
    anyhow: Access = "strided"
    return Views(rank, 1, (anyhow,) * len(spec.array_dtypes), aligned=False)


def variant_name(guard: Views, input_count: int) -> str:
    inputs = set(guard.access[:input_count])
    if "strided" in guard.access:
        return f"strided_{guard.rank}d"
    if guard.rank == 1:
        return "contiguous"
    return f"{'broadcast' if len(inputs) > 1 and 'stream' in inputs else 'rows'}_{guard.rank}d"
