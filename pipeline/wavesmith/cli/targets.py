"""List the targets, or say which one a product name stands for."""

import argparse
import json

from wavesmith.cli.text import spelled, table
from wavesmith.schedules import Overrides, numbers_for
from wavesmith.schedules.records import FAMILIES
from wavesmith.targets import all_targets, find_target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", help="only these, with their schedules")
    parser.add_argument("--json", action="store_true", help="print everything as JSON")


def run(options: argparse.Namespace) -> None:
    targets = [find_target(name) for name in options.names] or list(all_targets().values())
    schedules = [{family: numbers_for(family, target, Overrides())[0] for family in FAMILIES} for target in targets]
    if options.json:
        facts = [{name: fact for name, fact in vars(target).items() if name != "files"} for target in targets]
        print(json.dumps([{**f, "schedules": s} for f, s in zip(facts, schedules, strict=True)], indent=2))
        return
    rows: list[list[object]] = [["target", "generation", "wave", "LDS KiB", "matrix", "fp8", "products"]]
    for target in targets:
        shown = target.generation, target.driver != "cpu" and target.wave_size, target.lds_bytes // 1024, target.matrix
        rows.append([target.name, *(fact or None for fact in (*shown, target.fp8, ", ".join(target.products)))])
    print(table(rows))
    for target, by_family in zip(targets if options.names else (), schedules, strict=False):
        for family, numbers in by_family.items():
            lists = {name: entries for name, entries in numbers.items() if isinstance(entries, list)}
            print(f"{target.name} {family}: {spelled({k: v for k, v in numbers.items() if k not in lists})}")
            for name, entries in lists.items():
                for entry in entries:
                    print(f"  {name}: {spelled(entry)}")
