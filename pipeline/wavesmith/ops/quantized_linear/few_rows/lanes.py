"""Where a thread stands in its workgroup."""

from dataclasses import dataclass

from wavesmith.codegen.emitter import Emitter, divide
from wavesmith.codegen.values import Value
from wavesmith.ops.quantized_linear.shapes import FewRows, Site


@dataclass
class Lanes:
    code: Emitter
    shape: FewRows
    site: Site

    def __post_init__(self) -> None:
        code, shape = self.code, self.shape
        self.thread = code.thread(shape.threads)
        wave, self.lane = divide(self.thread, code.target.wave_size)
        self.step, across = divide(wave, shape.waves_n)  # which of a turn's steps is its wave's
        self.slot, self.group = shape.fragment.place_of(self.lane)
        self.column = across * (shape.columns // shape.waves_n) + self.slot  # its first, in the workgroup's

    def start_of(self, turn: Value | int) -> Value:
        """Where in K its wave's step begins."""
        return self.step * self.shape.step + turn * self.shape.depth

    def first_of(self, part: int) -> Value:
        """Where in a step its codes for one part begin, after any trade."""
        shape, length = self.shape, self.shape.run // self.shape.parts
        if not shape.trades:
            return self.group * shape.run
        piece, owner = divide(self.group, shape.fragment.groups // shape.segments)
        return owner * shape.run + piece * length + part * shape.step // shape.segments
