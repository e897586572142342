"""Run a Python program, and write the kernels that it needed as a kernel list."""

import argparse
import runpy
import sys
from pathlib import Path

from wavesmith.errors import SpecError, counted
from wavesmith.recording import record

_USUAL_OUTPUT = Path("kernels.toml")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("program", type=Path, help="a Python file")
    add("arguments", nargs="*", help="the program's own; put -- before them")
    add("-o", "--output", type=Path, help=f"the kernel list (default: {_USUAL_OUTPUT}, if there is none yet)")


def run(options: argparse.Namespace) -> int:
    if not options.program.is_file():
        raise SpecError(f"there is no program {options.program}")
    if not options.output and _USUAL_OUTPUT.exists():  # lists that people write have that name too
        raise SpecError(f"{_USUAL_OUTPUT} exists; give -o with another name, or with that one to replace it")
    named = options.output or _USUAL_OUTPUT
    output = named.absolute()  # the program may change folder
    if output.suffix.lower() != ".toml" or not output.parent.is_dir():
        raise SpecError(f"{named} must be a .toml file in a folder that exists")
    sys.argv = [str(options.program), *options.arguments]
    sys.path.insert(0, str(options.program.absolute().parent))
    try:
        runpy.run_path(str(options.program), run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise
    print(f"{named}: {counted(record(output), 'kernel')}", file=sys.stderr)
    return 0
