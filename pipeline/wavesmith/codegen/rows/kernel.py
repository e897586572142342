"""Write one workgroup's share of a dispatch that reduces rows.

Each round of reductions is a pass over the row, and the stores are one more. A row that fits in registers is loaded
once for all of them. A split row has a launch for each pass, and the parts leave their totals in scratch memory.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from wavesmith.bundle.conventions.rows import PARTIAL_BYTES, Sharing
from wavesmith.codegen.emitter import Emitter, Groups, both, divide, divide_up, smaller, widen
from wavesmith.codegen.rows.memory import Hints, Memory, number_of
from wavesmith.codegen.rows.team import Team
from wavesmith.codegen.rows.terms import COLUMN, Array, RowWork, Term, behind
from wavesmith.codegen.rows.totals import Reductions, Share, Totals
from wavesmith.codegen.rows.vectors import Vectors
from wavesmith.codegen.values import Value, where

_EARLY_BYTES = 128  # that a thread may load before it needs them, so that their latency overlaps the row's
_PARTIALS_IN_FLIGHT = 4


class Split(NamedTuple):
    """This launch makes pass number `phase` over parts of rows."""

    phase: int
    parts: Value
    length: Value
    partials: Value | None


@dataclass
class _Slot:
    """One vector of a thread's. If it does not exist, its column is that of another, whose loads are safe."""

    column: Value
    vectors: Vectors
    exists: Value | bool
    known: Totals = field(default_factory=dict)


Visit = Callable[[Sequence[_Slot], Totals], Totals]


def write_rows(
    code: Emitter, work: RowWork, sharing: Sharing, hints: Hints, group: Value, split: Split | None, batch: Value | None
) -> None:
    """On a CPU, a workgroup goes through a `batch` of rows."""
    part = code.number(0)
    if split and (split.phase < len(work.rounds(True)[0]) or any(store.is_wide for store in work.stores)):
        group, part = divide(group, split.parts)
    elif split:
        sharing = sharing.finishing
    team = Team(code, sharing)
    sizes = [number_of(code, size, "i32") for size in work.sizes]
    sizes[-1] = divide(sizes[-1], sharing.rows_per_team)[0]
    tiles = code.number(1)
    for size in sizes:
        tiles *= size

    def write(tile: Value, exists: Value | bool) -> None:
        indices, rest = list[Value](), tile
        for size in reversed(sizes[1:]):
            # IREE crashes on a division by what it has found to be zero, even where none would run.
            rest, index = divide(rest, size.apply("arith.maxui", 1))
            indices.insert(0, index)
        indices.insert(0, rest)
        indices[-1] *= sharing.rows_per_team
        _Row(code, work, sharing, hints, team, indices, exists, split, part, (tile, tiles)).write()

    if batch:
        code.loop(smaller(batch, tiles - group * batch), lambda n, _: write(group * batch + n, True))
    elif sharing.teams == 1:
        write(group, True)
    else:  # a team past the last row repeats that row, since it must reach the barriers
        tile = group * sharing.teams + team.number
        write(smaller(tile, tiles - 1), tile < tiles)


