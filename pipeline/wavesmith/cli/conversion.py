"""What `quantize` and `dequantize` share: their files, their progress and their report."""

import argparse
import json
import signal
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

if TYPE_CHECKING:
    from wavesmith.checkpoints.convert import Conversion, Outcome
    from wavesmith.ops.quantize.storage.folders import Model


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help="a .safetensors file, or a model folder")
    add("-o", "--output", type=Path, required=True, help="a file or a folder, like the input")
    add("-d", "--device", default="cpu", help="cpu (default), hip:N, cuda:N or sim:<gfx target>")
    add("--json", action="store_true", help="print the report as JSON")
    add("-q", "--quiet", action="store_true", help="show no progress and no report")


def _line(outcome: "Outcome", width: int) -> str:
    line = f"{outcome.name:{width}}  {'x'.join(map(str, outcome.shape)):>12}  {outcome.action}"
    if outcome.relative_error is None:
        return line
    return f"{line}  error {outcome.relative_error:.2%}, at most {outcome.largest_error:.3g}"


def convert(plan: Callable[["Model"], "Conversion"], options: argparse.Namespace) -> None:
    from wavesmith.checkpoints.convert import write
    from wavesmith.checkpoints.outputs import check_destination
    from wavesmith.ops.quantize.storage.folders import open_model

    model = open_model(options.model)
    check_destination(model, options.output)
    conversion = plan(model)
    outcomes: list[Outcome] = []
    prints_lines = not (options.quiet or options.json)
    total, width = sum(job.bytes_read for job in conversion.jobs), max(len(job.name) for job in conversion.jobs)
    bar = tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=options.quiet or not sys.stderr.isatty())

    def note(outcome: "Outcome") -> None:
        outcomes.append(outcome)
        bar.update(outcome.bytes_read)
        if prints_lines:
            bar.write(
                f"[{len(outcomes):{len(str(len(conversion.jobs)))}}/{len(conversion.jobs)}] {_line(outcome, width)}"
            )
            sys.stdout.flush()

    # A job scheduler's request to stop then cleans up as Ctrl-C does.
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with bar:
            write(conversion, options.output, note)
    finally:
        signal.signal(signal.SIGTERM, earlier)
    changed = sum(outcome.action != "kept" for outcome in outcomes)
    if not changed:
        print(f"wavesmith: warning: no layer of {model.path} works in 4 bits, so none changed", file=sys.stderr)
    if options.json:
        print(json.dumps([asdict(outcome) for outcome in outcomes], indent=2))
    elif prints_lines:
        written = sum(outcome.bytes_written for outcome in outcomes)
        print(
            f"{options.output}: {changed} of {len(outcomes)} tensors, {total / 1e6:,.1f} MB to {written / 1e6:,.1f} MB"
        )
