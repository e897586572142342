import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from msgspec.structs import replace

import wavesmith as ws
from building import ROOT
from wavesmith.dtypes import BF16
from wavesmith.errors import SpecError
from wavesmith.ops.elementwise.schedule import schedule_for as elementwise_schedule
from wavesmith.ops.elementwise.spec import spec_from
from wavesmith.ops.gemm.table import table_for
from wavesmith.ops.quantize.schedule import schedule_for as quantize_schedule
from wavesmith.ops.quantize.spec import Spec
from wavesmith.provider import Graph, Node, Provider, Tensor
from wavesmith.runtime.loading import read_bundle
from wavesmith.schedules import Overrides, records
from wavesmith.targets import TARGETS

KEPT = ROOT / "tests" / "tuning" / "data" / "records-1.toml"
GFX942 = TARGETS["gfx942"]
X = np.arange(-500, 600, dtype=np.float32)


def threads(overrides, expr="a * b - b", dtype="f32", target=GFX942):
    return elementwise_schedule(target, overrides, spec_from({"expr": expr, "dtype": dtype}).record_key).threads


def test_a_file_of_format_1_opens_whole(tmp_path):
    kept = records.read(KEPT)
    assert {record.family for record in kept} == {"elementwise", "select", "quantize", "gemm", "program"}
    records.write(tmp_path / "again.toml", kept[::-1])
    assert records.read(tmp_path / "again.toml") == kept


def test_a_record_is_for_one_kernel_and_target_whatever_the_inputs_are_called():
    tuned = Overrides().with_records(KEPT)
    assert threads(tuned) == threads(tuned, "(left*right)-right") == 512
    assert threads(tuned, "a * b - a") == threads(tuned, dtype="f16") == threads(tuned, target=TARGETS["gfx950"]) == 256


def test_the_users_numbers_win_over_records_and_passed_records_over_the_environments(tmp_path, monkeypatch):
    record = next(each for each in records.read(KEPT) if each.family == "elementwise")
    records.write(tmp_path / "other.toml", [replace(record, schedule={"threads": 128})])
    monkeypatch.setenv(records.VARIABLE, f"{KEPT}{os.pathsep}")
    assert threads(Overrides()) == 512
    assert threads(Overrides().with_file(tmp_path / "other.toml")) == 128
    assert threads(Overrides().with_numbers({"threads": 64}).with_records(KEPT)) == 64
    assert (
        quantize_schedule(GFX942, Overrides(), Spec.of("quantize", "nf4", BF16, 64, False, False).definition()).threads
        == 128
    )


def test_numbers_for_one_dispatch_reach_no_other():
    overrides = Overrides().with_records(KEPT).with_numbers({"2:threads": 64}).with_numbers({"vector_bytes": 8})
    found = [
        elementwise_schedule(GFX942, overrides.for_dispatch("staged", f"main_dispatch_{number}", [str(number)]))
        for number in range(3)
    ]
    assert [(each.threads, each.vector_bytes) for each in found] == [(256, 8), (1024, 8), (64, 8)]


@pytest.mark.parametrize("how", ["argument", "environment"])
def test_the_python_functions_launch_what_a_record_says(how, monkeypatch):
    options = {"schedule": KEPT} if how == "argument" else {}
    if how == "environment":
        monkeypatch.setenv(records.VARIABLE, str(KEPT))
    device = ws.SimulatedDevice("gfx942")

    def waves():
        return device.launches[-1][1].waves

    np.testing.assert_array_equal(ws.elementwise("p * q - q", **options)(X, X, device=device), X * X - X)
    assert waves() == 512 // 64
    np.testing.assert_array_equal(ws.select(X, "x > 41", device=device, **options), X[X > 41])
    assert waves() == 128 // 64


def test_compile_takes_records_from_a_kernel_list(wavesmith, tmp_path):
    text = f"records = '{KEPT}'\n[kernels.k]\nop = 'quantize'\nformat = 'nf4'\ndtype = 'bf16'\n"
    (tmp_path / "k.toml").write_text(text)
    assert wavesmith("compile", "k.toml", "-t", "gfx942", "-o", "k.wsb").status == 0
    assert read_bundle(tmp_path / "k.wsb").manifest.modules[0].dispatches[0].block == (128, 1, 1)


def test_merging_keeps_measurements_over_estimates_and_then_the_later(wavesmith, tmp_path):
    first, second = [each for each in records.read(KEPT) if each.figures == "measured"][:2]
    later = replace(first, date="2031-01-01T00:00:00Z", name='a "new"\none')
    records.write(tmp_path / "a.toml", [later, replace(second, figures="estimated", date="2032-01-01T00:00:00Z")])
    records.write(tmp_path / "b.toml", [first, second])
    done = wavesmith("tune", "--merge", "a.toml", "b.toml", "-o", "all.toml")
    assert "2 records; 2 gave way" in done.out
    assert records.read(tmp_path / "all.toml") == (later, second)


