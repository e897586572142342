"""A dispatch whose payload is one thread's program, and whose script therefore only says how to launch it."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, NoReturn

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from wavesmith.bundle.conventions import Array
from wavesmith.bundle.formula import Formula, formula
from wavesmith.bundle.manifest import Argument, FunctionCall, Memory, Variant, Word
from wavesmith.codegen.emitter import GLOBAL, Emitter, Groups, divide, divide_up, widen
from wavesmith.codegen.interface import Binding, words_of
from wavesmith.codegen.templates import render
from wavesmith.codegen.tiles.product import Matrix
from wavesmith.codegen.tiles.tile_program import ask_for_workgroups, batch_number
from wavesmith.codegen.values import Value, where
from wavesmith.compiler.build import Assignment, Spills, Unit
from wavesmith.dtypes import DTYPES, DType
from wavesmith.isa.summary import CodeSummary
from wavesmith.jit.family import Job
from wavesmith.schedules import shipped_script
from wavesmith.targets import Target, cpu_level

Numbers = dict[str, int | bool | str]
Promise = Callable[[CodeSummary], Iterator[str]]
MAX_THREADS = 2**31  # of one launch, so that each can be numbered in 32 bits
_SCRIPT = "quantized_linear"
_CPU_TASK = 4096  # items; enough to hide the cost of handing a task to a core


def call_of(function: str, arrays: Sequence[Array | Memory], **words: Formula | Argument) -> FunctionCall:
    """A Memory among the arrays is the scratch. Offsets and strides have 64 bits, and other words 32."""
    arguments: dict[str, Argument] = {
        each.name if isinstance(each, Array) else "scratch": each.memory if isinstance(each, Array) else each
        for each in arrays
    }
    words |= {f"{each.name}_offset": each.formula("offset(x)") for each in arrays if isinstance(each, Array)}
    for name, word in words.items():
        is_wide = name.endswith("_offset") or "_stride" in name
        arguments[name] = Word("i64" if is_wide else "i32", word) if isinstance(word, int | list) else word
    return FunctionCall(function, arguments)


def strides_of(array: Array, axes: Sequence[int]) -> dict[str, Formula]:
    """As `ThreadProgram.matrix` reads them. The last is 2, whatever the array's rank."""
    return {f"{array.name}_stride{3 + axis}": array.formula("stride(x, axis)", axis=axis) for axis in axes}


@dataclass
class Scratch:
    """Regions of a variant's scratch memory, one after another."""

    position: int  # after the kernel's parameters
    size: Formula = 0

    def take(self, byte_count: Formula) -> Formula:
        """None is empty, so that there always is a scratch."""
        start, self.size = self.size, formula("start + (count // 256 + 1) * 256", start=self.size, count=byte_count)
        return start

    @property
    def memory(self) -> Memory:
        return Memory(self.position, "i8", (self.size,))


