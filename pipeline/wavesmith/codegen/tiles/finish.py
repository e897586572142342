"""Split K's second step on a GPU: add the parts' sums up, in order, and apply the epilogue."""

from collections.abc import Callable

from wavesmith.codegen.emitter import Emitter, Groups, divide, divide_up, smaller, vector_of, widen
from wavesmith.codegen.tiles.product import CHUNK, Epilogue, Matrix
from wavesmith.codegen.tiles.results import Axis, Results
from wavesmith.codegen.tiles.tile_program import ask_for_workgroups
from wavesmith.codegen.values import Value

THREADS = 128
_PIECE = 4
_LOADS_IN_FLIGHT = 8


def write_finish(
    code: Emitter,
    partial: Matrix,
    part_size: Value,
    parts: Value,
    sizes: tuple[Value, Value, Value],
    epilogue: Epilogue,
) -> None:
    """A thread takes four columns of one row. `sizes` are M, N and the batches."""
    m, n, batches = sizes
    pieces, lds = divide_up(n, _PIECE), code.allocate_lds(THREADS * CHUNK)
    ask_for_workgroups(code, divide_up(m * pieces, THREADS), batches)
    thread = code.thread(THREADS)
    row, piece = divide(code.index("hal.interface.workgroup.id[0] : index") * THREADS + thread, pieces)
    first, size = partial.at(code, smaller(row, m - 1), piece * _PIECE), partial.dtype.size
    last_column, vector = n - 1 - piece * _PIECE, vector_of(_PIECE, partial.storage)

    def add_up(load: Callable[[Value], Value], in_flight: int) -> list[Value]:
        def part(number: Value) -> Value:
            pointer = code.advance(first, widen(number) * part_size * size)
            return code.when(number < parts, lambda: [load(pointer)], lambda: [code.zeros(vector)])[0]

        def add_some(turn: Value, carried: Groups) -> Groups:
            (sums,) = carried
            for loaded in [part(turn * in_flight + i) for i in range(in_flight)]:
                sums = [total + term for total, term in zip(sums, code.elements(loaded), strict=True)]
            return [sums]

        return code.loop(divide_up(parts, in_flight), add_some, [[code.zeros(partial.storage)] * _PIECE])[0]

    def ragged(pointer: Value) -> Value:
        places = [code.advance(pointer, smaller(last_column, i) * size) for i in range(_PIECE)]
        return code.vector([code.load(place, partial.storage, size) for place in places])

    sums = code.when(
        last_column >= _PIECE - 1,
        lambda: add_up(lambda pointer: code.load(pointer, vector, CHUNK), _LOADS_IN_FLIGHT),
        lambda: add_up(ragged, 2),
    )
    results = Results(code, epilogue, Axis(m, 1, 2), Axis(n, 1, _PIECE), piece * _PIECE, 1, _PIECE, _PIECE)
    results.write([(row, lambda: [sums])], (piece + 1) * _PIECE, lambda: code.advance(lds, thread * CHUNK))