def test_merging_keeps_what_a_user_wrote(wavesmith, tmp_path):
    mine = """# Reviewed by Ana.
format = 1  # see the manual

# On the first rack:
[[records]]  # do not touch
target = "MI300X"
family = 'gemm'
figures = "measured"
name = '''
[[records]] # not a heading'''
schedule = {}
[records.kernel]
m = 9
"""
    old = '\n# Slow?\n[[records]]\ntarget = "cpu"  # the laptop\nfamily = "gemm"\nkernel = { m = 1 }\nschedule = {}\n'
    (tmp_path / "all.toml").write_text(mine + old + 'figures = "estimated"\nname = "#1"\n# The end')
    new = [records.Record(target, "gemm", {"m": 1}, {"stages": 2}, "measured") for target in ("cpu", "gfx950")]
    records.write(tmp_path / "new.toml", new)
    for _ in range(2):
        assert wavesmith("tune", "--merge", "new.toml", "all.toml", "-o", "all.toml").status == 0
        text = (tmp_path / "all.toml").read_text()
        assert text.startswith(mine + "\n# Slow?\n# the laptop\n# The end\n[[records]]\n")
        assert records.read(tmp_path / "all.toml")[1:] == tuple(new)


def test_records_in_an_inline_array_are_added_to(tmp_path):
    record = '{ target = "cpu", family = "gemm", kernel = {}, schedule = {}, figures = "measured" }'
    (path := tmp_path / "r.toml").write_text(f"format = 1\nrecords = [\n  {record},  # mine\n]\n")
    before = records.read(path)
    records.write(path, records.read(KEPT))
    assert "# mine\n" in path.read_text() and list(records.read(path)) == records.merge(before + records.read(KEPT))


def test_runs_that_add_to_one_file_at_once_lose_nothing(tmp_path):
    new = [records.Record("cpu", "gemm", {"m": m}, {}, "estimated") for m in range(40)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda record: records.write(tmp_path / "r.toml", [record]), new))
    assert list(records.read(tmp_path / "r.toml")) == records.merge(new)


def test_the_later_record_is_later_in_any_time_zone():
    first, second = (
        replace(records.read(KEPT)[0], date=date) for date in ("2031-01-01T12:00:00+05:30", "2031-01-01 08:00:00Z")
    )
    assert records.merge([second, first]) == [second]


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("format = 1", "format = 2", "has format 2"),
        ("format = 1", "", "not a file of tuning records"),
        ('"gfx942"', '"gfx9420"', "record 1: unknown target"),
        ('"elementwise"', '"elementwize"', "did you mean elementwise"),
        ("figures =", "figure =", "record 1: .*figure"),
        ("threads = 512", "thread = 512", "'thread' in a tuning record; did you mean threads"),
        ("threads = 512", 'threads = "512"', "in a tuning record must be a whole number"),
    ],
)
def test_a_bad_record_is_refused(tmp_path, old, new, message):
    (tmp_path / "r.toml").write_text(KEPT.read_text().replace(old, new, 1))
    with pytest.raises(SpecError, match=message):
        threads(Overrides().with_records(tmp_path / "r.toml"))


def test_a_missing_file_in_the_environment_is_an_error(monkeypatch):
    monkeypatch.setenv(records.VARIABLE, "nowhere.toml")
    with pytest.raises(SpecError, match=r"nowhere\.toml, which WAVESMITH_RECORDS names"):
        threads(Overrides())


def test_a_gemm_record_serves_its_own_shape_with_any_epilogue():
    random, device = np.random.default_rng(0), ws.SimulatedDevice("gfx942")
    x, w = (random.integers(-2, 3, (rows, 128)).astype(BF16.numpy) for rows in (40, 96))
    found = ws.linear(x, w, activation="relu", device=device, schedule=KEPT)
    np.testing.assert_array_equal(found, np.maximum(x.astype("f4") @ w.astype("f4").T, 0).astype(BF16.numpy))
    ((name, counters),) = device.launches
    assert ("m40_n96_k128_32x32x64" in name, counters.workgroups) == (True, 6)
    table = table_for(GFX942, Overrides().with_records(KEPT))
    assert (40, 96, 128) not in {**table.exact("bf16", "nn"), **table.exact("f16", "nt")}


def test_the_provider_launches_what_a_record_says(tmp_path, monkeypatch):
    key = spec_from({"expr": "maximum(p, q) * q", "dtype": "i16"}).record_key
    records.write(tmp_path / "r.toml", [records.Record("gfx942", "elementwise", key, {"threads": 1024}, "estimated")])
    monkeypatch.setenv(records.VARIABLE, str(tmp_path / "r.toml"))
    device, tensor = ws.SimulatedDevice("gfx942"), Tensor("i16", (96,))
    nodes = Node("maximum", ("a", "b"), "most"), Node("mul", ("most", "b"), "y")
    arrays = dict(zip("aby", np.arange(288, dtype=np.int16).reshape(3, 96), strict=True))
    plan = Provider(device).build(Graph({"a": tensor, "b": tensor}, nodes, {"y": tensor}))
    plan.execute({name: array.ctypes.data for name, array in arrays.items()})
    np.testing.assert_array_equal(arrays["y"], arrays["b"] ** 2)
    assert device.launches[0][1].waves == 1024 // 64
