"""Tests that load the stand-in library. test_hip.py runs them in a process of their own, as it cannot be unloaded."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_void_p
from pathlib import Path

import numpy as np
import pytest

import wavesmith as ws
from hip.stand_in import StandIn
from wavesmith.cli import main
from wavesmith.jit import cache
from wavesmith.ops.kernel_list import read_entry
from wavesmith.ops.spaces.problem import Sizes, space_of
from wavesmith.provider import Graph, Node, Provider, Tensor
from wavesmith.runtime.devices import find_device
from wavesmith.runtime.drivers.hip_library import hip_library
from wavesmith.runtime.loading import read_bundle
from wavesmith.targets import TARGETS
from wavesmith.tuning.jobs import Job
from wavesmith.tuning.trials import Trials

KERNELS = f"""
[kernels.saxpy]
expr = "a * x + y"
dtype = "f32"
scalars = {{ a = "float" }}
[kernels.my_op]
file = '{Path(__file__).parents[2] / "samples" / "my_op.mlir"}'
[kernels.staged]
file = '{Path(__file__).parents[1] / "data" / "staged.mlir"}'
"""
X = np.arange(70 * 128, dtype=np.float32).reshape(70, 128) % 97


@pytest.fixture(scope="module")
def bundle_path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hip")
    (folder / "kernels.toml").write_text(KERNELS)
    assert main(["compile", str(folder / "kernels.toml"), "-t", "gfx942,gfx1201", "-o", str(folder / "k.wsb")]) == 0
    return folder / "k.wsb"


@pytest.fixture(scope="module")
def library(bundle_path):
    stand_in = StandIn(os.environ["HIP_STAND_IN"])
    stand_in.knows(read_bundle(bundle_path))
    return stand_in


@pytest.fixture
def hip(library):
    library.launches.clear()
    yield library
    assert library.error is None
    assert library.take_breach() == ""
    assert library.library.hipGetLastError() == 0, "an error was left for the next library to find"
    library.library.hipGetDevice(byref(current := c_int()))
    assert current.value == 0, "the caller's current device was changed"


@pytest.fixture
def kernels(hip, bundle_path):
    return ws.load(bundle_path)


def test_the_copy_that_is_already_loaded_is_the_one_used(hip):
    assert hip_library().path == os.environ["HIP_STAND_IN"]


def test_the_stand_in_notices_a_breach(hip):
    module, function = c_void_p(), c_void_p()
    hip.library.hipModuleLoadData(byref(module), b"\x7fELF" + bytes(60))
    hip.library.hipSetDevice(1)
    assert hip.library.hipModuleGetFunction(byref(function), module, b"f") != 0
    hip.library.hipSetDevice(0)
    assert "under another device" in hip.take_breach()


@pytest.mark.parametrize("device", [0, 1])
def test_a_direct_launch_is_on_the_callers_stream_and_does_not_wait(hip, kernels, device):
    x, out, stream = hip.array(X, device), hip.array(X * 0, device), hip.stream(device)
    waits = hip.variable("waits").value
    kernels["saxpy"](2.0, x[:, 1:], x[:, :-1], out=out[:, 1:], stream=stream)
    np.testing.assert_array_equal(out.memory[:, 1:], 2 * X[:, 1:] + X[:, :-1])
    assert {launch.stream for launch in hip.launches} == {stream}
    assert hip.variable("waits").value == waits


def test_the_arrays_library_is_told_the_stream(hip, kernels):
    x, out, stream = hip.array(X), hip.array(X), hip.stream(0)
    kernels["saxpy"](2.0, x, x, out=out)
    kernels["saxpy"](2.0, x, x, out=out, stream=stream)
    assert out.streams == [0, stream]


def test_no_elements_means_no_launch(hip, kernels):
    x = hip.array(X)
    kernels["saxpy"](2.0, x[:0], x[:0], out=x[:0])
    assert hip.launches == []


def test_a_call_can_be_captured(hip, kernels):
    x, stream = hip.array(X), hip.stream(0)
    with hip.capture(stream) as graph:
        kernels["saxpy"](2.0, x, x, out=x, stream=stream)
    np.testing.assert_array_equal(x.memory, X)
    for launch in graph * 2:
        launch()
    np.testing.assert_array_equal(x.memory, 9 * X)


@pytest.mark.parametrize("is_captured", [False, True])
def test_an_overlap_is_copied_without_ruining_a_capture(hip, kernels, is_captured):
    x, stream = hip.array(X.ravel()), hip.stream(0)
    with hip.capture(stream) as graph:
        kernels["saxpy"](2.0, x[:-4], x[:-4], out=x[4:], stream=stream if is_captured else None)
    for launch in graph:
        launch()
    np.testing.assert_array_equal(x.memory[4:], 3 * X.ravel()[:-4])


@pytest.fixture
def shift(hip, kernels):
    """A call whose result overlaps its input, so that it needs scratch. Gives the scratch's address."""
    find_device("hip:0").driver.trim(0)
    hip.variable("checks_order").value = 1

    def call(x, stream, length=None):
        x = x[:length]
        x.memory[:] = values = np.arange(len(x.memory), dtype=np.float32)
        kernels["saxpy"](2.0, x[:-4], x[:-4], out=x[4:], stream=stream)
        np.testing.assert_array_equal(x.memory[4:], 3 * values[:-4])
        return hip.launches[-1].pointers[0]

    yield call
    hip.variable("checks_order").value = hip.variable("most_bytes").value = 0


