"""Compile MLIR with stock IREE, for kernels that the simulator's authors did not write."""

import functools
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from iree.compiler.tools.binaries import find_tool

from wavesmith.isa.assembly import parse_assembly
from wavesmith.targets import TARGETS


@dataclass(frozen=True)
class Compiled:
    assembly: str
    code_object: bytes
    grids: dict  # of the kernels whose grid is fixed

    @functools.cached_property
    def kernels(self):
        return parse_assembly(self.assembly)

    def kernel(self, prefix):
        (found,) = (kernel for name, kernel in self.kernels.items() if name.startswith(prefix))
        return found


def _iree(source, folder, *flags):
    command = [find_tool("iree-compile"), "-", "--mlir-print-op-on-diagnostic=false", *flags]
    done = subprocess.run(command, input=source, cwd=folder, text=True, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def _fixed_grids(executables):
    returns = re.findall(r"hal.executable.export public @(\w+).*?hal.return ([^:]*)", executables, re.DOTALL)
    # MLIR names a constant after its value.
    return {name: [int(size) for size in re.findall(r"%c(\d+)", sizes)] for name, sizes in returns}


@functools.cache
def compile_mlir(source, target_name):
    target = TARGETS[target_name]
    flags = ["--iree-input-demote-f64-to-f32=false"]
    device = ["--iree-hal-target-device=hip", f"--iree-rocm-target={target.iree_model or target.name}"]
    with tempfile.TemporaryDirectory() as folder:
        if target.iree_model not in ("", target.name):
            # IREE refuses this chip's name as a flag, but takes it from a module's own description of the device.
            source = _iree(source, folder, *flags, *device, "--compile-to=preprocessing")
            source = re.sub(r"\bmma = \[.*?\], ", "", source.replace(target.iree_model, target.name))
            device = []
        dumps = [f"--iree-hal-dump-executable-{what}-to=." for what in ("binaries", "intermediates")]
        _iree(source, folder, *flags, *device, *dumps, "--dump-compilation-phases-to=.", "-o", "module.vmfb")
        (assembly,), (code_object,) = (list(Path(folder).glob(pattern)) for pattern in ("*.rocmasm", "*.hsaco"))
        grids = _fixed_grids(next(Path(folder).glob("*.executable-targets.mlir")).read_text())
        return Compiled(assembly.read_text(), code_object.read_bytes(), grids)


def dispatch(name, parameters, body, workgroups, threads, wave_size):
    """One kernel written below linalg. `parameters` names its bindings, which are its pointers in that order."""
    bindings = ", ".join(f"%{parameter}: !stream.binding" for parameter in parameters)
    inputs = [f"%{parameter}" for parameter in parameters[:-1]]
    tensors = ", ".join("tensor<8xi8>" for _ in inputs)
    return f"""
    stream.executable private @{name} {{
      stream.executable.export public @{name} workgroups() -> (index, index, index) {{
        %one = arith.constant 1 : index
        %count = arith.constant {workgroups} : index
        stream.return %count, %one, %one : index, index, index
      }}
      builtin.module {{
        func.func @{name}({bindings}) attributes {{translation_info = #iree_codegen.translation_info<
            pipeline = #iree_codegen.no_pipeline workgroup_size = [{threads}, 1, 1] subgroup_size = {wave_size}>}} {{
          {body}
          return
        }}
      }}
    }}
    func.func @call_{name}({", ".join(f"{value}: tensor<8xi8>" for value in inputs)}) -> tensor<8xi8> {{
      %result = flow.dispatch @{name}::@{name}({", ".join(inputs)}) : ({tensors}) -> tensor<8xi8>
      return %result : tensor<8xi8>
    }}"""
