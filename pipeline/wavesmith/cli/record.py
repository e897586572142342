"""Run a Python program, and write the kernels that it needed as a kernel list."""

import argparse
import runpy
import sys
from pathlib import Path

from wavesmith.errors import SpecError
from wavesmith.recording import record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("program", type=Path, help="a Python file")
    add("arguments", nargs="*", help="the program's own; put -- before them")
    add("-o", "--output", type=Path, default=Path("kernels.toml"), help="the kernel list (default: %(default)s)")


def run(options: argparse.Namespace) -> int:
    if not options.program.is_file():
        raise SpecError(f"there is no program {options.program}")
    output = options.output.absolute()  # the program may change folder
    if output.suffix.lower() != ".toml" or not output.parent.is_dir():
        raise SpecError(f"{options.output} must be a .toml file in a folder that exists")
    sys.argv = [str(options.program), *options.arguments]
    sys.path.insert(0, str(options.program.absolute().parent))
    try:
        runpy.run_path(str(options.program), run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise
    count = record(output)
    print(f"{options.output}: {count} kernel{'s' * (count != 1)}", file=sys.stderr)
    return 0
