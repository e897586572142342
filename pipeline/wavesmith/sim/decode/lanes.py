"""Instructions that move data between lanes."""

import re
from collections.abc import Callable

import numpy as np

from wavesmith.isa.assembly import Instruction
from wavesmith.sim.arrays import Array, Lanes
from wavesmith.sim.decode import operands
from wavesmith.sim.decode.context import Context, Modifiers, operands_of
from wavesmith.sim.faults import Unsupported
from wavesmith.sim.semantics.table import TYPES
from wavesmith.sim.state.registers import Value, combined
from wavesmith.sim.state.waves import Step, Waves

_B32 = TYPES["b32"]


def _pick(waves: Waves, value: Value, lanes: Array) -> Value:
    return value.moved(lambda bits: np.take_along_axis(waves.spread(bits), lanes, axis=1))


def _pick_active(waves: Waves, value: Value, lanes: Array) -> Value:
    """An inactive lane gives zero."""
    active = waves.active
    return _pick(waves, value if active is None else value.moved(lambda bits: bits * active), waves.spread(lanes))


def _read_first_lane(instruction: Instruction, modifiers: Modifiers, context: Context) -> Step:
    result, source = operands_of(instruction, 2)
    read = operands.reader(source, _B32, context)
    write = operands.writer(result, _B32, context)

    def run(waves: Waves) -> None:
        first = np.zeros((1, 1), np.intp) if waves.active is None else waves.active.argmax(axis=1, keepdims=True)
        write(waves, _pick(waves, read(waves), first), None)

    return run


def _read_or_write_lane(instruction: Instruction, modifiers: Modifiers, context: Context) -> Step:
    result, source, lane = operands_of(instruction, 3)
    read = operands.reader(source, _B32, context)
    read_lane = operands.reader(lane, _B32, context)
    write = operands.writer(result, _B32, context)
    reading = instruction.mnemonic.startswith("v_readlane")

    def run(waves: Waves) -> None:
        chosen = waves.defined(read_lane(waves), "the lane number") % waves.lanes
        if reading:
            write(waves, _pick(waves, read(waves), chosen), None)
        else:
            write(waves, read(waves), waves.spread(chosen == np.arange(waves.lanes)))

    return run


def _permute_in_rows(instruction: Instruction, modifiers: Modifiers, context: Context) -> Step:
    """Two scalars hold a 4-bit source for each lane of a row: its own row, or with "x" the neighbouring one."""
    result, *sources = operands_of(instruction, 4)
    read, read_low, read_high = (operands.reader(text, _B32, context) for text in sources)
    write = operands.writer(result, _B32, context)
    reads_inactive, reads_zero, *_ = [*modifiers.numbers("op_sel"), 0, 0]
    lane = np.arange(context.lanes)
    row = lane & ~15 ^ (16 if "x16" in instruction.mnemonic else 0)

    def run(waves: Waves) -> None:
        low, high = (waves.defined(read_half(waves), "the lane pattern") for read_half in (read_low, read_high))
        lanes = waves.spread(row | np.where(lane & 8, high, low) >> lane % 8 * 4 & 15)
        where = waves.active
        if where is not None and not reads_inactive and not reads_zero:
            where = where & np.take_along_axis(where, lanes, axis=1)
        write(waves, (_pick if reads_inactive else _pick_active)(waves, read(waves), lanes), where)

    return run


def _swap_wave_halves(instruction: Instruction, modifiers: Modifiers, context: Context) -> Step:
    result, source = (operands.register(text, 1) for text in operands_of(instruction, 2))
    lanes = np.arange(context.lanes)[None] ^ 32

    def run(waves: Waves) -> None:
        if waves.lanes == 64:
            result.write(waves, _pick(waves, source.read(waves), lanes), waves.active)

    return run


def _swap_rows(instruction: Instruction, modifiers: Modifiers, context: Context) -> Step:
    """The odd groups of 16 or 32 lanes of the first register trade places with the even ones of the second."""
    first, second = (operands.register(text, 1) for text in operands_of(instruction, 2))
    size = 16 if "16" in instruction.mnemonic else 32
    modifiers.number("bound_ctrl")
    pick = _pick if modifiers.number("fi") else _pick_active
    lane = np.arange(context.lanes)[None]
    odd = lane & size != 0

    def run(waves: Waves) -> None:
        from_first, from_second = (pick(waves, side.read(waves), lane ^ size) for side in (first, second))
        active = True if waves.active is None else waves.active
        first.write(waves, from_second, waves.spread(odd & active))
        second.write(waves, from_first, waves.spread(~odd & active))

    return run


