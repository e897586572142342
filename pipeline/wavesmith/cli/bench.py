"""Time the kernels on this machine, beside their peers."""

import argparse
import importlib
import json
import sys
import traceback
from dataclasses import asdict
from pathlib import Path

from wavesmith.bench import SUITES, Row, Unavailable
from wavesmith.bench.report import write_report
from wavesmith.cli.text import table
from wavesmith.errors import SpecError, WavesmithError, suggest
from wavesmith.jit import cache
from wavesmith.targets import find_target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"only these: {', '.join(SUITES)}")
    add("--only", choices=("gpu", "cpu", "simulator"), help="only what runs there")
    add("--precompile", metavar="TARGET", help="time nothing; fill the cache for a machine that has no compiler")
    add("--json", action="store_true", help="print the figures as JSON")
    add("--report", type=Path, metavar="FILE", help="write one file to send us: doctor, verify and these figures")
    add("--may-skip-all", action="store_true", help=argparse.SUPPRESS)


def run(options: argparse.Namespace) -> int:
    for name in set(options.suites) - set(SUITES):
        raise SpecError(f"unknown suite {name!r}; {suggest(name, SUITES)}")
    if options.report:
        if options.json or options.precompile:
            raise SpecError("--report goes with neither --json nor --precompile")
        failed = write_report(options.report, options.suites or SUITES, options.only)
        print(f"{options.report}: {'these parts failed: ' + ', '.join(failed) if failed else 'nothing failed'}")
        return int(bool(failed))
    suites = {name: importlib.import_module(f"wavesmith.bench.{name}") for name in options.suites or SUITES}
    if options.precompile:
        for suite in suites.values():
            if hasattr(suite, "precompile"):
                suite.precompile(find_target(options.precompile))
        print(f"copy {cache.directory()} to the other machine, and set WAVESMITH_CACHE to it there")
        return 0
    rows: list[Row] = []
    has_failed = False
    for name, suite in suites.items():
        for place, section in suite.SECTIONS.items():
            if options.only in (None, place):
                print(f"measuring {name} on the {place.upper()}", file=sys.stderr, flush=True)
                try:
                    rows += section()
                except Unavailable as reason:
                    print(f"  skipped: {reason}", file=sys.stderr)
                except Exception as error:  # a peer's failure must not cost the figures taken so far
                    has_failed = True
                    print(
                        f"  failed: {error if isinstance(error, WavesmithError) else traceback.format_exc()}",
                        file=sys.stderr,
                    )
    if not (rows or has_failed or options.may_skip_all):
        raise Unavailable("nothing could be measured on this machine")
    if options.json:
        print(json.dumps([{**asdict(row), "ratio": row.ratio} for row in rows], indent=2))
    elif rows:
        _print_table(rows)
    return int(has_failed)


def _print_table(rows: list[Row]) -> None:
    cells = [
        (row.work, row.where, _figure(row.ours, row.unit), row.beside, _figure(row.theirs, row.unit),
         f"{row.ratio:.3f}x" if row.ratio else "", row.note)
        for row in rows
    ]  # fmt: skip
    print(table([("work", "on", "ours", "beside", "theirs", "theirs/ours", ""), *cells]))


def _figure(value: float | None, unit: str) -> str:
    if value is None:
        return ""
    if unit == "s" and value < 1:
        return f"{value * 1e6:.1f} us" if value < 0.01 else f"{value * 1e3:.1f} ms"
    return f"{value:.3g} {unit}"
