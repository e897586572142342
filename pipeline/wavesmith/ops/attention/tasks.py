"""One workgroup's share: which rows and keys it has, and where they lie.

A row is one query of one head. The heads that share keys lie in neighbouring rows, so a key is read once for all.
"""

from dataclasses import dataclass
from typing import NamedTuple

from wavesmith.codegen.emitter import Groups, divide, divide_up, smaller, widen
from wavesmith.codegen.expression.conversions import from_storage, storage_type
from wavesmith.codegen.values import Value, where
from wavesmith.ops.attention.spec import Spec
from wavesmith.ops.thread_programs import ThreadProgram


def larger(value: Value, other: Value | int) -> Value:
    return value.apply("arith.maxsi", other)


def element(program: ThreadProgram, name: str, *indices: Value) -> Value:
    """A pointer into an array. Axes that are not given are at 0."""
    pointer = program.start(name)
    for axis, index in enumerate(indices):
        stride = program.word(f"{name}_stride{axis}")
        step = (stride if stride.type == "i64" else stride.to("extsi", "i64")) * program.type_of(name).size
        pointer = program.code.advance(pointer, widen(index) * step)
    return pointer


def read(program: ThreadProgram, name: str, *indices: Value) -> Value:
    dtype = program.type_of(name)
    stored = program.code.load_constant(element(program, name, *indices), storage_type(dtype), dtype.size)
    return from_storage(stored, dtype)


def read_count(program: ThreadProgram, name: str, most: Value, *indices: Value) -> Value:
    """From 0 to `most`, whatever the array holds."""
    count = read(program, name, *indices)
    if count.type == "i64":
        return smaller(larger(count, 0), widen(most)).to("trunci", "i32")
    return smaller(larger(count, 0), most)


class Row(NamedTuple):
    exists: Value  # one that does not repeats the last that does
    batch: Value
    head: Value
    query: Value  # in its array


@dataclass
class Task:
    """Keys count from their sequence's first. It takes those from `start` to `end`."""

    program: ThreadProgram
    spec: Spec
    tile_m: int
    tile_n: int
    is_split: bool = False
    passes: int = 1

    def __post_init__(self) -> None:
        program, code = self.program, self.program.code
        tasks, kv_heads, slots, splits, self.group = program.words("tasks kv_heads slots splits group")
        # Heads go round fastest, as dies do. Later queries have more keys, so they start first.
        rest, self.kv_head = map(code.uniform, divide(program.workgroup_of(tasks), kv_heads))
        rest, self.pass_number = divide(rest, self.passes)
        rest, self.split = map(code.uniform, divide(rest, splits)) if self.is_split else (rest, code.number(0))
        self.batch, slot = map(code.uniform, divide(rest, slots))
        self.sequence, self.first_query, self.first_key = self.batch, code.number(0), code.number(0)
        self.queries, self.keys = program.words("queries keys")
        slot = slots - 1 - slot
        self.first_row = (self._find_sequence(slot) if self.spec.given.ends else slot) * self.tile_m
        if self.spec.given.lengths:
            self.keys = code.uniform(read_count(program, "lengths", self.keys, self.sequence))
        self.height = smaller(self.queries * self.group - self.first_row, self.tile_m)
        rows = self.first_row, larger(self.first_row + self.height - 1, 0)
        first, last = (self.reach(self.first_query + code.uniform(divide(row, self.group)[0])) for row in rows)
        self.start, self.end, self._seen_by_all = first[0], last[1], (last[0], first[1])
        if self.is_split:
            share = code.uniform(divide_up(self.turns, splits)) * self.tile_n
            self.start += self.split * share
            self.end = smaller(self.end, self.start + share)

    def _find_sequence(self, slot: Value) -> Value:
        """And give the slot's number within it. The queries after the last sequence are one more, with no keys."""
        program, code, count = self.program, self.program.code, self.program.word("sequences")

        def start_of(number: Value, name: str, total: Value) -> Value:
            found = code.uniform(read_count(program, name, total, smaller(larger(number, 1), count) - 1))
            return where(number > count, total, where(number > 0, found, 0))

        def first_slot(number: Value) -> Value:
            return divide(start_of(number, "query_ends", self.queries) * self.group, self.tile_m)[0] + number

        def halve(_: Value, carried: Groups) -> Groups:
            ((found, step),) = carried
            tried = smaller(found + step, count)
            return [[where(first_slot(tried) <= slot, tried, found), step >> 1]]

        def extent(name: str, total: Value) -> tuple[Value, Value]:
            start = start_of(number, name, total)
            return start, larger(start_of(number + 1, name, total) - start, 0)

        bits = 32 - count.apply("math.ctlz")
        ((number, _),) = code.loop(bits, halve, [[code.number(0), code.number(1) << bits - 1]])
        within, self.sequence = slot - first_slot(number), smaller(number, count - 1)
        self.first_query, self.queries = extent("query_ends", self.queries)
        if not self.spec.given.page_size:
            self.first_key, self.keys = extent("key_ends", self.keys)
        self.keys = where(number < count, self.keys, 0)
        return within

    @property
    def turns(self) -> Value:
        return divide_up(larger(self.end - self.start, 0), self.tile_n)

    def row(self, number: Value) -> Row:
        query, head = divide(self.first_row + smaller(number, self.height - 1), self.group)
        return Row(number < self.height, self.batch, self.kv_head * self.group + head, self.first_query + query)

    def reach(self, query: Value) -> tuple[Value, Value]:
        """The first key that it sees, and the one after the last."""
        given, position = self.spec.given, query - self.first_query + self.keys - self.queries
        low, high = position.like(0), position + 1 if given.causal else self.keys
        if given.window:
            window = self.program.word("window")
            low, high = larger(position - window + 1, 0), smaller(high, position + window)
        return low, larger(high, low)

    def is_edge(self, first: Value) -> Value:
        """Whether some row does not see the whole tile that starts at that key."""
        return (first < self._seen_by_all[0]) | (first + self.tile_n > self._seen_by_all[1])

    def page_of(self, key: Value) -> Value:
        number = divide(key, self.spec.given.page_size)[0]
        return read_count(self.program, "table", self.program.word("pages") - 1, self.sequence, number)

    def line(self, name: str, key: Value, page: Value | None = None) -> Value:
        """A pointer to a key's elements in k or v."""
        if not (page_size := self.spec.given.page_size):
            return element(self.program, name, self.batch, self.kv_head, self.first_key + key)
        return element(self.program, name, page or self.page_of(key), self.kv_head, divide(key, page_size)[1])