def held(hip):
    return sum(size for _, size in hip.blocks())


def test_the_stand_in_notices_unordered_streams_and_hipmallocasync(hip, shift):
    x = hip.array(X[0])
    for stream in (hip.stream(0), hip.stream(0)):
        hip.library.stand_in_use(c_void_p(x.memory.ctypes.data), c_void_p(stream))
    assert "no order between them" in hip.take_breach()
    assert hip.library.hipMallocAsync(byref(c_void_p()), 8, None) != 0
    assert "outside a capture" in hip.take_breach()


def test_scratch_is_reused_at_any_size_and_no_call_waits(hip, shift):
    x, stream = hip.array(np.zeros(40_000, "f4")), hip.stream(0)
    before, waits = held(hip), hip.variable("waits").value
    for length in (*range(1000, 40_000, 3000), 100):
        shift(x, stream, length)
    assert held(hip) - before <= 2 * (2 * 2**18)  # two inputs, and each power of two up to theirs
    assert hip.variable("waits").value == waits


@pytest.mark.parametrize("threads", [1, 4])
def test_many_streams_share_a_few_blocks_in_order(hip, shift, threads):
    work = [(hip.array(X[0]), hip.stream(0)) for _ in range(30)]
    before, waits = len(hip.blocks()), hip.variable("waits").value
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda pair: shift(*pair), work))
    assert len(hip.blocks()) - before <= 8 + 2 * threads
    assert hip.variable("waits").value == waits


def test_a_capture_shares_no_scratch_with_other_calls_and_is_not_ruined_by_them(hip, shift, kernels):
    x, stream = hip.array(X[0]), hip.stream(0)
    outside = {shift(x, stream), *(shift(hip.array(X[0]), hip.stream(0)) for _ in range(3))}
    small, large = hip.array(X[0]), hip.array(np.zeros(20_000, "f4"))
    with hip.capture(stream):
        kernels["saxpy"](2.0, x[:-4], x[:-4], out=x[4:], stream=stream)
        assert outside.isdisjoint(hip.launches[-1].pointers)
        shift(small, 0)  # the oldest blocks were last used on the stream that is being captured
        shift(large, 0)  # this needs new ones


def test_idle_scratch_is_given_back_when_memory_runs_out(hip, shift):
    x = hip.array(np.zeros(40_000, "f4"))
    hip.variable("most_bytes").value = held(hip) + 2 * x.memory.nbytes + 1000
    shift(x, 0, 100)
    shift(x, 0)
    hip.variable("most_bytes").value = 1
    with pytest.raises(ws.DeviceError, match="hipMalloc failed"):
        shift(x, 0, 20_000)
    hip.library.hipGetLastError()


