"""What a dispatch's machine code must show if its schedule took."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from wavesmith.bundle.conventions.broadcast import Access
from wavesmith.compiler.build import Spills
from wavesmith.isa.summary import CodeSummary, MemoryAccess
from wavesmith.ops.elementwise.schedule import Schedule
from wavesmith.targets import Target


@dataclass(frozen=True)
class Scheduled:
    """An elementwise dispatch, and the numbers chosen for it. Operands are (bytes an element, access)."""

    name: str
    inputs: tuple[tuple[int, Access], ...]
    outputs: tuple[tuple[int, Access], ...]
    schedule: Schedule
    run: int
    vector: int  # iterations of the tiled loop that make one run
    has_full_block: bool = True

    def numbers(self) -> dict[str, int | bool | str]:
        return dict(self.schedule.numbers())

    def lighter(self) -> "Scheduled":
        """Half as much for each thread, unless the user chose that number."""
        elements = self.schedule.elements_per_thread
        if elements == self.run or "elements_per_thread" in self.schedule.chosen:
            remedy = "vector_bytes" if elements == self.run else "elements_per_thread"
            raise Spills(self.name, f"{remedy} or threads")
        return replace(self, schedule=replace(self.schedule, elements_per_thread=elements // 2))

    def script_parameters(self, target: Target) -> dict[str, str]:
        streamed = [position for position, (_, access) in enumerate(self.inputs) if access == "stream"]
        streamed += range(len(self.inputs), len(self.inputs) + len(self.outputs))
        return self.schedule.script_parameters(self.run, self.vector, streamed)

    def broken_promises(self, code: CodeSummary, target: Target, parameters: Collection[str]) -> Iterator[str]:
        """A script promises only what follows from the `parameters` that it uses."""
        if "THREADS" in parameters and code.threads not in (None, self.schedule.threads):
            yield f"workgroups have {code.threads} threads, not {self.schedule.threads}"
        if "WAVE" in parameters and code.wave_size not in (None, target.wave_size):
            yield f"waves have {code.wave_size} lanes, not {target.wave_size}"
        if "VECTOR" not in parameters or not self.has_full_block:
            return
        if target.driver == "cpu":
            widths = self._widths(self.inputs) | self._widths(self.outputs)
            if max(widths, default=0) >= 32 and not code.loads + code.stores:
                yield "it has no SIMD load or store"
            return
        yield from self._check("load", code.loads, self.inputs, self.schedule.nontemporal_loads, parameters)
        yield from self._check("store", code.stores, self.outputs, self.schedule.nontemporal_stores, parameters)

    def _widths(self, operands: Sequence[tuple[int, Access]]) -> set[int]:
        return {size * self.run for size, access in operands if access in ("stream", "cached")}

    def _check(
        self,
        kind: str,
        found: Sequence[MemoryAccess],
        operands: Sequence[tuple[int, Access]],
        nontemporal: bool,
        parameters: Collection[str],
    ) -> Iterator[str]:
        promised, widths = self._widths(operands), {access.width for access in found}
        if kind == "store":
            missing = promised - widths
        else:
            # LLVM drops a load that the result does not depend on, and trims one whose last word goes unused.
            missing = set() if not found or promised & {16 if width == 12 else width for width in widths} else promised
        if missing:
            yield f"it has no {max(missing)}-byte {kind}; the widest is {max(widths, default=0)} bytes"
        if found and f"NONTEMPORAL_{kind.upper()}S" in parameters and nontemporal != any(a.nontemporal for a in found):
            yield f"its {kind}s are {'not ' * nontemporal}nontemporal"


def schedule_dispatch(
    name: str,
    inputs: Sequence[tuple[int, Access]],
    outputs: Sequence[tuple[int, Access]],
    target: Target,
    schedule: Schedule,
    run: int,
    vector: int,
    length: int | None = None,
) -> Scheduled:
    fitted = schedule.fitted(target, run, inputs, outputs)
    has_full_block = length is None or length >= fitted.threads * fitted.elements_per_thread
    return Scheduled(name, tuple(inputs), tuple(outputs), fitted, run, vector, has_full_block)
