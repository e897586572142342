"""The loop over K: a pipeline from global memory through LDS to the matrix instructions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

from wavesmith.codegen.emitter import Emitter, Groups, divide, divide_up
from wavesmith.codegen.tiles import order
from wavesmith.codegen.tiles.feeds import Feed, Slab, end_direct_group, wait_for_direct_groups
from wavesmith.codegen.tiles.instructions import Registers
from wavesmith.codegen.tiles.tiling import Tiling
from wavesmith.codegen.values import Value, fma, where

# (is B, which of the wave's fragments, step of K, the stage of LDS, the slab's place in each ring) -> the fragment.
Reader = Callable[[bool, int, int, Value, Sequence[Value]], Registers]


@dataclass
class MainLoop:
    code: Emitter
    tiling: Tiling
    feeds: Sequence[Feed]
    read: Reader
    lds: Value
    k: Value
    factors: Callable[[Value], Sequence[Value]] | None = None  # from a slab's number, for each fragment of its sums
    # What a thread holds, as it stands at the line being written.
    _sums: Groups = field(default_factory=list)
    _fragments: Groups = field(default_factory=list)  # A's, then B's
    _in_flight: Groups = field(default_factory=list)  # for each transfer
    _in_rings: list[Value] = field(default_factory=list)  # where the scales of the slab being read are

    def __post_init__(self) -> None:
        tiling, (rows, columns) = self.tiling, self.tiling.fragments
        self._sums = [tiling.instruction.zero(self.code)] * (rows * columns)
        self._transfers = [(feed, transfer) for feed in self.feeds for transfer in range(feed.transfers)]
        self._has_direct = any(feed.is_direct for feed in self.feeds)
        self._is_ragged = tiling.product.k_multiple % tiling.depth != 0
        self._slabs = divide_up(self.k, tiling.depth).apply("arith.maxsi", 1)
        self._read_order = [0, *range(rows, rows + columns), *range(1, rows)]  # as the multiplies will need them

    def run(self) -> Groups:
        """A wave's sums, a fragment at a time, row by row."""
        sums = self._pipelined() if self.tiling.product.is_regular else self._gathered()
        return [self.tiling.instruction.settle(self.code, fragment) for fragment in sums]

    def _gathered(self) -> Groups:
        def turn(slab: Value, sums: Groups) -> Groups:
            self._sums = sums
            self.code.barrier()
            for feed in self.feeds:
                feed.gather(Slab(slab * self.tiling.depth, True, self.k), self.lds)
            self.code.barrier()
            for step in range(self.tiling.steps):
                self._fragments = [self._read(place, step, self.lds) for place in range(len(self._read_order))]
                for place in range(len(self._sums)):
                    self._multiply(place)
            return self._sums

        self.code.main_loops.append("")
        return self.code.loop(self._slabs, turn, self._sums)

    def _slab(self, number: Value) -> Slab:
        """Any slab but the first. Where K is ragged its last slab goes first, so that the loop needs no masks."""
        start = (number - int(self._is_ragged)).apply("arith.muli", self.tiling.depth, flags="overflow<nuw>")
        return Slab(start, number < self._slabs)

    def _pipelined(self) -> Groups:
        """A turn runs from just after one slab's first step is read to the same point in the next.

        So the first reads after a barrier overlap the multiplies of the step before it, and nothing is left at the end.
        """
        code, tiling = self.code, self.tiling
        schedule, stage_bytes = tiling.schedule, tiling.stage_bytes
        stages, has_one_stage = schedule.stages, schedule.stages == 1
        counts = len(self._sums), len(self._read_order), len(self._transfers)
        first, *others = order.phases(schedule.order, tiling.steps, *counts, has_one_stage)
        is_pinned = schedule.order != order.UNPINNED and tiling.target.driver == "hip"
        _, frees_early, after_freeing = "".join(others).partition(order.FREE)
        ends_in_barrier = not (has_one_stage and frees_early)
        letters = "B" * ends_in_barrier + first + "".join(others).replace(order.FREE, "B")
        code.main_loops.append(letters * is_pinned)

        self._fill_pipeline()
        zero, last_stage = code.number(0), code.number((stages - 1) * stage_bytes)
        early = after_freeing.count(order.LOAD)  # loads that go before a slab's arrival
        for place in range(0 if has_one_stage else early):
            self._transfer(place, code.number(stages - 1), code.advance(self.lds, last_stage))
        self._synchronize()
        skipped = order.MULTIPLY + order.LOAD * has_one_stage
        self._in_rings = [zero for _ in tiling.rings]
        self._phase("".join(letter for letter in first if letter not in skipped), 0, zero, zero, last_stage, early)
        if tiling.product.mx:  # or LLVM would carry each scale round the loop as a byte, and widen it in every turn
            self._fragments = [[*chunks, code.opaque(scale, "v")] for *chunks, scale in self._fragments]

        def turn(slab: Value, carried: Groups) -> Groups:
            (reading, writing, *self._in_rings), *rest = carried
            self._sums, self._fragments = rest[: counts[0]], rest[counts[0] : sum(counts[:2])]
            self._in_flight = rest[sum(counts[:2]) :]
            if self.factors:
                totals, factors = self._sums, self.factors(slab)
                self._sums = [tiling.instruction.zero(code)] * counts[0]
            started = early + first.count(order.LOAD)
            for step, (before, phase) in enumerate(pairwise([first, *others]), 1):
                if is_pinned and order.ends_reads_early(before):
                    code.wait_for_lds()
                self._phase(phase, step, slab, reading, writing, started)
                started += phase.count(order.LOAD)
            if self._has_direct and not frees_early:
                end_direct_group(code)
            if ends_in_barrier:
                self._synchronize()
            wrapped = where(reading.equals(last_stage), 0, reading + stage_bytes)
            reading, writing = last_stage - reading if stages == 2 else wrapped, reading
            if has_one_stage:
                reading = writing = zero
            self._in_rings = [code.opaque(ring.slab_offset(slab + 1), "s") for ring in tiling.rings]
            self._phase(first, 0, slab + 1, reading, writing, early)
            if self.factors:
                self._sums = [self._scaled(*each) for each in zip(self._sums, factors, totals, strict=True)]
            return [[reading, writing, *self._in_rings], *self._sums, *self._fragments, *self._in_flight]

        carried = [[zero, last_stage, *self._in_rings], *self._sums, *self._fragments, *self._in_flight]
        if has_one_stage:
            final = code.loop(self._slabs, lambda slab, held: turn(slab, [carried[0], *held])[1:], carried[1:])
        else:
            final = code.loop(self._slabs, turn, carried)[1:]
        if self._has_direct:  # loads past the end still write their zeros
            end_direct_group(code)
            wait_for_direct_groups(code, 0)
        return final[: counts[0]]

    def _scaled(self, sums: Registers, factor: Value, totals: Registers) -> Registers:
        code = self.code
        return [
            fma(new, code.vector([factor] * len(code.elements(new))), old)
            for new, old in zip(sums, totals, strict=True)
        ]

    def _fill_pipeline(self) -> None:
        code, tiling = self.code, self.tiling

        def bring(slab: Slab, stage: Value) -> None:
            fetched = [feed.fetch(transfer, slab, stage) for feed, transfer in self._transfers]
            for (feed, transfer), registers in zip(self._transfers, fetched, strict=True):
                if not feed.is_direct:
                    feed.place(transfer, registers, stage)

        def gather(slab: Slab) -> None:
            for feed in self.feeds:
                feed.gather(slab, self.lds)

        ahead, per_chunk = max(1, tiling.schedule.stages - 1), tiling.product.a.per_chunk
        for number in range(ahead):
            if number:
                bring(self._slab(code.number(number)), code.advance(self.lds, number * tiling.stage_bytes))
            elif self._is_ragged:
                last = Slab((self._slabs - 1) * tiling.depth, True, self.k)
                has_whole_chunks = tiling.product.k_multiple % per_chunk == 0 or divide(self.k, per_chunk)[1].equals(0)
                code.when(has_whole_chunks, partial(bring, last, self.lds), partial(gather, last))
            else:
                bring(Slab(code.number(0), True), self.lds)
            if self._has_direct:
                end_direct_group(code)
        waiting = self._slab(code.number(ahead))
        self._in_flight = [[] if feed.is_direct else feed.fetch(i, waiting, self.lds) for feed, i in self._transfers]

    def _synchronize(self) -> None:
        """The next slab has landed, and every wave has read the one before."""
        self._pin(is_strict=True)
        if self._has_direct:
            wait_for_direct_groups(self.code, self.tiling.schedule.stages - 2)
        self.code.barrier()
        self._pin()

    def _phase(self, letters: str, step: int, slab: Value, reading: Value, writing: Value, started: int) -> None:
        code, stages = self.code, self.tiling.schedule.stages
        arriving: Groups = [[] for _ in self._read_order]
        places = {order.MULTIPLY: iter(range(len(self._sums))), order.READ: iter(self._read_order)}
        for letter, following in zip(letters, letters[1:] + " ", strict=True):
            if letter == order.MULTIPLY:
                self._multiply(next(places[letter]))
            elif letter == order.READ:
                place = next(places[letter])
                arriving[place] = self._read(place, step, code.advance(self.lds, reading))
            elif letter == order.FREE:
                if self._has_direct:
                    end_direct_group(code)
                self._pin(is_strict=True)
                code.barrier()
                slab, writing, started = slab + 1, reading, 0
            else:
                self._transfer(started, slab + (stages - 1), code.advance(self.lds, writing))
                started += 1
                if stages == 1 and started == len(self._transfers):
                    self._synchronize()
            if following != letter:
                self._pin()
        self._fragments = arriving

    def _pin(self, is_strict: bool = False) -> None:
        if self.tiling.schedule.order != order.UNPINNED:
            self.code.keep_order(is_strict)

    def _transfer(self, place: int, slab: Value, stage: Value) -> None:
        feed, transfer = self._transfers[place]
        if not feed.is_direct:
            feed.place(transfer, self._in_flight[place], stage)
            slab += 1
        self._in_flight[place] = feed.fetch(transfer, self._slab(slab), stage)

    def _read(self, place: int, step: int, stage: Value) -> Registers:
        rows = self.tiling.fragments[0]
        return self.read(place >= rows, place - rows if place >= rows else place, step, stage, self._in_rings)

    def _multiply(self, place: int) -> None:
        rows, columns = self.tiling.fragments
        a, b = self._fragments[place // columns], self._fragments[rows + place % columns]
        self._sums[place] = self.tiling.instruction.multiply(self.code, a, b, self._sums[place])
