"""DPP: the first source of a vector instruction comes from another lane."""

from collections.abc import Callable

import numpy as np

from wavesmith.sim.arrays import Array, Lanes
from wavesmith.sim.decode.context import Context, Modifiers
from wavesmith.sim.faults import Unsupported
from wavesmith.sim.state.registers import Value
from wavesmith.sim.state.waves import Waves

# Gives the moved value, and the lanes that the instruction then writes.
Shuffle = Callable[[Waves, Value], tuple[Value, Array | None]]

# The lane that each lane reads, or -1. A row has 16 lanes.
_PATTERNS: dict[str, Callable[[Lanes, int], Lanes]] = {
    "row_shl": lambda lane, n: np.where(lane % 16 + n < 16, lane + n, -1),
    "row_shr": lambda lane, n: np.where(lane % 16 >= n, lane - n, -1),
    "row_ror": lambda lane, n: lane & ~15 | (lane - n) & 15,
    "row_mirror": lambda lane, n: lane ^ 15,
    "row_half_mirror": lambda lane, n: lane ^ 7,
    "row_xmask": lambda lane, n: lane ^ n,
    "row_share": lambda lane, n: lane & ~15 | n,
    "row_newbcast": lambda lane, n: lane & ~15 | n,
    "row_bcast": lambda lane, n: (lane & ~n) - 1,
    "wave_shl": lambda lane, n: np.where(lane < 63, lane + 1, -1),
    "wave_shr": lambda lane, n: lane - 1,
    "wave_rol": lambda lane, n: (lane + 1) % 64,
    "wave_ror": lambda lane, n: (lane - 1) % 64,
}


def _pattern(modifiers: Modifiers, lane: Array) -> Lanes:
    for name, size in (("quad_perm", 4), ("dpp8", 8)):
        if len(picks := modifiers.numbers(name)) == size:
            return lane & -size | np.array(picks)[lane % size]
    for name, pattern in _PATTERNS.items():
        if (amount := modifiers.choice(name, ("", *map(str, range(32))))) is not None:
            return pattern(lane, int(amount or 0))
    modifiers.check_all_taken()
    raise Unsupported("DPP without a lane pattern")


def decode_dpp(modifiers: Modifiers, context: Context) -> Shuffle:
    lane = np.arange(context.lanes)
    rows = modifiers.number("row_mask", 15)
    banks = modifiers.number("bank_mask", 15)
    enabled = (rows >> lane // 16) & (banks >> lane // 4 % 4) & 1 != 0
    # Older assemblers spell the set bit as bound_ctrl:0.
    reads_zero = modifiers.choice("bound_ctrl", ("0", "1")) is not None
    reads_zero |= any(word.startswith("dpp8") for word in modifiers.words)
    reads_inactive = modifiers.number("fi")
    sources = _pattern(modifiers, lane)

    def shuffle(waves: Waves, value: Value) -> tuple[Value, Array | None]:
        valid = sources >= 0
        if waves.active is not None and not reads_inactive:
            valid = valid & waves.active[:, sources]
        moved = value.moved(lambda bits: waves.spread(bits).take(sources, axis=1) * valid)
        where = enabled if reads_zero else enabled & valid
        if waves.active is not None:
            where = where & waves.active
        return moved, None if where.all() else waves.spread(where)

    return shuffle
