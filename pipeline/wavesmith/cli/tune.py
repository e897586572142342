"""Find the fastest schedules for a kernel list, an MLIR file or a log of GEMM shapes, and write tuning records."""

import argparse
import os
import re
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from wavesmith.bundle import archive
from wavesmith.cli import tune_sources
from wavesmith.cli.text import table
from wavesmith.errors import SpecError, counted
from wavesmith.files import check_outputs
from wavesmith.ops.spaces.problem import show, space_of
from wavesmith.schedules import records
from wavesmith.targets import find_target
from wavesmith.tuning import cluster, packing
from wavesmith.tuning.isolation import Child
from wavesmith.tuning.jobs import Job
from wavesmith.tuning.journal import PROGRESS, Journal
from wavesmith.tuning.search import MOST_CANDIDATES, Outcome, Settings
from wavesmith.tuning.session import LocalRunner, Runner, Session, open_device

_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="*", type=Path, metavar="SOURCE", help="kernel lists, MLIR files, logs, or candidates (.wsb)")
    add(
        "-o",
        "--output",
        type=Path,
        help="records to add to (.toml), or a bundle of candidates to time elsewhere (.wsb)",
    )
    add("-t", "--target", help="one gfx or product name, cuda or cpu (default: the device's)")
    add("-d", "--device", help="where to time (default: the first GPU of the target; with none, it is an estimate)")
    add("--budget", default="10m", metavar="TIME", help="for the whole run, such as 90s or 2h (default: %(default)s)")
    add(
        "--candidates",
        type=int,
        metavar="N",
        help=f"the model's N best for each (default: {MOST_CANDIDATES}, or all of a bundle)",
    )
    add("--cluster", metavar="ADDRESS", help="run on the workers of this Dask scheduler")
    add("-j", "--jobs", type=int, default=min(8, os.cpu_count() or 1), help="compiles at once (default: %(default)s)")
    add("--timeout", type=float, default=Settings.timeout, help="seconds for each compile or trial (default: 300)")
    add("-q", "--quiet", action="store_true", help="show no progress")
    add = parser.add_argument_group("in place of timing").add_argument
    add("--estimate", action="store_true", help="record the model's choice, even if there is a device")
    add("--list", action="store_true", help="show the model's ranking, and compile nothing")
    add("--merge", action="store_true", help="the sources are files of records; add them to the output")
    tune_sources.add_arguments(parser)


def _seconds(budget: str) -> float:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(s|m|min|h|)", budget.strip().lower())
    if not match or not float(match[1]):
        raise SpecError(f"--budget takes a time such as 90s, 10m or 2h, not {budget!r}")
    return float(match[1]) * _UNITS[match[2]]


def _check(options: argparse.Namespace) -> None:
    """Before the work, which may take hours."""
    output = options.output
    if (
        min(options.jobs, 1 if options.candidates is None else options.candidates, options.top) < 1
        or not 0 < options.timeout < 1e6
    ):
        raise SpecError("--jobs, --candidates, --top and --timeout must be positive")
    if options.estimate and options.device:
        raise SpecError("--estimate times nothing, so it takes no --device")
    if options.list:
        return
    if not output or output.suffix.lower() not in (".toml", *[".wsb"] * (not options.merge)):
        raise SpecError("say where the result goes: -o FILE.toml for records, or -o FILE.wsb for candidates")
    if _is_bundle(output) and (
        options.device or options.cluster or options.estimate or any(map(_is_bundle, options.sources))
    ):
        raise SpecError(
            "a .wsb output takes candidates to time elsewhere; to time or estimate them, write -o FILE.toml"
        )
    outputs = [(output, archive.CANDIDATE_BUNDLE if _is_bundle(output) else records.RECORDS)]
    if not (_is_bundle(output) or options.merge):
        outputs.append((_progress_of(output), PROGRESS))
    check_outputs(outputs, [*options.sources, *filter(None, [options.schedule])])


