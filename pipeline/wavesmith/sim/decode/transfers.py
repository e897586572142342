"""Loads and stores."""

import re
from collections.abc import Sequence

import numpy as np

from wavesmith.isa.assembly import Instruction
from wavesmith.sim.arrays import Array, Lanes
from wavesmith.sim.decode import addressing, operands
from wavesmith.sim.decode.addressing import Router
from wavesmith.sim.decode.context import Context, Modifiers, operands_of
from wavesmith.sim.decode.operands import Field, Register
from wavesmith.sim.state.registers import Value, combined
from wavesmith.sim.state.waves import Step, Waves

_MNEMONIC = re.compile(
    r"(?P<space>global|flat|scratch|buffer|ds|s)_(?P<verb>load|read|store|write)"
    r"(?P<twice>2|_2addr)?(?P<far>st64|_stride64)?"
    r"(?P<before>_d16(?:_hi)?)?_(?P<format>[a-z0-9]+)(?P<after>_d16(?:_hi)?)?"
)
_SIZES = {"byte": 1, "ubyte": 1, "sbyte": 1, "short": 2, "ushort": 2, "sshort": 2, "dword": 4}
_SIZES |= {"u8": 1, "i8": 1, "u16": 2, "i16": 2}
_SIZES |= {f"dwordx{count}": 4 * count for count in (2, 3, 4, 8, 16)}
_SIZES |= {f"b{8 * size}": size for size in (1, 2, 4, 8, 12, 16, 32, 64)}
_SIGNED = ("sbyte", "sshort", "i8", "i16")


def read_bytes(waves: Waves, registers: Sequence[Register]) -> Value:
    """A row of bytes for each lane of the selected waves, or from scalar registers for each wave."""

    def interleave(*words: Lanes) -> Lanes:
        spread = list(map(waves.spread, words)) if registers[0].vector else words
        return np.stack(spread, axis=-1).reshape(-1, len(words)).view(np.uint8)

    return combined(interleave, *(source.read(waves, word) for source in registers for word in range(source.count)))


def write_bytes(waves: Waves, target: Register, data: Value, signed: bool = False, half: int | None = None) -> None:
    size = min(data.bits.shape[1], 4)
    shape = (len(waves.selected), waves.lanes if target.vector else 1, -1)
    words = data.moved(lambda rows: rows.view(f"{'i' if signed else 'u'}{size}").reshape(shape))
    for word in range(target.count):
        value = Value(words.bits[..., word].astype(np.uint32, copy=False))
        if words.poison is not None:
            value = Value(value.bits, words.poison[..., word].astype(np.uint32), words.origin)
        if half is None:
            target.write(waves, value, waves.active, word)
        else:
            operands.field_writer(target, Field(16 * half, 16, "keep"))(waves, value, waves.active)


def cut(data: Value, chosen: slice | Array, start: int, size: int) -> Value:
    return data.moved(lambda rows: rows[chosen, start : start + size])


def assemble(waves: Waves, size: int, parts: Sequence[tuple[slice | Array, int, Value]], by_lane: bool = True) -> Value:
    """A row of bytes for each lane, from (lanes, first byte, data). What no part gives is zero."""
    shape = (len(waves.selected) * (waves.lanes if by_lane else 1), size)
    if len(parts) == 1 and parts[0][2].bits.shape == shape:
        return parts[0][2]

    def place(*blocks: Array) -> Array:
        rows = np.zeros(shape, np.uint8)
        for (chosen, start, _), block in zip(parts, blocks, strict=True):
            rows[chosen, start : start + block.shape[1]] = block
        return rows

    return combined(place, *(data for _, _, data in parts))


def fetch(waves: Waves, route: Router, size: int, nontemporal: bool, by_lane: bool = True) -> Value:
    parts = []
    for piece in route(waves):
        access, chosen = piece.access(waves, nontemporal=nontemporal)
        if len(access.addresses):
            parts.append((chosen, piece.start, piece.memory.load(access)))
    return assemble(waves, size, parts, by_lane)


def _load(route: Router, target: Register, size: int, signed: bool, half: int | None, nontemporal: bool) -> Step:
    return lambda waves: write_bytes(waves, target, fetch(waves, route, size, nontemporal, target.vector), signed, half)


def _store(route: Router, sources: Sequence[Register], half: int | None, nontemporal: bool) -> Step:
    def run(waves: Waves) -> None:
        data = read_bytes(waves, sources)
        for piece in route(waves):
            access, chosen = piece.access(waves, nontemporal=nontemporal)
            if len(access.addresses):
                piece.memory.store(access, cut(data, chosen, piece.start + 2 * (half or 0), piece.size))

    return run


def decode(instruction: Instruction, modifiers: Modifiers, context: Context) -> Step | None:
    match = _MNEMONIC.fullmatch(instruction.mnemonic)
    if not match or match["format"] not in _SIZES:
        return None
    space = match["space"]
    size = _SIZES[match["format"]]
    signed = match["format"] in _SIGNED
    loading = match["verb"] in ("load", "read")
    d16 = match["before"] or match["after"]
    half = int(d16.endswith("hi")) if d16 else None
    nontemporal = space != "ds" and addressing.take_cache_policy(modifiers, loading, context)
    make_router, address_count = addressing.SPACES[space]
    copies = 2 if match["twice"] else 1
    data_count = 1 if loading else copies
    texts = list(operands_of(instruction, address_count + data_count))
    data_at = 0 if loading or space in ("buffer", "s") else 1
    data = [texts.pop(data_at) for _ in range(data_count)]
    if match["twice"]:
        unit = size * (64 if match["far"] else 1)
        route = addressing.lds(texts[0], [unit * modifiers.number(f"offset{n}") for n in (0, 1)], size, context)
    else:
        route = make_router(texts, size, modifiers, context)
    registers = [operands.register(text, -(-size * copies // data_count // 4)) for text in data]
    if registers[0].half is not None:
        half = registers[0].half
    if loading:
        return _load(route, registers[0], size * copies, signed, half, nontemporal)
    return _store(route, registers, half, nontemporal)
