"""Quantize or dequantize a whole model, holding one tensor at a time."""

import json
import math
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wavesmith.checkpoints import layers
from wavesmith.checkpoints.outputs import replacing_folder
from wavesmith.dtypes import DType, find_dtype
from wavesmith.errors import ArgumentError
from wavesmith.files import replacing
from wavesmith.ops.quantize.functions import dequantize, quantize
from wavesmith.ops.quantize.quantized import Quantized
from wavesmith.ops.quantize.spec import Spec
from wavesmith.ops.quantize.storage.folders import CONFIG, INDEX, SINGLE, Model
from wavesmith.ops.quantize.storage.stored import StoredQuantized, find_quantized, slots_for, tensors_of
from wavesmith.ops.quantize.storage.tensor_files import Slot, Stored, write_tensors
from wavesmith.runtime.arrays import empty_on_host

_CHUNK = 2**18  # values that the error report holds in f64 at once
_SETTINGS = "quantization_config"
Tensors = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Outcome:
    name: str
    shape: tuple[int, ...]
    action: str
    bytes_read: int
    bytes_written: int
    relative_error: float | None = None  # the norm of the error over the norm of the values
    largest_error: float | None = None


@dataclass(frozen=True)
class Job:
    """`run` gives the tensors for `slots`, and the errors if it measured any."""

    name: str
    shape: tuple[int, ...]
    action: str
    sources: Mapping[str, Stored]
    slots: Mapping[str, Slot]
    run: Callable[[], tuple[Tensors, tuple[float, ...]]]

    @property
    def bytes_read(self) -> int:
        return sum(each.slot.length for each in self.sources.values())


@dataclass(frozen=True)
class Conversion:
    model: Model
    jobs: list[Job]
    config: dict[str, Any] | None


def _keep(name: str, stored: Stored) -> Job:
    return Job(name, stored.slot.shape, "kept", {name: stored}, {name: stored.slot}, lambda: ({name: stored.raw()}, ()))


def _with_the_rest_kept(tensors: Mapping[str, Stored], jobs: Sequence[Job]) -> list[Job]:
    by_source = {source: job for job in jobs for source in job.sources}
    every = [by_source.get(name) or _keep(name, stored) for name, stored in tensors.items()]
    return list({job.name: job for job in every}.values())


def _stack(name: str, experts: Sequence[Sequence[Job]]) -> Job:
    """From the jobs that give each expert's weights."""
    jobs = [job for expert in experts for job in expert]
    part = jobs[0].slots[jobs[0].name]
    if part.dtype is None or len(part.shape) != 2 or any(job.slots[job.name] != part for job in jobs):
        raise ArgumentError(f"the experts that make up {name} differ in shape or type")
    dtype, shape = part.dtype, (len(experts), part.shape[1], part.shape[0] * len(experts[0]))

    def run() -> tuple[Tensors, tuple[float, ...]]:
        values = empty_on_host(dtype, shape)
        for room, expert in zip(values, experts, strict=True):
            weights = [job.run()[0][job.name].view(dtype.numpy).reshape(part.shape) for job in expert]
            np.concatenate(weights, out=room.T)
        return {name: values}, ()

    sources = {key: stored for job in jobs for key, stored in job.sources.items()}
    return Job(name, shape, jobs[0].action, sources, {name: Slot.of(dtype, shape)}, run)


def _without_settings(config: Any) -> Any:
    """A multimodal model may have them in its text model's config too."""
    if not isinstance(config, dict):
        return config
    return {key: _without_settings(value) for key, value in config.items() if key != _SETTINGS}


@np.errstate(invalid="ignore")
def _errors(name: str, values: NDArray[Any], restored: NDArray[Any]) -> tuple[float, float]:
    energy = lost = largest = 0.0
    with np.nditer(
        [values, restored], ["external_loop", "buffered", "zerosize_ok"], op_dtypes=["f8", "f8"], buffersize=_CHUNK
    ) as chunks:
        for before, after in chunks:
            error = np.abs(after - before)
            energy, lost = energy + float(np.square(before).sum()), lost + float(np.square(error).sum())
            largest = max(largest, float(error.max()))
    if not math.isfinite(energy):
        raise ArgumentError(
            f"{name} holds NaN or infinite values, which no code stands for; keep it with --skip {name}"
        )
    return math.sqrt(lost / energy) if energy else 0.0, largest


