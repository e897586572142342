"""Feed the tile program a factor that the dispatch computes as it goes, such as dequantized weights."""

from collections.abc import Callable
from dataclasses import dataclass

from wavesmith.codegen.emitter import both, words
from wavesmith.codegen.tiles.feeds import DenseFeed, Slab, TransposingFeed
from wavesmith.codegen.tiles.product import CHUNK
from wavesmith.codegen.values import Value

# (the M or N and the K of a first element, whether the others follow it along K) -> a chunk of the factor.
Compute = Callable[[Value, Value, bool], Value]


@dataclass(frozen=True)
class ComputedFeed(DenseFeed):
    """The factor's sizes must be whole chunks along K, and along M or N if its chunks lie that way."""

    compute: Compute

    def _load(self, outer: Value, k: Value, slab: Slab) -> Value:
        share, code = self.share, self.share.code
        along_k = self.image.along_k and not isinstance(self, TransposingFeed)
        outer, k = share.first + outer, slab.start + k
        is_there = both(both(slab.exists, outer < share.limit), slab.end is None or k < slab.end)
        return code.when(is_there, lambda: [self.compute(outer, k, along_k)], lambda: [code.zeros(words(CHUNK))])[0]

    def gather(self, slab: Slab, stage: Value) -> None:
        for transfer in range(self.transfers):
            self.place(transfer, self.fetch(transfer, slab, stage), stage)


class TransposingComputedFeed(ComputedFeed, TransposingFeed):
    pass
