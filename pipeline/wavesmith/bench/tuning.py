"""How near the GEMM model and the search come to the best candidate, and how fast a long log is read."""

import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from wavesmith.bench import Row, Unavailable
from wavesmith.bundle.conventions.matrix import Size
from wavesmith.dtypes import BF16
from wavesmith.errors import CompileError
from wavesmith.ops.gemm.spec import Spec
from wavesmith.ops.gemm.tuning import problem_for
from wavesmith.schedules import Overrides
from wavesmith.targets import Target, find_target
from wavesmith.tuning import packing
from wavesmith.tuning.isolation import Child
from wavesmith.tuning.jobs import Job
from wavesmith.tuning.journal import Journal
from wavesmith.tuning.search import MOST_CANDIDATES, Search, Settings
from wavesmith.tuning.trials import Trials

Shape = tuple[int, int, int, str]
# None of these is among the shapes that tools/fit_gemm_model.py fits the model to.
SHAPES: tuple[Shape, ...] = (
    (3072, 3264, 1536, "nn"), (4096, 4096, 4096, "nn"), (1000, 1000, 1000, "nn"), (768, 3072, 768, "nn"),
    (320, 320, 20480, "nn"), (8192, 1280, 320, "nn"), (1, 6144, 4096, "nt"), (24, 3584, 18944, "nt"),
    (128, 14336, 4096, "nt"), (577, 4096, 1024, "nt"), (2048, 5120, 13824, "nt"), (1500, 1280, 5120, "nt"),
)  # fmt: skip
_COMPARED = 63  # by the model's rank, which on cuda is every candidate
_TIMING_SECONDS, _ROUNDS = 30, 7
_LOG_LINES = 10**6


def compiled_jobs(shapes: Sequence[Shape], target: Target) -> list[Job]:
    spec, overrides = Spec("matmul", BF16, BF16), Overrides(reads_environment=False)
    problems = [problem_for(spec, layout, Size(*size), target, overrides) for *size, layout in shapes]
    jobs = [Job.of(problem, target, _COMPARED) for problem in problems]
    return packing.compile_candidates(jobs, Settings(os.cpu_count() or 1), math.inf, lambda line: None)


def precompile(target: Target) -> None:
    compiled_jobs(SHAPES, target)


def time_all(trials: Trials, job: Job, rounds: int = _ROUNDS) -> dict[int, float]:
    """Seconds for each candidate that does not spill."""
    trials.prepare(job.problem)
    numbers = []
    for number, code in job.code.items():
        try:
            trials.admit(number, code, job.numbers(number))
            numbers.append(number)
        except CompileError:
            continue
    return dict(zip(numbers, map(statistics.median, trials.time(numbers, rounds, math.inf)), strict=True))


def _on_gpu() -> Iterator[Row]:
    trials, child = Trials(), Child()
    if not (name := trials.find_gpu(None)):
        raise Unavailable("there is no GPU")
    device = trials.open(name)
    columns: list[tuple[float, ...]] = []
    try:
        for job in compiled_jobs(SHAPES, find_target(device.target)):
            start, usual = time.monotonic(), job.cut_to(MOST_CANDIDATES)
            outcome = Search(usual, child, device, Settings(), Journal(), lambda line: None).run(_TIMING_SECONDS)
            if not outcome.record:
                raise CompileError(f"{job.problem.name}: {outcome.problem}")
            taken = time.monotonic() - start
            # All are timed afresh, so that the search is not judged by its own figures.
            times = time_all(trials, job)
            first = min(times, key=lambda number: job.candidates[number].estimate)
            tuned = next(number for number in times if job.candidates[number].numbers == outcome.record.schedule)
            best = min(times.values())
            columns.append((times[first], times[tuned], times[0], best))
            note = f"in {taken:.0f} s; first choice {best / times[first]:.1%}, default {best / times[0]:.1%}"
            yield Row(
                f"tuned {job.problem.name}", device.product, times[tuned], f"the best of {len(times)}", best, note=note
            )
    finally:
        child.stop()
    *means, best = map(statistics.geometric_mean, zip(*columns, strict=True))
    for what, mean in zip(("the model's first choice", "tuned", "the default"), means, strict=True):
        yield Row(f"{what}, geometric mean of {len(columns)}", device.product, mean, "the best candidate", best)


def _on_cpu() -> Iterator[Row]:
    line = (
        "hipblaslt-bench --api_method c -m 4096 -n {} -k 4096 --lda 4096 --ldb 4096 --ldc 4096 --ldd 4096 --stride_a 0"
        " --stride_b 0 --stride_c 0 --stride_d 0 --alpha 1.000000 --beta 0.000000 --transA T --transB N --batch_count 1"
        " --a_type bf16_r --b_type bf16_r --c_type bf16_r --d_type bf16_r --compute_type f32_r --activation_type none\n"
    )
    for shapes in (1000, _LOG_LINES):
        with tempfile.TemporaryDirectory() as folder:
            with (log := Path(folder, "calls.log")).open("w") as file:
                file.writelines(line.format(1 + number % shapes) for number in range(_LOG_LINES))
            command = [sys.executable, "-c", _MEASURED, "tune", str(log), "--target", "gfx942", "--top", "1", "--list"]
            done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True)
        seconds, megabytes = done.stdout.split()[-2:]
        work = f"read a hipBLASLt log of {_LOG_LINES:,} lines and {shapes:,} shapes"
        yield Row(work, "CPU", float(seconds), note=f"CPU time of the whole command; {megabytes} MB at most")


# getrusage would count the parent's peak too.
_MEASURED = """
import re, time
from wavesmith.cli import main
assert main() == 0
print(time.process_time(), int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024 // 10**6)
"""
SECTIONS = {"gpu": _on_gpu, "cpu": _on_cpu}