@dataclass(eq=False)
class ThreadProgram:
    call: FunctionCall
    target: Target
    threads: int  # on a GPU
    written: int = 1  # it writes this many of the arrays, which come last
    workload: tuple[str, ...] = ()  # the words that its count of workgroups follows from
    resident: int = 1  # workgroups that should fit on a CU
    schedule: Numbers = field(default_factory=dict)
    promises: list[Promise] = field(default_factory=list)
    remedy: str = ""  # the numbers to lower if it spills

    def __post_init__(self) -> None:
        self.target = replace(self.target, cpu_level=cpu_level(self.target))
        self.code, self._tables = Emitter(target=self.target), dict[str, NDArray[Any]]()
        self.threads = 1 if self.target.driver == "cpu" else self.threads

    @property
    def name(self) -> str:
        return self.call.function

    def word(self, name: str) -> Value:
        return Value(self.code, f"%{name}", DTYPES[self.call.arguments[name].dtype].mlir)

    def words(self, names: str) -> list[Value]:
        return list(map(self.word, names.split()))

    def type_of(self, name: str) -> DType:
        return DTYPES[self.call.arguments[name].dtype]

    def start(self, name: str) -> Value:
        """A pointer to an array's first element. One that is not among the arguments is a region of the scratch."""
        holder = name if isinstance(self.call.arguments.get(name), Memory) else "scratch"
        binding = Binding(holder, self.type_of(holder))
        memory = self.code.pointer_to(Value(self.code, f"%{holder}_memory", binding.memory), GLOBAL)
        return self.code.advance(memory, widen(self.word(f"{name}_offset")) * binding.dtype.size)

    def matrix(
        self, name: str, dtype: DType, strides: Sequence[Value | int | None], batch: Value | None = None
    ) -> Matrix:
        """`strides` are those of batch, row and column. One that is None is a word."""
        known = [self.word(f"{name}_stride{axis}") if each is None else each for axis, each in enumerate(strides)]
        leap, row, column = (widen(each) if isinstance(each, Value) else each for each in known)
        first = widen(batch or batch_number(self.code)) * leap * dtype.size if leap else 0
        return Matrix(self.code.advance(self.start(name), first), dtype, row, column)

    def table(self, name: str, entries: NDArray[Any] | None, kind: str = "f32") -> Callable[[Value], Value]:
        """Of 32-bit constants, by their offsets in bytes. It is part of the code only if it is used."""
        code, symbol = self.code, f"{self.name}_{name}"

        def look_up(offset: Value) -> Value:
            assert entries is not None
            self._tables[symbol] = entries.view(np.int32).ravel()
            memory = f"memref<{len(self._tables[symbol])}xi32>"
            start = code.pointer_to(code.emit(f"memref.get_global @{symbol} : {memory}", memory), GLOBAL)
            return code.load(code.advance(start, widen(offset)), kind, 4)

        return look_up

    @property
    def thread(self) -> Value:
        return self.code.thread(self.threads)

    def workgroup_of(self, count: Value, batches: Value | int = 1) -> Value:
        """Ask for that many workgroups, and give this one's number."""
        ask_for_workgroups(self.code, count, self.code.number(batches))
        return self.code.index("stream.dispatch.workgroup.id[0] : index")

    def for_each(
        self, count: Value, work: Callable[[Value], None], batches: Value | int = 1, task: int = _CPU_TASK
    ) -> None:
        """A GPU's thread takes one item, and a CPU's core `task` of them."""
        code, share = self.code, task if self.target.driver == "cpu" else self.threads
        first = self.workgroup_of(divide_up(count, share), batches) * share

        def take(turn: Value, _: Groups | None = None) -> None:
            code.when(first + turn < count, lambda: work(first + turn))

        code.loop(share, take) if self.target.driver == "cpu" else take(self.thread)

    def for_each_run(
        self, rows: Value, length: Value, run: int, work: Callable[[Value, Value], None], batches: Value | int = 1
    ) -> None:
        """`work` takes a row, and the first of `run` columns."""
        runs = divide_up(length, run)

        def take(item: Value) -> None:
            row, number = divide(item, runs)
            work(row, number * run)

        self.for_each(rows * runs, take, batches)

    def across_team(self, value: Value, combine: Callable[[Value, Value], Value], team: int = 0) -> tuple[Value, Value]:
        """What earlier threads' i32 values combine to, from 0, and what all do. A team is at most a wave, or all."""
        code, team, wave, earlier = self.code, team or self.threads, self.target.wave_size, value.like(0)
        for bit in (1 << n for n in range(min(team, wave).bit_length() - 1)):
            other = code.from_lane(value, "xor", bit)
            earlier, value = where((self.thread & bit) > 0, combine(earlier, other), earlier), combine(value, other)
        if team <= wave:
            return earlier, value
        board, (own, lane) = code.allocate_lds(4 * team // wave), divide(self.thread, wave)
        code.when(lane.equals(0), partial(code.store, value, code.advance(board, own * 4), 4))
        code.barrier()
        others = [code.load(code.advance(board, 4 * number), "i32", 4) for number in range(team // wave)]
        return reduce(combine, [where(own > n, each, 0) for n, each in enumerate(others)], earlier), reduce(
            combine, others
        )

    def text(self) -> str:
        arrays = [
            Binding(name, DTYPES[each.dtype]) for name, each in self.call.arguments.items() if isinstance(each, Memory)
        ]
        return render(
            "thread_program.mlir",
            name=self.name,
            inputs=arrays[: -self.written],
            outputs=arrays[-self.written :],
            workload=self.workload,
            words=[(name + "_word" * (name[1:] in self.workload), kind) for name, kind in words_of(self.call)],
            tables={symbol: entries.tolist() for symbol, entries in self._tables.items()},
            lines=self.code.lines,
        )

    def numbers(self) -> Numbers:
        return self.schedule

    def script_parameters(self, target: Target) -> dict[str, str]:
        return {"THREADS": str(self.threads), "RESIDENT": str(self.resident)}

    def broken_promises(self, code: CodeSummary, target: Target, parameters: Collection[str]) -> Iterator[str]:
        if code.threads not in (None, self.threads):
            yield f"a workgroup has {code.threads} threads, not {self.threads}"
        if code.wave_size not in (None, target.wave_size):
            yield f"a wave has {code.wave_size} lanes, not {target.wave_size}"
        for promise in self.promises:
            yield from promise(code)

    def lighter(self) -> NoReturn:
        raise Spills(self.name, self.remedy)


def unit_of(job: Job, variants: Sequence[Variant], programs: Sequence[ThreadProgram], suffix: str = "") -> Unit:
    """Variants may share a program, which they then have under one name."""
    distinct = {each.name: each for each in programs}.values()
    assignments = [Assignment(each.name, job.overrides.script or shipped_script(_SCRIPT), each) for each in distinct]
    kernel = structs.replace(job.kernel, variants=tuple(variants))
    return Unit.of(kernel, [each.text() for each in distinct], assignments, suffix=suffix)