def test_copies_of_large_host_arrays_are_not_kept(hip, shift, kernels, monkeypatch):
    monkeypatch.setattr("wavesmith.runtime.devices._KEPT_BYTES", 2**16)
    before = held(hip)
    np.testing.assert_array_equal(kernels["saxpy"](2.0, X, X, device="hip:0", launcher="plan"), 3 * X)
    assert held(hip) - before == 2**16


@pytest.mark.parametrize("launcher", ["plan", "iree"])
def test_a_forked_child_is_told_that_it_cannot_use_the_gpu(hip, kernels, launcher):
    x, saxpy = hip.array(X[0]), kernels["saxpy"]

    def child():
        with pytest.raises(ws.DeviceError, match="before this process was forked"):
            saxpy(2.0, x, x, out=x, launcher=launcher)

    saxpy(2.0, x, x, out=x, launcher=launcher)
    (process := multiprocessing.get_context("fork").Process(target=child, daemon=True)).start()
    process.join(60)
    saxpy(2.0, x, x, out=x, launcher=launcher)
    assert process.exitcode == 0
    np.testing.assert_array_equal(x.memory, 9 * X[0])


def test_a_providers_plan_allocates_nothing_and_can_be_captured(hip):
    items, stream = Tensor("f32", (X.size,)), hip.stream(1)
    nodes = Node("gt", ("x", 50.0), "keep"), Node("select", ("x", "keep"), "kept", count="count")
    plan = Provider("hip:1").build(Graph({"x": items}, nodes, {"kept": items, "count": Tensor("i64", ())}))
    hip.knows(list(cache._in_memory.values())[-1])
    given = {"x": X.ravel(), "kept": X.ravel() * 0, "count": np.zeros(1, "i8")}
    arrays = {name: hip.array(values, 1).memory for name, values in given.items()}
    workspace = hip.array(np.full(plan.workspace_size, 255, "u1"), 1).memory
    before = hip.blocks(), hip.variable("waits").value
    with hip.capture(stream) as graph:
        plan.execute({name: array.ctypes.data for name, array in arrays.items()}, workspace.ctypes.data, stream)
    assert (hip.blocks(), hip.variable("waits").value) == before and arrays["count"] == 0
    for launch in graph * 2:
        launch()
    np.testing.assert_array_equal(arrays["kept"][: arrays["count"][0]], X[X > 50])


def test_threads_keep_their_own_arguments(hip, kernels):
    saxpy, pairs = kernels["saxpy"], [(hip.array(X[0]), hip.array(X[0])) for _ in range(16)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda a: saxpy(float(a), pairs[a][0], pairs[a][0], out=pairs[a][1]), range(16)))
    for a, (_, out) in enumerate(pairs):
        np.testing.assert_array_equal(out.memory, (a + 1) * X[0])


@pytest.mark.parametrize("device", [0, 1])
@pytest.mark.parametrize("view", [np.s_[:], np.s_[:, 3:100], np.s_[::-2, ::3]], ids=["whole", "rows", "strided"])
def test_the_plan_is_the_vmfb_for_arrays_on_the_gpu(hip, kernels, device, view):
    x, out, seen = hip.array(X, device), hip.array(X, device), {}
    for launcher in ("iree", "plan"):
        out.memory[...] = 0
        kernels["saxpy"](-0.3, x[view], x[view], out=out[view], launcher=launcher)
        np.testing.assert_allclose(out.memory[view], 0.7 * X[view], rtol=1e-6)
        seen[launcher], hip.launches = [launch[:4] for launch in hip.launches], []
    assert seen["iree"] == seen["plan"] != []


@pytest.mark.parametrize("device", ["hip:0", "hip:1"])
@pytest.mark.parametrize("name", ["my_op", "staged"])
def test_the_plan_is_the_vmfb_for_programs(hip, kernels, device, name):
    y, seen = X[::-1].copy(), {}
    expected = {"my_op": ((X - y) ** 2, X.sum(axis=1)), "staged": (X - y.max(axis=0), np.full(70, 7), X)}[name]
    for launcher in ("iree", "plan"):
        for result, wanted in zip(kernels[name](X, y, device=device, launcher=launcher), expected, strict=True):
            np.testing.assert_array_equal(result, wanted)
        # Each launcher allocates for itself, so compare which bindings coincide rather than their addresses.
        order = list(dict.fromkeys(pointer for launch in hip.launches for pointer in launch.pointers))
        seen[launcher] = [
            (each.name, each.sizes, [*map(order.index, each.pointers)], each.constants) for each in hip.launches
        ]
        hip.launches.clear()
    assert seen["iree"] == seen["plan"]
    assert len(seen["plan"]) >= 2


