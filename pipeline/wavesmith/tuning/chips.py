"""How fast each chip is on paper, for the analytical models. Each row is for the target's first product."""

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


# TB/s, TFLOP/s and GHz, from the makers' specifications.
_SPEEDS = {
    "gfx908": (1.23, 185, 1.5),
    "gfx90a": (1.6, 181, 1.7),
    "gfx942": (5.3, 1307, 2.1),
    "gfx950": (8.0, 2300, 2.2),
    "gfx1030": (0.58, 47, 2.3),
    "gfx1100": (0.96, 123, 2.5),
    "gfx1101": (0.62, 75, 2.4),
    "gfx1102": (0.29, 43, 2.6),
    "gfx1151": (0.26, 59, 2.9),
    "gfx1152": (0.12, 12, 3.0),
    "gfx1200": (0.32, 103, 3.1),
    "gfx1201": (0.64, 195, 3.0),
}
_OTHERS = {
    # An H100, with the matrix instructions that it shares with an A100.
    "cuda": Chip(132, 3.35e12, 660e12, 1.98e9, 228 * 1024, 65536, 2048),
    "cpu": Chip(8, 50e9, 0.5e12, 3e9, 2**20, 2**20, 1, latency=1e-7),
}


def chip_of(target: Target) -> Chip:
    if not target.generation:
        return _OTHERS[target.name]
    terabytes, teraflops, gigahertz = _SPEEDS[target.name]
    paired, lanes = 1 if target.generation.major == 9 else 2, 4 * target.wave_size
    return Chip(
        target.compute_units // paired,
        terabytes * 1e12,
        teraflops * 1e12,
        gigahertz * 1e9,
        target.lds_bytes * paired,
        target.vector_registers * lanes,
        target.generation.waves_per_simd * lanes,
    )


def resident_groups(chip: Chip, threads: int, registers: int, lds_bytes: int = 0) -> int:
    """Workgroups that one unit holds at once."""
    limits = chip.threads // threads, chip.registers // (threads * registers), chip.lds_bytes // max(lds_bytes, 1), 32
    return max(1, min(limits))
