"""Users' own MLIR files. Their elementwise and matmul dispatches take our schedules, and the rest IREE's."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from wavesmith.bundle.declaration import function_kernel
from wavesmith.bundle.manifest import Bundle, Kernel
from wavesmith.codegen.templates import render
from wavesmith.compiler.build import BYTECODE_MAGIC, Assignment, Source, Unit
from wavesmith.compiler.iree import Options
from wavesmith.errors import SpecError
from wavesmith.files import read_text
from wavesmith.jit import cache
from wavesmith.jit.family import Family, Job
from wavesmith.ops.program import choice, reading
from wavesmith.runtime.loading import Kernels
from wavesmith.schedules import NO_OVERRIDES, Overrides
from wavesmith.targets import TARGETS, Target

SCHEDULED, STOCK = "with our schedules", "as stock IREE compiles it"


def read_source(path: Path) -> Source:
    data = path.read_bytes()
    return Source(str(path), data if data.startswith(BYTECODE_MAGIC) else read_text(path).encode())


class Program(Family[Source, str]):
    name, ops, keys = "program", ("program",), ("file",)

    def from_entry(self, op: str, entry: Mapping[str, Any], folder: Path) -> Source:
        if not isinstance(entry.get("file"), str):
            raise SpecError("file must be the path of an MLIR file")
        return read_source(folder / entry["file"])

    def signature(self, spec: Source) -> Kernel:
        """Only the compiler can tell what its functions take."""
        return Kernel("", self.name, {}, (), ())

    def variants(self, spec: Source, target: Target, overrides: Overrides) -> list[str]:
        return [SCHEDULED]

    def write(self, spec: Source, variants: Sequence[str], job: Job) -> list[Unit]:
        """A file of one function gives a kernel of the job's name; others give `name.function` for each."""
        program = reading.read(spec, job.target, job.options, is_scheduled=SCHEDULED in variants)
        if SCHEDULED in variants:
            assignments = choice.assign(spec.label, program.dispatches, job.target, job.overrides)
        else:
            assignments = [Assignment(each.name, reason="no schedule was asked for") for each in program.dispatches]
        kernels = []
        for function, each in program.signatures.items():
            name = job.kernel.name + f".{function}" * (len(program.signatures) > 1)
            declared = Kernel(
                name, self.name, {"function": function}, each.inputs, each.outputs, requires=each.requires
            )
            kernels.append(function_kernel(declared))
        more = {"program_flags": program.flags, "parameters": program.parameters, "corrections": program.corrections}
        return [Unit(spec, assignments, kernels, **more)]  # type: ignore[arg-type]

    def as_called(self, spec: Source) -> list[Source]:
        return []


FAMILY = Program()


def stock(source: Source, target: Target, name: str = "stock") -> Bundle:
    """Under IREE's own schedules, for a reference or a baseline."""
    build = partial(FAMILY.build, name, source, target, NO_OVERRIDES, Options(), [STOCK])
    return cache.obtain(cache.path_for(target, name, source), build, source.label)


def definition(family: str, **parameters: Any) -> Callable[..., Any]:
    """The plain linalg that says what a family computes, on the CPU."""
    source = Source(f"mlir/{family}/definition.mlir", render(f"{family}/definition.mlir", **parameters).encode())
    return Kernels(stock(source, TARGETS["cpu"]))["stock"]
