"""The three kinds of kernel, each with the numbers that it is written from."""

from dataclasses import dataclass

from wavesmith.codegen.tiles.tiling import Tiling
from wavesmith.ops.quantized_linear.fragments import Fragment
from wavesmith.ops.quantized_linear.spec import ANY_K
from wavesmith.ops.quantized_linear.weights import RUN, SCALING_BYTES, WORD

PAIRS = 256  # entries in the table of two levels for each byte
Numbers = dict[str, int | bool | str]


@dataclass(frozen=True)
class FewRows:
    """A segment is a stretch of K that has one scale.

    A multiply adds up all of a wave's groups, so it must not span segments. Either each segment has slots of its own,
    which is free while there are slots to spare, or the groups first trade codes.
    """

    fragment: Fragment
    rows: int
    fragments: int  # of weights, side by side in a wave
    waves: int
    k_multiple: int
    block_size: int
    table_copies: int
    nontemporal: bool
    resident: int  # workgroups that should fit on a CU

    @property
    def name(self) -> str:
        return f"rows_{self.rows}"

    @property
    def is_loose(self) -> bool:
        """Whether a lane's codes may start anywhere in a byte or a block."""
        return self.k_multiple == ANY_K

    @property
    def threads(self) -> int:
        return self.waves * self.fragment.target.wave_size

    @property
    def columns(self) -> int:
        return self.fragments * self.fragment.columns

    @property
    def run(self) -> int:
        return WORD * self.fragment.words if self.is_loose else RUN

    @property
    def step(self) -> int:
        return self.run * self.fragment.groups

    @property
    def segments(self) -> int:
        """In a step. Loose weights are scaled one by one."""
        if not self.fragment.is_matrix:
            return self.fragment.groups
        return 1 if self.is_loose else max(1, self.step // min(self.k_multiple, self.block_size))

    @property
    def trades(self) -> bool:
        fragment = self.fragment
        return (
            fragment.is_matrix
            and fragment.groups == 4
            and self.segments > 1
            and self.rows * self.segments > fragment.slots
        )

    @property
    def slot_segments(self) -> int:
        return 1 if self.trades else self.segments

    @property
    def tile_rows(self) -> int:
        """Rows of x in one multiply."""
        return self.fragment.slots // self.slot_segments

    @property
    def row_tiles(self) -> int:
        return self.rows // self.tile_rows

    @property
    def table_bytes(self) -> int:
        return 4 * PAIRS * self.table_copies * (self.fragment.is_matrix and not self.is_loose)

    @property
    def lds_bytes(self) -> int:
        return max(self.table_bytes, 4 * self.waves * self.slot_segments * self.rows * self.columns) + SCALING_BYTES

    def numbers(self) -> Numbers:
        copies: Numbers = {"table_copies": self.table_copies} if self.table_bytes else {}
        return {
            "rows": self.rows,
            "fragments": self.fragments,
            "waves": self.waves,
            "nontemporal_loads": self.nontemporal,
            **copies,
        }


@dataclass(frozen=True)
class Tiles:
    tiling: Tiling
    resident = 1

    @property
    def name(self) -> str:
        return f"tiles_{self.rows}x{self.columns}"

    @property
    def rows(self) -> int:
        return self.tiling.schedule.tile_m

    @property
    def columns(self) -> int:
        return self.tiling.schedule.tile_n

    @property
    def threads(self) -> int:
        return self.tiling.threads

    @property
    def lds_bytes(self) -> int:
        return self.tiling.lds_bytes + SCALING_BYTES

    def numbers(self) -> Numbers:
        return self.tiling.schedule.numbers()


@dataclass(frozen=True)
class CpuTask:
    rows: int
    columns: int
    depth: int  # of K, at a time
    register_rows: int
    register_columns: int
    segment: int  # of K, with one scale
    threads = resident = 1

    @property
    def name(self) -> str:
        return f"rows_{self.register_rows}"

    @property
    def is_loose(self) -> bool:
        return self.segment < RUN

    @property
    def is_direct(self) -> bool:
        return self.register_rows == 1 and not self.is_loose

    @property
    def panel_bytes(self) -> int:
        return 0 if self.is_direct else 4 * self.register_columns * self.depth

    @property
    def stack_bytes(self) -> int:
        return self.panel_bytes + 4 * self.rows * self.columns

    def numbers(self) -> Numbers:
        sizes = self.rows, self.columns, self.depth, self.register_rows, self.register_columns
        return dict(
            zip(("task_rows", "task_columns", "task_depth", "register_rows", "register_columns"), sizes, strict=True)
        )


Shape = FewRows | Tiles | CpuTask
