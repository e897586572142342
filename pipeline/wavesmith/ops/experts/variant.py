"""One variant of a layer of experts: what it requires, its scratch, and its launches in order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec import structs

from wavesmith.bundle import manifest
from wavesmith.bundle.conventions import Array, arrays_of, tests
from wavesmith.bundle.conventions.matrix import REACH
from wavesmith.bundle.formula import Formula, formula
from wavesmith.codegen.tiles.product import CHUNK
from wavesmith.ops.experts import programs, routing
from wavesmith.ops.experts.spec import Spec, Stack
from wavesmith.ops.quantized_linear.shapes import Shape
from wavesmith.ops.thread_programs import MAX_THREADS, Scratch, ThreadProgram, call_of, strides_of
from wavesmith.ops.weights.reader import OCTET
from wavesmith.targets import Target

_THREADS = 256  # of all but the products
_MAX_WORKGROUPS = 2**22
LONE = 1  # as rows for each expert: so few that hardly any expert has two
Words = dict[str, Formula]


def regular_views(spec: Spec, target: Target) -> Iterator[Formula]:
    """What all but the general variants require."""
    arrays, alignment = (
        {each.name: each for each in arrays_of(spec.signature.parameters)},
        CHUNK if target.needs_aligned_vectors else 1,
    )

    def in_vectors(array: Array, along: int) -> Iterator[Formula]:
        yield array.formula("misalignment(x) % alignment == 0", alignment=alignment)
        yield array.formula("stride(x, along) == 1", along=along)
        for axis in (-3, -3 - along):
            yield array.formula("stride(x, axis) * item % alignment == 0", axis=axis, alignment=alignment)
        near = "stride(x, axis) >= 0 and stride(x, axis) * item * (size(x, axis) + 1024) < reach"
        yield array.formula(near, axis=-3 - along, reach=REACH)

    yield from in_vectors(arrays["x"], -1)
    for stack in spec.stacks:
        _, n, k = spec.shape_of(stack)
        yield formula("k > 0 and k % multiple == 0", k=k, multiple=stack.k_multiple)
        if stack.scheme:
            for name, unit in zip(stack.array_names, (alignment, min(alignment, 2)), strict=False):  # codes and scales
                yield arrays[name].formula("misalignment(x) % unit == 0", unit=unit)
        else:
            yield from in_vectors(arrays[stack.name], -2 if spec.is_transposed else -1)
            yield formula("not transposed or n % octet == 0", n=n, octet=OCTET, transposed=spec.is_transposed)
    if spec.gate:
        yield from in_vectors(arrays["out"], -1)


@dataclass
class Variant:
    spec: Spec
    shapes: Sequence[Shape]  # of each product; all take the same number of rows
    is_regular: bool
    rows_each: int  # the average for an expert from which the next variant is better; 0 if there is none
    target: Target

    def __post_init__(self) -> None:
        spec, self._steps = self.spec, list[Callable[[], ThreadProgram]]()
        self._arrays = {each.name: each for each in arrays_of(spec.signature.parameters)}
        self._scratch, self._calls = Scratch(len(spec.signature.parameters)), list[manifest.FunctionCall]()
        self._prefix, rows, tile = "general_" * (not self.is_regular), spec.sizes["rows"], self.shapes[0].rows
        slots = routing.slot_count(rows, formula("experts + more", **spec.sizes, more=not spec.gate), tile)
        self._table = {
            "slots": slots,
            "experts": spec.sizes["experts"],
            "slots_offset": self._take(slots, routing.SLOT_BYTES),
        }
        self._tile = {"tile_rows": tile}
        self._plan_moe() if spec.gate else self._plan_grouped()

    @property
    def name(self) -> str:
        return self._prefix + "_".join(dict.fromkeys(each.name for each in self.shapes))

    def _take(self, count: Formula, size: Formula) -> Formula:
        return self._scratch.take(formula("count * size", count=count, size=size))

    def _sorted_rows(self, name: str, width: Formula) -> Words:
        """A matrix in the scratch."""
        start = self._take(self.spec.sizes["rows"], formula("width * size", width=width, size=self.spec.x.size))
        return {f"{name}_offset": start, f"{name}_stride1": width, f"{name}_stride2": 1}

    def _launch(
        self,
        name: str,
        arrays: Sequence[Array],
        words: Words,
        workload: str,
        write: Callable[[ThreadProgram], None],
        times: str,
        threads: int = _THREADS,
    ) -> None:
        """It writes the scratch, unless the result is among `arrays`."""
        read, written = [each for each in arrays if each.name != "out"], [each for each in arrays if each.name == "out"]
        for array in arrays:
            is_flat = self.spec.signature.parameters[array.position].role == "flat"
            words = words | ({} if is_flat else strides_of(array, (-3, -2, -1)))
        if any(each.name == "bias" for each in arrays):  # its first axis is the experts'
            words["bias_stride0"] = words["bias_stride1"]
        call = call_of(name, [*read, self._scratch.memory, *written], **words)
        self._calls.append(structs.replace(call, times=formula(times, **self.spec.sizes | words)))

        def program() -> ThreadProgram:
            write(made := ThreadProgram(call, self.target, threads, workload=tuple(workload.split())))
            return made

        self._steps.append(program)

    def _multiply(self, stack: Stack, shape: Shape, arrays: list[Array], x: Words, out: Words) -> None:
        """`x` and `out` are the words of those that are in the scratch, or whose rows are looked up."""
        _, n, k = self.spec.shape_of(stack)
        own = [self._arrays[name] for name in (*stack.array_names, *[f"{stack.prefix}bias"] * bool(stack.bias))]
        own = [
            each._replace(name="w" if each.name == stack.name else each.name.removeprefix(stack.prefix)) for each in own
        ]
        if stack.scheme and stack.scheme.order:
            copy, read = self._sorted_rows("x", k), [each for each in (*arrays, *own) if each.name in ("x", "order")]
            words = self._table | self._tile | x | {"k": k, "copy_offset": copy["x_offset"]}
            write = partial(programs.write_reordering, spec=self.spec)
            self._launch(f"reorder_{stack.name}", read, words, "slots tile_rows k", write, "slots * k > 0")
            arrays, own, x = *([each for each in some if each not in read] for some in (arrays, own)), copy

        def multiply(program: ThreadProgram) -> None:
            programs.Product(program, self.spec, stack, shape).write()

        name, words = f"{self._prefix}{stack.prefix}{shape.name}", self._table | x | out | {"n": n, "k": k}
        self._launch(name, [*own, *arrays], words, "slots n", multiply, "slots * n > 0", shape.threads)

    def _plan_grouped(self) -> None:
        arrays, words = self._arrays, self._table | self._tile | {"rows": self.spec.sizes["rows"]}
        self._launch(
            "route", [arrays["offsets"]], words, "experts", routing.route_by_offsets, "rows > 0", self.target.wave_size
        )
        self._multiply(self.spec.stacks[0], self.shapes[0], [arrays["x"], arrays["out"]], {}, {})

    def _plan_moe(self) -> None:
        arrays, sizes, (gate_up, down) = self._arrays, self.spec.sizes, self.spec.stacks
        sources, choices = ({f"{name}_offset": self._take(sizes["rows"], 4)} for name in ("sources", "choices"))
        words = self._table | self._tile | sources | choices | {name: sizes[name] for name in ("rows", "top_k")}
        self._launch("route", [arrays["ids"]], words, "experts", routing.route_by_ids, "rows * experts > 0")
        gated, results = self._sorted_rows("out", sizes["intermediate"]), self._sorted_rows("out", sizes["hidden"])
        self._multiply(gate_up, self.shapes[0], [arrays["x"]], sources, gated)
        self._multiply(
            down, self.shapes[1], [], {f"x{key[3:]}": each for key, each in gated.items()}, choices | results
        )
        words = {name: sizes[name] for name in ("tokens", "hidden", "top_k", "experts")}
        write = partial(programs.write_weighted_sum, spec=self.spec, is_regular=self.is_regular)
        summed = [arrays[name] for name in ("ids", "weights", "out")]
        words["results_offset"] = results["out_offset"]
        self._launch(f"{self._prefix}sum", summed, words, "tokens hidden", write, "tokens * hidden > 0")

    @property
    def stored(self) -> manifest.Variant:
        spec, slots = self.spec, self._table["slots"]
        requires = [*regular_views(spec, self.target)] if self.is_regular else []
        are_few = (
            "tokens == 1 or 4 * rows <= experts" if self.rows_each == LONE else "limit == 0 or rows < limit * experts"
        )
        requires.append(formula(are_few, **spec.sizes, limit=self.rows_each))
        for stack, shape in zip(spec.stacks, self.shapes, strict=True):
            known: dict[str, Any] = dict(zip(("experts", "n", "k"), spec.shape_of(stack), strict=True))
            known |= {"slots": slots, "rows": shape.rows, "columns": shape.columns, "limit": self.rows_each}
            requires.append(formula(f"slots * cdiv(n, columns) < {_MAX_WORKGROUPS} and (limit == 0 or k > 0)", **known))
            requires.append(formula(f"slots * rows * cdiv(k, {OCTET}) < {MAX_THREADS}", **known))
        guard = {"type": "facts", "facts": {"regular": self.is_regular, "rows_each_below": self.rows_each}}
        return manifest.Variant(
            self.name, tuple(self._calls), tests(*requires), scratch=self._scratch.size, guard=guard
        )

    def programs(self) -> list[ThreadProgram]:
        return [write() for write in self._steps]
