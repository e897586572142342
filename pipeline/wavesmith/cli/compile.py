"""Compile a kernel list, an expression or an MLIR file for one or more targets."""

import argparse
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from wavesmith.bundle import archive, lone_vmfb
from wavesmith.bundle.manifest import VMFB, Bundle, merge
from wavesmith.cli.reach import check_numbers, check_reach, set_numbers, takers_in
from wavesmith.cli.text import assignments, items
from wavesmith.compiler import iree
from wavesmith.compiler.lone_vmfb import compile_lone_vmfb
from wavesmith.errors import SpecError, WavesmithError
from wavesmith.files import FileKind, Generated, check_outputs, is_stream, replacing, user_path
from wavesmith.jit import cache
from wavesmith.ops.kernel_list import Entry, read_entry, read_kernel_list
from wavesmith.schedules import Overrides
from wavesmith.targets import Target, find_target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", nargs="?", type=Path, help="a kernel list (.toml) or an MLIR file")
    add("-t", "--target", action="append", required=True, help="gfx or product names, a chip's file, cuda or cpu")
    add("-o", "--output", type=Path, help="a .wsb bundle, or a .vmfb for one kernel and one target")
    add("--cache", action="store_true", help="put the kernels in the disk cache, where the Python functions look")
    add("--name", help="the kernel's name (default: the MLIR file's, or for --expr the output's)")
    add("-j", "--jobs", type=int, default=os.cpu_count() or 1, help="compiles at once (default: one for each core)")
    add("--timeout", type=float, default=iree.Options.timeout, help="seconds for each compile (default: %(default)s)")
    add("--keep-ir", type=Path, metavar="DIR", help="keep every stage's IR in DIR, also when a compile fails")
    add("-q", "--quiet", action="store_true", help="show no progress")
    add_expression(parser)
    add = parser.add_argument_group("schedules").add_argument
    described = "such as vector_bytes=8; with a dispatch's name or number, for that dispatch of a program alone"
    add("--set", action="append", default=[], metavar="[DISPATCH:]NUMBER=VALUE", help=described)
    add(
        "--records", action="append", default=[], type=Path, metavar="FILE", help="tuning records from `wavesmith tune`"
    )
    add("--schedule", type=Path, metavar="FILE", help="a TOML file of numbers")
    described = "a transform script of your own; with a dispatch's name or number, for that dispatch alone"
    add("--transform", action="append", default=[], metavar="[DISPATCH:]FILE", help=described)
    add(
        "--iree-flag",
        action="append",
        default=[],
        metavar="FLAG",
        help="for iree-compile, as in --iree-flag=--NAME=VALUE",
    )


