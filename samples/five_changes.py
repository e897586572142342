"""Five patches to C++ libraries, each as one line of a schedule. `make demo` runs this.

Each kernel of kernels.toml that one of them affects is compiled for its chip. The evidence is read from the machine
code, and `wavesmith verify` runs that code in the simulator against NumPy.
"""

import json
import re
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

ROOT = Path(__file__).parent.parent


class Built(NamedTuple):
    facts: dict[str, Any]  # of the dispatch that the change affects
    assembly: str
    verdict: str

    def first(self, pattern: str) -> str:
        return re.findall(rf"^\s*({pattern}.*)", self.assembly, re.MULTILINE)[0]


class Change(NamedTuple):
    title: str
    kernel: tuple[str, str, str]  # its name, its chip and the start of its dispatch's name
    schedule: tuple[str, str]  # a file under transforms/, and what to find there
    evidence: Callable[[Built], str]


ADD = ("add_bf16", "gfx942", "contiguous")
CHANGES = [
    Change(
        "PyTorch 153634: on MI300X, elementwise kernels read with nontemporal vector loads",
        ADD,
        ("targets/gfx942.toml", "nontemporal_loads = .*"),
        lambda built: built.first("global_load_dwordx4.* nt"),
    ),
    Change(
        "PyTorch 160444: on MI300X, a thread of such a kernel handles 16 elements",
        ADD,
        ("targets/gfx942.toml", "elements_per_thread = .*"),
        lambda built: f"{built.facts['loads_before_first_wait']} loads of 8 elements, from 2 inputs, before any wait",
    ),
    Change(
        "rocPRIM 1012 and 1041: select takes its tile's number from an atomic counter, so that it cannot stall",
        ("keep_above", "gfx942", "contiguous"),
        ("select.toml", "tile_order = .*"),
        lambda built: built.first("global_atomic_add"),
    ),
    Change(
        "bitsandbytes 1748: NF4 quantization in blocks of 64 works on Radeons, whose waves have 32 lanes",
        ("quantize_nf4", "gfx1201", "quantize"),
        ("generations/rdna.toml", "wave_size = .*"),
        lambda built: (
            f"waves of {built.facts['wave_size']}; lanes share a maximum by {built.first('v_max_u32_dpp')[:47]}"
        ),
    ),
    Change(
        "hipBLASLt 2558: on MI350X, one GEMM shape gets its own macro tile and an ordered main loop",
        ("matmul_3072x3264x1536", "gfx950", "nn_m3072"),
        ("targets/gfx950.toml", 'm = 3072.*"'),
        lambda built: (
            "a loop of {matrix} MFMAs (M), {LDS read} LDS reads (R) and {direct load} loads (D): ".format_map(
                built.facts["main_loop"]["mix"]
            )
            + re.sub(r" [ow]\d*", "", built.facts["main_loop"]["order"]).partition("B ")[2][:36]
            + "..."
        ),
    ),
]


def wavesmith(*words: object) -> str:
    command = [sys.executable, "-m", "wavesmith", *map(str, words)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{done.stdout}wavesmith {words[0]} failed")
    return done.stdout


def build(name: str, chip: str, dispatch: str) -> Built:
    entry = tomllib.loads((ROOT / "samples/kernels.toml").read_text(encoding="utf-8"))["kernels"][name]
    with tempfile.TemporaryDirectory() as folder:
        listed, bundle = Path(folder, "kernels.toml"), Path(folder, "kernels.wsb")
        listed.write_text(tomli_w.dumps({"kernels": {name: entry}}), encoding="utf-8")
        wavesmith("compile", listed, "--target", chip, "--output", bundle, "--quiet")
        (report,) = json.loads(wavesmith("inspect", bundle, "--json"))["kernels"]
        dispatches = [each for variant in report["variants"] for each in variant["dispatches"]]
        facts = next(each for each in dispatches if each["name"].startswith(dispatch) and each["loads"])
        cases = wavesmith("verify", bundle).splitlines()[0].rpartition(": ")[2]
        return Built(facts, wavesmith("inspect", bundle, "--asm"), f"{name} on {chip} agrees with NumPy in {cases}")


def main() -> None:
    print("Compiling for three AMD chips, and running the machine code in the simulator.", flush=True)
    with ThreadPoolExecutor() as pool:
        builds = {kernel: pool.submit(build, *kernel) for kernel in {each.kernel for each in CHANGES}}
        for number, change in enumerate(CHANGES, 1):
            built, (file, pattern) = builds[change.kernel].result(), change.schedule
            line = re.findall(pattern, (ROOT / "transforms" / file).read_text(encoding="utf-8"))[0]
            print(f"\n{number}. {change.title}")
            print(f"   schedule  {file}: {line}\n   code      {change.evidence(built)}\n   check     {built.verdict}")
    print("\nThe schedules are under transforms/. `wavesmith compile samples/kernels.toml` builds these and more.")


if __name__ == "__main__":
    main()
