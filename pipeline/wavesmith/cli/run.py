"""Run one kernel on arrays from .npy or safetensors files."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from wavesmith.bundle.manifest import Parameter
from wavesmith.cli import reports
from wavesmith.cli.array_files import SAFETENSORS, file_and_tensor, kind_of, read_array, read_safetensors, write_arrays
from wavesmith.cli.text import literal
from wavesmith.dtypes import DTYPES
from wavesmith.errors import ArgumentError, suggest
from wavesmith.files import check_outputs, is_stream, user_path
from wavesmith.runtime.devices import LAUNCHERS, SimulatedDevice, find_device
from wavesmith.runtime.loading import load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, help="a .wsb bundle or a .vmfb")
    add("kernel")
    add(
        "inputs",
        nargs="*",
        metavar="[NAME=]INPUT",
        help="a .npy file, FILE.safetensors:TENSOR, zeros:TYPE:SHAPE or a number;"
        " a whole safetensors file gives its tensors by name",
    )
    add("-o", "--output", action="append", default=[], type=Path, help="a .npy for each result, or one .safetensors")
    add("-d", "--device", default="cpu", help="cpu (default), hip:N, cuda:N or sim:<gfx target>")
    add("--launcher", choices=LAUNCHERS, help="run through IREE's runtime, or launch directly from the plan")
    add_parameters(parser)
    add("--stats", action="store_true", help="print the simulator's counters for each launch")
    reports.add_timing(parser, "each launch's time on a simulated device, in place of running it,")


def add_parameters(parser: argparse.ArgumentParser) -> None:
    described = "a program's named weights: .irpa, .safetensors or .gguf; may be repeated"
    parser.add_argument("-p", "--parameters", action="append", type=Path, metavar="FILE", help=described)


def run(options: argparse.Namespace) -> None:
    device = find_device(options.device)
    if options.stats and not isinstance(device, SimulatedDevice):
        raise ArgumentError("--stats counts in the simulator; add a device such as --device sim:gfx942")
    if reports.is_timing(options) and (options.output or options.stats or not isinstance(device, SimulatedDevice)):
        raise ArgumentError("--time takes a device such as --device sim:gfx942, and neither -o nor --stats")
    kernels = load(options.file, device, options.parameters)
    kernel = kernels.describe(options.kernel)
    outputs = _share_out(options.output, [parameter.name for parameter in kernel.returned])
    named = [file_and_tensor(text)[0] for word in options.inputs for text in (word, word.partition("=")[2])]
    read = [options.file, *named, *(options.parameters or ())]
    check_outputs([(path, kind_of(path, names)) for path, names in outputs] + reports.timeline_outputs(options), read)
    inputs = read_inputs(options.inputs, kernel.passed)
    if reports.is_timing(options) and isinstance(device, SimulatedDevice):
        reports.print_estimates(options, device.estimate(lambda: kernels[options.kernel](**inputs)))
        return
    returned = kernels[options.kernel](**inputs, launcher=options.launcher)
    results = {
        parameter.name: np.asarray(result)
        for parameter, result in zip(
            kernel.returned, returned if isinstance(returned, tuple) else (returned,), strict=True
        )
    }
    for path, names in outputs:
        write_arrays(path, {name: results[name] for name in names})
    for name, result in results.items() if not options.output else ():
        print(f"{name}: {result.dtype.name}{list(result.shape)}\n{result}")
    if options.stats and isinstance(device, SimulatedDevice):
        reports.print_counters(device)


def _share_out(paths: Sequence[Path], names: list[str]) -> list[tuple[Path, list[str]]]:
    """The results that go to each file."""
    for path in paths:
        if path.suffix.lower() not in (".npy", SAFETENSORS) and not is_stream(path):
            raise ArgumentError(f"{path} must end in .npy or {SAFETENSORS}")
    if len(paths) == 1 and paths[0].suffix.lower() == SAFETENSORS:
        return [(paths[0], names)]
    if paths and len(paths) != len(names):
        raise ArgumentError(f"the kernel has {len(names)} results; give an -o for each, or one {SAFETENSORS} file")
    return [(path, [name]) for path, name in zip(paths, names, strict=False)]


def read_inputs(words: Sequence[str], parameters: Sequence[Parameter]) -> dict[str, Any]:
    by_name = {parameter.name: parameter for parameter in parameters}
    inputs: dict[str, Any] = {}
    unnamed = []
    for word in words:
        name, has_name, rest = word.partition("=")
        if has_name and name.isidentifier() and not Path(word).exists():
            if name not in by_name or name in inputs:
                problem = "is given twice" if name in inputs else f"is not an input; {suggest(name, by_name)}"
                raise ArgumentError(f"{name!r} {problem}")
            inputs[name] = _read_one(rest, by_name[name])
        else:
            unnamed.append(word)
    for word in unnamed.copy():
        tensors = read_safetensors(user_path(word)) if word.lower().endswith(SAFETENSORS) else {}
        if matching := {name: tensors[name] for name in by_name if name in tensors and name not in inputs}:
            inputs |= matching
            unnamed.remove(word)
    missing = [parameter for parameter in parameters if parameter.name not in inputs]
    if len(unnamed) != len(missing):
        raise ArgumentError(
            f"the kernel takes {len(by_name)} inputs ({', '.join(by_name)}), but got {len(inputs) + len(unnamed)}"
        )
    return inputs | {
        parameter.name: _read_one(word, parameter) for word, parameter in zip(unnamed, missing, strict=True)
    }


def _read_one(word: str, parameter: Parameter) -> Any:
    if not isinstance(number := literal(word), str):
        return number
    array = read_array(word, DTYPES[parameter.dtype], parameter.name)
    return array.item() if parameter.is_scalar and not array.shape else array
