"""Run gfx machine code on the CPU, and report what it does wrong."""

from wavesmith.sim.counters import Counters
from wavesmith.sim.faults import SimulationError
from wavesmith.sim.options import Options
from wavesmith.sim.regions import Region
from wavesmith.sim.simulator import Call, Simulator
from wavesmith.sim.timing.estimate import Estimate
from wavesmith.sim.timing.timeline import timeline

__all__ = ["Call", "Counters", "Estimate", "Options", "Region", "SimulationError", "Simulator", "timeline"]
