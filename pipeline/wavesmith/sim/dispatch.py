"""What HIP and the hardware do before a wave's first instruction."""

import math
import struct
from collections.abc import Sequence

import numpy as np

from wavesmith.isa.assembly import GfxKernel
from wavesmith.sim.arrays import Array, Lanes
from wavesmith.sim.decode.addressing import ADD_THREAD_ID
from wavesmith.sim.faults import SimulationError
from wavesmith.sim.program import Program
from wavesmith.sim.regions import Region
from wavesmith.sim.state.banks import Banks
from wavesmith.sim.state.registers import EXEC, MODE, TTMP, Value
from wavesmith.sim.state.waves import Resources, Waves, pack_lanes
from wavesmith.targets import Target

Triple = tuple[int, int, int]

_MAX_THREADS = 1024
_UNPACKED_THREAD_IDS = ("CDNA 1", "RDNA 2")  # the others have x, y and z together in v0


def _triple(sizes: int | Sequence[int], kernel: GfxKernel) -> Triple:
    given = np.atleast_1d(np.array(sizes, object))
    if given.shape not in ((1,), (2,), (3,)) or not all(hasattr(each, "__index__") for each in given):
        raise SimulationError("launch", f"{sizes!r:.60} is not one to three dimensions of whole numbers", kernel.name)
    x, y, z = [*map(int, given), 1, 1][:3]
    return x, y, z


def _words(address: int) -> list[int]:
    return [address & 0xFFFFFFFF, address >> 32]


