"""Quantize or dequantize a whole model, holding one tensor at a time."""

import json
import math
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wavesmith.checkpoints import compressed_tensors, layers
from wavesmith.checkpoints.outputs import replacing_folder
from wavesmith.dtypes import DType, find_dtype
from wavesmith.errors import ArgumentError
from wavesmith.files import replacing
from wavesmith.ops.quantize.functions import dequantize, quantize
from wavesmith.ops.quantize.quantized import Quantized
from wavesmith.ops.quantize.storage import stored as stored_layout
from wavesmith.ops.quantize.storage.folders import CONFIG, INDEX, SINGLE, Model
from wavesmith.ops.quantize.storage.published import Published, find_all
from wavesmith.ops.quantize.storage.settings import KEY, settings_in
from wavesmith.ops.quantize.storage.stored import StoredQuantized
from wavesmith.ops.quantize.storage.tensor_files import Slot, Stored, write_tensors
from wavesmith.ops.weights.schemes import Scheme
from wavesmith.runtime.arrays import empty_on_host

_CHUNK = 2**18  # values that the error report holds in f64 at once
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
    return {key: _without_settings(value) for key, value in config.items() if key not in (KEY, "compression_config")}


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


def plan_quantize(model: Model, scheme: Scheme, skip: Sequence[str], device: Any, may_fit: bool = False) -> Conversion:
    """Each tensor keeps its own type. With `may_fit`, the scheme's groups shrink until they divide the rows."""
    if settings_in(model.config) or find_all(model):
        raise ArgumentError(f"{model.path} is quantized already")

    def narrow(lengths: Mapping[str, int]) -> list[str]:
        nonlocal scheme
        scheme = compressed_tensors.fitted(scheme, lengths.values()) if may_fit else scheme
        return [name for name, length in lengths.items() if compressed_tensors.takes(scheme, length)]

    choice = layers.choose_layers(model, scheme, skip, narrow)
    tensors, layout = choice.tensors, compressed_tensors if scheme.is_matrix else stored_layout

    def run(name: str, is_transposed: bool) -> tuple[Tensors, tuple[float, ...]]:
        values = tensors[name].read()
        values = values.swapaxes(-1, -2) if is_transposed else values
        q = quantize(values, scheme.format, scheme.block_size, nested=scheme.nested, device=device)
        errors = _errors(name, values, dequantize(q, device=device))
        return layout.tensors_of(name, q), errors

    jobs = []
    for name, is_transposed in choice.chosen.items():
        stored, shape = tensors[name], tensors[name].slot.shape
        assert stored.slot.dtype
        slots = layout.slots_for(name, scheme, stored.slot.dtype, _transposed(shape, is_transposed))
        for key in (slots.keys() & tensors.keys()) - {name}:
            raise ArgumentError(f"quantizing {name} would overwrite {key}; keep it with --skip {name}")
        jobs.append(Job(name, shape, scheme.format, {name: stored}, slots, partial(run, name, is_transposed)))
    # With no dtype in the config, transformers would take that of the first tensor, which may be a scale.
    settings = {"dtype": model.dtype, KEY: layers.quantization_config(scheme, model.dtype, choice)}
    return Conversion(model, _with_the_rest_kept(tensors, jobs), model.config and model.config | settings)


def _transposed(shape: tuple[int, ...], is_transposed: bool) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2]) if is_transposed else shape


def plan_dequantize(model: Model, dtype: DType | None, device: Any) -> Conversion:
    found = find_all(model)
    # A 4-bit model may have no layer in 4 bits, as Falcon has not.
    if not found and not settings_in(model.config).get("load_in_4bit"):
        raise ArgumentError(f"{model.path} has no tensor that is quantized in a way that wavesmith knows")

    def run(stored: Published | StoredQuantized, slot: Slot, is_transposed: bool) -> tuple[Tensors, tuple[float, ...]]:
        assert slot.dtype
        q, values = Quantized(**stored.read()), empty_on_host(slot.dtype, slot.shape)
        dequantize(q, out=values.swapaxes(-1, -2) if is_transposed else values, device=device)
        return {stored.name: values}, ()

    transposed, stacks = layers.plain_form(model, {name: stored.shape for name, stored in found.items()})
    jobs = []
    for name, stored in found.items():
        wanted, is_transposed = dtype or find_dtype(stored.dtype), name in transposed
        slot = Slot.of(wanted, _transposed(stored.shape, is_transposed))
        work = partial(run, stored, slot, is_transposed)
        jobs.append(Job(name, slot.shape, f"{stored.format} to {wanted}", stored.tensors, {name: slot}, work))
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
