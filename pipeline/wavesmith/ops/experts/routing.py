"""Deal rows out to tiles, on the device. A table gets a slot for each tile: its expert, its first row and its end.

A workgroup handles one expert, and needs to know only where that one's rows start and end. So nothing waits for
another workgroup, and some slots stay empty.
"""

import operator
from collections.abc import Callable
from functools import partial

from wavesmith.bundle.formula import Formula, formula
from wavesmith.codegen.emitter import Groups, divide, divide_up, smaller, widen, words
from wavesmith.codegen.values import Value, where
from wavesmith.ops.thread_programs import ThreadProgram

SLOT_BYTES = 16
_LOADS_IN_FLIGHT = 4


def slot_count(rows: Formula, groups: Formula, tile_rows: int) -> Formula:
    """Each group that has a row may leave one tile partly filled."""
    return formula("rows // tile + min(groups, rows)", rows=rows, groups=groups, tile=tile_rows)  # type: ignore[no-any-return]


def read_slot(program: ThreadProgram, slot: Value) -> list[Value]:
    code = program.code
    return code.elements(
        code.load(code.advance(program.start("slots"), widen(slot) * SLOT_BYTES), words(SLOT_BYTES), SLOT_BYTES)
    )[:3]


def _write_slots(program: ThreadProgram, group: Value, groups: Value, start: Value, end: Value) -> None:
    code, (tile, slots) = program.code, program.words("tile_rows slots")
    first = divide(start, tile)[0] + smaller(group, start)
    count = where(group + 1 < groups, divide(end, tile)[0] + smaller(group + 1, end), slots) - first

    def write(turn: Value, _: Groups) -> None:
        number = turn * program.threads + program.thread
        entry = code.vector([group, smaller(start + number * tile, end), end, end])
        place = code.advance(program.start("slots"), widen(first + number) * SLOT_BYTES)
        code.when(number < count, partial(code.store, entry, place, SLOT_BYTES))

    code.loop(divide_up(count, program.threads), write)


def _scan(
    program: ThreadProgram,
    count: Value,
    load: Callable[[Value], Value],
    step: Callable[..., list[Value]],
    held: list[Value],
) -> list[Value]:
    """`step` takes an item's number, whether it exists, its value, and then what the thread holds."""
    together = 1 if program.target.driver == "cpu" else _LOADS_IN_FLIGHT

    def turn(number: Value, carried: Groups) -> Groups:
        (own,), items = carried, [(number * together + i) * program.threads + program.thread for i in range(together)]
        for item, value in [(item, load(smaller(item, count - 1))) for item in items]:
            own = step(item, item < count, value, *own)
        return [own]

    return program.code.loop(divide_up(count, together * program.threads), turn, [held])[0]


def _clamped(value: Value, most: Value) -> Value:
    """To an i32 from -1 to `most`."""
    inside = smaller(value.apply("arith.maxsi", -1), widen(most) if value.type == "i64" else most)
    return inside.to("trunci", "i32") if value.type == "i64" else inside


def route_by_offsets(program: ThreadProgram) -> None:
    """A run that would end before it starts is empty. The rows after the last run are one more group."""
    code, (rows, experts) = program.code, program.words("rows experts")
    offsets = program.matrix("offsets", program.type_of("offsets"), (0, 0, None))
    group = program.workgroup_of(experts + 1)

    def load(item: Value) -> Value:
        return _clamped(code.load(offsets.at(code, 0, item), offsets.storage, offsets.dtype.size), rows)

    def step(item: Value, exists: Value, offset: Value, start: Value, end: Value) -> list[Value]:
        return [where((item < group) & (offset > start), offset, start), where(offset > end, offset, end)]

    found = _scan(program, smaller(group + 1, experts), load, step, [code.number(0)] * 2)
    start, end = (program.across_team(each, lambda a, b: a.apply("arith.maxsi", b))[1] for each in found)
    _write_slots(program, group, experts + 1, start, where(group < experts, end, rows))


def route_by_ids(program: ThreadProgram) -> None:
    """Sort the choices by expert: `choices` gets the number of each, and `sources` its token."""
    code, (rows, experts, top_k) = program.code, program.words("rows experts top_k")
    ids, expert = program.matrix("ids", program.type_of("ids"), (0, None, None)), program.workgroup_of(experts)

    def load(choice: Value) -> Value:
        return _clamped(code.load(ids.at(code, *divide(choice, top_k)), ids.storage, ids.dtype.size), experts)

    def count(choice: Value, exists: Value, chosen: Value, before: Value, own: Value) -> list[Value]:
        is_before, is_own = exists & chosen.compare("ult", expert), exists & chosen.equals(expert)
        return [before + is_before.to("extui", "i32"), own + is_own.to("extui", "i32")]

    def place(choice: Value, exists: Value, chosen: Value, row: Value) -> list[Value]:
        def write() -> None:
            for name, value in (("choices", choice), ("sources", divide(choice, top_k)[0])):
                code.store(value, code.advance(program.start(name), widen(row) * 4), 4)

        is_own = exists & chosen.equals(expert)
        code.when(is_own, write)
        return [row + is_own.to("extui", "i32")]

    counts = _scan(program, rows, load, count, [code.number(0)] * 2)
    (_, start), (earlier, length) = (program.across_team(each, operator.add) for each in counts)
    _scan(program, where(length > 0, rows, 0), load, place, [start + earlier])
    _write_slots(program, expert, experts, start, start + length)
