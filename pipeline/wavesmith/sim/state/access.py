"""One memory instruction's requests, and what every kind of memory does with them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from wavesmith.sim.arrays import Array
from wavesmith.sim.faults import Fault, Kind
from wavesmith.sim.state.registers import Value

# Flat addresses at which LDS and scratch appear. No host address is this high.
SHARED_BASE = 1 << 56
PRIVATE_BASE = 2 << 56


@dataclass(frozen=True)
class Access:
    addresses: Array  # int64, one for each request
    size: int  # bytes of each
    threads: Array  # resident wave * lanes + lane
    lanes: int  # in a wave; 1 for a scalar instruction
    atomic: bool = False
    nontemporal: bool = False
    paired: bool = False  # one of the two addresses of an instruction such as ds_read2

    @cached_property
    def waves(self) -> Array:
        return self.threads >> (self.lanes.bit_length() - 1)

    def subset(self, chosen: Array) -> "Access":
        return Access(self.addresses[chosen], self.size, self.threads[chosen], self.lanes, self.atomic)

    def fault(self, request: int, kind: Kind, detail: str) -> Fault:
        wave, lane = divmod(int(self.threads[request]), self.lanes)
        return Fault(kind, detail, wave, lane if self.lanes > 1 else None)

    def check_within(self, limit: int, memory: str) -> None:
        outside = (self.addresses < 0) | (self.addresses > limit - self.size)
        if outside.any():
            request = int(outside.argmax())
            place = f"{self.size} bytes at {self.addresses[request]}"
            raise self.fault(request, "out-of-bounds", f"{place} are outside the kernel's {limit} bytes of {memory}")


class Memory(Protocol):
    """Data is a row of bytes for each request."""

    # Cleared by the hang detector, and set again by the first store that changes a byte.
    changed: bool

    def load(self, access: Access) -> Value: ...

    def store(self, access: Access, data: Value) -> None: ...
