"""Show each kernel's schedule and what its machine code holds. Runs nothing from the file, outside the simulator."""

import argparse
import itertools
import json
import textwrap
from collections import Counter
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec

from wavesmith.bundle.manifest import Bundle, Kernel, Parameter
from wavesmith.cli import reports
from wavesmith.cli.filling import Filling, fillings, parse_sizes
from wavesmith.cli.main_loop import main_loop_lines
from wavesmith.cli.stand_ins import stand_ins
from wavesmith.cli.text import items, spelled, table
from wavesmith.errors import ArgumentError, BundleError
from wavesmith.files import check_outputs
from wavesmith.isa.main_loop import MainLoop
from wavesmith.isa.summary import CodeSummary, MemoryAccess, split_functions, summarize
from wavesmith.runtime.devices import SimulatedDevice
from wavesmith.runtime.loading import Kernels, read_bundle
from wavesmith.runtime.signature import spell_requirement
from wavesmith.targets import find_target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    described = "show the variant that a product of this size takes; with --time, also other kernels' shape"
    parser.add_argument("--size", type=parse_sizes, metavar="MxNxK", help=described)
    reports.add_timing(parser, "each kernel's time on each gfx target")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--asm", action="store_true", help="print the assembly")
    form.add_argument("--json", action="store_true", help="print everything as JSON")


def add_selection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a .wsb bundle or a .vmfb")
    parser.add_argument("kernels", nargs="*", help="only these kernels")
    parser.add_argument("-t", "--target", action="append", default=[], help="only these targets")


def read_selection(options: argparse.Namespace) -> tuple[Bundle, list[Kernel], list[str]]:
    bundle = read_bundle(options.file)
    kernels = Kernels(bundle, label=str(options.file))
    targets = list(dict.fromkeys(find_target(name).name for name in items(options.target))) or bundle.targets
    for target in set(targets) - set(bundle.targets):
        raise BundleError(f"{options.file} was compiled for {', '.join(bundle.targets)}, not for {target}")
    return bundle, [kernels.describe(name) for name in options.kernels or kernels], targets


def run(options: argparse.Namespace) -> None:
    bundle, kernels, targets = read_selection(options)
    if options.asm and reports.is_timing(options):
        raise ArgumentError("--asm prints only the assembly, so it takes no --time")
    if options.asm:
        _print_assembly(bundle, kernels, targets)
        return
    described = [_report(bundle, kernel, targets, options.size) for kernel in kernels]
    texts = [_as_text(kernel, report) for kernel, report in zip(kernels, described, strict=True)]
    if reports.is_timing(options):
        _add_estimates(options, bundle, targets, described, texts)
    if options.json:
        whole = {"format": bundle.manifest.format, "iree_version": bundle.manifest.iree_version, "kernels": described}
        print(json.dumps(whole, indent=2))
        return
    print("\n\n".join(texts))


def _add_estimates(
    options: argparse.Namespace, bundle: Bundle, targets: list[str], described: list[dict[str, Any]], texts: list[str]
) -> None:
    check_outputs(reports.timeline_outputs(options), [options.file])
    devices, every = [SimulatedDevice(name) for name in targets if find_target(name).generation], []
    if not devices:
        raise ArgumentError(f"--time estimates gfx code, and there is only code for {', '.join(targets)}")
    for (number, report), device in itertools.product(enumerate(described), devices):
        kernels, chip = Kernels(bundle, device), device.target.name
        try:
            for label, inputs in stand_ins(kernels.describe(report["name"]), options.size):
                every += (estimates := device.estimate(partial(kernels[report["name"]], **inputs)))
                entry = {"target": chip, "size": label, "launches": [each.as_dict() for each in estimates]}
                report.setdefault("estimates", []).append(entry)
                texts[number] += f"\n\n  {label} on {chip}\n" + textwrap.indent("\n".join(map(str, estimates)), "    ")
        except ArgumentError as error:
            report.setdefault("estimates", []).append({"target": chip, "reason": str(error)})
            texts[number] += f"\n\n  no estimate on {chip}: {error}"
    reports.write_timeline(options, every)


def _print_assembly(bundle: Bundle, kernels: list[Kernel], targets: list[str]) -> None:
    for kernel in kernels:
        for target in targets:
            for module, _, call in bundle.functions(kernel, target):
                functions = split_functions(bundle.assembly(module), find_target(target))
                if not functions:
                    raise BundleError("this vmfb holds no assembly, because wavesmith did not compile it")
                for name in module.functions[call.function].dispatches:
                    print(f"; {kernel.name} for {target}: {name}\n{functions[name]}")


@cache
def _summaries(assembly: str, target: str) -> dict[str, CodeSummary]:
    return summarize(assembly, find_target(target))


