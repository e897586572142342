"""Fit the constants of wavesmith.tuning.spaces.gemm_model to times measured on this machine's GPU.

python tools/fit_gemm_model.py time times.json    # on the GPU; `compile TARGET` fills the cache for it elsewhere
python tools/fit_gemm_model.py fit times.json     # prints the constants
"""

import json
import math
import statistics
import sys
from dataclasses import asdict, replace
from pathlib import Path

from wavesmith.bench.tuning import compiled_jobs, time_all
from wavesmith.bundle.conventions.matrix import Facts, Size
from wavesmith.codegen.tiles.schedule import Schedule
from wavesmith.codegen.tiles.tiling import Tiling
from wavesmith.dtypes import BF16
from wavesmith.ops.gemm.model import FITTED, estimate
from wavesmith.ops.gemm.spec import Spec
from wavesmith.targets import find_target
from wavesmith.tuning.trials import Trials

SHAPES = [
    (8, 4096, 4096, "nt"), (16, 11008, 4096, "nt"), (48, 8192, 8192, "nt"), (64, 2048, 2048, "nt"),
    (200, 4096, 11008, "nt"), (256, 256, 256, "nt"), (384, 12288, 4096, "nt"), (512, 2304, 768, "nt"),
    (1024, 4096, 4096, "nt"), (1700, 2560, 2560, "nt"), (4096, 6144, 2048, "nt"), (4, 1024, 8192, "nt"),
    (32, 5120, 5120, "nn"), (512, 512, 512, "nn"), (128, 512, 32768, "nn"), (640, 1024, 8192, "nn"),
    (1200, 1600, 1200, "nn"), (2048, 2048, 2048, "nn"), (2560, 2816, 1024, "nn"), (16384, 512, 512, "nn"),
    (4096, 2048, 128, "nn"), (5000, 3000, 3000, "nn"),
]  # fmt: skip


def measure(path):
    trials = Trials()
    target = find_target(trials.open(trials.find_gpu(None)).target)
    shapes = []
    for shape, job in zip(SHAPES, compiled_jobs(SHAPES, target), strict=True):
        shapes.append([shape, [[job.numbers(number), time] for number, time in time_all(trials, job, 3).items()]])
        path.write_text(json.dumps({"target": target.name, "shapes": shapes}))


def read(path):
    measured = json.loads(path.read_text())
    target, spec = find_target(measured["target"]), Spec("matmul", BF16, BF16)
    return [
        (Size(*size), [(Tiling(Schedule(**each), spec.product(Facts(layout)), target), time) for each, time in times])
        for (*size, layout), times in measured["shapes"]
    ]


def error(constants, shapes):
    """Of the logarithm. A candidate counts for less the further it is behind the best, which is all that matters."""
    total = weights = 0
    for size, times in shapes:
        best = min(time for _, time in times)
        for tiling, time in times:
            weight = (best / time) ** 2
            total += weight * math.log(estimate(tiling, size, 2, constants).seconds / time) ** 2
            weights += weight
    return math.sqrt(total / weights)


def is_physical(constants):
    """Other chips reuse the constants, so none may make up for another by leaving its range."""
    shares = constants.matrix_share, constants.lds_share, constants.memory_share
    return max(shares) <= 1 and constants.latency >= 300 and constants.barrier >= 30 and constants.cache_bytes <= 64


def fit(shapes):
    constants, least = FITTED, error(FITTED, shapes)
    for step in [1.3] * 5 + [1.1] * 8 + [1.03] * 8:
        for name, value in asdict(constants).items():
            for trial in (replace(constants, **{name: float(f"{value * by:.3g}")}) for by in (step, 1 / step)):
                if is_physical(trial) and (found := error(trial, shapes)) < least:
                    constants, least = trial, found
                    break
    reached = [
        min(time for _, time in times) / min(times, key=lambda each: estimate(each[0], size, 2, constants).seconds)[1]
        for size, times in shapes
    ]
    print(constants, f"error {least:.1%}; the first choice reaches {statistics.geometric_mean(reached):.1%}", sep="\n")


if __name__ == "__main__":
    match sys.argv[1:]:
        case "compile", target:
            compiled_jobs(SHAPES, find_target(target))
        case "time", path:
            measure(Path(path))
        case "fit", path:
            fit(read(Path(path)))
        case _:
            sys.exit(__doc__)
