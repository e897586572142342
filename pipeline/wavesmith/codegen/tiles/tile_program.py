"""One workgroup's part of a matrix product, written out from a schedule's numbers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from wavesmith.codegen.emitter import Emitter, Groups, divide, divide_up, smaller
from wavesmith.codegen.tiles.feeds import DenseFeed, Feed, Share, TransposingFeed
from wavesmith.codegen.tiles.instructions import Registers, Row
from wavesmith.codegen.tiles.main_loop import MainLoop
from wavesmith.codegen.tiles.product import MX_BLOCK, Epilogue, Matrix
from wavesmith.codegen.tiles.results import Axis, Results
from wavesmith.codegen.tiles.scale_feeds import RingFeed, ScaleFeed
from wavesmith.codegen.tiles.tiling import Tiling
from wavesmith.codegen.values import Value

Rows = list[tuple[Value, Callable[[], Row]]]  # for each of a lane's rows, where it is and its sums
SlabScales = Callable[[Value, Value], Value]


def ask_for_workgroups(code: Emitter, count: Value, batches: Value) -> None:
    sizes = ", ".join(size.to("index_castui", "index").name for size in (count, batches))
    code.effect(f"iree_codegen.workgroup_count_hint({sizes})")


def batch_number(code: Emitter) -> Value:
    return code.index("hal.interface.workgroup.id[1] : index")


def tile_of_workgroup(code: Emitter, rows: Value, columns: Value, group_m: int, xcds: int = 1) -> tuple[Value, Value]:
    """Its row and column among the tiles. Workgroups go down a band of `group_m` rows, and then across."""
    number = code.index("hal.interface.workgroup.id[0] : index")
    if xcds > 1:  # workgroups are dealt to the dies in turn; give each die's cache a run of tiles
        (turn, die), (each, extra) = divide(number, xcds), divide(rows * columns, xcds)
        number = die * each + smaller(die, extra) + turn
    band, within = divide(number, columns * group_m)
    # LLVM divides small numbers in vector registers.
    column, row = divide(within, smaller(rows - band * group_m, group_m))
    row, column = code.uniform(row), code.uniform(column)
    return band * group_m + row, column


@dataclass
class TileProgram:
    """Sizes are i32 values. Each factor is a matrix of (M or N) by K, and so are MX scales."""

    code: Emitter
    tiling: Tiling
    m: Value
    n: Value
    k: Value
    batches: Value
    # Its tile's first row and column, if the caller has chosen those.
    start: tuple[Value, Value] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        code = self.code
        self.lds = code.allocate_lds(self.tiling.lds_bytes)
        self.thread = code.thread(self.tiling.threads)
        self._lane = divide(self.thread, code.target.wave_size)[1]
        self._wave_start = self._start_of(self.thread)
        self._tile_start = self.start or self._choose_tile()

    def _start_of(self, thread: Value) -> tuple[Value, Value]:
        """Where in the tile its wave's part begins."""
        schedule = self.tiling.schedule
        down, across = divide(divide(thread, self.code.target.wave_size)[0], schedule.waves_n)
        return down * (schedule.tile_m // schedule.waves_m), across * (schedule.tile_n // schedule.waves_n)

    def _choose_tile(self) -> tuple[Value, Value]:
        schedule = self.tiling.schedule
        rows, columns = divide_up(self.m, schedule.tile_m), divide_up(self.n, schedule.tile_n)
        ask_for_workgroups(self.code, rows * columns, self.batches)
        row, column = tile_of_workgroup(self.code, rows, columns, schedule.group_m, schedule.xcds)
        return row * schedule.tile_m, column * schedule.tile_n

    def share_of(self, matrix: Matrix, is_b: bool) -> Share:
        schedule = self.tiling.schedule
        size, limit = (schedule.tile_n, self.n) if is_b else (schedule.tile_m, self.m)
        return Share(self.code, matrix, self._tile_start[is_b], size, limit, self.thread, self.tiling.threads)

    def feed(self, matrix: Matrix, is_b: bool, usual: type[DenseFeed] = DenseFeed) -> Feed:
        tiling = self.tiling
        factor, image = tiling.factors[is_b], tiling.images[is_b]
        kind = TransposingFeed if tiling.transposes_in_registers(factor) else usual
        is_nontemporal = tiling.schedule.nontemporal_b if is_b else tiling.schedule.nontemporal_a
        share = replace(self.share_of(matrix, is_b), is_nontemporal=is_nontemporal)
        feed = kind(share, factor, image, tiling.is_direct(factor))
        if matrix.rows and tiling.product.is_regular:
            feed.look_up_rows()
        return feed

    def write(self, a: Matrix, b: Matrix, epilogue: Epilogue, scales: Sequence[Matrix] = ()) -> None:
        feeds = [self.feed(a, False), self.feed(b, True)]
        per_scale = MX_BLOCK // self.tiling.product.values_per_element
        for is_b, matrix in enumerate(scales):
            share = self.share_of(matrix, bool(is_b))
            if self.tiling.rings:
                feeds.append(ring := RingFeed(share, self.tiling.rings[is_b], per_scale, self.k, self.lds))
                ring.prime()
            else:
                feeds.append(ScaleFeed(share, self.tiling.images[2 + is_b], per_scale))
        self.write_from(feeds, epilogue)

    def write_from(self, feeds: Sequence[Feed], epilogue: Epilogue, scales: SlabScales | None = None) -> None:
        """`scales` gives what each of a slab's sums in a row is multiplied by, from the slab's number and the row."""
        instruction, (down, across) = self.tiling.instruction, self.tiling.fragments

        def factors(slab: Value) -> list[Value]:
            assert scales and instruction.lane_rows == (0,)
            row = self._tile_start[0] + self._wave_start[0] + instruction.first_sum(self._lane)[0]
            return [each for i in range(down) for each in [scales(slab, row + i * instruction.m)] * across]

        loop = MainLoop(self.code, self.tiling, feeds, self._read, self.lds, self.k, scales and factors)
        self._store(loop.run(), epilogue)

    def _read(self, is_b: bool, fragment: int, step: int, stage: Value, in_rings: Sequence[Value]) -> Registers:
        code, instruction, image = self.code, self.tiling.instruction, self.tiling.images[is_b]
        start, size = self._wave_start[is_b], self.tiling.product.a.dtype.size
        first_outer = fragment * (instruction.n if is_b else instruction.m)

        def locate(outer: Value, byte: Value, more_outer: int, more_bytes: int) -> Value:
            outer, more_outer, more_bytes = (
                start + outer,
                first_outer + more_outer,
                step * instruction.step_bytes + more_bytes,
            )
            if image.along_k:
                return image.at(code, stage, outer, byte, more_outer, more_bytes)
            return image.at(code, stage, divide(byte, size)[0], outer * size, more_bytes // size, more_outer * size)

        registers = instruction.read(code, locate, self._lane, is_b, image.along_k)
        if self.tiling.product.mx:  # each group of lanes brings the scale of one block of K
            block, outer = divide(self._lane, instruction.m)
            blocks = code.target.wave_size // instruction.m
            if self.tiling.rings:
                ring = self.tiling.rings[is_b]
                own = code.opaque((start + outer) * ring.row_bytes + block + ring.start, "v")  # worked out once
                pointer = code.advance(self.lds, own + in_rings[is_b])
                pointer = code.advance(pointer, first_outer * ring.row_bytes + step * blocks)
            else:
                pointer = self.tiling.images[2 + is_b].at(code, stage, start + outer, block, first_outer, step * blocks)
            registers.append(code.load(pointer, "i8", 1).to("extui", "i32"))
        return registers

    def regroup(self, results: Results, rows: Rows) -> tuple[Results, Rows]:
        """A subclass may deal the sums out among the lanes anew."""
        return results, rows

    def _store(self, sums: Groups, epilogue: Epilogue) -> None:
        code, tiling, instruction = self.code, self.tiling, self.tiling.instruction
        wave_start, own_lane = self._wave_start, self._lane
        if tiling.llvm_attributes:  # worked out before the loop and kept through it, the places would be spilled
            wave_start, own_lane = self._start_of(code.uniform(self.thread)), code.opaque(own_lane, "v", is_fixed=True)
        first_row, first_column = (
            tile + wave + lane
            for tile, wave, lane in zip(self._tile_start, wave_start, instruction.first_sum(own_lane), strict=True)
        )
        row_axis, column_axis = (
            Axis(size, factor.outer_multiple, tile, tiling.loaded_together(factor))
            for size, factor, tile in zip((self.m, self.n), tiling.factors, tiling.tile, strict=True)
        )
        down, across = tiling.fragments

        def row_of(fragment_row: int, row: int) -> Row:
            fragments = sums[fragment_row * across : (fragment_row + 1) * across]
            if tiling.llvm_attributes:  # or LLVM would split each fragment's sums apart, in the loop too
                fragments = [[code.opaque(each, "v", is_fixed=True)] for (each,) in fragments]
            return [piece for each in fragments for piece in instruction.row(code, each, self._lane, row)]

        def room() -> Value:
            code.barrier()
            return code.advance(self.lds, self.thread * (4 * (results.count * results.piece + 1)))

        rows: Rows = [
            (first_row + (i * instruction.m + row), partial(row_of, i, row))
            for i in range(down)
            for row in instruction.lane_rows
        ]
        count = tiling.tile[1] // tiling.schedule.waves_n // instruction.pitch
        results = Results(
            code, epilogue, row_axis, column_axis, first_column, count, instruction.piece, instruction.pitch
        )
        if epilogue.merge:
            results, rows = results.merged(rows)
        results, rows = self.regroup(replace(results, is_nontemporal=tiling.schedule.nontemporal_stores), rows)
        is_tidy = (
            epilogue.is_regular and tiling.product.b.outer_multiple % max(results.piece, results.columns.group) == 0
        )
        end = self._tile_start[1] + tiling.tile[1]
        results.write(rows, divide(end, epilogue.span)[0] if epilogue.span > 1 else end, None if is_tidy else room)
