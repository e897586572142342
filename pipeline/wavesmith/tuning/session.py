"""Share a budget among problems, and the problems among devices."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from wavesmith import forks
from wavesmith.errors import DeviceError, SpecError, WavesmithError
from wavesmith.schedules.records import Record
from wavesmith.targets import Target, find_target
from wavesmith.tuning.isolation import OPENING_SECONDS, Child
from wavesmith.tuning.jobs import Job
from wavesmith.tuning.journal import Journal, Note, key_of
from wavesmith.tuning.search import Outcome, Search, Settings
from wavesmith.tuning.trials import DeviceFacts

_LEAST_SHARE = 20  # seconds; less would go on compiling the default


class Lost(WavesmithError):
    """A runner is gone. Another can take its job."""


class Runner(Protocol):
    device: DeviceFacts | None

    def run(self, job: Job, seconds: float) -> Outcome: ...


def open_device(child: Child, name: str | None, target: Target | None, estimate: bool) -> DeviceFacts | None:
    """The named device, or the first of the target's. With none, the simulator can still check an AMD estimate."""
    if not name and not estimate:
        is_cpu = target and target.driver == "cpu"
        name = "cpu" if is_cpu else child.call("find_gpu", target and target.name, timeout=OPENING_SECONDS)
    if not name and not target:
        raise SpecError("there is no GPU to time on; name a --target for an estimate, or give --device cpu")
    if not name and target and target.driver == "hip":
        name = f"sim:{target.name}"
    device: DeviceFacts | None = child.call("open", name, timeout=OPENING_SECONDS) if name else None
    if device and target and find_target(device.target).name != target.name:
        raise DeviceError(f"{device.name} is a {device.target}, so it cannot time kernels for {target.name}")
    return device


class LocalRunner:
    def __init__(
        self, child: Child, device: DeviceFacts | None, settings: Settings, journal: Journal, say: Callable[[str], None]
    ) -> None:
        self.device = device
        self._child, self._settings, self._journal, self._say = child, settings, journal, say

    def run(self, job: Job, seconds: float) -> Outcome:
        return Search(job, self._child, self.device, self._settings, self._journal, self._say).run(seconds)


class Session:
    def __init__(
        self,
        jobs: Sequence[Job],
        runners: Sequence[Runner],
        journal: Journal,
        save: Callable[[Record], None],
        say: Callable[[str], None],
    ) -> None:
        self._jobs, self._runners, self._journal, self._save, self._say = jobs, runners, journal, save, say
        product = runners[0].device and runners[0].device.product
        self._keys = [key_of(job.code_name(0), job.problem.sizes, job.candidates, product) for job in jobs]
        notes = [journal[key] for key in self._keys]
        self.outcomes = [
            Outcome(note.record, note.is_complete, "" if note.record else "the budget ran out") for note in notes
        ]
        unfinished = [number for number, note in enumerate(notes) if not note.is_complete]
        # Those that have no record yet go first, so that every run makes headway.
        self._waiting = sorted(unfinished, key=lambda n: (notes[n].record is not None, -jobs[n].problem.weight))
        self._lock = forks.new_lock()
        if finished := len(jobs) - len(unfinished):
            say(f"{finished} of {len(jobs)} were finished by an earlier run")

    def run(self, deadline: float) -> None:
        if len(self._runners) == 1:
            self._serve(self._runners[0], deadline)
            return
        failures: list[Exception] = []

        def serve(runner: Runner) -> None:
            try:
                self._serve(runner, deadline)
            except Exception as error:
                failures.append(error)

        # A job that a lost runner hands back may find that the others have finished already.
        while self._runners and self._waiting and not failures and time.monotonic() < deadline:
            threads = [threading.Thread(target=serve, args=[runner], daemon=True) for runner in self._runners]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        for error in failures:
            raise error

    def _take(self, deadline: float) -> tuple[int, float] | None:
        with self._lock:
            left = deadline - time.monotonic()
            if not self._waiting or left <= 0:
                return None
            weights = [self._jobs[number].problem.weight for number in self._waiting]
            share = left * len(self._runners) * weights[0] / sum(weights)
            return self._waiting.pop(0), min(left, max(share, _LEAST_SHARE))

    def _serve(self, runner: Runner, deadline: float) -> None:
        while taken := self._take(deadline):
            number, seconds = taken
            job, where = self._jobs[number], f" on {runner.device.name}" if runner.device else ""
            self._say(
                f"[{number + 1}/{len(self._jobs)}] {job.problem.name}{where}:"
                f" {job.legal} legal schedules, at most {seconds:.0f} s"
            )
            try:
                outcome = runner.run(job, seconds)
            except Lost as error:
                with self._lock:
                    self._runners = [each for each in self._runners if each is not runner]
                    self._waiting.insert(0, number)
                    self.outcomes[number] = Outcome(self.outcomes[number].record, False, str(error))
                self._say(str(error))
                return
            with self._lock:
                if outcome.record:
                    self._save(outcome.record)
                    self._journal.add(Note(self._keys[number], record=outcome.record, is_complete=outcome.is_complete))
                if outcome.record or not self.outcomes[number].record:
                    self.outcomes[number] = outcome
