"""Run anyone's gfx code object or assembly in the simulator, or estimate its time."""

import argparse
import re
from pathlib import Path
from typing import Any

import numpy as np

from wavesmith.cli import reports
from wavesmith.cli.array_files import SAFETENSORS, file_and_tensor, kind_of, read_array, write_arrays
from wavesmith.cli.text import literal
from wavesmith.dtypes import find_dtype
from wavesmith.errors import ArgumentError, SpecError
from wavesmith.files import check_outputs, user_path
from wavesmith.runtime.devices import SimulatedDevice


def _sizes(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[0-9]{1,10}([x,][0-9]{1,10}){0,2}", text):
        raise argparse.ArgumentTypeError(f"{text!r:.40} is not X, XxY or XxYxZ")
    return tuple(map(int, re.split("[x,]", text)))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("code", type=Path, help="assembly text, a code object, or a file that holds some, such as an offload bundle")
    described = "FILE.npy, FILE.safetensors:TENSOR, zeros:TYPE:SHAPE, a number, TYPE:NUMBER or null"
    add("arguments", nargs="*", metavar="ARGUMENT", help=described)
    add("-t", "--target", help="a gfx or product name (default: the one that the code is for)")
    add("-k", "--kernel", help="its name, or a part of that, if there are several")
    add("--grid", type=_sizes, required=True, help="workgroups, such as 64 or 8x8")
    add("--block", type=_sizes, required=True, help="threads in each")
    add("--shared-bytes", type=int, default=0, metavar="N", help="of dynamic LDS")
    described = "save the array that is argument N, from 0, as .npy or .safetensors (default: print those that change)"
    add("-o", "--output", action="append", default=[], metavar="N=FILE", help=described)
    add("--ignore", action="append", default=[], metavar="KIND", help="go on after a missing-wait or an lds-race")
    add("--stats", action="store_true", help="print the simulator's counters")
    reports.add_timing(parser, "the launch's time, in place of running it,")


def _value(word: str) -> Any:
    if word == "null":
        return None
    if not isinstance(number := literal(word), str):
        return number
    kind, _, rest = word.partition(":")
    if kind == "zeros" or not rest or isinstance(number := literal(rest), str):
        return np.require(read_array(word, None), requirements="W")
    dtype = find_dtype(kind).numpy
    try:
        if dtype.kind in "iu" and isinstance(number, float):
            raise OverflowError
        return dtype.type(number)
    except OverflowError:
        raise ArgumentError(f"{kind} cannot hold {rest}") from None


def _output(word: str, values: list[Any]) -> tuple[int, Path]:
    number, _, name = word.partition("=")
    if not (number.isdecimal() and int(number) < len(values) and isinstance(values[int(number)], np.ndarray)):
        raise ArgumentError(f"-o {word} must be N=FILE, where argument N, counted from 0, is an array")
    if not name.lower().endswith((".npy", SAFETENSORS)):
        raise ArgumentError(f"{name} must end in .npy or {SAFETENSORS}")
    return int(number), user_path(name)


def _target_of(code: bytes) -> str:
    from wavesmith.isa.loading import targets_in

    if len(found := targets_in(code)) != 1:
        raise SpecError(f"the code is for {', '.join(found) or 'no chip that it names'}; choose one with --target")
    return found[0]


def run(options: argparse.Namespace) -> None:
    code, values = options.code.read_bytes(), list(map(_value, options.arguments))
    outputs = [_output(word, values) for word in options.output]
    if reports.is_timing(options) and (outputs or options.stats):
        raise ArgumentError("--time does not run the whole launch, so it takes neither -o nor --stats")
    written = [(path, kind_of(path, [f"argument{number}"])) for number, path in outputs]
    read = [options.code, *(file_and_tensor(word)[0] for word in options.arguments)]
    check_outputs([*written, *reports.timeline_outputs(options)], read)
    device = SimulatedDevice(options.target or _target_of(code), ignore=options.ignore)

    def launch() -> None:
        device.launch(code, options.grid, options.block, values, options.shared_bytes, options.kernel)

    if reports.is_timing(options):
        return reports.print_estimates(options, device.estimate(launch))
    before = {n: each.tobytes() for n, each in enumerate(values) if isinstance(each, np.ndarray) and not outputs}
    launch()
    for number, path in outputs:
        write_arrays(path, {f"argument{number}": values[number]})
    for number, array in ((n, values[n]) for n, held in before.items() if values[n].tobytes() != held):
        print(f"argument {number}: {array.dtype.name}{list(array.shape)}\n{array}")
    return reports.print_counters(device) if options.stats else None
