"""Run gfx machine code on the CPU, and report what it does wrong."""

from wavesmith.sim.counters import Counters
from wavesmith.sim.faults import SimulationError
from wavesmith.sim.options import Options
from wavesmith.sim.regions import Region
from wavesmith.sim.simulator import Call, Simulator

__all__ = ["Call", "Counters", "Options", "Region", "SimulationError", "Simulator"]
