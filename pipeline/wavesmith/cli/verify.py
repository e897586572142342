"""Run every kernel on its own target, at awkward sizes, against its reference."""

import argparse
from collections.abc import Iterator
from functools import partial

import numpy as np

from wavesmith import families
from wavesmith.bundle.manifest import Bundle, Kernel
from wavesmith.cli.inspect import add_selection, read_selection
from wavesmith.errors import DeviceError, WavesmithError
from wavesmith.runtime.devices import Device, SimulatedDevice, find_device, gpus
from wavesmith.runtime.loading import Kernels
from wavesmith.targets import find_target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    parser.add_argument("-d", "--device", help="only this device (default: a GPU of each target, else the simulator)")
    parser.add_argument("--seed", type=int, default=0, help="for the inputs and the simulator's scheduler")


def run(options: argparse.Namespace) -> int:
    bundle, kernels, targets = read_selection(options)
    seed = abs(options.seed)
    outcomes = []
    for device in [find_device(options.device)] if options.device else _devices_for(targets, seed):
        calls = Kernels(bundle, device, str(options.file))
        for kernel in kernels:
            for launcher in device.launchers:
                outcome, detail = _verify(
                    bundle, kernel, device, partial(calls[kernel.name], launcher=launcher), launcher, seed
                )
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


def _verify(
    bundle: Bundle, kernel: Kernel, device: Device, call: partial[object], launcher: str, seed: int
) -> tuple[str, str]:
    for variant in bundle.variants(kernel, device.target.name):
        if launcher == "plan" and variant.plan is None:
            return "skipped", f"it has no launch plan, because {variant.no_plan_reason}"
    cases: list[str] = []
    try:
        for case in families.family(kernel.family).verify(bundle, kernel, call, np.random.default_rng(seed)):
            cases.append(case)
    except families.CannotVerify as reason:
        return "skipped", str(reason)
    except WavesmithError as error:
        return "FAILED", f"{cases[-1]}: {error}" if cases else str(error)
    return "ok", f"{len(cases)} cases"
