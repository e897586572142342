"""Which variants a kernel has: those that suit a call, and the list that a bundle carries."""

from collections.abc import Sequence
from typing import get_args

from msgspec import structs

from wavesmith.bundle.conventions import numbered
from wavesmith.bundle.conventions.broadcast import Access
from wavesmith.bundle.conventions.rows import SHORT_TRIPS, RowViews, Sharing
from wavesmith.bundle.formula import holds
from wavesmith.ops.rowwise.schedule import CPU_TASK, Schedule, power_above
from wavesmith.ops.rowwise.spec import Layout, Spec
from wavesmith.runtime.folds import Piece
from wavesmith.targets import Target

_VECTORS = ("stream", "cached")
_ANY: Access = "strided"
_ROWS_RANK = 3  # enough for [batch, head, token] with any of them sliced or broadcast
_MANY, _LONG = 4096, 2**20  # rows side by side, and columns, beyond which more change nothing
_EVERY_TRIP = 2**10  # workgroups for each CU: in effect, one for each trip of a loop


class Variants:
    def __init__(self, spec: Spec, target: Target, schedule: Schedule) -> None:
        self._spec, self._target, self._schedule = spec, target, schedule
        self._arrays = numbered(spec.signature.inputs, spec.signature.outputs)

    def _item_sizes(self, access: Sequence[Access]) -> list[int]:
        """Of the arrays that stream, or else of all that have vectors."""
        triples = zip(self._spec.array_dtypes, access, self._spec.roles, strict=True)
        wide = [(dtype.size, each) for dtype, each, role in triples if role != "column" and each != "splat"]
        return [size for size, each in wide if each == "stream"] or [size for size, _ in wide]

    def _sharings(self, layout: Layout, edges: bool, peels: bool = False, is_scalar: bool = False) -> list[Sharing]:
        """A loop needs enough rows, so it comes with the split that takes the other calls."""
        spec, schedule, sizes = self._spec, self._schedule, self._item_sizes(layout.access)
        run = 1 if is_scalar else schedule.run_for(sizes, layout.width // (1 + peels))
        held = schedule.in_registers(self._target, layout.width, run, len(spec.reductions))
        if layout.across:
            loop = part = schedule.across(self._target, sizes, layout.across, layout.width, len(spec.reductions))
            if is_scalar:
                loop = part = structs.replace(loop, run=1, vectors=2 * loop.vectors)
        else:
            loaded, team = sum(each.dtype.size for each in spec.arrays), power_above(layout.width // run)
            part = schedule.looping(run, loaded, min(team, schedule.threads))
            # With fewer rows in flight, more of each is still in the cache for its next pass.
            loop = part if all(spec.is_per_row) else schedule.looping(run, loaded, team)
        found = [loop, structs.replace(part, strategy="split")]
        if held and not layout.across and (spec.reductions or held.vectors <= schedule.vectors_per_thread):
            found = [held]
        elif not spec.reductions:
            found = found[1:]
        elif layout.width <= min(SHORT_TRIPS * loop.trip, _MANY):
            found = found[:1]
        has_edges = run > 1 and not layout.across and (edges or peels or layout.width % run > 0)
        return [structs.replace(each, edges=has_edges, peels=has_edges and peels) for each in found]

    def _views(self, layout: Layout, sharings: Sequence[Sharing]) -> list[RowViews]:
        schedule, aligned = self._schedule, self._target.needs_aligned_vectors
        split_into = schedule.split_into if self._spec.reductions else schedule.split_into and _EVERY_TRIP
        groups = {"registers": 0, "loop": schedule.split_below, "split": split_into}
        task = CPU_TASK * (self._target.driver == "cpu")
        return [
            RowViews(layout.rank, layout.access, aligned, each, groups[each.strategy], task=task) for each in sharings
        ]

    def _best_access(self, piece: Piece, views: RowViews) -> tuple[Access, ...]:
        def allows(number: int, access: Access) -> bool:
            role, is_result = self._spec.roles[number], number >= len(self._spec.arrays)
            if role == "column":
                return access == (_ANY if views.sharing.across else "splat")
            tests = views.allows(self._arrays[number], access, role, views.leader(self._arrays))
            return not (is_result and access == "splat") and all(holds(test, piece) for test in tests)

        return tuple(next(each for each in get_args(Access) if allows(n, each)) for n in range(len(self._arrays)))

    def for_piece(self, piece: Piece) -> tuple[Layout, list[RowViews]]:
        """Also what a recording should say of it."""
        arrays, aligned = [piece[each.position] for each in self._arrays], self._target.needs_aligned_vectors
        outer, (width,) = arrays[0].sizes[self._spec.roles[0] == "table" : -1], arrays[0].shape
        leader = max(arrays, key=lambda each: sum(map(bool, each.strides)))
        is_across = leader.strides[-2] == 1 != abs(leader.strides[-1]) and width > 1 and not self._spec.tables
        anywhere = RowViews(len(outer), (_ANY,) * len(arrays), False, Sharing("loop", 1, 1, 1, 1, is_across))
        across = min(power_above(outer[-1] + 1) // 2, _MANY) * is_across
        layout, options = Layout(len(outer), width, self._best_access(piece, anywhere), across), []
        for peels, is_scalar in [(False, False), *[(True, False)] * (aligned and not is_across), (False, True)]:
            sharings = self._sharings(layout, False, peels, is_scalar)
            access = self._best_access(piece, RowViews(len(outer), layout.access, aligned, sharings[0]))
            triples = zip(self._spec.array_dtypes, access, layout.access, strict=True)
            in_vectors = sum(
                dtype.size * (1 + 3 * (own == "stream")) for dtype, each, own in triples if each in _VECTORS
            )
            options.append((0.5 if is_scalar else in_vectors, self._views(layout._replace(access=access), sharings)))
        return layout._replace(width=_representative(width)), max(options, key=lambda option: option[0])[1]

    def _declared(self, across: bool) -> tuple[Access, ...]:
        """Nothing says which arrays an undeclared broadcast reuses, so then all of them stay in the cache."""
        spec = self._spec
        kinds = [each.broadcast for each, role in zip(spec.arrays, spec.roles, strict=False) if role != "column"]
        whole: Access = "stream" if len(kinds) == 1 or any(kinds) else "cached"
        by_role: dict[str, Access] = {"table": "cached", "column": _ANY if across else "splat"}
        inputs = [("splat" if across else "cached") if each.broadcast == "row" else whole for each in spec.arrays]
        plain: list[Access] = [*inputs, *["stream"] * len(spec.results)]  # type: ignore[list-item]
        return tuple(by_role.get(role, each) for each, role in zip(plain, spec.roles, strict=True))

    def for_width(self, width: int) -> list[RowViews]:
        """For dense arrays, with the broadcasts that the spec declares."""
        return self._listed(Layout(1, width, self._declared(False)))

    def bundled(self) -> list[RowViews]:
        """Fastest first. The last takes any view."""
        spec, schedule, declared = self._spec, self._schedule, self._declared(False)
        run = schedule.run_for(self._item_sizes(declared))
        powers = [run << n for n in range(1, 17) if run << n <= schedule.registers_up_to]
        widths = spec.widths or (() if spec.views else (*powers, _LONG - 1))
        layouts = sorted([*spec.views, *(Layout(1, width, declared) for width in widths)], key=lambda each: each.width)
        found = [views for layout in layouts for views in self._listed(layout)]
        if not (spec.views or spec.widths or spec.tables) and spec.reductions:
            found += self._listed(Layout(min(2, spec.max_rank), _LONG, self._declared(True), _MANY))
        cached: tuple[Access, ...] = tuple("cached" if each == "stream" else each for each in declared)
        team, loaded = min(schedule.threads, self._target.wave_size), sum(each.dtype.size for each in spec.arrays)
        rows = structs.replace(schedule.looping(run, loaded, team), edges=run > 1)
        found += self._views(Layout(min(_ROWS_RANK, spec.max_rank), _LONG, cached), [rows])
        general = structs.replace(schedule.looping(1, loaded, team), strategy="split")
        return list(
            dict.fromkeys([*found, *self._views(Layout(spec.max_rank, _LONG, (_ANY,) * len(cached)), [general])])
        )

    def _listed(self, layout: Layout) -> list[RowViews]:
        sharings = self._sharings(layout, True, False, not set(layout.access) & set(_VECTORS))
        found = self._views(layout, sharings)
        # Rows of an odd width start anywhere. Where vectors must be aligned, an array that they share cannot follow.
        if (
            self._target.needs_aligned_vectors
            and layout.width % sharings[0].columns_per_vector
            and "stream" in layout.access
        ):
            access = tuple(_ANY if each == "cached" else each for each in layout.access)
            found += self._views(layout._replace(access=access), self._sharings(layout, True, True))
        return found


def _representative(width: int) -> int:
    """One of few widths that share its variants, so that a recording of many stays short."""
    if width > _LONG:
        return _LONG - (width % 16 > 0)
    step = max(1, power_above(width) // 4)
    return width if width % step < 16 else width - width % step + step - (width % 16 > 0)


def variant_name(views: RowViews) -> str:
    sharing = views.sharing
    kind = "across" if sharing.across else "rows" if set(views.access) & set(_VECTORS) else "strided"
    strategy = f"to_{sharing.trip}" if sharing.strategy == "registers" else sharing.strategy
    return f"{kind}_{strategy}_{views.rank + 1}d{'_peeled' * sharing.peels}"
