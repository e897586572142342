"""Turn a call's views into a variant's arguments. Unlike an elementwise call, this must keep the items' order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from wavesmith.bundle.select import Form, Views
from wavesmith.dtypes import DTYPES
from wavesmith.runtime.invocation import Buffer
from wavesmith.runtime.views import ALIGNMENT, View

_WIDEST_RUN = 16  # items


@dataclass(frozen=True)
class Layout:
    """Each input has the first's shape, or is one item. The outputs end with the counts, if there are any."""

    form: Form
    inputs: Sequence[View]
    outputs: Sequence[View]

    @property
    def _results(self) -> Sequence[View]:
        return self.outputs[: self.form.parts * self.form.columns]

    def _dimensions(self) -> list[tuple[int, list[int]]]:
        """(size, each input's stride), outermost first, with neighbours merged wherever every input allows."""
        merged: list[tuple[int, list[int]]] = []
        for axis, size in enumerate(self.inputs[0].shape if self.inputs[0].size else ()):
            strides = [view.strides[axis] if view.shape else 0 for view in self.inputs]
            if size > 1:
                continues = bool(merged) and merged[-1][1] == [size * stride for stride in strides]
                merged.append((size * merged.pop()[0] if continues else size, strides))
        return merged or [(self.inputs[0].size, [1] * len(self.inputs))]

    def views(self) -> Views:
        dimensions = self._dimensions()
        is_dense = len(dimensions) == 1 and set(dimensions[0][1]) == {1}
        if not is_dense or not all(view.is_contiguous for view in self._results):
            return Views(len(dimensions))
        # Calls that are remembered together agree only in their addresses' low bits.
        starts = [(view.address % ALIGNMENT) // view.dtype.size for view in self.inputs]
        return Views(0, math.gcd(_WIDEST_RUN, *starts))

    def arguments(self, rank: int) -> tuple[list[Buffer], list[int]]:
        """The buffers and the words of a variant of this rank."""
        dimensions, shape = self._dimensions(), self.inputs[0].shape
        dimensions = [(1, [0] * len(self.inputs))] * (rank - len(dimensions)) + dimensions
        words = {"n": self.inputs[0].size}
        words |= {f"size{axis}": size for axis, (size, _) in enumerate(dimensions)}
        words |= {f"extent{axis}": size for axis, size in enumerate(shape)}
        for part in range(self.form.parts):
            columns = self._results[part * self.form.columns : (part + 1) * self.form.columns]
            words[f"room{part}"] = min(view.shape[0] for view in columns)

        named = [(f"in{i}", view, [strides[i] for _, strides in dimensions]) for i, view in enumerate(self.inputs)]
        named += [(f"out{i}", view, list(view.strides)) for i, view in enumerate(self._results)]
        named += [("count", view, []) for view in self.outputs[len(self._results) :]]
        buffers = []
        for slot, (name, view, strides) in enumerate(named):
            low, high = view.span
            lead = (view.address + low) % ALIGNMENT if view.size else 0
            buffers.append(Buffer(slot, low - lead, DTYPES["i8"], (lead + high - low,), lead))
            words[f"{name}_offset"] = lead - low
            words |= {f"{name}_stride{axis}": stride * view.dtype.size for axis, stride in enumerate(strides)}
        return buffers, [words[name] for name in self.form.word_names(len(self.inputs), rank)]
