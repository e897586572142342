"""What the simulator counted or estimated, as `run`, `simulate` and `inspect` show it."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wavesmith.cli.text import table
from wavesmith.files import FileKind, head, replacing
from wavesmith.runtime.devices import SimulatedDevice

if TYPE_CHECKING:
    from wavesmith.sim import Estimate

_TIMELINE = FileKind("a timeline", lambda path: head(path, 18) == b'{"displayTimeUnit"')


def add_timing(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument("--time", action="store_true", help=f"estimate {what} with the cycle model")
    parser.add_argument(
        "--timeline", type=Path, metavar="FILE", help="also write the waves as JSON that Perfetto opens"
    )


def is_timing(options: argparse.Namespace) -> bool:
    return bool(options.time or options.timeline)


def timeline_outputs(options: argparse.Namespace) -> list[tuple[Path, FileKind]]:
    return [(options.timeline, _TIMELINE)] if options.timeline else []


def write_timeline(options: argparse.Namespace, estimates: Sequence["Estimate"]) -> None:
    from wavesmith.sim import timeline

    if options.timeline:
        with replacing(options.timeline) as partial:
            partial.write_text(json.dumps(timeline(estimates)), encoding="utf-8")


def print_estimates(options: argparse.Namespace, estimates: Sequence["Estimate"]) -> None:
    print("\n".join(map(str, estimates)) or "nothing is launched")
    write_timeline(options, estimates)


def _rows(counts: dict[str, Any]) -> list[tuple[str, str]]:
    flat = {
        f"{inner} {name}".strip().replace("_", " "): number
        for name, value in counts.items()
        for inner, number in (value.items() if isinstance(value, dict) else [("", value)])
    }
    return [(name, f"{number:.1%}" if isinstance(number, float) else f"{number:,}") for name, number in flat.items()]


def print_counters(device: SimulatedDevice) -> None:
    for name, counters in device.launches:
        print(f"{name} (counted in the simulator)\n{table(_rows(counters.as_dict()), '  ')}")
