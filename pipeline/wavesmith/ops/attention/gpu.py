"""A GPU's workgroup: two products a tile of keys, with the softmax between them in registers.

Values load during the first product and the next keys during the second, so LDS holds one tile of each.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from itertools import chain, product
from operator import add, or_

from wavesmith.codegen.emitter import Groups, divide
from wavesmith.codegen.tiles.feeds import end_direct_group, wait_for_direct_groups
from wavesmith.codegen.tiles.instructions import Fma, Registers
from wavesmith.codegen.tiles.lds import Image
from wavesmith.codegen.values import Value, where
from wavesmith.ops.attention.feeds import Feeds
from wavesmith.ops.attention.results import Finished, Part, StoreResults, store_in_out
from wavesmith.ops.attention.schedule import Tile
from wavesmith.ops.attention.scores import LOWEST, Scores, highest
from wavesmith.ops.attention.tasks import Task
from wavesmith.ops.thread_programs import ThreadProgram

Pair = tuple[int, int]


@dataclass
class Workgroup:
    """Its running state is three lists: the maxima and totals of a lane's rows, and the registers of its sums."""

    program: ThreadProgram
    tile: Tile
    store_results: StoreResults = store_in_out

    def write(self) -> None:
        tile, self._code = self.tile, self.program.code
        self.program.schedule = tile.numbers()
        self.program.promises.append(tile.broken_promises)
        self._lds = self._code.allocate_lds(tile.lds_bytes)
        self._task = Task(self.program, tile.spec, tile.tile_m, tile.tile_n, tile.is_split, tile.passes)
        self._code.when(self._task.height > 0, self._write_rows)

    def _write_rows(self) -> None:
        code, tile, task, instruction = self._code, self.tile, self._task, self.tile.instruction
        self._scores, self._feeds = Scores(task), Feeds(task, tile, self._lds)
        wave, self._lane = divide(self.program.thread, code.target.wave_size)
        self._first_row = wave * (tile.fragments * instruction.m)
        row, self._first_key = tile.layout.first(self._lane)
        more_rows = [down * instruction.m + more for down in range(tile.fragments) for more in instruction.lane_rows]
        self._rows = [task.row(self._first_row + row + more) for more in more_rows]
        values = product(range(tile.fragments), range(tile.tile_n // instruction.n * instruction.sums_per_lane))
        self._places = [self._place(down, value) for down, value in values]
        self._zero = instruction.zero(code)
        state = [[code.constant(first, "f32")] * len(self._rows) for first in (LOWEST, 0)]
        state.append(self._zero * (tile.fragments * tile.value_fragments))
        state = self._maybe(task.start < task.end, lambda: self._run(state), state)
        self._finish(*state)

    def _place(self, down: int, value: int) -> Pair:
        """Which of all the lane's rows a value of a wave's fragments is in, and its key."""
        row, key = self.tile.layout.place(value)
        return down * len(self.tile.instruction.lane_rows) + row, key

    def _maybe(self, condition: Value | bool, work: Callable[[], Groups], otherwise: Groups) -> Groups:
        flat = iter(self._code.when(condition, lambda: [*chain(*work())], lambda: [*chain(*otherwise)]))
        return [[next(flat) for _ in group] for group in otherwise]

    def _synchronize(self, *places: Callable[[], None]) -> None:
        code = self._code
        code.keep_order(is_strict=True)
        for place in places:
            place()
        if self.tile.is_direct:
            end_direct_group(code)
            wait_for_direct_groups(code, 0)
        code.barrier()
        code.keep_order(is_strict=True)

    def _run(self, state: Groups) -> Groups:
        code, tile, task, feeds = self._code, self.tile, self._task, self._feeds
        pages = [feeds.pages(task.start + more) for more in (0, tile.tile_n)]
        first_keys, (queries, keys, _) = partial(feeds.keys_or_values, "k", task.start, pages[0]), tile.images
        are_apart = queries.start != keys.start
        self._synchronize(feeds.queries(self._scores.negates_queries), *([first_keys()] if are_apart else []))
        self._queries: dict[Pair, Registers] = {}
        if not tile.keeps_queries_in_lds:
            self._queries = {each: self._query(*each) for each in product(range(tile.fragments), range(tile.steps))}
            code.barrier()
        if not are_apart:
            self._synchronize(first_keys())

        def turn(number: Value, carried: Groups) -> Groups:
            first, (own_pages, next_pages, *state) = task.start + number * tile.tile_n, carried
            keys = [first + self._first_key + more for _, more in self._places]
            masks = [
                self._scores.mask_at(self._rows[row], key) for (row, _), key in zip(self._places, keys, strict=True)
            ]
            place_values, later_pages = (
                feeds.keys_or_values("v", first, own_pages),
                feeds.pages(first + 2 * tile.tile_n),
            )
            is_needed = masks[0] is None or code.any_lane(
                reduce(or_, (self._scores.lets_through(each) for each in masks if each))
            )

            def score() -> Groups:
                return self._rescaled(self._scored(first, keys, masks), state)

            scores, *moved = self._maybe(is_needed, score, [[code.zeros("f32")] * len(keys), *state])
            self._synchronize(place_values)
            place_keys = feeds.keys_or_values("k", first + tile.tile_n, next_pages)
            added = self._maybe(is_needed, lambda: self._weighted(scores, *moved), moved)
            self._synchronize(place_keys)
            return [next_pages, later_pages, *added]

        return code.loop(task.turns, turn, [*pages, *state])[2:]

    def _read(self, image: Image, fragment: int, step: int) -> Registers:
        code, tile, instruction, item = self._code, self.tile, self.tile.instruction, self.tile.spec.dtype.size
        are_queries, are_keys = (image is each for each in tile.images[:2])

        def locate(outer: Value, byte: Value, more: int, more_bytes: int) -> Value:
            more += fragment * (instruction.m if are_queries else instruction.n)
            more_bytes += step * instruction.step_bytes
            if not image.along_k:
                return image.at(code, self._lds, divide(byte, item)[0], outer * item, more_bytes // item, more * item)
            if are_keys:
                outer, more = tile.layout.key_of(outer), tile.layout.key_of(more)
            return image.at(code, self._lds, outer + self._first_row if are_queries else outer, byte, more, more_bytes)

        return instruction.read(code, locate, self._lane, not are_queries, image.along_k)

    def _query(self, down: int, step: int) -> Registers:
        return self._queries.get((down, step)) or self._read(self.tile.images[0], down, step)

    def _product(
        self,
        image: Image,
        steps: int,
        left: Callable[[int, int], Registers],
        sums: Sequence[Registers],
        prepare: Callable[[int, int], None] | None = None,
    ) -> list[Registers]:
        """`sums` run across, and then down. Fragments are read from LDS some time before they are multiplied."""
        code, tile, sums = self._code, self.tile, list(sums)
        across, left = len(sums) // tile.fragments, cache(left)
        order = list(product(range(steps), range(across)))
        reads: Iterator[Registers] = (self._read(image, fragment, step) for step, fragment in order)
        waiting = [next(reads) for _ in order[: tile.reads_ahead]]
        for step, fragment in order:
            waiting.append(next(reads, []))
            factors, right = [left(down, step) for down in range(tile.fragments)], waiting.pop(0)
            code.keep_order()
            if prepare:
                prepare(step + 1, fragment)
            for place, factor in zip(range(fragment, len(sums), across), factors, strict=True):
                sums[place] = tile.instruction.multiply(code, factor, right, sums[place])
                if isinstance(tile.instruction, Fma) and code.target.driver == "hip":  # or LLVM does all reads first
                    sums[place] = [code.opaque(each, "v", is_fixed=True) for each in sums[place]]
        return sums

    def _scored(self, first: Value, keys: Sequence[Value], masks: Sequence[Value | None]) -> list[Value]:
        code, tile, scores = self._code, self.tile, self._scores
        zeros = [self._zero] * (tile.fragments * tile.tile_n // tile.instruction.n)
        sums = self._product(tile.images[1], tile.steps, self._query, zeros)
        raw = [value for fragment in sums for register in fragment for value in code.elements(register)]
        rows = [self._rows[row] for row, _ in self._places]
        found = list(map(scores.changed, raw, rows, keys, masks))

        def hide() -> list[Value]:
            places = zip(found, rows, self._places, strict=True)
            return [scores.within_reach(score, row, first + self._first_key, more) for score, row, (_, more) in places]

        return code.when(self._task.is_edge(first), hide, lambda: found)

    def _across_lanes(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        for bit in self.tile.layout.partners:
            value = combine(value, self._code.from_lane(value, "xor", bit))
        return value

    def _rescaled(self, scores: list[Value], state: Groups) -> Groups:
        """A row's maximum is left behind until a weight would pass 2 ** slack, which after a few tiles is rare."""
        code, tile, (tops, totals, sums) = self._code, self.tile, state
        own = [
            reduce(highest, (score for score, (row, _) in zip(scores, self._places, strict=True) if row == number))
            for number in range(len(tops))
        ]
        passes = [(new - top) * self._scores.to_bits > tile.slack for new, top in zip(own, tops, strict=True)]

        def rescale() -> Groups:
            moved = [highest(top, self._across_lanes(new, highest)) for new, top in zip(own, tops, strict=True)]
            factors = list(map(self._scores.weight, tops, moved))
            values = [code.elements(register) for register in sums]
            size, each_down = len(values[0]), len(sums) // tile.fragments
            scaled = [
                [value * factors[self._place(n // each_down, n * size + i)[0]] for i, value in enumerate(register)]
                for n, register in enumerate(values)
            ]
            far = [where(self._scores.is_far(top), top, 0.0) for top in moved]
            lowered = [score - far[row] for score, (row, _) in zip(scores, self._places, strict=True)]
            return [
                lowered,
                moved,
                [a * b for a, b in zip(totals, factors, strict=True)],
                list(map(code.vector, scaled)),
            ]

        return self._maybe(
            code.any_lane(reduce(or_, [*passes, *map(self._scores.is_far, tops)])), rescale, [scores, *state]
        )

    def _fragments(self, sums: Sequence[Value]) -> list[Registers]:
        return [list(sums[first : first + len(self._zero)]) for first in range(0, len(sums), len(self._zero))]

    def _weighted(self, scores: Sequence[Value], tops: list[Value], totals: list[Value], sums: list[Value]) -> Groups:
        tile, totals = self.tile, totals.copy()

        @cache
        def weight(number: int) -> Value:
            row = self._places[number][0]
            found = self._scores.quick_weight(scores[number], tops[row])
            totals[row] += found
            return found

        def weights(down: int, step: int) -> Registers:
            own = [weight(down * len(scores) // tile.fragments + value) for value in tile.layout.values_in(step)]
            return tile.layout.factor(self._code, own, self._lane, step)

        def prepare(step: int, fragment: int) -> None:
            """A few of the next step's weights go beside each matrix instruction."""
            own = tile.layout.values_in(step) if step < steps else range(0)
            share = -(-len(own) // tile.value_fragments)
            for down, value in product(range(tile.fragments), own[fragment * share :][:share]):
                weight(down * len(scores) // tile.fragments + value)

        steps = tile.tile_n // tile.layout.step_keys
        added = self._product(
            tile.images[2], steps, weights, self._fragments(sums), prepare if tile.spreads_softmax else None
        )
        return [tops, totals, [register for fragment in added for register in fragment]]

    def _finish(self, tops: list[Value], totals: list[Value], sums: list[Value]) -> None:
        code, tile, instruction, spec = self._code, self.tile, self.tile.instruction, self.tile.spec
        fragments, first_column = self._fragments(sums), instruction.first_sum(self._lane)[1]
        first_column += self._task.pass_number * tile.columns
        surely_inside = spec.v_size - (tile.passes - 1) * tile.columns
        finished = partial(Finished, self.program, spec, store_results=self.store_results)
        ending = partial(Part, self._task) if tile.is_split else finished
        for number, (down, more) in enumerate(product(range(tile.fragments), instruction.lane_rows)):
            row = self._rows[number]
            result = ending(row, tops[number] * self._scores.unit, self._across_lanes(totals[number], add))
            own = fragments[down * tile.value_fragments :][: tile.value_fragments]
            pieces = {
                across * instruction.n + count * instruction.pitch: piece
                for across, fragment in enumerate(own)
                for count, piece in enumerate(instruction.row(code, fragment, self._lane, more))
            }

            def store(result: Part | Finished = result, pieces: dict[int, list[Value]] = pieces) -> None:
                code.when(first_column.equals(0), result.store_totals)
                for start, piece in pieces.items():
                    is_inside = start + instruction.pitch <= surely_inside or first_column + start < spec.v_size
                    code.when(is_inside, partial(result.store, first_column + start, piece))

            code.when(row.exists, store)
