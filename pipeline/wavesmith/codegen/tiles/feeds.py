"""Bring a factor's tiles from global memory into LDS."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

from wavesmith.codegen.emitter import Emitter, both, divide, names, smaller, vector_of, widen, words
from wavesmith.codegen.tiles.lds import Image
from wavesmith.codegen.tiles.product import CHUNK, Factor, Matrix
from wavesmith.codegen.values import Value, where

_BUFFER = "!llvm.ptr<8>"
_POLICY_BITS = {"glc": 1, "slc": 2, "nt": 2, "dlc": 4, "th:TH_LOAD_NT": 1}  # of LLVM's buffer loads
REACH = 2**31 - 1  # of a buffer descriptor, in bytes. A load beyond it gives zeros and touches no memory.


@dataclass(frozen=True)
class Slab:
    """One tile's worth of K. Past the end of K, a feed gives zeros and must read nothing."""

    start: Value
    exists: Value | bool  # false when the pipeline runs ahead of the last slab
    end: Value | None = None  # K, if the slab may reach past it


@dataclass(frozen=True)
class Share:
    """A workgroup's share of one factor: `size` rows from `first`, of `limit` in all."""

    code: Emitter
    matrix: Matrix  # its rows are M or N, and its columns K
    first: Value
    size: int
    limit: Value
    thread: Value
    threads: int
    is_nontemporal: bool = False

    @property
    def cache_policy(self) -> int:
        return sum(_POLICY_BITS[mark] for mark in self.code.target.nontemporal_load) * self.is_nontemporal

    def clamped(self, outer: Value, count: int = 1) -> Value:
        """Rows past the edge repeat the last ones. Their sums are never stored."""
        return smaller(outer, self.limit - self.first - count)


class Feed(Protocol):
    """Each thread moves a slab in `transfers` parts. One that does not go straight to LDS waits in registers."""

    @property
    def transfers(self) -> int: ...

    @property
    def is_direct(self) -> bool: ...

    def fetch(self, transfer: int, slab: Slab, stage: Value) -> list[Value]:
        """Start the loads, and give the registers that they will fill."""

    def place(self, transfer: int, fetched: list[Value], stage: Value) -> None: ...

    def gather(self, slab: Slab, stage: Value) -> None:
        """The whole slab, now, assuming nothing of K or of the view."""


def end_direct_group(code: Emitter) -> None:
    code.effect("nvvm.cp.async.commit.group" if code.target.driver == "cuda" else "rocdl.asyncmark")


def wait_for_direct_groups(code: Emitter, still_in_flight: int) -> None:
    wait = "nvvm.cp.async.wait.group" if code.target.driver == "cuda" else "rocdl.wait.asyncmark"
    code.effect(f"{wait} {still_in_flight}")


def buffer_descriptor(code: Emitter, base: Value, reach: Value) -> Value:
    # The last word says: plain 32-bit data, and on RDNA that the range is checked in bytes.
    flags = 0x27000 | (0x31000000 if code.target.major > 9 else 0)
    fields = names([base, code.number(0, "i16"), widen(reach), code.number(flags)])
    return code.emit(f"rocdl.make.buffer.rsrc {fields} : {base.type}, i64 to {_BUFFER}", _BUFFER)


def load_straight_to_lds(share: Share, descriptor: Value, offset: Value, place: Value, size: int) -> None:
    """The workgroup's threads fill consecutive pieces of `size` bytes from `place` on."""
    code, zero = share.code, share.code.number(0).name
    wave_start = code.emit(f"rocdl.readfirstlane {(share.thread * size).name} : i32", "i32")
    operands = [descriptor, code.advance(place, wave_start), code.number(size), offset]
    code.effect(f"rocdl.raw.ptr.buffer.load.async.lds {names(operands)}, {zero}, {zero}, {share.cache_policy}")


