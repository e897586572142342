"""Make a call on PyTorch tensors again, quickly.

Its checks, allocations and launches are written out as one function. That gives None for anything unusual, which
`Call.run` then deals with.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from wavesmith.bundle.formula import ALIGNMENT
from wavesmith.dtypes import U8
from wavesmith.runtime import arrays
from wavesmith.runtime.call import Call
from wavesmith.runtime.code import Code, as_tuple
from wavesmith.runtime.executor import Steps
from wavesmith.runtime.views import HOST

# (inputs, out, count, device, stream, launcher) -> what the call returns
Repeat = Callable[[Sequence[Any], Any, Any, Any, Any, Any], Any]


def never(*_: Any) -> None:
    return None


def repeat_of(call: Call, values: Sequence[Any], out: Any, count: Any, device: Any, launcher: Any) -> Repeat:
    bound, kernel, adapter = call.bound, call.bound.kernel, call.adapter
    held, parameters = bound.by_position(values), kernel.parameters
    is_usual = isinstance(adapter, arrays.PyTorch) and not call.staged and all(
        arrays.adapter_of(held[n]) is adapter and n not in call.inspected and not parameters[n].is_returned
        for n in bound.views
    )  # fmt: skip
    if not is_usual or not isinstance(adapter, arrays.PyTorch):
        return never
    torch, like, tensors = sys.modules["torch"], held[call.leader or 0], [held[n] for n in bound.views]
    sizes, strides = [list(each.shape) for each in tensors], [list(each.stride()) for each in tensors]
    # What torch.compile checks before each call: types, devices, sizes and strides.
    guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    code = Code("inputs, out, count, device, stream, launcher")
    named = code.named

    def listed(stem: str, positions: Any) -> str:
        return as_tuple(f"{stem}{n}" for n in positions)

    inputs = [n for n in bound.positions if n < len(kernel.inputs)]
    brought = [n for n in bound.positions[len(inputs) :] if parameters[n].role != "count"]
    unpacking = [f"{listed('v', inputs)} = inputs", f"v{len(parameters) - 1} = count" if count is not None else "pass"]
    unpacking += (
        [f"{listed('v', brought)} = out" if isinstance(out, tuple | list) else f"v{brought[0]} = out"]
        if brought
        else []
    )
    misses = [code.differs("device", device), code.differs("launcher", launcher)]
    misses += ["count is not None" if count is None else "count is None", f"type(out) is not {named(type(out))}"]
    misses += ["stream is not None"] * (call.place == HOST or bool(bound.missing or call.temporaries))
    unlike = []
    for n in bound.positions:
        unlike.append(f"type(v{n}) is not {named(type(held[n]))}")
        if view := bound.views.get(n):  # these come first, since `check` aborts on a tensor that has no strides
            unlike += [
                f"v{n}.is_nested",
                f"(a{n} := v{n}.data_ptr()) & {ALIGNMENT - 1} != {named(view.address % ALIGNMENT)}",
            ]
            unlike.append(
                f"v{n}.untyped_storage().nbytes() - v{n}.storage_offset() * {view.dtype.size} < {named(view.span[1])}"
            )
        elif parameters[n].is_size:
            unlike.append(f"v{n} != {named(held[n])}")
        elif type(held[n]) is int:
            unlike.append(f"({-(2**63)} <= v{n} < {2**63}) != {arrays.kind_of(held[n]) is int}")
    unlike += [
        f"not {named(guards.check)}{listed('v', bound.views)}",
        f"{named(torch.autograd.forward_ad)}._current_level >= 0",
    ]
    unlike += [f"{named(torch.is_grad_enabled)}()"] * any(each.requires_grad for each in tensors)
    for other, written, low, high, may_coincide in call.hazards:
        unlike.append(
            f"({named(low)} < a{written} - a{other} < {named(high)}{f' and a{written} != a{other}' * may_coincide})"
        )

    code.add(f"if {' or '.join(misses)}: return None", "try:", f"    {'; '.join(unpacking)}")
    code.add(f"    if {' or '.join(unlike)}: return None", "except (ValueError, RuntimeError): return None")

    rooms = {n: (U8, (length,), (1,)) for n, length in enumerate(call.temporaries, len(parameters))}
    new = {**bound.missing, **rooms}
    code.add(
        *(f"v{n} = {named(adapter.allocator(like, *layout))}(); a{n} = v{n}.data_ptr()" for n, layout in new.items())
    )
    addresses = [f"a{n}" if n in bound.views or n in new else "0" for n in range(len(parameters) + len(rooms))]
    arguments = as_tuple(f"v{n}" if n in inputs else "None" for n in range(len(kernel.inputs)))
    if call.place == HOST:
        code.add("handle = 0")
    else:
        code.add(
            f"handle = {named(torch._C._cuda_getCurrentRawStream)}({like.get_device()}) if stream is None else stream"
        )
    if isinstance(call.launch, Steps):
        call.launch.write(code, addresses, arguments)
    else:
        code.add(f"held = {named(call.launch)}({as_tuple(addresses)}, {arguments}, handle)")
    if call.written:
        code.add(f"{named(torch._C._increment_version)}({listed('v', call.written)})")
    if call.returned.numbers:
        collected = (
            f"{'None' if call.plans else 'held'}, {as_tuple(addresses)}, {listed('v', rooms)}, v{call.leader}, handle"
        )
        code.add(f"made = {named(call.returned.collect)}({collected})")
        code.add(*(f"v{n} = made[{n}]" for n, each in enumerate(parameters) if each.is_returned))
    outputs = range(len(kernel.inputs), len(parameters))
    if len(outputs) == 1 or (out is None and parameters[-1].role != "count"):
        code.add(f"return {', '.join(f'v{n}' for n in outputs) or ()}")
    else:
        code.add(f"return {named(call.deliver)}({listed('v', outputs)}, out, count, stream)")
    return code.function()
