"""Register files that know which of their bits were never written."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from wavesmith.sim.arrays import Array, Lanes

Rows = slice | Array
EVERY_ROW = slice(None)

# Scalar registers with names. Their numbers are the simulator's own.
VCC, TTMP, M0, EXEC, SCC, FLAT_SCRATCH, GPR_INDEX, MODE = 106, 108, 124, 126, 128, 130, 132, 134
ACCUMULATORS = 256  # a0, in the vector file


class Value(NamedTuple):
    """Unsigned bits that broadcast to (waves, lanes). Set bits of `poison` mark those that are undefined."""

    bits: Lanes
    poison: Lanes | None = None
    origin: str = ""  # where the poison came from

    def moved(self, move: Callable[[Lanes], Lanes]) -> "Value":
        """For a function that only moves, copies or drops bits."""
        return Value(move(self.bits), None if self.poison is None else move(self.poison), self.origin)


def combined(move: Callable[..., Lanes], *values: Value) -> Value:
    """`Value.moved`, from several values."""
    bits = move(*(value.bits for value in values))
    origins = [value.origin for value in values if value.poison is not None]
    if not origins:
        return Value(bits)
    poisons = (np.zeros_like(value.bits) if value.poison is None else value.poison for value in values)
    return Value(bits, move(*poisons), origins[0])


class RegisterFile:
    """32-bit registers of all resident waves. A register takes memory once it is used."""

    def __init__(self, waves: int, lanes: int, name_of: Callable[[int], str]) -> None:
        self.bits: dict[int, Array] = {}
        self._shape = (waves, lanes)
        self._name_of = name_of
        self._unwritten: Array | None = np.broadcast_to(np.uint32(0xFFFFFFFF), self._shape)
        # None says that every bit of every wave is defined, which is the fast and usual case.
        self._poison: dict[int, Array | None] = {}
        self._origins: dict[int, str] = {}

    def assume_written(self) -> None:
        self._unwritten = None

    def _storage(self, index: int) -> Array:
        if index not in self.bits:
            self.bits[index] = np.zeros(self._shape, np.uint32)
        return self.bits[index]

    def read(self, index: int, rows: Rows) -> Value:
        """The result may be a view, which a later write changes."""
        bits = self._storage(index)[rows]
        poison = self._poison.get(index, self._unwritten)
        if poison is None or not (poison := poison[rows]).any():
            return Value(bits)
        return Value(bits, poison, self._origins.get(index) or f"register {self._name_of(index)}")

    def write(self, index: int, rows: Rows, value: Value, where: Array | None = None) -> None:
        _assign(self._storage(index), rows, value.bits, where)
        poison = self._poison.get(index, self._unwritten)
        if value.poison is None and (poison is None or (where is None and rows is EVERY_ROW)):
            self._poison[index] = None
            self._origins.pop(index, None)
            return
        if poison is None:
            poison = np.zeros(self._shape, np.uint32)
        elif poison is self._unwritten:
            poison = poison.copy()
        _assign(poison, rows, np.uint32(0) if value.poison is None else value.poison, where)
        self._poison[index] = poison
        if value.poison is not None:
            self._origins[index] = value.origin

    def forget(self, rows: Rows) -> None:
        """New waves take these rows."""
        if rows is EVERY_ROW:
            self._poison.clear()
            self._origins.clear()
        for index in self._poison:
            self.write(index, rows, Value(np.uint32(0), np.uint32(0xFFFFFFFF), self._origins.get(index, "")))


def _assign(target: Array, rows: Rows, source: Lanes, where: Array | None) -> None:
    if where is None:
        target[rows] = source
    elif isinstance(rows, slice):
        np.copyto(target[rows], source, where=where)
    else:
        target[rows] = np.where(where, source, target[rows])


def scalar_name(index: int) -> str:
    names = {VCC: "vcc_lo", VCC + 1: "vcc_hi", M0: "m0", SCC: "scc"}
    return names.get(index) or (f"ttmp{index - TTMP}" if TTMP <= index < M0 else f"s{index}")


def vector_name(index: int) -> str:
    return f"v{index}" if index < ACCUMULATORS else f"a{index - ACCUMULATORS}"
