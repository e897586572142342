"""Export kernels and build their C launchers."""

import subprocess
import tomllib

import tomli_w

from building import ROOT
from wavesmith.cli import main

SAMPLE = ROOT / "samples" / "launch_from_c.c"
STRICT = ("-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror")


def sample_kernels():
    listed = tomllib.loads((ROOT / "samples" / "kernels.toml").read_text())["kernels"]
    listed["my_op"]["file"] = str(ROOT / "samples" / "my_op.mlir")
    return {name: entry for name, entry in listed.items() if f'"{name}.h"' in SAMPLE.read_text()}


def export(folder, kernels, target):
    """Gives the sources. The bundle is k.wsb."""
    (folder / "k.toml").write_text(tomli_w.dumps({"kernels": kernels}))
    assert main(["compile", str(folder / "k.toml"), "-t", target, "-o", str(folder / "k.wsb"), "-q"]) == 0
    assert main(["export", str(folder / "k.wsb"), "-o", str(folder / "c")]) == 0
    return sorted((folder / "c").glob("*.c"))


def cc(output, *words):
    done = subprocess.run(
        ["cc", *STRICT, "-o", output, *words, "-lm", "-pthread"], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr[:3000]
    return str(output)
