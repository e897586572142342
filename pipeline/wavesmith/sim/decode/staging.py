"""How tiles pass through LDS: loads that go straight there, the waits that end them, and reads that transpose."""

import re

import numpy as np

from wavesmith.isa.accesses import direct_load_width, transfer_of
from wavesmith.isa.assembly import GfxKernel, Instruction
from wavesmith.sim.arrays import Array, first_true
from wavesmith.sim.decode import addressing, operands, transfers
from wavesmith.sim.decode.context import Context, Modifiers, operands_of
from wavesmith.sim.faults import Fault, Unsupported
from wavesmith.sim.state.waves import Step, Waves
from wavesmith.sim.wait_counters import counted_by, limits_of

_TRANSPOSING_READ = re.compile(r"ds_read_b64_tr_b(4|8|16)")
_TRANSPOSED_LANES = 16
_SIGNALS = ("s_barrier", "s_barrier_signal")
_LANE_STRIDES = {4: 4, 12: 16, 16: 16}  # by the bytes that a lane loads


def _direct_load(instruction: Instruction, size: int, modifiers: Modifiers, context: Context) -> Step:
    if size not in _LANE_STRIDES or context.major != 9:
        raise Unsupported(f"unknown load of {size} bytes straight to LDS on {context.target.name}")
    modifiers.flag("lds")
    nontemporal = addressing.take_cache_policy(modifiers, True, context)
    make_router, count = addressing.SPACES[instruction.mnemonic.partition("_")[0]]
    route = make_router(operands_of(instruction, count), size, modifiers, context)
    read_base = addressing.address_term("m0", "u32", context)
    # The instruction's offset moves both addresses.
    lane_offsets = Modifiers(instruction.modifiers).number("offset") + np.arange(context.lanes) * _LANE_STRIDES[size]
    base_mask = (1 << (18 if context.target.lds_bytes > 1 << 16 else 16)) - 1

    def run(waves: Waves) -> None:
        data = transfers.fetch(waves, route, size, nontemporal)
        destination = addressing.Piece(waves.lds, (read_base(waves) & base_mask) + lane_offsets, waves.active, 0, size)
        access, chosen = destination.access(waves)
        if len(access.addresses):
            waves.lds.start_load(access, transfers.cut(data, chosen, 0, size))

    return run


def _transposed(rows: Array, width: int) -> Array:
    """The bytes of 16 lanes, end to end, are a matrix with 16 columns. Each lane gets one column."""
    elements = np.stack([rows & 15, rows >> 4], axis=-1) if width == 4 else rows.view(f"u{width // 8}")
    columns = np.ascontiguousarray(elements.reshape(-1, 64 // width, _TRANSPOSED_LANES).transpose(0, 2, 1))
    if width == 4:
        columns = columns[..., ::2] | columns[..., 1::2] << 4
    return columns.view(np.uint8).reshape(rows.shape)


def _transposing_read(instruction: Instruction, width: int, modifiers: Modifiers, context: Context) -> Step:
    result, address = operands_of(instruction, 2)
    target = operands.register(result, 2)
    route = addressing.lds(address, [modifiers.number("offset")], 8, context)

    def run(waves: Waves) -> None:
        if waves.active is not None and (partial := ~waves.active & waves.active.any(axis=1, keepdims=True)).any():
            row, lane = first_true(partial)
            raise Fault("matrix-operand", "a transposing read needs every lane active", int(waves.selected[row]), lane)
        (piece,) = route(waves)
        access, chosen = piece.access(waves)
        if (misaligned := access.addresses & 7 != 0).any():
            raise access.fault(int(misaligned.argmax()), "misaligned", "a transposing read needs 8-byte alignment")
        if len(access.addresses):
            data = waves.lds.load(access).moved(lambda rows: _transposed(rows, width))
            transfers.write_bytes(waves, target, transfers.assemble(waves, 8, [(chosen, 0, data)]))

    return run


def decode(instruction: Instruction, modifiers: Modifiers, context: Context) -> Step | None:
    if match := _TRANSPOSING_READ.fullmatch(instruction.mnemonic):
        return _transposing_read(instruction, int(match[1]), modifiers, context)
    if size := direct_load_width(instruction):
        return _direct_load(instruction, size, modifiers, context)
    return None


def needs_following(kernel: GfxKernel, major: int) -> bool:
    """Whether a wave may reach a barrier while something of its own is on the way to LDS. Most code plainly cannot."""
    labelled, may_be_writing = set(kernel.labels.values()), False
    for position, instruction in enumerate(kernel.instructions):
        transfer = transfer_of(instruction)
        if transfer and transfer.direction == "direct load":
            return True
        may_be_writing |= position in labelled or bool(transfer and transfer.direction == "LDS write")
        may_be_writing &= limits_of(instruction, major).get("lds") != 0
        if may_be_writing and instruction.mnemonic in _SIGNALS:
            return True
    return False


def with_waits(instruction: Instruction, step: Step, major: int) -> Step:
    """The step, in a kernel whose unfinished accesses to LDS must be followed."""
    limits = limits_of(instruction, major)
    counters = {counter for counter, in_order in counted_by(instruction, major) if in_order}

    def wait(waves: Waves) -> None:
        if "load" in limits:
            waves.lds.finish_loads(waves.selected, limits["load"])
        if "lds" in limits:
            waves.lds.finish_writes(waves.selected, limits["lds"])
        step(waves)

    def barrier(waves: Waves) -> None:
        step(waves)
        waves.lds.pass_barrier(waves.selected)

    def issue(waves: Waves) -> None:
        (waves.lds.lds_issued if "lds" in counters else waves.lds.loads_issued)[waves.rows] += 1
        step(waves)

    if instruction.mnemonic in _SIGNALS:
        return barrier
    return wait if limits else issue if counters & {"lds", "load"} else step