def add_expression(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("an expression in place of a file").add_argument
    add("--expr", help='such as "a * x + y"')
    add("--dtype", action="append", default=[], metavar="[NAME=]TYPE", help="the type of every array, or of one")
    add("--scalar", action="append", default=[], metavar="NAME[=KIND]", help="a scalar: float (default), int or bool")
    add("--broadcast", action="append", default=[], metavar="NAME=KIND", help="an array that is a row, column or item")


def run(options: argparse.Namespace) -> None:
    targets = list(dict.fromkeys(map(find_target, items(options.target))))
    if len({target.name for target in targets}) != len(targets) or not targets:
        raise SpecError("--target needs at least one target, and at most one kind of cpu")
    if options.jobs < 1 or not options.timeout > 0:
        raise SpecError("--jobs and --timeout must be positive")
    entries, overrides = read_entries(options), _overrides(options)
    if any(label for label, _ in overrides.scripts) and not any(entry.family == "program" for entry in entries):
        raise SpecError("--transform names a dispatch, and only a program's dispatches take scripts of their own")
    jobs = [(entry, target) for entry in entries for target in targets]
    _check_destination(options, entries, targets)
    iree.require_compiler()

    with _keeping_ir(options.keep_ir) as keep_ir:
        is_one_module = bool(options.output) and _is_vmfb(options.output)
        compiler_options = iree.Options(options.timeout, keep_ir, is_one_module, tuple(options.iree_flag))
        bundles = _compile_all(jobs, overrides, compiler_options, options.jobs, options.quiet)
    check_numbers(options, list(takers_in(bundles)))
    for entry in entries:
        own = [bundle for (each, _), bundle in zip(jobs, bundles, strict=True) if each is entry]
        # A list serves any target, and the CPU takes few of the numbers.
        if any(target.driver != "cpu" for target in targets):
            is_shared = not any(("", "") in table for table in entry.overrides.tables)
            check_reach(f"the schedule of {entry.name}", entry.overrides, takers_in(own), is_shared)
    for (entry, target), bundle in zip(jobs, bundles, strict=True):
        for path in entry.cache_paths(target, overrides) if options.cache else ():
            cache.write(path, bundle)
    whole = merge(bundles)
    if options.output:
        data = compile_lone_vmfb(whole, compiler_options) if _is_vmfb(options.output) else archive.pack(whole)
        with replacing(options.output) as partial:
            partial.write_bytes(data)
    if not options.quiet:
        places = " and ".join(str(place) for place in (options.output, options.cache and cache.directory()) if place)
        count = len(whole.manifest.kernels)
        screen = sys.stderr if options.output and is_stream(options.output) else sys.stdout
        print(f"{places}: {count} kernel{'s' * (count != 1)} for {', '.join(whole.targets)}", file=screen)


def _is_vmfb(path: Path) -> bool:
    return path.suffix.lower() == VMFB


def read_entries(options: argparse.Namespace) -> list[Entry]:
    """From `source`, `name`, `output` and what `add_expression` adds."""
    if (options.source is None) == (options.expr is None):
        raise SpecError("give either a file or --expr")
    if options.source and (options.dtype or options.scalar or options.broadcast):
        raise SpecError("--dtype, --scalar and --broadcast go with --expr; a file states its own types")
    if options.source and options.source.suffix.lower() == ".toml":
        if options.name:
            raise SpecError("--name is for one kernel; a kernel list names its own")
        return read_kernel_list(options.source)
    name = options.name or re.sub(r"\W", "_", (options.source or options.output or Path("kernel")).stem)[:100]
    if options.source:
        return [read_entry(name, {"file": str(options.source)}, Path())]
    plain = [item for item in items(options.dtype) if "=" not in item]
    if len(plain) > 1:
        raise SpecError(f"--dtype has {len(plain)} types for every array; name arrays, as in --dtype a={plain[0]}")
    table = {
        "expr": options.expr,
        "dtype": "".join(plain),
        "types": assignments([item for item in items(options.dtype) if "=" in item], "--dtype"),
        "scalars": assignments(options.scalar, "--scalar", default="float"),
        "broadcast": assignments(options.broadcast, "--broadcast"),
    }
    return [read_entry(name, table, Path())]


def _overrides(options: argparse.Namespace) -> Overrides:
    overrides = Overrides().with_file(options.schedule) if options.schedule else Overrides()
    for path in options.records:
        overrides = overrides.with_records(path)
    overrides = overrides.then(set_numbers(options))
    for label, path in _scripts(options):
        overrides = overrides.with_script(path, label)
    return overrides


def _scripts(options: argparse.Namespace) -> Iterator[tuple[str, Path]]:
    for word in options.transform:
        label, _, file = ("", "", word) if ":" not in word or user_path(word).exists() else word.partition(":")
        yield label, user_path(file)


def _check_destination(options: argparse.Namespace, entries: list[Entry], targets: list[Target]) -> None:
    """Before the compiles, which may take minutes."""
    output = options.output
    if options.cache and not output and not any(entry.family != "program" for entry in entries):
        raise SpecError("the Python functions never look for an MLIR file in the cache; write a bundle with -o")
    if options.cache and options.iree_flag:
        raise SpecError("the Python functions never look in the cache for a kernel with --iree-flag; write a bundle")
    if not all(flag.startswith("--") for flag in options.iree_flag):
        raise SpecError("--iree-flag takes a whole flag, as in --iree-flag=--iree-opt-level=O3")
    if not output and not options.cache:
        raise SpecError("say where the result goes: -o FILE, or --cache")
    if output and output.suffix.lower() not in (".wsb", VMFB) and not is_stream(output):
        raise SpecError(f"{output} must end in .wsb or {VMFB}")
    if output and _is_vmfb(output) and len(entries) * len(targets) > 1:
        raise SpecError("a .vmfb holds one kernel for one target; write a .wsb bundle for more")
    outputs = [(output, lone_vmfb.MODULE if _is_vmfb(output) else archive.KERNEL_BUNDLE)] if output else []
    for module in (f"{entry.name}.{target.name}" for entry in entries for target in targets if options.keep_ir):
        outputs += _kept_ir(options.keep_ir, module)
    if options.cache:
        outputs.append((cache.directory() / "a kernel", archive.KERNEL_BUNDLE._replace(makes_folder=True)))
    given = [options.source, options.schedule, *(path for _, path in _scripts(options)), *options.records]
    check_outputs(outputs, [*filter(None, given), *(path for entry in entries for path in entry.files)])


def _kept_ir(root: Path, module: str) -> Iterator[tuple[Path, FileKind]]:
    """The files that a module's IR may take the place of. Each variant of a product has a folder of its own."""
    for folder in (root / module, *filter(Path.is_dir, root.glob(f"{module}.*"))):
        stages = [path.relative_to(folder).as_posix() for path in folder.glob(f"{iree.DUMPS}/**/*") if path.is_file()]
        yield from map(Generated(folder).output, (iree.PAYLOAD, iree.LIBRARY, iree.OUTPUT, *stages))


@contextmanager
def _keeping_ir(root: Path | None) -> Iterator[Path | None]:
    """Where the compiler is to leave its files. They go on to `root`, also when a compile fails."""
    with tempfile.TemporaryDirectory(prefix="wavesmith-") as scratch:
        try:
            yield root and Path(scratch)
        finally:
            for folder in Path(scratch).iterdir():
                assert root
                kept = Generated(root / folder.name)
                for path in filter(Path.is_file, folder.rglob("*")):
                    kept.write(path.relative_to(folder).as_posix(), path.read_bytes())


def _compile_all(
    jobs: list[tuple[Entry, Target]], overrides: Overrides, options: iree.Options, workers: int, quiet: bool
) -> list[Bundle]:
    pool = ThreadPoolExecutor(workers)
    try:
        futures = {pool.submit(entry.build, target, overrides, options): (entry, target) for entry, target in jobs}
        is_terminal = sys.stderr.isatty()
        with tqdm(
            as_completed(futures), "compiling", len(jobs), leave=False, disable=quiet or not is_terminal
        ) as finished:
            for count, future in enumerate(finished, 1):
                entry, target = futures[future]
                try:
                    future.result()
                except WavesmithError as error:
                    raise type(error)(f"{entry.name} for {target.name}: {error}") from None
                if not quiet and not is_terminal and len(jobs) > 1:
                    print(f"[{count}/{len(jobs)}] {entry.name} for {target.name}", file=sys.stderr)
        return [future.result() for future in futures]
    finally:
        pool.shutdown(cancel_futures=True)
