"""Bring quantized weights into the tile program: they are dequantized in registers, on their way to LDS."""

from collections.abc import Sequence
from dataclasses import dataclass

from wavesmith.codegen.emitter import Groups, divide, smaller
from wavesmith.codegen.tiles.feeds import Share, Slab
from wavesmith.codegen.tiles.lds import Image
from wavesmith.codegen.tiles.product import CHUNK
from wavesmith.codegen.values import Value
from wavesmith.dtypes import DType
from wavesmith.ops.weights.reader import OCTET, Weights, run_of


@dataclass(frozen=True)
class DequantizingFeed:
    share: Share
    weights: Weights
    image: Image
    dtype: DType
    is_direct = False

    @property
    def _depth(self) -> int:
        return self.image.row_bytes // self.dtype.size

    @property
    def _per_thread(self) -> int:
        return self.image.rows * self._depth // self.share.threads

    @property
    def _run(self) -> int:
        return min(run_of(self.weights.scheme), self._depth, self._per_thread & -self._per_thread)

    @property
    def transfers(self) -> int:
        return self._per_thread // self._run

    def _place_of(self, turn: Value | int, run: int) -> tuple[Value, Value]:
        """Lanes that store together take one line of LDS's banks from each row, so that they do not collide."""
        runs, line = self._depth // run, self.share.code.target.lds_bank_bytes
        abreast = min(runs, line // (run * self.dtype.size))
        band = line // CHUNK // abreast
        rest, near = divide(self.share.thread + turn * self.share.threads, abreast)
        rest, down = divide(rest, band)
        rest, far = divide(rest, runs // abreast)
        return rest * band + down, (far * abreast + near) * run

    def fetch(self, transfer: int, slab: Slab, stage: Value) -> list[Value]:
        """Past the end of K the row's last codes come again, and meet zeros of x."""
        weights, (row, k) = self.weights, self._place_of(transfer, self._run)
        return weights.load(weights.place(weights.line(row), smaller(slab.start + k, weights.k - self._run)), self._run)

    def place(self, transfer: int, fetched: list[Value], stage: Value) -> None:
        weights, per_word = self.weights, 32 // self.weights.scheme.bits
        pairs = zip(*weights.read(fetched, self._run), strict=True)
        values = [
            each for word, scale in pairs for each in weights.decoder.rounded(word, [scale] * per_word, self.dtype)
        ]
        self._store(values, stage, *self._place_of(transfer, self._run))

    def gather(self, slab: Slab, stage: Value) -> None:
        code, weights = self.share.code, self.weights

        def fill(turn: Value, _: Groups) -> None:
            row, k = self._place_of(turn, OCTET)

            def dequantize() -> list[Value]:
                parts = weights.loose(weights.load_loose(weights.line(row), slab.start + k))
                return [each for part in parts for each in weights.decoder.rounded(*part, self.dtype)]

            zeros = [code.number(0)] * (OCTET * self.dtype.size // 4)
            self._store(code.when(slab.start + k < weights.k, dequantize, lambda: zeros), stage, row, k)

        code.loop(self._per_thread // OCTET, fill)

    def _store(self, values: Sequence[Value], stage: Value, row: Value, k: Value) -> None:
        code = self.share.code
        for i in range(0, len(values), 4):
            code.store(
                code.vector(values[i : i + 4]), self.image.at(code, stage, row, k * self.dtype.size, 0, 4 * i), CHUNK
            )
