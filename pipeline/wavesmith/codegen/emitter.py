"""Write one thread's program: vectors, memory, branches and loops, on top of the expressions' scalar values."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice

from wavesmith.codegen.values import Body, Value
from wavesmith.targets import Target

GLOBAL, SHARED = "!llvm.ptr<1>", "!llvm.ptr<3>"
_LDS_WAITS = {
    9: f"rocdl.s.waitcnt {0xC07F}",
    10: f"rocdl.s.waitcnt {0xC07F}",
    11: f"rocdl.s.waitcnt {0xFC07}",
    12: "rocdl.s.wait.dscnt 0",
}
Groups = list[list[Value]]
Branch = Callable[[], Sequence[Value] | None]


def vector_of(count: int, element: str) -> str:
    return element if count == 1 else f"vector<{count}x{element}>"


def words(byte_count: int) -> str:
    return vector_of(byte_count // 4, "i32")


def names(values: Sequence[Value]) -> str:
    return ", ".join(value.name for value in values)


def types(values: Sequence[Value]) -> str:
    return ", ".join(value.type for value in values)


def divide(value: Value, by: Value | int) -> tuple[Value, Value]:
    """The quotient and remainder of numbers that are not negative."""
    return value.apply("arith.divui", by), value.apply("arith.remui", by)


def divide_up(value: Value, by: Value | int) -> Value:
    return divide(value + (value.like(by) - 1), by)[0]


def smaller(value: Value, other: Value | int) -> Value:
    return value.apply("arith.minsi", other)


def widen(value: Value) -> Value:
    return value if value.type == "i64" else value.to("extui", "i64")


@dataclass
class Emitter(Body):
    target: Target = field(kw_only=True)
    main_loops: list[str] = field(default_factory=list)  # each one's order in letters, where that is pinned

    def emit(self, operation: str, result_type: str) -> Value:
        # IREE would spell these two out, though chips have an instruction for each.
        name, operand = operation.lstrip('"')[:12], "".join(re.findall(r"%[\w#]+", operation)[:1])
        if result_type == "bf16" and name == "arith.truncf" and "f32" in operation:
            operation = f"llvm.fptrunc {operand} : f32 to bf16"
        elif self.target.driver == "cuda" and name.startswith("math.exp2") and "<afn>" in operation:
            operation = f'llvm.call_intrinsic "llvm.nvvm.ex2.approx.ftz"({operand}) : (f32) -> f32'
        return super().emit(operation, result_type)

    def effect(self, operation: str) -> None:
        self.lines.append(operation)

    def fresh(self, operation: str, result_type: str) -> Value:
        """For an operation that reads memory, and so is not the same as an earlier one that is spelled alike."""
        value = self.emit(operation, result_type)
        self._written.popitem()
        return value

    def number(self, value: Value | int, mlir_type: str = "i32") -> Value:
        return value if isinstance(value, Value) else self.constant(value, mlir_type)

    def index(self, operation: str, mlir_type: str = "i32") -> Value:
        return self.emit(operation, "index").to("index_cast", mlir_type)

    def call(self, op: str, operands: Sequence[Value], result_type: str, attributes: str = "") -> Value:
        return self.emit(f"{op} {names(operands)}{attributes} : ({types(operands)}) -> {result_type}", result_type)

    def assembly(
        self, text: str, constraints: str, operands: Sequence[Value], results: Sequence[str] = ()
    ) -> list[Value]:
        """One PTX instruction."""
        operation = (
            f'llvm.inline_asm has_side_effects "{text}", "{constraints}" {names(operands)} : ({types(operands)})'
        )
        if not results:
            self.effect(f"{operation} -> ()")
            return []
        struct = f"!llvm.struct<({', '.join(results)})>"
        whole = self.fresh(f"{operation} -> {struct}", struct)
        return [self.emit(f"llvm.extractvalue {whole.name}[{i}] : {struct}", each) for i, each in enumerate(results)]

    # Vectors

    def zeros(self, mlir_type: str) -> Value:
        return self.emit(f"llvm.mlir.zero : {mlir_type}", mlir_type)

    def cast(self, value: Value, mlir_type: str) -> Value:
        """The same bits."""
        if value.type == mlir_type:
            return value
        return self.emit(f"llvm.bitcast {value.name} : {value.type} to {mlir_type}", mlir_type)

    def elements(self, vector: Value) -> list[Value]:
        if not vector.type.startswith("vector"):
            return [vector]
        count, _, element = vector.type[7:-1].partition("x")
        extract = f"llvm.extractelement {vector.name}"
        return [
            self.emit(f"{extract}[{self.number(i).name} : i32] : {vector.type}", element) for i in range(int(count))
        ]

    def vector(self, elements: Sequence[Value]) -> Value:
        if len(elements) == 1:
            return elements[0]
        mlir_type = vector_of(len(elements), elements[0].type)
        return self.emit(f"vector.from_elements {names(elements)} : {mlir_type}", mlir_type)

    def shuffle(self, first: Value, second: Value, places: Sequence[int]) -> Value:
        result_type = vector_of(len(places), first.type[:-1].partition("x")[2])
        return self.emit(f"llvm.shufflevector {first.name}, {second.name} {list(places)} : {first.type}", result_type)

    def pick_bytes(self, low: Value, high: Value, places: Sequence[int]) -> Value:
        """A word from four of two words' eight bytes. Every GPU has an instruction for it."""
        if self.target.driver == "cpu":
            return self.cast(self.shuffle(*(self.cast(each, "vector<4xi8>") for each in (low, high)), places), "i32")  # type: ignore[call-arg, arg-type]
        name, bits, words = (
            ("amdgcn.perm", 8, [high, low]) if self.target.driver == "hip" else ("nvvm.prmt", 4, [low, high])
        )
        selector = self.number(sum(place << bits * number for number, place in enumerate(places)))
        return self.intrinsic(name, [*words, selector], "i32")

    def masked(self, word: Value, mask: int, ones: int) -> Value:
        """`word & mask | ones`, in one instruction. That takes at most one literal, so the others are hidden."""
        first, second = self.number(mask), self.number(ones)
        if self.target.driver == "hip":
            first, second = self.opaque(first, "s"), self.opaque(second, "v")
        elif self.target.driver == "cuda":
            operands = names([word, first, second])
            text = f'llvm.inline_asm "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r" {operands} : (i32, i32, i32) -> i32'
            return self.emit(text, "i32")
        return word & first | second

    def intrinsic(self, name: str, operands: Sequence[Value], result_type: str) -> Value:
        call = f'llvm.call_intrinsic "llvm.{name}"({names(operands)})'
        return self.emit(f"{call} : ({types(operands)}) -> {result_type}", result_type)

    # Lanes

    def thread(self, threads: int) -> Value:
        return self.number(0) if self.target.driver == "cpu" else self.index(f"gpu.thread_id x upper_bound {threads}")

    def from_lane(self, value: Value, mode: str, lane: Value | int) -> Value:
        """Another lane's value. `mode` is one of gpu.shuffle's, such as idx or xor."""
        operands = names([value, self.number(lane), self.number(self.target.wave_size)])
        name = f"%shuffled_{len(self.lines)}"
        self.effect(f"{name}:2 = gpu.shuffle {mode} {operands} : {value.type}")
        return Value(self, f"{name}#0", value.type)

    def any_lane(self, condition: Value) -> Value:
        """Whether it holds anywhere in the wave."""
        if self.target.driver == "cuda":
            return self.fresh(f"nvvm.vote.sync any {self.number(-1).name}, {condition.name} -> i1", "i1")
        kind = f"i{self.target.wave_size}"
        return self.fresh(f"rocdl.ballot {condition.name} : {kind}", kind).compare("ne", 0)

    def uniform(self, value: Value) -> Value:
        """An i32 that all lanes agree on, in a scalar register. LLVM would put a loop around each load that uses it."""
        return self.emit(f"rocdl.readfirstlane {value.name} : i32", "i32") if self.target.driver == "hip" else value

    # Memory

    def advance(self, pointer: Value, byte_count: Value | int) -> Value:
        if isinstance(byte_count, int) and not byte_count:
            return pointer
        step = self.number(byte_count)
        return self.emit(
            f"llvm.getelementptr {pointer.name}[{step.name}] : ({pointer.type}, {step.type}) -> {pointer.type}, i8",
            pointer.type,
        )

    def address(self, pointer: Value, mlir_type: str = "i32") -> Value:
        return self.emit(f"llvm.ptrtoint {pointer.name} : {pointer.type} to {mlir_type}", mlir_type)

    def pointer_to(self, memory: Value, pointer_type: str) -> Value:
        address = self.index(f"memref.extract_aligned_pointer_as_index {memory.name} : {memory.type} -> index", "i64")
        return self.pointer_at(address, pointer_type)

    def pointer_at(self, address: Value, pointer_type: str) -> Value:
        return self.emit(f"llvm.inttoptr {address.name} : i64 to {pointer_type}", pointer_type)

    def allocate_lds(self, byte_count: int) -> Value:
        memory = f"memref<{byte_count}xi8, #gpu.address_space<workgroup>>"
        return self.pointer_to(self.fresh(f"memref.alloc() alignment = 16 : {memory}", memory), SHARED)

    def load(self, pointer: Value, mlir_type: str, alignment: int) -> Value:
        return self.fresh(
            f"llvm.load {pointer.name} <alignment = {alignment}> : {pointer.type} -> {mlir_type}", mlir_type
        )

    def load_constant(self, pointer: Value, mlir_type: str, alignment: int) -> Value:
        """From memory that the dispatch does not write, so that asking again gives the same value."""
        return self.emit(
            f"llvm.load {pointer.name} <alignment = {alignment}> : {pointer.type} -> {mlir_type}", mlir_type
        )

    def store(self, value: Value, pointer: Value, alignment: int, is_nontemporal: bool = False) -> None:
        properties = f"<alignment = {alignment}{', nontemporal' * is_nontemporal}>"
        self.effect(f"llvm.store {value.name}, {pointer.name} {properties} : {value.type}, {pointer.type}")

    def barrier(self) -> None:
        """It orders LDS alone, so global loads stay in flight across it."""
        if self.target.driver == "hip":  # in a loop of several blocks, LLVM may drop the barrier's own wait
            self.effect(_LDS_WAITS[self.target.major])
        self.effect("gpu.barrier memfence [#gpu.address_space<workgroup>]")

    def opaque(self, value: Value, register: str, is_fixed: bool = False) -> Value:
        """The same value, in an AMD register of that kind, where LLVM cannot see how it came about."""
        asm = f'llvm.inline_asm {"has_side_effects" * is_fixed} "", "={register},0" {value.name}'
        return (self.fresh if is_fixed else self.emit)(f"{asm} : ({value.type}) -> {value.type}", value.type)

    def wait_for_lds(self) -> None:
        """On CDNA, where each wait takes an issue slot, it replaces those that LLVM would put before every use."""
        if self.target.major == 9:
            self.effect(_LDS_WAITS[9])
            self.keep_order()

    def keep_order(self, is_strict: bool = False) -> None:
        """AMD's instruction scheduler moves nothing across this point but scalar instructions, which fill its gaps.

        Barriers and waits are among those, so they need it strict.
        """
        if self.target.driver == "hip":
            self.effect(f"rocdl.sched.barrier {'none' if is_strict else 'salu'}")

    def hold_loads(self) -> None:
        """Those above are issued here, and not where the compiler finds their first use."""
        if self.target.driver == "cuda":  # ptxas moves nothing across this signal, which only a profiler would hear
            self.assembly("pmevent 0;", "", [])
        self.keep_order()

    # Control

    def when(self, condition: Value | bool, then: Branch, otherwise: Branch = list) -> list[Value]:
        if isinstance(condition, bool):
            return list((then if condition else otherwise)() or ())
        header = self._reserve_line()
        results = self._region(then)
        self.effect("} else {")
        self._region(otherwise)
        return self._close(header, f"scf.if {condition.name}", results)

    def loop(
        self,
        stop: Value | int,
        body: Callable[[Value, Groups], Groups | None],
        carried: Sequence[list[Value]] = (),
        lanes: int = 1,
    ) -> Groups:
        """Counts from 0, and is never unrolled. `body` takes the count and the carried values, and gives the next.

        With `lanes`, LLVM runs that many counts at once in a CPU's vectors.
        """
        bounds = [self.number(each).name for each in (0, stop, 1)]
        header, initial = self._reserve_line(), [value for group in carried for value in group]
        count = Value(self, f"%count_{header}", "i32")
        arguments = [Value(self, f"%carried_{header}_{i}", each.type) for i, each in enumerate(initial)]

        def grouped(values: Sequence[Value]) -> Groups:
            rest = iter(values)
            return [list(islice(rest, len(group))) for group in carried]

        self._region(lambda: [value for group in body(count, grouped(arguments)) or () for value in group])
        pairs = ", ".join(f"{argument.name} = {value.name}" for argument, value in zip(arguments, initial, strict=True))
        opening = f"scf.for {count.name} = {bounds[0]} to {bounds[1]} step {bounds[2]}" + (
            pairs and f" iter_args({pairs})"
        )
        results = self._close(header, opening, initial, " : i32")
        wide = f"vectorize = <disable = false, width = {lanes} : i32>, interleave = <count = 1 : i32>, " * (lanes > 1)
        self.lines[-1] += f" {{loop_annotation = #llvm.loop_annotation<{wide}unroll = <disable = true>>}}"
        return grouped(results)

    def _reserve_line(self) -> int:
        self.effect("")
        return len(self.lines) - 1

    def _region(self, write: Branch) -> list[Value]:
        known, first = len(self._written), len(self.lines)
        results = list(write() or ())
        if results:
            self.effect(f"scf.yield {names(results)} : {types(results)}")
        while len(self._written) > known:  # what a region defines is out of sight after it
            self._written.popitem()
        self.lines[first:] = ["  " + line for line in self.lines[first:]]
        return results

    def _close(self, header: int, opening: str, like: Sequence[Value], suffix: str = "") -> list[Value]:
        name = f"%results_{header}"
        self.lines[header] = (f"{name}:{len(like)} = {opening} -> ({types(like)})" if like else opening) + suffix + " {"
        self.effect("}")
        return [Value(self, f"{name}#{i}", each.type) for i, each in enumerate(like)]


def both(first: Value | bool, second: Value | bool) -> Value | bool:
    """A condition that is known while compiling is a Python bool."""
    if isinstance(first, bool):
        return first and second
    return both(second, first) if isinstance(second, bool) else first & second
