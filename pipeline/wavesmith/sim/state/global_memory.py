"""Global memory: this process's own, reached only where a region allows it."""

import ctypes
from collections.abc import Iterable

import numpy as np

from wavesmith.sim.arrays import Array, first_true, gather, scatter
from wavesmith.sim.counters import CACHE_LINE_BYTES, Counters
from wavesmith.sim.faults import Fault
from wavesmith.sim.regions import Footprint, Region
from wavesmith.sim.state.access import Access
from wavesmith.sim.state.intervals import IntervalSet
from wavesmith.sim.state.registers import Value

_AnyLength = ctypes.c_char * (1 << 56)  # ctypes is slow to make a type for each length


class Mapping:
    """A region, and what a call has written of it."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self.footprint = Footprint(region)
        self.written = IntervalSet() if region.must_write or not region.initialized else None

    def holds(self, low: int, high: int) -> bool:
        return self.footprint.dense and self.footprint.start <= low and high <= self.footprint.end

    def unwritten(self) -> str | None:
        """What is missing, if the region had to be written."""
        if not self.region.must_write or self.written is None or len(self.written) == self.footprint.size:
            return None
        first = self.footprint.address_of(self.written.first_missing()) - self.region.address
        count = f"{self.footprint.size - len(self.written)} of the {self.footprint.size} bytes"
        return f"{count} of {self.region.name!r} were never written, the first at byte {first}"


def map_regions(regions: Iterable[Region]) -> list[Mapping]:
    return [Mapping(region) for region in regions if 0 not in region.shape]


def host_bytes(low: int, high: int) -> Array:
    return np.frombuffer(memoryview(_AnyLength.from_address(low)), np.uint8, high - low)


def _span(access: Access) -> tuple[int, int]:
    return int(access.addresses.min()), int(access.addresses.max()) + access.size


def _each_byte(addresses: Array, size: int) -> Array:
    return addresses[:, None] + np.arange(size)


class GlobalMemory:
    def __init__(self, mappings: list[Mapping], counters: Counters, check_unwritten: bool) -> None:
        self.changed = True
        self._mappings = mappings
        self._counters = counters
        self._check_unwritten = check_unwritten

    def load(self, access: Access) -> Value:
        low, high = _span(access)
        near = self.near(low, high)
        if not any(mapping.region.initialized and mapping.holds(low, high) for mapping in near):
            allowed = self._allowed(access, near, reading=True)
            if allowed is not None:
                return self._load_partly(access, near, allowed)
        self._count_load(access)
        return Value(gather(host_bytes(low, high), access.addresses - low, access.size))

    def _load_partly(self, access: Access, near: list[Mapping], allowed: Array) -> Value:
        # LLVM widens a small scalar load to its aligned dword, and uses only the part that it asked for.
        dwords = allowed.reshape(len(allowed), -1, min(4, access.size))
        if access.lanes > 1 or not dwords.any(axis=2).all():
            raise self._refusal(access, near, allowed, "read")
        addresses = _each_byte(access.addresses, access.size)[allowed]
        low = int(addresses.min())
        data = np.zeros(allowed.shape, np.uint8)
        data[allowed] = host_bytes(low, int(addresses.max()) + 1)[addresses - low]
        self._count_load(access)
        return Value(data, np.where(allowed, 0, 0xFF).astype(np.uint8), "bytes beside an array, by a scalar load")

    def store(self, access: Access, data: Value) -> None:
        low, high = _span(access)
        near = self.near(low, high)
        writable = [mapping for mapping in near if mapping.region.writable]
        if not any(mapping.holds(low, high) for mapping in writable):
            allowed = self._allowed(access, writable, reading=False)
            if allowed is not None:
                raise self._refusal(access, near, allowed, "write")
        if data.poison is not None and data.poison.any():
            request, _ = first_true(data.poison)
            raise access.fault(request, "uninitialized", f"the stored value depends on never-written {data.origin}")
        memory = host_bytes(low, high)
        offsets = access.addresses - low
        self.changed = self.changed or not np.array_equal(gather(memory, offsets, access.size), data.bits)
        scatter(memory, offsets, data.bits)
        for mapping in near:
            _record_write(mapping, access, low, high)
        self._count_store(access)

    def near(self, low: int, high: int) -> list[Mapping]:
        return [mapping for mapping in self._mappings if mapping.footprint.start < high and low < mapping.footprint.end]

    def _allowed(self, access: Access, mappings: list[Mapping], reading: bool) -> Array | None:
        """None if the whole access is allowed, or else which of its bytes are."""
        whole = self._inside(mappings, access.addresses, access.size, reading)
        if whole.all():
            return None
        # A request may still be covered by several regions together.
        allowed = np.ones((len(whole), access.size), np.bool_)
        allowed[~whole] = self._inside(mappings, _each_byte(access.addresses[~whole], access.size), 1, reading)
        return None if allowed.all() else allowed

    def _inside(self, mappings: list[Mapping], addresses: Array, size: int, reading: bool) -> Array:
        found = np.zeros(addresses.shape, np.bool_)
        for mapping in mappings:
            inside, numbers = mapping.footprint.locate(addresses, size)
            if reading and self._check_unwritten and not mapping.region.initialized and mapping.written is not None:
                inside &= mapping.written.covers(numbers, size)
            found |= inside
        return found

    def _refusal(self, access: Access, near: list[Mapping], allowed: Array, verb: str) -> Fault:
        request, byte = first_true(~allowed)
        address = int(access.addresses[request]) + byte
        what = f"a {verb} of {access.size} bytes reaches"
        for mapping in near:
            if mapping.footprint.locate(np.array([address]), 1)[0][0]:
                place = f"byte {address - mapping.region.address} of {mapping.region.name!r}"
                if verb == "read":
                    return access.fault(request, "uninitialized", f"{what} {place}, which was never written")
                return access.fault(request, "out-of-bounds", f"{what} {place}, which is read-only")
        return access.fault(request, "out-of-bounds", f"{what} {self._describe_stray(address)}")

    def _describe_stray(self, address: int) -> str:
        def distance(mapping: Mapping) -> int:
            return max(mapping.footprint.start - address, address - mapping.footprint.end + 1, 0)

        nearest = min(self._mappings, key=distance)
        region, footprint = nearest.region, nearest.footprint
        if distance(nearest) > 1 << 36:
            return f"address {address % 2**64:#x}, far from every array"
        place = f"byte {address - region.address} of {region.name!r}"
        if not distance(nearest):
            return f"{place}, which lies between its elements"
        return f"{place}, which spans bytes {footprint.start - region.address} to {footprint.end - region.address - 1}"

    def _count_load(self, access: Access) -> None:
        size = len(access.addresses) * access.size
        if access.lanes == 1:
            self._counters.scalar_bytes_loaded += size
        elif not access.atomic:
            self._counters.bytes_loaded += size
            self._counters.nontemporal_bytes_loaded += size * access.nontemporal
            self._counters.cache_lines_loaded += _cache_lines(access)

    def _count_store(self, access: Access) -> None:
        size = len(access.addresses) * access.size
        if access.atomic:
            self._counters.atomics += len(access.addresses)
        else:
            self._counters.bytes_stored += size
            self._counters.nontemporal_bytes_stored += size * access.nontemporal
            self._counters.cache_lines_stored += _cache_lines(access)


def _record_write(mapping: Mapping, access: Access, low: int, high: int) -> None:
    if mapping.written is None:
        return
    if mapping.holds(low, high):
        mapping.written.add(access.addresses - mapping.footprint.start, access.size)
        return
    whole, numbers = mapping.footprint.locate(access.addresses, access.size)
    mapping.written.add(numbers[whole], access.size)
    inside, numbers = mapping.footprint.locate(_each_byte(access.addresses[~whole], access.size), 1)
    mapping.written.add(numbers[inside], 1)


def _cache_lines(access: Access) -> int:
    # Each wave gets an address space of its own, so that one pass counts for them all.
    starts = access.addresses + (access.waves << 48)
    if (starts[1:] < starts[:-1]).any():
        starts.sort()
    shift = CACHE_LINE_BYTES.bit_length() - 1
    first = starts >> shift
    last = (starts + (access.size - 1)) >> shift
    return int(last[0] - first[0] + 1 + np.minimum(last[1:] - last[:-1], last[1:] - first[1:] + 1).sum())
