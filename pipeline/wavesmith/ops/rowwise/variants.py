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
_ROWS_RANK = 3  # enough for [batch, head, token] with any of them sliced or broadcast
_ANY: Access = "strided"
_MANY = 4096


class Variants:
    def __init__(self, spec: Spec, target: Target, schedule: Schedule) -> None:
        self._spec, self._target, self._schedule = spec, target, schedule
        self._arrays = numbered(spec.signature.inputs, spec.signature.outputs)

    def _item_sizes(self, access: Sequence[Access]) -> list[int]:
        triples = list(zip(self._spec.array_dtypes, access, self._spec.roles, strict=True))
        wide = [(dtype.size, each) for dtype, each, role in triples if role != "column" and each != "splat"]
        return [size for size, each in wide if each == "stream"] or [size for size, _ in wide]

    def _sharing(self, layout: Layout, edges: bool, peels: bool, is_scalar: bool) -> Sharing:
        spec, schedule, sizes = self._spec, self._schedule, self._item_sizes(layout.access)
        if layout.across:
            sharing = schedule.across(self._target, sizes, layout.across, layout.width, len(spec.reductions))
            return structs.replace(sharing, run=1, vectors=2 * sharing.vectors) if is_scalar else sharing
        run = 1 if is_scalar else schedule.run_for(sizes, layout.width)
        edges, peels = (run > 1 and each for each in (edges or layout.width % run != 0, peels))
        held = schedule.in_registers(layout.width, run, edges or peels, peels)
        if held and (spec.reductions or held.vectors <= schedule.vectors_per_thread):
            return held
        team = min(power_above(layout.width // run), schedule.threads_per_row if spec.reductions else schedule.threads)
        loaded = sum(each.dtype.size for each in spec.arrays)
        return schedule.looping(run, loaded, edges or peels, peels, team)

    def _views(self, layout: Layout, sharing: Sharing) -> list[RowViews]:
        """A loop, which needs enough rows, comes with the split that takes the other calls."""
        schedule, task = self._schedule, CPU_TASK * (self._target.driver == "cpu")
        first = RowViews(layout.rank, layout.access, self._target.needs_aligned_vectors, sharing, task=task)
        if sharing.strategy == "registers":
            return [first]
        split = structs.replace(
            first, sharing=structs.replace(sharing, strategy="split"), groups_per_unit=schedule.split_into
        )
        if not self._spec.reductions:  # the parts of a row have nothing to combine
            return [structs.replace(split, groups_per_unit=split.groups_per_unit and 2**10)]
        loop = structs.replace(first, groups_per_unit=schedule.split_below)
        return [loop] if layout.width <= SHORT_TRIPS * sharing.trip and layout.width < _MANY else [loop, split]

    def _access(
        self, piece: Piece, rank: int, sharing: Sharing, aligned: bool, plain: Sequence[Access] = ()
    ) -> tuple[Access, ...]:
        """The best for each array."""
        views = RowViews(rank, tuple(plain) or (_ANY,) * len(self._arrays), aligned, sharing)

        def best(number: int) -> Access:
            array, role = self._arrays[number], self._spec.roles[number]
            if role == "column":
                return "strided" if sharing.across else "splat"
            is_result, tests = (
                number >= len(self._spec.arrays),
                (views.allows(array, each, role, views.leader(self._arrays)) for each in get_args(Access)),
            )
            found = next(
                each for each, own in zip(get_args(Access), tests, strict=True) if all(holds(t, piece) for t in own)
            )
            return "strided" if is_result and found == "splat" else found

        return tuple(map(best, range(len(self._arrays))))

    def for_piece(self, piece: Piece) -> tuple[Layout, list[RowViews]]:
        wide = [(piece[each.position], role) for each, role in zip(self._arrays, self._spec.roles, strict=True)]
        *outer, _ = wide[0][0].sizes[wide[0][1] == "table" :]
        (width,), rank = wide[0][0].shape, len(outer)
        leader = max((each for each, _ in wide), key=lambda each: sum(map(bool, each.strides)))
        is_across = leader.strides[-2] == 1 != abs(leader.strides[-1]) and width > 1 and not self._spec.tables
        probe = Sharing("loop", 1, 1, 1, 1, across=is_across)
        across = min(power_above(outer[-1] + 1) // 2, _MANY) * is_across
        layout = Layout(rank, width, self._access(piece, rank, probe, False), across)
        options = []
        for peels, is_scalar in ((False, False), (True, False), (False, True)):
            if peels and (is_across or not self._target.needs_aligned_vectors):
                continue
            sharing = self._sharing(layout, False, peels, is_scalar)
            access = self._access(piece, rank, sharing, self._target.needs_aligned_vectors, layout.access)
            pairs = zip(self._spec.array_dtypes, access, layout.access, strict=True)
            moved = sum(
                dtype.size * (4 if plain == "stream" else 1) for dtype, each, plain in pairs if each in _VECTORS
            )
            options.append((0.5 if is_scalar else moved, layout._replace(access=access), sharing))
        _, best, sharing = max(options, key=lambda option: option[0])
        return layout._replace(width=_representative(width)), self._views(best, sharing)

    def _declared(self, across: bool) -> tuple[Access, ...]:
        """Nothing says which arrays an undeclared broadcast reuses, so then all of them stay in the cache."""
        spec = self._spec
        kinds = [each.broadcast for each, role in zip(spec.arrays, spec.roles, strict=False) if role != "column"]
        whole: Access = "stream" if len(kinds) == 1 or any(kinds) else "cached"
        row: Access = "splat" if across else "cached"
        inputs = [
            row if each.broadcast == "row" else "cached" if each.name in spec.tables else whole for each in spec.arrays
        ]
        outputs: list[Access] = ["cached" if role else "stream" for role in spec.roles[len(inputs) :]]
        single: Access = "strided" if across else "splat"
        return tuple(
            single if role == "column" else each for each, role in zip(inputs + outputs, spec.roles, strict=True)
        )

    def bundled(self) -> list[RowViews]:
        """Fastest first. The last takes any view."""
        spec, declared = self._spec, self._declared(False)
        run = self._schedule.run_for(self._item_sizes(declared))
        powers = [run << n for n in range(1, 17) if run << n <= self._schedule.registers_up_to]
        widths = spec.widths or (() if spec.views else powers)
        named = sorted([*spec.views, *(Layout(1, width, declared) for width in widths)], key=lambda each: each.width)
        cached = tuple("cached" if each == "stream" else each for each in declared)
        found = [views for layout in named for views in self._listed(layout)]
        found.sort(key=lambda views: views.sharing.strategy != "registers")
        found += self._listed(Layout(1, 2**20, declared)) if not spec.views else []
        found += self._listed(Layout(min(_ROWS_RANK, spec.max_rank), 2**20, cached), self._schedule.threads // 4)[:1]
        if spec.reductions and not (spec.tables or spec.views or spec.widths):
            found += self._listed(Layout(min(2, spec.max_rank), 2**20, self._declared(True), _MANY))
        general = Layout(spec.max_rank, 2**20, (_ANY,) * len(declared))
        loop = self._schedule.looping(1, len(declared), False, False, self._schedule.threads // 4)
        return list(dict.fromkeys([*found, self._views(general, loop)[-1]]))

    def _listed(self, layout: Layout, team: int = 0) -> list[RowViews]:
        """Where vectors must be aligned, rows of an odd width start anywhere, and a shared array cannot follow."""
        sharing = self._sharing(layout, True, False, not set(layout.access) & set(_VECTORS))
        if team:
            sharing = structs.replace(sharing, threads=self._schedule.threads, team=min(team, sharing.team))
        found = self._views(layout, sharing)
        if (
            self._target.needs_aligned_vectors
            and not layout.across
            and not team
            and (layout.width % sharing.run or layout.width == 2**20)
            and "stream" in layout.access
        ):
            access = tuple("strided" if each == "cached" else each for each in layout.access)
            found += self._views(layout._replace(access=access), self._sharing(layout, True, True, False))
        return found


def _representative(width: int) -> int:
    """One of few widths that share its variants, so that a recording of many stays short."""
    below = power_above(width + 1) // 2
    return width if width < below + 16 else min(2 * below, 2**20) - (width % 16 > 0)


def variant_name(views: RowViews) -> str:
    sharing = views.sharing
    kind = "across" if sharing.across else "rows" if set(views.access) & set(_VECTORS) else "strided"
    strategy = f"to_{sharing.trip}" if sharing.strategy == "registers" else sharing.strategy
    return f"{kind}_{strategy}_{views.rank + 1}d{'_peeled' * sharing.peels}"
