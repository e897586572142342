"""List the targets, or say which one a product name stands for."""

import argparse
import json
from dataclasses import asdict

from wavesmith.cli.text import spelled, table
from wavesmith.schedules import FAMILIES, Overrides, numbers_for
from wavesmith.targets import TARGETS, find_target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", help="only these, with their schedules")
    parser.add_argument("--json", action="store_true", help="print everything as JSON")


def run(options: argparse.Namespace) -> None:
    targets = [find_target(name) for name in options.names] or list(TARGETS.values())
    schedules = [{family: numbers_for(family, target, Overrides())[0] for family in FAMILIES} for target in targets]
    if options.json:
        print(json.dumps([{**asdict(t), "schedules": s} for t, s in zip(targets, schedules, strict=True)], indent=2))
        return
    rows: list[list[object]] = [["target", "generation", "wave", "LDS KiB", "matrix", "fp8", "products"]]
    for target in targets:
        generation, lds = target.generation and target.generation.name, target.lds_bytes // 1024
        facts = (generation, target.driver != "cpu" and target.wave_size, lds, target.matrix, target.fp8)
        rows.append([target.name, *(fact or None for fact in (*facts, ", ".join(target.products)))])
    print(table(rows))
    for target, by_family in zip(targets if options.names else (), schedules, strict=False):
        for family, numbers in by_family.items():
            lists = {name: entries for name, entries in numbers.items() if isinstance(entries, list)}
            print(f"{target.name} {family}: {spelled({k: v for k, v in numbers.items() if k not in lists})}")
            for name, entries in lists.items():
                for entry in entries:
                    print(f"  {name}: {spelled(entry)}")
