"""Run a Python program, and write the kernels that it needed as a kernel list."""

import argparse
import os
import runpy
import sys
from pathlib import Path

from wavesmith.errors import SpecError, counted
from wavesmith.files import check_outputs, is_stream
from wavesmith.ops.ahead_of_time import RECORDING, record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("program", type=Path, help="a Python file")
    add("arguments", nargs="*", help="the program's own; put -- before them")
    add("-o", "--output", type=Path, default="kernels.toml", help="the kernel list (default: %(default)s)")


def run(options: argparse.Namespace) -> int:
    if not options.program.is_file():
        raise SpecError(f"there is no program {options.program}")
    if options.output.suffix.lower() != ".toml" and not is_stream(options.output):
        raise SpecError(f"{options.output} must end in .toml")
    check_outputs([(options.output, RECORDING)], [options.program, *map(Path, options.arguments)])
    output, process = options.output.absolute(), os.getpid()  # the program may change folder, and fork
    sys.argv = [str(options.program), *options.arguments]
    sys.path.insert(0, str(options.program.absolute().parent))
    try:
        runpy.run_path(str(options.program), run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise
    if os.getpid() == process:
        print(f"{options.output}: {counted(record(output), 'kernel')}", file=sys.stderr)
    return 0
