"""The problems in what a user brings: kernel lists, MLIR files and logs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from msgspec import structs

from wavesmith.bundle.conventions.matrix import Size
from wavesmith.dtypes import DTYPES
from wavesmith.errors import SpecError, counted
from wavesmith.ops.gemm import tuning as gemm
from wavesmith.ops.gemm.spec import Spec
from wavesmith.ops.kernel_list import Entry
from wavesmith.ops.spaces.problem import Problem, Sizes, Untunable, space_of
from wavesmith.schedules import Overrides
from wavesmith.targets import Target
from wavesmith.tuning.journal import key_of
from wavesmith.tuning.logs import read_log
from wavesmith.tuning.logs.shapes import MX, Operands, Shape, Tally

Say = Callable[[str], None]


def of_entries(entries: Iterable[Entry], target: Target, sizes: Sizes, warn: Say) -> Iterator[Problem]:
    for entry in entries:
        try:
            if entry.overrides.script:
                raise Untunable("it brings a transform script of its own")
            yield from space_of(entry.family).problems(entry, target, sizes)
        except Untunable as error:
            warn(f"left out {entry.name}: {error}")


def distinct(problems: Iterable[Problem]) -> list[Problem]:
    """Those that one record would serve are one problem."""
    found: dict[str, Problem] = {}
    for problem in problems:
        key = key_of(problem.family, problem.kernel)
        first = found.get(key)
        found[key] = structs.replace(first, weight=first.weight + problem.weight) if first else problem
    return list(found.values())


def of_shapes(shapes: Iterable[Shape], target: Target, overrides: Overrides, warn: Say) -> Iterator[Problem]:
    for shape in shapes:
        (a, b, out, layout), size = shape.operands, Size(shape.m, shape.n, shape.k, shape.batch)
        mx = "" if not a.startswith(MX) else "mxfp4" if a == f"{MX}u8" else "mxfp8"
        try:
            spec = Spec("matmul", DTYPES[a.removeprefix(MX)], DTYPES[b.removeprefix(MX)], out=DTYPES[out], mx=mx)
            problem = gemm.problem_for(spec, layout, size, target, overrides)
        except SpecError as error:
            warn(
                f"left out {size.m}x{size.n}x{size.k}-{mx or a}-{layout}, with {counted(shape.calls, 'call')}: {error}"
            )
        else:
            yield structs.replace(problem, weight=shape.weight)


def heaviest_in(logs: Sequence[Path], count: int, usual: Operands, target: Target, warn: Say) -> list[Shape]:
    tally = Tally()
    for path in logs:
        read_log(path, tally, usual, target.fp8 == "fnuz")
    shapes, total = tally.heaviest(count)
    share = sum(shape.weight for shape in shapes) / total
    rest = f"; the {len(shapes)} heaviest are {share:.1%} of the work (see --top)" if len(shapes) < len(tally) else ""
    warn(f"{counted(tally.used_lines, 'line')} gave {counted(len(tally), 'shape')}{rest}")
    for reason, skipped in tally.skipped.items():
        warn(f"  {skipped.lines:,} not used, the first at {skipped.first}: {reason}")
    for note in tally.notes:
        warn(f"  {note}")
    return shapes


def sharing_alike(problems: Iterable[Problem]) -> list[Problem]:
    """With weights whose mean is 1, as a listed kernel's is."""
    listed = list(problems)
    total = sum(problem.weight for problem in listed)
    return [structs.replace(problem, weight=problem.weight * len(listed) / total) for problem in listed]
