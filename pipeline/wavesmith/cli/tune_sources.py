"""The options of `tune` that say what to tune."""

import argparse
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from wavesmith.bundle.conventions.matrix import LAYOUTS
from wavesmith.cli.reach import check_numbers, family_taker, set_numbers
from wavesmith.cli.text import items
from wavesmith.dtypes import find_dtype
from wavesmith.errors import SpecError, suggest
from wavesmith.ops.kernel_list import Entry, read_entry, read_kernel_list
from wavesmith.ops.spaces.problem import Problem, Sizes
from wavesmith.schedules import Overrides
from wavesmith.targets import Target
from wavesmith.tuning import sources
from wavesmith.tuning.jobs import Job
from wavesmith.tuning.logs import table
from wavesmith.tuning.logs.shapes import Shape
from wavesmith.tuning.search import MOST_CANDIDATES

_PROGRAMS = (".mlir", ".mlirbc")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to tune").add_argument
    add("--only", action="append", default=[], metavar="NAME", help="these kernels of a list, or dispatches")
    add("--expr", help='an expression in place of a file, such as "silu(g) * u"')
    add("--shape", action="append", default=[], metavar="MxNxK", help="a GEMM in --layout, or sizes for a list's GEMMs")
    add("--dtype", default="bf16", help="for --expr, --shape and rows that name none (default: %(default)s)")
    add(
        "--size",
        action="append",
        default=[],
        metavar="[NAME=]N",
        help="N elements to time on, or NAME=N for a program's dynamic size",
    )
    add("--top", type=int, default=32, metavar="N", help="a log's N heaviest shapes (default: %(default)s)")
    add(
        "--layout",
        type=str.lower,
        choices=LAYOUTS,
        default="nn",
        help="for --shape and rows that name none (default: %(default)s); a linear layer is nt",
    )
    add("--schedule", type=Path, metavar="FILE", help="hold the numbers of a TOML file fixed")
    add("--set", action="append", default=[], metavar="NUMBER=VALUE", help="hold a number fixed")


def _positive(text: str, flag: str) -> int:
    if not re.fullmatch(r"[0-9]{1,10}", text.strip()) or not 0 < int(text) < 2**31:
        raise SpecError(f"{flag} takes whole numbers from 1 to 2^31 - 1, not {text!r}")
    return int(text)


def _sizes(options: argparse.Namespace) -> Sizes:
    given = {name: _positive(size, "--size") for name, _, size in (i.rpartition("=") for i in items(options.size))}
    shapes = []
    for text in items(options.shape):
        if len(sizes := text.lower().split("x")) != 3:
            raise SpecError(f"--shape takes MxNxK, such as 512x4096x1024, not {text!r}")
        m, n, k = (_positive(size, "--shape") for size in sizes)
        shapes.append((m, n, k))
    return Sizes(given.pop("", None), given, shapes)


def _entries(options: argparse.Namespace, paths: Sequence[Path]) -> list[Entry]:
    entries = [entry for path in paths if path.suffix.lower() == ".toml" for entry in read_kernel_list(path)]
    for path in paths:
        if path.suffix.lower() in _PROGRAMS:
            entries.append(read_entry(re.sub(r"\W", "_", path.stem)[:100], {"file": str(path)}, Path()))
    if options.expr is not None:
        entries.append(read_entry("expression", {"expr": options.expr, "dtype": options.dtype}, Path()))
    return entries


def _fixed(options: argparse.Namespace) -> Overrides:
    overrides = Overrides().with_file(options.schedule) if options.schedule else Overrides()
    return overrides.then(set_numbers(options))


def _problems(
    options: argparse.Namespace, paths: Sequence[Path], target: Target, warn: Callable[[str], None]
) -> list[Problem]:
    sizes, fixed = _sizes(options), _fixed(options)
    entries = [replace(entry, overrides=entry.overrides.then(fixed)) for entry in _entries(options, paths)]
    found = list(sources.of_entries(entries, target, sizes, warn))
    usual = table.operands_of(find_dtype(options.dtype).name, "", options.layout)
    logs = [path for path in paths if path.suffix.lower() not in (".toml", *_PROGRAMS)]
    shapes = sources.heaviest_in(logs, options.top, usual, target, warn) if logs else []
    if not any(entry.family in ("gemm", "quantized_linear", "experts") for entry in entries):
        shapes += [Shape(usual, *shape, 1, 1) for shape in sizes.shapes]
    return found + sources.sharing_alike(sources.of_shapes(shapes, target, fixed, warn))


def jobs(
    options: argparse.Namespace, paths: Sequence[Path], packed: list[Job], target: Target, warn: Callable[[str], None]
) -> list[Job]:
    if packed and (options.set or options.schedule or options.size):
        raise SpecError("a bundle's candidates have their numbers and sizes already; give those when you compile it")
    problems, only = _problems(options, paths, target, warn), items(options.only)
    names = [each.name for each in (*problems, *(job.problem for job in packed))]
    if not names and (paths or options.shape or options.expr):
        raise SpecError("everything was left out, so there is nothing to tune")
    if not names:
        raise SpecError("there is nothing to tune; give a kernel list, an MLIR file, a log, --expr or --shape")
    kinds = {
        kind for each in problems for kind in (("elementwise", "gemm") if each.family == "program" else [each.family])
    }
    check_numbers(options, [family_taker(target, kind) for kind in kinds])
    for name in only:
        if not any(name in (each, *each.split(":")) for each in names):
            raise SpecError(f"--only names {name!r}, which is not there to tune; {suggest(name, names)}")

    def is_wanted(problem: Problem) -> bool:
        return not only or bool({problem.name, *problem.name.split(":")} & set(only))

    return [job.cut_to(options.candidates or job.legal) for job in packed if is_wanted(job.problem)] + [
        Job.of(problem, target, options.candidates or MOST_CANDIDATES)
        for problem in sources.distinct(filter(is_wanted, problems))
    ]