@dataclass(frozen=True)
class DenseFeed:
    """LDS keeps the orientation that the factor has in memory. Neighbouring lanes fill neighbouring chunks."""

    share: Share
    factor: Factor
    image: Image
    is_direct: bool

    @property
    def transfers(self) -> int:
        return self.image.size // CHUNK // self.share.threads

    def _place_of(self, chunk: Value) -> tuple[Value, Value]:
        """The outer index and K of a chunk's first element."""
        row, byte = self.image.place_of(chunk)
        element = divide(byte, self.factor.dtype.size)[0]
        return (row, element) if self.image.along_k else (element, row)

    def look_up_rows(self) -> None:
        """Before the loop, which then finds them in registers."""
        share = self.share
        assert share.matrix.rows and self.factor.along_k
        for transfer in range(self.transfers):
            share.matrix.rows(share.first + self._place_of(share.thread + transfer * share.threads)[0])

    def _inside(self, outer: Value, count: int) -> Value:
        return outer if self.factor.outer_multiple % self.share.size == 0 else self.share.clamped(outer, count)

    def fetch(self, transfer: int, slab: Slab, stage: Value) -> list[Value]:
        share = self.share
        outer, k = self._place_of(share.thread + transfer * share.threads)
        if not self.is_direct:
            return [self._load(outer, k, slab)]
        code, start = share.code, self.image.start + transfer * share.threads * CHUNK
        if code.target.driver == "cuda":
            source, is_there = self._pointer(outer, k, slab)
            destination = code.address(code.advance(code.advance(stage, share.thread * CHUNK), start))
            code.assembly(
                "cp.async.cg.shared.global.L2::128B [$0], [$1], 16, $2;", "r,l,b", [destination, source, ~is_there]
            )
            return []
        load_straight_to_lds(share, *self._descriptor(outer, k, slab), code.advance(stage, start), CHUNK)
        return []

    def place(self, transfer: int, fetched: list[Value], stage: Value) -> None:
        code, start = self.share.code, self.image.start + transfer * self.share.threads * CHUNK
        code.store(fetched[0], code.advance(code.advance(stage, self.share.thread * CHUNK), start), CHUNK)

    def _load(self, outer: Value, k: Value, slab: Slab) -> Value:
        code, chunk = self.share.code, words(CHUNK)
        if code.target.driver == "cuda":
            pointer, is_there = self._pointer(outer, k, slab)
            alignment = self.factor.dtype.size if self.factor.is_unaligned else CHUNK
            return code.when(is_there, lambda: [code.load(pointer, chunk, alignment)], lambda: [code.zeros(chunk)])[0]
        descriptor, offset = self._descriptor(outer, k, slab)
        operands = names([descriptor, offset, code.number(0)])
        return code.fresh(f"rocdl.raw.ptr.buffer.load {operands}, {self.share.cache_policy} : {chunk}", chunk)

    def _locate(self, outer: Value, k: Value, slab: Slab) -> tuple[Value, Value, Value | bool]:
        """A base that all lanes share, a lane's bytes from it, and whether its chunk is inside the factor."""
        share, factor = self.share, self.factor
        code, matrix = share.code, share.matrix
        leading = code.number(matrix.row_stride if factor.along_k else matrix.column_stride, "i64").to("trunci", "i32")
        base = replace(matrix, rows=None).at(code, 0 if matrix.rows else share.first, slab.start)
        if matrix.rows:
            offset = matrix.rows(share.first + outer) * leading + k
        elif factor.along_k:
            offset = outer * leading + k
        else:  # the chunk at a ragged edge moves back to end there, which may take it into the tile before
            base = code.advance(base, -CHUNK)
            offset = k * leading + self._inside(outer, factor.per_chunk) + factor.per_chunk
        is_there = both(
            factor.outer_multiple % share.size == 0 or outer < share.limit - share.first,
            slab.end is None or k < slab.end - slab.start,
        )
        return base, offset * factor.dtype.size, is_there

    def _pointer(self, outer: Value, k: Value, slab: Slab) -> tuple[Value, Value]:
        """And whether to load from it."""
        code, (base, offset, is_there) = self.share.code, self._locate(outer, k, slab)
        return code.advance(base, widen(offset)), code.number(both(is_there, slab.exists), "i1")

    def _descriptor(self, outer: Value, k: Value, slab: Slab) -> tuple[Value, Value]:
        """A lane whose offset is past the reach loads nothing."""
        code, (base, offset, is_there) = self.share.code, self._locate(outer, k, slab)
        offset = offset if isinstance(is_there, bool) else where(is_there, offset, REACH + 1)
        reach = code.number(REACH) if isinstance(slab.exists, bool) else where(slab.exists, code.number(REACH), 0)
        return buffer_descriptor(code, base, reach), offset

    def gather(self, slab: Slab, stage: Value) -> None:
        share, code, count = self.share, self.share.code, self.factor.per_chunk
        element, end = f"i{self.factor.dtype.bits}", slab.end
        assert end

        def one(outer: Value, k: Value) -> Value:
            pointer = share.matrix.at(code, share.first + outer, smaller(k, end - 1))
            return where(k < end, code.load(pointer, element, self.factor.dtype.size), 0)

        def fill(turn: Value, _: object) -> None:
            chunk = turn * share.threads + share.thread
            outer, k = self._place_of(chunk)
            k += slab.start
            if not self.image.along_k:
                places = [(self._inside(outer, count) + i, k) for i in range(count)]
            else:
                places = [(self._source_row(outer), k + i) for i in range(count)]
            values = code.when(
                k < end,
                lambda: [code.vector([one(*place) for place in places])],
                lambda: [code.zeros(vector_of(count, element))],
            )
            code.store(values[0], code.advance(code.advance(stage, chunk * CHUNK), self.image.start), CHUNK)

        code.loop(self.image.size // CHUNK // share.threads, fill)

    def _source_row(self, outer: Value) -> Value:
        return self._inside(outer, 1)


class TransposingFeed(DenseFeed):
    """For a factor that runs along M or N, where LDS cannot be read transposed: a thread turns a block round."""

    @cached_property
    def _block_depth(self) -> int:
        return math.gcd(super().transfers, self.factor.per_chunk)

    @property
    def transfers(self) -> int:
        return super().transfers // self._block_depth

    def _block(self, transfer: int) -> tuple[Value, Value]:
        """Four lanes load 64 consecutive bytes; the next go down K, so that their writes spread over the banks."""
        per_chunk, depth = self.factor.per_chunk, self.image.row_bytes // self.factor.dtype.size
        abreast = math.gcd(4, self.share.size // per_chunk)
        rest, near = divide(self.share.thread + transfer * self.share.threads, abreast)
        far, down = divide(rest, depth // self._block_depth)
        return (far * abreast + near) * per_chunk, down * self._block_depth

    def fetch(self, transfer: int, slab: Slab, stage: Value) -> list[Value]:
        outer, k = self._block(transfer)
        return [self._load(outer, k + i, slab) for i in range(self._block_depth)]

    def place(self, transfer: int, fetched: list[Value], stage: Value) -> None:
        code, dtype = self.share.code, self.factor.dtype
        outer, k = self._block(transfer)
        lines = [
            code.elements(code.cast(chunk, vector_of(self.factor.per_chunk, f"i{dtype.bits}"))) for chunk in fetched
        ]
        for row, column in enumerate(zip(*lines, strict=True)):
            code.store(
                code.vector(column), self.image.at(code, stage, outer, k * dtype.size, row), len(column) * dtype.size
            )

    def _source_row(self, outer: Value) -> Value:
        count = self.factor.per_chunk
        return self._inside(outer & -count, count) + (outer & (count - 1))
