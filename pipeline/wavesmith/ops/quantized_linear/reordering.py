"""Copy x with its columns in the order that GPTQ's activation order left the weights in."""

from wavesmith.codegen.emitter import Emitter
from wavesmith.codegen.tiles.product import Matrix
from wavesmith.codegen.values import Value
from wavesmith.ops.weights.octets import Octets


def reorder_octet(code: Emitter, x: Matrix, order: Octets, copy: Octets, row: Value, column: Value) -> None:
    """An entry of `order` that is out of range reads the last column."""
    places = [each.apply("arith.minui", copy.width - 1) for each in order.load(code.number(0), column)]
    copy.store([code.load(x.at(code, row, place), x.storage, x.dtype.size) for place in places], row, column)
