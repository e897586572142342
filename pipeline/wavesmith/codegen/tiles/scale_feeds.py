"""Bring MX scales from global memory into LDS."""

from dataclasses import dataclass

from wavesmith.codegen.emitter import both, divide, smaller
from wavesmith.codegen.tiles.feeds import Share, Slab, buffer_descriptor, load_straight_to_lds
from wavesmith.codegen.tiles.lds import Image, ScaleRing
from wavesmith.codegen.values import Value

_WORD = 4


@dataclass(frozen=True)
class ScaleFeed:
    """From any view, a byte at a time. `per_scale` elements of K share one."""

    share: Share
    image: Image
    per_scale: int
    is_direct = False

    @property
    def transfers(self) -> int:
        return 1

    def fetch(self, transfer: int, slab: Slab, stage: Value) -> list[Value]:
        share, code = self.share, self.share.code

        def load(place: Value) -> Value:
            outer, block = divide(place, self.image.row_bytes)
            block += divide(slab.start, self.per_scale)[0]
            pointer = share.matrix.at(code, share.first + share.clamped(outer), block)
            is_there = both(slab.exists, slab.end is None or block * self.per_scale < slab.end)
            return code.when(is_there, lambda: [code.load(pointer, "i8", 1)], lambda: [code.zeros("i8")])[0]

        return [load(share.thread + first) for first in range(0, self.image.size, share.threads)]

    def place(self, transfer: int, fetched: list[Value], stage: Value) -> None:
        code = self.share.code
        for turn, scale in enumerate(fetched):
            code.store(
                scale,
                code.advance(code.advance(stage, self.share.thread), self.image.start + turn * self.share.threads),
                1,
            )

    def gather(self, slab: Slab, stage: Value) -> None:
        self.place(0, self.fetch(0, slab, stage), stage)


@dataclass(frozen=True)
class RingFeed:
    """From rows of whole words, straight to LDS. Each slab brings a part of the rows, for several slabs to come."""

    share: Share
    ring: ScaleRing
    per_scale: int
    k: Value
    lds: Value
    is_direct = True

    @property
    def transfers(self) -> int:
        return self.ring.part_bytes // _WORD // self.share.threads

    def prime(self) -> None:
        """The first slab needs every part, and brings only the last."""
        for part in range(self.ring.parts - 1):
            for transfer in range(self.transfers):
                self._load(transfer, self.share.code.number(part))

    def fetch(self, transfer: int, slab: Slab, stage: Value) -> list[Value]:
        self._load(transfer, divide(slab.start, self.per_scale * self.ring.blocks)[0] + (self.ring.parts - 1))
        return []

    def _load(self, transfer: int, number: Value) -> None:
        share, code, ring = self.share, self.share.code, self.ring
        run, part = divide(number, ring.parts)
        row, block = divide(share.thread * _WORD, ring.row_bytes)
        row += transfer * share.threads * _WORD // ring.row_bytes
        stride = code.number(share.matrix.row_stride, "i64").to("trunci", "i32")
        # Past the end of K come the next row's scales, which no multiply uses.
        reach = (smaller(share.limit - share.first, ring.rows) - 1) * stride + divide(self.k, self.per_scale)[0]
        descriptor = buffer_descriptor(code, share.matrix.at(code, share.first, 0), reach)
        offset = row * stride + block + (part * (stride * (ring.rows // ring.parts)) + run * ring.row_bytes)
        place = code.advance(self.lds, divide(number, ring.parts * ring.runs)[1] * ring.part_bytes)
        place = code.advance(place, ring.start + transfer * share.threads * _WORD)
        load_straight_to_lds(share, descriptor, offset, place, _WORD)

    def place(self, transfer: int, fetched: list[Value], stage: Value) -> None:
        """Nothing waits in registers."""

    def gather(self, slab: Slab, stage: Value) -> None:
        raise AssertionError("a ring's variant takes only whole slabs of regular views")