class Dispatch:
    def __init__(
        self,
        program: Program,
        target: Target,
        grid: Sequence[int],
        block: Sequence[int],
        arguments: Sequence[int | bytes],
        shared_bytes: int = 0,
    ) -> None:
        if not isinstance(shared_bytes, int | np.integer) or shared_bytes < 0:
            raise SimulationError("launch", f"{shared_bytes!r:.40} is no number of bytes of LDS", program.kernel.name)
        self.program = program
        self.kernel = program.kernel
        self.target = target
        self.grid = _triple(grid, self.kernel)
        self.block = _triple(block, self.kernel)
        self.workgroups = math.prod(self.grid)
        self.needs = Resources(
            waves=-(-math.prod(self.block) // program.lanes),
            lanes=program.lanes,
            lds_bytes=self.setting("group_segment_fixed_size") + int(shared_bytes),
            lds_banks=Banks(target.lds_bank_bytes // 4, target.scatters_wide_lds_reads),
            scratch_bytes=self.setting("private_segment_fixed_size"),
            follows_lds_waits=program.follows_lds_waits,
        )
        if reason := self._refusal():
            raise SimulationError("launch", reason, self.kernel.name)
        self._arguments = self._pack(arguments)
        self._packet = self._make_packet()
        self.regions = [
            Region.of("the kernel's arguments", self._arguments),
            Region.of("the dispatch packet", self._packet),
            Region.of("the kernel's constants", program.constants),
        ]

    def setting(self, name: str, default: int = 0) -> int:
        text = self.kernel.descriptor.get(name, str(default))
        if not text.isdigit():
            raise SimulationError("unsupported", f"unknown value {text} of .amdhsa_{name}", self.kernel.name)
        return int(text)

    def _refusal(self) -> str | None:
        limit = min(_MAX_THREADS, int(self.kernel.metadata.get("max_flat_workgroup_size", _MAX_THREADS)))
        if min(*self.grid, *self.block) < 1:
            return f"a grid of {self.grid} workgroups of {self.block} threads is empty"
        if math.prod(self.block) > limit:
            return f"a workgroup of {self.block} threads exceeds the kernel's limit of {limit}"
        if self.kernel.required_block not in ((), self.block):
            return f"the kernel was built for workgroups of {self.kernel.required_block} threads, not {self.block}"
        if any(groups * threads >= 2**32 for groups, threads in zip(self.grid, self.block, strict=True)):
            return f"a grid of {self.grid} workgroups of {self.block} threads has 2^32 or more in one dimension"
        if max(self.grid[1:]) >= 2**16:
            return f"a grid of {self.grid} workgroups has 65536 or more in y or z"
        if self.needs.lds_bytes > self.target.lds_bytes:
            return (
                f"the kernel needs {self.needs.lds_bytes} bytes of LDS; {self.target.name} has {self.target.lds_bytes}"
            )
        return None

    def _pack(self, values: Sequence[int | bytes]) -> Array:
        explicit = self.kernel.explicit_arguments
        if len(values) != len(explicit):
            detail = f"the kernel takes {len(explicit)} arguments, but was given {len(values)}"
            raise SimulationError("launch", detail, self.kernel.name)
        hidden = {f"hidden_block_count_{axis}": size for axis, size in zip("xyz", self.grid, strict=True)}
        hidden |= {f"hidden_group_size_{axis}": size for axis, size in zip("xyz", self.block, strict=True)}
        hidden["hidden_grid_dims"] = 3
        hidden["hidden_dynamic_lds_size"] = self.needs.lds_bytes - self.setting("group_segment_fixed_size")
        given = dict(zip(explicit, values, strict=True))
        size = max([self.setting("kernarg_size"), *(a.offset + a.size for a in self.kernel.arguments)])
        # Compilers round a scalar load of the last arguments up to a wider one.
        segment = bytearray(size + 64)
        for argument in self.kernel.arguments:
            value = given.get(argument, hidden.get(argument.kind, 0))
            span = 256**argument.size
            if not isinstance(value, bytes) and -span // 2 <= int(value) < span:
                value = (int(value) % span).to_bytes(argument.size, "little")
            if not isinstance(value, bytes) or len(value) != argument.size:
                detail = f"{value!r} does not fit the {argument.size}-byte argument at offset {argument.offset}"
                raise SimulationError("launch", detail, self.kernel.name)
            segment[argument.offset : argument.offset + argument.size] = value
        return np.frombuffer(segment, np.uint8).copy()

    def _make_packet(self) -> Array:
        """HSA's kernel dispatch packet, from which some kernels read their sizes."""
        threads = [groups * size for groups, size in zip(self.grid, self.block, strict=True)]
        sizes = (*self.block, *threads, self.needs.scratch_bytes, self.needs.lds_bytes)
        packet = struct.pack("<2xH3H2x3I2I8xQ16x", 3, *sizes, self._arguments.ctypes.data)
        return np.frombuffer(packet, np.uint8).copy()

    def coordinates(self, workgroup: Lanes) -> tuple[Lanes, Lanes, Lanes]:
        width, height, _ = self.grid
        return workgroup % width, workgroup // width % height, workgroup // (width * height)

    def start(self, waves: Waves, slots: Array, workgroups: Array) -> None:
        waves.fill(slots)
        rank = np.tile(np.arange(waves.per_group), len(slots))[:, None]
        ids = self.coordinates(workgroups.repeat(waves.per_group)[:, None])
        thread = np.arange(waves.per_group * waves.lanes).reshape(waves.per_group, waves.lanes)
        mask = pack_lanes(thread < math.prod(self.block)).view(np.uint32)
        scalars = self._scalars(ids, rank) | {EXEC: 0, EXEC + 1: 0, MODE: self.program.mode}
        scalars |= {EXEC + word: mask[rank, word] for word in range(waves.lanes // 32)}
        for index, bits in scalars.items():
            waves.scalar.write(index, waves.rows, Value(bits))
        for index, bits in enumerate(self._thread_ids(thread)):
            waves.vector.write(index, waves.rows, Value(np.tile(bits.astype(np.uint32), (len(slots), 1))))
        waves.pc[waves.rows] = self._entry()

    def _scalars(self, ids: tuple[Array, Array, Array], rank: Array) -> dict[int, Lanes]:
        user = {
            "private_segment_buffer": [0, 0, 0xFFFFFFFF, ADD_THREAD_ID],
            "dispatch_ptr": _words(self._packet.ctypes.data),
            "queue_ptr": _words(0),
            "kernarg_segment_ptr": _words(self._arguments.ctypes.data),
            "dispatch_id": _words(0),
            "flat_scratch_init": _words(0),
            "private_segment_size": [self.needs.scratch_bytes],
        }
        words = [word for name, values in user.items() if self.setting(f"user_sgpr_{name}") for word in values]
        first = self.setting("user_sgpr_kernarg_preload_offset")
        count = self.setting("user_sgpr_kernarg_preload_length")
        words += self._arguments[4 * first : 4 * (first + count)].view(np.uint32).tolist()
        scalars: dict[int, Lanes] = dict(enumerate(words))
        if self.target.major >= 12:
            return scalars | {TTMP + 9: ids[0], TTMP + 7: ids[1] | ids[2] << 16, TTMP + 8: rank << 25}
        system = {f"workgroup_id_{axis}": index for axis, index in zip("xyz", ids, strict=True)}
        system["workgroup_info"] = (rank == 0) << 31 | rank << 20 | self.needs.waves
        system["private_segment_wavefront_offset"] = np.zeros_like(rank)
        enabled = [
            bits for name, bits in system.items() if self.setting(f"system_sgpr_{name}", name.endswith("_x") + 0)
        ]
        return scalars | dict(enumerate(enabled, self.setting("user_sgpr_count", len(words))))

    def _thread_ids(self, thread: Array) -> list[Array]:
        width, height, _ = self.block
        ids = [thread % width, thread // width % height, thread // (width * height)]
        ids = ids[: self.setting("system_vgpr_workitem_id") + 1]
        if self.target.generation in _UNPACKED_THREAD_IDS:
            return ids
        return [np.bitwise_or.reduce([index << 10 * axis for axis, index in enumerate(ids)])]

    def _entry(self) -> int:
        """Firmware that preloads arguments skips the prologue that would load them, which ends in a branch."""
        if self.setting("user_sgpr_kernarg_preload_length"):
            for instruction in self.kernel.instructions:
                if instruction.mnemonic == "s_branch":
                    return self.kernel.labels[instruction.operands[0]]
                if not instruction.mnemonic.startswith(("s_load", "s_wait")):
                    break
        return 0