def _counted(accesses: tuple[MemoryAccess, ...]) -> list[dict[str, Any]]:
    counts = sorted(Counter(accesses).items(), key=lambda item: (-item[0].width, not item[0].nontemporal))
    return [
        {
            "bytes": access.width,
            "nontemporal": access.nontemporal,
            "count": count,
            **({"direct": True} if access.direct else {}),
        }
        for access, count in counts
    ]


def _report(bundle: Bundle, kernel: Kernel, targets: list[str], size: list[int] | None) -> dict[str, Any]:
    variants = []
    for target in targets:
        filled = fillings(bundle, kernel, target, size)
        for module, variant, call in bundle.functions(kernel, target):
            function, dispatches = module.functions[call.function], []
            for dispatch in (each for each in module.dispatches if each.name in function.dispatches):
                code = _summaries(bundle.assembly(module), target)[dispatch.name]
                facts = {**asdict(code), "loads": _counted(code.loads), "stores": _counted(code.stores)}
                taken = {
                    "script": dispatch.script or None,
                    "schedule": dispatch.schedule,
                    "reason": dispatch.reason or None,
                }
                dispatches.append({"name": dispatch.name, **taken, **facts})
            described: dict[str, Any] = {"target": target, "vmfb": f"{module.name}.vmfb", "function": call.function}
            if variant.module in filled:
                described["filling"] = asdict(filled[variant.module])
            if kernel.family == "program":
                described |= {
                    "parameters": msgspec.to_builtins(module.parameters),
                    "no_plan_reason": function.no_plan_reason or None,
                }
            variants.append({**described, "guard": variant.guard or None, "dispatches": dispatches})
    return {**msgspec.to_builtins(msgspec.structs.replace(kernel, variants=(), copies=())), "variants": variants}


def _signature(parameters: tuple[Parameter, ...]) -> str:
    def shown(each: Parameter) -> str:
        sizes = ["..."] if each.shape is None else ["?" if isinstance(n, list) else str(n) for n in each.shape]
        return f"{each.name}: {each.dtype}" + f"[{', '.join(sizes)}]" * (not each.is_scalar)

    return ", ".join(map(shown, parameters))


def _accesses(counted: list[dict[str, Any]]) -> str | None:
    def shown(each: dict[str, Any]) -> str:
        return f"{each['count']}x{each['bytes']}B{' nt' * each['nontemporal']}{' lds' * each.get('direct', False)}"

    return ", ".join(map(shown, counted)) or None


def _as_text(kernel: Kernel, report: dict[str, Any]) -> str:
    what = kernel.definition.get("expr") or kernel.definition.get("op") or kernel.family
    lines = [f"{kernel.name}: {what}", f"  ({_signature(kernel.inputs)}) -> ({_signature(kernel.outputs)})"]
    lines += [
        f"  needs {spell_requirement(kernel, each):.200}" for each in kernel.requires if kernel.family == "program"
    ]
    if named := next((variant["parameters"] for variant in report["variants"] if variant.get("parameters")), None):
        lines.append(f"  loads by name: {_signature(msgspec.convert(named, tuple[Parameter, ...]))}")
    for target in dict.fromkeys(variant["target"] for variant in report["variants"]):
        dispatches = {d["name"]: d for v in report["variants"] if v["target"] == target for d in v["dispatches"]}
        by_schedule: dict[str, list[str]] = {}
        rows: list[list[object]] = [
            [target, "loads", "stores", "before wait", "wave", "vgprs", "sgprs", "LDS", "spills", "waves/SIMD"]
        ]
        for name, each in dispatches.items():
            numbers = spelled(each["schedule"])
            kept = f"IREE's own schedule, because {each['reason']}" if each["reason"] else ""
            by_schedule.setdefault(kept or f"{each['script'] or 'written by hand'} {numbers}".strip(), []).append(name)
            resources = (
                "loads_before_first_wait",
                "wave_size",
                "vector_registers",
                "scalar_registers",
                "lds_bytes",
                "spills",
            )
            rows.append(
                [
                    name,
                    _accesses(each["loads"]),
                    _accesses(each["stores"]),
                    *map(each.get, (*resources, "waves_per_simd")),
                ]
            )
        lines += ["", table(rows, "  ") if dispatches else f"  {target}: no dispatch is described"]
        lines += [f"    {', '.join(names)}: {schedule}" for schedule, names in by_schedule.items()]
        for name, each in dispatches.items():
            # A few multiply-adds in a long loop, such as those of an integer division, are no product.
            if (loop := each["main_loop"]) and (
                loop["has_matrix_instructions"] or loop["instructions_per_matrix"] < 64
            ):
                lines += main_loop_lines(name, MainLoop(**loop))
        for each in report["variants"]:
            if each["target"] == target and "filling" in each:
                lines.append(f"    {each['function']}: {Filling(**each['filling'])}")
        reasons = [each.get("no_plan_reason") for each in report["variants"] if each["target"] == target]
        lines += [f"    no launch plan, because {reason}" for reason in reasons if reason]
    return "\n".join(lines)