def plan_quantize(model: Model, spec: Spec, skip: Sequence[str], device: Any) -> Conversion:
    """Each tensor keeps its own type, whatever `spec` says."""
    parts = [each for each in (model.config, *(model.config or {}).values()) if isinstance(each, dict)]
    if find_quantized(model.tensors) or any(each.get(_SETTINGS) for each in parts):
        raise ArgumentError(f"{model.path} is quantized already")
    choice = layers.choose_layers(model, spec, skip)
    tensors = choice.tensors

    def run(name: str, is_transposed: bool) -> tuple[Tensors, tuple[float, ...]]:
        values = tensors[name].read()
        values = values.T if is_transposed else values
        q = quantize(values, spec.format.name, spec.block_size, nested=spec.nested, device=device)
        errors = _errors(name, values, dequantize(q, device=device))
        return tensors_of(name, q), errors

    jobs = []
    for name, is_transposed in choice.chosen.items():
        stored, shape = tensors[name], tensors[name].slot.shape
        assert stored.slot.dtype
        slots = slots_for(name, replace(spec, dtype=stored.slot.dtype), shape[::-1] if is_transposed else shape)
        for key in (slots.keys() & tensors.keys()) - {name}:
            raise ArgumentError(f"quantizing {name} would overwrite {key}; keep it with --skip {name}")
        jobs.append(Job(name, shape, spec.format.name, {name: stored}, slots, partial(run, name, is_transposed)))
    # With no dtype in the config, transformers would take that of the first tensor, which may be a scale.
    settings = {"dtype": model.dtype, _SETTINGS: layers.quantization_config(spec, model.dtype, choice.skipped_modules)}
    return Conversion(model, _with_the_rest_kept(tensors, jobs), model.config and model.config | settings)


def plan_dequantize(model: Model, dtype: DType | None, device: Any) -> Conversion:
    found = find_quantized(model.tensors)
    settings = (model.config or {}).get(_SETTINGS)
    # A 4-bit model may have no layer in 4 bits, as Falcon has not.
    if not found and not (isinstance(settings, dict) and settings.get("load_in_4bit")):
        raise ArgumentError(f"{model.path} has no tensor that wavesmith or bitsandbytes' 4-bit layers quantized")

    def run(stored: StoredQuantized, slot: Slot, is_transposed: bool) -> tuple[Tensors, tuple[float, ...]]:
        assert slot.dtype
        q, values = Quantized(**stored.read()), empty_on_host(slot.dtype, slot.shape)
        dequantize(q, out=values.T if is_transposed else values, device=device)
        return {stored.name: values}, ()

    transposed, stacks = layers.plain_form(model, {name: stored.state.shape for name, stored in found.items()})
    jobs = []
    for name, stored in found.items():
        state, is_transposed = stored.state, name in transposed
        wanted = dtype or find_dtype(state.dtype)
        slot = Slot.of(wanted, state.shape[::-1] if is_transposed else state.shape)
        work = partial(run, stored, slot, is_transposed)
        jobs.append(Job(name, slot.shape, f"{state.quant_type} to {wanted}", stored.tensors, {name: slot}, work))
    by_name = {job.name: job for job in _with_the_rest_kept(model.tensors, jobs)}
    for name, experts in stacks.items():
        for key in (key for expert in experts for key in expert if key not in by_name):
            raise ArgumentError(f"{model.path} has no {key}")
        by_name[name] = _stack(name, [[by_name.pop(key) for key in expert] for expert in experts])
    return Conversion(model, list(by_name.values()), _without_settings(model.config))


def write(conversion: Conversion, output: Path, note: Callable[[Outcome], None]) -> None:
    model = conversion.model

    def batches(jobs: Sequence[Job]) -> Iterator[Tensors]:
        for job in jobs:
            tensors, errors = job.run()
            yield tensors
            written = sum(slot.length for slot in job.slots.values())
            note(Outcome(job.name, job.shape, job.action, job.bytes_read, written, *errors))

    def write_shard(shard: Path, path: Path) -> dict[str, Slot]:
        jobs = [job for job in conversion.jobs if next(iter(job.sources.values())).path == shard]
        slots = {name: slot for job in jobs for name, slot in job.slots.items()}
        with path.open("wb") as file:
            write_tensors(file, slots, model.shards[shard], batches(jobs))
        return slots

    if not model.path.is_dir():
        with replacing(output) as file:
            write_shard(model.path, file)
        return
    companions = model.companions
    with replacing_folder(output) as folder:
        written = {shard.name: write_shard(shard, folder / shard.name) for shard in model.shards}
        documents = {} if conversion.config is None else {CONFIG: conversion.config}
        if list(written) != [SINGLE]:
            size = sum(slot.length for slots in written.values() for slot in slots.values())
            places = {name: file for file, slots in written.items() for name in slots}
            documents[INDEX] = {"metadata": {"total_size": size}, "weight_map": places}
        for name, document in documents.items():
            (folder / name).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
        for name, path in companions.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)
