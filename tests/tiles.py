"""Compile one tile of a target's GEMM table, and run a full tile of it in the simulator."""

from dataclasses import dataclass
from functools import cached_property
from unittest import mock

import numpy as np

import wavesmith as ws
from building import OPTIONS, assembly_of
from wavesmith.bundle.conventions.matrix import Size
from wavesmith.codegen.tiles.schedule import Schedule
from wavesmith.isa.summary import summarize
from wavesmith.ops.gemm.checks import sample_inputs
from wavesmith.ops.gemm.family import FAMILY
from wavesmith.ops.gemm.reference import wrong_elements
from wavesmith.ops.gemm.spec import spec_from
from wavesmith.ops.gemm.variants import variant_of
from wavesmith.runtime.loading import Kernels
from wavesmith.schedules import Overrides
from wavesmith.sim.state.global_memory import GlobalMemory
from wavesmith.targets import TARGETS

GELU = {"bias": True, "activation": "gelu"}


@dataclass(frozen=True)
class Tile:
    target: str
    schedule: Schedule
    layout: str
    entry: dict  # as in kernels.toml
    sizes: tuple = (0, 0, 0)  # M, N and K where they are fixed

    def __str__(self):
        schedule, words = self.schedule, (each for each in self.entry.values() if isinstance(each, str))
        tile = f"{schedule.tile_m}x{schedule.tile_n}x{schedule.tile_k}" + "s" * (schedule.split_k != 1)
        return "-".join(
            [self.target, tile, self.layout, *words, "mnk" if self.sizes[0] else "nk" if self.sizes[1] else "open"]
        )

    @cached_property
    def spec(self):
        return spec_from("matmul", self.entry)

    @cached_property
    def bundle(self):
        """A tile that spills is an error here, where a default one would give way to a smaller."""
        target = TARGETS[self.target]
        variant = variant_of(self.spec, target, self.schedule, self.layout, self.sizes, is_chosen=True)
        return FAMILY.build("product", self.spec, target, Overrides(), OPTIONS, [variant])

    @cached_property
    def code(self):
        name = self.bundle.manifest.modules[0].dispatches[0].name
        return summarize(assembly_of(self.bundle), TARGETS[self.target])[name]

    def run(self):
        """Checks the result. Gives the counters, and the widths of the stores that ran."""
        schedule, per_element = self.schedule, 2 if self.spec.mx == "mxfp4" else 1
        usual = schedule.tile_m, schedule.tile_n, 4 * schedule.tile_k
        m, n, k = (fixed or size for fixed, size in zip(self.sizes, usual, strict=True))
        inputs = sample_inputs(self.spec, Size(m, n, k // per_element), self.layout, np.random.default_rng(0))
        device = ws.SimulatedDevice(self.target)
        with mock.patch.object(GlobalMemory, "store", autospec=True, side_effect=GlobalMemory.store) as store:
            result = Kernels(self.bundle, device)["product"](**inputs)
        assert not wrong_elements(self.spec, inputs, result).any()
        return device.launches[0][1], {call.args[1].size for call in store.call_args_list}
