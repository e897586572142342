"""The waves that an estimate played, in the Trace Event format that Perfetto opens."""

from collections.abc import Iterator, Sequence
from typing import Any

from wavesmith.sim.timing.estimate import Estimate


def _events(process: int, estimate: Estimate) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "pid": process, "name": "process_name", "args": {"name": f"{estimate.kernel} (estimated)"}}
    scale = 1e-3 / estimate.gigahertz  # microseconds a cycle
    for thread, wave in enumerate(estimate.waves, 1):
        track, group = {"pid": process, "tid": thread}, wave.workgroup
        name = f"SIMD {wave.simd}: workgroup {group.slot}, wave {group.waves.index(wave)}"
        yield {"ph": "M", **track, "name": "thread_name", "args": {"name": name}}
        for action, (start, stall, reason) in zip(wave.actions, wave.issued, strict=True):
            line = estimate.code.instructions[action.position]
            about = {"instruction": str(line), "place": line.place, "turns that it stands for": action.weight}
            slices = ("stall", reason, start - stall, stall), (action.cost.kind, line.mnemonic, start, action.issue)
            for kind, name, begin, length in (each for each in slices if each[3]):
                # Perfetto counts whole nanoseconds, and drops a slice that overlaps the one before it.
                begin, end = round(begin * scale, 3), round((begin + length) * scale, 3)
                yield {
                    "ph": "X",
                    **track,
                    "cat": kind,
                    "name": name,
                    "ts": begin,
                    "dur": round(end - begin, 3),
                    "args": about,
                }


def timeline(estimates: Sequence[Estimate]) -> dict[str, Any]:
    """Write it as JSON."""
    events = [event for number, estimate in enumerate(estimates, 1) for event in _events(number, estimate)]
    return {"displayTimeUnit": "ns", "traceEvents": events}
