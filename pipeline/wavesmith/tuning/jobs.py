"""A problem with its ranked candidates, and their code: compiled here, or brought in a bundle."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace

from wavesmith.bundle.manifest import Bundle
from wavesmith.compiler import iree
from wavesmith.errors import CompileError, SpecError
from wavesmith.jit import cache
from wavesmith.ops.spaces.problem import Candidate, Problem, ranked, space_of
from wavesmith.schedules.records import Values
from wavesmith.targets import Target

_refused: dict[str, str] = {}  # why a candidate does not compile, by its name in the cache


@dataclass(frozen=True)
class Job:
    problem: Problem
    target: Target
    default: Values
    candidates: list[Candidate]  # the default is number 0
    legal: int  # how many there were before the cut
    code: dict[int, Bundle] = field(default_factory=dict)  # where it was compiled elsewhere

    @staticmethod
    def of(problem: Problem, target: Target, most: int) -> "Job":
        every, default = ranked(problem, target), space_of(problem.family).default(problem, target)
        return Job(problem, target, default, every, len(every)).cut_to(most)

    def cut_to(self, most: int) -> "Job":
        return replace(self, candidates=self.candidates[: 1 + most])

    def numbers(self, number: int) -> Values:
        return self.candidates[number].numbers or self.default

    def code_name(self, number: int) -> str:
        """Changes with anything that would change the code. A default may depend on the sizes."""
        problem = self.problem
        ingredients = problem.family, problem.entry, problem.fixed, self.numbers(number), number == 0
        return cache.path_for(self.target, "candidate", *ingredients).name

    def obtain(self, number: int, timeout: float, deadline: float) -> Bundle | str | None:
        """Its code, or why it has none. None if the deadline came first."""
        if number in self.code:
            return self.code[number]
        name = self.code_name(number)
        if found := _refused.get(name) or cache.read(cache.directory() / name):
            return found
        if (left := deadline - time.monotonic()) <= 0:
            return None
        iree.require_compiler()
        space, numbers = space_of(self.problem.family), self.candidates[number].numbers
        try:
            bundle = space.build(self.problem, numbers, self.target, iree.Options(min(timeout, left)))
        except (CompileError, SpecError) as error:
            return None if time.monotonic() >= deadline else _refused.setdefault(name, str(error).splitlines()[0])
        with suppress(OSError):  # the cache only saves time
            cache.write(cache.directory() / name, bundle)
        return bundle

    def obtain_all(self, numbers: Sequence[int], timeout: float, deadline: float) -> list[Bundle | str | None]:
        with ThreadPoolExecutor(max(1, len(numbers))) as pool:
            return list(pool.map(lambda number: self.obtain(number, timeout, deadline), numbers))