def _permute(instruction: Instruction, modifiers: Modifiers, context: Context) -> Step:
    """ds_bpermute reads from the lane that it addresses; ds_permute sends to it."""
    result, address, source = (operands.register(text, 1) for text in operands_of(instruction, 3))
    offset = modifiers.number("offset")
    # From gfx10 to gfx11 each half of a wave64 keeps to itself.
    span = 32 if context.major in (10, 11) else context.lanes
    own_half = np.arange(context.lanes) & -span

    def lanes_of(bits: Lanes) -> Lanes:
        return own_half | (bits + offset) // 4 % span

    def pull(waves: Waves) -> None:
        addresses = address.read(waves)
        value = _pick_active(waves, source.read(waves), lanes_of(addresses.bits))
        if addresses.poison is not None:
            unknown = Value(np.zeros((1, 1), np.uint32), (addresses.poison & 0xFF != 0) * _B32.ones, addresses.origin)
            value = combined(np.bitwise_or, value, unknown)
        result.write(waves, value, waves.active)

    def push(waves: Waves) -> None:
        lanes = lanes_of(waves.defined(address.read(waves), "the lane number", waves.active))
        senders = np.nonzero(np.ones(waves.shape, np.bool_) if waves.active is None else waves.active)

        def send(bits: Lanes) -> Lanes:
            received = np.zeros(waves.shape, np.uint32)
            received[senders[0], lanes[senders]] = bits[senders]  # the highest sender wins
            return received

        result.write(waves, source.read(waves).moved(send), waves.active)

    return pull if "bpermute" in instruction.mnemonic else push


def _swizzle_pattern(text: str, lane: Array) -> Lanes:
    match text.removeprefix("swizzle(").removesuffix(")").split(","):
        case ["QUAD_PERM", *picks] if len(picks) == 4:
            return lane & ~3 | np.array([int(pick) for pick in picks])[lane % 4]
        case ["SWAP", size]:
            return lane ^ int(size)
        case ["REVERSE", size]:
            return lane ^ int(size) - 1
        case ["BROADCAST", size, source]:
            return lane & -int(size) | int(source)
        case ["BITMASK_PERM", letters]:  # for each bit of the lane number: 0, 1, preserve or invert
            keep, flip = (int("".join(str(int(c in chosen)) for c in letters.strip('"')), 2) for chosen in ("pi", "1i"))
            return lane & (32 | keep) ^ flip
        case ["0"]:
            return lane & 32
    raise Unsupported(f"unknown modifier offset:{text}")


def _swizzle(instruction: Instruction, modifiers: Modifiers, context: Context) -> Step:
    result, source = (operands.register(text, 1) for text in operands_of(instruction, 2))
    lanes = _swizzle_pattern(modifiers.take("offset") or "0", np.arange(context.lanes))
    return lambda waves: result.write(waves, _pick_active(waves, source.read(waves), lanes), waves.active)


_DECODERS: dict[str, Callable[[Instruction, Modifiers, Context], Step]] = {
    "v_readfirstlane_b32": _read_first_lane,
    "v_readlane_b32": _read_or_write_lane,
    "v_writelane_b32": _read_or_write_lane,
    "v_permlane16_b32": _permute_in_rows,
    "v_permlanex16_b32": _permute_in_rows,
    "v_permlane64_b32": _swap_wave_halves,
    "v_permlane16_swap_b32": _swap_rows,
    "v_permlane32_swap_b32": _swap_rows,
    "ds_bpermute_b32": _permute,
    "ds_permute_b32": _permute,
    "ds_swizzle_b32": _swizzle,
}


def decode(instruction: Instruction, modifiers: Modifiers, context: Context) -> Step | None:
    decoder = _DECODERS.get(re.sub(r"_e(32|64)$", "", instruction.mnemonic))
    return decoder(instruction, modifiers, context) if decoder else None
