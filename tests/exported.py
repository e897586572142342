"""The programs in programs/data/. Most are small PyTorch modules, as iree-turbine exported them."""

import functools
from pathlib import Path

from building import OPTIONS, verified
from wavesmith.compiler.build import Source
from wavesmith.isa.summary import summarize
from wavesmith.ops.program import checks as program
from wavesmith.ops.program.family import FAMILY, SCHEDULED, STOCK, read_source
from wavesmith.runtime.devices import find_device
from wavesmith.runtime.loading import Kernels
from wavesmith.schedules import Overrides
from wavesmith.targets import find_target

DATA = Path(__file__).parent / "programs" / "data"
NAMES = sorted(path.stem for path in DATA.glob("*.mlir"))
# It keeps IREE's schedule.
POOLING = """!y = tensor<2x64x4xf32>
func.func @f(%x: tensor<2x66x4xf32>, %window: tensor<3xf32>, %start: !y) -> !y {
  %y = linalg.pooling_nwc_max ins(%x, %window : tensor<2x66x4xf32>, tensor<3xf32>) outs(%start : !y) -> !y
  return %y : !y
}"""


@functools.cache
def compiled(name, target="gfx942", scheduled=True, **numbers):
    source, overrides = read_source(DATA / f"{name}.mlir"), Overrides().with_numbers(numbers)
    return FAMILY.build(name, source, find_target(target), overrides, OPTIONS, [SCHEDULED if scheduled else STOCK])


def dispatches(bundle):
    """Each dispatch's record, with what its machine code shows."""
    (module,) = bundle.manifest.modules
    code = summarize(bundle.assembly(module), find_target(module.target))
    return [(each, code[each.name]) for each in module.dispatches]


def loaded(name, target="gfx942", parameters=None):
    return Kernels(compiled(name, target), "cpu" if target == "cpu" else f"sim:{target}", parameters=parameters)[name]


def verify(bundle):
    """Against stock IREE on the CPU. Gives the cases that ran."""
    kernels = Kernels(bundle, f"sim:{bundle.targets[0]}", parameters=program.made_up_parameters(bundle))
    return [case for each in bundle.manifest.kernels for case in verified(bundle, each, kernels[each.name])]


def widest(accesses):
    return max((access.width for access in accesses), default=0)


def from_text(text, target, scheduled=True):
    return FAMILY.build(
        "p",
        Source("p.mlir", text.encode()),
        find_target(target),
        Overrides(),
        OPTIONS,
        [SCHEDULED if scheduled else STOCK],
    )


def runnable(text, place):
    target = find_device(place.name).target.name
    return Kernels(from_text(text, target), place.name)["p"]
