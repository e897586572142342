"""What is particular to each family: its checks, its model, and the way from a record to its code."""

import csv
import statistics
import time
from pathlib import Path

import pytest

from building import ROOT
from wavesmith.bench.tuning import SHAPES
from wavesmith.bundle.conventions.matrix import Size
from wavesmith.dtypes import BF16
from wavesmith.ops.checking import Mismatch
from wavesmith.ops.gemm import tuning as gemm
from wavesmith.ops.gemm.spec import Spec
from wavesmith.ops.gemm.table import table_for
from wavesmith.ops.kernel_list import read_entry
from wavesmith.ops.spaces.places import Place
from wavesmith.ops.spaces.problem import Sizes, space_of
from wavesmith.runtime.devices import find_device
from wavesmith.runtime.loading import read_bundle
from wavesmith.schedules import Overrides, records
from wavesmith.targets import TARGETS
from wavesmith.tuning import packing
from wavesmith.tuning.jobs import Job
from wavesmith.tuning.trials import Trials

MY_OP = ROOT / "samples" / "my_op.mlir"
PRODUCT = """
func.func @main(%a: tensor<?x256xf16>, %b: tensor<256x512xf16>, %c: tensor<?x512xf32>) -> tensor<?x512xf32> {
  %r = linalg.matmul ins(%a, %b : tensor<?x256xf16>, tensor<256x512xf16>)
         outs(%c : tensor<?x512xf32>) -> tensor<?x512xf32>
  return %r : tensor<?x512xf32>
}
"""


def spoiled(kernel):
    """With the last element of its first result changed."""

    def call(*args, **named):
        returned = kernel(*args, **named)
        first = (returned[0] if isinstance(returned, tuple) else returned).reshape(-1)
        first[-1] = 0 if abs(first[-1]) > 1 else 50
        return returned

    return call


@pytest.mark.parametrize(
    "device, table",
    [
        ("cpu", {"op": "nonzero", "dtype": "f32", "axes": 2}),
        ("cpu", {"op": "quantize", "format": "int8", "dtype": "f16", "table": True}),
        ("cpu", {"file": str(MY_OP)}),
        ("cpu", {"op": "matmul", "dtype": "i8", "layouts": ["tt"], "m": 20, "n": 70, "k": 33}),
        ("sim:gfx950", {"op": "linear", "format": "mxfp4", "m": 20, "n": 48, "k": 256}),
        ("sim:gfx942", {"op": "quantized_linear", "format": "nf4", "dtype": "bf16", "nested": True, "n": 64, "k": 64}),
    ],
    ids=lambda each: each if isinstance(each, str) else each.get("op", "program"),
)
def test_a_candidate_passes_its_check_and_one_wrong_element_does_not(device, table):
    place, entry = Place(find_device(device)), read_entry("k", table, Path())
    space = space_of(entry.family)
    problem = next(iter(space.problems(entry, place.device.target, Sizes(1000))))
    job, workload = Job.of(problem, place.device.target, 1), space.workload(problem, place)
    kernel = workload.open(job.obtain(1, 300, time.monotonic() + 300))
    workload.check(kernel, job.numbers(1))
    workload.bind(kernel)()
    with pytest.raises(Mismatch):
        workload.check(spoiled(kernel), job.numbers(1))


def test_a_log_becomes_records_that_compile_uses(wavesmith, tmp_path):
    (tmp_path / "calls.csv").write_text("M,N,K,count,dtype\n3072,3264,1536,9,bf16\n8,8,8,1,bf16\n64,64,64,1,f64\nx\n")
    done = wavesmith("tune", "calls.csv", "-t", "gfx942", "--top", 2, "--candidates", 3, "-o", "r.toml")
    assert "3 lines gave 3 shapes; the 2 heaviest" in done.err
    assert "1 not used, the first at calls.csv:5" in done.err
    assert "left out 64x64x64-f64-nn" in done.err
    (record,) = records.read(tmp_path / "r.toml")
    assert record.kernel == {"type": "bf16", "layout": "nn", "m": 3072, "n": 3264, "k": 1536}
    assert (record.figures, "checked in the simulator" in record.method) == ("estimated", True)
    tiles = -(-3072 // record.schedule["tile_m"]) * -(-3264 // record.schedule["tile_n"])
    assert 0.8 * 304 < tiles <= 304, "one round that fills an MI300X"

    (tmp_path / "k.toml").write_text("[kernels.k]\nop = 'matmul'\ndtype = 'bf16'\nm = 3072\nn = 3264\nk = 1536\n")
    assert wavesmith("compile", "k.toml", "-t", "gfx942", "--records", "r.toml", "-o", "k.wsb").status == 0
    assert read_bundle(tmp_path / "k.wsb").manifest.modules[0].dispatches[0].schedule == record.schedule


def test_a_programs_matmul_takes_its_record(wavesmith, tmp_path):
    (tmp_path / "layer.mlir").write_text(PRODUCT)
    assert (
        wavesmith("tune", "layer.mlir", "-t", "gfx1201", "--size", "n0=16", "--candidates", 3, "-o", "r.toml").status
        == 0
    )
    (record,) = records.read(tmp_path / "r.toml")
    assert (record.kernel["program"], record.schedule["split_k"]) == ("layer", 1)
    assert record.schedule["tile_m"] <= 32
    assert wavesmith("compile", "layer.mlir", "-t", "gfx1201", "--records", "r.toml", "-o", "k.wsb").status == 0
    assert read_bundle(tmp_path / "k.wsb").manifest.modules[0].dispatches[0].schedule == record.schedule


def test_without_its_entry_the_model_finds_hipblaslts_tile_for_gfx950():
    table = {"op": "matmul", "dtype": "bf16", "m": 3072, "n": 3264, "k": 1536, "schedule": {"shapes": []}}
    (problem,) = space_of("gemm").problems(read_entry("k", table, Path()), TARGETS["gfx950"], Sizes())
    job = Job.of(problem, TARGETS["gfx950"], 32)
    tiles = [(job.numbers(number)["tile_m"], job.numbers(number)["tile_n"]) for number in range(33)]
    assert tiles[0] != tiles[1] == (256, 192)
    assert len(set(tiles)) >= 6, "the model may be wrong, so the first candidates must not be all alike"


def test_candidates_of_format_1_still_run():
    (job,) = packing.read(ROOT / "tests" / "tuning" / "data" / "candidates-1.wsb")
    trials = Trials()
    trials.open("sim:gfx942")
    trials.prepare(job.problem)
    for number, code in job.code.items():
        trials.admit(number, code, job.numbers(number))
    assert (job.problem.kernel["expr"], job.problem.sizes, len(job.code)) == ("x0 + x1", {"items": 20000}, 2)


def test_on_times_measured_on_an_h100_the_models_first_choice_is_near_the_best():
    """They are from `wavesmith bench tuning`, whose shapes the model was not fitted to."""
    with (ROOT / "tests" / "tuning" / "data" / "h100-microseconds.csv").open() as file:
        rows = list(csv.DictReader(file))
    target, spec, reached = TARGETS["cuda"], Spec("matmul", BF16, BF16), []
    usual = table_for(target, Overrides()).usual
    for *size, layout in SHAPES:
        column = "x".join(map(str, (*size, layout)))
        schedules = [usual | {name: int(row[name]) for name in usual.keys() & row.keys()} for row in rows]
        estimates = [gemm.modelled(spec, layout, Size(*size), numbers, target).seconds for numbers in schedules]
        times = [float(row[column]) for row in rows]
        reached.append(min(times) / times[estimates.index(min(estimates))])
    assert statistics.geometric_mean(reached) > 0.95
