"""The three kinds of kernel, each with the numbers that it is written from."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from wavesmith.codegen.tiles.product import CHUNK
from wavesmith.codegen.tiles.tiling import Tiling
from wavesmith.codegen.values import Value
from wavesmith.ops.quantized_linear.few_rows.fragments import Fragment
from wavesmith.ops.quantized_linear.spec import ANY_K
from wavesmith.ops.thread_programs import Numbers
from wavesmith.ops.weights.decoders import decoder_for
from wavesmith.ops.weights.reader import OCTET, run_of, table_bytes
from wavesmith.ops.weights.schemes import Scheme

PAIRS = 256  # entries in the table of two levels for each byte
X_LINE = 128  # bytes of a row of shared x that lie together in LDS
_MANY_ROWS = 64  # a lane then has more sums in a step than weights


class Site(NamedTuple):
    """Where a workgroup's part of a product lies."""

    first_row: Value
    end_row: Value  # of the rows that go with its weights
    first_column: Value
    n: Value
    k: Value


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
    scheme: Scheme
    table_copies: int
    nontemporal: bool
    resident: int  # workgroups that should fit on a CU
    abreast: int = 0  # waves side by side, which read x from LDS. With 0, each loads its own x from memory.
    direct_to_lds: bool = False

    @property
    def name(self) -> str:
        return f"shared_{self.rows}x{self.columns}x{self.depth}" if self.abreast else f"rows_{self.rows}"

    @property
    def waves_n(self) -> int:
        return self.abreast or 1

    @property
    def waves_k(self) -> int:
        return self.waves // self.waves_n

    @property
    def depth(self) -> int:
        """Of K, in one turn of all the waves."""
        return self.waves_k * self.step

    @property
    def loads_ahead(self) -> bool:
        """Whether the next weights get registers of their own. With few rows of 4-bit codes, that only slows them."""
        return self.rows >= 16 or self.scheme.bits == 8

    @property
    def is_loose(self) -> bool:
        """Whether a lane's codes may start anywhere in a byte or a block."""
        return self.k_multiple == ANY_K

    @property
    def threads(self) -> int:
        return self.waves * self.fragment.target.wave_size

    @property
    def columns(self) -> int:
        return self.waves_n * self.fragments * self.fragment.columns

    @property
    def run(self) -> int:
        return OCTET * self.fragment.octets if self.is_loose else run_of(self.scheme)

    @property
    def step(self) -> int:
        return self.run * self.fragment.groups

    @property
    def segments(self) -> int:
        """In a step. Loose weights are scaled one by one."""
        if not self.fragment.is_matrix:
            return self.fragment.groups
        if self.is_loose or self.scales_first:
            return 1
        return max(1, self.step // math.gcd(self.k_multiple, self.scheme.block_size))

    @property
    def takes_pairs(self) -> bool:
        """Straight from the decoder."""
        return self.fragment.takes_pairs and not self.is_loose and not self.rounds_weights

    @property
    def rounds_weights(self) -> bool:
        """Whether it scales weights and not sums: if that is less work, or if segments would need slots."""
        fragment, scheme = self.fragment, self.scheme
        is_cheap = decoder_for(scheme, fragment.target).scales_pairs(scheme, fragment.target, fragment.dtype)
        segment = math.gcd(self.k_multiple, scheme.block_size)
        cannot_trade = segment < (self.run if fragment.groups == 4 else self.step)
        return bool(self.abreast) and (is_cheap or self.rows >= _MANY_ROWS or cannot_trade)

    @property
    def scales_first(self) -> bool:
        """Blocks that are shorter than a lane's run are scaled before the multiply."""
        return self.scheme.block_size in range(1, self.run) or self.rounds_weights

    @property
    def has_ragged_steps(self) -> bool:
        """Whether K may end inside a segment, so that x must be masked."""
        return self.k_multiple < self.step // self.segments

    @property
    def parts(self) -> int:
        """Of a step, each with sums of its own."""
        return self.segments if self.trades else 1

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
        return -(-self.rows // self.tile_rows)

    @property
    def table_bytes(self) -> int:
        return (
            4
            * PAIRS
            * self.table_copies
            * (self.takes_pairs and decoder_for(self.scheme, self.fragment.target).looks_up_pairs)
        )

    @property
    def lds_bytes(self) -> int:
        for_x = 2 * self.rows * self.depth * self.fragment.dtype.size * bool(self.abreast)
        return max(self.table_bytes + for_x, self.sum_bytes + CHUNK * self.threads) + table_bytes(self.scheme)

    @property
    def sum_pitch(self) -> int:
        """Words in a row of sums in LDS. The padding spreads a wave's stores over the banks."""
        return self.columns + 4

    @property
    def sum_bytes(self) -> int:
        return 4 * self.waves_k * self.slot_segments * self.row_tiles * self.tile_rows * self.sum_pitch

    def numbers(self) -> Numbers:
        copies: Numbers = {"table_copies": self.table_copies} if self.table_bytes else {}
        return {
            "rows": self.rows,
            "fragments": self.fragments,
            "waves": self.waves,
            "nontemporal_loads": self.nontemporal,
            **({"waves_n": self.abreast, "direct_to_lds": self.direct_to_lds} if self.abreast else {}),
            **copies,
        }


@dataclass(frozen=True)
class Tiles:
    tiling: Tiling
    scheme: Scheme | None  # of the weights, if they are decoded on their way to LDS
    resident = 1

    @property
    def is_loose(self) -> bool:
        return not self.tiling.product.is_regular

    @property
    def is_narrow(self) -> bool:
        """Whether it multiplies codes."""
        return self.tiling.product.a.dtype.size == 1

    @property
    def name(self) -> str:
        return f"{'narrow_' * self.is_narrow}tiles_{self.rows}x{self.columns}"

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
        return self.tiling.lds_bytes + (table_bytes(self.scheme) if self.scheme else 0)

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
        return self.segment == OCTET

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
