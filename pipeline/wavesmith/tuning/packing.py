"""Candidates in a bundle, to be timed on a machine that has no compiler."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
from msgspec import structs

from wavesmith.bundle import archive
from wavesmith.bundle.manifest import Bundle, in_module, merge
from wavesmith.errors import BundleError, CompileError
from wavesmith.files import replacing
from wavesmith.ops.spaces.problem import Candidate, Problem, show
from wavesmith.runtime.loading import read_bundle
from wavesmith.schedules.records import Values
from wavesmith.targets import find_target
from wavesmith.tuning.jobs import Job
from wavesmith.tuning.search import Settings

FORMAT = 1


class _Listed(msgspec.Struct):
    problem: Problem
    default: Values
    legal: int
    candidates: list[Candidate]
    kernels: list[str]  # for each candidate


class _Index(msgspec.Struct):
    format: int
    target: str = ""
    problems: msgspec.Raw = msgspec.Raw(b"[]")


def _renamed(bundle: Bundle, name: str) -> Bundle:
    (module,), (kernel,) = bundle.manifest.modules, bundle.manifest.kernels
    manifest = structs.replace(
        bundle.manifest,
        modules=(structs.replace(module, name=name),),
        kernels=(in_module(structs.replace(kernel, name=name), name),),
    )
    return Bundle(manifest, {name + file.removeprefix(module.name): data for file, data in bundle.files.items()})


def compile_candidates(
    jobs: Sequence[Job], settings: Settings, deadline: float, say: Callable[[str], None]
) -> list[Job]:
    """Rank by rank across the problems, so that a short budget leaves each its best. Some may have no code at all."""
    code: list[dict[int, Bundle]] = [{} for _ in jobs]
    for start in range(0, max(len(job.candidates) for job in jobs), settings.jobs):
        for job, compiled in zip(jobs, code, strict=True):
            numbers = range(len(job.candidates))[start : start + settings.jobs] if 0 in compiled or not start else []
            for number, found in zip(numbers, job.obtain_all(numbers, settings.timeout, deadline), strict=True):
                if isinstance(found, Bundle):
                    compiled[number] = found
                if found is not None:
                    what = f"dropped: {found}" if isinstance(found, str) else "compiled"
                    label = f"{job.problem.name} {number}/{len(job.candidates) - 1}"
                    say(f"{label} {show(job.numbers(number), job.default)}: {what}")
    return [replace(job, code=compiled if 0 in compiled else {}) for job, compiled in zip(jobs, code, strict=True)]


def write(path: Path, jobs: Sequence[Job]) -> int:
    """Gives the number of kernels. Problems that share a candidate's code share its kernel."""
    kernels: dict[str, Bundle] = {}
    listed = []
    for job in (job for job in jobs if job.code):
        names = {number: job.code_name(number).removesuffix(".wsb")[:24] for number in sorted(job.code)}
        kernels |= {name: _renamed(job.code[number], name) for number, name in names.items()}
        candidates = [job.candidates[number] for number in names]
        listed.append(_Listed(job.problem, job.default, job.legal, candidates, list(names.values())))
    if not listed:
        raise CompileError("nothing was compiled; raise --budget, or see above for why")
    index = _Index(FORMAT, jobs[0].target.name, msgspec.Raw(msgspec.json.encode(listed)))
    whole = merge(list(kernels.values()))
    data = archive.pack(Bundle(whole.manifest, {**whole.files, archive.CANDIDATES: msgspec.json.encode(index)}))
    with replacing(path) as partial:
        partial.write_bytes(data)
    return len(kernels)


def read(path: Path) -> list[Job]:
    bundle = read_bundle(path)
    if archive.CANDIDATES not in bundle.files:
        raise BundleError(f"{path} holds no candidates; write them with `wavesmith tune SOURCE -o FILE.wsb`")

    def alone(name: str) -> Bundle:
        kernels = tuple(kernel for kernel in bundle.manifest.kernels if kernel.name == name)
        manifest = structs.replace(bundle.manifest, modules=(bundle.module(name),), kernels=kernels)
        return Bundle(manifest, {file: data for file, data in bundle.files.items() if file.startswith(f"{name}.")})

    try:
        index = msgspec.json.decode(bundle.files[archive.CANDIDATES], type=_Index)
        if index.format > FORMAT:
            raise BundleError(
                f"{path} has candidates of format {index.format}, and this wavesmith reads up to {FORMAT}"
            )
        listed = msgspec.json.decode(index.problems, type=list[_Listed])
    except (msgspec.MsgspecError, RecursionError) as error:
        raise BundleError(f"{path} is damaged: {error}") from None
    target = find_target(index.target)
    return [
        Job(each.problem, target, each.default, each.candidates, each.legal, dict(enumerate(map(alone, each.kernels))))
        for each in listed
    ]
