"""Where each lane of a memory instruction points: global, flat, scratch, buffer and LDS addresses."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from wavesmith.sim.arrays import Array, Lanes
from wavesmith.sim.decode import operands
from wavesmith.sim.decode.context import Context, Modifiers
from wavesmith.sim.faults import Fault
from wavesmith.sim.semantics.table import TYPES
from wavesmith.sim.state.access import PRIVATE_BASE, SHARED_BASE, Access, Memory
from wavesmith.sim.state.waves import Waves

# Bits of a buffer descriptor. The launch sets the second in the one that reaches scratch on gfx908, 90a and 1030.
_STRIDE, _SWIZZLE = 0x3FFF0000, 0xC0000000  # of word 1
ADD_THREAD_ID = 1 << 23  # of word 3
_LOW_32 = 0xFFFFFFFF


@dataclass(frozen=True)
class Piece:
    """Some lanes' access to bytes `start` to `start + size` of an instruction's data."""

    memory: Memory
    addresses: Array
    where: Array | None
    start: int
    size: int
    paired: bool = False
    is_scalar: bool = False  # one request for each wave

    def access(self, waves: Waves, atomic: bool = False, nontemporal: bool = False) -> tuple[Access, slice | Array]:
        """The requests, and their positions among the lanes of the selected waves."""
        if self.is_scalar:
            return Access(self.addresses[:, 0], self.size, waves.selected, 1, atomic), slice(None)
        chosen = slice(None) if self.where is None else np.flatnonzero(waves.spread(self.where))
        addresses = waves.spread(self.addresses).ravel()[chosen]
        threads = waves.threads.ravel()[chosen]
        return Access(addresses, self.size, threads, waves.lanes, atomic, nontemporal, self.paired), chosen


Router = Callable[[Waves], Iterator[Piece]]


def address_term(text: str, type: str, context: Context) -> Callable[[Waves], Lanes]:
    read = operands.reader("0" if text == "off" else text, TYPES[type], context)
    dtype = TYPES[type].dtype
    return lambda waves: (
        waves.defined(read(waves), "the address", waves.active).view(dtype).astype(np.int64, copy=False)
    )


def _within(waves: Waves, lanes: Array) -> Array | None:
    where = lanes if waves.active is None else lanes & waves.active
    return None if where.all() else where


def _global(texts: Sequence[str], size: int, modifiers: Modifiers, context: Context) -> Router:
    vector, scalar = texts
    read_vector = address_term(vector, "i64" if scalar == "off" else "u32", context)
    read_scalar = address_term(scalar, "i64", context)
    offset = modifiers.number("offset")

    def route(waves: Waves) -> Iterator[Piece]:
        yield Piece(waves.memory, read_vector(waves) + (read_scalar(waves) + offset), waves.active, 0, size)

    return route


def _flat(texts: Sequence[str], size: int, modifiers: Modifiers, context: Context) -> Router:
    read = address_term(texts[0], "i64", context)
    offset = modifiers.number("offset")

    def route(waves: Waves) -> Iterator[Piece]:
        addresses = read(waves)
        shared = addresses & ~_LOW_32 == SHARED_BASE
        private = addresses & ~_LOW_32 == PRIVATE_BASE
        yield Piece(waves.memory, addresses + offset, _within(waves, ~shared & ~private), 0, size)
        yield Piece(waves.lds, addresses + offset & _LOW_32, _within(waves, shared), 0, size)
        yield Piece(waves.scratch, addresses + offset & _LOW_32, _within(waves, private), 0, size)

    return route


def _scratch(texts: Sequence[str], size: int, modifiers: Modifiers, context: Context) -> Router:
    read_vector, read_scalar = (address_term(text, "u32", context) for text in texts)
    offset = modifiers.number("offset")

    def route(waves: Waves) -> Iterator[Piece]:
        yield Piece(waves.scratch, read_vector(waves) + read_scalar(waves) + offset & _LOW_32, waves.active, 0, size)

    return route


def _buffer(texts: Sequence[str], size: int, modifiers: Modifiers, context: Context) -> Router:
    vector, descriptor_text, scalar = texts
    descriptor = operands.register(descriptor_text, 4)
    read_vector = address_term(vector if modifiers.flag("offen") else "off", "u32", context)
    read_scalar = address_term(scalar, "u32", context)
    offset = modifiers.number("offset")

    def route(waves: Waves) -> Iterator[Piece]:
        words = (
            waves.defined(descriptor.read(waves, word), "the buffer descriptor", waves.active) for word in range(4)
        )
        low, high, limit, flags = (word.astype(np.int64) for word in words)
        base = (high & 0xFFFF) << 32 | low
        offsets = read_vector(waves) + offset & _LOW_32
        if (flags & ADD_THREAD_ID).all():
            # Scalar offsets into scratch count the bytes of a whole wave.
            yield Piece(waves.scratch, offsets + (base + read_scalar(waves)) // waves.lanes, waves.active, 0, size)
            return
        # With no index, a stride counts only in RDNA's other range checks.
        is_raw = (flags >> 28 & 3 == 3) | (context.major == 9)
        structured = waves.spread((high & np.where(is_raw, _SWIZZLE, _STRIDE | _SWIZZLE) | flags & ADD_THREAD_ID) != 0)
        structured = structured if waves.active is None else structured & waves.active
        if structured.any():
            wave = int(waves.selected[structured.any(axis=1).argmax()])
            raise Fault("unsupported", "a buffer descriptor with a stride or a swizzle", wave)
        if context.major > 9:  # of the four range checks, only number 3 looks at the offset of a raw buffer
            limit = np.where(is_raw | (limit == 0), limit, 1 << 33)
        addresses = offsets + (base + read_scalar(waves))
        whole = offsets + size <= limit
        yield Piece(waves.memory, addresses, _within(waves, whole), 0, size)
        # Each dword is checked by itself. Out of range, a load gives zero and a store is dropped.
        if size > 4 and (partial := ~whole & (offsets < limit)).any():
            for start in range(0, size, 4):
                inside = partial & (offsets + start + 4 <= limit)
                yield Piece(waves.memory, addresses + start, _within(waves, inside), start, 4)

    return route


def _scalar(texts: Sequence[str], size: int, modifiers: Modifiers, context: Context) -> Router:
    base, extra = texts
    offset = modifiers.number("offset")
    if re.fullmatch(r"-?(0x[0-9a-fA-F]+|\d+)", extra):
        offset, extra = offset + int(extra, 0), "0"
    read_base, read_extra = (operands.reader(*each, context) for each in ((base, TYPES["i64"]), (extra, TYPES["u32"])))

    def route(waves: Waves) -> Iterator[Piece]:
        addresses = waves.defined(read_base(waves), "the address").view(np.int64)
        addresses = addresses + waves.defined(read_extra(waves), "the address") + offset
        # Hardware ignores the low bits of a scalar address.
        yield Piece(waves.memory, addresses & -min(size, 4), None, 0, size, is_scalar=True)

    return route


def lds(address: str, offsets: Sequence[int], size: int, context: Context) -> Router:
    read = address_term(address, "u32", context)

    def route(waves: Waves) -> Iterator[Piece]:
        base = read(waves)
        for index, offset in enumerate(offsets):
            yield Piece(waves.lds, base + offset & _LOW_32, waves.active, index * size, size, len(offsets) > 1)

    return route


def _lds(texts: Sequence[str], size: int, modifiers: Modifiers, context: Context) -> Router:
    return lds(texts[0], [modifiers.number("offset")], size, context)


# By the prefix of the mnemonic: the router's maker, and how many operands form the address.
SPACES: dict[str, tuple[Callable[[Sequence[str], int, Modifiers, Context], Router], int]] = {
    "global": (_global, 2),
    "flat": (_flat, 1),
    "scratch": (_scratch, 2),
    "buffer": (_buffer, 3),
    "ds": (_lds, 1),
    "s": (_scalar, 2),
}


def take_cache_policy(modifiers: Modifiers, loading: bool, context: Context) -> bool:
    """Accept the bits that steer caches, and say whether they make the access nontemporal."""
    for name in ("glc", "slc", "dlc", "sc0", "sc1", "nt", "nv"):
        modifiers.flag(name)
    modifiers.choice("scope", ("SCOPE_CU", "SCOPE_SE", "SCOPE_DEV", "SCOPE_SYS"))
    hints = ("RT", "NT", "HT", "LU", "WB", "BYPASS", "NT_RT", "RT_NT", "NT_HT", "NT_WB", "RETURN", "NT_RETURN")
    modifiers.choice("th", tuple(f"TH_{kind}_{hint}" for kind in ("LOAD", "STORE", "ATOMIC") for hint in hints))
    target = context.target
    return set(target.nontemporal_load if loading else target.nontemporal_store) <= set(modifiers.words)
