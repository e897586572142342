"""Search one problem's candidates within a deadline: screen them, race the best, and confirm the winner."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from wavesmith.bundle.manifest import Bundle
from wavesmith.errors import WavesmithError
from wavesmith.ops.spaces.problem import show, space_of
from wavesmith.schedules.records import Record
from wavesmith.tuning import noise
from wavesmith.tuning.isolation import OPENING_SECONDS, Child, Hung
from wavesmith.tuning.jobs import Job
from wavesmith.tuning.journal import Journal, Note, key_of
from wavesmith.tuning.trials import DeviceFacts

MOST_CANDIDATES = 32  # unless the user says otherwise
_SCREENING_SHARE = 0.8  # of the time; the rest is kept for the race
_SCREENING_ROUNDS, _RACE_ROUNDS, _CONFIRMING_ROUNDS = 3, 11, 21
_FINALISTS = 6
_PATIENCE, _LEAST_PATIENCE = 20, 15  # a candidate hangs if it takes this many times the default's time, and seconds
_TRUSTED_GAIN = 1.03  # neither model is more exact than this


class OutOfTime(WavesmithError):
    pass


@dataclass(frozen=True)
class Settings:
    jobs: int = 1  # compiles at once
    timeout: float = 300  # for one compile, or one candidate's trial


@dataclass(frozen=True)
class Outcome:
    record: Record | None
    is_complete: bool  # no more time would change it
    problem: str = ""  # why there is no record


class Search:
    def __init__(
        self,
        job: Job,
        child: Child,
        device: DeviceFacts | None,
        settings: Settings,
        journal: Journal,
        say: Callable[[str], None],
    ) -> None:
        """With no `device`, or a simulated one, the result is an estimate."""
        self._job, self._child, self._device = job, child, device
        self._settings, self._journal, self._say = settings, journal, say
        self._code: dict[int, Bundle] = {}
        self._admitted: set[int] = set()
        self._is_prepared = False
        self._deadline, self._patience = 0.0, settings.timeout

    def run(self, seconds: float) -> Outcome:
        self._deadline = time.monotonic() + seconds
        try:
            return self._measure(seconds) if self._device and self._device.timer else self._estimate(seconds)
        except OutOfTime:
            return Outcome(None, False, "the budget ran out")
        except WavesmithError as error:
            return Outcome(None, True, str(error))

    def _call(self, method: str, *arguments: Any, patience: float) -> Any:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise OutOfTime
        try:
            return self._child.call(method, *arguments, timeout=min(left, patience))
        except Hung:
            if left < patience:
                raise OutOfTime from None
            raise
        finally:
            if not self._child.is_running:
                self._admitted.clear()
                self._is_prepared = False

    def _prepare(self) -> None:
        """After a crash, the child has forgotten everything."""
        if not self._is_prepared:
            assert self._device
            self._call("open", self._device.name, patience=OPENING_SECONDS)
            self._call("prepare", self._job.problem, patience=OPENING_SECONDS)
            self._is_prepared = True

    def _admit(self, number: int) -> None:
        self._prepare()
        if number not in self._admitted:
            patience = self._patience if self._admitted else max(self._settings.timeout, OPENING_SECONDS)
            self._call("admit", number, self._bundle(number), self._job.numbers(number), patience=patience)
            self._admitted.add(number)

    def _admit_default(self) -> None:
        try:
            self._admit(0)
        except OutOfTime:
            raise
        except WavesmithError as error:
            raise WavesmithError(f"the default schedule failed: {error}") from None

    def _bundle(self, number: int) -> Bundle:
        found = self._code.get(number) or self._job.obtain(number, self._settings.timeout, self._deadline)
        if not isinstance(found, Bundle):
            raise OutOfTime() if found is None else WavesmithError(found)
        self._code[number] = found
        return found

    def _time(self, numbers: Sequence[int], rounds: int, share: float) -> list[list[float]]:
        """`share` is of the time that is left."""
        self._admit_default()
        for number in numbers:
            self._admit(number)
        seconds = min(share * (self._deadline - time.monotonic()), self._settings.timeout)
        return self._call("time", numbers, rounds, seconds, patience=seconds + len(numbers) * self._patience)  # type: ignore[no-any-return]

    def _note(self, number: int) -> Note:
        job = self._job
        return self._journal[key_of(job.code_name(number), job.problem.sizes, self._device and self._device.product)]

    def _report(self, number: int, what: str) -> None:
        job = self._job
        self._say(f"  {number}/{len(job.candidates) - 1} {show(job.numbers(number), job.default)}: {what}")

    def _screen_one(self, number: int, code: Bundle | str) -> None:
        note = self._note(number)
        if isinstance(code, str) or note.starts >= 2:
            note = Note(note.key, dropped=code if isinstance(code, str) else "two runs ended while it was on trial")
        else:
            self._code[number] = code
            self._admit_default()
            self._journal.add(Note(note.key, note.starts + 1))
            try:
                note = Note(note.key, seconds=statistics.median(self._time([number], _SCREENING_ROUNDS, 0.1)[0]))
                self._admitted.remove(number)
                self._call("forget", number, patience=self._patience)
            except (OutOfTime, KeyboardInterrupt):
                self._journal.add(note)
                raise
            except WavesmithError as error:
                note = Note(note.key, dropped=str(error))
        self._journal.add(note)
        self._report(number, f"{note.seconds * 1e6:.1f} us" if note.seconds else f"dropped: {note.dropped}")

    def _untried(self) -> list[int]:
        notes = {number: self._note(number) for number in range(1, len(self._job.candidates))}
        return [number for number, note in notes.items() if not note.seconds and not note.dropped]

    def _compiled(self, numbers: Sequence[int]) -> Iterator[tuple[int, Bundle | str]]:
        """A batch at a time, so that no compile runs while anything is timed."""
        for start in range(0, len(numbers), self._settings.jobs):
            batch = numbers[start : start + self._settings.jobs]
            for number, code in zip(
                batch, self._job.obtain_all(batch, self._settings.timeout, self._deadline), strict=True
            ):
                if code is not None:
                    yield number, code

    def _measure(self, seconds: float) -> Outcome:
        self._admit_default()
        start = time.monotonic()
        self._time([0], 1, 1)
        a_round = time.monotonic() - start
        self._patience = min(self._settings.timeout, max(_LEAST_PATIENCE, _PATIENCE * _SCREENING_ROUNDS * a_round))

        end, untried = self._deadline, self._untried()
        if tried := len(self._job.candidates) - 1 - len(untried):
            self._say(f"  {tried} candidates were tried by an earlier run")
        self._deadline -= max((1 - _SCREENING_SHARE) * seconds, 4 * noise.FEWEST_ROUNDS * a_round)
        try:
            for number, code in self._compiled(untried):
                self._screen_one(number, code)
        except OutOfTime:
            pass
        self._deadline = end

        screened = {n: taken for n in range(1, len(self._job.candidates)) if (taken := self._note(n).seconds)}
        if not screened and self._untried():
            raise OutOfTime
        return Outcome(self._race(sorted(screened, key=screened.__getitem__)), not self._untried())

    def _race(self, screened: Sequence[int]) -> Record:
        assert self._device
        finalists = screened[:_FINALISTS] or [0]
        raced = self._time(finalists, _RACE_ROUNDS, 0.4)
        best = min(zip(map(statistics.median, raced), finalists, strict=True))[1]
        # The best of several is lucky as well as fast, so it is judged on fresh rounds.
        default, again, challenger = self._time([0, 0, best], _CONFIRMING_ROUNDS, 0.8)
        if len(default) < noise.FEWEST_ROUNDS:
            raise OutOfTime
        comparison = noise.compare(default, again, challenger)
        winner, times = (best, challenger) if comparison.is_win else (0, default)
        return self._record(
            winner,
            statistics.median(times),
            statistics.median(default),
            figures="measured",
            noise_percent=round(100 * comparison.noise, 1),
            device=self._device.product,
            method=f"{self._device.timer}, median of {len(times)} rounds in turn with the default;"
            f" {len(screened) + 1} of {self._job.legal} schedules timed",
        )

    def _model_one(self, number: int, code: Bundle | str) -> None:
        note = Note(self._note(number).key, dropped=code if isinstance(code, str) else "")
        if not isinstance(code, str):
            self._code[number] = code
            self._prepare()
            try:
                note = Note(note.key, seconds=self._call("estimate", code, patience=self._settings.timeout))
            except OutOfTime:
                raise
            except WavesmithError as error:
                note = Note(note.key, dropped=str(error))
        self._journal.add(note)
        self._report(number, f"{note.seconds * 1e6:.1f} us" if note.seconds else f"dropped: {note.dropped}")

    def _by_cycle_model(self, seconds: float) -> dict[int, float]:
        """For the default, and for as many others as there is time for. None for a program with no launch plan."""
        if not self._note(0).seconds:
            self._model_one(0, self._bundle(0))
        if not self._note(0).seconds:
            return {}
        end, self._deadline = self._deadline, self._deadline - (1 - _SCREENING_SHARE) * seconds
        with suppress(OutOfTime):
            for number, code in self._compiled(self._untried()):
                self._model_one(number, code)
        self._deadline = end
        return {n: taken for n in range(len(self._job.candidates)) if (taken := self._note(n).seconds)}

    def _estimate(self, seconds: float) -> Outcome:
        job, winner = self._job, 0
        is_checked = self._device and getattr(space_of(job.problem.family), "IS_CHECKED_IN_SIMULATOR", True)
        modelled = self._by_cycle_model(seconds) if self._device else {}
        estimates = modelled or {number: each.estimate for number, each in enumerate(job.candidates)}
        for number in sorted(estimates, key=estimates.__getitem__):
            if estimates[number] * _TRUSTED_GAIN > estimates[0]:
                break
            try:
                self._bundle(number)
                if is_checked:
                    self._admit(number)
            except OutOfTime:
                raise
            except WavesmithError as error:
                self._report(number, f"dropped: {error}")
                continue
            winner = number
            break
        method = f"an analytical model, with nothing timed; the best of {job.legal} schedules"
        if modelled:
            method = f"the cycle model, with nothing timed; the best of {len(modelled)} of {job.legal} schedules"
        method += "; its result was checked in the simulator" * bool(winner and is_checked)
        record = self._record(winner, estimates[winner], estimates[0], figures="estimated", method=method)
        return Outcome(record, not (modelled and self._untried()))

    def _record(self, winner: int, seconds: float, default_seconds: float, **how: Any) -> Record:
        job, problem = self._job, self._job.problem
        return Record(
            job.target.name,
            problem.family,
            problem.kernel,
            job.candidates[winner].numbers,
            name=problem.name,
            work=problem.work,
            microseconds=round(seconds * 1e6, 2),
            default_microseconds=round(default_seconds * 1e6, 2),
            date=datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            **how,
        )
