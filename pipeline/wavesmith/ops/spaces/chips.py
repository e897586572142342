"""How fast each chip is on paper, for the analytical models. The figures are for a target's first product."""

from dataclasses import dataclass

from wavesmith.targets import Target

LAUNCH_SECONDS = 2e-6


@dataclass(frozen=True)
class Chip:
    units: int  # that run workgroups: CUs, SMs or cores, and on RDNA pairs of CUs
    bandwidth: float  # bytes a second
    flops: float  # dense, with 16-bit operands
    clock: float
    lds_bytes: int  # in one unit, as are the rest
    registers: int  # of 4 bytes
    threads: int
    latency: float = 7e-7  # of a load from memory


def chip_of(target: Target) -> Chip:
    speeds = target.gigabytes_per_second * 1e9, target.teraflops * 1e12, target.gigahertz * 1e9
    if target.driver == "cpu":
        return Chip(8, 50e9, 0.5e12, 3e9, 2**20, 2**20, 1, latency=1e-7)
    if target.driver == "cuda":
        return Chip(target.compute_units, *speeds, 228 * 1024, 65536, 2048)
    paired, lanes = 1 if target.major == 9 else 2, 4 * target.wave_size
    room = target.lds_bytes * paired, target.vector_registers * lanes, target.waves_per_simd * lanes
    return Chip(max(1, target.compute_units // paired), *speeds, *room)


def resident_groups(chip: Chip, threads: int, registers: int, lds_bytes: int = 0) -> int:
    """Workgroups that one unit holds at once."""
    limits = chip.threads // threads, chip.registers // (threads * registers), chip.lds_bytes // max(lds_bytes, 1), 32
    return max(1, min(limits))
