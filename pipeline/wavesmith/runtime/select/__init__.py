"""Call the kernels of the select family."""

from functools import partial
from typing import Any

from wavesmith.bundle.manifest import Bundle, FactGuard, Kernel
from wavesmith.bundle.select import Form, Views
from wavesmith.errors import BundleError
from wavesmith.runtime.invocation import Code, variants_for
from wavesmith.runtime.select.call import Source
from wavesmith.runtime.select.kernel import SelectKernel
from wavesmith.targets import Target


def _guarded(bundle: Bundle, kernel: Kernel, target: Target) -> list[tuple[Views, Code]]:
    codes = variants_for(bundle, kernel, target)
    return [(Views.of(code.variant.guard), code) for code in codes if isinstance(code.variant.guard, FactGuard)]


def first_taking(bundle: Bundle, kernel: Kernel, target: Target, call: Views) -> tuple[Views, Code]:
    for views, code in _guarded(bundle, kernel, target):
        if views.takes(call):
            return views, code
    raise BundleError("the bundle has no variant that takes these views")


def open_kernel(bundle: Bundle, kernel: Kernel, device: Any) -> SelectKernel:
    source = Source(
        kernel.name,
        kernel.inputs,
        kernel.outputs,
        Form.of(kernel.definition),
        max_rank=lambda target: _guarded(bundle, kernel, target)[-1][0].rank,
        choose=partial(first_taking, bundle, kernel),
    )
    return SelectKernel(source, device)
