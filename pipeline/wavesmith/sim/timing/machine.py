"""A chip as the cycle model sees it: its facts, and the [timing] table of its files."""

from dataclasses import dataclass

import msgspec

from wavesmith.errors import SpecError
from wavesmith.sim.dispatch import Dispatch
from wavesmith.targets import Target

SIMDS = 4  # in a unit, which is a CU, or on RDNA a pair of CUs
_MOST_WORKGROUPS = 32


class Constants(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """docs/timing.md describes each. Times are in cycles, and sizes and rates are one CU's."""

    issue: int
    vector_latency: int
    transcendental: int
    taken_branch: int
    matrix: int
    byte_matrix: int
    lds_latency: int
    l1_bytes: int
    l1_latency: int
    l2_bytes_per_cycle: float
    l2_latency: int
    bytes_in_flight: int
    memory_nanoseconds: float
    memory_share: float
    last_level_gigabytes_per_second: float
    launch_microseconds: float
    cycle_energy: float = 0
    matrix_energy: float = 0
    l2_energy: float = 0
    median_error: float = 0
    error_90: float = 0


def constants_of(target: Target) -> Constants:
    numbers = {key: value for each in target.files.values() for key, value in each.get("timing", {}).items()}
    # One chip's errors say nothing of another that is like it.
    own = target.files[target.name].get("timing", {})
    try:
        return msgspec.convert(numbers | {key: own.get(key, 0) for key in ("median_error", "error_90")}, Constants)
    except msgspec.ValidationError as error:
        raise SpecError(f"the [timing] of {target.name}: {str(error).replace('`$.', '`')}") from None


@dataclass(frozen=True)
class Machine:
    target: Target
    compute_units: int
    constants: Constants

    @property
    def unit_size(self) -> int:
        return 1 if self.target.major == 9 else 2

    @property
    def units(self) -> int:
        return max(1, self.compute_units // self.unit_size)

    @property
    def dies(self) -> int:
        """A smaller product, or a partition, has fewer."""
        wanted = self.target.dies * self.compute_units / self.target.compute_units
        return max(1, min(self.target.dies, round(wanted)))

    @property
    def hertz(self) -> float:
        return self.target.gigahertz * 1e9

    def busiest(self, dispatch: Dispatch) -> int:
        """The most workgroups that one unit gets."""
        return -(-dispatch.workgroups // self.units)

    def residents(self, dispatch: Dispatch) -> int:
        """Workgroups that one unit holds at once."""
        target, needs = self.target, dispatch.needs
        registers = max(1, dispatch.setting("next_free_vgpr")) * needs.lanes // target.wave_size
        registers += -registers % target.register_granule
        waves = SIMDS * min(target.waves_per_simd, target.vector_registers // registers)
        halves = 2 if self.keeps_to_one_cu(dispatch) else 1
        by_lds = target.lds_bytes // max(needs.lds_bytes, 1) * self.unit_size
        return max(1, min(waves // halves // needs.waves * halves, by_lds, _MOST_WORKGROUPS, self.busiest(dispatch)))

    def keeps_to_one_cu(self, dispatch: Dispatch) -> bool:
        """Whether a workgroup stays in one of RDNA's pair."""
        return self.unit_size > 1 and not dispatch.setting("workgroup_processor_mode", 1)
