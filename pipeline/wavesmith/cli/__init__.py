"""The wavesmith command. Each subcommand is a module with `add_arguments` and `run`; its docstring is its help."""

import argparse
import importlib
import importlib.metadata
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from wavesmith.errors import WavesmithError
from wavesmith.files import user_path

_COMMANDS = (
    "compile",
    "inspect",
    "run",
    "simulate",
    "verify",
    "export",
    "quantize",
    "dequantize",
    "tune",
    "record",
    "compare",
    "bench",
    "targets",
    "doctor",
)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register("type", Path, user_path)  # a shell leaves the ~ of --output=~/x alone

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = _Parser(prog="wavesmith", description="Compile, inspect, run and check kernels for AMD GPUs.")
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    parsers = {}
    for name in _COMMANDS:
        module = importlib.import_module(f"wavesmith.cli.{name}")
        parsers[name] = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(parsers[name])
        parsers[name].set_defaults(run=module.run)
    # Only a parser with no subcommands can take options between its files.
    is_command = bool(arguments) and arguments[0] in parsers
    options = parsers[arguments[0]].parse_intermixed_args(arguments[1:]) if is_command else parser.parse_args(arguments)
    try:
        status = int(options.run(options) or 0)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except (WavesmithError, MemoryError) as error:
        message = str(error) or "out of memory"
    print(f"wavesmith: error: {message}", file=sys.stderr)
    return 1


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(f"wavesmith {importlib.metadata.version('wavesmith')}")
        parser.exit()
