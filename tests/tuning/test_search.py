"""The search, on the CPU, among candidates of which some really crash, hang or give wrong results."""

import os
import platform
import signal
import struct
import subprocess
import sys
import threading
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from msgspec import structs

from wavesmith.bundle.manifest import VMFB, Bundle
from wavesmith.ops.kernel_list import read_entry
from wavesmith.ops.spaces.problem import Candidate, Problem, Sizes, space_of
from wavesmith.schedules import Overrides, records
from wavesmith.targets import TARGETS
from wavesmith.tuning import noise, packing
from wavesmith.tuning.jobs import Job
from wavesmith.tuning.journal import Journal
from wavesmith.tuning.search import Outcome, Search, Settings
from wavesmith.tuning.session import Lost, Session
from wavesmith.tuning.trials import DeviceFacts

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it writes x86 instructions")
TRAP, SPIN = b"\x0f\x0b", b"\xeb\xfe"


def job_for(table, target="cpu", items=2**16, most=3):
    entry = read_entry("k", table, Path())
    (problem,) = space_of(entry.family).problems(entry, TARGETS[target], Sizes(items))
    return Job.of(problem, TARGETS[target], most)


def code_of(job, number=0):
    return job.obtain(number, 300, time.monotonic() + 300)


def overwritten(bundle, instruction):
    """With the executable segment of its ELF library full of one instruction."""
    name = bundle.manifest.modules[0].name + VMFB
    vmfb = bytearray(bundle.files[name])
    elf = vmfb.index(b"\x7fELF")
    (table,), (size, count) = struct.unpack_from("<Q", vmfb, elf + 32), struct.unpack_from("<HH", vmfb, elf + 54)
    for number in range(count):
        kind, flags, offset, _, _, length = struct.unpack_from("<IIQQQQ", vmfb, elf + table + number * size)
        if kind == 1 and flags & 1:
            vmfb[elf + offset : elf + offset + length // 2 * 2] = instruction * (length // 2)
    return Bundle(bundle.manifest, {**bundle.files, name: bytes(vmfb)})


@pytest.fixture(scope="module")
def add():
    return job_for({"expr": "a + b", "dtype": "f32"})


def pack(path, job, *code):
    packing.write(path, [replace(job, code=dict(enumerate([code_of(job), *code])))])


@on_x86
def test_it_survives_candidates_that_crash_hang_or_are_wrong(wavesmith, tmp_path):
    job = job_for({"expr": "a + b", "dtype": "f32"}, most=4)
    good, wrong = code_of(job), code_of(job_for({"expr": "a - b", "dtype": "f32"}))
    pack(tmp_path / "c.wsb", job, overwritten(good, TRAP), overwritten(good, SPIN), wrong, good)
    done = wavesmith("tune", "c.wsb", "--timeout", 4, "-o", "r.toml")
    outcomes = [line.partition(": ")[2] for line in done.err.splitlines()[1:]]
    assert outcomes[0] == "dropped: it crashed (Illegal instruction)"
    assert outcomes[1] == "dropped: it gave no answer in 4 s"
    assert outcomes[2].startswith("dropped: result 0 is wrong")
    assert outcomes[3].endswith(" us")
    (record,) = records.read(tmp_path / "r.toml")
    assert (done.status, record.figures) == (0, "measured")
    assert "2 of 12 schedules timed" in record.method
    assert sorted(path.name for path in tmp_path.iterdir()) == ["c.wsb", "r.toml"]


@on_x86
def test_it_keeps_to_its_budget_and_resumes_after_a_kill(wavesmith, tmp_path, add):
    good = code_of(add)
    pack(tmp_path / "c.wsb", add, good, overwritten(good, SPIN), good)
    command = [sys.executable, "-m", "wavesmith", "tune", "c.wsb", "--timeout", "30", "-o", "r.toml"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as killed:
        assert any(line.startswith("  1/3") for line in killed.stderr)
        os.killpg(killed.pid, signal.SIGKILL)
    assert not (tmp_path / "r.toml").exists()

    cut_short = wavesmith("tune", "c.wsb", "--budget", "4s", "-o", "r.toml")  # far less than a hang is given
    assert "the same command goes on from here" in cut_short.out
    assert "1/3" not in cut_short.err
    assert "dropped" not in cut_short.err

    resumed = wavesmith("tune", "c.wsb", "--timeout", 4, "-o", "r.toml")
    assert "1 candidates were tried by an earlier run" in resumed.err
    assert "3 of 12 schedules timed" in records.read(tmp_path / "r.toml")[0].method
    assert not (tmp_path / "r.toml.progress").exists()


class Scripted:
    """Stands in for the child. `seconds` gives a candidate's time, from its number and how often it was timed."""

    is_running = True

    def __init__(self, seconds):
        self._seconds, self._timed = seconds, Counter()

    def call(self, method, *arguments, timeout):
        if method == "time":
            numbers, rounds, _ = arguments
            self._timed.update(numbers)
            return [[self._seconds(number, self._timed[number])] * rounds for number in numbers]


@pytest.mark.parametrize(
    "seconds, winner",
    [
        (lambda number, count: [1, 0.95, 0.9, 2][number], 2),
        (lambda number, count: [1, 0.995, 1.1, 2][number], 0),
        (lambda number, count: 0.5 if number == 3 and count < 3 else 1, 0),  # luck that does not last
    ],
)
def test_the_winner_is_the_fastest_if_its_gain_is_confirmed(add, seconds, winner):
    job = replace(add, code=dict.fromkeys(range(4), code_of(add)))
    device = DeviceFacts("cpu", "cpu", "a script", "its clock")
    record = Search(job, Scripted(seconds), device, Settings(), Journal(), print).run(600).record
    assert record.schedule == job.candidates[winner].numbers
    assert (record.microseconds, record.default_microseconds) == (1e6 * seconds(winner, 3), 1e6)


@pytest.mark.parametrize("jitter, gain, fewest, most", [(0.05, 0, 0, 4), (0.001, 0.005, 0, 0), (0.01, 0.04, 390, 400)])
def test_only_a_gain_beyond_the_noise_is_a_win(jitter, gain, fewest, most):
    random = np.random.default_rng(0)
    drift = np.linspace(1, 1.3, 21)  # as a GPU warms up
    runs = random.lognormal(0, jitter, (400, 3, 21)) * drift
    assert fewest <= sum(noise.compare(a, b, c / (1 + gain)).is_win for a, b, c in runs) <= most


def test_a_candidate_that_spills_is_dropped():
    table = {"expr": "sin(a) * cos(b) + tan(a * b)", "dtype": "f64"}
    job = job_for(table, "gfx942")
    numbers = {**job.default, "threads": 1024, "elements_per_thread": 32}
    assert "spill" in code_of(replace(job, candidates=[Candidate({}, 1), Candidate(numbers, 1)]), 1)


@pytest.mark.parametrize(
    "table",
    [
        {"expr": "a + b", "dtype": "f64"},
        {"op": "select", "where": "x > 0", "dtype": "i8"},
        {"op": "quantize", "format": "int8", "dtype": "bf16"},
    ],
)
@pytest.mark.parametrize("target", ["gfx942", "gfx1201", "cuda", "cpu"])
def test_a_record_of_any_candidate_gives_that_candidates_numbers(table, target, monkeypatch):
    """A record's numbers are lowered to fit, as a target's are, so each candidate must fit already."""
    job = job_for(table, target, most=1000)
    space = space_of(job.problem.family)
    assert job.legal > 3
    for candidate in job.candidates[1:]:
        record = records.Record(target, "program", {"any": "kernel"}, candidate.numbers, "measured")
        tuned = Overrides(records=(record,), dispatch=record.kernel)
        monkeypatch.setattr(Problem, "overrides", lambda *_, tuned=tuned: tuned)
        assert space.default(job.problem, job.target) == candidate.numbers
        assert candidate.numbers.get("tile_order") != "block_id"


def test_numbers_that_the_user_set_are_held_fixed():
    job = job_for({"expr": "a + b", "dtype": "f32", "schedule": {"threads": 192}}, "gfx942", most=1000)
    assert {job.numbers(number)["threads"] for number in range(len(job.candidates))} == {192}


class Runner:
    """It notes the seconds that it is given. With `is_lost`, it is gone as soon as it is asked for anything."""

    device = None

    def __init__(self, is_lost=False, after=None):
        self.shares, self.is_lost, self.after = {}, is_lost, after

    def run(self, job, seconds):
        if self.is_lost:
            raise Lost("it is gone")
        if self.after:
            self.after.wait(60)
        self.shares[job.problem.name] = seconds
        return Outcome(records.Record("cpu", "gemm", {"m": job.problem.name}, {}, "estimated"), True)


def weighted(job, **weights):
    return [
        replace(job, problem=structs.replace(job.problem, name=name, weight=weight, sizes={"items": weight}))
        for name, weight in weights.items()
    ]


def test_a_lost_runners_job_goes_to_one_that_has_finished_already(add):
    both_have_a_job, threads = threading.Barrier(2), []

    class Quick(Runner):
        def run(self, job, seconds):
            if not threads:
                threads.append(threading.current_thread())
                both_have_a_job.wait(60)
            return super().run(job, seconds)

    class Dying(Runner):
        def run(self, job, seconds):
            both_have_a_job.wait(60)
            threads[0].join(60)
            raise Lost("it is gone")

    Session(weighted(add, a=1, b=2), [quick := Quick(), Dying()], Journal(), print, print).run(time.monotonic() + 4000)
    assert sorted(quick.shares) == ["a", "b"]


def test_the_budget_is_shared_by_weight_and_a_finished_problem_is_not_repeated(add):
    jobs, journal, first, second = weighted(add, light=1, heavy=3), Journal(), Runner(), Runner()
    for runner in first, second:
        Session(jobs, [runner], journal, print, print).run(time.monotonic() + 4000)
    assert list(first.shares.items()) == [("heavy", pytest.approx(3000, 0.05)), ("light", pytest.approx(4000, 0.05))]
    assert second.shares == {}


def test_a_lost_workers_problem_goes_to_another(add):
    gone = threading.Event()
    lost, sound, saved = Runner(is_lost=True), Runner(after=gone), []

    def say(line):
        if line == "it is gone":
            gone.set()

    Session(weighted(add, a=1, b=2, c=3), [lost, sound], Journal(), saved.append, say).run(time.monotonic() + 4000)
    assert (gone.is_set(), sorted(sound.shares), len(saved)) == (True, ["a", "b", "c"], 3)