def _is_bundle(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() == ".wsb"


def _progress_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.progress")


def run(options: argparse.Namespace) -> int:
    deadline = time.monotonic() + _seconds(options.budget)
    _check(options)
    if options.merge:
        return _merge(options.sources, options.output)
    settings = Settings(options.jobs, options.timeout)
    say = (lambda line: None) if options.quiet else _warn
    target = find_target(options.target) if options.target else None
    jobs = [job for path in options.sources if _is_bundle(path) for job in packing.read(path)]
    for job in jobs:
        if (target := target or job.target).name != job.target.name:
            raise SpecError(f"the candidates were compiled for {job.target.name}, not for {target.name}")
    is_timing_here = not (options.list or options.cluster or _is_bundle(options.output))

    with ExitStack() as stack:
        if is_timing_here or not (target or options.cluster):
            stack.callback((child := Child()).stop)
            device = open_device(child, options.device, target, options.estimate)
            target = target or (find_target(device.target) if device else None)
        if not target:
            raise SpecError("--cluster needs a --target")
        others = [path for path in options.sources if not _is_bundle(path)]
        jobs = tune_sources.jobs(options, others, jobs, target, _warn)
        if options.list:
            print("\n\n".join(map(_ranking, jobs)))
            return 0
        if _is_bundle(options.output):
            return _pack(packing.compile_candidates(jobs, settings, deadline, say), options.output)

        journal = Journal(_progress_of(options.output), like=options.output)
        runners: Sequence[Runner]
        if options.cluster:
            workers = cluster.workers_of(options.cluster, options.device, target, options.estimate, settings)
            runners = stack.enter_context(workers)
        else:
            runners = [LocalRunner(child, device, settings, journal, say)]
        if not (runners[0].device and runners[0].device.timer):
            _warn(f"nothing is timed on a {target.name} here: these are a model's estimates")
        session = Session(jobs, runners, journal, lambda new: records.write(options.output, [new]), say)
        session.run(deadline)
    return _finish(jobs, session.outcomes, journal, options.output)


def _warn(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _merge(sources: Sequence[Path], output: Path) -> int:
    if not sources:
        raise SpecError("--merge needs files of records")
    given = [*records.existing(output), *(record for path in sources for record in records.read(path))]
    records.write(output, given)
    kept = len(records.merge(given))
    replaced = f"{len(given) - kept} gave way to a later or a measured one for the same kernel"
    print(f"{output}: {counted(kept, 'record')}; {replaced}")
    return 0


def _pack(jobs: Sequence[Job], output: Path) -> int:
    count = packing.write(output, jobs)
    missing = [job.problem.name for job in jobs if not job.code]
    print(f"{output}: {counted(count, 'kernel')} for {counted(len(jobs) - len(missing), 'problem')}; time them with")
    print(f"  wavesmith tune {output.name} -o tuned.toml")
    if missing:
        print(f"not compiled, for lack of time or as shown above: {', '.join(missing)}")
    return int(bool(missing))


def _ranking(job: Job) -> str:
    order = sorted(range(len(job.candidates)), key=lambda number: job.candidates[number].estimate)
    explain = getattr(space_of(job.problem.family), "explain", lambda *_: "")
    rows = [
        (
            f"{job.candidates[number].estimate * 1e6:.1f} us",
            explain(job.problem, job.numbers(number), job.target),
            show(job.numbers(number), job.default),
        )
        for number in order
    ]
    return (
        f"{job.problem.name} ({job.problem.work}) on {job.target.name}: estimates for {len(rows)} of {job.legal}\n"
        f"  the default is {show(job.default, {})}\n{table(rows, '  ')}"
    )


def _finish(jobs: Sequence[Job], outcomes: Sequence[Outcome], journal: Journal, output: Path) -> int:
    rows = [("kernel", "figures", "default", "tuned", "speed", "noise", "schedule")]
    kept = records.existing(output)
    for job, outcome in zip(jobs, outcomes, strict=True):
        if record := outcome.record:
            before, after = record.default_microseconds or 0, record.microseconds or 0
            noise = f"{record.noise_percent}%" if record.noise_percent else "-"
            schedule = show(record.schedule, job.default) + ("" if record in kept else " (a measured record stays)")
            speed = f"{before / after:.3f}x" if after else "-"
            rows.append((record.name, record.figures, f"{before:.1f} us", f"{after:.1f} us", speed, noise, schedule))
        else:
            rows.append((job.problem.name, "none", "-", "-", "-", "-", outcome.problem))
    print(table(rows))
    if unfinished := sum(not outcome.is_complete for outcome in outcomes):
        print(f"{unfinished} of {len(jobs)} have untried candidates; the same command goes on from here")
    else:
        journal.remove()
    if has_records := any(outcome.record for outcome in outcomes):
        print(f"{output}: use it with `compile --records`, schedule= in Python, or {records.VARIABLE}")
    has_failed = any(outcome.is_complete and not outcome.record for outcome in outcomes)
    return int(has_failed or not has_records)