def test_verify_tries_both_launchers_on_each_gpu(hip, bundle_path, capsys):
    assert main(["verify", str(bundle_path), "saxpy"]) == 0
    printed = capsys.readouterr().out
    assert all(f"saxpy on hip:{n} by {launcher}" in printed for n in (0, 1) for launcher in ("iree", "plan"))


def test_a_wrong_target_is_refused_before_any_launch(hip, tmp_path):
    assert main(["compile", "--expr=-x", "--dtype", "i8", "-t", "gfx950", "-o", str(tmp_path / "k.wsb")]) == 0
    with pytest.raises(ws.BundleError, match="compiled for gfx950, not for gfx942"):
        ws.load(tmp_path / "k.wsb", device="hip:0")
    with pytest.raises(ws.BundleError, match="compiled for gfx950, not for gfx1201"):
        ws.load(tmp_path / "k.wsb")["k"](np.ones(3, np.int8), device="hip:1")
    assert hip.launches == []


def test_arrays_must_be_on_one_device(hip, kernels):
    with pytest.raises(ws.ArgumentError, match="different devices: x on hip:0, y on hip:1"):
        kernels["saxpy"](1.0, hip.array(X), hip.array(X, 1))
    with pytest.raises(ws.ArgumentError, match="on hip:0, so they cannot run on cpu"):
        kernels["saxpy"](1.0, hip.array(X), hip.array(X), out=hip.array(X), device="cpu")
    with pytest.raises(ws.ArgumentError, match="pass out="):
        kernels["saxpy"](1.0, hip.array(X), hip.array(X))


def test_doctor_names_the_library_and_the_gpus(hip, capsys):
    main(["doctor"])
    printed = capsys.readouterr().out
    assert f"HIP 6.3 from {os.environ['HIP_STAND_IN']}" in printed
    assert "AMD Instinct MI300X, target gfx942\n" in printed
    assert "target gfx1201; it needs ROCm 6.4" in printed
    assert "hip:2 is a gfx803, which is not among" in printed


def test_doctor_says_what_to_do_with_no_gpu(hip, capsys):
    hip.variable("device_count").value = 0
    main(["doctor"])
    hip.variable("device_count").value = 3
    assert "no AMD GPU was found; " in capsys.readouterr().out


@pytest.mark.parametrize(
    "table", [{"expr": "a + b", "dtype": "f32"}, {"file": str(Path(__file__).parents[2] / "samples" / "my_op.mlir")}]
)
def test_the_tuner_finds_its_targets_gpu_and_times_by_events(hip, table):
    trials, target = Trials(), TARGETS["gfx1201"]
    assert (trials.find_gpu("gfx1201"), trials.find_gpu("gfx950")) == ("hip:1", None)
    assert trials.open("hip:1") == ("hip:1", "gfx1201", "AMD Radeon RX 9070 XT", "GPU events")
    entry = read_entry("k", table, Path())
    problem, *_ = space_of(entry.family).problems(entry, target, Sizes(4096))
    job = Job.of(problem, target, 1)
    hip.knows(bundle := job.obtain(0, 300, float("inf")))
    trials.prepare(problem)
    trials.admit(0, bundle, job.default)
    launches = len(next(iter(bundle.manifest.modules[0].functions.values())).plan.steps)
    assert trials.time([0], 2, 600) == [[launches / 1000] * 2]


def test_the_count_of_compute_units_comes_from_the_device(library):
    assert (TARGETS["gfx942"].compute_units, find_device("hip:0").units) == (304, 228)
    assert find_device("hip:1").units == 64  # HIP counts a Radeon's in pairs