@dataclass
class _Row:
    code: Emitter
    work: RowWork
    sharing: Sharing
    hints: Hints
    team: Team
    indices: Sequence[Value]
    exists: Value | bool
    split: Split | None
    part: Value
    tile: tuple[Value, Value]  # its number, and how many there are

    def write(self) -> None:
        code, sharing, split = self.code, self.sharing, self.split
        self._memory, self._rows = Memory(code, sharing, self.hints), Vectors(code, sharing.rows_per_team)
        self._known: Totals = {}  # what is the same all along the row
        self._held: list[_Slot] = []
        rounds, online = self.work.rounds(sharing.strategy != "registers")
        self._reductions = [term for terms in rounds for term in terms]
        self._measure()
        if sharing.strategy == "registers":
            self._hold()
        for number, terms in enumerate(rounds):
            reductions = Reductions(terms, online)
            if split and number < split.phase:
                totals = self._read_partials(reductions)
            else:
                totals = self._reduce(reductions, number, [term for later in rounds[number + 1 :] for term in later])
            totals = reductions.merged(totals, self.team.combined)
            if split and number == split.phase:
                return self._leave_partials(totals)
            reductions.finish(totals, self._known, self._value)
        return self._store(len(rounds))

    def _measure(self) -> None:
        """Its columns are a head of single elements, whole vectors, and a tail."""
        code, sharing, run = self.code, self.sharing, self.sharing.columns_per_vector
        self._length = number_of(code, self.work.width, "i32" if sharing.strategy == "registers" else "i64")
        self._start, self._head = code.number(0, "i64"), self._length.like(0)
        if self.split:
            self._start = widen(self.part) * self.split.length
            self._length = smaller(self.split.length, self._length - self._start)
        if sharing.peels:
            rows = (term for term in self.work.terms if term.kind == "row")
            leader = next(row for row in rows if self.hints.access[row.detail] in ("stream", "cached"))
            first = divide(code.address(self._value(leader), self._length.type), leader.detail.dtype.size)[0]
            self._head = smaller(-first & (run - 1), self._length)
        self._count, tail = divide(self._length - self._head, run)
        self._edges = self._head + tail
        self._member = self.team.member if self._length.type == "i32" else widen(self.team.member)

    def _vector_slots(self, trip: Value, count: int, may_overrun: bool, first: Value | int = 0) -> list[_Slot]:
        sharing, slots = self.sharing, []
        for n in range(count):
            number = (trip * count + n) * sharing.team + self._member + first
            column = (smaller(number, self._count - 1) if may_overrun else number) * sharing.columns_per_vector
            slots.append(
                _Slot(column + self._head, Vectors(self.code, sharing.run), not may_overrun or number < self._count)
            )
        return slots

    def _edge_slot(self, trip: Value) -> _Slot:
        number = trip * self.sharing.team + self._member
        column = where(number < self._head, number, self._length - self._edges + number)
        return _Slot(where(number < self._edges, column, 0), Vectors(self.code, 1), number < self._edges)

    def _hold(self) -> None:
        sharing, number = self.sharing, self._length.like
        most_edges = (sharing.run - 1) * (sharing.edges + sharing.peels)
        self._held = self._vector_slots(number(0), sharing.vectors, True)
        self._held += [self._edge_slot(number(trip)) for trip in range(-(-most_edges // sharing.team))]
        loads = [term for term in self.work.terms if term.kind == "load" and not self._waits(term)]
        wide = [term for term in loads if term.is_wide]
        if sum(_array(term).dtype.size for term in wide) * sharing.run * sharing.vectors > _EARLY_BYTES:
            wide = [term for term in wide if self.hints.access[_array(term)] == "stream"]
        self._prepare([*(term for term in loads if not term.is_wide), *wide])
        self._evaluate(wide, self._held, set(wide))

    def _waits(self, term: Term) -> bool:
        return any(each.kind == "reduce" for each in behind([term]))

    def _sweep(self, visit: Visit, totals: Totals, backwards: bool) -> Totals:
        """Over the whole vectors. Every other pass goes backwards, to start on what is still in the cache."""
        sharing = self.sharing
        if self.code.target.driver == "cpu":
            trips, rest = divide(self._count, sharing.vectors)
            totals = self._loop(trips, lambda trip: self._vector_slots(trip, sharing.vectors, False), visit, totals)
            return self._loop(rest, lambda trip: self._vector_slots(trip, 1, False, self._count - rest), visit, totals)
        trips = divide_up(self._count, sharing.team * sharing.vectors)

        def slots(trip: Value) -> list[_Slot]:
            return self._vector_slots(trips - 1 - trip if backwards else trip, sharing.vectors, True)

        return self._loop(trips, slots, visit, totals)

    def _sweep_edges(self, visit: Visit, totals: Totals) -> Totals:
        if not self.sharing.edges:
            return totals
        return self._loop(divide_up(self._edges, self.sharing.team), lambda n: [self._edge_slot(n)], visit, totals)

    def _loop(self, trips: Value, slots: Callable[[Value], list[_Slot]], visit: Visit, totals: Totals) -> Totals:
        def unpacked(carried: Groups) -> Totals:
            pairs = zip(totals.items(), carried[0], strict=True)
            return {term: Value(like.body, each.name, like.type) for (term, like), each in pairs}

        def packed(values: Totals) -> Groups:
            return [[Value(self.code, values[term].name, values[term].spelled) for term in totals]]

        def body(trip: Value, carried: Groups) -> Groups:
            return packed(visit(slots(widen(trip)), unpacked(carried)))

        return unpacked(self.code.loop(trips.to("trunci", "i32"), body, packed(totals)))

    def _reduce(self, reductions: Reductions, number: int, later: Sequence[Term]) -> Totals:
        operands = [term.args[0] for term in reductions.plain]
        self._prepare(operands)
        read_later = behind([*later, *(store.value for store in self.work.stores)], [*self._known, *reductions.terms])
        last_reads = set(behind(operands)) - set(read_later)

        def visit(slots: Sequence[_Slot], totals: Totals) -> Totals:
            values = self._evaluate(operands, slots, last_reads)
            shares = [
                Share(dict(zip(reductions.plain, own, strict=True)), s.exists)
                for own, s in zip(values, slots, strict=True)
            ]
            return reductions.added(totals, shares)

        if self._held:
            return visit(self._held, reductions.start(self._rows))
        # A CPU's lanes are its threads.
        lanes = Vectors(self.code, self.sharing.run) if self.code.target.driver == "cpu" else self._rows
        totals = self._sweep(visit, reductions.start(lanes), number % 2 == 1)
        return self._sweep_edges(
            visit, totals if lanes.lanes == self._rows.lanes else reductions.of_lanes(totals, self._rows)
        )

    def _partial(self, term: Term, part: Value) -> Value:
        assert self.split and self.split.partials
        tile, tiles = map(widen, self.tile)
        number = (tiles * self._reductions.index(term) + tile) * widen(self.split.parts) + widen(part)
        return self.code.advance(self.split.partials, number * (PARTIAL_BYTES * self._rows.lanes))

    def _leave_partials(self, totals: Totals) -> None:
        def store() -> None:
            for term, value in totals.items():
                self.code.store(self._rows.unwrap(value), self._partial(term, self.part), self._partial_alignment)

        self.code.when(both(self.exists, self.team.member.equals(0)), store)

    @property
    def _partial_alignment(self) -> int:
        return min(16, PARTIAL_BYTES * self._rows.lanes)

    def _read_partials(self, reductions: Reductions) -> Totals:
        assert self.split
        parts, team = widen(self.split.parts), self.sharing.team

        def slots(trip: Value) -> list[_Slot]:
            numbers = [(trip * _PARTIALS_IN_FLIGHT + n) * team + self._member for n in range(_PARTIALS_IN_FLIGHT)]
            return [_Slot(smaller(number, parts - 1), self._rows, number < parts) for number in numbers]

        def read(term: Term, slot: _Slot) -> Value:
            place, spelled = self._partial(term, slot.column), self._rows.spell(term.type)
            return self._rows.wrap(self.code.load(place, spelled, self._partial_alignment))

        def visit(own: Sequence[_Slot], totals: Totals) -> Totals:
            return reductions.added(
                totals, [Share({term: read(term, each) for term in totals}, each.exists) for each in own]
            )

        return self._loop(divide_up(parts, team * _PARTIALS_IN_FLIGHT), slots, visit, reductions.start(self._rows))

    def _store(self, passes: int) -> None:
        code, stores = self.code, self.work.stores
        self._prepare([term for store in stores for term in store])
        wide, single = ([store for store in stores if store.is_wide == each] for each in (True, False))
        values = [store.value for store in wide]

        def store_slot(slot: _Slot, own: Sequence[Value]) -> None:
            for (row, _), value in zip(wide, own, strict=True):
                self._memory.store(row.detail, self._known[row], slot.column, value, slot.vectors)

        def visit(slots: Sequence[_Slot], totals: Totals) -> Totals:
            for slot, own in zip(slots, self._evaluate(values, slots, set(behind(values))), strict=True):
                code.when(both(self.exists, slot.exists), partial(store_slot, slot, own))
            return totals

        def store_singles() -> None:
            for row, value in single:
                self._memory.store(row.detail, self._known[row], None, self._known[value], self._rows)

        if wide and self._held:
            visit(self._held, {})
        elif wide:
            self._sweep_edges(visit, self._sweep(visit, {}, passes % 2 == 1))
        if single:
            code.when(both(self.exists, (self.team.member | self.part).equals(0)), store_singles)

    def _prepare(self, roots: Sequence[Term]) -> None:
        """Work out, ahead of any loop, what they need that does not change along the row."""
        for term in behind(roots, self._known):
            if not term.is_wide:
                self._known[term] = self._compute(term, None, False)

    def _value(self, term: Term) -> Value:
        self._prepare([term])
        return self._known[term]

    def _evaluate(self, roots: Sequence[Term], slots: Sequence[_Slot], last_reads: set[Term]) -> Iterator[list[Value]]:
        """For each slot in turn. All their loads are issued at once, before any of that."""
        needed = behind(roots, [*self._known, *slots[0].known])
        if loads := [term for term in needed if term.kind == "load"]:
            for slot in slots:
                slot.known |= {term: self._compute(term, slot, term in last_reads) for term in loads}
            self.code.keep_order()

        def values_of(slot: _Slot) -> list[Value]:
            for term in (term for term in needed if term not in slot.known):
                slot.known[term] = self._compute(term, slot, False)
            return [self._at(root, slot) for root in roots]

        return map(values_of, slots)

    def _divides_slowly(self, division: Term) -> bool:
        return self.code.target.driver != "cpu" and division.type == "f32" and "afn" not in division.detail[1]

    def _at(self, term: Term, slot: _Slot | None) -> Value:
        return self._known[term] if slot is None else slot.known.get(term) or slot.vectors.of(self._known[term])

    def _compute(self, term: Term, slot: _Slot | None, is_last_read: bool) -> Value:
        vectors = slot.vectors if slot else self._rows
        if term.kind == "uniform":
            return vectors.of(Value(self.code, term.detail, term.type))
        if term.kind == "row":
            return self._memory.row(
                term.detail, [*self.indices, self._start], [self._known[each] for each in term.args]
            )
        if term.kind == "load":
            return self._memory.load(
                _array(term), self._known[term.args[0]], slot.column if slot else None, vectors, is_last_read
            )
        if term.kind == "index":
            first = widen(slot.column) + self._start if slot else widen(self.indices[term.detail])
            counts = term.detail == (len(self.indices) - 1 if self.sharing.across else COLUMN)
            return (vectors.counting_from(first) if counts else vectors.of(first)).to("index_cast", "index")
        if slot and term.is_op("arith.divf") and not term.args[1].is_wide and self._divides_slowly(term):
            return vectors.divided(self._at(term.args[0], slot), self._known[term.args[1]])
        return vectors.copy(term.detail, [self._at(arg, slot) for arg in term.args], term.type)


def _array(load: Term) -> Array:
    return load.args[0].detail  # type: ignore[no-any-return]
