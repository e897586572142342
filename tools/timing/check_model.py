"""Check the cycle model against times that others measured. It fetches nothing; docs/timing.md says what to give it."""

import argparse
import csv
import functools
import itertools
import random
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from aiter import Kernel

import wavesmith as ws
from wavesmith.bench.estimates import CUBES, estimate_linear
from wavesmith.cli.text import table
from wavesmith.sim import SimulationError
from wavesmith.targets import find_target

_SHORTEST_MICROSECONDS = 50
_CLOCKS = {("gfx942", 80): 1.28}  # the table names no clock, so this product's is fitted
_COMPARED = (("gfx950", "bf16", "bf16"), ("gfx950", "f4", "mxfp4"), ("gfx942", "fp8", "f8e4m3fnuz"))
_SHORTEST_COMPARED_TILE = 128
_SGEMM_MILLISECONDS = {
    "kernel6_valu_optim_reference": 4.10,
    "kernel6_valu_optim": 3.64,
    "kernel7_unroll": 3.33,
    "kernel8_batched_gmem": 2.80,
}
_SGEMM_SIZE, _SGEMM_TILE = 4096, 128


class Run(NamedTuple):
    kernel: Kernel
    units: int
    sizes: tuple[int, int, int]
    split: int
    microseconds: float

    @property
    def baseline_work(self) -> float:
        """Rounds of tiles, times the multiplies in one."""
        (rows, columns), (m, n, k), parts = self.kernel.tile, self.sizes, max(1, self.split)
        return -(-(-(-m // rows) * -(-n // columns) * parts) // self.units) * rows * columns * k / parts


def read_runs(checkout: Path, times: Path) -> list[Run]:
    with times.open(encoding="utf-8-sig", newline="") as file:
        return [
            Run(
                Kernel(checkout, row["co"]),
                int(row["cu"]),
                (int(row["M"]), int(row["N"]), int(row["K"])),
                int(row["splitK"]),
                float(row["us"]),
            )
            for row in csv.DictReader(file)
        ]


def set_constants(settings: Sequence[str]) -> None:
    for setting in settings:
        name, _, value = setting.partition("=")
        chip, _, constant = name.partition(".")
        find_target(chip).files[chip]["timing"][constant] = float(value) if "." in value else int(value)


def verdict(kernel: Kernel, split: int) -> str:
    """Empty if it is right. Any other fault stops the script."""
    try:
        kernel.check(split)
    except SimulationError as error:
        if error.kind != "lds-race":
            raise
        kernel.check(split, ignore=(error.kind,))
        return f"{kernel.path} is right while its waves keep in step, but has this {error}"
    return ""


@functools.cache
def _device(target: str, units: int) -> ws.SimulatedDevice:
    return ws.SimulatedDevice(target, units, _CLOCKS.get((target, units), 0))


def estimated_microseconds(run: Run) -> float:
    device, launch = _device(run.kernel.target, run.units), run.kernel.launch(*run.sizes, run.split)
    return device.estimate(lambda: run.kernel.run(device, launch))[0].seconds * 1e6


def baseline_microseconds(runs: Sequence[Run]) -> dict[Run, float]:
    """Its one constant for each product and type is fitted on the very runs that it is judged on."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.kernel.target, run.units, run.kernel.family].append(run)
    scales = {
        key: statistics.median(run.microseconds / run.baseline_work for run in own) for key, own in groups.items()
    }
    return {run: run.baseline_work * scales[key] for key, own in groups.items() for run in own}


def error_rows(estimates: dict[Run, float]) -> Iterator[list[object]]:
    baseline, groups = baseline_microseconds(list(estimates)), defaultdict(list)
    for run in estimates:
        for name in ("all", run.kernel.target, f"{run.kernel.target}, {run.units} CUs, {run.kernel.family}"):
            groups[name].append(run)
    yield ["runs of", "kernels", "runs", "median error", "90th percentile", "baseline's median", "90th percentile"]
    for name, runs in sorted(groups.items()):
        errors = ([abs(times[run] / run.microseconds - 1) for run in runs] for times in (estimates, baseline))
        shares = [f"{each:.1%}" for own in errors for each in np.percentile(own, [50, 90])]
        yield [name, len({run.kernel for run in runs}), len(runs), *shares]


def check_aiter(options: argparse.Namespace) -> None:
    runs = read_runs(options.aiter, options.times)
    long = [run for run in runs if run.microseconds >= _SHORTEST_MICROSECONDS]
    paths = sorted({run.kernel.path for run in long})
    with ProcessPoolExecutor(options.jobs, initializer=set_constants, initargs=(options.set,)) as pool:
        splits = {run.kernel: run.split for run in sorted(runs, key=lambda run: run.split != 2, reverse=True)}
        remarks = list(filter(None, pool.map(verdict, splits, splits.values())))
        print(f"{len(splits)} kernels give right answers", *remarks, sep="\n", flush=True)
        for half, own in (("fitted", paths[::2]), ("held-out", paths[1::2])):
            by_kernel = [[run for run in long if run.kernel.path == path] for path in own if half in options.halves]
            chosen = [
                run for each in by_kernel for run in random.Random(0).sample(each, min(len(each), options.sample))
            ]
            if chosen:
                estimates = dict(zip(chosen, pool.map(estimated_microseconds, chosen, chunksize=8), strict=True))
                print(f"\nThe {half} half\n{table(list(error_rows(estimates)), '  ')}", flush=True)


def compare_products(options: argparse.Namespace) -> None:
    """Both sides are estimates. AITER's are for weights that were shuffled beforehand, where a kernel wants that."""
    kernels = {run.kernel for run in read_runs(options.aiter, options.times)}
    rows: list[list[object]] = [["product", "ours, us", "AITER's best, us", "theirs/ours", "its kernel"]]
    for (target, family, kind), size in itertools.product(_COMPARED, CUBES):
        units, split = find_target(target).compute_units, int(family != "f4")
        own = [each for each in kernels if (each.target, each.family) == (target, family)]
        runs = [Run(each, units, (size,) * 3, split, 0) for each in own if each.tile[0] >= _SHORTEST_COMPARED_TILE]
        theirs, path = min((estimated_microseconds(run), run.kernel.path) for run in runs)
        ours = sum(each.seconds for each in estimate_linear(target, kind, size, size, size)[1]) * 1e6
        rows.append(
            [f"{target} {kind} {size}^3", f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}x", Path(path).stem]
        )
    print(f"\n{table(rows, '  ')}", flush=True)


def check_sgemm(checkout: Path) -> None:
    a, b = np.random.default_rng(0).integers(-2, 3, (2, _SGEMM_SIZE, _SGEMM_SIZE)).astype(np.float32)
    rows: list[list[object]] = [["RX 7900 XTX", "published ms", "estimated ms", "bound by"]]
    for name, published in _SGEMM_MILLISECONDS.items():
        device, out = ws.SimulatedDevice("gfx1100", workgroups=(0,)), np.zeros_like(a)
        arguments = [a, b, out, _SGEMM_SIZE, np.float32(1), np.float32(0)]
        grid = [_SGEMM_SIZE // _SGEMM_TILE] * 2
        launch = functools.partial(device.launch, checkout / "src" / f"{name}.s", grid, _SGEMM_TILE, arguments)
        (estimate,) = device.estimate(launch)
        rows.append([name, f"{published:.2f}", f"{estimate.seconds * 1e3:.2f}", estimate.bound])
    print(table(rows, "  "))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--aiter", type=Path, help="a checkout of ROCm/aiter")
    parser.add_argument("--times", type=Path, help="a CSV table with the columns gfx, cu, co, M, N, K, splitK and us")
    parser.add_argument("--sgemm", type=Path, help="a checkout of seb-v/fp32_sgemm_amd")
    parser.add_argument("--halves", nargs="*", choices=("fitted", "held-out"), default=["held-out"])
    parser.add_argument("--sample", type=int, default=10**6, help="at most this many runs of each kernel")
    parser.add_argument("--set", action="append", default=[], metavar="CHIP.NAME=VALUE", help="try another constant")
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    if bool(options.aiter) != bool(options.times) or not (options.aiter or options.sgemm):
        parser.error("give --aiter with --times, or --sgemm, or all three")
    set_constants(options.set)
    if options.sgemm:
        check_sgemm(options.sgemm)
    if options.aiter:
        check_aiter(options)
        compare_products(options)


if __name__ == "__main__":
    main()
