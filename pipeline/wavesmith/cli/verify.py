"""Run every kernel on its own target, at awkward sizes, against its reference."""

import argparse
from collections.abc import Iterator
from functools import partial

import numpy as np

from wavesmith.bundle.manifest import Kernel
from wavesmith.cli.inspect import add_selection, read_selection
from wavesmith.cli.run import add_parameters, read_inputs
from wavesmith.errors import ArgumentError, DeviceError, WavesmithError
from wavesmith.ops import part_of
from wavesmith.ops.checking import CannotVerify, Given, Trial
from wavesmith.ops.program import checks as program
from wavesmith.runtime.devices import Device, SimulatedDevice, find_device, gpus
from wavesmith.runtime.loading import Kernels
from wavesmith.targets import find_target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    parser.add_argument("-d", "--device", help="only this device (default: a GPU of each target, else the simulator)")
    parser.add_argument("--seed", type=int, default=0, help="for the inputs and the simulator's scheduler")
    add_parameters(parser)
    add = parser.add_argument_group("a program, on arrays of your own").add_argument
    add("--input", action="append", metavar="[NAME=]FILE", help="one for each input, in the forms that `run` takes")
    add("--expected", action="append", metavar="[NAME=]FILE", help="one for each result (default: stock IREE's)")
    add("--tolerance", type=float, help="relative, such as 1e-3 (default: from the types)")


def _given(options: argparse.Namespace, kernels: list[Kernel]) -> Given:
    if options.tolerance is not None and not 0 < options.tolerance < 1:
        raise ArgumentError("--tolerance must lie between 0 and 1")
    if options.expected and not options.input:
        raise ArgumentError("--expected needs the arrays that give it, as --input")
    if not options.input:
        return Given(options.parameters, tolerance=options.tolerance)
    if len(kernels) != 1 or kernels[0].family != "program":
        raise ArgumentError("--input is for one program; name its kernel after the file")
    taken, returned = kernels[0].passed, kernels[0].outputs
    if options.expected and len(options.expected) not in (1, len(returned)):
        raise ArgumentError(f"the program has {len(returned)} results; give an --expected for each")
    inputs, expected = read_inputs(options.input, taken), options.expected and read_inputs(options.expected, returned)
    in_order = [np.asarray(expected[each.name]) for each in returned] if expected else None
    return Given(options.parameters, [inputs[each.name] for each in taken], in_order, options.tolerance)


def run(options: argparse.Namespace) -> int:
    bundle, kernels, targets = read_selection(options)
    seed = abs(options.seed)
    given, outcomes = _given(options, kernels), []
    parameters = options.parameters or program.made_up_parameters(bundle)
    if parameters and not options.parameters:
        if options.expected:
            raise ArgumentError("the program loads weights by name, so --expected needs them too, as --parameters")
        print("no --parameters were given, so the weights that are loaded by name are made up")
    for device in [find_device(options.device)] if options.device else _devices_for(targets, seed):
        calls = Kernels(bundle, device, str(options.file), parameters)
        for kernel in kernels:
            for launcher in device.launchers:
                call = partial(calls[kernel.name], launcher=launcher)
                trial = Trial(bundle, kernel, call, np.random.default_rng(seed), device, given)
                outcome, detail = outcome_of(trial, launcher)
                through = f" by {launcher}" if len(device.launchers) > 1 else ""
                print(f"{outcome:7} {kernel.name} on {device.name}{through}: {detail}", flush=True)
                outcomes.append(outcome)
    print(", ".join(f"{outcomes.count(word)} {word.lower()}" for word in ("ok", "FAILED", "skipped")))
    if "ok" not in outcomes and "FAILED" not in outcomes:
        raise DeviceError("nothing could be verified on this machine")
    return int("FAILED" in outcomes)


def _devices_for(targets: list[str], seed: int) -> Iterator[Device]:
    for target in map(find_target, targets):
        if target.driver == "cpu":
            yield find_device("cpu")
        elif real := [gpu for gpu in gpus(target.driver) if gpu.target == target]:
            yield real[0]
        elif target.driver == "hip":
            yield SimulatedDevice(target.name, seed=seed, order="shuffled")
        else:
            print("skipped cuda: this machine has no NVIDIA GPU")


def outcome_of(trial: Trial, launcher: str) -> tuple[str, str]:
    for module, _, call in trial.bundle.functions(trial.kernel, trial.device.target.name):
        if launcher == "plan" and (function := module.functions[call.function]).plan is None:
            return "skipped", f"it has no launch plan, because {function.no_plan_reason}"
    cases: list[str] = []
    try:
        for case in part_of(trial.kernel.family, "checks").verify(trial):
            cases.append(case)
    except CannotVerify as reason:
        return "skipped", str(reason)
    except WavesmithError as error:
        return "FAILED", f"{cases[-1]}: {error}" if cases else str(error)
    return "ok", f"{len(cases)} case{'s' * (len(cases) != 1)}"
